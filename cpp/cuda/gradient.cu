// Each utterance's status, the loss, and the gradients. One thread makes each element, from
// posteriors or counts that it gathers in a fixed order.
#include "cuda/elements.cuh"
#include "cuda/launches.cuh"

namespace asrloss::cuda {
namespace {

constexpr int32_t kFramesEach = 8;  // that share the search for a column

// Takes a level off each frame of utterance n, in all its totals, and returns their sum. The whole
// warp must call it.
ASRLOSS_DEVICE double level_frames(const Call& call, int64_t n, int64_t terms) {
  const auto item = [&](int64_t term) -> Item& { return call.items[term * call.utterances + n]; };
  const bool is_given = call.levels.data != nullptr;
  bool omits = false;
  for (int64_t term = 0; term < terms; ++term) omits = omits || item(term).total.omits_references;
  double sum = 0;
  for (int64_t term = 0; (omits || is_given) && term < terms; ++term) {
    LogTotal own;
    sum = 0;
    for (int32_t frame = lane_in_warp(); frame < item(term).frames; frame += kWarp) {
      const auto reference = [&](int64_t k) { return call.references[item(k).first_time + frame]; };
      const double level =
          is_given ? read_score(call.levels, item(term), frame, 0) : shared_by(terms, reference);
      own.level_frame(reference(term), level);
      sum += level;
    }
    const double modest = sum_across_warp(own.modest);
    const double huge = sum_across_warp(own.huge);
    sum = sum_across_warp(sum);
    if (lane_in_warp() != 0) continue;
    item(term).total.modest += modest;
    item(term).total.add(huge);
  }
  return sum;
}

// A warp for each utterance.
__global__ void judge_utterances(const Call call) {
  const int64_t n = thread_in_grid() / kWarp;
  if (n >= call.utterances) return;
  const int64_t terms = call.items.size / call.utterances;
  const double levels = level_frames(call, n, terms);
  if (lane_in_warp() != 0) return;
  const double shared = shared_by(
      terms, [&](int64_t term) { return call.items[term * call.utterances + n].total.huge; });
  call.results.report[Report::kOffset][n] = levels + shared;
  double* totals = call.results.report[Report::kFirstTotal];

  Status status = Status::kOk;
  bool fell_back = false;
  for (int64_t i = n; i < call.items.size; i += call.utterances) {
    const Item& item = call.items[i];
    const double total = totals[i] = item.total.without(shared);
    if (!(total < kInfinity)) {
      status = Status::kNan;
    } else if (total == -kInfinity && status == Status::kOk) {
      status = item.is_short ? Status::kTooShort : Status::kNotAllowed;
    }
    fell_back = fell_back || item.fell_back;
  }
  for (int64_t i = n; status == Status::kNan && i < call.items.size; i += call.utterances) {
    totals[i] = kNan;
  }
  call.results.codes[n] = static_cast<int8_t>(status);
  call.results.codes[call.utterances + n] = fell_back ? 1 : 0;
}

// `reduce` is compiled for the host too, which never calls it with this.
struct WarpSum {
  ASRLOSS_ANYWHERE double operator()(double value) const {
#if defined(__CUDACC__) && !defined(__CUDA_ARCH__)
    return value;
#else
    return sum_across_warp(value);
#endif
  }
};

struct ReduceArguments {
  Loss loss;
  Results results;
  Extra extra;
  void* value;
};

// One warp, which adds in a fixed order.
__global__ void reduce_batch(const ReduceArguments arguments) {
  reduce(arguments.loss, arguments.results.report, arguments.results.codes.data, arguments.extra,
         arguments.value, lane_in_warp(), kWarp, WarpSum{});
}

// The place of `column` among the rising `columns`, or -1.
ASRLOSS_DEVICE int64_t find_slot(Span<const int32_t> columns, int64_t column) {
  if (column < columns.size && columns[column] == column) return column;
  int64_t low = 0;
  for (int64_t high = columns.size; low < high;) {
    const int64_t middle = (low + high) / 2;
    if (columns[middle] < column) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low < columns.size && columns[low] == column ? low : -1;
}

// Smaller float32 posteriors would breed subnormal numbers in the model's backward pass.
ASRLOSS_DEVICE float significant(float posterior) { return posterior > 0x1p-64F ? posterior : 0; }
ASRLOSS_DEVICE double significant(double posterior) { return posterior; }

struct ScoreArguments {
  Call call;
  const void* upstream;
  ScoreArray gradient;
  int64_t runs;  // of kFramesEach, in a sequence
};

// A thread for each sequence, run of frames and column.
template <class Real>
__global__ void score_gradient(const ScoreArguments arguments) {
  const Call& call = arguments.call;
  const ScoreArray& gradient = arguments.gradient;
  const int64_t run = thread_in_grid() / gradient.columns;
  const int64_t column = thread_in_grid() - run * gradient.columns;
  const int64_t sequence = run / arguments.runs;
  if (sequence >= gradient.sequences) return;
  const int64_t first_frame = (run - sequence * arguments.runs) * kFramesEach;
  const Span<Real> posteriors = call.results.reals.as<Real>();

  Real sums[kFramesEach] = {};  // NOLINT(modernize-avoid-c-arrays): std::array is for the host
  for (int64_t k = call.first_segment[sequence]; k < call.first_segment[sequence + 1]; ++k) {
    const int64_t n = call.segments[k];
    const auto status = static_cast<Status>(call.results.codes[n]);
    const int64_t offset = first_frame - call.items[n].start;
    const int32_t frames = call.items[n].frames;
    if (offset <= -kFramesEach || offset >= frames) continue;
    if (status != Status::kOk && status != Status::kNan) continue;
    for (int64_t term = 0; term < call.loss.terms; ++term) {
      const int64_t i = term * call.utterances + n;
      const Span<const int32_t> columns = call.items[i].graph->columns;
      const int64_t slot = find_slot(columns, column);
      if (slot < 0 && status == Status::kOk) continue;
      const int64_t first = call.items[i].first_entry + slot;
      const auto weight = static_cast<Real>(
          total_gradient(call.loss, call.results.report, arguments.upstream, term, n));
#pragma unroll
      for (int32_t j = 0; j < kFramesEach; ++j) {
        const int64_t frame = offset + j;
        if (frame < 0 || frame >= frames) continue;
        sums[j] += status == Status::kNan
                       ? static_cast<Real>(kNan)
                       : weight * significant(posteriors[first + frame * columns.size]);
      }
    }
  }
#pragma unroll
  for (int32_t j = 0; j < kFramesEach; ++j) {
    if (first_frame + j < gradient.frames) {
      write_element(gradient, sequence, first_frame + j, column, sums[j]);
    }
  }
}

struct ParameterArguments {
  Call call;
  const void* upstream;
  int64_t term;
  Uses uses;
  Span<double> gradient;
};

// A thread for each parameter that some arc has.
__global__ void parameter_gradient(const ParameterArguments arguments) {
  const Call& call = arguments.call;
  const Uses& uses = arguments.uses;
  const int64_t k = thread_in_grid();
  if (k >= uses.parameters.size) return;
  double sum = 0;
  for (int32_t use = uses.first[k]; use < uses.first[k + 1]; ++use) {
    const int64_t first = uses.graphs[use];
    const int64_t last = uses.is_shared ? call.utterances : first + 1;
    for (int64_t n = first; n < last; ++n) {
      const auto status = static_cast<Status>(call.results.codes[n]);
      if (status == Status::kNan) sum = kNan;
      if (status != Status::kOk) continue;
      const int64_t i = arguments.term * call.utterances + n;
      sum += total_gradient(call.loss, call.results.report, arguments.upstream, arguments.term, n) *
             read_result(call, call.items[i].first_count + uses.arcs[use]);
    }
  }
  arguments.gradient[uses.parameters[k]] += sum;
}

}  // namespace

void judge(const Call& call, cudaStream_t stream) {
  launch("judge_utterances", judge_utterances, {divide_up(call.utterances * kWarp, kThreads)},
         stream, call);
}

void reduce_losses(const Call& call, const Extra& extra, void* value, cudaStream_t stream) {
  launch("reduce_batch", reduce_batch, {1, kWarp}, stream, {call.loss, call.results, extra, value});
}

void write_score_gradient(const Call& call, const void* upstream, const ScoreArray& gradient,
                          cudaStream_t stream) {
  const int64_t runs = divide_up(gradient.frames, kFramesEach);
  launch("score_gradient", call.scores.is_double() ? score_gradient<double> : score_gradient<float>,
         {divide_up(gradient.sequences * runs * gradient.columns, kThreads)}, stream,
         {call, upstream, gradient, runs});
}

void add_parameter_gradient(const Call& call, const void* upstream, int64_t term, const Uses& uses,
                            Span<double> gradient, cudaStream_t stream) {
  launch("parameter_gradient", parameter_gradient, {divide_up(uses.parameters.size, kThreads)},
         stream, {call, upstream, term, uses, gradient});
}

}  // namespace asrloss::cuda
