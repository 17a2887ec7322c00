// Keys and hashes for tables of numbers.
#pragma once

#include <cstdint>

namespace asrloss {

inline uint64_t pair_key(int32_t high, int32_t low) {
  return static_cast<uint64_t>(static_cast<uint32_t>(high)) << 32U | static_cast<uint32_t>(low);
}

// Every bit of the result depends on every bit of `value`.
inline uint64_t scramble(uint64_t value) {
  for (int round = 0; round < 2; ++round) value = (value ^ value >> 31) * 0x9e3779b97f4a7c15;
  return value ^ value >> 32;
}

}  // namespace asrloss
