// The recursion of graph.h for any one graph, in extended range, a diagonal at a time.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

class DiagonalRecursion {
 public:
  // A row is all its mantissas and then all its exponents, each with a block of zeros on both
  // sides, since a diagonal's load may begin or end outside the nodes.
  using Cell = float;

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
        occupancy_(scratch.take_zeros<float>(half_) + kWidth),
        earlier_(scratch.take_zeros<float>(half_) + kWidth),
        counts_(utterance.counts == nullptr
                    ? nullptr
                    : scratch.take_zeros<double>(static_cast<int64_t>(plan.arcs.size()))) {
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
      write(row, block, value);
    }
    close(row, 0);
  }

  void advance(const float* before, float* row, int32_t t) {
    const Emissions::Frame frame = emissions_.frame(t - 1);
    for (int32_t block = 0; block < plan_.emitting_blocks; ++block) {
      Extended value = extended_zero();
      if (is_live(block, t)) {
        value = normalised(gather(block, before) * frame.at(slots_of(block)));
      }
      write(row, block, value);
    }
    close(row, t);
  }

  double finish(const float* row) {
    const int32_t first = graph_.first_final_arc();
    final_flows_.resize(graph_.num_arcs() - first);
    double best = -kInfinity;
    for (int32_t arc = first; arc < graph_.num_arcs(); ++arc) {
      const Extended value = read(row, plan_.positions[graph_.sources[arc]]);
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
    if (drift_matters(drift, emissions_.references() + total)) prepare_exact_weights();
    return total;
  }

  bool measures_drift() const { return !exact_weights_.empty(); }
  double drift() const { return lane_sum(join(drift_, Doubles{})); }

  void narrow(int32_t /*t*/) {}

  void retreat(const float* before, const float* row, int32_t t) {
    open(row);
    const auto num_slots = static_cast<int64_t>(graph_.columns.size());
    float* posteriors = utterance_.posteriors + (t - 1) * num_slots;
    std::fill_n(posteriors, num_slots, 0.0F);
    Floats sum{};
    for (int32_t block = 0; block < plan_.emitting_blocks; ++block) {
      const Floats mass = take_occupancy(block) * correction_;
      if (!any_above(mass, kNegligible)) continue;
      sum += mass;
      add_posteriors(posteriors, slots_of(block), mass);
      divide(block, mass, before, earlier_);
    }
    std::swap(occupancy_, earlier_);
    correction_ = 1 / lane_sum(sum);
  }

  void conclude(const float* row) {
    open(row);
    if (counts_ == nullptr) return;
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
  Extended read(const float* row, int64_t position) const {
    return {load<Floats>(row + kWidth + position), load<Ints>(row + half_ + kWidth + position)};
  }

  void write(float* row, int64_t block, Extended value) const {
    store(row + (block + 1) * kWidth, value.mantissa);
    store(row + half_ + (block + 1) * kWidth, value.exponent);
  }

  const int32_t* slots_of(int64_t block) const { return plan_.slots.data() + block * kWidth; }

  bool is_live(int32_t block, int32_t t) const {
    const Diagonals::Block& range = plan_.blocks[block];
    return range.earliest <= t && range.remaining <= utterance_.frames - t;
  }

  // The sum over the arcs into a block. Leaves each diagonal's term in `terms_`.
  Extended gather(int32_t block, const float* row) {
    const int32_t first = plan_.blocks[block].first;
    const int32_t count = plan_.blocks[block].last - first;
    const int32_t* origins = plan_.origins.data() + first;
    const Extended* weights = weights_ + first;
    Extended* terms = terms_;
    Ints exponent = splat(kZero);
    for (int32_t i = 0; i < count; ++i) {
      const Extended source = read(row, origins[i]);
      const Extended term{source.mantissa * weights[i].mantissa,
                          source.exponent + weights[i].exponent};
      exponent = max(exponent, term.exponent);
      terms[i] = term;
    }
    Floats sum = splat(0x1p-60F);  // lost in any real sum, it keeps the mantissa of zero positive
    for (int32_t i = 0; i < count; ++i) {
      sum = mul_add(terms[i].mantissa, from_biased_exponent(terms[i].exponent - (exponent - 127)),
                    sum);
    }
    return {sum, exponent};
  }

  // Computes the non-emitting blocks. A load may overlap blocks that come later, so all are
  // cleared first.
  void close(float* row, int32_t t) {
    write(row, -1, extended_zero());
    for (int32_t block = plan_.emitting_blocks; block <= blocks_; ++block) {
      write(row, block, extended_zero());
    }
    for (int32_t block = plan_.emitting_blocks; block < blocks_; ++block) {
      if (is_live(block, t)) write(row, block, normalised(gather(block, row)));
    }
  }

  Floats take_occupancy(int64_t block) {
    const auto mass = load<Floats>(occupancy_ + block * kWidth);
    store(occupancy_ + block * kWidth, Floats{});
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

  // Adds what the mantissa of `sum`, just gathered, lacks of the same sum in float64.
  void measure_drift(int32_t block, const float* row, Extended sum, Floats unit) {
    Doubles low = -widen(sum.mantissa, 0);
    Doubles high = -widen(sum.mantissa, kHalf);
    const int32_t first = plan_.blocks[block].first;
    for (int64_t diagonal = first; diagonal < plan_.blocks[block].last; ++diagonal) {
      const Floats source = scaled_to(
          {read(row, plan_.origins[diagonal]).mantissa, terms_[diagonal - first].exponent},
          sum.exponent);
      const double* weights = exact_weights_.data() + diagonal * kWidth;
      low = mul_add(widen(source, 0), load<Doubles>(weights), low);
      high = mul_add(widen(source, kHalf), load<Doubles>(weights + kHalf), high);
    }
    drift_ += low * widen(unit, 0) + high * widen(unit, kHalf);
  }

  // Shares `mass` among the arcs into a block, adding each flow to its source in `out`.
  void divide(int32_t block, Floats mass, const float* row, float* out) {
    const Extended sum = gather(block, row);
    const Floats unit = mass / sum.mantissa;
    const int32_t first = plan_.blocks[block].first;
    if (measures_drift()) measure_drift(block, row, sum, unit);
    for (int64_t diagonal = first; diagonal < plan_.blocks[block].last; ++diagonal) {
      const Floats flow = unit * scaled_to(terms_[diagonal - first], sum.exponent);
      float* sources = out + plan_.origins[diagonal];
      store(sources, load<Floats>(sources) + flow);
      if (counts_ == nullptr) continue;
      double* counts = counts_ + diagonal * kWidth;
      for (int lane = 0; lane < kWidth; ++lane) counts[lane] += flow[lane];
    }
  }

  void open(const float* row) {
    for (int32_t block = blocks_ - 1; block >= plan_.emitting_blocks; --block) {
      const Floats mass = take_occupancy(block);
      if (any_above(mass, kNegligible)) divide(block, mass, row, occupancy_);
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
  float* occupancy_;
  float* earlier_;
  double* counts_;
  std::vector<double> final_flows_;
  std::vector<double> exact_weights_;  // the mantissas of weights_, if the drift is measured
  float correction_ = 1;  // keeps rounding from adding up in the sum of the occupancies
};

inline Total score_extended(const Graph& graph, const double* weights,
                            const Utterance<float>& utterance) {
  const FlushSubnormals flush;
  Scratch scratch;
  const Emissions emissions(graph.columns, utterance, scratch);
  if (emissions.has_nan()) return kNan;
  const Diagonals plan(graph, kWidth);
  if (utterance.frames < plan.fewest_frames) return -kInfinity;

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

  const double total = sweep_without_drift(utterance, static_cast<int64_t>(graph.columns.size()),
                                           scratch, [&](const Utterance<float>& each) {
                                             return DiagonalRecursion(graph, plan, weights,
                                                                      emissions, each, scratch);
                                           });
  if (!masks_are_harmless(highest_mask, growth, total)) return std::nullopt;
  return emissions.references() + total;
}

}  // namespace asrloss::cpu::ASRLOSS_ISA
