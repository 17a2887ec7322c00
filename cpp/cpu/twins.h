// Finds the nodes of a shared graph whose arcs can be followed together.
//
// Twins have the same arcs into emitting nodes, weights included. Summed first, they need those
// arcs only once. A chain model whose states carry the labels is half twins: a phone's first frame
// and its self-loop have the same successors. Weights can change between calls, so the destinations
// are compared once, and the weights at each call.
#pragma once

#include <cstdint>
#include <vector>

#include "fsa/graph.h"

namespace asrloss::cpu {

class Twins {
 public:
  explicit Twins(const Graph& graph);

  // For each node, the lowest of itself and its twins. Empty if summing them would save no time.
  std::vector<int32_t> leaders(const double* parameters) const;

 private:
  struct Candidate {
    int32_t node;
    int32_t first_weight;
  };

  // Nodes with the same `degree` destinations: the candidates from `first` to before `last`.
  struct Family {
    int32_t first;
    int32_t last;
    int32_t degree;
  };

  bool is_worthwhile(int64_t saved_arcs) const;

  int32_t num_nodes_;
  std::vector<Family> families_;
  std::vector<Candidate> candidates_;
  std::vector<Weight> weights_;
};

}  // namespace asrloss::cpu
