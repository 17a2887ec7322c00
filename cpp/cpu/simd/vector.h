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

// The kHalf lanes from `first` on.
inline Doubles widen(const Floats& vector, int first) {
  return __builtin_convertvector(load<HalfFloats>(reinterpret_cast<const float*>(&vector) + first),
                                 Doubles);
}

inline Floats join(Doubles low, Doubles high) {
  Floats vector{};
  store(reinterpret_cast<float*>(&vector), __builtin_convertvector(low, HalfFloats));
  store(reinterpret_cast<float*>(&vector) + kHalf, __builtin_convertvector(high, HalfFloats));
  return vector;
}

template <int kFirst, class Vector, int... kLanes>
inline Vector window(Vector low, Vector high, std::integer_sequence<int, kLanes...> /*lanes*/) {
#if defined(__clang__)
  return __builtin_shufflevector(low, high, (kFirst + kLanes)...);
#else
  return __builtin_shuffle(low, high, Ints{(kFirst + kLanes)...});
#endif
}

// kWidth lanes of `low` followed by `high`, from lane kFirst on.
template <int kFirst, class Vector>
inline Vector window(Vector low, Vector high) {
  return window<kFirst>(low, high, std::make_integer_sequence<int, kWidth>{});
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

// 2 to the power (biased - 127), and zero where `biased` is not positive. At most 254.
inline Floats from_biased_exponent(Ints biased) { return from_bits(max(biased, Ints{}) << 23); }

}  // namespace asrloss::cpu::ASRLOSS_ISA
