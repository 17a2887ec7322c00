// What a kernel is given and what it returns.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

namespace asrloss::cpu {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kLn2 = 0.693147180559945309417;

// Occupancy that is not worth following: 2^40 times below float32's rounding of a frame's sum.
// float32 posteriors this small are written as zero, or they would breed subnormal numbers in the
// model's backward pass.
constexpr float kNegligible = 0x1p-64F;

template <class Real>
Real as_posterior(double occupancy) {
  return static_cast<Real>(sizeof(Real) == sizeof(float) && occupancy <= kNegligible ? 0
                                                                                     : occupancy);
}

// The most terms that a plain float32 sum may have. Longer ones go in runs, or keep what they lose.
constexpr int32_t kRun = 32;

// Rounding is usually even-handed, but a term below half a unit in the last place is always lost,
// and a confident model has such terms in every frame. This is the most that a log total can lose
// when each frame rounds `roundings` times along a path.
inline double worst_drift(int32_t frames, double roundings) {
  return (frames + 1.0) * roundings * 0x1p-24;
}

// Whether a total is so near zero that the drift must be measured and put back.
inline bool drift_matters(double drift, double total) {
  return drift > 5e-6 * std::max(1.0, std::abs(total));
}

// One utterance, and where its results go. The kernels that take it return its LogTotal. Posteriors
// and counts mean something only if that is finite.
template <class Real>
struct Utterance {
  const Real* scores;
  int64_t frame_stride;
  int64_t column_stride;
  int32_t frames;
  Real* posteriors;  // (frames, the graph's columns); null if no gradient is wanted
  Real* counts;      // the expected uses of arc a go to counts[a * count_stride]; may be null
  int64_t count_stride;

  const Real* frame(int32_t index) const { return scores + index * frame_stride; }
};

constexpr int64_t round_up(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

// A stencil takes a chunk of frames and a group of tokens at a time.
constexpr int32_t kChunk = 16;
constexpr int32_t kGroup = 16;

constexpr int32_t chunks_in(int32_t frames) {
  return static_cast<int32_t>(round_up(frames, kChunk) / kChunk);
}

}  // namespace asrloss::cpu
