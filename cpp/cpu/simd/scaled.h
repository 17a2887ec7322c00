// The recursion of graph.h for a shared graph: plain float32 probabilities, one multiply-add per
// arc, one utterance per lane, and a certificate that no range was lost.
//
// Forward, s[t] is the power of two that brings the sum of a[t - 1] near 2^kTop:
//
//   a[t] = e[t] * (s[t] W a[t - 1] + max(s[t], 1) floor) + tiny
//
// Emissions and weights that underflow are raised to the same tiny normal number, and it and the
// floor cover every product that is flushed, so the total Z of this pass is an upper bound.
// Backward,
//
//   b[T] = final weights / Z,    b[t - 1] = W' (s[t] e[t] * b[t])
//
// and the occupancies are a[t] * b[t]. As they are at most 1, and a[t] is at least tiny and
// s e floor, neither b nor s e b can overflow, and b needs no scale of its own.
//
// Z exceeds the true total by at most the "leak": the occupancy that enters through the floor, the
// tiny term, and raised emissions and weights. It would not do to compare the totals of two plain
// passes, since both can drop the same best path, and rounding would bury a small gap. So the leak
// is summed directly. Arc counts can add it up over the frames, so leak * frames must be tiny.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

// High, to leave 137 nats below it, but so low that what b flushes is no loss, even in a frame that
// grows by 2^kMostGrowth.
constexpr int32_t kTop = 72;
constexpr int32_t kMostGrowth = 20;

class ScaledRecursion {
 public:
  ScaledRecursion(const Graph& graph, const Tiles& tiles, const double* weights,
                  Range<Utterance<float>> utterances, int32_t levels, Scratch& scratch)
      : lanes_(graph, utterances, scratch),
        graph_(graph),
        tiles_(tiles),
        log_weights_(weights),
        scratch_(scratch),
        nodes_(graph.num_nodes()),
        frames_(lanes_.longest()),
        floor_(kRaised * static_cast<float>(graph.max_arcs_into_node() + 2)),
        counts_(reinterpret_cast<Floats*>(utterances.first->counts)),
        rows_(frames_, levels, padded_nodes() + lanes_.padded_slots(), scratch),
        scales_(scratch.take<Floats>(frames_ + int64_t{2})),
        hubs_(tiles.has_hubs() ? scratch.take_zeros<Floats>(tiles.size) : nullptr) {}

  void run(Total* totals) {
    if (!weights_.convert(graph_, tiles_, log_weights_, counts_ != nullptr, scratch_)) return;
    forward();
    const Floats agreement = backward();
    double roundings = 0;
    for (int32_t stage = 0; stage < graph_.num_stages() + (hubs_ != nullptr ? 1 : 0); ++stage) {
      roundings += most_roundings(tiles_.forward, stage);
    }
    std::vector<int> drifting;
    for (int lane = 0; lane < lanes_.size(); ++lane) {
      const int32_t frames = lanes_.lengths()[lane];
      totals_[lane].modest += frames * (weights_.shift * kLn2);
      // All but the leak guard against overflow, and against drift too large to normalise away.
      const bool certified = leak_[lane] * (frames + 1.0) < 1e-5 && overgrown_[lane] == 0 &&
                             std::isfinite(totals_[lane].modest) &&
                             std::abs(agreement[lane] - 1) < 0.01F;
      if (lanes_.has_nan(lane)) {
        totals[lane] = LogTotal{kNan};
      } else if (certified) {
        totals[lane] = totals_[lane];
        if (drift_matters(worst_drift(frames, roundings), totals_[lane].modest)) {
          drifting.push_back(lane);
        }
      }
    }
    if (drifting.empty()) return;
    const std::array<double, kWidth> ratios = repeat_in_float64(drifting);
    for (const int lane : drifting) {
      totals_[lane].modest += std::log(ratios[lane]);
      totals[lane] = totals_[lane];
    }
  }

 private:
  // Row t holds a[t], a place for the tiles' filler, and then the emissions of frame t - 1. Node 1
  // starts a cache line, since after the start, nodes often come in pairs that are read together.
  int64_t padded_nodes() const { return round_up(nodes_ + 2, 2); }
  Floats* values_at(int32_t t) const { return rows_[t] + 1; }
  Floats* emissions_at(int32_t t) const { return rows_[t] + padded_nodes(); }

  // While the tiles keep the arithmetic busy, the values that are needed next come in from memory.
  // They lie `lead` places ahead, in `row` and then in `next`. A large row would not stay in the
  // cache for a whole frame, so the lead is no longer than the order of the tiles needs.
  struct Lookahead {
    const Floats* row;
    const Floats* next;
    int64_t size;
    int64_t lead;

    [[gnu::always_inline]] void prefetch(int64_t tile) const {
      constexpr int kVectorsInLine = 16 / kWidth;
      const int64_t place = tile * kTileRows + lead;
      const Floats* first = place < size ? row + place : next + (place - size);
      for (int i = 0; i < kTileRows; i += kVectorsInLine) __builtin_prefetch(first + i, 0, 2);
    }
  };

  Lookahead look_ahead(const TiledMatrix& matrix, int32_t t, int32_t next) const {
    constexpr int64_t kLeastLead = 256;
    return {values_at(t), values_at(std::clamp(next, 0, frames_)), nodes_,
            std::min(matrix.reach + kLeastLead, nodes_)};
  }

  Lookahead look_ahead_in_hubs(const Floats* hubs) const {
    constexpr int64_t kLead = 64;
    return {hubs, hubs, tiles_.size, kLead};
  }

  [[gnu::always_inline]] void prefetch_emissions(int32_t t) const {
    const auto* first = reinterpret_cast<const float*>(emissions_at(t));
    const int64_t end = std::min<int64_t>(lanes_.padded_slots(), 256) * kWidth;
    for (int64_t i = 0; i < end; i += 16) __builtin_prefetch(first + i, 0, 2);
  }

  // Writes a[t] for the nodes of some stages, and returns their sum.
  template <bool kEmits>
  [[gnu::noinline]] Floats forward_stages(int32_t first, int32_t last, int32_t t,
                                          const Floats* from, Floats* to,
                                          Lookahead lookahead) const {
    const TiledMatrix& matrix = tiles_.forward;
    const Tile* tile = matrix.tiles.data() + matrix.stages[first];
    TileProducts products(matrix, *tile, weights_.entering, from);
    const Floats* emissions = emissions_at(t);
    const Floats scale = scales_[t];
    const Floats floor = kEmits ? floor_ * max(scale, splat(1.0F)) : splat(floor_);
    Floats sum{};
    TileSums held[2];  // NOLINT(modernize-avoid-c-arrays)
    for (int64_t index = matrix.stages[first], end = matrix.stages[last]; index < end;
         ++index, ++tile) {
      lookahead.prefetch(index);
      TileSums sums;
      products.multiply(*tile, held, sums);
#pragma GCC unroll 8
      for (int i = 0; i < kTileRows; ++i) {
        Floats& value = sums.rows[i];
        value = kEmits ? mul_add(mul_add(value, scale, floor), at(emissions, tile->slots[i]),
                                 splat(kRaised))
                       : value + floor;
        at(to, tile->rows[i]) = value;
      }
      sum += sum_of_rows(sums);
    }
    return sum;
  }

  // The log of the best emission, which a step took out, and the power of two of the next scale.
  struct Step {
    Floats reference;
    Ints power;
  };

  // Writes row t from row t - 1.
  Step advance(int32_t t) {
    poll_interrupt(graph_.num_arcs());
    const int32_t stages = graph_.num_stages();
    const Lookahead lookahead = look_ahead(tiles_.forward, t, t + 1);
    Floats* values = values_at(t);
    if (t < frames_) prefetch_emissions(t + 1);
    Floats reference{};
    Floats sum = splat(std::ldexp(1.0F, kTop));
    if (t == 0) {
      scales_[0] = splat(1.0F);
      for (int32_t node = 0; node <= nodes_; ++node) values[node] = splat(floor_);
      // So that the backward pass can end with a step like any other.
      for (int64_t slot = 0; slot < lanes_.padded_slots(); ++slot) {
        emissions_at(0)[slot] = splat(1.0F);
      }
      values[0] = sum;
    } else {
      reference = lanes_.read(t - 1, emissions_at(t));
      const Floats* before = values_at(t - 1);
      if (hubs_ != nullptr) {
        forward_stages<false>(stages, stages + 1, t, before, hubs_, look_ahead_in_hubs(hubs_));
      }
      sum = forward_stages<true>(0, 1, t, hubs_ != nullptr ? hubs_ : before, values, lookahead);
    }
    if (stages > 1) sum += forward_stages<false>(1, stages, t, values, values, lookahead);
    const Ints power = min(kTop + 127 - ((bits_of(sum) >> 23) & 0xFF), splat(100));
    // Past its end a lane holds no more than the floor gave it at t = 0, and so cannot overflow.
    scales_[t + 1] = lanes_.lengths() > t ? from_biased_exponent(power + 127) : Floats{};
    return {reference, power};
  }

  void forward() {
    std::array<double, kWidth> references{};
    std::array<double, kWidth> powers{};  // of two, that each lane has been scaled by
    powers.fill(kTop);
    Ints omits{};  // as LogTotal::add_reference, for all lanes at once
    for (int32_t t = 0; t <= frames_; ++t) {
      const Step step = advance(t);
      const Ints is_far = max(step.reference, -step.reference) > static_cast<float>(kHuge);
      const Floats modest = is_far ? Floats{} : step.reference;
      omits |= is_far;
      for (int lane = 0; lane < kWidth; ++lane) references[lane] += modest[lane];
      overgrown_ |= step.power < -kMostGrowth;
      for (int lane = 0, end = lanes_.any_ends_at(t) ? lanes_.size() : 0; lane < end; ++lane) {
        if (t != lanes_.lengths()[lane]) continue;
        ends_[lane] = over_final_arcs(values_at(t), lane);
        const double rest = weights_.best_final + std::log(ends_[lane]) - powers[lane] * kLn2;
        totals_[lane] = {references[lane] + rest, 0, omits[lane] != 0};
      }
      for (int lane = 0; lane < kWidth; ++lane) powers[lane] += step.power[lane];
    }
  }

  template <class Vector>
  double over_final_arcs(const Vector* values, int lane) const {
    double sum = 0;
    const double* weight = weights_.finals;
    for (int32_t arc = graph_.first_final_arc(); arc < graph_.num_arcs(); ++arc) {
      sum += *weight++ * values[graph_.sources[arc]][lane];
    }
    return sum;
  }

  // Repeats the forward pass, with the same scales, for the halves that hold some `lanes`. Gives
  // each of those its total divided by the float32 one.
  std::array<double, kWidth> repeat_in_float64(const std::vector<int>& lanes) {
    Scratch scratch;
    ExactRecursion exact(tiles_, weights_.exact(graph_, tiles_, log_weights_, scratch),
                         lanes_.padded_slots(), scratch);
    auto* scores = scratch.take<Floats>(lanes_.padded_slots());
    std::array<int32_t, 2> frames{-1, -1};
    for (const int lane : lanes) {
      frames[lane / kHalf] = std::max(frames[lane / kHalf], lanes_.lengths()[lane]);
    }
    std::array<double, kWidth> ratios{};
    for (int32_t t = 0; t <= std::max(frames[0], frames[1]); ++t) {
      poll_interrupt(graph_.num_arcs());
      const Floats best = t == 0 ? Floats{} : lanes_.read_scores(t - 1, scores);
      for (int half = 0; half < 2; ++half) {
        if (t > frames[half]) continue;
        const Doubles* values =
            t == 0 ? exact.start(half, std::ldexp(1.0, kTop))
                   : exact.advance(half, scores, lanes_.num_slots(), best, scales_[t]);
        for (const int lane : lanes) {
          if (lane / kHalf != half || t != lanes_.lengths()[lane]) continue;
          ratios[lane] = over_final_arcs(values, lane % kHalf) / ends_[lane];
        }
      }
    }
    return ratios;
  }

  // Puts b[T] of the lanes that end at t into `finals`.
  void seed(int32_t t, Floats* finals) {
    const Floats* values = values_at(t);
    std::memset(finals, 0, (nodes_ + 1) * sizeof(Floats));
    for (int lane = 0; lane < lanes_.size(); ++lane) {
      if (t != lanes_.lengths()[lane]) continue;
      const double* weight = weights_.finals;
      for (int32_t arc = graph_.first_final_arc(); arc < graph_.num_arcs(); ++arc) {
        const int32_t node = graph_.sources[arc];
        const double flow = *weight++ / ends_[lane];
        finals[node][lane] += static_cast<float>(flow);
        if (counts_ != nullptr) counts_[arc][lane] = static_cast<float>(flow * values[node][lane]);
      }
    }
  }

  // Finds b[t] for the nodes of a stage, and returns their leak. What an arc's weight multiplies
  // goes to `to`: b for a non-emitting node, and s e b for an emitting one.
  template <bool kEmits>
  [[gnu::noinline]] Floats backward_stage(int32_t stage, int32_t t, const Floats* from,
                                          const Floats* finals, Floats* to, Floats* posteriors,
                                          Lookahead lookahead) const {
    const TiledMatrix& matrix = tiles_.backward;
    const Floats* values = values_at(t);
    const Floats* emissions = emissions_at(t);
    const Tile* tile = matrix.tiles.data() + matrix.stages[stage];
    TileProducts products(matrix, *tile, weights_.leaving, from);
    const Floats scale = scales_[t];
    Floats sum{};
    Floats emitted_sum{};
    TileSums held[2];  // NOLINT(modernize-avoid-c-arrays)
    for (int64_t index = matrix.stages[stage], end = matrix.stages[stage + 1]; index < end;
         ++index, ++tile) {
      lookahead.prefetch(index);
      TileSums sums;
      products.multiply(*tile, held, sums);
      if (finals != nullptr) {
#pragma GCC unroll 8
        for (int i = 0; i < kTileRows; ++i) sums.rows[i] += at(finals, tile->rows[i]);
      }
      sum += sum_of_rows(sums);
#pragma GCC unroll 8
      for (int i = 0; i < kTileRows; ++i) {
        const int32_t row = tile->rows[i];
        Floats& value = sums.rows[i];
        if constexpr (kEmits) {
          Floats& bin = at(posteriors, tile->bins[i]);
          bin = mul_add(at(values, row), value, bin);
          value *= at(emissions, tile->slots[i]);
        }
        at(to, row) = kEmits ? value * scale : value;
      }
      if (kEmits) emitted_sum += sum_of_rows(sums);
    }
    return kEmits ? sum * kRaised + emitted_sum * (floor_ * max(scale, splat(1.0F))) : sum * floor_;
  }

  // Returns a[0] . b[0], which is 1 but for the leak, for rounding and for what b flushes.
  Floats backward() {
    Scratch scratch;
    // What an arc's weight multiplies, by destination: s e b of the next frame for an emitting
    // node, and b of this frame for a non-emitting one. `behind` is that for the frame before. Both
    // are aligned as the rows are.
    auto* ahead = scratch.take_zeros<Floats>(tiles_.size + 1) + 1;
    auto* behind = scratch.take_zeros<Floats>(tiles_.size + 1) + 1;
    auto* finals = scratch.take<Floats>(nodes_ + 1);
    auto* posteriors = scratch.take_zeros<Floats>(lanes_.padded_slots() +
                                                  static_cast<int64_t>(tiles_.spares.size()));
    ArcCounts counts(graph_, tiles_, weights_.counted, frames_, counts_, scratch);
    for (int32_t t = frames_;; --t, std::swap(ahead, behind)) {
      poll_interrupt(graph_.num_arcs());
      const Floats* values = values_at(t);
      const Floats* seeds = lanes_.any_ends_at(t) ? finals : nullptr;
      if (seeds != nullptr) seed(t, finals);
      prefetch_emissions(std::max(t - 1, 0));
      const Lookahead lookahead = look_ahead(tiles_.backward, t, t - 1);
      if (hubs_ != nullptr) {
        leak_ += backward_stage<false>(graph_.num_stages(), t, ahead, nullptr, ahead, nullptr,
                                       look_ahead_in_hubs(ahead));
      }
      for (int32_t stage = graph_.num_stages() - 1; stage > 0; --stage) {
        leak_ += backward_stage<false>(stage, t, ahead, seeds, ahead, nullptr, lookahead);
      }
      leak_ += backward_stage<true>(0, t, ahead, seeds, behind, posteriors, lookahead);
      for (const auto& [source, destination] : weights_.raised_arcs) {
        leak_ += values[source] * ahead[destination] * kRaised;
      }
      counts.record(t, values, ahead, correction_);
      if (t == 0) break;
      report(t - 1, emissions_at(t), posteriors);
      for (int32_t again = rows_.kept_before(t) + 1; again < t; ++again) advance(again);
    }
    overgrown_ |= counts.overflowed();
    return behind[0] * std::ldexp(1.0F, kTop);
  }

  void empty_spare_bins(Floats* bins) const {
    Floats* spare = bins + lanes_.num_slots();
    for (auto next = tiles_.spares.begin(), end = tiles_.spares.end(); next != end;) {
      const int32_t slot = *next;
      Floats sum = bins[slot];
      Floats rest{};
      for (; next != end && *next == slot; ++next, ++spare) {
        add_keeping(sum, rest, *spare);
        *spare = Floats{};
      }
      bins[slot] = sum + rest;
    }
  }

  // Writes a frame's posteriors to their utterances, and clears them.
  void report(int32_t frame, const Floats* emissions, Floats* posteriors) {
    empty_spare_bins(posteriors);
    Floats sum{};
    Floats rest{};
    Floats raised{};
    constexpr int kFew = 4;  // which divides every width
    for (int64_t first = 0, end = lanes_.num_slots(); first < end; first += kFew) {
      Floats few = splat(-0.0F);
#pragma GCC unroll 4
      for (int64_t slot = first; slot < first + kFew; ++slot) {
        const Floats posterior = posteriors[slot];
        // Raising must not give a score of -inf a gradient.
        const Ints is_true = emissions[slot] > kRaised;
        few += posteriors[slot] = is_true ? posterior : Floats{};
        raised += is_true ? Floats{} : posterior;
      }
      add_keeping(sum, rest, few);
    }
    sum += rest;
    leak_ += raised;
    correction_ = sum > 0.5F ? 1 / sum : splat(1.0F);
    lanes_.write(frame, posteriors, correction_);
  }

  Ints overgrown_{};
  Floats correction_ = splat(1.0F);  // undoes the drift that rounding gives the occupancies' sum
  Floats leak_{};
  Lanes lanes_;
  const Graph& graph_;
  const Tiles& tiles_;
  const double* log_weights_;
  Scratch& scratch_;
  int64_t nodes_;
  int32_t frames_;
  float floor_;
  Floats* counts_;
  std::array<LogTotal, kWidth> totals_{};
  std::array<double, kWidth> ends_{};  // each lane's sum over the final arcs, as it was scaled
  ScaledWeights weights_;
  Rows<Floats> rows_;
  Floats* scales_;
  Floats* hubs_;  // which are not kept in the rows; null if there are none
};

inline void score_scaled(const Graph& graph, const Tiles& tiles, const double* weights,
                         Range<Utterance<float>> utterances, int32_t levels, Total* totals) {
  const FlushSubnormals flush;
  Scratch scratch;
  ScaledRecursion(graph, tiles, weights, utterances, levels, scratch).run(totals);
}

}  // namespace asrloss::cpu::ASRLOSS_ISA
