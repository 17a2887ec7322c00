// Turns a Job's posteriors and counts into gradients. Every sum runs in an order that does not
// depend on the threads.
#include <algorithm>
#include <cstring>

#include "cpu/job.h"
#include "cpu/parallel.h"
#include "cpu/scratch.h"
#include "fsa/pages.h"

namespace asrloss::cpu {
namespace {

constexpr int64_t kBytesWorthThreads = int64_t{256} << 10;
// A piece of the gradient this large is still in the first cache after it has been cleared.
constexpr int64_t kPieceBytes = int64_t{16} << 10;
constexpr int64_t kLeastFrames = 4;  // of short rows in a piece, or the visits would cost more
// Long rows are cleared a few at a time, so that the sums overlap the wait for the next ones.
constexpr int64_t kLongRowBytes = 1024;
constexpr int64_t kRunBytes = 8192;
constexpr int64_t kArcsPerTask = 4096;

}  // namespace

template <class Real>
void Job::add_segment_gradient(const Real* results, const double* upstream, int64_t n,
                               int64_t first_frame, int64_t last_frame,
                               const ScoreArray& gradient) const {
  const Segment& segment = request_.segments[n];
  const int64_t first = std::max(first_frame, segment.start);
  const int64_t last = std::min(last_frame, segment.start + segment.length);
  Real* rows = static_cast<Real*>(gradient.data) + segment.sequence * gradient.sequence_stride;
  if (statuses_[n] == Status::kNan) {
    for (int64_t t = first; t < last; ++t) {
      std::fill_n(rows + t * gradient.frame_stride, gradient.columns, static_cast<Real>(kNan));
    }
  }
  if (statuses_[n] != Status::kOk) return;
  for (int64_t term = 0; term < num_terms(); ++term) {
    const std::vector<int32_t>& columns = request_.terms[term].graphs->columns(n);
    const auto count = static_cast<int64_t>(columns.size());
    const auto weight = static_cast<Real>(upstream[term * size() + n]);
    if (first >= last || count == 0) continue;
    const int32_t* places = columns.data();
    const bool is_contiguous = columns.back() - columns.front() + 1 == count;
    const Real* posteriors = results + place(term, n).posteriors + (first - segment.start) * count;
    // The next piece's, since a batch is more streams than the processor follows.
    const int64_t size = (last - first) * count;
    for (int64_t i = size; i < size + std::min<int64_t>(size, 1024); i += 64 / sizeof(Real)) {
      __builtin_prefetch(posteriors + i, 0, 2);
    }
    for (int64_t t = first; t < last; ++t, posteriors += count) {
      Real* row = rows + t * gradient.frame_stride;
      if (is_contiguous) {
        row += places[0];
        for (int64_t i = 0; i < count; ++i) row[i] += weight * posteriors[i];
      } else {
#pragma GCC unroll 4
        for (int64_t i = 0; i < count; ++i) row[places[i]] += weight * posteriors[i];
      }
    }
  }
}

void Job::write_score_gradient(const void* results, const double* upstream,
                               const ScoreArray& gradient) const {
  const int64_t element = gradient.is_double() ? 8 : 4;
  const int64_t row_bytes = gradient.columns * element;
  const int64_t bytes = gradient.sequences * gradient.frames * row_bytes;
  if (bytes == 0) return;
  prefer_huge_pages(gradient.data, bytes);
  std::vector<std::vector<int64_t>> segments_in(gradient.sequences);
  for (int64_t n = 0; n < size(); ++n) segments_in[request_.segments[n].sequence].push_back(n);

  // A piece is a run of frames of all sequences or of one, whichever is contiguous.
  const int64_t sequences = gradient.frame_stride > gradient.columns ? gradient.sequences : 1;
  const bool are_rows_long = row_bytes >= kLongRowBytes;
  const int64_t frames = are_rows_long
                             ? std::max<int64_t>(kRunBytes / row_bytes, 1)
                             : std::max(kPieceBytes / sequences / row_bytes, kLeastFrames);
  const auto clear = [&](int64_t sequence, int64_t frame, int64_t rows) {
    const int64_t offset = sequence * gradient.sequence_stride + frame * gradient.frame_stride;
    std::memset(static_cast<char*>(gradient.data) + offset * element, 0, rows * row_bytes);
  };
  const int64_t runs = (gradient.frames + frames - 1) / frames;
  const int64_t pieces = gradient.sequences / sequences * runs;
  // Threads take long stretches, so that no two fault in the same page. The two ends go first,
  // since they lack huge pages and are the slowest.
  const int64_t tasks = std::min<int64_t>(pieces, int64_t{4} * threads_);
  parallel_for(tasks, bytes > kBytesWorthThreads ? threads_ : 1, [&](int64_t turn) {
    const int64_t task = (turn + tasks - 1) % tasks;
    for (int64_t piece = pieces * task / tasks; piece < pieces * (task + 1) / tasks; ++piece) {
      const int64_t sequence = piece / runs;
      const int64_t first = piece % runs * frames;
      const int64_t last = std::min(first + frames, gradient.frames);
      if (!are_rows_long) clear(sequence, first, (last - first) * sequences);
      for (int64_t i = sequence; i < sequence + sequences; ++i) {
        for (int64_t t = first; are_rows_long && t < last; ++t) clear(i, t, 1);
        for (const int64_t n : segments_in[i]) {
          if (gradient.is_double()) {
            add_segment_gradient(static_cast<const double*>(results), upstream, n, first, last,
                                 gradient);
          } else {
            add_segment_gradient(static_cast<const float*>(results), upstream, n, first, last,
                                 gradient);
          }
        }
      }
    }
  });
}

template <class Real>
void Job::sum_counts(const Real* results, const double* upstream, int64_t term,
                     double* gradient) const {
  const GraphBatch& graphs = *request_.terms[term].graphs;
  struct Part {
    const Real* counts;
    int64_t stride;
    double weight;
  };
  std::vector<Part> parts;
  // Utterances that share a graph are summed arc by arc first.
  const int64_t sharing = graphs.is_shared() ? size() : 1;
  for (int64_t first = 0; first < size(); first += sharing) {
    const auto* graph = std::get_if<Graph>(&graphs[first]);
    if (graph == nullptr) continue;
    const int64_t num_arcs = graph->num_arcs();
    double start = 0;
    parts.clear();
    for (int64_t n = first; n < first + sharing; ++n) {
      if (statuses_[n] == Status::kNan) start = kNan;
      if (statuses_[n] != Status::kOk) continue;
      const Place& where = place(term, n);
      parts.push_back({results + where.counts, where.count_stride, upstream[term * size() + n]});
    }
    Scratch scratch;
    auto* sums = scratch.take<double>(num_arcs);
    const int64_t tasks = (num_arcs + kArcsPerTask - 1) / kArcsPerTask;
    parallel_for(tasks, sharing > 1 && tasks > 2 ? threads_ : 1, [&](int64_t task) {
      const int64_t end = std::min((task + 1) * kArcsPerTask, num_arcs);
      for (int64_t arc = task * kArcsPerTask; arc < end; ++arc) {
        double sum = start;
        for (const Part& part : parts) sum += part.weight * part.counts[arc * part.stride];
        sums[arc] = sum;
      }
    });
    for (int64_t arc = 0; arc < num_arcs; ++arc) {
      const int32_t parameter = graph->weights[arc].parameter;
      if (parameter != kNone) gradient[parameter] += sums[arc];
    }
  }
}

template <class Real>
void Job::add_matrix_gradient(const void* results, const double* upstream, const double* parameters,
                              double* gradient) const {
  const int64_t term = num_terms() - 1;
  if (std::find(statuses_.begin(), statuses_.end(), Status::kNan) != statuses_.end()) {
    std::fill_n(gradient, request_.terms[term].num_parameters, kNan);
  } else if (matrix_) {
    std::vector<Utterance<Real>> utterances;
    std::vector<double> weights;
    for (const int64_t n : order_) {
      if (statuses_[n] == Status::kOk) {
        utterances.push_back(utterance<Real>(term, n, const_cast<void*>(results)));
      } else {
        utterances.emplace_back();
      }
      weights.push_back(upstream[term * size() + n]);
    }
    matrix_->add_gradient(parameters, utterances, weights, gradient);
  }
}

void Job::add_parameter_gradient(const void* results, const double* upstream, int64_t term,
                                 const double* parameters, double* gradient) const {
  const bool is_matrix = matrix_ && term == num_terms() - 1;
  if (is_matrix && request_.scores.is_double()) {
    add_matrix_gradient<double>(results, upstream, parameters, gradient);
  } else if (is_matrix) {
    add_matrix_gradient<float>(results, upstream, parameters, gradient);
  } else if (request_.scores.is_double()) {
    sum_counts(static_cast<const double*>(results), upstream, term, gradient);
  } else {
    sum_counts(static_cast<const float*>(results), upstream, term, gradient);
  }
}

void Job::backward(void* results, const void* upstream, const ScoreArray& gradient,
                   const std::vector<ParameterGradient>& parameters) const {
  const Loss how = loss();
  std::vector<double> weights(num_terms() * size());
  for (int64_t i = 0; i < num_terms() * size(); ++i) {
    weights[i] = total_gradient(how, report(results), upstream, i / size(), i % size());
  }
  if (gradient.data != nullptr) write_score_gradient(results, weights.data(), gradient);
  for (const ParameterGradient& each : parameters) {
    add_parameter_gradient(results, weights.data(), each.term, each.parameters, each.gradient);
  }
}

}  // namespace asrloss::cpu
