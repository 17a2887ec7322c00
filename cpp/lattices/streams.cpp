#include "lattices/streams.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>

#include "algorithms/traversal.h"
#include "fsa/floats.h"
#include "fsa/numbering.h"
#include "lattices/dag.h"

namespace asrloss::lattices {
namespace {

using algorithms::kNoArc;

constexpr int32_t kDropped = -1;

// How many contexts there can be. Throws unless a key can hold each with each state of the graph.
uint64_t count_histories(const StreamConfig& config, int32_t num_states) {
  uint64_t count = 1;
  for (int32_t k = 0; k < config.context_size; ++k) {
    if (count > std::numeric_limits<uint64_t>::max() / config.num_classes / num_states) {
      throw std::invalid_argument(
          "vocab_size to the power of decoder_history_len, times the graph's " +
          std::to_string(num_states) + " states, must be below 2**64");
    }
    count *= config.num_classes;
  }
  return count;
}

// The places in `reached` of the states that pruning leaves, in order of key.
std::vector<int32_t> survivors(const Layer& reached, const StreamConfig& config) {
  const std::vector<Layer::State>& states = reached.states;
  std::vector<int32_t> best(states.size());
  std::iota(best.begin(), best.end(), 0);
  const auto last = best.begin() + std::min<int64_t>(config.max_states, narrow(best.size()));
  std::partial_sort(best.begin(), last, best.end(), [&](int32_t i, int32_t j) {
    return std::tie(states[j].score, states[i].key) < std::tie(states[i].score, states[j].key);
  });
  best.erase(last, best.end());

  std::vector<int32_t> kept;
  Numbering<uint64_t> ranks;
  for (const int32_t i : best) {
    if (states[i].score < states[best[0]].score - config.beam) break;
    if (ranks.number(reached.history(states[i])) < config.max_contexts) kept.push_back(i);
  }
  std::sort(kept.begin(), kept.end(),
            [&](int32_t i, int32_t j) { return states[i].key < states[j].key; });
  return kept;
}

Layer empty_after(const Layer& layer) {
  Layer next(layer.graph);
  next.states.clear();
  next.num_sources = layer.states.size();
  return next;
}

// Every step within the beam, and the states that they reach, in no order.
Layer expand(const Layer& layer, Floats scores, Floats log_probs, int64_t first,
             const StreamConfig& config) {
  Layer next = empty_after(layer);
  if (layer.states.empty()) return next;
  const algorithms::Graph& graph = *layer.graph;
  const uint64_t forgetting = count_histories(config, graph.num_states()) / config.num_classes;
  double floor = kNoPath;
  for (const Layer::State& state : layer.states) floor = std::max(floor, state.score - config.beam);

  Numbering<uint64_t> places;
  for (int32_t source = 0; source < narrow(layer.states.size()); ++source) {
    const Layer::State& state = layer.states[source];
    const int64_t row = first + int64_t{state.context} * config.num_classes;
    const auto step = [&](int32_t arc, int32_t label, uint64_t key) {
      const double emitted = log_probs[row + label];
      const double score = state.score + emitted + (arc == kNoArc ? 0 : scores[arc]);
      next.spoiled |= !(score < -kNoPath);
      if (next.spoiled || score == kNoPath || (label > 0 && score < floor)) return;
      const int32_t place = places.number(key);
      if (place == narrow(next.states.size())) next.states.push_back({key, score, 0});
      next.states[place].score = std::max(next.states[place].score, score);
      next.steps.push_back({source, place, arc, emitted});
    };
    step(kNoArc, 0, state.key);
    const int32_t from = layer.graph_state(state);
    const uint64_t history = layer.history(state);
    const uint64_t shifted = history % forgetting * config.num_classes;
    poll_interrupt(graph.end(from) - graph.begin(from));
    for (int32_t i = graph.begin(from); i < graph.end(from); ++i) {
      const int32_t label = graph[i].label;
      if (label == kFinal) continue;
      if (label >= config.num_classes) graph.fail("a label is not below vocab_size");
      step(i, label,
           (label == 0 ? history : shifted + label) * graph.num_states() + graph[i].destination);
    }
  }
  return next;
}

// The steps from the last layer to the end, which is state 0 of one more.
std::vector<Layer::Step> final_steps(const Layer& layer, Floats scores, bool allow_partial) {
  const algorithms::Graph& graph = *layer.graph;
  const int32_t count = narrow(layer.states.size());
  std::vector<Layer::Step> steps;
  for (int32_t source = 0; source < count; ++source) {
    const int32_t from = layer.graph_state(layer.states[source]);
    for (int32_t i = graph.begin(from); i < graph.end(from); ++i) {
      if (graph[i].label == kFinal && scores[i] != kNoPath) steps.push_back({source, 0, i, 0});
    }
  }
  if (steps.empty() && allow_partial) {
    for (int32_t source = 0; source < count; ++source) steps.push_back({source, 0, kNoArc, 0});
  }
  return steps;
}

}  // namespace

Layer::Layer(std::shared_ptr<const algorithms::Graph> source) : graph(std::move(source)) {
  if (!graph->empty()) states.push_back({0, 0, 0});
}

double Floats::operator[](int64_t i) const {
  return load_float(data + i * (is_double ? sizeof(double) : sizeof(float)), is_double);
}

void write_contexts(const Layer& layer, const StreamConfig& config, std::vector<int32_t>& tokens) {
  int32_t written = 0;
  for (const Layer::State& state : layer.states) {
    if (state.context < written) continue;
    ++written;
    tokens.resize(tokens.size() + config.context_size);
    auto token = tokens.rbegin();
    uint64_t history = layer.history(state);
    for (int32_t k = 0; k < config.context_size; ++k, history /= config.num_classes) {
      *token++ = static_cast<int32_t>(history % config.num_classes);
    }
  }
}

Layer advance(const Layer& layer, Floats scores, Floats log_probs, int64_t first,
              const StreamConfig& config) {
  const Layer reached = expand(layer, scores, log_probs, first, config);
  Layer next = empty_after(layer);
  next.spoiled = reached.spoiled;
  if (next.spoiled) return next;
  std::vector<int32_t> number(reached.states.size(), kDropped);
  for (const int32_t place : survivors(reached, config)) {
    Layer::State state = reached.states[place];
    const bool shared =
        !next.states.empty() && next.history(next.states.back()) == next.history(state);
    state.context = next.num_contexts() - (shared ? 1 : 0);
    number[place] = narrow(next.states.size());
    next.states.push_back(state);
  }
  for (Layer::Step step : reached.steps) {
    step.destination = number[step.destination];
    if (step.destination != kDropped) next.steps.push_back(step);
  }
  return next;
}

StreamLattice join_layers(const std::vector<const Layer*>& layers, Floats scores,
                          bool allow_partial) {
  const int32_t length = narrow(layers.size()) - 1;
  const algorithms::Graph& graph = *layers.at(0)->graph;
  std::vector<int32_t> first{0};  // of each layer's states, and of the end
  for (int32_t t = 0; t <= length; ++t) {
    const Layer& layer = *layers[t];
    if (layer.graph.get() != &graph ||
        (t > 0 && layer.num_sources != layers[t - 1]->states.size())) {
      throw std::invalid_argument("the layers are not those of one stream");
    }
    if (layer.spoiled) {
      throw std::invalid_argument("at frame " + std::to_string(t - 1) +
                                  ", logprobs or the graph has a score of NaN or +inf");
    }
    first.push_back(narrow(first.back() + layer.states.size()));
  }
  const std::vector<Layer::Step> ends = final_steps(*layers.back(), scores, allow_partial);
  const auto steps_from = [&](int32_t t) -> const std::vector<Layer::Step>& {
    return t < length ? layers[t + 1]->steps : ends;
  };

  std::vector<bool> useful(first.back() + 1, false);
  useful.back() = !ends.empty();
  for (int32_t t = length; t >= 0; --t) {
    for (const Layer::Step& step : steps_from(t)) {
      if (useful[first[t + 1] + step.destination]) useful[first[t] + step.source] = true;
    }
  }
  const std::vector<int32_t> number = algorithms::renumber(useful);
  StreamLattice lattice;
  for (int32_t t = 0; t <= length; ++t) {
    for (const Layer::Step& step : steps_from(t)) {
      const int32_t destination = first[t + 1] + step.destination;
      if (!useful[destination]) continue;
      const int32_t read = step.arc == kNoArc ? 0 : graph[step.arc].label;
      lattice.out.add(
          {number[first[t] + step.source], number[destination], t < length ? read : kFinal},
          step.arc);
      lattice.out.extra.push_back(layers[t]->states[step.source].context);
      lattice.frames.push_back(t);
      lattice.emitted.push_back(step.emitted);
    }
  }
  lattice.out.finish(number.back());
  return lattice;
}

}  // namespace asrloss::lattices
