// Accepts each path backwards. The start and the final state trade numbers, final arcs become
// epsilons, and the old start gets an arc to a new final state. O(V + E).
#include "algorithms/algorithms.h"

namespace asrloss::algorithms {

void reverse(const Graph& graph, Output& out) {
  if (graph.empty()) {
    out.finish(0);
    return;
  }
  const int32_t last = graph.final_state();
  const auto traded = [&](int32_t state) { return state == 0 ? last : state == last ? 0 : state; };
  const Groups entering = entering_arcs(graph);
  for (int32_t state = 0; state <= last; ++state) {
    for (const int32_t i : entering[traded(state)]) {
      const UnweightedArc& arc = graph[i];
      out.add({state, traded(arc.source), state == 0 ? kEpsilonLabel : arc.label}, i);
    }
  }
  out.add({last, last + 1, kFinal}, kNoArc);
  out.finish(int64_t{last} + 2);
}

}  // namespace asrloss::algorithms
