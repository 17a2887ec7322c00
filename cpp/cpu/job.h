// One call of the scoring primitive on the CPU.
//
// The forward call leaves compact posteriors and arc counts in results that the caller owns.
// The backward call weighs them by the upstream gradient, and so writes each dense gradient once.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/log_domain.h"
#include "cpu/request.h"
#include "cpu/schedule.h"
#include "cpu/transitions.h"

namespace asrloss::cpu {

class Job {
 public:
  // Throws std::invalid_argument if anything would be read out of bounds.
  Job(Request request, const Kernels& kernels, int threads);

  int64_t result_bytes() const { return result_bytes_; }
  // At most, unless an utterance falls back. The kernels take it themselves.
  int64_t scratch_bytes() const {
    return std::max(schedule_.bytes, matrix_ ? matrix_->scratch_bytes() : 0);
  }

  // Whether each pass takes well under a millisecond.
  bool is_brief() const {
    const ScoreArray& scores = request_.scores;
    return std::max(scores.sequences, size()) * scores.frames * scores.columns <= 1 << 13 &&
           scratch_bytes() <= 1 << 16;
  }

  // Writes the value that the request's loss asks for. `results` is aligned to 64 bytes, and ends
  // with a Report. An utterance that is NaN in one term is NaN in all; one with no path in one term
  // has no gradient in any.
  void forward(void* results, const Extra& extra, void* value);

  // `upstream` is the gradient of the value, contiguous. Unless its data is null, `gradient` has
  // the shape and type of the scores, and is contiguous with either sequences or frames outermost.
  // Every element is written.
  void backward(void* results, const void* upstream, const ScoreArray& gradient,
                const std::vector<ParameterGradient>& parameters) const;

  const std::vector<std::vector<int32_t>>& tokens() const { return tokens_; }

 private:
  // Where one term and utterance keep their results, in elements of the results.
  struct Place {
    int64_t posteriors = 0;
    int64_t counts = kNone;
    int64_t count_stride = 1;
  };

  int64_t size() const { return request_.size(); }
  int64_t num_terms() const { return request_.num_terms(); }
  const Place& place(int64_t term, int64_t n) const { return places_[term * size() + n]; }
  bool gains_from_wide_lanes() const;
  Kernel first_kernel(int64_t term, int64_t n) const;
  Task make_task(Kernel kernel, int64_t term, int64_t rank) const;
  int64_t allowed_scratch() const;
  void plan();
  void lay_out_results();
  Loss loss() const;
  Report report(void* results) const;

  template <class Real>
  Utterance<Real> utterance(int64_t term, int64_t n, void* memory) const;
  Total score_alone(const Task& task, void* results);
  void score_together(const Task& task, void* results, Total* totals) const;
  void run_task(const Task& task, void* results, Total* found);
  template <class Real>
  void score_matrix(void* results, LogTotal* totals);
  void judge(const std::vector<LogTotal>& found, double* totals, double* offsets);

  // From here on, `upstream` is the (terms, utterances) gradient of the totals.
  void write_score_gradient(const void* results, const double* upstream,
                            const ScoreArray& gradient) const;
  void add_parameter_gradient(const void* results, const double* upstream, int64_t term,
                              const double* parameters, double* gradient) const;
  template <class Real>
  void add_segment_gradient(const Real* results, const double* upstream, int64_t n,
                            int64_t first_frame, int64_t last_frame,
                            const ScoreArray& gradient) const;
  template <class Real>
  void sum_counts(const Real* results, const double* upstream, int64_t term,
                  double* gradient) const;

  template <class Real>
  void add_matrix_gradient(const void* results, const double* upstream, const double* parameters,
                           double* gradient) const;

  Request request_;
  const Kernels* kernels_;
  const Kernels* lane_kernels_;
  int threads_;
  std::vector<int64_t> order_;                       // longest first
  std::vector<std::shared_ptr<const Tiles>> tiles_;  // of each term that is for Kernel::kScaled
  std::vector<Place> places_;
  int64_t result_bytes_ = 0;
  Schedule schedule_;                  // of the first try
  std::optional<Transitions> matrix_;  // scores the last term, if that is for Kernel::kMatrix
  std::vector<Status> statuses_;
  std::vector<std::vector<int32_t>> tokens_;
};

}  // namespace asrloss::cpu
