// What both kinds of epsilon removal know about a graph. Made in O(V + E).
#pragma once

#include <cstdint>
#include <vector>

#include "algorithms/graph.h"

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

  struct List {
    const int32_t* first;
    const int32_t* last;
    const int32_t* begin() const { return first; }
    const int32_t* end() const { return last; }
  };
  List silent(int32_t state) const { return group(2 * static_cast<size_t>(state)); }
  List labelled(int32_t state) const { return group(2 * static_cast<size_t>(state) + 1); }

 private:
  List group(size_t key) const {
    return {arcs.items.data() + arcs.first[key], arcs.items.data() + arcs.first[key + 1]};
  }
  void find_components(const Graph& graph);
};

}  // namespace asrloss::algorithms
