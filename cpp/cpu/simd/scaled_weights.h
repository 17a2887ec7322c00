// A shared graph's arc weights as float32 probabilities, raised where they underflow.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

constexpr float kRaised = 0x1p-125F;  // above any emission or weight that underflows

struct ScaledWeights {
  // Emitting arcs are divided by 2^shift, which brings the highest near 1.
  int32_t shift = 0;
  float* entering = nullptr;  // as the forward tiles read them
  float* leaving = nullptr;   // as the backward tiles read them
  float* counted = nullptr;   // as the tiles in which arcs are counted read them
  std::vector<std::pair<int32_t, int32_t>> raised_arcs;  // source and destination
  double best_final = 0;  // a log, by which the final arcs are divided
  double* finals = nullptr;

  // Returns false if a weight is out of range.
  bool convert(const Graph& graph, const Tiles& tiles, const double* logs, bool wants_counts,
               Scratch& scratch) {
    const int64_t emitting = graph.first_arc[graph.num_emitting()];
    const int64_t inner = graph.first_final_arc();
    const double top = highest(logs, emitting);
    best_final = highest(logs + inner, graph.num_arcs() - inner);
    if (top > kRange || highest(logs + emitting, inner - emitting) > 20 || is_huge(best_final))
      return false;
    if (top > -kRange / 2) shift = static_cast<int32_t>(std::rint(top / kLn2));

    auto* by_arc = scratch.take<float>(graph.num_arcs() + kWidth);
    for (const bool emits : {true, false}) {
      const int64_t last = emits ? emitting : inner;
      for (int64_t arc = emits ? 0 : emitting; arc < last; arc += kWidth) {
        const Floats weights =
            scaled_to(exp_of_weights(logs + arc, last - arc), splat(emits ? shift : 0));
        store(by_arc + arc, weights);
        if (any_above(-weights, -kRaised))
          raise(graph, logs, arc, std::min(arc + kWidth, last), by_arc);
      }
    }
    by_arc[graph.num_arcs()] = 0;
    by_arc[graph.num_arcs() + 1] = 1;
    finals = scratch.take<double>(graph.num_arcs() - inner);
    for (int64_t arc = inner; arc < graph.num_arcs(); ++arc) {
      finals[arc - inner] = std::exp(logs[arc] - best_final);
    }

    entering = gather(by_arc, tiles.forward.arcs, scratch);
    leaving = gather(by_arc, tiles.backward.arcs, scratch);
    counted =
        wants_counts && tiles.has_hubs() ? gather(by_arc, tiles.counted().arcs, scratch) : entering;
    return true;
  }

  // As `entering`, but in float64.
  const double* exact(const Graph& graph, const Tiles& tiles, const double* logs,
                      Scratch& scratch) const {
    const std::vector<int32_t>& arcs = tiles.forward.arcs;
    const int32_t emitting = graph.first_arc[graph.num_emitting()];
    auto* weights = scratch.take_zeros<double>(static_cast<int64_t>(arcs.size()));
    for (size_t i = 0; i < arcs.size(); ++i) {
      const int32_t arc = arcs[i];
      if (arc == graph.num_arcs()) continue;
      weights[i] =
          arc > graph.num_arcs() ? 1 : std::exp(logs[arc] - (arc < emitting ? shift * kLn2 : 0));
    }
    return weights;
  }

 private:
  static double highest(const double* logs, int64_t count) {
    if (count == 0) return 0;
    Doubles most = splat(-kInfinity);
    for (; count >= kHalf; count -= kHalf, logs += kHalf) most = max(most, load<Doubles>(logs));
    double found = count == 0 ? -kInfinity : *std::max_element(logs, logs + count);
    for (int lane = 0; lane < kHalf; ++lane) found = std::max(found, double{most[lane]});
    return found;
  }

  void raise(const Graph& graph, const double* logs, int64_t first, int64_t last, float* by_arc) {
    for (int64_t arc = first; arc < last; ++arc) {
      if (by_arc[arc] >= kRaised || logs[arc] == -kInfinity) continue;
      by_arc[arc] = kRaised;
      const auto next = std::upper_bound(graph.first_arc.begin(), graph.first_arc.end(), arc);
      raised_arcs.emplace_back(graph.sources[arc], next - graph.first_arc.begin() - 1);
    }
  }

  static float* gather(const float* by_arc, const std::vector<int32_t>& arcs, Scratch& scratch) {
    auto* weights = scratch.take<float>(static_cast<int64_t>(arcs.size()));
    std::transform(arcs.begin(), arcs.end(), weights, [&](int32_t arc) { return by_arc[arc]; });
    return weights;
  }
};

}  // namespace asrloss::cpu::ASRLOSS_ISA
