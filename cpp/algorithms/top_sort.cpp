// Renumbers the states so that no arc leads to a lower one. Self-loops are allowed; any longer
// cycle that the start reaches is an error. States that it does not reach are kept, unless some of
// them stand in the way, by forming a cycle or entering the start. O(V + E).
#include <string>

#include "algorithms/algorithms.h"

namespace asrloss::algorithms {

namespace {

// Kahn's order of the kept states, without the final one. It leaves out those behind a cycle.
std::vector<int32_t> order_states(const Graph& graph, const std::vector<bool>& kept) {
  std::vector<int32_t> waiting(graph.num_states(), 0);
  for (int32_t i = graph.begin(); i < graph.end(); ++i) {
    const UnweightedArc& arc = graph[i];
    if (kept[arc.source] && arc.source != arc.destination) ++waiting[arc.destination];
  }
  std::vector<int32_t> order;
  if (waiting[0] > 0) return order;
  for (int32_t state = 0; state < graph.final_state(); ++state) {
    if (kept[state] && waiting[state] == 0) order.push_back(state);
  }
  for (size_t k = 0; k < order.size(); ++k) {
    for (int32_t i = graph.begin(order[k]); i < graph.end(order[k]); ++i) {
      const UnweightedArc& arc = graph[i];
      if (arc.label == kFinal || arc.source == arc.destination) continue;
      if (--waiting[arc.destination] == 0) order.push_back(arc.destination);
    }
  }
  return order;
}

// Every state that could not be ordered is entered from another, so walking back finds a cycle.
int32_t state_on_cycle(const Graph& graph, std::vector<bool> stuck,
                       const std::vector<int32_t>& order) {
  for (const int32_t state : order) stuck[state] = false;
  std::vector<int32_t> before(graph.num_states(), 0);
  int32_t state = 0;
  for (int32_t i = graph.begin(); i < graph.end(); ++i) {
    const UnweightedArc& arc = graph[i];
    if (stuck[arc.source] && arc.source != arc.destination) {
      before[arc.destination] = arc.source;
      state = arc.source;
    }
  }
  for (int32_t step = 0; step < graph.num_states(); ++step) state = before[state];
  return state;
}

}  // namespace

void top_sort(const Graph& graph, Output& out) {
  if (graph.empty()) {
    out.finish(0);
    return;
  }
  std::vector<int32_t> order = order_states(graph, std::vector<bool>(graph.num_states(), true));
  if (narrow(order.size()) < graph.final_state()) {
    std::vector<bool> kept = accessible_states(graph);
    kept.back() = false;
    order = order_states(graph, kept);
    if (narrow(order.size()) < renumber(kept).back()) {
      graph.fail("state " + std::to_string(state_on_cycle(graph, kept, order)) +
                 " is on a cycle, so the graph has no topological order");
    }
  }
  std::vector<int32_t> number(graph.num_states(), 0);
  int32_t count = 0;
  for (const int32_t state : order) number[state] = count++;
  for (const int32_t state : order) {
    for (int32_t i = graph.begin(state); i < graph.end(state); ++i) {
      out.add({number[state], number[graph[i].destination], graph[i].label}, i);
    }
  }
  out.finish(count + 1);
}

}  // namespace asrloss::algorithms
