// Moves between rows of columns, as tensors have them, and vectors that run across the rows.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

// A plain array, since a standard container's functions are not compiled for this target.
struct Square {
  Floats rows[kWidth];  // NOLINT(modernize-avoid-c-arrays)
};

// Swaps the upper right kStep lanes of each pair of rows with the lower left ones.
template <int kStep, class Vector, int... kLanes>
[[gnu::always_inline]] inline void swap_corners(Vector* rows,
                                                std::integer_sequence<int, kLanes...> lanes) {
  constexpr int kSize = sizeof...(kLanes);
#pragma GCC unroll 16
  for (int i = 0; i < kSize; ++i) {
    if ((i & kStep) != 0) continue;
    const Vector upper = rows[i];
    const Vector lower = rows[i + kStep];
    rows[i] = pick<((kLanes & kStep) != 0 ? kSize + kLanes - kStep : kLanes)...>(upper, lower);
    rows[i + kStep] =
        pick<((kLanes & kStep) != 0 ? kSize + kLanes : kLanes + kStep)...>(upper, lower);
  }
  if constexpr (kStep > 1) swap_corners<kStep / 2>(rows, lanes);
}

[[gnu::always_inline]] inline void transpose(Square& square) {
  swap_corners<kWidth / 2>(square.rows, std::make_integer_sequence<int, kWidth>{});
}

// kHalf rows.
[[gnu::always_inline]] inline void transpose(Doubles* rows) {
  swap_corners<kHalf / 2>(rows, std::make_integer_sequence<int, kHalf>{});
}

// Reads the columns that a graph names from a frame of scores, a vector of slots at a time.
class ColumnReader {
 public:
  ColumnReader(const std::vector<int32_t>& columns, int64_t stride, Scratch& scratch)
      : count_(static_cast<int32_t>(columns.size())),
        first_(columns.empty() ? 0 : columns.front()),
        span_(columns.empty() ? 0 : columns.back() - first_ + 1) {
    if (count_ == 0 || (span_ == count_ && stride == 1)) return;
    if (stride != 1) span_ = std::numeric_limits<int32_t>::max();
    offsets_ = scratch.take<int64_t>(int64_t{vectors()} * kWidth);
    for (int32_t i = 0; i < vectors() * kWidth; ++i) {
      offsets_[i] = columns[std::min(i, count_ - 1)] * stride;
    }
  }

  int32_t vectors() const { return std::max(count_ - 1, 0) / kWidth + 1; }

  // The lanes past the last slot repeat one of the others, or if there is none are -inf.
  [[gnu::always_inline]] Floats read(const float* frame, int64_t vector) const {
    const auto left = static_cast<int32_t>(count_ - vector * kWidth);
    if (offsets_ == nullptr) {
      const float* from = frame + first_ + vector * kWidth;
      if (left >= kWidth) return load<Floats>(from);
      return load_first(from, left, left > 0 ? *from : -kFloatInfinity);
    }
    return gather(frame, offsets_ + vector * kWidth, std::make_integer_sequence<int, kWidth>{});
  }

  // Frames lie too far apart for the processor to see the next ones coming. They go to the second
  // cache, which can wait for more lines at once than the first. If this were not inlined at once,
  // GCC would find that it has no effect, and drop the call.
  [[gnu::always_inline]] void prefetch(const float* frame) const {
    constexpr int32_t kLine = 16;
    if (span_ <= int64_t{count_} * kLine) {
      const int32_t end = std::min(span_, 64 * kLine) + kLine - 1;  // past that, it sees them
      for (int32_t i = 0; i < end; i += kLine) __builtin_prefetch(frame + first_ + i, 0, 2);
    } else {
      for (int32_t i = 0; i < count_; ++i) __builtin_prefetch(frame + offsets_[i], 0, 2);
    }
  }

 private:
  template <int... kLanes>
  static Floats gather(const float* frame, const int64_t* offsets,
                       std::integer_sequence<int, kLanes...> /*lanes*/) {
    return Floats{frame[offsets[kLanes]]...};
  }

  int32_t count_;
  int32_t first_;
  int32_t span_;
  int64_t* offsets_ = nullptr;  // null if the columns are contiguous
};

// Writes each lane of `by_slot`, times its `factor`, to its own row of `count` posteriors, unless
// that is null. Clears `by_slot`.
inline void write_posteriors(Floats* by_slot, int64_t count, Floats factor, float* const* rows) {
  const auto posterior = [&](int64_t slot) {
    const Floats value = by_slot[slot] * factor;
    return value > kNegligible ? value : Floats{};
  };
  for (int64_t slot = 0; count < kWidth && slot < count; ++slot) {
    const Floats values = posterior(slot);
    for (int lane = 0; lane < kWidth; ++lane) {
      if (rows[lane] != nullptr) rows[lane][slot] = values[lane];
    }
  }
  for (int64_t next = 0; count >= kWidth && next < count; next += kWidth) {
    const int64_t first = std::min(next, count - kWidth);  // the last square overlaps
    Square square;                                         // NOLINT(*-member-init)
#pragma GCC unroll 16
    for (int i = 0; i < kWidth; ++i) square.rows[i] = posterior(first + i);
    transpose(square);
#pragma GCC unroll 16
    for (int lane = 0; lane < kWidth; ++lane) {
      if (rows[lane] != nullptr) store(rows[lane] + first, square.rows[lane]);
    }
  }
  std::memset(by_slot, 0, count * sizeof(Floats));
}

}  // namespace asrloss::cpu::ASRLOSS_ISA
