// Operations on graphs that are already laid out in nodes.
#pragma once

#include <cstdint>
#include <vector>

#include "fsa/acceptor.h"
#include "fsa/graph.h"

namespace asrloss::criteria {

// The same paths over twice the frames: each column is read on two frames running. A score can then
// be given as two addends, where their sum would round one of them away.
Graph in_two_steps(const Graph& graph);

// The same paths, with each token k replaced by those of `spellings[k]`, which is not empty. All
// but the last lie on arcs into new, non-emitting nodes.
Graph respell(const Graph& graph, const std::vector<std::vector<int32_t>>& spellings);

// The paths that `graph` and `columns` share, with the constants and tokens of the first and the
// parameters of the second. The epsilon arcs of `columns` must form no cycle. Of two arcs that lead
// from one node of `graph` to another, the earlier stays the earlier, and so still wins ties.
Graph intersect(const Graph& graph, const Acceptor& columns);

}  // namespace asrloss::criteria
