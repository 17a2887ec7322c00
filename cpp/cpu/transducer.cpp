#include "cpu/transducer.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>
#include <type_traits>
#include <vector>

#include "cpu/halves.h"
#include "cpu/parallel.h"
#include "cpu/scratch.h"
#include "cpu/softmax_rows.h"
#include "fsa/pages.h"

namespace asrloss::cpu {
namespace {

using transducer::Grids;
using transducer::Logits;
using transducer::Node;
using transducer::Normaliser;
using transducer::Softmax;

// Rows of logits of any type and strides, as contiguous rows of Real.
template <class Real>
class LogitRows {
 public:
  LogitRows(const Grids& grids, const Logits& logits, const Kernels& kernels)
      : grids_(grids),
        logits_(logits),
        kernels_(kernels),
        labels_(logits.classes - grids.durations()),
        copy_(scratch_.take<Real>(logits.classes)),
        work_(scratch_.take<Real>(logits.classes)) {}

  void weigh(int64_t row, const transducer::Weights& weights) {
    const Node node = node_of(grids_, logits_, row);
    if (node.first < 0) return;
    const Real* x = read(row);
    const auto logit = [x](int64_t c) -> double { return x[c]; };
    write_weights(grids_, node, logits_.classes, logit, normalise(x, 0, nullptr), weights);
  }

  void differentiate(int64_t row, const transducer::Gradient& gradient) {
    const Node node = node_of(grids_, logits_, row);
    const transducer::NodeGradient its(grids_, node, gradient);
    const int64_t classes = logits_.classes;
    const auto bytes = static_cast<int64_t>(is_half() ? sizeof(uint16_t) : sizeof(Real)) * classes;
    void* place = static_cast<char*>(gradient.data) + row * bytes;
    if (its.scale() == 0) {
      std::memset(place, 0, bytes);
      return;
    }
    // `out` may be `x`.
    const Real* x = read(row);
    Real* out = is_half() ? copy_ : static_cast<Real*>(place);
    const double of_blank = x[grids_.blank];
    const double of_token = node.token < 0 ? 0 : x[node.token];
    const Softmax durations =
        transducer::softmax_of([x](int64_t c) -> double { return x[c]; }, labels_, classes);
    for (int64_t c = labels_; c < classes; ++c) {
      out[c] = static_cast<Real>(its.of_duration(c - labels_, x[c], durations));
    }
    const Softmax labels = normalise(x, its.of_labels(), out);
    out[grids_.blank] = static_cast<Real>(its.of_label(grids_.blank, of_blank, labels));
    if (node.token >= 0) {
      out[node.token] = static_cast<Real>(its.of_label(node.token, of_token, labels));
    }
    if (is_finite(gradient.clamp)) {
      const auto most = static_cast<Real>(gradient.clamp * magnitude(its.scale()));
      for (int64_t c = 0; c < classes; ++c) out[c] = std::min(std::max(out[c], -most), most);
    }
    if constexpr (std::is_same_v<Real, float>) {
      auto* halves = static_cast<uint16_t*>(place);
      if (logits_.element == Element::kFloat16) {
        std::transform(out, out + classes, halves, [](float x) { return to_float16(x); });
      } else if (logits_.element == Element::kBfloat16) {
        std::transform(out, out + classes, halves, [](float x) { return to_bfloat16(x); });
      }
    }
  }

 private:
  bool is_half() const { return logits_.element > Element::kFloat64; }

  template <class Stored, class Convert>
  const Real* copied(const Stored* from, const Convert& convert) {
    const int64_t stride = logits_.class_stride;
    const int64_t classes = logits_.classes;
    Real* copy = copy_;
    if (stride == 1) {
      std::transform(from, from + classes, copy, convert);
    } else {
      for (int64_t c = 0; c < classes; ++c) copy[c] = convert(from[c * stride]);
    }
    return copy;
  }

  const Real* read(int64_t row) {
    const int64_t start = logits_.start_of(row);
    if constexpr (std::is_same_v<Real, float>) {
      if (is_half()) {
        const uint16_t* from = static_cast<const uint16_t*>(logits_.data) + start;
        return logits_.element == Element::kFloat16
                   ? copied(from, [](uint16_t bits) { return from_float16(bits); })
                   : copied(from, [](uint16_t bits) { return from_bfloat16(bits); });
      }
    }
    const Real* from = static_cast<const Real*>(logits_.data) + start;
    return logits_.class_stride == 1 ? from : copied(from, [](Real value) { return value; });
  }

  // The labels' softmax. Unless `out` is null, it gets `factor` times that.
  Softmax normalise(const Real* x, double factor, Real* out) {
    if (grids_.normaliser == Normaliser::kNone) {
      if (out != nullptr) std::fill_n(out, labels_, 0);
      return {};
    }
    if (grids_.normaliser == Normaliser::kHat) {
      std::copy_n(x, labels_, work_);
      work_[grids_.blank] = -std::numeric_limits<Real>::infinity();
      x = work_;
    }
    return softmax_row(kernels_, x, labels_, factor, out);
  }

  const Grids& grids_;
  const Logits& logits_;
  const Kernels& kernels_;
  int64_t labels_;
  Scratch scratch_;
  Real* copy_;
  Real* work_;
};

// Calls `step(rows, row)` for each row.
template <class Step>
void for_logit_rows(const Grids& grids, const Logits& logits, const Kernels& kernels, int threads,
                    const Step& step) {
  const int64_t each = rows_in_task(logits.rows, logits.classes, threads);
  parallel_for((logits.rows + each - 1) / each, threads, [&](int64_t task) {
    const FlushSubnormals flush;
    const auto run = [&](auto&& rows) {
      const int64_t end = std::min(logits.rows, (task + 1) * each);
      for (int64_t row = task * each; row < end; ++row) step(rows, row);
    };
    if (logits.element == Element::kFloat64) {
      run(LogitRows<double>(grids, logits, kernels));
    } else {
      run(LogitRows<float>(grids, logits, kernels));
    }
  });
}

// Calls `visit(i)` with the place in the tables of each weight that an arc of the grid may read.
template <class Visit>
void for_grid_weights(const transducer::Grid& grid, const Visit& visit) {
  for (int64_t t = 0; t < grid.frames; ++t) {
    const int64_t last = grid.at(t, grid.tokens);
    for (int64_t i = grid.at(t, 0); i < last; ++i) visit(i);
    for (int64_t k = 0; k < grid.columns; ++k) {
      if (grid.has(grid.tokens, k)) visit(last + k);
    }
  }
}

}  // namespace

void for_each_grid(const Grids& grids, int threads, const std::function<void(int64_t)>& task) {
  const auto nodes = [&](int64_t n) {
    const transducer::Grid grid(grids, n);
    return grid.frames * (grid.tokens + 1);
  };
  std::vector<int64_t> order(grids.utterances);
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return nodes(a) > nodes(b); });
  parallel_for(grids.utterances, threads, [&](int64_t i) { task(order[i]); });
}

void weigh_nodes(const Grids& grids, const Logits& logits, const transducer::Weights& weights,
                 const Kernels& kernels, int threads) {
  for_logit_rows(grids, logits, kernels, threads,
                 [&](auto& rows, int64_t row) { rows.weigh(row, weights); });
}

void differentiate_nodes(const Grids& grids, const Logits& logits,
                         const transducer::Gradient& gradient, const Kernels& kernels,
                         int threads) {
  if (gradient.data != logits.data) {
    const size_t size = logits.element == Element::kFloat64   ? sizeof(double)
                        : logits.element == Element::kFloat32 ? sizeof(float)
                                                              : sizeof(uint16_t);
    prefer_huge_pages(gradient.data, size * logits.rows * logits.classes);
  }
  for_logit_rows(grids, logits, kernels, threads,
                 [&](auto& rows, int64_t row) { rows.differentiate(row, gradient); });
}

void bound_nodes(const Grids& grids, const transducer::Joiner& joiner,
                 const transducer::Weights& weights, const Kernels& kernels, int threads) {
  constexpr int64_t kFramesInTask = 16;
  const int64_t runs = (grids.frames + kFramesInTask - 1) / kFramesInTask;
  parallel_for(grids.utterances * runs, threads, [&](int64_t task) {
    const FlushSubnormals flush;
    Scratch scratch;
    auto* units = scratch.take<float>(round_up(joiner.hidden, kernels.width));
    const int64_t n = task / runs;
    const int64_t first = task % runs * kFramesInTask;
    for (int64_t t = first; t < std::min(first + kFramesInTask, grids.bounds[n].end_frame); ++t) {
      kernels.bound_frame(grids, joiner, n, t, units, weights);
    }
  });
}

void sweep_grids(const Grids& grids, const transducer::Sweep& sweep, const Kernels& kernels,
                 int threads) {
  const int64_t size = grids.frames * grids.positions * grids.columns;
  for_each_grid(grids, threads, [&](int64_t n) {
    const FlushSubnormals flush;
    const transducer::Grid grid(grids, n);
    const double* highs = sweep.weights.highs;
    int64_t bad = 0;
    for_grid_weights(grid, [&](int64_t i) { bad += highs[i] < kInfinity ? 0 : 1; });
    if (sweep.occupancies != nullptr) std::fill_n(sweep.occupancies + n * size, size, 0);
    const double total = bad > 0 ? kNan : kernels.sweep_grid(grids, sweep, n);
    if (sweep.occupancies != nullptr && !(total < kInfinity)) {
      for_grid_weights(grid, [&](int64_t i) { sweep.occupancies[i] = kNan; });
    }
    write_total(grids, sweep, n, total);
  });
}

}  // namespace asrloss::cpu
