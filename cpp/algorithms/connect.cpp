// Keeps the states and arcs that are on a path from the start to the final state, in their order.
// With no such path the result has no states. O(V + E).
#include "algorithms/algorithms.h"

namespace asrloss::algorithms {

void connect(const Graph& graph, Output& out) {
  const std::vector<bool> useful = useful_states(graph);
  const std::vector<int32_t> number = renumber(useful);
  for (int32_t i = graph.begin(); i < graph.end(); ++i) {
    const UnweightedArc& arc = graph[i];
    if (useful[arc.source] && useful[arc.destination]) {
      out.add({number[arc.source], number[arc.destination], arc.label}, i);
    }
  }
  out.finish(number.back());
}

}  // namespace asrloss::algorithms
