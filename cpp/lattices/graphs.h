// A borrowed view of a vector of graphs in k2's form.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

namespace asrloss::lattices {

constexpr double kNoPath = -std::numeric_limits<double>::infinity();

struct Row {
  int32_t source;
  int32_t destination;
  int32_t label;
};

class Graphs {
 public:
  // Throws std::invalid_argument unless the splits cover the rows, each graph's rows are in order
  // of their source and within its states, and just the rows labelled -1 enter its last state.
  // Takes O(states + arcs).
  Graphs(const Row* rows, int64_t num_arcs, std::vector<int64_t> arc_splits,
         const std::vector<int64_t>& num_states);

  int64_t size() const { return static_cast<int64_t>(arc_splits_.size()) - 1; }
  const Row& row(int32_t arc) const { return rows_[arc]; }
  const std::vector<int64_t>& arc_splits() const { return arc_splits_; }
  // States are numbered through all the graphs: graph g has those from state_splits()[g] on.
  const std::vector<int32_t>& state_splits() const { return state_splits_; }
  // The arcs that leave state s, in that numbering, are [first_arcs()[s], first_arcs()[s + 1]).
  const std::vector<int32_t>& first_arcs() const { return first_arcs_; }

 private:
  const Row* rows_;
  std::vector<int64_t> arc_splits_;
  std::vector<int32_t> state_splits_;
  std::vector<int32_t> first_arcs_;
};

}  // namespace asrloss::lattices
