#include "cpu/mixture.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>

#include "cpu/parallel.h"
#include "cpu/scratch.h"
#include "cpu/transducer.h"
#include "fsa/interrupt.h"

namespace asrloss::cpu {
namespace {

// One utterance, a block of frames at a time. With A and E the softmax of its frames and of its
// rows, exp(Z) = A E^T. If R is the gradient of that, A's is R E and E's is R^T A.
class MixedUtterance {
 public:
  MixedUtterance(const transducer::Grids& grids, const Mixture& mixture, int64_t n,
                 const Kernels& kernels)
      : grids_(grids),
        mixture_(mixture),
        kernels_(kernels),
        n_(n),
        classes_(mixture.classes),
        frames_(grids.bounds[n].end_frame),
        positions_(grids.bounds[n].last_token + 1),
        first_(mixture.am_scale != 0 ? 1 : 0),
        rows_(first_ + positions_),
        all_rows_(first_ + grids.positions),
        class_stride_(stride_for(classes_)),
        row_stride_(stride_for(rows_ + kTileRows)),
        joined_scale_(1 - mixture.lm_scale - mixture.am_scale),
        tokens_(scratch_.take<int64_t>(positions_)),
        of_frames_(scratch_.take_zeros<float>(kBlock * class_stride_)),
        of_rows_(scratch_.take_zeros<float>(rows_ * class_stride_)),
        row_softmaxes_(scratch_.take<transducer::Softmax>(rows_)) {
    std::copy_n(grids.tokens + n * grids.positions, positions_, tokens_);
    tokens_[positions_ - 1] = grids.blank;  // No arc reads it.
    for (int64_t r = 0; r < rows_; ++r) {
      row_softmaxes_[r] = kernels.softmax(row(r), classes_, 1, of_rows_ + r * class_stride_);
    }
  }

  bool weigh(double* table) {
    auto* own = scratch_.take<double>(2 * positions_);
    for (int64_t i = 0; i < 2 * positions_; ++i) {
      const int64_t c = i % 2 == transducer::kBlank ? grids_.blank : tokens_[i / 2];
      own[i] = (1 - mixture_.am_scale) * row_log(first_ + i / 2, c);
      if (first_ != 0) own[i] += mixture_.am_scale * row_log(0, c);
    }
    auto* by_class = scratch_.take_zeros<float>(classes_ * row_stride_);
    for (int64_t c = 0; c < classes_; ++c) {
      for (int64_t r = 0; r < rows_; ++r) {
        by_class[c * row_stride_ + r] = of_rows_[r * class_stride_ + c];
      }
    }
    auto* sums = scratch_.take<double>(kBlock * row_stride_);
    for (int64_t t = 0; t < frames_ && is_plain_; t += kBlock) {
      const int64_t count = read_block(t);
      std::fill_n(sums, kBlock * row_stride_, 0);
      kernels_.add_float_product({round_up(count, kTileRows), classes_, rows_, of_frames_,
                                  class_stride_, 1, by_class, row_stride_, 1, sums, row_stride_});
      for (int64_t i = 0; i < count; ++i) {
        weigh_frame(t + i, frame_softmaxes_[i], sums + i * row_stride_, own, table);
      }
    }
    return is_plain_;
  }

  void differentiate(const MixtureGradient& gradient) {
    const double scale = gradient.scales[n_];
    auto* ratios = scratch_.take_zeros<float>(kBlock * row_stride_);
    auto* to_frames = scratch_.take<double>(kBlock * class_stride_);
    auto* to_rows = scratch_.take_zeros<double>((rows_ + kTileRows) * class_stride_);
    auto* own = scratch_.take_zeros<double>(2 * positions_);
    for (int64_t t = 0; t < frames_; t += kBlock) {
      const int64_t count = read_block(t);
      const double* flows = gradient.occupancies + 2 * grids_.positions * line(t);
      // Paths keep to a band, so most rows have no flow in a block.
      int64_t low = rows_;
      int64_t end = 0;
      for (int64_t i = 0; i < count; ++i) {
        float* its = ratios + i * row_stride_;
        write_ratios(t + i, flows + 2 * grids_.positions * i, its, own);
        for (int64_t r = 0; r < low; ++r) low = its[r] != 0 ? r : low;
        for (int64_t r = rows_; r > end; --r) end = its[r - 1] != 0 ? r : end;
      }
      std::fill_n(to_frames, kBlock * class_stride_, 0);
      if (low < end) {
        kernels_.add_float_product({round_up(count, kTileRows), end - low, classes_, ratios + low,
                                    row_stride_, 1, of_rows_ + low * class_stride_, class_stride_,
                                    1, to_frames, class_stride_});
        kernels_.add_float_product({round_up(end - low, kTileRows), count, classes_, ratios + low,
                                    1, row_stride_, of_frames_, class_stride_, 1,
                                    to_rows + low * class_stride_, class_stride_});
      }
      // A constant added to a frame, or to the unigram, changes no weight. So their softmax needs
      // no term.
      for (int64_t i = 0; i < count; ++i) {
        double* its = through_softmax(to_frames, of_frames_, i, 0);
        add_arcs(its, 1 - mixture_.lm_scale, flows + 2 * grids_.positions * i, 0, positions_);
        write(gradient.of_am + line(t + i) * classes_, scale, its);
      }
    }
    float* of_rows = gradient.of_rows + n_ * all_rows_ * classes_;
    if (first_ != 0) {
      add_arcs(through_softmax(to_rows, of_rows_, 0, 0), mixture_.am_scale, own, 0, positions_);
      write(of_rows, scale, to_rows);
    }
    for (int64_t u = 0; u < positions_; ++u) {
      const double flow = own[2 * u] + own[2 * u + 1];
      double* its = through_softmax(to_rows, of_rows_, first_ + u, mixture_.lm_scale * flow);
      add_arcs(its, 1 - mixture_.am_scale, own, u, u + 1);
      write(of_rows + (first_ + u) * classes_, scale, its);
    }
    std::fill_n(gradient.of_am + line(frames_) * classes_, (grids_.frames - frames_) * classes_, 0);
    std::fill_n(of_rows + rows_ * classes_, (all_rows_ - rows_) * classes_, 0);
  }

 private:
  static constexpr int64_t kBlock = kRun;

  // An odd number of cache lines, so that a column spreads over the cache's sets.
  static int64_t stride_for(int64_t count) { return round_up(count, 16) | 16; }

  int64_t line(int64_t t) const { return n_ * grids_.frames + t; }
  const float* frame(int64_t t) const { return mixture_.am + line(t) * classes_; }
  const float* row(int64_t r) const { return mixture_.rows + (n_ * all_rows_ + r) * classes_; }

  double checked(double log_probability) {
    is_plain_ &= log_probability >= mixture_.lowest_log;
    return log_probability;
  }

  double row_log(int64_t r, int64_t c) {
    return checked(row(r)[c] - row_softmaxes_[r].peak - std::log(row_softmaxes_[r].sum));
  }

  // Takes the softmax of the frames from t on, and says how many they are.
  int64_t read_block(int64_t t) {
    const int64_t count = std::min(kBlock, frames_ - t);
    poll_interrupt(count * classes_);
    for (int64_t i = 0; i < count; ++i) {
      frame_softmaxes_[i] =
          kernels_.softmax(frame(t + i), classes_, 1, of_frames_ + i * class_stride_);
    }
    return count;
  }

  void weigh_frame(int64_t t, transducer::Softmax softmax, const double* sums, const double* own,
                   double* table) {
    float* kept = mixture_.sums + line(t) * all_rows_;
    for (int64_t r = 0; r < rows_; ++r) {
      kept[r] = static_cast<float>(sums[r]);
      is_plain_ &= sums[r] >= mixture_.least_sum;
    }
    const float* logits = frame(t);
    const double log_sum = std::log(softmax.sum);
    const auto of_class = [&](int64_t c) {
      return (1 - mixture_.lm_scale) * checked(logits[c] - softmax.peak - log_sum);
    };
    const double blank = of_class(grids_.blank);
    const double unigram = first_ != 0 ? mixture_.am_scale * std::log(sums[0]) : 0;
    double* weights = table + 2 * grids_.positions * line(t);
    for (int64_t u = 0; u < positions_; ++u, weights += 2, own += 2) {
      const double shared = joined_scale_ * std::log(sums[first_ + u]) + unigram;
      weights[transducer::kBlank] = blank + own[transducer::kBlank] - shared;
      weights[transducer::kToken] = of_class(tokens_[u]) + own[transducer::kToken] - shared;
    }
  }

  // A frame's row of R. Its flows are added to `own`.
  void write_ratios(int64_t t, const double* flows, float* ratios, double* own) const {
    const float* sums = mixture_.sums + line(t) * all_rows_;
    double all = 0;
    for (int64_t u = 0; u < positions_; ++u) {
      const double flow = flows[2 * u] + flows[2 * u + 1];
      ratios[first_ + u] = static_cast<float>(-joined_scale_ * flow) / sums[first_ + u];
      all += flow;
    }
    if (first_ != 0) ratios[0] = static_cast<float>(-mixture_.am_scale * all) / sums[0];
    for (int64_t i = 0; i < 2 * positions_; ++i) own[i] += flows[i];
  }

  // Turns row i from the gradient of a softmax into that of its logits, and returns it. `mean` is
  // what the softmax's divisor takes back.
  double* through_softmax(double* gradients, const float* shares, int64_t i, double mean) const {
    gradients += i * class_stride_;
    shares += i * class_stride_;
    for (int64_t c = 0; c < classes_; ++c) gradients[c] = (gradients[c] - mean) * shares[c];
    return gradients;
  }

  // Adds the flows of some positions' arcs to the classes that they read.
  void add_arcs(double* gradient, double factor, const double* flows, int64_t u,
                int64_t end) const {
    double blank = 0;
    for (; u < end; ++u) {
      blank += flows[2 * u + transducer::kBlank];
      gradient[tokens_[u]] += factor * flows[2 * u + transducer::kToken];
    }
    gradient[grids_.blank] += factor * blank;
  }

  void write(float* out, double scale, const double* gradient) const {
    for (int64_t c = 0; c < classes_; ++c) out[c] = static_cast<float>(scale * gradient[c]);
  }

  const transducer::Grids& grids_;
  const Mixture mixture_;
  const Kernels& kernels_;
  const FlushSubnormals flush_;
  Scratch scratch_;
  int64_t n_;
  int64_t classes_;
  int64_t frames_;
  int64_t positions_;
  int64_t first_;  // the row of position 0
  int64_t rows_;
  int64_t all_rows_;  // with the padding
  int64_t class_stride_;
  int64_t row_stride_;
  double joined_scale_;
  int64_t* tokens_;
  float* of_frames_;  // a block of A
  float* of_rows_;    // E
  transducer::Softmax* row_softmaxes_;
  std::array<transducer::Softmax, kBlock> frame_softmaxes_;
  bool is_plain_ = true;
};

}  // namespace

bool weigh_mixture(const transducer::Grids& grids, const Mixture& mixture, double* table,
                   const Kernels& kernels, int threads) {
  std::atomic<bool> is_plain{true};
  for_each_grid(grids, threads, [&](int64_t n) {
    if (is_plain && !MixedUtterance(grids, mixture, n, kernels).weigh(table)) is_plain = false;
  });
  return is_plain;
}

void differentiate_mixture(const transducer::Grids& grids, const Mixture& mixture,
                           const MixtureGradient& gradient, const Kernels& kernels, int threads) {
  for_each_grid(grids, threads, [&](int64_t n) {
    MixedUtterance(grids, mixture, n, kernels).differentiate(gradient);
  });
}

}  // namespace asrloss::cpu
