// Extended range: a float32 mantissa with an int32 exponent of its own.
//
// In a transcript graph, nodes that matter can lie thousands of nats apart within one frame, so no
// scale per frame is enough. Here a sum is an integer max, powers of two made by shifts, and
// multiply-adds. Only emissions and weights need an exp.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

// Zero is any positive mantissa with an exponent near kZero. A kernel must check beforehand that
// its exponents cannot drift by kExponentBudget in all. Then zeros stay below -kExponentBudget and
// other values above it, and three kZero can be added without overflow.
constexpr int32_t kZero = -(1 << 29);
constexpr int32_t kExponentBudget = 1 << 28;

// The largest |x| for which `exp_extended` is accurate. Anything finite below -kRange is a mask:
// it is taken as zero, and `masks_are_harmless` decides afterwards whether that was right.
constexpr float kRange = 22000;

struct Extended {
  Floats mantissa;
  Ints exponent;
};

inline Extended extended_zero() { return {splat(1.0F), splat(kZero)}; }

inline double log_of(float mantissa, int32_t exponent) {
  return exponent < -kExponentBudget ? -kInfinity : std::log(double{mantissa}) + exponent * kLn2;
}

// x - n ln 2, with ln 2 in two parts, the first so short that its product with n is exact.
inline Floats rest_of(Floats x, Floats n) {
  return mul_add(n, splat(2.12194440e-4F), mul_add(n, splat(-0.693359375F), x));
}

// The factors of exp's series, from the seventh power down.
constexpr std::array<float, 8> kExpFactors{1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24,
                                           1.0F / 6,    0.5F,       1.0F,       1.0F};

// For |r| up to ln 2 / 2.
inline Floats exp_near_zero(Floats r) {
  Floats series = splat(kExpFactors[0]);
  for (size_t k = 1; k < kExpFactors.size(); ++k) {
    series = mul_add(series, r, splat(kExpFactors[k]));
  }
  return series;
}

// As plain numbers, for x up to 88. It is zero below -88, and keeps NaN. The vectors take each step
// in turn, since a processor looks too little ahead to overlap whole series.
template <int kCount>
[[gnu::always_inline]] inline void exp_in_place(Floats* x) {
  const Floats rounder = splat(0x1.8p23F + 127);  // leaves a biased exponent in the low bits
  Floats rounded[kCount];                         // NOLINT(modernize-avoid-c-arrays)
  Floats series[kCount];                          // NOLINT(modernize-avoid-c-arrays)
  for (int i = 0; i < kCount; ++i) {
    x[i] = max(splat(-88.0F), x[i]);
    rounded[i] = mul_add(x[i], splat(1.44269504F), rounder);
    series[i] = splat(kExpFactors[0]);
  }
  for (int i = 0; i < kCount; ++i) x[i] = rest_of(x[i], rounded[i] - rounder);
  for (size_t k = 1; k < kExpFactors.size(); ++k) {
    for (int i = 0; i < kCount; ++i) series[i] = mul_add(series[i], x[i], splat(kExpFactors[k]));
  }
  for (int i = 0; i < kCount; ++i) x[i] = series[i] * from_bits((bits_of(rounded[i]) & 0xFF) << 23);
}

inline Floats exp_plain(Floats x) {
  exp_in_place<1>(&x);
  return x;
}

// x + error as r + n ln 2, with r near zero in the place of a mantissa, and n as its exponent.
inline Extended reduced(Floats x, Floats error) {
  const Ints in_range = x >= -kRange;
  const Floats rounder = splat(0x1.8p23F);  // adding it leaves an integer in the low bits
  const Floats rounded = mul_add(x, splat(1.44269504F), rounder);
  return {from_bits(bits_of(rest_of(x, rounded - rounder) + error) & in_range),
          in_range ? bits_of(rounded) - bits_of(rounder) : splat(kZero)};
}

// a - b, with its rounding error put back (Knuth's two-sum).
inline Extended reduced_difference(Floats a, Floats b) {
  const Floats difference = a - b;
  const Floats b_part = a - difference;
  return reduced(difference, (a - (difference + b_part)) + (b_part - b));
}

// The mantissa is between 2^-0.5 and 2^0.5. It is zero if what was reduced is below -kRange or NaN.
inline Extended exp_of(Extended parts) { return {exp_near_zero(parts.mantissa), parts.exponent}; }

inline Extended exp_of_difference(Floats a, Floats b) { return exp_of(reduced_difference(a, b)); }
inline Extended exp_extended(Floats x, Floats error) { return exp_of(reduced(x, error)); }

// What rounding takes from `exp_of_difference(a, b)`, relative to it; 0 where that is zero. Where
// frames are alike it does not even out, and so is part of a total's drift.
inline Floats error_of_exp(Floats a, Floats b) {
  const Extended rounded = exp_of_difference(a, b);
  const Floats exponent = __builtin_convertvector(rounded.exponent, Floats);
  const auto lacking = [&](int first) {
    const Doubles r = widen(a, first) - widen(b, first) - widen(exponent, first) * kLn2;
    Doubles series = splat(1.0);
    for (int k = 10; k > 0; --k) series = series * r * (1.0 / k) + 1.0;
    return series - widen(rounded.mantissa, first);
  };
  return rounded.exponent == kZero ? Floats{} : join(lacking(0), lacking(kHalf)) / rounded.mantissa;
}

// 2^(own - exponent), which is zero from 2^-127 down. Written as a clamped difference, it would
// make compilers add the bias to each term of a sum in place of once.
inline Floats ratio_of(Ints own, Ints exponent) {
  const Ints floor = exponent - 127;
  return from_bits((max(own, floor) - floor) << 23);
}

// The value as a multiple of 2^exponent, which must not lie far below it.
inline Floats scaled_to(Extended value, Ints exponent) {
  return value.mantissa * ratio_of(value.exponent, exponent);
}

inline Extended operator*(Extended a, Extended b) {
  return {a.mantissa * b.mantissa, max(a.exponent + b.exponent, splat(kZero))};
}

// The same value with its mantissa in [1, 2).
inline Extended normalised(Extended value) {
  const Ints bits = bits_of(value.mantissa);
  return {from_bits((bits & 0x007FFFFF) | 0x3F800000), value.exponent + (bits >> 23) - 127};
}

// exp of up to kWidth log weights, each at most kRange; zero in the lanes past `count`.
inline Extended exp_of_weights(const double* weights, int64_t count) {
  std::array<double, kWidth> padded{};
  if (count < kWidth) {
    padded.fill(-kInfinity);
    weights = std::copy_n(weights, count, padded.data()) - count;
  }
  const auto low = load<Doubles>(weights);
  const auto high = load<Doubles>(weights + kHalf);
  const Floats rounded = join(low, high);
  return exp_extended(rounded, join(low - widen(rounded, 0), high - widen(rounded, kHalf)));
}

// With every emission at most 1, let e^growth bound the weight of all paths together. Those that
// cross a mask weigh at most e^(growth + the highest mask), which must vanish beside the total.
inline bool masks_are_harmless(double highest_mask, double growth, double total) {
  return highest_mask == -kInfinity || highest_mask + growth < total - 50;
}

}  // namespace asrloss::cpu::ASRLOSS_ISA
