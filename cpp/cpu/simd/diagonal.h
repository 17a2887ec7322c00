// The recursion of graph.h for any one graph, in extended range, a diagonal at a time.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

// Read from [d] on, these take a vector d lanes down, and tell which lanes then stay in its block.
struct alignas(64) Turns {
  // NOLINTBEGIN(modernize-avoid-c-arrays)
  int32_t lanes[2 * kWidth]{};
  float here[2 * kWidth]{};
  float below[2 * kWidth]{};
  // NOLINTEND(modernize-avoid-c-arrays)

  constexpr Turns() {
    for (int i = 0; i < 2 * kWidth; ++i) {
      lanes[i] = i;
      (i < kWidth ? here : below)[i] = 1;
    }
  }
};
constexpr Turns kTurns;

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): the members initialise one another
class DiagonalRecursion {
 public:
  using Cell = float;
  using View = DiagonalSums;

  DiagonalRecursion(const Graph& graph, const Diagonals& plan, const double* weights,
                    const Emissions& emissions, const Utterance<float>& utterance, Scratch& scratch)
      : graph_(graph),
        plan_(plan),
        log_weights_(weights),
        emissions_(emissions),
        utterance_(utterance),
        blocks_(static_cast<int32_t>(plan.blocks.size())),
        half_((blocks_ + int64_t{2}) * kWidth),
        weights_(scratch.take<Extended>(static_cast<int64_t>(plan.origins.size()))),
        terms_(scratch.take<Extended>(plan.most_diagonals)),
        occupancy_(scratch.take_zeros<float>(2 * half_) + kWidth),
        earlier_(scratch.take_zeros<float>(2 * half_) + kWidth),
        posteriors_(utterance, static_cast<int64_t>(graph.columns.size()), plan.slots.data(),
                    plan.emitting_blocks, scratch),
        occupied_{0, plan.emitting_blocks} {
    if (utterance.counts != nullptr) {
      recent_counts_ = scratch.take_zeros<Floats>(static_cast<int64_t>(plan.origins.size()));
      counts_ = scratch.take_zeros<double>(static_cast<int64_t>(plan.arcs.size()));
    }
    std::array<double, kWidth> logs{};
    for (size_t diagonal = 0; diagonal < plan.origins.size(); ++diagonal) {
      for (int lane = 0; lane < kWidth; ++lane) {
        const int32_t arc = plan.arcs[diagonal * kWidth + lane];
        logs[lane] = arc == kNone ? -kInfinity : weights[arc];
      }
      weights_[diagonal] = exp_of_weights(logs.data(), kWidth);
    }
  }

  int64_t row_size() const { return 2 * half_; }

  void start(float* row) {
    for (int32_t block = 0; block < plan_.emitting_blocks; ++block) {
      Extended value = extended_zero();
      if (block == 0) value.exponent[0] = 0;
      view().write(row, block, value);
    }
    close(row, 0);
  }

  void advance(const float* before, float* row, int32_t t) {
    const View arcs = view();
    const FrameEmissions frame = emissions_.frame(t - 1);
    const int32_t* slots = plan_.slots.data();
    for (int64_t block = 0, end = plan_.emitting_blocks; block < end; ++block) {
      Extended value = extended_zero();
      if (arcs.is_live(block, t)) {
        value = normalised(arcs.sum(block, before) * frame.at(slots + block * kWidth));
      }
      arcs.write(row, block, value);
      arcs.prefetch(row, block, 2);
    }
    close(row, t);
  }

  double finish(const float* row) {
    const int32_t first = graph_.first_final_arc();
    final_flows_.resize(graph_.num_arcs() - first);
    double best = -kInfinity;
    for (int32_t arc = first; arc < graph_.num_arcs(); ++arc) {
      const Extended value = view().read(row, plan_.positions[graph_.sources[arc]]);
      final_flows_[arc - first] = log_of(value.mantissa[0], value.exponent[0]) + log_weights_[arc];
      best = std::max(best, final_flows_[arc - first]);
    }
    if (best == -kInfinity) return best;
    double sum = 0;
    for (double& flow : final_flows_) sum += flow = std::exp(flow - best);
    for (int32_t arc = first; arc < graph_.num_arcs(); ++arc) {
      final_flows_[arc - first] /= sum;
      occupancy_[plan_.positions[graph_.sources[arc]]] +=
          static_cast<float>(final_flows_[arc - first]);
    }
    const double total = best + std::log(sum);
    const double drift =
        worst_drift(utterance_.frames, (plan_.most_diagonals + 2.0) * graph_.num_stages());
    if (drift_matters(drift, emissions_.total(total).modest)) prepare_exact_weights();
    return total;
  }

  bool measures_drift() const { return !exact_weights_.empty(); }
  double drift() const { return lane_sum(join(drift_, Doubles{})); }

  void narrow(int32_t /*t*/) {}

  void retreat(const float* before, const float* row, int32_t t) {
    open(row);
    if (keeps_rests_ || measures_drift()) {
      retreat<true>(before, t);
    } else {
      retreat<false>(before, t);
    }
    if (counts_ != nullptr && t % kFramesInFloat32 == 0) add_recent_counts();
  }

  void conclude(const float* row) {
    open(row);
    if (counts_ == nullptr) return;
    add_recent_counts();
    const auto report = [&](int64_t arc, double count) {
      utterance_.counts[arc * utterance_.count_stride] = static_cast<float>(count);
    };
    for (size_t i = 0; i < plan_.arcs.size(); ++i) {
      if (plan_.arcs[i] != kNone) report(plan_.arcs[i], counts_[i]);
    }
    for (int32_t arc = graph_.first_final_arc(); arc < graph_.num_arcs(); ++arc) {
      report(arc, final_flows_[arc - graph_.first_final_arc()]);
    }
  }

 private:
  static constexpr int32_t kFramesInFloat32 = 16;  // then arc counts go on in float64

  struct Span {  // of emitting blocks
    int32_t low;
    int32_t high;

    void cover(const Diagonals::Block& reader) {
      low = std::min(low, reader.low);
      high = std::max(high, reader.high);
    }
  };

  // Loops keep this copy in registers, where a member would be read again after every store.
  View view() const {
    return {plan_.blocks.data(), plan_.origins.data(), weights_, terms_, half_, utterance_.frames};
  }

  // Computes the non-emitting blocks. A load may overlap blocks that come later, so all are
  // cleared first.
  void close(float* row, int32_t t) {
    const View arcs = view();
    const int32_t first = plan_.emitting_blocks;
    const int32_t last = blocks_;
    arcs.write(row, -1, extended_zero());
    for (int32_t block = first; block <= last; ++block) arcs.write(row, block, extended_zero());
    for (int32_t block = first; block < last; ++block) {
      if (arcs.is_live(block, t)) arcs.write(row, block, normalised(arcs.sum(block, row)));
    }
  }

  void add_recent_counts() {
    for (size_t diagonal = 0; diagonal < plan_.origins.size(); ++diagonal) {
      for (const int first : {0, kHalf}) {
        double* counts = counts_ + diagonal * kWidth + first;
        store(counts, load<Doubles>(counts) + widen(recent_counts_[diagonal], first));
      }
      recent_counts_[diagonal] = Floats{};
    }
  }

  // Unless kIsCareful, no rests are kept and no drift is measured.
  template <bool kIsCareful>
  void retreat(const float* before, int32_t t) {
    const View arcs = view();
    Floats* reported = posteriors_.of(t - 1);
    Floats* counts = recent_counts_;
    float* occupancy = std::exchange(occupancy_, earlier_);
    float* earlier = std::exchange(earlier_, occupancy);
    const float correction = correction_;
    Span next{plan_.emitting_blocks, 0};
    for (int64_t block = occupied_.low, end = occupied_.high; block < end; ++block) {
      arcs.prefetch(before, block, -2);
      const Floats mass = take<kIsCareful>(occupancy + block * kWidth) * correction;
      if (!any_above(mass, kNegligible)) continue;
      reported[block * kWidth] = mass;
      next.cover(arcs.blocks[block]);
      arcs.with_count(block, [&](auto count) __attribute__((always_inline)) {
        divide<count, kIsCareful>(arcs, block, mass, before, earlier, counts);
      });
    }
    correction_ = posteriors_.end_frame(t - 1, occupied_.low, occupied_.high);
    occupied_ = next;
  }

  template <bool kIsCareful>
  Floats take(float* place) const {
    auto mass = load<Floats>(place);
    store(place, Floats{});
    if (kIsCareful && keeps_rests_) {
      mass += load<Floats>(place + half_);
      store(place + half_, Floats{});
    }
    return mass;
  }

  void prepare_exact_weights() {
    exact_weights_.resize(plan_.arcs.size());
    for (size_t i = 0; i < plan_.arcs.size(); ++i) {
      const int32_t exponent = weights_[i / kWidth].exponent[i % kWidth];
      if (exponent == kZero) continue;
      const double weight = log_weights_[plan_.arcs[i]];
      exact_weights_[i] = weight == 0 ? 1 : std::exp(weight - exponent * kLn2);
    }
  }

  // Adds what the mantissa of a block's sum lacks of the same sum in float64.
  void measure_drift(int64_t block, const float* row, Floats unit) {
    const View arcs = view();
    const Extended sum = arcs.gather<0>(block, row, terms_);
    Doubles low = -widen(sum.mantissa, 0);
    Doubles high = -widen(sum.mantissa, kHalf);
    const int32_t first = plan_.blocks[block].first;
    for (int64_t diagonal = first; diagonal < plan_.blocks[block].last; ++diagonal) {
      const Floats source = scaled_to(
          {arcs.read(row, plan_.origins[diagonal]).mantissa, terms_[diagonal - first].exponent},
          sum.exponent);
      const double* weights = exact_weights_.data() + diagonal * kWidth;
      low = mul_add(widen(source, 0), load<Doubles>(weights), low);
      high = mul_add(widen(source, kHalf), load<Doubles>(weights + kHalf), high);
    }
    drift_ += low * widen(unit, 0) + high * widen(unit, kHalf);
  }

  // Shares `mass` among the arcs into a block, adding each flow to its source in `out`.
  template <int kCount, bool kIsCareful>
  [[gnu::always_inline]] void divide(const View& arcs, int64_t block, Floats mass, const float* row,
                                     float* out, Floats* counts) {
    Extended few[kCount + 1];  // NOLINT(modernize-avoid-c-arrays)
    Extended* terms = kCount > 0 ? few : arcs.terms;
    const Floats unit = mass / arcs.gather<kCount>(block, row, terms).mantissa;
    const int64_t first = arcs.blocks[block].first;
    const int64_t count = arcs.count<kCount>(block);
    // Overlapping loads and stores would stall, so flows from nearby are turned in registers.
    Floats here{};
    Floats below{};
#pragma GCC unroll 8
    for (int64_t i = 0; i < count; ++i) {
      const Floats flow = unit * terms[i].mantissa;
      if (counts != nullptr) counts[first + i] += flow;
      const uint64_t distance = block * kWidth - arcs.origins[first + i];
      if (__builtin_expect(distance < kWidth, 1)) {
        const Floats turned = permuted(flow, load<Ints>(kTurns.lanes + distance));
        here = mul_add(turned, load<Floats>(kTurns.here + distance), here);
        below = mul_add(turned, load<Floats>(kTurns.below + distance), below);
      } else {
        add<kIsCareful>(out + arcs.origins[first + i], flow);
      }
    }
    add<kIsCareful>(out + (block - 1) * kWidth, below);
    add<kIsCareful>(out + block * kWidth, here);
    if (kIsCareful && measures_drift()) measure_drift(block, row, unit);
  }

  template <bool kIsCareful>
  [[gnu::always_inline]] void add(float* to, Floats values) const {
    if (!(kIsCareful && keeps_rests_)) return store(to, load<Floats>(to) + values);
    auto sum = load<Floats>(to);
    auto rest = load<Floats>(to + half_);
    add_keeping(sum, rest, values);
    store(to, sum);
    store(to + half_, rest);
  }

  void open(const float* row) {
    for (int64_t block = blocks_ - 1; block >= plan_.emitting_blocks; --block) {
      const Floats mass = take<true>(occupancy_ + block * kWidth);
      if (!any_above(mass, kNegligible)) continue;
      divide<0, true>(view(), block, mass, row, occupancy_, recent_counts_);
      occupied_.cover(plan_.blocks[block]);
    }
  }

  Doubles drift_{};
  const Graph& graph_;
  const Diagonals& plan_;
  const double* log_weights_;
  const Emissions& emissions_;
  const Utterance<float>& utterance_;
  int32_t blocks_;
  int64_t half_;
  Extended* weights_;
  Extended* terms_;
  bool keeps_rests_ = plan_.most_leaving > kRun;  // of the occupancies, half_ floats after each
  float* occupancy_;
  float* earlier_;
  Posteriors posteriors_;
  Span occupied_;
  Floats* recent_counts_ = nullptr;
  double* counts_ = nullptr;
  std::vector<double> final_flows_;
  std::vector<double> exact_weights_;  // the mantissas of weights_, if the drift is measured
  float correction_ = 1;  // keeps rounding from adding up in the sum of the occupancies
};

// Returns the log total, without the emissions' references. A drift is measured on the way back.
inline double sweep_without_drift(const Graph& graph, const Diagonals& plan, const double* weights,
                                  const Emissions& emissions, Utterance<float> utterance,
                                  int32_t levels, Scratch& scratch) {
  if (utterance.posteriors == nullptr) {
    Scratch brief;
    DiagonalRecursion recursion(graph, plan, weights, emissions, utterance, brief);
    const double total = sweep(recursion, utterance.frames, kForwardOnly, brief);
    if (!recursion.measures_drift()) return total;
  }
  if (utterance.posteriors == nullptr) {
    utterance.posteriors = scratch.take<float>(utterance.frames * emissions.num_slots());
  }
  DiagonalRecursion recursion(graph, plan, weights, emissions, utterance, scratch);
  const double total = sweep(recursion, utterance.frames, levels, scratch);
  return recursion.measures_drift() ? total + recursion.drift() + emissions.drift(utterance)
                                    : total;
}

inline Total score_extended(const Graph& graph, const double* weights,
                            const Utterance<float>& utterance, int32_t levels) {
  const FlushSubnormals flush;
  Scratch scratch;
  const Emissions emissions(graph.columns, utterance, scratch);
  if (emissions.has_nan()) return LogTotal{kNan};
  const Diagonals plan(graph, kWidth);
  if (utterance.frames < plan.fewest_frames) return LogTotal{-kInfinity};

  double highest = 0;
  double lowest = 0;
  double highest_mask = emissions.highest_mask();
  for (int32_t arc = 0; arc < graph.num_arcs(); ++arc) {
    highest = std::max(highest, weights[arc]);
    if (weights[arc] > -kRange) {
      lowest = std::min(lowest, weights[arc]);
    } else {
      highest_mask = std::max(highest_mask, weights[arc]);
    }
  }
  // A path takes at most one arc per stage and frame, each among at most num_arcs.
  const double steps = (utterance.frames + 2.0) * graph.num_stages();
  const double growth = steps * (highest + std::log(graph.num_arcs() + 1.0));
  const double bits = (growth - steps * lowest) / kLn2 +
                      (utterance.frames + 2.0) * emissions.most_bits_lost_per_frame() + 4 * steps;
  if (highest > kRange || bits > kExponentBudget) return std::nullopt;

  const double total =
      sweep_without_drift(graph, plan, weights, emissions, utterance, levels, scratch);
  if (!masks_are_harmless(highest_mask, growth, total)) return std::nullopt;
  return emissions.total(total);
}

}  // namespace asrloss::cpu::ASRLOSS_ISA
