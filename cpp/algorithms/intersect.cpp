// One path for each pair of paths with the same labels. `map` has the arcs of a and `extra` those
// of b, or -1 where that graph stands still. States are numbered as a breadth-first search finds
// them, and some may not reach the final state. The inputs need not be sorted.
//
// Where epsilon is special, the epsilons of a and b between two matches could be interleaved in
// many ways. A filter allows one: all of a's, then all of b's. So a state of the result is a
// state of each graph and a bit that tells whether b has begun.
//
// At each state the side with fewer arcs is looked up in the other, so the time is
// O(min(degrees) log max(degrees)) a state, plus the size of the result.
#include <algorithm>

#include "algorithms/algorithms.h"
#include "fsa/hash.h"
#include "fsa/numbering.h"
#include "fsa/range.h"

namespace asrloss::algorithms {

namespace {

using Span = Range<int32_t>;  // of arc numbers

Span leaving(const Matcher& side, int32_t state) {
  const Graph& graph = *side.graph;
  return {side.order.data() + (graph.begin(state) - graph.begin()),
          side.order.data() + (graph.end(state) - graph.begin())};
}

Span with_label(const Graph& graph, const Span& arcs, int32_t label) {
  const int32_t* first = std::partition_point(
      arcs.first, arcs.last, [&](int32_t i) { return rank_of(graph[i].label) < rank_of(label); });
  return {first, std::partition_point(first, arcs.last,
                                      [&](int32_t i) { return graph[i].label == label; })};
}

struct State {
  int32_t a;
  int32_t b;
  bool b_has_begun;

  uint64_t key() const { return pair_key(a, b_has_begun ? ~b : b); }
  static State from_key(uint64_t key) {
    const auto b = static_cast<int32_t>(key);
    return {static_cast<int32_t>(key >> 32U), b < 0 ? ~b : b, b < 0};
  }
};

}  // namespace

void intersect(const Matcher& a, const Matcher& b, bool epsilon_is_special, Output& out) {
  const Graph& graph_a = *a.graph;
  const Graph& graph_b = *b.graph;
  if (graph_a.empty() || graph_b.empty()) {
    out.finish(0);
    return;
  }
  Numbering<uint64_t> states;
  states.number(State{0, 0, false}.key());
  for (int32_t source = 0; source < states.size(); ++source) {
    const auto add = [&](const State& next, int32_t label, int32_t arc_a, int32_t arc_b) {
      out.add({source, label == kFinal ? 0 : states.number(next.key()), label}, arc_a);
      out.extra.push_back(arc_b);
    };
    const auto match = [&](int32_t i, int32_t j) {
      add({graph_a[i].destination, graph_b[j].destination, false}, graph_a[i].label, i, j);
    };

    const State state = State::from_key(states[source]);
    Span arcs_a = leaving(a, state.a);
    Span arcs_b = leaving(b, state.b);
    if (epsilon_is_special) {
      const Span epsilons_a = with_label(graph_a, arcs_a, kEpsilonLabel);
      const Span epsilons_b = with_label(graph_b, arcs_b, kEpsilonLabel);
      arcs_a.first = epsilons_a.last;
      arcs_b.first = epsilons_b.last;
      if (!state.b_has_begun) {
        for (const int32_t i : epsilons_a) {
          add({graph_a[i].destination, state.b, false}, kEpsilonLabel, i, kNoArc);
        }
      }
      // Once b has begun, a can only go on with a match. The bit matters only if a has epsilons.
      if (arcs_a.size() > 0) {
        for (const int32_t j : epsilons_b) {
          add({state.a, graph_b[j].destination, epsilons_a.size() > 0}, kEpsilonLabel, kNoArc, j);
        }
      }
    }
    poll_interrupt(std::min(arcs_a.size(), arcs_b.size()));
    if (arcs_a.size() <= arcs_b.size()) {
      for (const int32_t i : arcs_a) {
        for (const int32_t j : with_label(graph_b, arcs_b, graph_a[i].label)) match(i, j);
      }
    } else {
      for (const int32_t j : arcs_b) {
        for (const int32_t i : with_label(graph_a, arcs_a, graph_b[j].label)) match(i, j);
      }
    }
  }
  out.finish(int64_t{states.size()} + 1);
}

}  // namespace asrloss::algorithms
