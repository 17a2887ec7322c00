// Vectors of ASRLOSS_WIDTH lanes, over the compiler's vector extensions.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

constexpr int kWidth = ASRLOSS_WIDTH;
constexpr float kFloatInfinity = std::numeric_limits<float>::infinity();

using Floats = float __attribute__((vector_size(4 * kWidth)));
using Ints = int32_t __attribute__((vector_size(4 * kWidth)));  // also masks: all ones or zero
// Half as many lanes, for the few sums that need float64.
constexpr int kHalf = kWidth / 2;
using Doubles = double __attribute__((vector_size(4 * kWidth)));
using HalfFloats = float __attribute__((vector_size(2 * kWidth)));

// Both are unaligned.
template <class Vector, class Scalar>
inline Vector load(const Scalar* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}
template <class Vector, class Scalar>
inline void store(Scalar* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// Subtracting zero changes no value, not even -0, so only the broadcast is left.
inline Floats splat(float value) { return value - Floats{}; }
inline Doubles splat(double value) { return value - Doubles{}; }
inline Ints splat(int32_t value) { return value - Ints{}; }

inline Ints bits_of(Floats vector) { return reinterpret_cast<Ints>(vector); }
inline Floats from_bits(Ints vector) { return reinterpret_cast<Floats>(vector); }

// Where a lane of either is NaN, these give b's.
template <class Vector>
inline Vector max(Vector a, Vector b) {
  return a > b ? a : b;
}
template <class Vector>
inline Vector min(Vector a, Vector b) {
  return a < b ? a : b;
}

#if ASRLOSS_WIDTH == 16  // GCC would compare and blend.
inline Floats max(Floats a, Floats b) { return _mm512_maskz_max_ps(0xFFFF, a, b); }
inline Floats min(Floats a, Floats b) { return _mm512_maskz_min_ps(0xFFFF, a, b); }
#elif ASRLOSS_WIDTH == 8
inline Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
#endif

// a * b + c. The compiler is told to fuse nothing by itself, so that widths agree bit for bit.
inline Floats mul_add(Floats a, Floats b, Floats c) {
#if ASRLOSS_WIDTH == 16
  return _mm512_fmadd_ps(a, b, c);
#elif ASRLOSS_WIDTH == 8
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

inline Doubles mul_add(Doubles a, Doubles b, Doubles c) {
#if ASRLOSS_WIDTH == 16
  return _mm512_fmadd_pd(a, b, c);
#elif ASRLOSS_WIDTH == 8
  return _mm256_fmadd_pd(a, b, c);
#else
  return a * b + c;
#endif
}

// kHalf floats.
inline Doubles widen(const float* from) {
#if ASRLOSS_WIDTH == 16
  return _mm512_maskz_cvtps_pd(0xFF, load<__m256>(from));
#elif ASRLOSS_WIDTH == 8
  return _mm256_cvtps_pd(load<__m128>(from));
#elif defined(__x86_64__)
  return _mm_cvtps_pd(reinterpret_cast<__m128>(Doubles{load<double>(from)}));
#else
  return __builtin_convertvector(load<HalfFloats>(from), Doubles);
#endif
}

// The kHalf lanes from `first` on, which is 0 or kHalf. GCC would convert them two at a time, and
// keep the vector in memory.
inline Doubles widen(Floats vector, int first) {
#if ASRLOSS_WIDTH == 16
  const auto all = reinterpret_cast<__m512d>(vector);
  const __m256d half = first == 0 ? _mm512_maskz_extractf64x4_pd(0xF, all, 0)
                                  : _mm512_maskz_extractf64x4_pd(0xF, all, 1);
  return _mm512_maskz_cvtps_pd(0xFF, reinterpret_cast<__m256>(half));
#elif ASRLOSS_WIDTH == 8
  return _mm256_cvtps_pd(first == 0 ? _mm256_castps256_ps128(vector)
                                    : _mm256_extractf128_ps(vector, 1));
#else
  return widen(reinterpret_cast<const float*>(&vector) + first);
#endif
}

// GCC would join the halves in memory, where the load then waits for both stores.
inline Floats join(Doubles low, Doubles high) {
#if ASRLOSS_WIDTH == 16
  return _mm512_maskz_insertf32x8(0xFFFF, _mm512_castps256_ps512(_mm512_maskz_cvtpd_ps(0xFF, low)),
                                  _mm512_maskz_cvtpd_ps(0xFF, high), 1);
#elif ASRLOSS_WIDTH == 8
  return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm256_cvtpd_ps(low)), _mm256_cvtpd_ps(high),
                              1);
#else
  return Floats{static_cast<float>(low[0]), static_cast<float>(low[1]), static_cast<float>(high[0]),
                static_cast<float>(high[1])};
#endif
}

// The given lanes of `low` followed by `high`.
template <int... kLanes, class Vector>
inline Vector pick(Vector low, Vector high) {
#if defined(__clang__)
  return __builtin_shufflevector(low, high, kLanes...);
#else
  return __builtin_shuffle(low, high, decltype(low < high){kLanes...});
#endif
}

template <int kFirst, class Vector, int... kLanes>
inline Vector window(Vector low, Vector high, std::integer_sequence<int, kLanes...> /*lanes*/) {
  return pick<(kFirst + kLanes)...>(low, high);
}

// The lanes of `low` followed by `high`, from lane kFirst on.
template <int kFirst, class Vector>
inline Vector window(Vector low, Vector high) {
  return window<kFirst>(low, high, std::make_integer_sequence<int, sizeof low / sizeof low[0]>{});
}

template <int... kLanes>
inline Ints lane_numbers(std::integer_sequence<int, kLanes...> /*lanes*/) {
  return Ints{kLanes...};
}
inline Ints lane_numbers() { return lane_numbers(std::make_integer_sequence<int, kWidth>{}); }

// Lane i is that of `vector` at indices[i] modulo kWidth.
inline Floats permuted(Floats vector, Ints indices) {
#if ASRLOSS_WIDTH == 16
  return _mm512_maskz_permutexvar_ps(0xFFFF, reinterpret_cast<__m512i>(indices), vector);
#elif ASRLOSS_WIDTH == 8
  return _mm256_permutevar8x32_ps(vector, reinterpret_cast<__m256i>(indices));
#else
  indices &= 3;
  return Floats{vector[indices[0]], vector[indices[1]], vector[indices[2]], vector[indices[3]]};
#endif
}

// Reads only `count` floats, fewer than kWidth, and puts `rest` in the other lanes.
inline Floats load_first(const float* from, int32_t count, float rest) {
#if ASRLOSS_WIDTH == 16
  return _mm512_mask_loadu_ps(splat(rest), static_cast<__mmask16>((1 << count) - 1), from);
#elif ASRLOSS_WIDTH == 8
  const Ints wanted = lane_numbers() < count;
  return wanted ? _mm256_maskload_ps(from, reinterpret_cast<__m256i>(wanted)) : splat(rest);
#else
  return Floats{count > 0 ? from[0] : rest, count > 1 ? from[1] : rest, count > 2 ? from[2] : rest,
                rest};
#endif
}

template <int kStep = kWidth / 2>
inline float lane_max(Floats vector) {
  if constexpr (kStep == 0) {
    return vector[0];
  } else {
    return lane_max<kStep / 2>(max(vector, window<kStep>(vector, vector)));
  }
}

template <int kStep = kWidth / 2>
inline float lane_sum(Floats vector) {
  if constexpr (kStep == 0) {
    return vector[0];
  } else {
    return lane_sum<kStep / 2>(vector + window<kStep>(vector, vector));
  }
}

inline bool any_above(Floats vector, float bound) {
#if ASRLOSS_WIDTH == 16
  return _mm512_cmp_ps_mask(vector, splat(bound), _CMP_GT_OQ) != 0;
#elif ASRLOSS_WIDTH == 8
  return _mm256_movemask_ps(from_bits(vector > bound)) != 0;
#else
  return lane_max(vector) > bound;
#endif
}

// Exactly what `sum` lacks of a + b, for a and b that are not negative.
inline Floats lost(Floats a, Floats b, Floats sum) { return (max(a, b) - sum) + min(a, b); }

// Adds `term` to `sum`, and what that rounds away to `rest`. A plain sum of one large term and
// thousands of tiny ones, as a confident model gives over a large vocabulary, loses them all.
inline void add_keeping(Floats& sum, Floats& rest, Floats term) {
  const Floats next = sum + term;
  rest += lost(sum, term, next);
  sum = next;
}

// 2 to the power (biased - 127), and zero where `biased` is not positive. At most 254.
inline Floats from_biased_exponent(Ints biased) { return from_bits(max(biased, Ints{}) << 23); }

}  // namespace asrloss::cpu::ASRLOSS_ISA
