// The score of every state of acyclic graphs, and its derivative, each in O(states + arcs).
//
// With + the sum of the semiring (log-add or max), the forward scores are
//
//   v[start] = 0,   v[s] = + over the arcs a from r to s of (v[r] + score[a])
//
// and the backward scores are the same from the final state against the arcs. The derivative of
// v[s] by one of its terms is that term's share of the sum: its softmax, or 1 for the first of the
// largest. A state at -inf has no derivative and passes none on.
//
// A graph with a score of NaN or +inf gets NaN for all its states and all its derivatives.
#pragma once

#include <cstdint>

#include "fsa/scoring.h"
#include "lattices/dag.h"

namespace asrloss::lattices {

struct Sweep {
  bool backward = false;
  Semiring semiring = Semiring::kLog;
  int threads = 1;
};

// The first arc of `graph` whose score is NaN or +inf, or -1.
int64_t first_bad_arc(const Dag& dag, int64_t graph, const double* scores);

// Writes one value for each state.
void score_states(const Dag& dag, const Sweep& sweep, const double* scores, double* values);

// Writes, for each arc, the derivative of the sum of upstream[s] * values[s].
void differentiate_states(const Dag& dag, const Sweep& sweep, const double* scores,
                          const double* values, const double* upstream, double* gradient);

}  // namespace asrloss::lattices
