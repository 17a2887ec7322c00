// Accepts a path of each graph in turn: final arcs become epsilons into the start of the next.
// With no graphs it accepts the empty sequence. O(V + E).
#include <algorithm>

#include "algorithms/algorithms.h"

namespace asrloss::algorithms {

void concat(const std::vector<const Graph*>& graphs, Output& out) {
  if (graphs.empty()) {
    linear_fsa(nullptr, 0, out);
    out.map.push_back(kNoArc);
    return;
  }
  if (std::any_of(graphs.begin(), graphs.end(), [](const Graph* each) { return each->empty(); })) {
    out.finish(0);
    return;
  }
  int32_t shift = 0;
  for (size_t k = 0; k < graphs.size(); ++k) {
    const Graph& graph = *graphs[k];
    const int32_t next_shift = narrow(static_cast<size_t>(shift) + graph.final_state());
    for (int32_t i = graph.begin(); i < graph.end(); ++i) {
      const UnweightedArc& arc = graph[i];
      const bool joins = arc.label == kFinal && k + 1 < graphs.size();
      out.add({arc.source + shift, arc.destination + shift, joins ? kEpsilonLabel : arc.label}, i);
    }
    shift = next_shift;
  }
  out.finish(int64_t{shift} + 1);
}

}  // namespace asrloss::algorithms
