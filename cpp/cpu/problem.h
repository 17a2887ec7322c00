// What a kernel is given and what it returns.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

namespace asrloss::cpu {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kLn2 = 0.693147180559945309417;

// One utterance, and where its results go. The kernels that take it return the log total, which
// is -inf with no path and NaN if a named score or an arc weight is NaN or +inf. Posteriors and
// counts mean something only if the total is finite.
template <class Real>
struct Utterance {
  static constexpr int32_t kFramesAhead = 6;

  const Real* scores;
  int64_t frame_stride;
  int64_t column_stride;
  int32_t frames;
  Real* posteriors;  // (frames, the graph's columns); null if no gradient is wanted
  Real* counts;      // the expected uses of arc a go to counts[a * count_stride]; may be null
  int64_t count_stride;

  // Copies the scores of one frame's `columns` to out[0], out[stride], ...
  template <class Out>
  void read(int32_t frame, const std::vector<int32_t>& columns, Out* out, int64_t stride) const {
    const Real* row = scores + frame * frame_stride;
    const auto count = static_cast<int64_t>(columns.size());
    if (count == 0) return;
    const int64_t span = columns.back() - columns.front() + 1;
    // Frames lie too far apart for the processor to see the next ones coming.
    if (frame + kFramesAhead < frames && column_stride == 1) {
      const Real* ahead = row + kFramesAhead * frame_stride;
      constexpr int64_t kLine = 64 / sizeof(Real);
      if (span <= count * kLine) {
        for (int64_t i = 0; i < span + kLine - 1; i += kLine)
          __builtin_prefetch(ahead + columns[0] + i);
      } else {
        for (const int32_t column : columns) __builtin_prefetch(ahead + column);
      }
    }
    if (span == count && column_stride == 1 && stride == 1) {
      row += columns.front();
      for (int64_t i = 0; i < count; ++i) out[i] = row[i];
    } else {
      const int32_t* from = columns.data();
      const int64_t step = column_stride;
      for (int64_t i = 0; i < count; ++i) out[i * stride] = row[from[i] * step];
    }
  }
};

constexpr int64_t round_up(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

}  // namespace asrloss::cpu
