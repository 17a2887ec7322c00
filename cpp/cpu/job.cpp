// Checks a call, lays out its workspace, and gives each utterance to the fastest kernel that can
// vouch for its result.
#include "cpu/job.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>
#include <string>

#include "cpu/parallel.h"
#include "cpu/scratch.h"

namespace asrloss::cpu {
namespace {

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

int32_t fewest_frames(const AnyGraph& graph) {
  if (const auto* chain = std::get_if<CtcChain>(&graph)) return chain->fewest_frames();
  return frames_from_start(std::get<Graph>(graph)).back();
}

}  // namespace

Job::Job(const ScoreArray& scores, std::vector<Segment> segments, std::vector<Term> terms,
         const Options& options)
    : scores_(scores),
      segments_(std::move(segments)),
      terms_(std::move(terms)),
      options_(options),
      lane_kernels_(options.kernels),
      order_(segments_.size()),
      statuses_(segments_.size()),
      tokens_(options.wants_tokens ? segments_.size() : 0) {
  check();
  std::iota(order_.begin(), order_.end(), 0);
  std::stable_sort(order_.begin(), order_.end(),
                   [&](int64_t a, int64_t b) { return segments_[a].length > segments_[b].length; });
  // Wide vectors are no gain while they would leave threads idle or lanes empty.
  const Kernels* narrower = lane_kernels_->narrower;
  if (narrower != nullptr && size() <= int64_t{narrower->width} * options.threads) {
    lane_kernels_ = narrower;
  }
  lay_out_workspace();
}

void Job::check() const {
  const auto refuse = [](int64_t n, const std::string& why) {
    throw std::invalid_argument("utterance " + std::to_string(n) + ": " + why);
  };
  for (int64_t n = 0; n < size(); ++n) {
    const Segment& segment = segments_[n];
    if (segment.sequence < 0 || segment.sequence >= scores_.sequences || segment.start < 0 ||
        segment.length < 0 || segment.length > scores_.frames - segment.start) {
      refuse(n, "its segment lies outside scores");
    }
    if (segment.length >= 1 << 30) refuse(n, "it has 2^30 frames or more");
  }
  for (const Term& term : terms_) {
    const GraphBatch& graphs = *term.graphs;
    if (!graphs.is_shared() && graphs.size() != size()) {
      throw std::invalid_argument("there are " + std::to_string(graphs.size()) + " graphs for " +
                                  std::to_string(size()) + " utterances");
    }
    for (int64_t n = 0; n < size(); ++n) {
      const std::vector<int32_t>& columns = graphs.columns(n);
      if (!columns.empty() && columns.back() >= scores_.columns) {
        refuse(n, "its graph reads column " + std::to_string(columns.back()) +
                      ", but scores has only " + std::to_string(scores_.columns) + " columns");
      }
      const auto* graph = std::get_if<Graph>(&graphs[n]);
      if (graph != nullptr && graph->num_parameters > term.num_parameters) {
        refuse(n, "its graph needs " + std::to_string(graph->num_parameters) +
                      " arc scores, but there are " + std::to_string(term.num_parameters));
      }
    }
  }
}

bool Job::is_vectorised() const {
  return !scores_.is_double && options_.semiring == Semiring::kLog &&
         options_.method != Method::kLogs;
}

bool Job::uses_lanes(int64_t term) const {
  return is_vectorised() && options_.method == Method::kFastest && terms_[term].graphs->is_shared();
}

void Job::lay_out_workspace() {
  places_.resize(num_terms() * size());
  if (!options_.wants_gradient) return;
  int64_t used = 0;
  const auto reserve = [&](int64_t count) {
    return std::exchange(used, round_up(used + count, 16));
  };
  for (int64_t term = 0; term < num_terms(); ++term) {
    const GraphBatch& graphs = *terms_[term].graphs;
    const int64_t lanes = uses_lanes(term) ? lane_kernels_->width : 1;
    int64_t counts = 0;
    for (int64_t i = 0; i < size(); ++i) {
      const int64_t n = order_[i];
      Place& place = places_[term * size() + n];
      place.posteriors =
          reserve(segments_[n].length * static_cast<int64_t>(graphs.columns(n).size()));
      const auto* graph = std::get_if<Graph>(&graphs[n]);
      if (!terms_[term].wants_counts || graph == nullptr) continue;
      if (i % lanes == 0) counts = reserve((graph->num_arcs() + 1) * lanes);
      place.counts = counts + i % lanes;
      place.count_stride = lanes;
    }
  }
  workspace_bytes_ = used * (scores_.is_double ? 8 : 4);
}

template <class Real>
Utterance<Real> Job::utterance(int64_t term, int64_t n, void* workspace) const {
  const Segment& segment = segments_[n];
  const Place& where = place(term, n);
  auto* results = static_cast<Real*>(workspace);
  return {static_cast<const Real*>(scores_.data) + segment.sequence * scores_.sequence_stride +
              segment.start * scores_.frame_stride,
          scores_.frame_stride,
          scores_.column_stride,
          static_cast<int32_t>(segment.length),
          options_.wants_gradient ? results + where.posteriors : nullptr,
          where.counts != kNone ? results + where.counts : nullptr,
          where.count_stride};
}

double Job::score_alone(int64_t term, int64_t n, void* workspace, char& fell_back) {
  const AnyGraph& any = (*terms_[term].graphs)[n];
  const auto* chain = std::get_if<CtcChain>(&any);
  const bool uses_stencil =
      chain != nullptr && is_vectorised() && options_.method == Method::kFastest;
  if (uses_stencil) {
    const Total total = options_.kernels->score_ctc(*chain, utterance<float>(term, n, workspace));
    if (total) return *total;
  }
  const Graph expanded = chain != nullptr ? chain->to_graph() : Graph{};
  const Graph& graph = chain != nullptr ? expanded : std::get<Graph>(any);
  Scratch scratch;
  const double* weights = resolve_weights(graph, terms_[term].parameters, scratch);
  if (weights == nullptr) return kNan;
  if (is_vectorised() && !uses_stencil) {
    const Total total =
        options_.kernels->score_extended(graph, weights, utterance<float>(term, n, workspace));
    if (total) return *total;
  }
  if (is_vectorised()) fell_back = 1;
  std::vector<int32_t>* tokens = options_.wants_tokens && term == 0 ? &tokens_[n] : nullptr;
  if (scores_.is_double) {
    return score_in_logs(graph, weights, utterance<double>(term, n, workspace), options_.semiring,
                         tokens);
  }
  return score_in_logs(graph, weights, utterance<float>(term, n, workspace), options_.semiring,
                       tokens);
}

// Scores the utterances from order_[first] on that fill one vector. `totals` is by utterance.
void Job::score_together(int64_t term, int64_t first, void* workspace, Total* totals) const {
  const GraphBatch& graphs = *terms_[term].graphs;
  const auto& graph = std::get<Graph>(graphs[0]);
  const int64_t count = std::min<int64_t>(lane_kernels_->width, size() - first);
  std::vector<Utterance<float>> lanes(count);
  for (int64_t i = 0; i < count; ++i)
    lanes[i] = utterance<float>(term, order_[first + i], workspace);
  std::vector<Total> found(count);
  Scratch scratch;
  if (const double* weights = resolve_weights(graph, terms_[term].parameters, scratch)) {
    lane_kernels_->score_scaled(graph, graphs.tiles(), weights,
                                {lanes.data(), lanes.data() + count}, found.data());
  } else {
    std::fill(found.begin(), found.end(), kNan);
  }
  for (int64_t i = 0; i < count; ++i) totals[order_[first + i]] = found[i];
}

void Job::run(void* workspace, double* totals) {
  prefer_huge_pages(workspace, workspace_bytes_);
  struct Task {
    int64_t term;
    int64_t rank;  // in order_
    bool together;
  };
  std::vector<Task> tasks;
  for (int64_t term = 0; term < num_terms(); ++term) {
    const bool together = uses_lanes(term);
    for (int64_t rank = 0; rank < size(); rank += together ? lane_kernels_->width : 1) {
      tasks.push_back({term, rank, together});
    }
  }
  // The small tasks come last, to fill the gaps that the large ones leave.
  std::stable_partition(tasks.begin(), tasks.end(), [](const Task& task) { return task.together; });

  std::vector<Total> found(num_terms() * size());
  std::vector<char> fell_back(found.size());
  while (!tasks.empty()) {
    parallel_for(static_cast<int64_t>(tasks.size()), options_.threads, [&](int64_t i) {
      const auto [term, rank, together] = tasks[i];
      if (together) return score_together(term, rank, workspace, found.data() + term * size());
      const int64_t index = term * size() + order_[rank];
      found[index] = score_alone(term, order_[rank], workspace, fell_back[index]);
    });
    tasks.clear();
    for (int64_t term = 0; term < num_terms(); ++term) {
      for (int64_t rank = 0; rank < size(); ++rank) {
        const int64_t index = term * size() + order_[rank];
        totals[index] = found[index].value_or(kNan);
        if (found[index]) continue;
        fell_back[index] = 1;
        tasks.push_back({term, rank, false});
      }
    }
  }
  for (int64_t n = 0; n < size(); ++n) {
    bool any = false;
    for (int64_t term = 0; term < num_terms(); ++term) any |= fell_back[term * size() + n] != 0;
    fallbacks_ += any ? 1 : 0;
  }
  judge(totals);
}

void Job::judge(double* totals) {
  for (int64_t n = 0; n < size(); ++n) {
    Status& status = statuses_[n];
    for (int64_t term = 0; term < num_terms(); ++term) {
      const double total = totals[term * size() + n];
      if (std::isnan(total)) {
        status = Status::kNan;
      } else if (total == -kInfinity && status == Status::kOk) {
        const int32_t needed = fewest_frames((*terms_[term].graphs)[n]);
        const bool too_short = needed != kUnreachable && segments_[n].length < needed;
        status = too_short ? Status::kTooShort : Status::kNotAllowed;
      }
    }
    if (status != Status::kNan) continue;
    for (int64_t term = 0; term < num_terms(); ++term) totals[term * size() + n] = kNan;
  }
}

}  // namespace asrloss::cpu
