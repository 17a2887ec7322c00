// Lays out a call's results, and gives each utterance to the fastest kernel that can
// vouch for its result.
#include "cpu/job.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <stdexcept>

#include "cpu/parallel.h"
#include "cpu/rows.h"
#include "cpu/scratch.h"
#include "fsa/pages.h"

namespace asrloss::cpu {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr bool kChecksFootprints = true;
#else
constexpr bool kChecksFootprints = false;
#endif

// The arcs' log weights, or null if one is NaN or +inf.
const double* resolve_weights(const Graph& graph, const double* parameters, Scratch& scratch) {
  auto* weights = scratch.take<double>(graph.num_arcs());
  bool valid = true;
  for (int32_t arc = 0; arc < graph.num_arcs(); ++arc) {
    const Weight& weight = graph.weights[arc];
    weights[arc] = weight.constant + (weight.parameter == kNone ? 0 : parameters[weight.parameter]);
    valid &= weights[arc] < kInfinity;
  }
  return valid ? weights : nullptr;
}

}  // namespace

Job::Job(Request request, const Kernels& kernels, int threads)
    : request_(std::move(request)),
      kernels_(&kernels),
      lane_kernels_(&kernels),
      threads_(threads),
      order_(size()),
      statuses_(size()),
      tokens_(request_.wants_tokens ? size() : 0) {
  request_.check();
  if (request_.scores.element != Element::kFloat32 && !request_.scores.is_double()) {
    throw std::invalid_argument("the CPU kernels read only float32 and float64");
  }
  std::iota(order_.begin(), order_.end(), 0);
  const auto is_longer = [&](int64_t a, int64_t b) {
    return request_.segments[a].length > request_.segments[b].length;
  };
  if (!std::is_sorted(order_.begin(), order_.end(), is_longer)) {
    std::stable_sort(order_.begin(), order_.end(), is_longer);
  }
  for (int64_t term = 0; size() > 0 && term < num_terms(); ++term) {
    if (first_kernel(term, 0) != Kernel::kScaled) continue;
    const Term& shared = request_.terms[term];
    tiles_.resize(num_terms());
    tiles_[term] = shared.graphs->tiles(shared.parameters, shared.wants_counts);
  }
  if (kernels.narrower != nullptr && !gains_from_wide_lanes()) lane_kernels_ = kernels.narrower;
  plan();
  const bool is_tight = schedule_.is_tight || (matrix_ && matrix_->is_tight());
  if (is_tight && lane_kernels_->narrower != nullptr) {
    lane_kernels_ = lane_kernels_->narrower;
    plan();
  }
}

// Not if half the lanes would be empty, nor if threads would be left with nothing to do.
bool Job::gains_from_wide_lanes() const {
  const int64_t half = kernels_->width / 2;
  if (size() <= half || size() > half * threads_) return size() > half;
  int64_t shared_arcs = 0;
  int64_t other_arcs = 0;
  for (const Term& term : request_.terms) {
    for (int64_t n = 0; n < term.graphs->size(); ++n) {
      (term.graphs->is_shared() ? shared_arcs : other_arcs) += term.graphs->num_arcs(n);
    }
  }
  return shared_arcs * (threads_ - 1) <= other_arcs;
}

Kernel Job::first_kernel(int64_t term, int64_t n) const {
  const GraphBatch& graphs = *request_.terms[term].graphs;
  if (graphs.is_matrix() && term == num_terms() - 1 && request_.method == Method::kFastest &&
      !(request_.semiring == Semiring::kTropical && request_.wants_gradient)) {
    return Kernel::kMatrix;
  }
  if (!request_.starts_in_float32()) return Kernel::kLogs;
  if (request_.method != Method::kFastest) return Kernel::kExtended;
  if (graphs.is_shared()) return Kernel::kScaled;
  const auto* graph = std::get_if<Graph>(&graphs[n]);
  return graph == nullptr || graph->is_chain_of_loops() ? Kernel::kStencil : Kernel::kExtended;
}

Task Job::make_task(Kernel kernel, int64_t term, int64_t rank) const {
  const GraphBatch& graphs = *request_.terms[term].graphs;
  const AnyGraph& graph = graphs[order_[rank]];
  const auto frames = static_cast<int32_t>(request_.segments[order_[rank]].length);
  Task task{kernel, term, rank, {}};
  switch (kernel) {
    case Kernel::kScaled:
      task.footprint = scaled_footprint(std::get<Graph>(graph), *tiles_[term], frames,
                                        lane_kernels_->width, request_.terms[term].wants_counts);
      break;
    case Kernel::kStencil:
      task.footprint = stencil_footprint(graph, frames, kernels_->width);
      break;
    case Kernel::kExtended:
      task.footprint = extended_footprint(graph, frames, kernels_->width);
      break;
    case Kernel::kLogs:
      task.footprint = logs_footprint(graph, frames, kernels_->width,
                                      request_.wants_gradient || request_.wants_tokens);
      break;
    case Kernel::kMatrix:  // It plans its own tasks.
      break;
  }
  return task;
}

int64_t Job::allowed_scratch() const {
  return request_.budget > 0 ? request_.budget - result_bytes_
                             : std::numeric_limits<int64_t>::max();
}

void Job::plan() {
  lay_out_results();
  std::vector<Task> tasks;
  for (int64_t term = 0; term < num_terms(); ++term) {
    if (size() > 0 && first_kernel(term, 0) == Kernel::kMatrix) {
      std::vector<int32_t> frames(size());
      std::transform(order_.begin(), order_.end(), frames.begin(),
                     [&](int64_t n) { return request_.segments[n].length; });
      matrix_.emplace(request_, request_.terms[term].graphs->columns(0).size(), frames,
                      *lane_kernels_, threads_, allowed_scratch());
      continue;
    }
    for (int64_t rank = 0; rank < size();) {
      tasks.push_back(make_task(first_kernel(term, order_[rank]), term, rank));
      rank += tasks.back().kernel == Kernel::kScaled ? lane_kernels_->width : 1;
    }
  }
  // The small tasks come last, to fill the gaps that the large ones leave.
  const auto is_large = [](const Task& task) { return task.kernel == Kernel::kScaled; };
  if (!std::is_partitioned(tasks.begin(), tasks.end(), is_large)) {
    std::stable_partition(tasks.begin(), tasks.end(), is_large);
  }
  schedule_ = Schedule(std::move(tasks), threads_, allowed_scratch());
}

void Job::lay_out_results() {
  places_.resize(num_terms() * size());
  const int64_t report_bytes = 8 * Report::size(num_terms(), size());
  result_bytes_ = report_bytes;
  if (!request_.wants_gradient) return;
  int64_t used = 0;
  const auto reserve = [&](int64_t count) {
    return std::exchange(used, round_up(used + count, 16));
  };
  for (int64_t term = 0; term < num_terms(); ++term) {
    const GraphBatch& graphs = *request_.terms[term].graphs;
    int64_t counts = 0;
    for (int64_t i = 0; i < size(); ++i) {
      const int64_t n = order_[i];
      Place& place = places_[term * size() + n];
      const int64_t frames = request_.segments[n].length;
      const auto columns = static_cast<int64_t>(graphs.columns(n).size());
      place.posteriors = reserve(frames * columns);
      if (!request_.terms[term].wants_counts) continue;
      const Kernel kernel = first_kernel(term, n);
      if (kernel == Kernel::kMatrix) {
        place.counts = reserve(frames * Transitions::counts_per_frame(columns));
        continue;
      }
      const auto* graph = std::get_if<Graph>(&graphs[n]);
      if (graph == nullptr) continue;
      const int64_t lanes = kernel == Kernel::kScaled ? lane_kernels_->width : 1;
      if (i % lanes == 0) counts = reserve((graph->num_arcs() + 1) * lanes);
      place.counts = counts + i % lanes;
      place.count_stride = lanes;
    }
  }
  result_bytes_ = round_up(used * (request_.scores.is_double() ? 8 : 4), 8) + report_bytes;
  check_workspace(result_bytes_);
}

Loss Job::loss() const {
  Loss loss = request_.loss;
  loss.signs = request_.signs.data();
  loss.frames = request_.frames.data();
  loss.target_lengths = request_.target_lengths.data();
  return loss;
}

Report Job::report(void* results) const {
  double* end = static_cast<double*>(results) + result_bytes_ / 8;
  return {end - Report::size(num_terms(), size()), size()};
}

template <class Real>
Utterance<Real> Job::utterance(int64_t term, int64_t n, void* memory) const {
  const Segment& segment = request_.segments[n];
  const Place& where = place(term, n);
  auto* results = static_cast<Real*>(memory);
  return {static_cast<const Real*>(request_.scores.data) +
              segment.sequence * request_.scores.sequence_stride +
              segment.start * request_.scores.frame_stride,
          request_.scores.frame_stride,
          request_.scores.column_stride,
          static_cast<int32_t>(segment.length),
          request_.wants_gradient ? results + where.posteriors : nullptr,
          where.counts != kNone ? results + where.counts : nullptr,
          where.count_stride};
}

template Utterance<float> Job::utterance(int64_t, int64_t, void*) const;
template Utterance<double> Job::utterance(int64_t, int64_t, void*) const;

Total Job::score_alone(const Task& task, void* results) {
  const int64_t term = task.term;
  const int64_t n = order_[task.rank];
  const int32_t levels = task.footprint.levels;
  const AnyGraph& any = (*request_.terms[term].graphs)[n];
  const auto* chain = std::get_if<CtcChain>(&any);
  if (task.kernel == Kernel::kStencil && chain != nullptr) {
    return kernels_->score_ctc(*chain, utterance<float>(term, n, results), levels);
  }
  const Graph expanded = chain != nullptr ? chain->to_graph() : Graph{};
  const Graph& graph = chain != nullptr ? expanded : std::get<Graph>(any);
  Scratch scratch;
  const double* weights = resolve_weights(graph, request_.terms[term].parameters, scratch);
  if (weights == nullptr) return LogTotal{kNan};
  if (task.kernel == Kernel::kStencil) {
    return kernels_->score_loops(graph, weights, utterance<float>(term, n, results), levels);
  }
  if (task.kernel == Kernel::kExtended) {
    return kernels_->score_extended(graph, weights, utterance<float>(term, n, results), levels);
  }
  std::vector<int32_t>* tokens = request_.wants_tokens && term == 0 ? &tokens_[n] : nullptr;
  if (request_.scores.is_double()) {
    return score_in_logs(*kernels_, graph, weights, utterance<double>(term, n, results), levels,
                         request_.semiring, tokens);
  }
  return score_in_logs(*kernels_, graph, weights, utterance<float>(term, n, results), levels,
                       request_.semiring, tokens);
}

// Scores the utterances from the task's rank on that fill one vector.
void Job::score_together(const Task& task, void* results, Total* totals) const {
  const Term& term = request_.terms[task.term];
  const auto& graph = std::get<Graph>((*term.graphs)[0]);
  const int64_t count = std::min<int64_t>(lane_kernels_->width, size() - task.rank);
  std::vector<Utterance<float>> lanes(count);
  for (int64_t i = 0; i < count; ++i) {
    lanes[i] = utterance<float>(task.term, order_[task.rank + i], results);
  }
  Scratch scratch;
  if (const double* weights = resolve_weights(graph, term.parameters, scratch)) {
    lane_kernels_->score_scaled(graph, *tiles_[task.term], weights,
                                {lanes.data(), lanes.data() + count}, task.footprint.levels,
                                totals);
  } else {
    std::fill_n(totals, count, LogTotal{kNan});
  }
}

// `found` is (terms, ranks).
void Job::run_task(const Task& task, void* results, Total* found) {
  if (kChecksFootprints) take_scratch_peak();
  found += task.term * size() + task.rank;
  if (task.kernel == Kernel::kScaled) {
    score_together(task, results, found);
  } else {
    *found = score_alone(task, results);
  }
  // Under a budget, little should be left to add to the peak of the backward pass.
  if (request_.budget > 0) trim_scratch(request_.budget / 16 / threads_);
  if (kChecksFootprints && static_cast<int64_t>(take_scratch_peak()) > task.footprint.bytes()) {
    throw std::logic_error("a kernel took more memory than its footprint allows");
  }
}

template <class Real>
void Job::score_matrix(void* results, LogTotal* totals) {
  if (!matrix_) return;
  const int64_t term = num_terms() - 1;
  std::vector<Utterance<Real>> utterances;
  utterances.reserve(size());
  for (const int64_t n : order_) utterances.push_back(utterance<Real>(term, n, results));
  std::vector<std::vector<int32_t>> paths;
  matrix_->run(request_.terms[term].parameters, utterances, totals + term * size(), paths);
  for (int64_t rank = 0; request_.wants_tokens && term == 0 && rank < size(); ++rank) {
    tokens_[order_[rank]] = std::move(paths[rank]);
  }
}

void Job::forward(void* results, const Extra& extra, void* value) {
  prefer_huge_pages(results, result_bytes_);
  std::vector<Total> found(num_terms() * size());
  std::vector<LogTotal> vouched(found.size());
  std::vector<int8_t> codes(2 * size());  // each status, and then whether each fell back
  int8_t* fell_back = codes.data() + size();
  if (request_.scores.is_double()) {
    score_matrix<double>(results, vouched.data());
  } else {
    score_matrix<float>(results, vouched.data());
  }
  Schedule retry;
  for (const Schedule* next = &schedule_;; next = &retry) {
    const Schedule& schedule = *next;
    parallel_for(static_cast<int64_t>(schedule.tasks.size()), threads_, schedule.workers,
                 [&](int64_t i) { run_task(schedule.tasks[i], results, found.data()); });
    std::vector<Task> again;
    for (const Task& task : schedule.tasks) {
      const bool together = task.kernel == Kernel::kScaled;
      const int64_t end = std::min(task.rank + (together ? lane_kernels_->width : 1), size());
      for (int64_t rank = task.rank; rank < end; ++rank) {
        if (const Total& total = found[task.term * size() + rank]) {
          vouched[task.term * size() + rank] = *total;
        } else {
          fell_back[order_[rank]] = 1;
          const Kernel wider = task.kernel == Kernel::kExtended ? Kernel::kLogs : Kernel::kExtended;
          again.push_back(make_task(wider, task.term, rank));
        }
      }
    }
    if (again.empty()) break;
    retry = Schedule(std::move(again), threads_, allowed_scratch());
  }
  const Report rows = report(results);
  judge(vouched, rows[Report::kFirstTotal], rows[Report::kOffset]);
  for (int64_t n = 0; n < size(); ++n) codes[n] = static_cast<int8_t>(statuses_[n]);
  reduce(loss(), rows, codes.data(), extra, value, 0, 1, [](double sum) { return sum; });
}

}  // namespace asrloss::cpu
