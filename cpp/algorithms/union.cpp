// Accepts the paths of all the graphs: a new start has an epsilon to the start of each, and they
// share one final state. If none has any states, neither has the result. O(V + E).
#include "algorithms/algorithms.h"

namespace asrloss::algorithms {

void unite(const std::vector<Graph>& graphs, Output& out) {
  size_t count = 1;
  for (const Graph& graph : graphs) {
    if (graph.empty()) continue;
    out.add({0, narrow(count), kEpsilonLabel}, kNoArc);
    count += graph.final_state();
  }
  const int32_t num_states = count == 1 ? 0 : narrow(count + 1);
  int32_t shift = 1;
  for (const Graph& graph : graphs) {
    if (graph.empty()) continue;
    for (int32_t i = graph.begin(); i < graph.end(); ++i) {
      out.add({graph[i].source + shift, graph[i].destination + shift, graph[i].label}, i);
    }
    shift += graph.final_state();
  }
  out.finish(num_states);
}

}  // namespace asrloss::algorithms
