// Sequences of numbers as the nodes of a trie, so that equal ones have equal ids, and appending
// takes constant time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "algorithms/graph.h"

namespace asrloss::algorithms {

class Sequences {
 public:
  static constexpr int32_t kEmpty = 0;

  // `sequence` and then `item`, or `sequence` alone if that is kNoArc.
  int32_t append(int32_t sequence, int32_t item) {
    if (item == kNoArc) return sequence;
    const auto [entry, is_new] = ids_.try_emplace(pair_key(sequence, item), narrow(nodes_.size()));
    if (is_new) nodes_.push_back({sequence, item, sequence == kEmpty ? item : front(sequence)});
    return entry->second;
  }

  // The first item, or kNoArc.
  int32_t front(int32_t sequence) const { return nodes_[sequence].front; }

  // Appends the items to `items`.
  void write(int32_t sequence, std::vector<int32_t>& items) const {
    const auto begin = static_cast<int64_t>(items.size());
    for (; sequence != kEmpty; sequence = nodes_[sequence].parent) {
      items.push_back(nodes_[sequence].back);
    }
    std::reverse(items.begin() + begin, items.end());
  }

 private:
  struct Node {
    int32_t parent;
    int32_t back;
    int32_t front;
  };

  std::vector<Node> nodes_{{kEmpty, kNoArc, kNoArc}};
  std::unordered_map<uint64_t, int32_t> ids_;
};

}  // namespace asrloss::algorithms
