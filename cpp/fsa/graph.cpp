#include "fsa/graph.h"

#include <algorithm>
#include <deque>
#include <stdexcept>
#include <utility>

#include "fsa/groups.h"

namespace asrloss {
namespace {

// Breadth-first search where a step costs 0 or 1: `neighbours(node, visit)` calls
// `visit(next, cost)`.
template <class Neighbours>
std::vector<int32_t> distances(const Graph& graph, int32_t origin, const Neighbours& neighbours) {
  std::vector<int32_t> distance(graph.num_nodes() + 1, kUnreachable);
  distance[origin] = 0;
  for (std::deque<int32_t> queue{origin}; !queue.empty();) {
    const int32_t node = queue.front();
    queue.pop_front();
    neighbours(node, [&](int32_t next, bool costs) {
      const int32_t reached = distance[node] + (costs ? 1 : 0);
      if (reached >= distance[next]) return;
      distance[next] = reached;
      queue.insert(costs ? queue.end() : queue.begin(), next);
    });
  }
  return distance;
}

// Whether no arc leads to an earlier node, as in most transcripts. One pass then finds distances.
bool is_in_order(const Graph& graph) {
  for (int32_t node = 0; node < graph.num_nodes(); ++node) {
    for (int32_t arc = graph.first_arc[node]; arc < graph.first_arc[node + 1]; ++arc) {
      if (graph.sources[arc] > node) return false;
    }
  }
  return true;
}

// `to` is reached from `from` by entering `node`.
void relax(const Graph& graph, int32_t node, int32_t from, int32_t& to) {
  if (from != kUnreachable) to = std::min(to, from + (node < graph.num_emitting() ? 1 : 0));
}

// Inline, where the builtin would be a call unless the build could assume the instruction.
int32_t count_bits(uint64_t bits) {
  bits -= bits >> 1U & 0x5555555555555555U;
  bits = (bits & 0x3333333333333333U) + (bits >> 2U & 0x3333333333333333U);
  bits = (bits + (bits >> 4U)) & 0x0f0f0f0f0f0f0f0fU;
  return static_cast<int32_t>(bits * 0x0101010101010101U >> 56U);
}

}  // namespace

int32_t Graph::max_arcs_into_node() const {
  int32_t most = 0;
  for (int32_t node = 0; node < num_nodes(); ++node) {
    most = std::max(most, first_arc[node + 1] - first_arc[node]);
  }
  return most;
}

bool Graph::is_chain_of_loops() const {
  const int32_t last = num_nodes() - 1;
  if (last < 1 || num_stages() > 1 || num_arcs() != 2 * int64_t{last} + 1) return false;
  bool is_chain = first_final_arc() == 2 * last && sources.back() == last;
  for (int32_t node = 1, arc = 0; node <= last; ++node, arc += 2) {
    const auto [low, high] = std::minmax(sources[arc], sources[arc + 1]);
    is_chain &= first_arc[node] == arc && low == node - 1 && high == node;
  }
  return is_chain;
}

std::vector<int32_t> frames_from_start(const Graph& graph) {
  if (is_in_order(graph)) {
    std::vector<int32_t> distance(graph.num_nodes() + 1, kUnreachable);
    distance.front() = 0;
    for (int32_t node = 1; node <= graph.num_nodes(); ++node) {
      for (int32_t arc = graph.first_arc[node]; arc < graph.first_arc[node + 1]; ++arc) {
        relax(graph, node, distance[graph.sources[arc]], distance[node]);
      }
    }
    return distance;
  }
  std::vector<int32_t> destinations(graph.num_arcs());
  for (int32_t node = 0; node <= graph.num_nodes(); ++node) {
    std::fill(destinations.begin() + graph.first_arc[node],
              destinations.begin() + graph.first_arc[node + 1], node);
  }
  const Groups leaving =
      group(destinations.size(), graph.num_nodes() + 1, [&](size_t i) { return graph.sources[i]; });
  return distances(graph, 0, [&](int32_t node, const auto& visit) {
    for (int32_t i = leaving.first[node]; i < leaving.first[node + 1]; ++i) {
      const int32_t next = destinations[leaving.order[i]];
      visit(next, next < graph.num_emitting());
    }
  });
}

std::vector<int32_t> frames_to_end(const Graph& graph) {
  if (is_in_order(graph)) {
    std::vector<int32_t> distance(graph.num_nodes() + 1, kUnreachable);
    distance.back() = 0;
    for (int32_t node = graph.num_nodes(); node > 0; --node) {
      for (int32_t arc = graph.first_arc[node]; arc < graph.first_arc[node + 1]; ++arc) {
        relax(graph, node, distance[node], distance[graph.sources[arc]]);
      }
    }
    return distance;
  }
  return distances(graph, graph.num_nodes(), [&](int32_t node, const auto& visit) {
    for (int32_t arc = graph.first_arc[node]; arc < graph.first_arc[node + 1]; ++arc) {
      visit(graph.sources[arc], node < graph.num_emitting());
    }
  });
}

std::vector<int32_t> compact(int32_t* first, int32_t* last) {
  if (first == last) return {};
  std::vector<int32_t> distinct;
  const int64_t bound = int64_t{*std::max_element(first, last)} + 1;
  if (bound > 256 * (last - first)) {  // a table would cost more than sorting
    distinct.assign(first, last);
    std::sort(distinct.begin(), distinct.end());
    distinct.erase(std::unique(distinct.begin(), distinct.end()), distinct.end());
    std::transform(first, last, first, [&](int32_t value) {
      return std::lower_bound(distinct.begin(), distinct.end(), value) - distinct.begin();
    });
    return distinct;
  }
  struct Word {
    uint64_t bits = 0;   // which of its 64 values occur
    int32_t before = 0;  // how many lower ones do
  };
  std::vector<Word> words(bound / 64 + 1);
  const auto bit = [](uint32_t value) { return uint64_t{1} << value % 64; };
  std::for_each(first, last, [&](uint32_t value) { words[value / 64].bits |= bit(value); });
  int32_t count = 0;
  for (Word& word : words) word.before = std::exchange(count, count + count_bits(word.bits));
  distinct.resize(count);
  std::transform(first, last, first, [&](int32_t value) {
    const Word& word = words[value / 64];
    const int32_t place = word.before + count_bits(word.bits & (bit(value) - 1));
    distinct[place] = value;
    return place;
  });
  return distinct;
}

void GraphBuilder::reserve(size_t nodes, size_t arcs) {
  columns_.reserve(nodes);
  arcs_.reserve(arcs);
}

int32_t GraphBuilder::add_emitting(int32_t column) {
  columns_.push_back(column);
  return static_cast<int32_t>(columns_.size()) - 1;
}

void GraphBuilder::add_arc(int32_t source, int32_t destination, Weight weight, int32_t token) {
  if (arcs_.size() >= kMostArcs) check_arc_count(kMostArcs + 1);
  arcs_.push_back({source, destination, token, weight});
}

// 0 for an emitting node; otherwise one more than the latest stage that it reads.
std::vector<int32_t> GraphBuilder::stage_of_nodes() const {
  const auto num_nodes = static_cast<int32_t>(columns_.size());
  std::vector<int32_t> stage(num_nodes);
  std::vector<int32_t> unread(num_nodes);
  std::vector<const Arc*> inner;
  for (const Arc& arc : arcs_) {
    if (arc.destination == kEnd || columns_[arc.destination] != kNone) continue;
    if (columns_[arc.source] != kNone) continue;
    inner.push_back(&arc);
    ++unread[arc.destination];
  }
  std::vector<int32_t> ready;
  for (int32_t node = 0; node < num_nodes; ++node) {
    stage[node] = columns_[node] == kNone ? 1 : 0;
    if (stage[node] == 1 && unread[node] == 0) ready.push_back(node);
  }
  const Groups leaving = group(inner.size(), num_nodes, [&](size_t i) { return inner[i]->source; });
  size_t followed = 0;
  while (!ready.empty()) {
    const int32_t node = ready.back();
    ready.pop_back();
    for (int32_t i = leaving.first[node]; i < leaving.first[node + 1]; ++i, ++followed) {
      const int32_t next = inner[leaving.order[i]]->destination;
      stage[next] = std::max(stage[next], stage[node] + 1);
      if (--unread[next] == 0) ready.push_back(next);
    }
  }
  if (followed != inner.size()) {
    throw std::invalid_argument("the arcs labelled 0 take no frame, and they form a cycle");
  }
  return stage;
}

Graph GraphBuilder::finish() const {
  const auto num_nodes = static_cast<int32_t>(columns_.size());
  const std::vector<int32_t> stage = stage_of_nodes();
  Groups staged = group(stage.size(), *std::max_element(stage.begin(), stage.end()) + 1,
                        [&](size_t node) { return stage[node]; });
  std::vector<int32_t> numbers(num_nodes);
  for (int32_t i = 0; i < num_nodes; ++i) numbers[staged.order[i]] = i;

  Graph graph;
  graph.stages = std::move(staged.first);
  graph.slots.resize(graph.num_emitting());
  for (int32_t i = 0; i < graph.num_emitting(); ++i) graph.slots[i] = columns_[staged.order[i]];
  graph.columns = compact(graph.slots.data() + 1, graph.slots.data() + graph.slots.size());

  Groups entering = group(arcs_.size(), num_nodes + 1, [&](size_t i) {
    return arcs_[i].destination == kEnd ? num_nodes : numbers[arcs_[i].destination];
  });
  graph.first_arc = std::move(entering.first);
  graph.sources.resize(arcs_.size());
  graph.weights.resize(arcs_.size());
  graph.tokens.resize(arcs_.size());
  for (size_t i = 0; i < arcs_.size(); ++i) {
    const Arc& arc = arcs_[entering.order[i]];
    graph.sources[i] = numbers[arc.source];
    graph.weights[i] = arc.weight;
    graph.tokens[i] = arc.label;
    graph.num_parameters = std::max(graph.num_parameters, arc.weight.parameter + 1);
  }
  return graph;
}

Graph lay_out(const Acceptor& acceptor) {
  const std::vector<Arc>& arcs = acceptor.arcs();
  const int32_t num_states = acceptor.num_states();
  Groups entering = group(arcs.size(), num_states + 1, [&](size_t i) {
    return arcs[i].label == kFinal ? num_states : arcs[i].destination;
  });
  GraphBuilder builder;
  std::vector<int32_t> node_of_state(num_states);
  std::vector<int32_t> node_of_arc(arcs.size(), GraphBuilder::kEnd);
  std::vector<int32_t> parts;
  std::vector<bool> is_left(num_states);
  for (const Arc& arc : arcs) is_left[arc.source] = true;
  for (int32_t state = 0; state < num_states; ++state) {
    const auto first = entering.order.begin() + entering.first[state];
    const auto last = entering.order.begin() + entering.first[state + 1];
    // Such is an Fsa's final state. Its node would add a stage to every frame.
    if (state > 0 && first == last && !is_left[state]) continue;
    std::sort(first, last, [&](int32_t a, int32_t b) { return arcs[a].label < arcs[b].label; });
    const auto emitting =
        std::find_if(first, last, [&](int32_t arc) { return arcs[arc].label != kEpsilon; });
    parts.assign(state == 0 ? 1 : 0, GraphBuilder::kStart);
    for (auto arc = emitting; arc != last; ++arc) {
      if (arc == emitting || arcs[*arc].label != arcs[*(arc - 1)].label) {
        parts.push_back(builder.add_emitting(arcs[*arc].label));
      }
      node_of_arc[*arc] = parts.back();
    }
    // A state that is entered in only one way needs no node to gather its parts.
    if (parts.size() == 1 && emitting == first) {
      node_of_state[state] = parts[0];
      continue;
    }
    node_of_state[state] = builder.add_non_emitting();
    for (const int32_t part : parts) builder.add_arc(part, node_of_state[state]);
    for (auto arc = first; arc != emitting; ++arc) node_of_arc[*arc] = node_of_state[state];
  }
  for (size_t i = 0; i < arcs.size(); ++i) {
    builder.add_arc(node_of_state[arcs[i].source], node_of_arc[i], arcs[i].weight);
  }
  return builder.finish();
}

}  // namespace asrloss
