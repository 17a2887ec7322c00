#include "lattices/dag.h"

#include <numeric>
#include <stdexcept>
#include <string>

namespace asrloss::lattices {
namespace {

// Each state that is still waiting has an arc from another such, so walking back must come round.
int32_t state_on_cycle(const Adjacency& entering, const std::vector<int32_t>& waiting,
                       int32_t state) {
  while (waiting[state] == 0) ++state;
  std::vector<bool> seen(waiting.size());
  while (!seen[state]) {
    seen[state] = true;
    int32_t i = entering.first[state];
    while (waiting[entering.links[i].state] == 0) ++i;
    state = entering.links[i].state;
  }
  return state;
}

}  // namespace

Dag::Dag(const std::vector<algorithms::Graph>& graphs) {
  for (const algorithms::Graph& graph : graphs) {
    arc_splits.push_back(graph.end());
    state_splits.push_back(narrow(num_states() + graph.num_states()));
  }
  leaving.first.reserve(num_states() + 1);
  leaving.links.reserve(num_arcs());
  std::vector<int32_t> waiting(num_states());
  for (int64_t n = 0; n < size(); ++n) {
    const algorithms::Graph& graph = graphs[n];
    for (int32_t state = 0; state < graph.num_states(); ++state) {
      leaving.first.push_back(graph.begin(state));
    }
    for (int32_t arc = graph.begin(); arc < graph.end(); ++arc) {
      leaving.links.push_back({arc, state_splits[n] + graph[arc].destination});
      ++waiting[leaving.links.back().state];
    }
  }
  leaving.first.push_back(static_cast<int32_t>(num_arcs()));
  entering.first.resize(num_states() + 1);
  std::partial_sum(waiting.begin(), waiting.end(), entering.first.begin() + 1);
  entering.links.resize(num_arcs());
  std::vector<int32_t> next = entering.first;
  for (int32_t state = 0; state < num_states(); ++state) {
    for (int32_t arc = leaving.first[state]; arc < leaving.first[state + 1]; ++arc) {
      entering.links[next[leaving.links[arc].state]++] = {arc, state};
    }
  }

  order.reserve(num_states());
  for (int64_t graph = 0; graph < size(); ++graph) {
    const int32_t start = state_splits[graph];
    for (int32_t state = start; state < state_splits[graph + 1]; ++state) {
      if (waiting[state] == 0) order.push_back(state);
    }
    for (size_t i = start; i < order.size(); ++i) {
      for (int32_t arc = leaving.first[order[i]]; arc < leaving.first[order[i] + 1]; ++arc) {
        if (--waiting[leaving.links[arc].state] == 0) order.push_back(leaving.links[arc].state);
      }
    }
    if (static_cast<int64_t>(order.size()) != state_splits[graph + 1]) {
      throw std::invalid_argument(
          "graph " + std::to_string(graph) + " must be acyclic, but state " +
          std::to_string(state_on_cycle(entering, waiting, start) - start) + " is on a cycle");
    }
  }
}

}  // namespace asrloss::lattices
