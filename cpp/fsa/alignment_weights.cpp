#include "fsa/alignment_weights.h"

#include <array>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

namespace asrloss {
namespace {

int32_t tokens_begun(const Graph& graph, int32_t arc) { return graph.tokens[arc] == kNone ? 0 : 1; }

// For each node and the end, the tokens that begin after it, or kNone if no path leads on. Nothing
// if that depends on the path.
std::optional<std::vector<int32_t>> tokens_to_come(const Graph& graph) {
  std::vector<int32_t> counts(graph.num_nodes() + 1, kNone);
  counts.back() = 0;
  for (std::vector<int32_t> open{graph.num_nodes()}; !open.empty();) {
    const int32_t node = open.back();
    open.pop_back();
    for (int32_t arc = graph.first_arc[node]; arc < graph.first_arc[node + 1]; ++arc) {
      const int32_t count = counts[node] + tokens_begun(graph, arc);
      const int32_t known = std::exchange(counts[graph.sources[arc]], count);
      if (known == kNone) open.push_back(graph.sources[arc]);
      if (known != kNone && known != count) return std::nullopt;
    }
  }
  return counts;
}

Graph with_clock(const Graph& graph, int32_t clock) {
  GraphBuilder builder;
  builder.reserve(3 * static_cast<size_t>(graph.num_nodes()), 2 * graph.sources.size());
  std::vector<int32_t> copies(graph.num_nodes() + 1, GraphBuilder::kEnd);
  copies[0] = GraphBuilder::kStart;
  std::vector<int32_t> destinations(graph.num_arcs(), GraphBuilder::kEnd);
  for (int32_t node = 1; node < graph.num_nodes(); ++node) {
    std::array<int32_t, 2> steps{kNone, kNone};  // by the tokens begun
    for (int32_t arc = graph.first_arc[node]; arc < graph.first_arc[node + 1]; ++arc) {
      if (node >= graph.num_emitting()) break;
      int32_t& step = steps[tokens_begun(graph, arc)];
      if (step == kNone) step = builder.add_emitting(clock + tokens_begun(graph, arc));
      destinations[arc] = step;
    }
    copies[node] = builder.add_like(graph, node);
    for (const int32_t step : steps) {
      if (step != kNone) builder.add_arc(step, copies[node]);
    }
  }
  for (int32_t node = 1; node <= graph.num_nodes(); ++node) {
    for (int32_t arc = graph.first_arc[node]; arc < graph.first_arc[node + 1]; ++arc) {
      builder.add_arc(copies[graph.sources[arc]],
                      node < graph.num_emitting() ? destinations[arc] : copies[node],
                      graph.weights[arc], graph.tokens[arc]);
    }
  }
  return builder.finish();
}

}  // namespace

// A token that begins at frame t is still to come in t of the frames. So the penalty is the same as
// `penalty * (frames / 2)` once for each token, less `penalty` in every frame for each token to
// come, and neither of those depends on t.
DelayedGraph with_delay_penalty(Graph graph, double penalty, int64_t frames, int32_t clock) {
  const std::optional<std::vector<int32_t>> to_come = tokens_to_come(graph);
  if (!to_come) return {with_clock(graph, clock), 2};
  const int64_t middle = frames / 2;
  for (int32_t node = 1; node < graph.num_emitting(); ++node) {
    for (int32_t arc = graph.first_arc[node]; arc < graph.first_arc[node + 1]; ++arc) {
      const int64_t times = tokens_begun(graph, arc) * middle - (*to_come)[node];
      graph.weights[arc].constant += penalty * static_cast<double>(times);
    }
  }
  return {std::move(graph)};
}

Graph with_column_parameters(Graph graph) {
  if (graph.num_parameters > 0) throw std::invalid_argument("the graph has parameters already");
  for (int32_t node = 1; node < graph.num_emitting(); ++node) {
    for (int32_t arc = graph.first_arc[node]; arc < graph.first_arc[node + 1]; ++arc) {
      graph.weights[arc].parameter = graph.columns[graph.slots[node]];
    }
  }
  graph.num_parameters = graph.columns.empty() ? 0 : graph.columns.back() + 1;
  return graph;
}

}  // namespace asrloss
