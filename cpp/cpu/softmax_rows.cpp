#include "cpu/softmax_rows.h"

#include <algorithm>

#include "cpu/parallel.h"
#include "cpu/scratch.h"
#include "fsa/pages.h"

namespace asrloss::cpu {
namespace {

template <class Real>
Real* frame_of(const ScoreArray& array, int64_t row) {
  return static_cast<Real*>(array.data) + row / array.frames * array.sequence_stride +
         row % array.frames * array.frame_stride;
}

template <class Real>
void softmax_rows_of(const ScoreArray& logits, const double* weights,
                     transducer::Softmax* softmaxes, const ScoreArray& out, const Kernels& kernels,
                     int threads) {
  const int64_t rows = logits.sequences * logits.frames;
  const int64_t classes = logits.columns;
  const int64_t each = rows_in_task(rows, classes, threads);
  if (out.data != nullptr && out.data != logits.data) {
    prefer_huge_pages(out.data, sizeof(Real) * rows * classes);
  }
  parallel_for((rows + each - 1) / each, threads, [&](int64_t task) {
    const FlushSubnormals flush;
    Scratch scratch;
    Real* copy = scratch.take<Real>(classes);
    for (int64_t row = task * each; row < std::min(rows, (task + 1) * each); ++row) {
      Real* to = out.data == nullptr ? nullptr : frame_of<Real>(out, row);
      transducer::Softmax softmax;
      if (weights[row] != 0) {
        const Real* from = frame_of<Real>(logits, row);
        if (logits.column_stride != 1) {
          for (int64_t c = 0; c < classes; ++c) copy[c] = from[c * logits.column_stride];
          from = copy;
        }
        softmax = softmax_row(kernels, from, classes, weights[row], to);
      } else if (to != nullptr) {
        std::fill_n(to, classes, 0);
      }
      if (softmaxes != nullptr) softmaxes[row] = softmax;
    }
  });
}

}  // namespace

void softmax_rows(const ScoreArray& logits, const double* weights, transducer::Softmax* softmaxes,
                  const ScoreArray& out, const Kernels& kernels, int threads) {
  const auto run = logits.is_double() ? softmax_rows_of<double> : softmax_rows_of<float>;
  run(logits, weights, softmaxes, out, kernels, threads);
}

transducer::Softmax softmax_row(const Kernels& /*kernels*/, const double* logits, int64_t count,
                                double factor, double* out) {
  const auto softmax = transducer::softmax_of([logits](int64_t c) { return logits[c]; }, 0, count);
  for (int64_t c = 0; out != nullptr && c < count; ++c) out[c] = factor * softmax.share(logits[c]);
  return softmax;
}

int64_t rows_in_task(int64_t rows, int64_t classes, int threads) {
  const int64_t cost = classes + 128;  // of a row, in elements
  return std::clamp<int64_t>(rows * cost / (4 * int64_t{threads}), 1 << 15, 1 << 20) / cost + 1;
}

}  // namespace asrloss::cpu
