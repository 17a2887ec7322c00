// Orders each state's arcs by label, with -1 last, then by destination; ties keep their order.
// O(V + E log E).
#include "algorithms/algorithms.h"

namespace asrloss::algorithms {

void arc_sort(const Graph& graph, Output& out) {
  for (const int32_t i : sorted_arcs(graph)) out.add(graph[i], i);
  out.finish(graph.num_states());
}

}  // namespace asrloss::algorithms
