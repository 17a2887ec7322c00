// Ways through a graph that several algorithms need.
#pragma once

#include <cstdint>
#include <vector>

#include "algorithms/graph.h"
#include "fsa/groups.h"

namespace asrloss::algorithms {

// The arc numbers of `graph`, grouped by `key(arc)`, which is below `num_keys`.
template <class Key>
Groups group_arcs(const Graph& graph, int32_t num_keys, const Key& key) {
  Groups groups = group(graph.end() - graph.begin(), num_keys, [&](size_t i) {
    return key(graph[graph.begin() + static_cast<int32_t>(i)]);
  });
  for (int32_t& arc : groups.order) arc += graph.begin();
  return groups;
}

// The arcs of `graph` by their destination.
Groups entering_arcs(const Graph& graph);

// The arc numbers of `graph`, ordered within each state by label, then by destination.
std::vector<int32_t> sorted_arcs(const Graph& graph);

// Whether the start reaches each state. Given `scores`, arcs at -inf do not count.
std::vector<bool> accessible_states(const Graph& graph, const double* scores = nullptr);

// Whether each state is on a path from the start to the final state; `scores` as above.
std::vector<bool> useful_states(const Graph& graph, const double* scores = nullptr);

// The new number of each state that is kept, and then their count.
std::vector<int32_t> renumber(const std::vector<bool>& kept);

}  // namespace asrloss::algorithms
