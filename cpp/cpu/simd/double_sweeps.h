// The ways back through the rows of double_rows.h: over all paths, and along the best.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

template <class Real>
class AllPaths : public DoubleRows<Real, Semiring::kLog> {
  using Base = DoubleRows<Real, Semiring::kLog>;
  using Base::blocks_, Base::graph_, Base::half_, Base::num_slots_, Base::plan_, Base::utterance_;

 public:
  AllPaths(const Graph& graph, const Diagonals& plan, const double* weights,
           const Utterance<Real>& utterance, Scratch& scratch)
      : Base(graph, plan, weights, utterance, scratch),
        terms_(scratch.take<Doubles>(plan_.most_diagonals)),
        occupancy_(scratch.take_zeros<double>(kHalf * half_) + kHalf),
        earlier_(scratch.take_zeros<double>(kHalf * half_) + kHalf),
        posteriors_(scratch.take_zeros<double>(num_slots_ + 1)),
        high_(plan_.emitting_blocks) {
    if (utterance.counts == nullptr) return;
    counts_ = scratch.take_zeros<Doubles>(static_cast<int64_t>(plan_.origins.size()));
  }

  double finish(const double* row) {
    const double best = this->best_into(graph_.num_nodes(), row).second;
    if (best == -kInfinity) return best;
    const auto share = [&](int32_t arc) { return std::exp(this->log_along(arc, row) - best); };
    double sum = 0;
    for (int32_t arc = graph_.first_final_arc(); arc < graph_.num_arcs(); ++arc) sum += share(arc);
    for (int32_t arc = graph_.first_final_arc(); arc < graph_.num_arcs(); ++arc) {
      const double flow = share(arc) / sum;
      occupancy_[plan_.positions[graph_.sources[arc]]] += flow;
      if (counts_ != nullptr) report_count(arc, flow);
    }
    return best + std::log(sum);
  }

  void retreat(const double* before, const double* row, int32_t t) {
    open(row);
    const int64_t low = std::exchange(low_, plan_.emitting_blocks);
    const int64_t high = std::exchange(high_, 0);
    double* posteriors = posteriors_;
    for (int64_t block = low; block < high; ++block) {
      const Doubles mass = take_occupancy(block);
      if (!any_lane(mass > 0)) continue;
      const int32_t* slots = plan_.slots.data() + block * kHalf;
      for (int lane = 0; lane < kHalf; ++lane) posteriors[slots[lane]] += mass[lane];
      divide(block, mass, before, earlier_);
    }
    std::swap(occupancy_, earlier_);
    if (utterance_.posteriors == nullptr) return;
    Real* out = utterance_.posteriors + (t - 1) * num_slots_;
    for (int64_t slot = 0, end = num_slots_; slot < end; ++slot) {
      out[slot] = as_posterior<Real>(std::exchange(posteriors[slot], 0));
    }
  }

  void conclude(const double* row) {
    open(row);
    for (size_t i = 0; counts_ != nullptr && i < plan_.arcs.size(); ++i) {
      if (plan_.arcs[i] != kNone) report_count(plan_.arcs[i], counts_[i / kHalf][i % kHalf]);
    }
  }

 private:
  void report_count(int64_t arc, double count) const {
    utterance_.counts[arc * utterance_.count_stride] = static_cast<Real>(count);
  }

  Doubles take_occupancy(int64_t block) {
    const int64_t half = half_;
    double* place = occupancy_ + block * kHalf;
    Doubles mass{};
    for (int part = 0; part < kHalf; ++part, place += half) {
      mass += load<Doubles>(place);
      store(place, Doubles{});
    }
    return mass;
  }

  // Shares `mass` among the arcs into a block, adding each flow to its source in `out`.
  [[gnu::always_inline]] void divide(int64_t block, Doubles mass, const double* row, double* out) {
    const auto arcs = this->view();
    const Diagonals::Block its = arcs.blocks[block];
    Doubles* terms = terms_;
    Doubles* counts = counts_;
    const Doubles unit = mass / larger(arcs.sum(block, row, terms).mantissa, splat(0x1p-60));
    for (int64_t diagonal = its.first; diagonal < its.last; ++diagonal) {
      const Doubles flow = unit * terms[diagonal - its.first];
      if (counts != nullptr) counts[diagonal] += flow;
      const int64_t origin = arcs.origins[diagonal];
      double* to = out + (origin & (kHalf - 1)) * arcs.half + origin;
      store(to, load<Doubles>(to) + flow);
    }
    low_ = std::min(low_, its.low);
    high_ = std::max(high_, its.high);
  }

  void open(const double* row) {
    for (int64_t block = blocks_ - 1; block >= plan_.emitting_blocks; --block) {
      const Doubles mass = take_occupancy(block);
      if (any_lane(mass > 0)) divide(block, mass, row, occupancy_);
    }
  }

  Doubles* terms_;
  // Loads and stores that partly overlap would stall. So each of these is the sum of kHalf parts,
  // and a diagonal adds to the part for its origin modulo kHalf.
  double* occupancy_;
  double* earlier_;
  double* posteriors_;  // of one frame
  Doubles* counts_ = nullptr;
  int32_t low_ = 0;  // the emitting blocks outside [low_, high_) have no occupancy
  int32_t high_;
};

// Of equal arcs into a node, the first wins.
template <class Real>
class BestPath : public DoubleRows<Real, Semiring::kTropical> {
  using Base = DoubleRows<Real, Semiring::kTropical>;
  using Base::graph_, Base::num_slots_, Base::utterance_;

 public:
  BestPath(const Graph& graph, const Diagonals& plan, const double* weights,
           const Utterance<Real>& utterance, std::vector<int32_t>* tokens, Scratch& scratch)
      : Base(graph, plan, weights, utterance, scratch),
        tokens_(tokens),
        counts_(utterance.counts == nullptr ? nullptr
                                            : scratch.take_zeros<int64_t>(graph.num_arcs())),
        node_(graph.num_nodes()) {}

  double finish(const double* row) const { return this->best_into(node_, row).second; }

  void retreat(const double* before, const double* row, int32_t t) {
    while (node_ >= graph_.num_emitting()) step_back(row);
    if (utterance_.posteriors != nullptr) {
      Real* out = utterance_.posteriors + (t - 1) * num_slots_;
      std::fill_n(out, num_slots_, 0);
      out[graph_.slots[node_]] = 1;
    }
    step_back(before);
  }

  void conclude(const double* row) {
    while (node_ != 0) step_back(row);
    for (int64_t arc = 0; counts_ != nullptr && arc < graph_.num_arcs(); ++arc) {
      utterance_.counts[arc * utterance_.count_stride] = static_cast<Real>(counts_[arc]);
    }
    if (tokens_ != nullptr) std::reverse(tokens_->begin(), tokens_->end());
  }

 private:
  void step_back(const double* row) {
    const int32_t arc = this->best_into(node_, row).first;
    if (counts_ != nullptr) ++counts_[arc];
    if (tokens_ != nullptr && graph_.tokens[arc] != kNone) tokens_->push_back(graph_.tokens[arc]);
    node_ = graph_.sources[arc];
  }

  std::vector<int32_t>* tokens_;
  int64_t* counts_;
  int32_t node_;  // that the path has been followed back to
};

template <class Real>
Total score_in_doubles(const Graph& graph, const double* weights, const Utterance<Real>& utterance,
                       int32_t levels, Semiring semiring, std::vector<int32_t>* tokens) {
  for (int32_t arc = 0; arc < graph.num_arcs(); ++arc) {
    if (is_mask(weights[arc])) return std::nullopt;
  }
  const Diagonals plan(graph, kHalf, /*is_thrifty=*/true);
  if (plan.gave_up) return std::nullopt;
  Scratch scratch;
  if (semiring == Semiring::kTropical) {
    BestPath<Real> recursion(graph, plan, weights, utterance, tokens, scratch);
    return recursion.total(sweep(recursion, utterance.frames, levels, scratch));
  }
  const FlushSubnormals flush;
  AllPaths<Real> recursion(graph, plan, weights, utterance, scratch);
  return recursion.total(sweep(recursion, utterance.frames, levels, scratch));
}

}  // namespace asrloss::cpu::ASRLOSS_ISA
