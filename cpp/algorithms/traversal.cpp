#include "algorithms/traversal.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <tuple>

#include "fsa/interrupt.h"

namespace asrloss::algorithms {
namespace {

bool is_possible(const double* scores, int32_t arc) {
  return scores == nullptr || scores[arc] != -std::numeric_limits<double>::infinity();
}

}  // namespace

Groups entering_arcs(const Graph& graph) {
  return group_arcs(graph, graph.num_states(),
                    [](const UnweightedArc& arc) { return arc.destination; });
}

std::vector<int32_t> sorted_arcs(const Graph& graph) {
  std::vector<int32_t> order(graph.end() - graph.begin());
  std::iota(order.begin(), order.end(), graph.begin());
  const auto key = [&](int32_t i) {
    return std::make_tuple(rank_of(graph[i].label), graph[i].destination, i);
  };
  for (int32_t state = 0; state < graph.num_states(); ++state) {
    poll_interrupt(graph.end(state) - graph.begin(state));
    std::sort(order.begin() + (graph.begin(state) - graph.begin()),
              order.begin() + (graph.end(state) - graph.begin()),
              [&](int32_t i, int32_t j) { return key(i) < key(j); });
  }
  return order;
}

std::vector<bool> accessible_states(const Graph& graph, const double* scores) {
  std::vector<bool> seen(graph.num_states(), false);
  if (graph.empty()) return seen;
  seen[0] = true;
  for (std::vector<int32_t> stack{0}; !stack.empty();) {
    const int32_t state = stack.back();
    stack.pop_back();
    for (int32_t i = graph.begin(state); i < graph.end(state); ++i) {
      const int32_t next = graph[i].destination;
      if (!seen[next] && is_possible(scores, i)) {
        seen[next] = true;
        stack.push_back(next);
      }
    }
  }
  return seen;
}

std::vector<bool> useful_states(const Graph& graph, const double* scores) {
  const std::vector<bool> accessible = accessible_states(graph, scores);
  std::vector<bool> useful(graph.num_states(), false);
  if (graph.empty() || !accessible.back()) return useful;
  const Groups entering = entering_arcs(graph);
  useful.back() = true;
  for (std::vector<int32_t> stack{graph.final_state()}; !stack.empty();) {
    const int32_t state = stack.back();
    stack.pop_back();
    for (const int32_t i : entering[state]) {
      const int32_t source = graph[i].source;
      if (accessible[source] && !useful[source] && is_possible(scores, i)) {
        useful[source] = true;
        stack.push_back(source);
      }
    }
  }
  return useful;
}

std::vector<int32_t> renumber(const std::vector<bool>& kept) {
  std::vector<int32_t> number(kept.size() + 1, 0);
  for (size_t i = 0; i < kept.size(); ++i) number[i + 1] = number[i] + (kept[i] ? 1 : 0);
  return number;
}

}  // namespace asrloss::algorithms
