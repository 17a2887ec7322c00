// The CTC stencil, in extended range.
//
// Position i holds b[i], the blank before token i, and l[i], that token. The recursion
//
//   b'[i] = (b[i] + l[i - 1]) e[blank]
//   l'[i] = (l[i] + b[i] + l[i - 1] if token i differs from token i - 1) e[token i]
//
// shares its first sum, so a position costs two additions. The total is b[L] + l[L - 1].
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

class CtcRecursion {
 public:
  struct Cell {  // kWidth positions
    Extended blank;
    Extended token;
  };

  CtcRecursion(const CtcChain& chain, const Emissions& emissions, const Utterance<float>& utterance,
               Scratch& scratch)
      : emissions_(emissions),
        frames_(utterance.frames),
        length_(chain.length()),
        blank_slot_(chain.slots.back()),
        cells_(length_ / kWidth + 1),
        high_(cells_),
        lag_(frames_ - (length_ - 1)),
        slots_(scratch.take_zeros<int32_t>((cells_ + int64_t{1}) * kWidth)),
        skips_(scratch.take_zeros<Ints>(cells_)),
        occupancy_(scratch.take_zeros<Occupancy>(cells_)),
        posteriors_(utterance, static_cast<int64_t>(chain.columns.size()), slots_, cells_ + 1,
                    scratch) {
    // All the blanks are summed into one more block.
    std::fill_n(slots_ + int64_t{cells_} * kWidth, kWidth, blank_slot_);
    for (int32_t i = 0; i < length_; ++i) {
      slots_[i] = chain.slots[i];
      skips_[i / kWidth][i % kWidth] = i > 0 && chain.slots[i] != chain.slots[i - 1] ? -1 : 0;
    }
  }

  // Cell c is at row[c + 1]. A zero cell stands on each side of those that a row holds.
  int64_t row_size() const { return cells_ + 2; }

  void start(Cell* row) const {
    row[0] = row[1] = row[2] = {extended_zero(), extended_zero()};
    row[1].blank.exponent[0] = 0;
  }

  void advance(const Cell* before, Cell* row, int32_t t) const {
    // A mantissa grows at most 4.3-fold in a frame, and shrinks at most 1.5-fold.
    if (t % 16 == 0) {
      advance<true>(before + 1, row + 1, t);
    } else {
      advance<false>(before + 1, row + 1, t);
    }
  }

  double finish(const Cell* row) {
    const int32_t before_end = length_ + kWidth - 1;  // counted from the zero cell
    const Extended& blank = row[length_ / kWidth + 1].blank;
    const Extended& token = row[before_end / kWidth].token;
    const double in_blank =
        log_of(blank.mantissa[length_ % kWidth], blank.exponent[length_ % kWidth]);
    const double in_token =
        log_of(token.mantissa[before_end % kWidth], token.exponent[before_end % kWidth]);
    const double best = std::max(in_blank, in_token);
    if (best == -kInfinity) return best;
    const double total = best + std::log(std::exp(in_blank - best) + std::exp(in_token - best));
    occupancy_[cells_ - 1].blank[length_ % kWidth] = static_cast<float>(std::exp(in_blank - total));
    low_ = std::max(length_ - 1, 0) / kWidth;
    if (length_ > 0) {
      occupancy_[low_].token[before_end % kWidth] = static_cast<float>(std::exp(in_token - total));
    }
    measures_drift_ = drift_matters(worst_drift(frames_, 2), emissions_.total(total).modest);
    return total;
  }

  bool measures_drift() const { return measures_drift_; }
  double drift() const { return lane_sum(drift_); }

  void narrow(int32_t t) { lag_ = std::min(lag_, t - low_ * kWidth); }

  void retreat(const Cell* before, const Cell* /*row*/, int32_t t) {
    Floats* reported = posteriors_.of(t - 1);
    const Floats moved = measures_drift_ ? retreat<true>(before + 1, reported)
                                         : retreat<false>(before + 1, reported);
    const float correction = posteriors_.end_frame(t - 1, low_, high_, cells_);
    if (low_ > 0 && moved[0] > kNegligible)
      occupancy_[--low_] = {Floats{}, window<1>(Floats{}, moved)};
    if (!posteriors_.is_written_at(t - 1)) return;
    while (high_ - low_ > 1 && is_empty(low_)) ++low_;
    while (high_ - low_ > 1 && is_empty(high_ - 1)) --high_;
    // This keeps rounding from adding up in the sum of the occupancies.
    for (int32_t c = low_; c < high_; ++c) {
      occupancy_[c] = {occupancy_[c].blank * correction, occupancy_[c].token * correction};
    }
  }

  void conclude(const Cell* /*row*/) {}

 private:
  struct Occupancy {
    Floats blank;
    Floats token;
  };

  // At each position, the value of the one before it.
  static Extended shifted(Extended below, Extended here) {
    return {window<kWidth - 1>(below.mantissa, here.mantissa),
            window<kWidth - 1>(below.exponent, here.exponent)};
  }

  bool is_empty(int32_t c) const {
    return !any_above(occupancy_[c].blank + occupancy_[c].token, kNegligible);
  }

  // Returns the flows into the lowest occupied cell from the tokens before its positions.
  template <bool kMeasuresDrift>
  [[gnu::always_inline]] Floats retreat(const Cell* before, Floats* reported) {
    Occupancy* occupancy = occupancy_;
    const Ints* skips = skips_;
    Floats blanks{};
    Floats moved_above{};
    for (int64_t c = high_ - 1, low = low_; c >= low; --c) {
      const auto [in_blank, in_token] = occupancy[c];
      blanks += in_blank;
      reported[c * kWidth] = in_token;

      const Ints skips_blank = skips[c];
      const Cell cell = before[c];
      const Extended previous = shifted(before[c - 1].token, cell.token);
      const Ints exponent = max(cell.blank.exponent, previous.exponent);
      const Floats from_blank = scaled_to(cell.blank, exponent);
      const Floats from_previous = scaled_to(previous, exponent);
      const Floats both = from_blank + from_previous;
      const Extended entering = select(skips_blank, {both, exponent}, cell.blank);
      const Ints highest = max(cell.token.exponent, entering.exponent);
      const Floats from_token = scaled_to(cell.token, highest);
      const Floats from_entering = scaled_to(entering, highest);
      const Floats all = from_token + from_entering;

      const Floats token_unit = in_token / all;
      const Floats entered = token_unit * from_entering;
      const Floats both_unit = (in_blank + from_bits(bits_of(entered) & skips_blank)) / both;
      const Floats moved = both_unit * from_previous;
      occupancy[c] = {mul_add(both_unit, from_blank, from_bits(bits_of(entered) & ~skips_blank)),
                      mul_add(token_unit, from_token, window<1>(moved, moved_above))};
      if constexpr (kMeasuresDrift) {
        drift_ += token_unit * lost(from_token, from_entering, all) +
                  both_unit * lost(from_blank, from_previous, both);
      }
      moved_above = moved;
    }
    reported[int64_t{cells_} * kWidth] = blanks;
    return moved_above;
  }

  // A path advances at most one position a frame, so only a band of cells can be reached from the
  // start and still reach the end, or on the way back the cells that are occupied.
  template <bool kNormalise>
  void advance(const Cell* before, Cell* row, int32_t t) const {
    const int32_t low = std::max(t - lag_, 0) / kWidth;
    const int32_t high = std::min(high_, t / kWidth + 1);
    const FrameEmissions frame = emissions_.frame(t - 1);
    const Extended blank = frame.everywhere(blank_slot_);
    const int32_t* slots = slots_;
    const Ints* skips = skips_;
    Extended below = before[low - 1].token;
    for (int64_t c = low; c < high; ++c) {
      const Cell cell = before[c];
      const Extended both = cell.blank + shifted(below, cell.token);
      const Extended all = cell.token + select(skips[c], both, cell.blank);
      const Extended token = frame.at(slots + c * kWidth);
      // `all` is no lower than the blank, which keeps a zero's exponent from sinking for ever.
      Cell next{both * blank, {all.mantissa * token.mantissa, all.exponent + token.exponent}};
      if constexpr (kNormalise) next = {normalised(next.blank), normalised(next.token)};
      row[c] = next;
      below = cell.token;
    }
    row[low - 1].token = extended_zero();
    row[high] = {extended_zero(), extended_zero()};
  }

  Floats drift_{};
  const Emissions& emissions_;
  int32_t frames_;
  int32_t length_;
  int32_t blank_slot_;
  int32_t cells_;
  int32_t low_ = 0;  // the occupied cells are [low_, high_)
  int32_t high_;
  int32_t lag_;  // at time t, no position below t - lag_ matters
  bool measures_drift_ = false;
  int32_t* slots_;
  Ints* skips_;
  Occupancy* occupancy_;
  Posteriors posteriors_;
};

inline Total score_ctc(const CtcChain& chain, const Utterance<float>& utterance, int32_t levels) {
  const FlushSubnormals flush;
  Scratch scratch;
  const Emissions emissions(chain.columns, utterance, scratch);
  if (emissions.has_nan()) return LogTotal{kNan};
  if (utterance.frames < chain.fewest_frames()) return LogTotal{-kInfinity};
  const double steps = utterance.frames + 1.0;
  if (steps * (emissions.most_bits_lost_per_frame() + 4) > kExponentBudget) return std::nullopt;
  const double total = sweep_without_drift(utterance, emissions, levels, scratch,
                                           [&](const Utterance<float>& each, Scratch& memory) {
                                             return CtcRecursion(chain, emissions, each, memory);
                                           });
  if (!masks_are_harmless(emissions.highest_mask(), steps * std::log(3.0), total)) {
    return std::nullopt;
  }
  return emissions.total(total);
}

}  // namespace asrloss::cpu::ASRLOSS_ISA
