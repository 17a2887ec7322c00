// One utterance's emissions and posteriors as plain float64 numbers, a chunk of frames at a time.
//
// Vectors run along a slot's frames. A kernel whose vectors run across nodes transposes small
// squares, which costs far less than a gather and a scatter in every frame. Chunks end with the
// utterance, so the first may begin before it.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

// Plain arrays, since a standard container's functions are not compiled for this target.
// NOLINTBEGIN(modernize-avoid-c-arrays)
struct Chunk {
  static constexpr int kParts = kChunk / kHalf;
  Doubles parts[kParts];

  double operator[](int frame) const { return reinterpret_cast<const double*>(parts)[frame]; }
  double& operator[](int frame) { return reinterpret_cast<double*>(parts)[frame]; }
};

inline int32_t first_frame_of(int32_t chunk, int32_t frames) {
  return frames - (chunks_in(frames) - chunk) * kChunk;
}

// Each frame is divided by its best emission. That keeps the likeliest one exact, and takes out
// offsets that all paths share, however large. An emission below 2^-1020 may be zero.
class ChunkEmissions {
 public:
  // There is at least one column.
  ChunkEmissions(const std::vector<int32_t>& columns, const Utterance<float>& utterance,
                 Scratch& scratch)
      : reader_(columns, utterance.column_stride, scratch),
        num_slots_(static_cast<int64_t>(columns.size())),
        table_(scratch.take<Chunk>(chunks_in(utterance.frames) * num_slots_)) {
    auto* scores = scratch.take<Scores>(num_slots_);
    for (int32_t chunk = 0; chunk < chunks_in(utterance.frames); ++chunk) {
      const int32_t first = first_frame_of(chunk, utterance.frames);
      const Scores references = read(columns, utterance, first, scores);
      exponentiate(scores, references, utterance, first + kChunk, table_ + chunk * num_slots_);
      poll_interrupt(kChunk * num_slots_);
    }
  }

  const Chunk* by_slot(int32_t chunk) const { return table_ + chunk * num_slots_; }

  int64_t num_slots() const { return num_slots_; }

  bool has_nan() const { return any_above(faults_, 0); }  // or +inf

  // The total of a sweep that found `rest`, with all that was divided out.
  LogTotal total(double rest) const {
    LogTotal sum = references_;
    sum.modest += rest;
    return sum;
  }

 private:
  struct Scores {
    Floats parts[kChunk / kWidth];

    Doubles widened(int part) const {
      return widen(reinterpret_cast<const float*>(parts) + int64_t{part} * kHalf);
    }
  };

  template <int... kLanes>
  static Floats column_of(const float* const* frames, int64_t offset,
                          std::integer_sequence<int, kLanes...> /*lanes*/) {
    return Floats{frames[kLanes][offset]...};
  }

  // Returns each frame's reference. Frame 0 stands in for those before it.
  Scores read(const std::vector<int32_t>& columns, const Utterance<float>& utterance, int32_t first,
              Scores* scores) {
    const int64_t stride = utterance.column_stride;
    Scores references{};
    for (int part = 0; part < kChunk / kWidth; ++part, first += kWidth) {
      const float* frames[kWidth];
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) frames[i] = utterance.frame(std::max(first + i, 0));
      Floats best = splat(-kFloatInfinity);
      Ints is_valid = splat(-1);
      Scores* to = scores;
      for (const int32_t column : columns) {
        const Floats each =
            column_of(frames, column * stride, std::make_integer_sequence<int, kWidth>{});
        to++->parts[part] = each;
        best = max(best, each);
        is_valid &= each < kFloatInfinity;
      }
      faults_ = is_valid ? faults_ : splat(1.0F);
      references.parts[part] = best = best > -kFloatInfinity ? best : Floats{};
      for (int i = std::max(-first, 0); i < kWidth; ++i) references_.add_reference(best[i]);
    }
    return references;
  }

  // Meanwhile it fetches the frames from `next` on.
  void exponentiate(const Scores* scores, const Scores& references,
                    const Utterance<float>& utterance, int32_t next, Chunk* to) const {
    Chunk wide;  // NOLINT(*-member-init)
    for (int i = 0; i < Chunk::kParts; ++i) wide.parts[i] = references.widened(i);
    int64_t slot = 0;
    for (int32_t ahead = 0; ahead < kChunk; ++ahead) {
      if (next < utterance.frames) reader_.prefetch(utterance.frame(next + ahead));
      for (const int64_t end = num_slots_ * (ahead + 1) / kChunk; slot < end; ++slot) {
        Chunk each;  // NOLINT(*-member-init)
        for (int i = 0; i < Chunk::kParts; ++i)
          each.parts[i] = scores[slot].widened(i) - wide.parts[i];
        exp_in_place(each);
        for (int i = 0; i < Chunk::kParts; ++i) to[slot].parts[i] = each.parts[i];
      }
    }
  }

  // For x <= 0, within 1e-11, so that a million like frames add up to less than 1e-5. The vectors
  // take each stage in turn, and the series goes in pairs of terms, for less of a wait.
  [[gnu::always_inline]] static void exp_in_place(Chunk& x) {
    const Doubles rounder = splat(0x1.8p52 + 1023);  // leaves a biased exponent in the low bits
    Chunk rounded;                                   // NOLINT(*-member-init)
    for (int i = 0; i < Chunk::kParts; ++i) {
      x.parts[i] = larger(x.parts[i], splat(-1023 * kLn2));
      rounded.parts[i] = mul_add(x.parts[i], splat(1 / kLn2), rounder);
      x.parts[i] = mul_add(rounded.parts[i] - rounder, splat(-kLn2), x.parts[i]);
    }
    for (int i = 0; i < Chunk::kParts; ++i) {
      const Doubles r = x.parts[i];
      const Doubles square = r * r;
      Doubles series = mul_add(r, splat(1 / 362880.0), splat(1 / 40320.0));
      series = mul_add(series, square, mul_add(r, splat(1 / 5040.0), splat(1 / 720.0)));
      series = mul_add(series, square, mul_add(r, splat(1 / 120.0), splat(1 / 24.0)));
      series = mul_add(series, square, mul_add(r, splat(1 / 6.0), splat(0.5)));
      const auto power = reinterpret_cast<UnsignedLongs>(rounded.parts[i]) << 52U;
      x.parts[i] = mul_add(series, square, r + 1.0) * reinterpret_cast<Doubles>(power);
    }
  }

  Floats faults_{};
  LogTotal references_;
  ColumnReader reader_;
  int64_t num_slots_;
  Chunk* table_;
};

// What is left of 1, or of a sum of occupancies, is known only as well as a certificate vouches for
// them. Up to this, it is taken as zero.
constexpr float kLeastRemainder = 2e-8F;

// Occupancies are added up by slot, and then written out as a chunk's posteriors.
class ChunkPosteriors {
 public:
  ChunkPosteriors(const Utterance<float>& utterance, int64_t num_slots, Scratch& scratch)
      : utterance_(utterance),
        num_slots_(num_slots),
        sums_(scratch.take_zeros<Chunk>(num_slots)),
        rounded_(scratch.take<Floats>(num_slots)) {}

  Chunk* by_slot() const { return sums_; }

  // Fetches the place of a chunk's posteriors, for `write`.
  [[gnu::always_inline]] void prefetch(int32_t chunk) const {
    if (chunk == 0) return;
    const float* first =
        utterance_.posteriors + first_frame_of(chunk, utterance_.frames) * num_slots_;
    for (int64_t line = 0; line < num_slots_; ++line)
      __builtin_prefetch(first + line * kChunk, 1, 2);
  }

  // Unless it is kNone, the slot `rest` gets what the others leave of each frame.
  void write(int32_t chunk, int32_t rest) const {
    const int64_t count = num_slots_;
    Chunk* sums = sums_;
    Floats* rounded = rounded_;
    for (int part = 0; part < Chunk::kParts; part += 2) {
      Doubles low = splat(1.0);
      Doubles high = low;
      for (int64_t slot = 0; slot < count; ++slot) {
        Doubles* halves = sums[slot].parts + part;
        low -= halves[0];
        high -= halves[1];
        rounded[slot] = join(halves[0], halves[1]);
        halves[0] = halves[1] = Doubles{};
      }
      const Floats left = join(low, high);
      if (rest != kNone) rounded[rest] = left > kLeastRemainder ? left : Floats{};
      const int32_t first = first_frame_of(chunk, utterance_.frames) + part * kHalf;
      std::array<float*, kWidth> rows{};
      for (int32_t i = std::max(-first, 0); i < kWidth; ++i) {
        rows[i] = utterance_.posteriors + (first + i) * count;
      }
      write_posteriors(rounded, count, splat(1.0F), rows.data());
    }
  }

 private:
  const Utterance<float>& utterance_;
  int64_t num_slots_;
  Chunk* sums_;
  Floats* rounded_;
};
// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace asrloss::cpu::ASRLOSS_ISA
