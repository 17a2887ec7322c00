// The forward recursion of graph.h for any one graph, in float64, a diagonal at a time.
//
// In the log semiring a value is a mantissa and an exponent, and the exponent of a sum is the
// largest among its terms. The tropical semiring is that alone, with logs for exponents. A row has
// its exponents and then any mantissas, each with a block of zeros on both sides, since a
// diagonal's load may begin or end outside the nodes.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): the members initialise one another
template <class Real, Semiring kSemiring>
class DoubleRows {
 public:
  using Cell = double;

  DoubleRows(const Graph& graph, const Diagonals& plan, const double* weights,
             const Utterance<Real>& utterance, Scratch& scratch)
      : graph_(graph),
        plan_(plan),
        log_weights_(weights),
        utterance_(utterance),
        blocks_(static_cast<int32_t>(plan_.blocks.size())),
        half_((blocks_ + int64_t{2}) * kHalf),
        num_slots_(static_cast<int64_t>(graph.columns.size())),
        padded_slots_(round_up(std::max<int64_t>(num_slots_, 1), kHalf)),
        weights_(scratch.take<Doubles>(kParts * static_cast<int64_t>(plan_.origins.size()))),
        emissions_(scratch.take_zeros<double>(kParts * padded_slots_)),
        places_(scratch.take<int64_t>(padded_slots_)) {
    for (size_t diagonal = 0; diagonal < plan_.origins.size(); ++diagonal) {
      const int32_t* arcs = plan_.arcs.data() + diagonal * kHalf;
      Doubles logs = splat(-kInfinity);
      for (int lane = 0; lane < kHalf; ++lane) {
        if (arcs[lane] != kNone) logs[lane] = weights[arcs[lane]];
      }
      store_log(reinterpret_cast<double*>(weights_ + kParts * diagonal), kHalf, logs);
    }
    for (int64_t slot = 0; num_slots_ > 0 && slot < padded_slots_; ++slot) {
      places_[slot] = graph.columns[std::min(slot, num_slots_ - 1)] * utterance.column_stride;
    }
  }

  int64_t row_size() const { return kParts * half_; }

  void start(double* row) const {
    for (int64_t block = 0; block < plan_.emitting_blocks; ++block) view().clear(row, block);
    row[kHalf] = 0;
    close(row, 0);
  }

  void advance(const double* before, double* row, int32_t t) {
    if (num_slots_ > 0) read_frame(t - 1);
    if (is_beyond_) return;  // and no row will be read
    const View arcs = view();
    const double* emissions = emissions_;
    const double* mantissas = emissions_ + padded_slots_;
    const int32_t* slots = plan_.slots.data();
    for (int64_t block = 0, end = plan_.emitting_blocks; block < end; ++block, slots += kHalf) {
      if (!arcs.is_live(block, t)) {
        arcs.clear(row, block);
        continue;
      }
      ExtendedDoubles value = arcs.sum(block, before);
      value.exponent += doubles_at(emissions, slots);
      if constexpr (kSums) value.mantissa *= doubles_at(mantissas, slots);
      arcs.write(row, block, value);
    }
    close(row, t);
  }

  void narrow(int32_t /*t*/) {}

  // The total of a sweep that found `rest`; nothing if a score was huge, NaN or +inf.
  Total total(double rest) const {
    if (is_beyond_) return std::nullopt;
    LogTotal sum{references_};
    sum.add(rest);
    return sum;
  }

 protected:
  static constexpr bool kSums = kSemiring == Semiring::kLog;
  static constexpr int64_t kParts = kSums ? 2 : 1;

  // Loops keep this in registers, where members would be read again after every store.
  struct View {
    const Diagonals::Block* blocks;
    const int32_t* origins;
    const Doubles* weights;
    int64_t half;
    int32_t frames;

    // Whether a path can be in the block at time t and still end in time.
    bool is_live(int64_t block, int32_t t) const {
      return blocks[block].earliest <= t && blocks[block].remaining <= frames - t;
    }

    void clear(double* row, int64_t block) const {
      store(row + (block + 1) * kHalf, splat(-kInfinity));
      if constexpr (kSums) store(row + half + (block + 1) * kHalf, splat(1.0));
    }

    void write(double* row, int64_t block, ExtendedDoubles value) const {
      if constexpr (kSums) {
        value = normalised(value);
        store(row + half + (block + 1) * kHalf, value.mantissa);
      }
      store(row + (block + 1) * kHalf, value.exponent);
    }

    Doubles exponent_of(int64_t diagonal, const double* row) const {
      return load<Doubles>(row + kHalf + origins[diagonal]) + weights[kParts * diagonal];
    }

    // Over the arcs into a block. `terms` may take each diagonal's part of the mantissa.
    [[gnu::always_inline]] ExtendedDoubles sum(int64_t block, const double* row,
                                               Doubles* terms = nullptr) const {
      const int64_t first = blocks[block].first;
      const int64_t last = blocks[block].last;
      ExtendedDoubles sum{Doubles{}, splat(-kInfinity)};
      for (int64_t diagonal = first; diagonal < last; ++diagonal) {
        sum.exponent = larger(sum.exponent, exponent_of(diagonal, row));
      }
      for (int64_t diagonal = first; kSums && diagonal < last; ++diagonal) {
        const Doubles term = load<Doubles>(row + half + kHalf + origins[diagonal]) *
                             weights[kParts * diagonal + 1] *
                             power_of_two(exponent_of(diagonal, row), sum.exponent);
        sum.mantissa += term;
        if (terms != nullptr) terms[diagonal - first] = term;
      }
      return sum;
    }
  };

  View view() const {
    return {plan_.blocks.data(), plan_.origins.data(), weights_, half_, utterance_.frames};
  }

  // The log weight of the paths that take `arc` from `row`.
  double log_along(int32_t arc, const double* row) const {
    const double* cell = row + kHalf + plan_.positions[graph_.sources[arc]];
    return (kSums ? std::log(cell[half_]) + *cell * kLn2 : *cell) + log_weights_[arc];
  }

  // The first of the best arcs into a node or the end, and `log_along` it; -inf if there is none.
  std::pair<int32_t, double> best_into(int32_t node, const double* row) const {
    std::pair best{kNone, -kInfinity};
    for (int32_t arc = graph_.first_arc[node], last = graph_.first_arc[node + 1];
         !is_beyond_ && arc < last; ++arc) {
      if (const double value = log_along(arc, row); value > best.second) best = {arc, value};
    }
    return best;
  }

  const Graph& graph_;
  const Diagonals& plan_;
  const double* log_weights_;
  const Utterance<Real>& utterance_;
  int32_t blocks_;
  int64_t half_;
  int64_t num_slots_;

 private:
  // Any mantissas go `distance` after the exponents.
  static void store_log(double* to, int64_t distance, Doubles logs) {
    if constexpr (kSums) {
      const ExtendedDoubles value = exp_extended(logs);
      store(to, value.exponent);
      store(to + distance, logs > -kInfinity ? value.mantissa : splat(1.0));
    } else {
      store(to, logs);
    }
  }

  // Takes out the best score, which keeps an offset that all paths share from drowning their
  // differences.
  void read_frame(int32_t frame) {
    constexpr int32_t kFramesAhead = 2;
    const Real* scores = utterance_.frame(frame);
    const Real* later = utterance_.frame(std::min(frame + kFramesAhead, utterance_.frames - 1));
    const int64_t* places = places_;
    const int64_t size = padded_slots_;
    double* emissions = emissions_;
    Doubles best = splat(-kInfinity);
    Longs beyond{};
    for (int64_t slot = 0; slot < size; slot += kHalf) {
      for (int lane = 0; lane < kHalf; ++lane) __builtin_prefetch(later + places[slot + lane]);
      const Doubles each = doubles_at(scores, places + slot);
      store(emissions + slot, each);
      best = larger(best, each);
      beyond |= ~(((each >= -kHuge) & (each <= kHuge)) | (each == -kInfinity));
    }
    is_beyond_ |= any_lane(beyond);
    double reference = best[0];
    for (int lane = 1; lane < kHalf; ++lane) reference = std::max(reference, best[lane]);
    if (reference == -kInfinity) reference = 0;
    if (frame == frames_read_) {  // and not again from a checkpoint
      references_ += reference;
      ++frames_read_;
    }
    for (int64_t slot = 0; slot < size; slot += kHalf) {
      store_log(emissions + slot, size, load<Doubles>(emissions + slot) - reference);
    }
  }

  // Computes the non-emitting blocks. A load may overlap blocks that come later, so all are
  // cleared first.
  void close(double* row, int32_t t) const {
    const View arcs = view();
    const int64_t first = plan_.emitting_blocks;
    const int64_t last = blocks_;
    arcs.clear(row, -1);
    for (int64_t block = first; block <= last; ++block) arcs.clear(row, block);
    for (int64_t block = first; block < last; ++block) {
      if (arcs.is_live(block, t)) arcs.write(row, block, arcs.sum(block, row));
    }
  }

  int64_t padded_slots_;
  Doubles* weights_;
  double* emissions_;  // of one frame, by slot
  int64_t* places_;    // of the slots' scores in a frame
  double references_ = 0;
  int32_t frames_read_ = 0;
  bool is_beyond_ = false;
};

}  // namespace asrloss::cpu::ASRLOSS_ISA
