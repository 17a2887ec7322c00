// Sequences of numbers as the nodes of a trie, so that equal ones have equal ids, and appending
// takes constant time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "algorithms/graph.h"
#include "fsa/trie.h"

namespace asrloss::algorithms {

class Sequences {
 public:
  static constexpr int32_t kEmpty = 0;

  // `sequence` and then `item`, or `sequence` alone if that is kNoArc.
  int32_t append(int32_t sequence, int32_t item) {
    if (item == kNoArc) return sequence;
    const int32_t longer = trie_.insert(sequence, item);
    if (longer == narrow(fronts_.size())) {
      fronts_.push_back(sequence == kEmpty ? item : front(sequence));
    }
    return longer;
  }

  // The first item, or kNoArc.
  int32_t front(int32_t sequence) const { return fronts_[sequence]; }

  // Appends the items to `items`.
  void write(int32_t sequence, std::vector<int32_t>& items) const {
    const auto begin = static_cast<int64_t>(items.size());
    for (; sequence != kEmpty; sequence = trie_.parent(sequence)) {
      items.push_back(trie_.symbol(sequence));
    }
    std::reverse(items.begin() + begin, items.end());
  }

 private:
  Trie trie_;
  std::vector<int32_t> fronts_{kNoArc};
};

}  // namespace asrloss::algorithms
