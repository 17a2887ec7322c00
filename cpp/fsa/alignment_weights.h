// Weights on when and how often a column is read. They are never added to a score, where a mask or
// a large offset would round them away.
#pragma once

#include <cstdint>

#include "fsa/graph.h"

namespace asrloss {

struct DelayedGraph {
  Graph graph;
  int32_t steps = 1;  // of this graph, for each frame
};

// Adds `penalty * (frames / 2 - t)` to a path of `frames` frames for each token that begins at
// frame t. Tokens must begin on arcs into emitting nodes. Time and size are linear in the graph.
//
// If all paths have as many tokens, the arcs carry the penalty. Otherwise no weights that ignore t
// can, and the scores must. Each frame then comes after a step of its own, which reads column
// `clock + 1` if the frame begins a token, and otherwise column `clock`.
DelayedGraph with_delay_penalty(Graph graph, double penalty, int64_t frames, int32_t clock);

// Adds parameter c for each frame that reads column c. The graph must have no parameters yet.
Graph with_column_parameters(Graph graph);

}  // namespace asrloss
