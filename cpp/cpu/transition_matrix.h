// ASG's (C + 1, C) log weights, read where they lie. Row 0 scores the first frame's column, and row
// 1 + i the moves into column i.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <type_traits>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/wide.h"
#include "fsa/interrupt.h"

namespace asrloss::cpu {

constexpr int64_t kPanel = kRun;  // rows of the matrix that are stored and multiplied together

// False if value + weight is surely below `bound`, or is -inf. It spares most of the exact sums.
inline bool may_reach(Wide value, double weight, double bound) {
  return value.high + weight + 1e-14 * (std::abs(value.high) + std::abs(weight)) >= bound;
}

struct TransitionMatrix {
  const double* logs;
  int64_t size;

  int64_t padded() const { return round_up(size, kPanel); }
  const double* into(int64_t column) const { return logs + (1 + column) * size; }
  double best_into(int64_t column) const {
    return *std::max_element(into(column), into(column) + size);
  }
  bool has_nan() const {  // or +inf
    return !std::all_of(logs, into(size), [](double x) { return x < kInfinity; });
  }

  struct Move {
    Wide value;
    int64_t source;
  };

  // The best of value(j) + the move from j into `column`. Staying wins a tie, and then the lowest.
  template <class Value>
  Move best_move(int64_t column, const Value& value) const {
    const double* weights = into(column);
    Move best{value(column) + weights[column], column};
    for (int64_t j = 0; j < size; ++j) {
      if (!may_reach(value(j), weights[j], best.value.high)) continue;
      if (const Wide sum = value(j) + weights[j]; sum > best.value) best = {sum, j};
    }
    return best;
  }
};

template <class Real>
void add_product(const Kernels& kernels, const Product<Real>& product) {
  if constexpr (std::is_same_v<Real, float>) {
    kernels.add_float_product(product);
  } else {
    kernels.add_double_product(product);
  }
  poll_interrupt(product.rows * product.depth);
}

// The moves as probabilities, with each row divided by its best.
template <class Real>
class MoveProbabilities {
 public:
  MoveProbabilities(TransitionMatrix matrix, const Kernels& kernels, int threads)
      : kernels_(kernels),
        padded_(matrix.padded()),
        shifts_(matrix.size),
        panels_(padded_ * padded_) {
    parallel_for(padded_ / kPanel, threads, [&](int64_t panel) {
      const FlushSubnormals flush;
      Real* out = panels_.data() + panel * kPanel * padded_;
      for (int64_t i = panel * kPanel; i < std::min((panel + 1) * kPanel, matrix.size); ++i) {
        const double shift = shifts_[i] = matrix.best_into(i);
        for (int64_t j = 0; shift > -kInfinity && j < matrix.size; ++j) {
          out[j * kPanel + i % kPanel] = static_cast<Real>(std::exp(matrix.into(i)[j] - shift));
        }
      }
    });
  }

  double shift(int64_t row) const { return shifts_[row]; }  // the log of its best

  // Both arrays are (padded, the kernels' width), of which the first `lanes` count. This writes
  // the matrix times `values` to `out`, or else its transpose times them.
  void multiply(bool transposed, const Real* values, int64_t lanes, double* out) const {
    const int64_t width = kernels_.width;
    std::fill_n(out, padded_ * width, 0);
    for (int64_t first = 0; first < padded_; first += kPanel) {
      const Real* panel = panels_.data() + first * padded_;
      add_product<Real>(kernels_,
                        transposed ? Product<Real>{padded_, kPanel, lanes, panel, kPanel, 1,
                                                   values + first * width, width, 1, out, width}
                                   : Product<Real>{kPanel, padded_, lanes, panel, 1, kPanel, values,
                                                   width, 1, out + first * width, width});
    }
  }

 private:
  const Kernels& kernels_;
  int64_t padded_;
  std::vector<double> shifts_;
  std::vector<Real> panels_;  // (panels, padded, kPanel)
};

}  // namespace asrloss::cpu
