// What the float64 kernels need of their vectors, which have kHalf lanes.
//
// Their extended range has a float64 exponent too, so it cannot overflow, and zero's is -inf.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

using Longs = int64_t __attribute__((vector_size(4 * kWidth)));  // also masks
using UnsignedLongs = uint64_t __attribute__((vector_size(4 * kWidth)));

// As `max`, which GCC would make a comparison and a blend.
inline Doubles larger(Doubles a, Doubles b) {
#if ASRLOSS_WIDTH == 16
  return _mm512_maskz_max_pd(0xFF, a, b);
#elif ASRLOSS_WIDTH == 8
  return _mm256_max_pd(a, b);
#else
  return a > b ? a : b;
#endif
}

inline bool any_lane(Longs mask) {
#if ASRLOSS_WIDTH == 16
  const auto bits = reinterpret_cast<__m512i>(mask);
  return _mm512_test_epi64_mask(bits, bits) != 0;
#elif ASRLOSS_WIDTH == 8
  return _mm256_movemask_pd(reinterpret_cast<Doubles>(mask)) != 0;
#else
  return (mask[0] | mask[1]) != 0;
#endif
}

template <class Real, class Index, int... kLanes>
inline Doubles doubles_at(const Real* values, const Index* places,
                          std::integer_sequence<int, kLanes...> /*lanes*/) {
  if constexpr (sizeof(Real) == sizeof(double)) {
    return Doubles{values[places[kLanes]]...};
  } else {
    return __builtin_convertvector((HalfFloats{values[places[kLanes]]...}), Doubles);
  }
}

// Lane i is values[places[i]].
template <class Real, class Index>
inline Doubles doubles_at(const Real* values, const Index* places) {
  return doubles_at(values, places, std::make_integer_sequence<int, kHalf>{});
}

constexpr double kBiasedZero = 0x1p52;             // its low bits hold what is added to it
constexpr double kBiasedOne = kBiasedZero + 1023;  // and here that is the biased exponent of 1

// 2 to the power (exponent - unit), for whole numbers. It is zero if that is below -1022, or NaN.
inline Doubles power_of_two(Doubles exponent, Doubles unit) {
  const Doubles biased = larger(exponent + (kBiasedOne - unit), splat(kBiasedZero));
  return reinterpret_cast<Doubles>(reinterpret_cast<UnsignedLongs>(biased) << 52U);
}

struct ExtendedDoubles {
  Doubles mantissa;
  Doubles exponent;
};

// The same value with its mantissa in [1, 2). Only zero may have a mantissa of zero.
inline ExtendedDoubles normalised(ExtendedDoubles value) {
  const auto bits = reinterpret_cast<UnsignedLongs>(value.mantissa);
  const UnsignedLongs biased = bits >> 52U | reinterpret_cast<UnsignedLongs>(splat(kBiasedZero));
  return {reinterpret_cast<Doubles>((bits & 0xFFFFFFFFFFFFFU) |
                                    reinterpret_cast<UnsignedLongs>(splat(1.0))),
          value.exponent + (reinterpret_cast<Doubles>(biased) - kBiasedOne)};
}

// For x within 1e7 of zero. For -inf the mantissa is NaN.
inline ExtendedDoubles exp_extended(Doubles x) {
  const Doubles rounder = splat(0x1.8p52);  // adding it leaves an integer
  const Doubles n = mul_add(x, splat(1 / kLn2), rounder) - rounder;
  // ln 2 in two parts, the first so short that its product with n is exact.
  const Doubles r =
      mul_add(n, splat(-0xF.A39EF35793C7673p-33), mul_add(n, splat(-0x1.62E42FEp-1), x));
  double factorial = 6227020800;  // of 13
  Doubles series = splat(1 / factorial);
#pragma GCC unroll 13
  for (int k = 13; k > 0; --k) {
    factorial /= k;
    series = mul_add(series, r, splat(1 / factorial));
  }
  return {series, n};
}

// As a plain number, for x <= 0. It is zero where x is below -700 or NaN.
inline Doubles exp_of_negative(Doubles x) {
  const ExtendedDoubles value = exp_extended(x);
  return x >= -700 ? value.mantissa * power_of_two(value.exponent, Doubles{}) : Doubles{};
}

}  // namespace asrloss::cpu::ASRLOSS_ISA
