#pragma once

#include "cuda_runtime.h"

struct __half {
  uint16_t bits;
};

inline float __half2float(__half half) {
  const int exponent = half.bits >> 10 & 31;
  const auto fraction = static_cast<float>(half.bits & 1023);
  const float size = exponent == 31  ? (fraction == 0 ? INFINITY : NAN)
                     : exponent == 0 ? ldexpf(fraction, -24)
                                     : ldexpf(fraction + 1024, exponent - 25);
  return half.bits >> 15 != 0 ? -size : size;
}

inline __half __float2half_rn(float value) {
  const float size = fabsf(value);
  int bits = isnan(value) ? 0x7E00 : 0x7C00;
  if (size < 65520) {
    // Rounding up out of the fraction carries into the exponent.
    const int exponent = size < 0x1p-14F ? -14 : ilogbf(size);
    bits = ((exponent + 14) << 10) + static_cast<int>(rintf(ldexpf(size, 10 - exponent)));
  }
  return {static_cast<uint16_t>(signbit(value) ? bits | 0x8000 : bits)};
}
