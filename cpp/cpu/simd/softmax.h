// The softmax of one row of float32 logits.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

// Unless `out` is null, it gets `factor` times the softmax. It may be `logits`.
//
// The peak's own term, which is 1, is counted apart from the sum of the others, which a confident
// model would otherwise lose at every node, always in the same direction.
inline transducer::Softmax softmax(const float* logits, int64_t count, double factor, float* out) {
  constexpr int kGroup = 4;  // vectors that are in flight together
  constexpr int64_t kStep = int64_t{kGroup} * kWidth;
  const int64_t whole = count / kWidth * kWidth;
  const int64_t grouped = count / kStep * kStep;
  const auto left = static_cast<int32_t>(count - whole);
  const auto at = [logits](int64_t c, int i) {
    return load<Floats>(logits + c + int64_t{i} * kWidth);
  };
  // What the groups leave over, filled up with -inf.
  Floats ends[kGroup];  // NOLINT(modernize-avoid-c-arrays)
  for (int i = 0; i < kGroup - 1; ++i) {
    ends[i] = grouped + int64_t{i} * kWidth < whole ? at(grouped, i) : splat(-kFloatInfinity);
  }
  ends[kGroup - 1] = load_first(logits + whole, left, -kFloatInfinity);
  Floats peaks = max(max(ends[0], ends[1]), max(ends[2], ends[3]));
  for (int64_t c = 0; c < grouped; c += kStep) {
    peaks = max(peaks, max(max(at(c, 0), at(c, 1)), max(at(c, 2), at(c, 3))));
  }
  const float highest = lane_max(peaks);
  const float peak = highest == -kFloatInfinity ? 0 : highest;

  Ints ones{};
  Floats run{};
  const auto add = [&](Floats* x) __attribute__((always_inline)) {
    for (int i = 0; i < kGroup; ++i) x[i] -= peak;
    exp_in_place<kGroup>(x);
    for (int i = 0; i < kGroup; ++i) ones -= x[i] == 1;
    const auto other = [x](int i) { return x[i] == 1 ? Floats{} : x[i]; };
    run += (other(0) + other(1)) + (other(2) + other(3));
  };
  add(ends);
  double sum = 0;
  for (int64_t c = 0; c < grouped;) {
    for (const int64_t end = std::min(grouped, c + int64_t{kRun} * kWidth); c < end; c += kStep) {
      for (int64_t ahead = c; ahead < c + kStep; ahead += 16) {  // Later rows usually follow.
        __builtin_prefetch(logits + count + ahead);
        __builtin_prefetch(logits + 4 * count + ahead, 0, 2);
        if (out != nullptr) __builtin_prefetch(out + 2 * count + ahead, 1, 2);
      }
      Floats terms[kGroup];  // NOLINT(modernize-avoid-c-arrays)
      for (int i = 0; i < kGroup; ++i) terms[i] = at(c, i);
      add(terms);
      for (int i = 0; out != nullptr && i < kGroup; ++i) {
        store(out + c + int64_t{i} * kWidth, terms[i]);
      }
    }
    if (c == grouped) break;
    sum += lane_sum(run);
    run = Floats{};
  }
  sum += double{lane_sum(run)} + lane_sum(__builtin_convertvector(ones, Floats));

  if (out != nullptr) {
    const auto scale = static_cast<float>(sum == 0 ? 0 : factor / sum);
    for (int64_t c = 0; c < grouped; c += kWidth) store(out + c, load<Floats>(out + c) * scale);
    for (int64_t c = grouped; c < whole; c += kWidth) {
      store(out + c, ends[(c - grouped) / kWidth] * scale);
    }
    const Floats last = ends[kGroup - 1] * scale;
    std::memcpy(out + whole, &last, left * sizeof(float));
  }
  return {peak, sum};
}

}  // namespace asrloss::cpu::ASRLOSS_ISA
