#include "cpu/windows.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "cpu/parallel.h"

namespace asrloss::cpu {
namespace {

// An underflow loses less than e^-700, and the paths through it multiply that by at most e^growth.
// A total above e^(growth - 620) has thus lost nothing, and its inverse leaves room for the way
// back.
constexpr double kLeastOverGrowth = -620;
constexpr double kMostGrowth = 600;

int64_t num_groups(const Windows& windows, const ScoreArray& scores) {
  return (windows.count(scores) + kWindowsInGroup - 1) / kWindowsInGroup;
}

void run_pass(const Windows& windows, const WindowPass& pass, const Kernels& kernels, int threads) {
  if (pass.scores.element != Element::kFloat32 && !pass.scores.is_double()) {
    throw std::invalid_argument("windows are read only in float32 and float64");
  }
  if (!windows.columns.empty() && windows.columns.back() >= pass.scores.columns) {
    throw std::invalid_argument("a graph reads a column that the scores lack");
  }
  parallel_for(num_groups(windows, pass.scores), threads,
               [&](int64_t group) { kernels.sweep_windows(windows, pass, group); });
}

}  // namespace

Windows::Windows(std::vector<std::shared_ptr<const GraphBatch>> graphs, Range<double> parameters,
                 int32_t size, int64_t stride, double lowest, Semiring semiring)
    : graphs(std::move(graphs)), size(size), stride(stride), lowest(lowest), semiring(semiring) {
  if (size < 1 || stride < 1) throw std::invalid_argument("windows need a size and a stride");
  int64_t used = 0;
  int32_t most_arcs = 1;
  bool valid = true;
  for (const auto& batch : this->graphs) {
    const Graph* graph = batch && batch->is_shared() ? &std::get<Graph>((*batch)[0]) : nullptr;
    if (graph == nullptr || graph->num_stages() > 1 || graph->columns.empty() ||
        used + graph->num_parameters > static_cast<int64_t>(parameters.size())) {
      throw std::invalid_argument("a graph does not suit windows, or lacks parameters");
    }
    const auto first_arc = static_cast<int64_t>(weights.size());
    double top = 0;
    for (const Weight& weight : graph->weights) {
      const double learned =
          weight.parameter == kNone ? 0 : parameters.first[used + weight.parameter];
      top = std::max(top, weights.emplace_back(weight.constant + learned));
      valid &= weights.back() <= kHuge;
    }
    std::for_each(weights.begin() + first_arc, weights.end(), [&](double& weight) {
      weight = semiring == Semiring::kLog ? std::exp(weight - top) : weight - top;
    });
    entries.push_back({graph, num_entries(), static_cast<int64_t>(slots.size()), first_arc,
                       std::exchange(used, used + graph->num_parameters), (size + 1.0) * top});
    const std::vector<int32_t> from_start = frames_from_start(*graph);
    const std::vector<int32_t> to_end = frames_to_end(*graph);
    for (int32_t node = 0; node < graph->num_nodes(); ++node) {
      slots.push_back(graph->columns[graph->slots[node]]);
      times.emplace_back(from_start[node], size - to_end[node]);
    }
    most_arcs = std::max(most_arcs, graph->max_arcs_into_node());
  }
  if (used < static_cast<int64_t>(parameters.size())) {
    throw std::invalid_argument("there are more parameters than the graphs take");
  }
  std::stable_sort(entries.begin(), entries.end(), [](const Entry& a, const Entry& b) {
    return a.graph->num_arcs() < b.graph->num_arcs();
  });
  columns = compact(slots.data(), slots.data() + slots.size());

  const double growth = size * std::log(most_arcs);
  least = semiring == Semiring::kTropical ? -kHuge : growth + kLeastOverGrowth;
  if (!valid || (semiring == Semiring::kLog && growth > kMostGrowth)) {
    least = kInfinity;
    this->lowest = -kInfinity;
  }
}

void Windows::forward(const ScoreArray& scores, double* totals, bool* doubts,
                      const Kernels& kernels, int threads) const {
  run_pass(*this, {scores, totals, doubts, nullptr, nullptr, nullptr}, kernels, threads);
}

void Windows::backward(const ScoreArray& scores, const double* upstream, bool* doubts,
                       void* of_windows, double* of_parameters, const Kernels& kernels,
                       int threads) const {
  std::vector<double> counts(of_parameters == nullptr ? 0
                                                      : num_groups(*this, scores) * weights.size());
  run_pass(
      *this,
      {scores, nullptr, doubts, upstream, of_windows, counts.empty() ? nullptr : counts.data()},
      kernels, threads);
  for (size_t first = 0; of_parameters != nullptr && first < counts.size();
       first += weights.size()) {
    for (const Entry& entry : entries) {
      const double* count = counts.data() + first + entry.first_arc;
      for (const Weight& weight : entry.graph->weights) {
        if (weight.parameter != kNone)
          of_parameters[entry.first_parameter + weight.parameter] += *count;
        ++count;
      }
    }
  }
}

}  // namespace asrloss::cpu
