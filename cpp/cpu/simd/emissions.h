// One utterance's emissions in extended range: one exp per frame and distinct column.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

// The emissions of one frame. With 16 lanes they are kept as vectors, and a few permutes look up
// any slots. With fewer, each mantissa lies beside its exponent, so that one load fetches both.
struct FrameEmissions {
  const Extended* kept;
  int32_t vectors;

#if ASRLOSS_WIDTH == 16
  static Extended as_kept(Extended value) { return value; }

  // Those at kWidth slots.
  [[gnu::always_inline]] Extended at(const int32_t* slots) const {
    if (vectors > 8) return gather(slots, std::make_integer_sequence<int, kWidth>{});
    const auto indices = load<__m512i>(slots);
    Extended found = permute(0, indices);
    for (int32_t i = 2; i < vectors; i += 2) {
      const Ints is_later = load<Ints>(slots) >= i * kWidth;
      const Extended later = permute(i, indices);
      found = {is_later ? later.mantissa : found.mantissa,
               is_later ? later.exponent : found.exponent};
    }
    return found;
  }

  Extended permute(int32_t i, __m512i indices) const {
    const Extended& low = kept[i];
    const Extended& high = kept[i + 1];
    return {_mm512_permutex2var_ps(low.mantissa, indices, high.mantissa),
            bits_of(_mm512_permutex2var_ps(from_bits(low.exponent), indices,
                                           from_bits(high.exponent)))};
  }

  template <int... kLanes>
  Extended gather(const int32_t* slots, std::integer_sequence<int, kLanes...> /*lanes*/) const {
    const std::array<int32_t, kWidth> places{(slots[kLanes] + (slots[kLanes] & -kWidth))...};
    const auto* mantissas = reinterpret_cast<const float*>(kept);
    const auto* exponents = reinterpret_cast<const int32_t*>(kept) + kWidth;
    return {Floats{mantissas[places[kLanes]]...}, Ints{exponents[places[kLanes]]...}};
  }
#else
  static Extended as_kept(Extended value) {
    const Floats exponent = from_bits(value.exponent);
#if ASRLOSS_WIDTH == 8
    const Floats a = _mm256_unpacklo_ps(value.mantissa, exponent);
    const Floats b = _mm256_unpackhi_ps(value.mantissa, exponent);
    return {pick<0, 1, 2, 3, 8, 9, 10, 11>(a, b), bits_of(pick<4, 5, 6, 7, 12, 13, 14, 15>(a, b))};
#else
    return {pick<0, 4, 1, 5>(value.mantissa, exponent),
            bits_of(pick<2, 6, 3, 7>(value.mantissa, exponent))};
#endif
  }

  [[gnu::always_inline]] Extended at(const int32_t* slots) const {
    const auto a = reinterpret_cast<Floats>(pairs_at(slots));
    const auto b = reinterpret_cast<Floats>(pairs_at(slots + 2));
#if ASRLOSS_WIDTH == 8
    return {pick<0, 2, 8, 10, 4, 6, 12, 14>(a, b), bits_of(pick<1, 3, 9, 11, 5, 7, 13, 15>(a, b))};
#else
    return {pick<0, 2, 4, 6>(a, b), bits_of(pick<1, 3, 5, 7>(a, b))};
#endif
  }

  // Two of every four, so that the shuffles that follow stay within the halves of a vector.
  [[gnu::always_inline]] Doubles pairs_at(const int32_t* slots) const {
    const auto* pairs = reinterpret_cast<const double*>(kept);
#if ASRLOSS_WIDTH == 8
    return Doubles{pairs[slots[0]], pairs[slots[1]], pairs[slots[4]], pairs[slots[5]]};
#else
    return Doubles{pairs[slots[0]], pairs[slots[1]]};
#endif
  }
#endif
};

// Each frame is divided by its best emission. That keeps the likeliest one exact, and takes out
// offsets that all paths share, however large.
class Emissions {
 public:
  Emissions(const std::vector<int32_t>& columns, const Utterance<float>& utterance,
            Scratch& scratch)
      : reader_(columns, utterance.column_stride, scratch),
        num_slots_(static_cast<int32_t>(columns.size())),
        count_(reader_.vectors()),
        frame_references_(scratch.take<float>(round_up(utterance.frames, kWidth))),
        // One more, since a permute reads vectors in pairs.
        table_(scratch.take<Extended>(int64_t{utterance.frames} * count_ + 1)) {
    table_[int64_t{utterance.frames} * count_] = extended_zero();
    for (int32_t t = 0; t < utterance.frames; t += kWidth) {
      add_frames(utterance, t, std::min(kWidth, utterance.frames - t));
    }
  }

  FrameEmissions frame(int32_t index) const { return {table_ + int64_t{index} * count_, count_}; }

  int64_t num_slots() const { return num_slots_; }

  // What their rounding took from the log total, given the utterance's posteriors. An emission of 1
  // is exact, and the posteriors that are left out add up to too little to matter.
  double drift(const Utterance<float>& utterance) const {
    const float least = 4 / (static_cast<float>(utterance.frames) * static_cast<float>(num_slots_));
    const ColumnReader reader = reader_;
    double sum = 0;
    for (int32_t t = 0; t < utterance.frames; ++t) {
      const Floats reference = splat(frame_references_[t]);
      for (int32_t i = 0; i < count_; ++i) {
        const float* first = utterance.posteriors + t * num_slots() + int64_t{i} * kWidth;
        const int32_t left = num_slots_ - i * kWidth;
        Floats shares = left >= kWidth ? load<Floats>(first) : load_first(first, left, 0);
        if (!any_above(shares, least)) continue;
        const Floats scores = reader.read(utterance.frame(t), i);
        shares = scores == reference ? Floats{} : shares;
        if (!any_above(shares, least)) continue;
        // Lane by lane, so that the width of a vector changes no bit.
        const Floats lost = shares > least ? shares * error_of_exp(scores, reference) : Floats{};
        for (int lane = 0; lane < kWidth; ++lane) sum += lost[lane];
      }
    }
    return sum;
  }

  bool has_nan() const { return any_above(faults_, 0); }  // or +inf
  // The total of a sweep that found `rest`, with all that was divided out.
  LogTotal total(double rest) const {
    LogTotal sum = references_;
    sum.modest += rest;
    return sum;
  }
  double highest_mask() const { return lane_max(highest_mask_); }
  double most_bits_lost_per_frame() const { return lane_max(-lowest_) / kLn2 + 1; }

 private:
  // Up to kWidth frames at once, whose best scores are then the lanes of one vector.
  void add_frames(const Utterance<float>& utterance, int32_t first, int32_t frames) {
    const ColumnReader reader = reader_;
    const int64_t count = count_;
    Extended* table = table_ + first * count;
    Square bests{};
    for (int32_t t = 0; t < frames; ++t) {
      const float* frame = utterance.frame(first + t);
      Floats best = splat(-kFloatInfinity);
      for (int64_t i = 0; i < count; ++i) {
        best = max(best, table[t * count + i].mantissa = reader.read(frame, i));
      }
      bests.rows[t] = best;
    }
    transpose(bests);
    Floats best = bests.rows[0];
    for (int lane = 1; lane < kWidth; ++lane) best = max(best, bests.rows[lane]);
    float* references = frame_references_ + first;
    store(references, max(best, -best) < kFloatInfinity ? best : Floats{});

    Floats lowest = splat(kFloatInfinity);
    Ints is_ordinary = best < kFloatInfinity;
    for (int32_t t = 0; t < frames; ++t) {
      const int32_t ahead = first + t + kWidth;
      if (ahead < utterance.frames) reader.prefetch(utterance.frame(ahead));
      references_.add_reference(references[t]);
      const Floats reference = splat(references[t]);
      for (Extended *each = table + t * count, *end = each + count; each < end; ++each) {
        const Floats difference = each->mantissa - reference;
        lowest = min(lowest, difference);
        is_ordinary &= difference >= -kRange;
        *each = reduced_difference(each->mantissa, reference);
      }
    }
    // In two loops, each vector's chain of steps is short enough for several to overlap.
    for (int64_t i = 0; i < frames * count; ++i)
      table[i] = FrameEmissions::as_kept(exp_of(table[i]));
    if (any_above(is_ordinary ? Floats{} : splat(1.0F), 0)) {
      for (int32_t t = 0; t < frames; ++t) note_extremes(utterance.frame(first + t), references[t]);
    } else {
      lowest_ = min(lowest_, lowest);
    }
  }

  void note_extremes(const float* frame, float reference) {
    for (int32_t i = 0; i < count_; ++i) {
      const Floats score = reader_.read(frame, i);
      faults_ = score < kFloatInfinity ? faults_ : splat(1.0F);
      const Floats difference = score - reference;
      // A difference that overflows still belongs to a mask, and not to a true -inf.
      const Floats finite = score > -kFloatInfinity
                                ? max(difference, splat(std::numeric_limits<float>::lowest()))
                                : score;
      highest_mask_ = difference >= -kRange ? highest_mask_ : max(highest_mask_, finite);
      lowest_ = difference >= -kRange ? min(lowest_, difference) : lowest_;
    }
  }

  Floats faults_{};
  Floats highest_mask_ = splat(-kFloatInfinity);
  Floats lowest_{};
  LogTotal references_;
  ColumnReader reader_;
  int32_t num_slots_;
  int32_t count_;  // vectors per frame
  float* frame_references_;
  Extended* table_;
};

}  // namespace asrloss::cpu::ASRLOSS_ISA
