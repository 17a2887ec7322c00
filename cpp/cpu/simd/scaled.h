// The recursion of graph.h for a shared graph: plain float32 probabilities, one multiply-add per
// arc, one utterance per lane, and a certificate that no range was lost.
//
// Forward, each frame is scaled by a power of two s[t] that brings its sum near 2^kTop:
//
//   a[t] = s[t] (e[t] * W a[t - 1] + floor)
//
// Emissions and weights that underflow are raised to a tiny normal number, and the floor
// covers every product that is flushed, so the total Z of this pass is an upper bound. Backward,
//
//   b[T] = final weights / Z,    b[t - 1] = W' (s[t] e[t] * b[t])
//
// where all that underflows is flushed to zero, so a[0] . b[0] is a lower bound divided by Z. If it
// is 1, the bounds agree, and the occupancies are a[t] * b[t]. Two plain passes would not do: both
// can drop the same best path. As a[t] . b[t] is at most 1 and a[t] is at least 2^-126, b cannot
// overflow and needs no scale of its own.
//
// That comparison sees a gap only above float32's rounding, which is enough for totals and
// posteriors. Arc counts add the gap up over frames, so for them the "leak" is summed directly:
// the occupancy that enters through the floor and through raised emissions and weights.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

constexpr float kTiniest = 0x1p-126F;
constexpr float kRaised = 2 * kTiniest;  // above any emission or weight that underflows
// High, to leave 148 nats below it, but with room above for growth within a frame, and low enough
// that what b flushes is no loss.
constexpr int32_t kTop = 88;

class ScaledRecursion {
 public:
  ScaledRecursion(const Graph& graph, const Tiles& tiles, const double* weights,
                  Range<Utterance<float>> lanes, Scratch& scratch)
      : graph_(graph),
        tiles_(tiles),
        log_weights_(weights),
        lanes_(lanes),
        scratch_(scratch),
        nodes_(graph.num_nodes()),
        num_slots_(std::max<int64_t>(static_cast<int64_t>(graph.columns.size()), 1)),
        floor_(kRaised * static_cast<float>(graph.max_arcs_into_node() + 2)),
        wants_posteriors_(lanes.first->posteriors != nullptr),
        counts_(reinterpret_cast<Floats*>(lanes.first->counts)),
        slots_(graph.slots),
        final_flows_((graph.num_arcs() - graph.first_final_arc()) * lanes.size()) {
    for (const Utterance<float>& lane : lanes) frames_ = std::max(frames_, lane.frames);
    slots_.resize(nodes_ + 1);
    emissions_ = scratch.take<Floats>(frames_ * num_slots_);
    scales_ = scratch.take<Floats>(frames_ + int64_t{1});
    rows_ = scratch.take<Floats>((wants_posteriors_ ? frames_ + 1 : 2) * (nodes_ + 1));
  }

  void run(LaneResult* results) {
    if (!convert_weights()) return;
    convert_emissions();
    forward();
    const Floats agreement = backward();
    for (int lane = 0; lane < lanes_.size(); ++lane) {
      const double total = totals_[lane] + lanes_.first[lane].frames * (shift_ * kLn2);
      const double tolerance = std::clamp(5e-6 * std::abs(total), 5e-6, 5e-5);
      if (faults_[lane] != 0) {
        results[lane] = {kNan};
      } else if (std::isfinite(total) && std::abs(agreement[lane] - 1) <= tolerance) {
        results[lane] = {total, counts_ == nullptr || counts_hold(lane)};
      }
    }
  }

 private:
  bool counts_hold(int lane) const {
    return counted_[lane] < kFloatInfinity &&
           leak_[lane] * (lanes_.first[lane].frames + 1.0) < 1e-5;
  }

  Floats* row(int32_t t) const { return rows_ + (wants_posteriors_ ? t : t % 2) * (nodes_ + 1); }

  // Emitting arcs are divided by 2^shift_, which brings the highest near 1. Returns false if a
  // weight is too high for float32.
  bool convert_weights() {
    const int64_t emitting = graph_.first_arc[graph_.num_emitting()];
    const int64_t inner = graph_.first_final_arc();
    const auto highest = [&](int64_t first, int64_t last) {
      return first == last ? 0 : *std::max_element(log_weights_ + first, log_weights_ + last);
    };
    const double highest_emitting = highest(0, emitting);
    if (highest_emitting > kRange || highest(emitting, inner) > 20) return false;
    if (highest_emitting > -kRange / 2)
      shift_ = static_cast<int32_t>(std::rint(highest_emitting / kLn2));

    arc_weights_ = scratch_.take<float>(graph_.num_arcs() + kWidth);
    for (const bool emits : {true, false}) {
      const int64_t last = emits ? emitting : inner;
      for (int64_t arc = emits ? 0 : emitting; arc < last; arc += kWidth) {
        store(arc_weights_ + arc,
              scaled_to(exp_of_weights(log_weights_ + arc, last - arc), splat(emits ? shift_ : 0)));
      }
    }
    arc_weights_[graph_.num_arcs()] = 0;

    const std::vector<int32_t>& entering = tiles_.forward.arcs;
    upper_weights_ = scratch_.take<float>(static_cast<int64_t>(entering.size()));
    for (size_t i = 0; i < entering.size(); ++i) {
      const int32_t arc = entering[i];
      upper_weights_[i] = arc_weights_[arc];
      if (upper_weights_[i] == 0 && arc < inner && log_weights_[arc] > -kInfinity) {
        upper_weights_[i] = kRaised;
        const auto next = std::upper_bound(graph_.first_arc.begin(), graph_.first_arc.end(), arc);
        raised_arcs_.emplace_back(graph_.sources[arc], next - graph_.first_arc.begin() - 1);
      }
    }
    const std::vector<int32_t>& leaving = tiles_.backward.arcs;
    lower_weights_ = scratch_.take<float>(static_cast<int64_t>(leaving.size()));
    for (size_t i = 0; i < leaving.size(); ++i) lower_weights_[i] = arc_weights_[leaving[i]];
    return true;
  }

  // Each frame is divided by its best emission. Lanes that have ended read zeros.
  void convert_emissions() {
    for (int32_t t = 0; t < frames_; ++t) {
      Floats* frame = emissions_ + t * num_slots_;
      for (int64_t slot = 0; slot < num_slots_; ++slot) frame[slot] = splat(-kFloatInfinity);
      for (int lane = 0; lane < lanes_.size(); ++lane) {
        const Utterance<float>& utterance = lanes_.first[lane];
        if (t >= utterance.frames) continue;
        utterance.read(t, graph_.columns, reinterpret_cast<float*>(frame) + lane, kWidth);
      }
    }
    for (int32_t t = 0; t < frames_; ++t) {
      Floats* frame = emissions_ + t * num_slots_;
      Floats best = frame[0];
      Ints faults{};
      for (int64_t slot = 0; slot < num_slots_; ++slot) {
        best = max(best, frame[slot]);
        faults |= ~(frame[slot] < kFloatInfinity);
      }
      faults_ |= faults;
      best = best > -kFloatInfinity ? best : Floats{};
      for (int64_t slot = 0; slot < num_slots_; ++slot) {
        const Floats emission = scaled_to(exp_of_difference(frame[slot], best), Ints{});
        frame[slot] = faults ? Floats{} : emission;
      }
      for (int lane = 0; lane < kWidth; ++lane) totals_[lane] += best[lane];
    }
  }

  template <bool kEmits>
  Floats forward_tiles(int32_t first, int32_t last, const Floats* from, const Floats* emissions,
                       Floats floor, Floats* to) const {
    const TiledMatrix& matrix = tiles_.forward;
    const int32_t* slots = slots_.data();
    Floats sum{};
    for (int32_t index = first; index < last; ++index) {
      const Tile& tile = matrix.tiles[index];
      const TileSums sums = multiply(matrix, tile, upper_weights_, from);
      Floats tile_sum{};
#pragma GCC unroll 8
      for (int i = 0; i < kTileRows; ++i) {
        const int32_t node = tile.rows[i];
        const Floats value =
            kEmits ? mul_add(sums.rows[i], max(splat(kRaised), emissions[slots[node]]), floor)
                   : sums.rows[i] + floor;
        to[node] = value;
        tile_sum += value;
      }
      sum += tile_sum;
    }
    return sum;
  }

  void forward() {
    const std::vector<int32_t>& stages = tiles_.forward.stages;
    const Floats floor = splat(floor_);
    std::array<int64_t, kWidth> powers{};  // of two, that each lane has been scaled by
    powers.fill(kTop);
    // Tiles write in no useful order, so they write here, where the cache is warm.
    auto* values = scratch_.take<Floats>(nodes_ + 1);
    for (int32_t t = 0; t <= frames_; ++t) {
      Floats sum = splat(std::ldexp(1.0F, kTop));
      if (t == 0) {
        for (int32_t node = 0; node < graph_.num_emitting(); ++node) values[node] = floor;
        values[0] = sum;
      } else {
        sum = forward_tiles<true>(0, stages[1], row(t - 1), emissions_ + (t - 1) * num_slots_,
                                  floor, values);
      }
      sum += forward_tiles<false>(stages[1], stages.back(), values, nullptr, floor, values);
      // If the sum overflowed, so has a value or soon will, and the certificate fails.
      const Ints power = min(kTop + 127 - ((bits_of(sum) >> 23) & 0xFF), splat(100));
      const Floats scale = scales_[t] = from_biased_exponent(power + 127);
      Floats* scaled = row(t);
      for (int64_t node = 0, end = nodes_; node < end; ++node) {
        scaled[node] = max(splat(kTiniest), values[node] * scale);
      }
      for (int lane = 0; lane < lanes_.size(); ++lane) {
        powers[lane] += power[lane];
        if (t != lanes_.first[lane].frames) continue;
        totals_[lane] += finish(lane, scaled) - static_cast<double>(powers[lane]) * kLn2;
      }
    }
  }

  double* final_flows(int lane) {
    return final_flows_.data() + lane * (final_flows_.size() / lanes_.size());
  }

  // Returns a lane's scaled log total, and keeps each final arc's weight divided by it.
  double finish(int lane, const Floats* values) {
    const int32_t first = graph_.first_final_arc();
    const int32_t count = graph_.num_arcs() - first;
    if (count == 0) return -kInfinity;
    const double* weights = log_weights_ + first;
    const double best = *std::max_element(weights, weights + count);
    double* flows = final_flows(lane);
    double sum = 0;
    for (int32_t i = 0; i < count; ++i) {
      flows[i] = std::exp(weights[i] - best);
      sum += flows[i] * values[graph_.sources[first + i]][lane];
    }
    for (int32_t i = 0; i < count; ++i) flows[i] /= sum;
    return best + std::log(sum);
  }

  // Puts b[T] of the lanes that end at t into `finals`, and returns whether there are any.
  bool seed(int32_t t, Floats* finals) {
    bool any = false;
    for (int lane = 0; lane < lanes_.size(); ++lane) {
      if (t != lanes_.first[lane].frames) continue;
      if (!std::exchange(any, true)) std::memset(finals, 0, (nodes_ + 1) * sizeof(Floats));
      const double* flow = final_flows(lane);
      for (int32_t arc = graph_.first_final_arc(); arc < graph_.num_arcs(); ++arc, ++flow) {
        const int32_t node = graph_.sources[arc];
        finals[node][lane] += static_cast<float>(*flow);
        if (counts_ != nullptr) counts_[arc][lane] = static_cast<float>(*flow * row(t)[node][lane]);
      }
    }
    return any;
  }

  void backward_stage(int32_t stage, const Floats* from, const Floats* finals, Floats* to) const {
    const TiledMatrix& matrix = tiles_.backward;
    for (int32_t index = matrix.stages[stage]; index < matrix.stages[stage + 1]; ++index) {
      const Tile& tile = matrix.tiles[index];
      const TileSums sums = multiply(matrix, tile, lower_weights_, from);
#pragma GCC unroll 8
      for (int i = 0; i < kTileRows; ++i) {
        to[tile.rows[i]] = finals == nullptr ? sums.rows[i] : sums.rows[i] + finals[tile.rows[i]];
      }
    }
  }

  // Returns the lower bound divided by the upper one.
  Floats backward() {
    // What an arc's weight multiplies, by destination: s e b of the next frame for an emitting
    // node, and b of this frame for a non-emitting one.
    auto* ahead = scratch_.take_zeros<Floats>(nodes_ + 1);
    auto* emitting = scratch_.take<Floats>(nodes_ + 1);  // b of the emitting nodes
    auto* finals = scratch_.take<Floats>(nodes_ + 1);
    auto* posteriors = scratch_.take_zeros<Floats>(num_slots_);
    if (counts_ != nullptr) {
      std::memset(counts_, 0, (graph_.num_arcs() + size_t{1}) * sizeof(Floats));
      past_values_ = scratch_.take<Floats>(nodes_ * kHistoryStride);
      past_ahead_ = scratch_.take_zeros<Floats>((nodes_ + 1) * kHistoryStride);
    }
    for (int32_t t = frames_;; --t) {
      const Floats* seeds = seed(t, finals) ? finals : nullptr;
      for (int32_t stage = graph_.num_stages() - 1; stage >= 0; --stage) {
        backward_stage(stage, ahead, seeds, stage == 0 ? emitting : ahead);
      }
      if (counts_ != nullptr) {
        add_leak(t, emitting, ahead);
        record(t, ahead);
      }
      if (t == 0) break;
      const Floats* emissions = emissions_ + (t - 1) * num_slots_;
      const Floats scale = scales_[t];
      const Floats* values = row(t);
      const int32_t* slots = slots_.data();
      for (int32_t node = 1, end = graph_.num_emitting(); node < end; ++node) {
        ahead[node] = emitting[node] * scale * emissions[slots[node]];
        if (wants_posteriors_) {
          posteriors[slots[node]] = mul_add(values[node], emitting[node], posteriors[slots[node]]);
        }
      }
      if (wants_posteriors_) report(t - 1, posteriors);
    }
    return emitting[0] * scales_[0] * std::ldexp(1.0F, kTop);
  }

  // Writes a frame's posteriors to their utterances, and clears them.
  void report(int32_t frame, Floats* posteriors) {
    const auto count = static_cast<int64_t>(graph_.columns.size());
    const Floats* emissions = emissions_ + frame * num_slots_;
    Floats sum{};
    Floats raised{};
    for (int64_t slot = 0; slot < count; ++slot) {
      sum += posteriors[slot];
      raised += emissions[slot] < kRaised ? posteriors[slot] : Floats{};
    }
    leak_ += raised;
    const Floats correction = correction_ = sum > 0.5F ? 1 / sum : splat(1.0F);
    for (int64_t slot = 0; slot < count; ++slot) {
      // The floor must not give a score of -inf a gradient.
      posteriors[slot] = emissions[slot] > 0 ? posteriors[slot] * correction : Floats{};
    }
    for (int lane = 0; lane < lanes_.size(); ++lane) {
      if (frame >= lanes_.first[lane].frames) continue;
      float* out = lanes_.first[lane].posteriors + frame * count;
      const float* in = reinterpret_cast<const float*>(posteriors) + lane;
      for (int64_t slot = 0; slot < count; ++slot) out[slot] = in[slot * kWidth];
    }
    std::memset(posteriors, 0, count * sizeof(Floats));
  }

  void add_leak(int32_t t, const Floats* emitting, const Floats* ahead) {
    Floats sum{};
    const int32_t num_emitting = graph_.num_emitting();
    for (int64_t node = 0; node < nodes_; ++node)
      sum += (node < num_emitting ? emitting : ahead)[node];
    leak_ += sum * (scales_[t] * floor_ + kTiniest);
    for (const auto& [source, destination] : raised_arcs_) {
      leak_ += row(t)[source] * ahead[destination] * kRaised;
    }
  }

  // Every arc that leaves at time t has flow a[t][source] * weight * ahead[destination]. Frames
  // are grouped by t alone, so that a lane's sums do not depend on the lengths of the others.
  void record(int32_t t, const Floats* ahead) {
    const Floats* values = row(t);
    const int64_t place = t % kHistory;
    const Floats correction = correction_;
    for (int64_t node = 0; node < nodes_; ++node) {
      past_values_[node * kHistoryStride + place] = values[node];
      past_ahead_[node * kHistoryStride + place] = ahead[node] * correction;
    }
    if (place != 0) return;
    const int64_t frames = std::min<int64_t>(kHistory, frames_ + 1 - t);
    for (const Tile& tile : tiles_.forward.tiles) {
      if (!tile.learns) continue;
      counted_ += count_arcs(tiles_.forward, tile, arc_weights_, past_values_, past_ahead_, frames,
                             counts_);
    }
  }

  Ints faults_{};
  Floats correction_ = splat(1.0F);  // undoes the drift that rounding gives the occupancies' sum
  Floats leak_{};
  Floats counted_{};  // the sum of all counts, to notice an overflow
  const Graph& graph_;
  const Tiles& tiles_;
  const double* log_weights_;
  Range<Utterance<float>> lanes_;
  Scratch& scratch_;
  int64_t nodes_;  // rows have one more, for the tiles' filler
  int64_t num_slots_;
  int32_t frames_ = 0;
  int32_t shift_ = 0;
  float floor_;
  bool wants_posteriors_;
  Floats* counts_;
  std::vector<int32_t> slots_;
  std::vector<std::pair<int32_t, int32_t>> raised_arcs_;  // source and destination
  std::vector<double> final_flows_;
  std::array<double, kWidth> totals_{};
  float* arc_weights_ = nullptr;    // by arc, flushed
  float* upper_weights_ = nullptr;  // as the forward tiles read them
  float* lower_weights_ = nullptr;  // as the backward tiles read them
  Floats* emissions_ = nullptr;
  Floats* scales_ = nullptr;
  Floats* rows_ = nullptr;
  Floats* past_values_ = nullptr;
  Floats* past_ahead_ = nullptr;
};

inline void score_scaled(const Graph& graph, const Tiles& tiles, const double* weights,
                         Range<Utterance<float>> utterances, LaneResult* results) {
  const FlushSubnormals flush;
  Scratch scratch;
  ScaledRecursion(graph, tiles, weights, utterances, scratch).run(results);
}

}  // namespace asrloss::cpu::ASRLOSS_ISA
