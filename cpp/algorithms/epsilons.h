// What both kinds of epsilon removal know about a graph. Made in O(V + E).
#pragma once

#include <cstdint>
#include <vector>

#include "algorithms/graph.h"
#include "fsa/groups.h"

namespace asrloss::algorithms {

struct Epsilons {
  explicit Epsilons(const Graph& graph);

  // Whether the result keeps a state: it is the start, or a useful arc with a label enters it.
  std::vector<bool> kept;
  // The useful arcs of state s: epsilons in group 2s, and the others in group 2s + 1.
  Groups arcs;
  // The strongly connected component of each state, over epsilons. None leads to a lower one.
  std::vector<int32_t> component;
  int32_t num_components = 0;

  Range<int32_t> silent(int32_t state) const { return arcs[2 * static_cast<size_t>(state)]; }
  Range<int32_t> labelled(int32_t state) const { return arcs[2 * static_cast<size_t>(state) + 1]; }

 private:
  void find_components(const Graph& graph);
};

}  // namespace asrloss::algorithms
