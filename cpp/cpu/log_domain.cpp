#include "cpu/log_domain.h"

#include <algorithm>
#include <cmath>
#include <type_traits>
#include <utility>

#include "cpu/scratch.h"
#include "cpu/sweep.h"
#include "cpu/wide.h"

namespace asrloss::cpu {
namespace {

// exp underflows to zero below this, and takes its slow path to say so.
constexpr double kLowestExponent = -708;

// Loads a frame and returns its reference, the best score. Taking it out keeps an offset that all
// paths share from drowning their differences.
template <class Real>
double read_frame(const Graph& graph, const Utterance<Real>& utterance, int32_t frame,
                  std::vector<double>& scores) {
  const Real* row = utterance.frame(frame);
  std::transform(graph.columns.begin(), graph.columns.end(), scores.begin(),
                 [&](int32_t column) { return row[column * utterance.column_stride]; });
  const double best = scores.empty() ? 0 : *std::max_element(scores.begin(), scores.end());
  return std::isfinite(best) ? best : 0;
}

// Number is double or Wide.
template <class Real, class Number>
class LogRecursion {
 public:
  using Cell = Number;

  LogRecursion(const Graph& graph, const double* weights, const Utterance<Real>& utterance,
               Semiring semiring, std::vector<int32_t>* tokens)
      : graph_(graph),
        weights_(weights),
        utterance_(utterance),
        semiring_(semiring),
        tokens_(tokens),
        frame_(graph.columns.size()),
        shares_(graph.num_arcs()),
        occupancy_(graph.num_nodes()),
        earlier_(graph.num_nodes()),
        counts_(utterance.counts != nullptr ? graph.num_arcs() : 0) {}

  int64_t row_size() const { return graph_.num_nodes(); }

  void start(Number* row) const {
    std::fill_n(row, graph_.num_emitting(), Number{-kInfinity});
    row[0] = Number{0};
    close(row);
  }

  void advance(const Number* before, Number* row, int32_t t) {
    const double reference = read_frame(graph_, utterance_, t - 1, frame_);
    row[0] = Number{-kInfinity};
    for (int32_t node = 1; node < graph_.num_emitting(); ++node) {
      const double score = frame_[graph_.slots[node]];
      if constexpr (std::is_same_v<Number, Wide>) {
        row[node] = gather(node, before) + exact_sum(score, -reference);
      } else {
        row[node] = gather(node, before) + (score - reference);
      }
    }
    close(row);
  }

  double finish(const Number* row) {
    total_ = Wide{} + gather(graph_.num_nodes(), row);
    if (std::isfinite(total_.high)) divide(graph_.num_nodes(), 1, row, occupancy_);
    return total_.high;
  }

  Wide total() const { return total_; }

  void narrow(int32_t /*t*/) {}

  void retreat(const Number* before, const Number* row, int32_t t) {
    open(row);
    std::fill(frame_.begin(), frame_.end(), 0);
    std::fill(earlier_.begin(), earlier_.end(), 0);
    for (int32_t node = 1; node < graph_.num_emitting(); ++node) {
      frame_[graph_.slots[node]] += occupancy_[node];
      divide(node, occupancy_[node], before, earlier_);
    }
    occupancy_.swap(earlier_);
    if (utterance_.posteriors == nullptr) return;
    std::transform(frame_.begin(), frame_.end(), utterance_.posteriors + (t - 1) * frame_.size(),
                   as_posterior<Real>);
  }

  void conclude(const Number* row) {
    open(row);
    for (size_t arc = 0; arc < counts_.size(); ++arc) {
      utterance_.counts[arc * utterance_.count_stride] = static_cast<Real>(counts_[arc]);
    }
    if (tokens_ != nullptr) std::reverse(tokens_->begin(), tokens_->end());
  }

 private:
  Number term(int32_t arc, const Number* row) const {
    return row[graph_.sources[arc]] + weights_[arc];
  }

  struct Best {
    Number value{-kInfinity};
    int32_t arc = kNone;
  };

  Best best_into(int32_t node, const Number* row) const {
    Best best;
    for (int32_t arc = graph_.first_arc[node]; arc < graph_.first_arc[node + 1]; ++arc) {
      if (const Number value = term(arc, row); value > best.value) best = {value, arc};
    }
    return best;
  }

  double ratio(int32_t arc, const Number* row, const Best& best) const {
    if (arc == best.arc) return 1;
    const double difference = term(arc, row) - best.value;
    return difference > kLowestExponent ? std::exp(difference) : 0;
  }

  Number gather(int32_t node, const Number* row) const {
    const Best best = best_into(node, row);
    if (semiring_ == Semiring::kTropical || best.arc == kNone) return best.value;
    double sum = 0;
    for (int32_t arc = graph_.first_arc[node]; arc < graph_.first_arc[node + 1]; ++arc) {
      sum += ratio(arc, row, best);
    }
    return sum == 1 ? best.value : best.value + std::log(sum);
  }

  // Shares `mass` among the arcs into `node`, adding each flow to its source in `out`.
  void divide(int32_t node, double mass, const Number* row, std::vector<double>& out) {
    if (mass == 0) return;
    const auto send = [&](int32_t arc, double flow) {
      out[graph_.sources[arc]] += flow;
      if (!counts_.empty()) counts_[arc] += flow;
    };
    const Best best = best_into(node, row);
    if (semiring_ == Semiring::kTropical) {
      send(best.arc, mass);
      const int32_t token = graph_.tokens[best.arc];
      if (tokens_ != nullptr && token != kNone) tokens_->push_back(token);
      return;
    }
    const int32_t first = graph_.first_arc[node];
    const int32_t last = graph_.first_arc[node + 1];
    double sum = 0;
    for (int32_t arc = first; arc < last; ++arc) sum += shares_[arc] = ratio(arc, row, best);
    const double unit = mass / sum;
    for (int32_t arc = first; arc < last; ++arc) send(arc, shares_[arc] * unit);
  }

  void close(Number* row) const {
    for (int32_t node = graph_.num_emitting(); node < graph_.num_nodes(); ++node) {
      row[node] = gather(node, row);
    }
  }

  void open(const Number* row) {
    for (int32_t node = graph_.num_nodes() - 1; node >= graph_.num_emitting(); --node) {
      divide(node, occupancy_[node], row, occupancy_);
    }
  }

  const Graph& graph_;
  const double* weights_;
  const Utterance<Real>& utterance_;
  Semiring semiring_;
  std::vector<int32_t>* tokens_;
  std::vector<double> frame_;  // one frame's scores or posteriors
  std::vector<double> shares_;
  std::vector<double> occupancy_;
  std::vector<double> earlier_;
  std::vector<double> counts_;
  Wide total_;
};

}  // namespace

template <class Real>
LogTotal score_in_logs(const Kernels& kernels, const Graph& graph, const double* weights,
                       const Utterance<Real>& utterance, int32_t levels, Semiring semiring,
                       std::vector<int32_t>* tokens) {
  const auto in_vectors = std::get<ScoreInDoubles<Real>>(
      std::pair(kernels.score_floats_in_doubles, kernels.score_doubles));
  if (const Total total = in_vectors(graph, weights, utterance, levels, semiring, tokens)) {
    return *total;
  }
  bool any_huge = std::any_of(weights, weights + graph.num_arcs(), is_mask);
  LogTotal references;
  std::vector<double> scores(graph.columns.size());
  for (int32_t frame = 0; frame < utterance.frames; ++frame) {
    references.add_reference(read_frame(graph, utterance, frame, scores));
    for (const double score : scores) {
      if (!(score < kInfinity)) return {kNan};
      any_huge |= is_mask(score);
    }
  }
  const auto run = [&](auto number) {
    LogRecursion<Real, decltype(number)> recursion(graph, weights, utterance, semiring, tokens);
    Scratch scratch;
    sweep(recursion, utterance.frames, levels, scratch);
    return recursion.total();
  };
  return references + (any_huge ? run(Wide{}) : run(double{}));
}

template LogTotal score_in_logs(const Kernels&, const Graph&, const double*,
                                const Utterance<float>&, int32_t, Semiring, std::vector<int32_t>*);
template LogTotal score_in_logs(const Kernels&, const Graph&, const double*,
                                const Utterance<double>&, int32_t, Semiring, std::vector<int32_t>*);

}  // namespace asrloss::cpu
