// Accepts any number of the graph's paths in a row, each such sequence once. Final arcs become
// epsilons back to the start, which gets a final arc. If arcs enter the start, that would accept
// unfinished paths too, so a new start is put before it. O(V + E).
#include "algorithms/algorithms.h"

namespace asrloss::algorithms {

void closure(const Graph& graph, Output& out) {
  if (graph.empty()) {
    linear_fsa(nullptr, 0, out);
    out.map.push_back(kNoArc);
    return;
  }
  int32_t shift = 0;
  for (int32_t i = graph.begin(); i < graph.end(); ++i) {
    if (graph[i].destination == 0) shift = 1;
  }
  const auto copy = [&](int32_t begin, int32_t end) {
    for (int32_t i = begin; i < end; ++i) {
      const UnweightedArc& arc = graph[i];
      out.add(arc.label == kFinal
                  ? UnweightedArc{arc.source + shift, 0, kEpsilonLabel}
                  : UnweightedArc{arc.source + shift, arc.destination + shift, arc.label},
              i);
    }
  };
  if (shift == 0) {
    copy(graph.begin(), graph.end(0));
  } else {
    out.add({0, 1, kEpsilonLabel}, kNoArc);
  }
  out.add({0, 0, kFinal}, kNoArc);
  copy(shift == 0 ? graph.end(0) : graph.begin(), graph.end());
  out.finish(graph.num_states() + shift);
}

}  // namespace asrloss::algorithms
