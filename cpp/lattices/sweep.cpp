#include "lattices/sweep.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/parallel.h"
#include "fsa/interrupt.h"

namespace asrloss::lattices {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// The terms of one state's sum.
class Terms {
 public:
  Terms(const Adjacency& adjacency, int32_t state, const double* scores, const double* values)
      : first_(adjacency.links.data() + adjacency.first[state]),
        last_(adjacency.links.data() + adjacency.first[state + 1]),
        scores_(scores),
        values_(values) {
    poll_interrupt(last_ - first_ + 1);
    for (const Link& link : *this) {
      if (!(term(link) > largest_)) continue;
      largest_ = term(link);
      best_ = &link;
    }
  }

  const Link* begin() const { return first_; }
  const Link* end() const { return last_; }
  const Link* best() const { return best_; }  // null if all are -inf
  double largest() const { return largest_; }
  double relative(const Link& link) const { return std::exp(term(link) - largest_); }
  double sum() const {
    double sum = 0;
    for (const Link& link : *this) sum += relative(link);
    return sum;
  }

 private:
  double term(const Link& link) const { return values_[link.state] + scores_[link.arc]; }

  const Link* first_;
  const Link* last_;
  const double* scores_;
  const double* values_;
  const Link* best_ = nullptr;
  double largest_ = kNoPath;
};

}  // namespace

int64_t first_bad_arc(const Dag& dag, int64_t graph, const double* scores) {
  for (int64_t arc = dag.arc_splits[graph]; arc < dag.arc_splits[graph + 1]; ++arc) {
    if (!(scores[arc] < -kNoPath)) return arc;
  }
  return -1;
}

void score_states(const Dag& dag, const Sweep& sweep, const double* scores, double* values) {
  const Adjacency& adjacency = sweep.backward ? dag.leaving : dag.entering;
  cpu::parallel_for(dag.size(), sweep.threads, [&](int64_t graph) {
    const int32_t first = dag.state_splits[graph];
    const int32_t last = dag.state_splits[graph + 1] - 1;
    if (first_bad_arc(dag, graph, scores) >= 0) {
      std::fill(values + first, values + last + 1, kNan);
      return;
    }
    for (int32_t i = 0; i <= last - first; ++i) {
      const int32_t state = dag.order[sweep.backward ? last - i : first + i];
      // Without cycles, whatever leads to the origin cannot be reached from it.
      if (state == (sweep.backward ? last : first)) {
        values[state] = 0;
        continue;
      }
      const Terms terms(adjacency, state, scores, values);
      values[state] = terms.largest();
      if (sweep.semiring == Semiring::kLog && terms.best() != nullptr) {
        values[state] += std::log(terms.sum());
      }
    }
  });
}

void differentiate_states(const Dag& dag, const Sweep& sweep, const double* scores,
                          const double* values, const double* upstream, double* gradient) {
  const Adjacency& adjacency = sweep.backward ? dag.leaving : dag.entering;
  std::vector<double> owed(upstream, upstream + dag.num_states());
  cpu::parallel_for(dag.size(), sweep.threads, [&](int64_t graph) {
    const bool is_bad = first_bad_arc(dag, graph, scores) >= 0;
    std::fill(gradient + dag.arc_splits[graph], gradient + dag.arc_splits[graph + 1],
              is_bad ? kNan : 0);
    if (is_bad) return;
    const int32_t first = dag.state_splits[graph];
    const int32_t last = dag.state_splits[graph + 1] - 1;
    for (int32_t i = 0; i <= last - first; ++i) {
      const int32_t state = dag.order[sweep.backward ? first + i : last - i];
      if (owed[state] == 0) continue;
      const Terms terms(adjacency, state, scores, values);
      if (terms.best() == nullptr) continue;
      const auto pass_on = [&](const Link& link, double share) {
        if (share == 0) return;
        gradient[link.arc] = owed[state] * share;
        owed[link.state] += gradient[link.arc];
      };
      if (sweep.semiring == Semiring::kTropical) {
        pass_on(*terms.best(), 1);
        continue;
      }
      // Not exp(term - value): beside a huge mask, the value has lost the log of the sum.
      const double sum = terms.sum();
      for (const Link& link : terms) pass_on(link, terms.relative(link) / sum);
    }
  });
}

}  // namespace asrloss::lattices
