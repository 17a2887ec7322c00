// What a call of the scoring primitive asks for, on any back end: some graphs ("terms") against the
// same segments of scores, and the loss that their totals make.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "cpu/graph_batch.h"
#include "fsa/reduction.h"
#include "fsa/scoring.h"

namespace asrloss {

struct Segment {
  int64_t sequence;
  int64_t start;
  int64_t length;
};

// Where to add a term's gradient, and its parameters as the forward call had them.
struct ParameterGradient {
  int64_t term;
  const double* parameters;
  double* gradient;
};

struct Term {
  std::shared_ptr<const cpu::GraphBatch> graphs;
  const double* parameters;  // valid only in the forward call
  int64_t num_parameters;
  bool wants_counts;
};

// Which kernels may run. Anything but kFastest is for testing them against each other.
enum class Method : uint8_t { kFastest, kExtended, kLogs };

struct Request {
  ScoreArray scores;
  std::vector<Segment> segments;
  std::vector<Term> terms;
  Semiring semiring;
  Method method;
  bool wants_gradient;
  bool wants_tokens;  // of the first term's best paths
  int64_t budget;     // in bytes, for results and scratch together; 0 if none is set
  // Finite, shaped as the scores but for one column, and taken off them; the utterances' offsets
  // (fsa/totals.h) are then their sums. Without data, the offsets are what is huge in all terms.
  ScoreArray levels{};
  Loss loss;  // A job points its arrays at these three, or at their copies on a device.
  std::vector<double> signs;
  std::vector<int64_t> frames;
  std::vector<int64_t> target_lengths;

  int64_t size() const { return static_cast<int64_t>(segments.size()); }
  int64_t num_terms() const { return static_cast<int64_t>(terms.size()); }
  // Whether a float32 kernel has the first try.
  bool starts_in_float32() const {
    return !scores.is_double() && semiring == Semiring::kLog && method != Method::kLogs;
  }

  // Throws std::invalid_argument if anything would be read out of bounds.
  void check() const;
};

}  // namespace asrloss
