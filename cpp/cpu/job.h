// One call of the scoring primitive: some graphs ("terms") against the same segments of scores.
//
// The forward call leaves compact posteriors and arc counts in a workspace that the caller owns.
// The gradient calls weigh them by the upstream gradient, and so write each dense gradient once.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "cpu/graph_batch.h"
#include "cpu/kernels.h"
#include "cpu/log_domain.h"

namespace asrloss::cpu {

// A (sequences, frames, columns) array of float or double. Strides count elements.
struct ScoreArray {
  void* data;
  bool is_double;
  int64_t sequences;
  int64_t frames;
  int64_t columns;
  int64_t sequence_stride;
  int64_t frame_stride;
  int64_t column_stride;
};

struct Segment {
  int64_t sequence;
  int64_t start;
  int64_t length;
};

struct Term {
  std::shared_ptr<const GraphBatch> graphs;
  const double* parameters;  // read only by `run`
  int64_t num_parameters;
  bool wants_counts;
};

// Which kernels may run. Anything but kFastest is for testing them against each other.
enum class Method : uint8_t { kFastest, kExtended, kLogs };

struct Options {
  const Kernels* kernels;
  int threads;
  Semiring semiring;
  Method method;
  bool wants_gradient;
  bool wants_tokens;  // of the first term's best paths
};

enum class Status : uint8_t { kOk, kTooShort, kNotAllowed, kNan };

class Job {
 public:
  // Throws std::invalid_argument if anything would be read out of bounds.
  Job(const ScoreArray& scores, std::vector<Segment> segments, std::vector<Term> terms,
      const Options& options);

  int64_t workspace_bytes() const { return workspace_bytes_; }

  // Writes the (terms, utterances) log totals. `workspace` is aligned to 64 bytes. An utterance
  // that is NaN in one term is NaN in all; one with no path in one term has no gradient in any.
  void run(void* workspace, double* totals);

  const std::vector<Status>& statuses() const { return statuses_; }
  int64_t fallbacks() const { return fallbacks_; }  // utterances redone in a wider arithmetic
  const std::vector<std::vector<int32_t>>& tokens() const { return tokens_; }

  // `upstream` is (terms, utterances). `gradient` has the shape and type of the scores, and is
  // contiguous with either sequences or frames outermost. Every element is written.
  void write_score_gradient(const void* workspace, const double* upstream,
                            const ScoreArray& gradient) const;
  void write_parameter_gradient(const void* workspace, const double* upstream, int64_t term,
                                double* gradient) const;

 private:
  // Where one term and utterance keep their results, in elements of the workspace.
  struct Place {
    int64_t posteriors = 0;
    int64_t counts = kNone;
    int64_t count_stride = 1;
  };

  int64_t size() const { return static_cast<int64_t>(segments_.size()); }
  int64_t num_terms() const { return static_cast<int64_t>(terms_.size()); }
  const Place& place(int64_t term, int64_t n) const { return places_[term * size() + n]; }
  bool is_vectorised() const;
  bool uses_lanes(int64_t term) const;

  void check() const;
  void lay_out_workspace();
  template <class Real>
  Utterance<Real> utterance(int64_t term, int64_t n, void* workspace) const;
  double score_alone(int64_t term, int64_t n, void* workspace, char& fell_back);
  void score_together(int64_t term, int64_t first, void* workspace, Total* totals) const;
  void judge(double* totals);

  template <class Real>
  void add_segment_gradient(const Real* workspace, const double* upstream, int64_t n,
                            int64_t first_frame, int64_t last_frame,
                            const ScoreArray& gradient) const;
  template <class Real>
  void sum_counts(const Real* workspace, const double* upstream, int64_t term,
                  double* gradient) const;

  ScoreArray scores_;
  std::vector<Segment> segments_;
  std::vector<Term> terms_;
  Options options_;
  const Kernels* lane_kernels_;
  std::vector<int64_t> order_;  // longest first
  std::vector<Place> places_;
  int64_t workspace_bytes_ = 0;
  std::vector<Status> statuses_;
  int64_t fallbacks_ = 0;
  std::vector<std::vector<int32_t>> tokens_;
};

}  // namespace asrloss::cpu
