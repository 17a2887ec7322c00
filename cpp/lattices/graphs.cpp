#include "lattices/graphs.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>

namespace asrloss::lattices {

Graphs::Graphs(const Row* rows, int64_t num_arcs, std::vector<int64_t> arc_splits,
               const std::vector<int64_t>& num_states)
    : rows_(rows), arc_splits_(std::move(arc_splits)), state_splits_{0} {
  constexpr int64_t kMost = std::numeric_limits<int32_t>::max() - 1;
  if (arc_splits_.size() != num_states.size() + 1 || arc_splits_.front() != 0 ||
      arc_splits_.back() != num_arcs || !std::is_sorted(arc_splits_.begin(), arc_splits_.end())) {
    throw std::invalid_argument("the row splits do not match the arcs");
  }
  for (const int64_t count : num_states) {
    if (count < 0 || count > kMost - state_splits_.back() || num_arcs > kMost) {
      throw std::invalid_argument("the graphs must have fewer than 2^31 states and arcs in all");
    }
    state_splits_.push_back(static_cast<int32_t>(state_splits_.back() + count));
  }
  first_arcs_.resize(state_splits_.back() + 1);
  for (int64_t graph = 0; graph < size(); ++graph) {
    const int64_t last = num_states[graph] - 1;
    int32_t before = 0;
    for (int64_t arc = arc_splits_[graph]; arc < arc_splits_[graph + 1]; ++arc) {
      const auto [source, destination, label] = rows[arc];
      if (source < before || source >= last || destination < 0 || destination > last ||
          label < -1 || (label == -1) != (destination == last)) {
        throw std::invalid_argument("arc " + std::to_string(arc) + ", from state " +
                                    std::to_string(source) + " to state " +
                                    std::to_string(destination) + ", does not fit its graph");
      }
      before = source;
      ++first_arcs_[state_splits_[graph] + source + 1];
    }
  }
  std::partial_sum(first_arcs_.begin(), first_arcs_.end(), first_arcs_.begin());
}

}  // namespace asrloss::lattices
