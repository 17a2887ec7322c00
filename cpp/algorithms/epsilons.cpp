#include "algorithms/epsilons.h"

#include <algorithm>
#include <utility>

#include "algorithms/traversal.h"

namespace asrloss::algorithms {
namespace {

// Useless arcs go into one last group, which is never read.
Groups useful_arcs(const Graph& graph) {
  const std::vector<bool> useful = useful_states(graph);
  const int32_t useless = narrow(2 * useful.size());
  return group_arcs(graph, useless + 1, [&](const UnweightedArc& arc) {
    if (!useful[arc.source] || !useful[arc.destination]) return useless;
    return 2 * arc.source + (arc.label == kEpsilonLabel ? 0 : 1);
  });
}

}  // namespace

Epsilons::Epsilons(const Graph& graph) : kept(graph.num_states(), false), arcs(useful_arcs(graph)) {
  for (int32_t state = 0; state < graph.num_states(); ++state) {
    for (const int32_t i : labelled(state)) {
      kept[0] = true;
      kept[graph[i].destination] = true;
    }
  }
  find_components(graph);
}

// Tarjan's algorithm, with its own stack. It finishes the last component first.
void Epsilons::find_components(const Graph& graph) {
  constexpr int32_t kUnknown = -1;
  component.assign(graph.num_states(), kUnknown);
  std::vector<int32_t> found(graph.num_states(), kUnknown);
  std::vector<int32_t> low(graph.num_states());
  std::vector<int32_t> open;
  std::vector<std::pair<int32_t, const int32_t*>> path;
  int32_t clock = 0;
  const auto enter = [&](int32_t state) {
    found[state] = low[state] = clock++;
    open.push_back(state);
    path.emplace_back(state, silent(state).begin());
  };
  for (int32_t root = graph.final_state(); root >= 0; --root) {
    if (found[root] == kUnknown) enter(root);
    while (!path.empty()) {
      const int32_t state = path.back().first;
      if (path.back().second != silent(state).end()) {
        const int32_t next = graph[*path.back().second++].destination;
        if (found[next] == kUnknown) {
          enter(next);
        } else if (component[next] == kUnknown) {
          low[state] = std::min(low[state], found[next]);
        }
        continue;
      }
      path.pop_back();
      if (!path.empty()) low[path.back().first] = std::min(low[path.back().first], low[state]);
      if (low[state] == found[state]) {
        for (; component[state] == kUnknown; open.pop_back()) {
          component[open.back()] = num_components;
        }
        ++num_components;
      }
    }
  }
  for (int32_t& each : component) each = num_components - 1 - each;
}

}  // namespace asrloss::algorithms
