// Scores as numpy holds them: float32 or float64, and not always aligned.
#pragma once

#include <cstring>

namespace asrloss {

inline double load_float(const char* address, bool is_double) {
  const auto load = [address](auto value) -> double {
    std::memcpy(&value, address, sizeof value);
    return value;
  };
  return is_double ? load(0.0) : load(0.0F);
}

}  // namespace asrloss
