// A shared graph's arc weights as float32 probabilities, bounded from above and from below.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

constexpr float kTiniest = 0x1p-126F;
constexpr float kRaised = 2 * kTiniest;  // above any emission or weight that underflows

struct ScaledWeights {
  // Emitting arcs are divided by 2^shift, which brings the highest near 1.
  int32_t shift = 0;
  float* by_arc = nullptr;  // flushed where they underflow; zero for the tiles' padding
  float* upper = nullptr;   // as the forward tiles read them, raised where they underflow
  float* lower = nullptr;   // as the backward tiles read them
  std::vector<std::pair<int32_t, int32_t>> raised_arcs;  // source and destination
  double best_final = 0;  // a log, by which the final arcs are divided
  double* finals = nullptr;

  // Returns false if a weight is out of range.
  bool convert(const Graph& graph, const Tiles& tiles, const double* logs, Scratch& scratch) {
    const int64_t emitting = graph.first_arc[graph.num_emitting()];
    const int64_t inner = graph.first_final_arc();
    const auto highest = [&](int64_t first, int64_t last) {
      return first == last ? 0 : *std::max_element(logs + first, logs + last);
    };
    const double top = highest(0, emitting);
    best_final = highest(inner, graph.num_arcs());
    if (top > kRange || highest(emitting, inner) > 20 || is_huge(best_final)) return false;
    if (top > -kRange / 2) shift = static_cast<int32_t>(std::rint(top / kLn2));

    by_arc = scratch.take<float>(graph.num_arcs() + kWidth);
    for (const bool emits : {true, false}) {
      const int64_t last = emits ? emitting : inner;
      for (int64_t arc = emits ? 0 : emitting; arc < last; arc += kWidth) {
        store(by_arc + arc,
              scaled_to(exp_of_weights(logs + arc, last - arc), splat(emits ? shift : 0)));
      }
    }
    by_arc[graph.num_arcs()] = 0;
    finals = scratch.take<double>(graph.num_arcs() - inner);
    for (int64_t arc = inner; arc < graph.num_arcs(); ++arc) {
      finals[arc - inner] = std::exp(logs[arc] - best_final);
    }

    const std::vector<int32_t>& entering = tiles.forward.arcs;
    upper = scratch.take<float>(static_cast<int64_t>(entering.size()));
    for (size_t i = 0; i < entering.size(); ++i) {
      const int32_t arc = entering[i];
      upper[i] = by_arc[arc];
      if (upper[i] == 0 && arc < inner && logs[arc] > -kInfinity) {
        upper[i] = kRaised;
        const auto next = std::upper_bound(graph.first_arc.begin(), graph.first_arc.end(), arc);
        raised_arcs.emplace_back(graph.sources[arc], next - graph.first_arc.begin() - 1);
      }
    }
    const std::vector<int32_t>& leaving = tiles.backward.arcs;
    lower = scratch.take<float>(static_cast<int64_t>(leaving.size()));
    for (size_t i = 0; i < leaving.size(); ++i) lower[i] = by_arc[leaving[i]];
    return true;
  }

  // As `upper`, but in float64.
  const double* exact(const Graph& graph, const Tiles& tiles, const double* logs,
                      Scratch& scratch) const {
    const std::vector<int32_t>& entering = tiles.forward.arcs;
    const int32_t emitting = graph.first_arc[graph.num_emitting()];
    auto* weights = scratch.take_zeros<double>(static_cast<int64_t>(entering.size()));
    for (size_t i = 0; i < entering.size(); ++i) {
      const int32_t arc = entering[i];
      if (arc == graph.num_arcs()) continue;
      weights[i] = std::exp(logs[arc] - (arc < emitting ? shift * kLn2 : 0));
    }
    return weights;
  }
};

}  // namespace asrloss::cpu::ASRLOSS_ISA
