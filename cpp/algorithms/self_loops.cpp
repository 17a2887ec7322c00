// Puts an epsilon self-loop first among the arcs of each state but the final one, or takes all
// such loops away. States keep their numbers. O(V + E).
#include "algorithms/algorithms.h"

namespace asrloss::algorithms {

void add_epsilon_self_loops(const Graph& graph, Output& out) {
  for (int32_t state = 0; state < graph.final_state(); ++state) {
    out.add({state, state, kEpsilonLabel}, kNoArc);
    for (int32_t i = graph.begin(state); i < graph.end(state); ++i) out.add(graph[i], i);
  }
  out.finish(graph.num_states());
}

void remove_epsilon_self_loops(const Graph& graph, Output& out) {
  for (int32_t i = graph.begin(); i < graph.end(); ++i) {
    const UnweightedArc& arc = graph[i];
    if (arc.label != kEpsilonLabel || arc.source != arc.destination) out.add(arc, i);
  }
  out.finish(graph.num_states());
}

}  // namespace asrloss::algorithms
