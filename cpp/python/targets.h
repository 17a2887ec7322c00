// Reads prepared targets for the graph builders. Arrays are checked here, since they may come from
// a pickle.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "fsa/acceptor.h"
#include "python/arrays.h"
#include "python/each.h"

namespace asrloss::python {

constexpr const char* kTarget = "targets, utterance ";

// A view of lattices kept as arrays: (source, destination, label) rows, their weights, and row
// splits. It is read without the GIL.
class Lattices {
 public:
  Lattices(const Array<int32_t>& rows, const Array<double>& weights, const Array<int64_t>& splits)
      : rows_(rows.data()),
        weights_(weights.data()),
        splits_(splits.data()),
        size_(splits.size() - 1) {
    if (rows.size() != 3 * weights.size()) {
      throw std::invalid_argument("arcs and weights differ in size");
    }
    check_splits(splits, weights.size());
  }

  int64_t size() const { return size_; }

  Acceptor operator[](int64_t n) const {
    std::vector<Arc> arcs;
    arcs.reserve(splits_[n + 1] - splits_[n]);
    for (int64_t i = splits_[n]; i < splits_[n + 1]; ++i) {
      const int32_t* row = rows_ + 3 * i;
      if (row[2] < kFinal) throw std::invalid_argument("its lattice has a negative label");
      arcs.push_back({row[0], row[1], row[2], {weights_[i]}});
    }
    // Every state has an arc, and they are sorted, so the last one belongs to the last state.
    const auto most = static_cast<int32_t>(arcs.size());
    const int32_t num_states = arcs.empty() ? 1 : std::clamp(arcs.back().source, 0, most) + 1;
    Acceptor lattice(num_states, std::move(arcs));
    if (!lattice.is_top_sorted()) throw std::invalid_argument("its lattice has a cycle");
    return lattice;
  }

 private:
  const int32_t* rows_;
  const double* weights_;
  const int64_t* splits_;
  int64_t size_;
};

}  // namespace asrloss::python
