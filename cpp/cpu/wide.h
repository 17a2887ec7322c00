// An unevaluated sum of two doubles, which holds a mask such as -3e38 and the scores beside it.
#pragma once

#include <cmath>

#include "fsa/totals.h"

namespace asrloss::cpu {

struct Wide {
  double high = 0;
  double low = 0;
};

inline Wide exact_sum(double a, double b) {  // Knuth's two-sum
  const double sum = a + b;
  if (!std::isfinite(sum)) return {sum};
  const double b_part = sum - a;
  return {sum, (a - (sum - b_part)) + (b - b_part)};
}

inline Wide operator+(Wide a, double b) {
  const Wide sum = exact_sum(a.high, b);
  return exact_sum(sum.high, sum.low + a.low);
}

inline Wide operator+(Wide a, Wide b) { return a + b.high + b.low; }
inline double operator-(Wide a, Wide b) { return (a.high - b.high) + (a.low - b.low); }

inline bool operator>(Wide a, Wide b) {
  return a.high > b.high || (a.high == b.high && a.low > b.low);
}

inline LogTotal operator+(LogTotal total, Wide value) {
  total.add(value.high);
  total.add(value.low);
  return total;
}

}  // namespace asrloss::cpu
