// Single paths through acyclic graphs. A score of NaN or +inf is a std::invalid_argument.
#pragma once

#include <cstdint>
#include <vector>

#include "lattices/dag.h"

namespace asrloss::lattices {

struct Paths {
  std::vector<int64_t> graph_splits{0};  // into the paths; a graph whose total is -inf has none
  std::vector<int64_t> path_splits{0};   // into `arcs`
  std::vector<int32_t> arcs;
};

// Each graph's best path: the one that the tropical total's derivative marks.
// Takes O(states + arcs).
Paths best_paths(const Dag& dag, const double* scores, int threads);

// `count` paths of each graph, as frequent as they are probable, and the same on every call. The
// paths divide [0, 1) by their probability, in the order of their arcs, and the i-th result is the
// one at (i + 1/2) / count. Takes O(states + arcs + the size of the result * log(arcs of a state)).
Paths spread_paths(const Dag& dag, const double* scores, int64_t count, int threads);

}  // namespace asrloss::lattices
