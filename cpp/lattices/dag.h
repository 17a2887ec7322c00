// Acyclic graphs, in an order in which their states can be scored.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "algorithms/graph.h"

namespace asrloss::lattices {

constexpr double kNoPath = -std::numeric_limits<double>::infinity();

// An arc, seen from one of its ends.
struct Link {
  int32_t arc;
  int32_t state;  // its other end
};

// The links of state s are links[first[s]] to links[first[s + 1] - 1], in the order of their arcs.
struct Adjacency {
  std::vector<int32_t> first;
  std::vector<Link> links;
};

// States and arcs are numbered through all the graphs.
struct Dag {
  // The graphs need not be top-sorted. Throws std::invalid_argument, naming a state on a cycle, if
  // there is one. Takes O(states + arcs).
  explicit Dag(const std::vector<algorithms::Graph>& graphs);

  int64_t size() const { return static_cast<int64_t>(arc_splits.size()) - 1; }
  int64_t num_states() const { return state_splits.back(); }
  int64_t num_arcs() const { return arc_splits.back(); }

  std::vector<int64_t> arc_splits{0};
  std::vector<int32_t> state_splits{0};
  Adjacency entering;
  Adjacency leaving;
  // Graph by graph, the states in an order in which every arc leads to a later one.
  std::vector<int32_t> order;
};

}  // namespace asrloss::lattices
