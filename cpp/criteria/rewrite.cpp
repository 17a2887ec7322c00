#include "criteria/rewrite.h"

#include <map>
#include <tuple>

#include "fsa/interrupt.h"

namespace asrloss::criteria {
namespace {

// kNone for the start, the end and a non-emitting node.
int32_t column_of(const Graph& graph, int32_t node) {
  return node > 0 && node < graph.num_emitting() ? graph.columns[graph.slots[node]] : kNone;
}

class Product {
 public:
  Product(const Graph& graph, const Acceptor& columns)
      : graph_(graph), columns_(columns), leaving_(graph.num_nodes()) {
    for (int32_t node = 0; node <= graph.num_nodes(); ++node) {
      for (int32_t arc = graph.first_arc[node]; arc < graph.first_arc[node + 1]; ++arc) {
        leaving_[graph.sources[arc]].emplace_back(arc, node);
      }
    }
  }

  Graph build() const {
    // Sorted by the nodes of `graph`, which keeps neighbours close.
    std::map<Pair, int32_t> nodes{{Pair{}, GraphBuilder::kStart}};
    for (std::vector<Pair> unseen{Pair{}}; !unseen.empty();) {
      const Pair pair = unseen.back();
      unseen.pop_back();
      follow(pair, [&](const Pair& next, Weight /*weight*/, int32_t /*token*/) {
        if (!is_end(next) && nodes.try_emplace(next).second) unseen.push_back(next);
      });
    }
    GraphBuilder builder;
    for (auto& [pair, node] : nodes) {
      if (pair == Pair{}) continue;
      const auto [own, state, backed_off] = pair;
      node = builder.add_emitting(backed_off ? kNone : column_of(graph_, own));
    }
    for (const auto& entry : nodes) {
      follow(entry.first, [&](const Pair& next, Weight weight, int32_t token) {
        builder.add_arc(entry.second, is_end(next) ? GraphBuilder::kEnd : nodes.at(next), weight,
                        token);
      });
    }
    return builder.finish();
  }

 private:
  // A node of the graph, a state of the acceptor, and whether an epsilon arc led to that state.
  using Pair = std::tuple<int32_t, int32_t, bool>;

  bool is_end(const Pair& pair) const { return std::get<0>(pair) == graph_.num_nodes(); }

  template <class Visit>
  void follow(const Pair& pair, const Visit& visit) const {
    const auto [node, state, backed_off] = pair;
    poll_interrupt(static_cast<int64_t>(leaving_[node].size()));
    // Only directly after a frame, or a path could back off on either side of a hub.
    if (node < graph_.num_emitting()) {
      for (const Arc& arc : columns_.leaving(state, kEpsilon)) {
        visit({node, arc.destination, true}, arc.weight, kNone);
      }
    }
    for (const auto& [arc, next] : leaving_[node]) {
      const double constant = graph_.weights[arc].constant;
      const bool ends = next == graph_.num_nodes();
      if (!ends && next >= graph_.num_emitting()) {
        visit({next, state, false}, {constant}, graph_.tokens[arc]);
        continue;
      }
      for (const Arc& match : columns_.leaving(state, ends ? kFinal : column_of(graph_, next))) {
        visit({next, match.destination, false},
              {constant + match.weight.constant, match.weight.parameter}, graph_.tokens[arc]);
      }
    }
  }

  const Graph& graph_;
  const Acceptor& columns_;
  std::vector<std::vector<std::pair<int32_t, int32_t>>> leaving_;  // (arc, its destination)
};

}  // namespace

Graph in_two_steps(const Graph& graph) {
  GraphBuilder builder;
  std::vector<int32_t> firsts(graph.num_nodes() + 1, GraphBuilder::kEnd);
  std::vector<int32_t> seconds(graph.num_nodes(), GraphBuilder::kStart);
  for (int32_t node = 1; node < graph.num_nodes(); ++node) {
    const int32_t column = column_of(graph, node);
    firsts[node] = seconds[node] = builder.add_emitting(column);
    if (column == kNone) continue;
    seconds[node] = builder.add_emitting(column);
    builder.add_arc(firsts[node], seconds[node]);
  }
  for (int32_t node = 1; node <= graph.num_nodes(); ++node) {
    for (int32_t arc = graph.first_arc[node]; arc < graph.first_arc[node + 1]; ++arc) {
      builder.add_arc(seconds[graph.sources[arc]], firsts[node], graph.weights[arc],
                      graph.tokens[arc]);
    }
  }
  return builder.finish();
}

Graph respell(const Graph& graph, const std::vector<std::vector<int32_t>>& spellings) {
  GraphBuilder builder;
  for (int32_t node = 1; node < graph.num_nodes(); ++node) {
    builder.add_emitting(column_of(graph, node));
  }
  for (int32_t node = 1; node <= graph.num_nodes(); ++node) {
    const int32_t destination = node == graph.num_nodes() ? GraphBuilder::kEnd : node;
    // These first, so that staying in a node still wins a tie with entering it again.
    for (int32_t arc = graph.first_arc[node]; arc < graph.first_arc[node + 1]; ++arc) {
      if (graph.tokens[arc] != kNone) continue;
      builder.add_arc(graph.sources[arc], destination, graph.weights[arc]);
    }
    std::map<int32_t, int32_t> entrances;  // by token: the first node of its chain into this one
    for (int32_t arc = graph.first_arc[node]; arc < graph.first_arc[node + 1]; ++arc) {
      const int32_t token = graph.tokens[arc];
      if (token == kNone) continue;
      const std::vector<int32_t>& spelling = spellings[token];
      const auto [entrance, is_new] = entrances.try_emplace(token, destination);
      for (size_t i = spelling.size() - 1; is_new && i > 0; --i) {
        const int32_t earlier = builder.add_non_emitting();
        builder.add_arc(earlier, entrance->second, {}, spelling[i]);
        entrance->second = earlier;
      }
      builder.add_arc(graph.sources[arc], entrance->second, graph.weights[arc], spelling[0]);
    }
  }
  return builder.finish();
}

Graph intersect(const Graph& graph, const Acceptor& columns) {
  return Product(graph, columns).build();
}

}  // namespace asrloss::criteria
