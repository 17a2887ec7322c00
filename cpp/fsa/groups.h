// A counting sort.
#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <vector>

#include "fsa/range.h"

namespace asrloss {

// Items grouped by key: group k is order[first[k]] to order[first[k + 1] - 1], in their old order.
struct Groups {
  std::vector<int32_t> first;
  std::vector<int32_t> order;

  Range<int32_t> operator[](size_t key) const {
    return {order.data() + first[key], order.data() + first[key + 1]};
  }
};

template <class Key>
Groups group(size_t num_items, int32_t num_keys, const Key& key) {
  Groups groups{std::vector<int32_t>(num_keys + 2), std::vector<int32_t>(num_items)};
  for (size_t i = 0; i < num_items; ++i) ++groups.first[key(i) + 2];
  std::partial_sum(groups.first.begin(), groups.first.end(), groups.first.begin());
  for (size_t i = 0; i < num_items; ++i) {
    groups.order[groups.first[key(i) + 1]++] = static_cast<int32_t>(i);
  }
  groups.first.pop_back();
  return groups;
}

}  // namespace asrloss
