// Turns each arc with a row of output labels into a chain with one output label an arc, written to
// `extra`. The first arc of a chain maps to the old one and has its label, except that -1 stays
// last, where it is the output label too. The rows must hold no -1.
//
// A chain's states follow its source, so a top-sorted graph stays so. Linear in the result.
#include <algorithm>

#include "algorithms/algorithms.h"

namespace asrloss::algorithms {

void expand(const Graph& graph, const int64_t* row_splits, const int32_t* rows, Output& out) {
  const auto size = [&](int32_t i) { return narrow(row_splits[i + 1] - row_splits[i]); };
  const auto length = [&](int32_t i) {
    return std::max(1, size(i) + (graph[i].label == kFinal ? 1 : 0));
  };
  std::vector<int32_t> number(graph.num_states());
  size_t count = 0;
  for (int32_t state = 0; state < graph.num_states(); ++state) {
    number[state] = narrow(count++);
    for (int32_t i = graph.begin(state); i < graph.end(state); ++i) count += length(i) - 1;
  }
  // Adds the k-th arc of arc i's chain, whose own states start at `inner`.
  const auto add_link = [&](int32_t i, int32_t k, int32_t inner) {
    const UnweightedArc& arc = graph[i];
    const bool is_last = k + 1 == length(i);
    const bool is_final = arc.label == kFinal;
    out.add(
        {k == 0 ? number[arc.source] : inner + k - 1, is_last ? number[arc.destination] : inner + k,
         (is_final ? is_last : k == 0) ? arc.label : kEpsilonLabel},
        k == 0 ? i : kNoArc);
    const int32_t filler = is_final ? kFinal : kEpsilonLabel;
    out.extra.push_back(k < size(i) ? rows[row_splits[i] + k] : filler);
  };
  for (int32_t state = 0; state < graph.num_states(); ++state) {
    int32_t inner = number[state] + 1;
    for (int32_t i = graph.begin(state); i < graph.end(state); ++i) {
      add_link(i, 0, inner);
      inner += length(i) - 1;
    }
    inner = number[state] + 1;
    for (int32_t i = graph.begin(state); i < graph.end(state); ++i) {
      for (int32_t k = 1; k < length(i); ++k) add_link(i, k, inner);
      inner += length(i) - 1;
    }
  }
  out.finish(narrow(count));
}

}  // namespace asrloss::algorithms
