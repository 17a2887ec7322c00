// The recursion of graph.h in float64, in either semiring. It has no limit of range, so it serves
// float64 scores, best paths, and whatever falls back from the float32 kernels.
//
// Vectors do the work (simd/double_rows.h), unless the graph is large and its diagonals are mostly
// empty, or a score or weight is huge. Then the arcs are taken one by one, in logs. With huge ones
// a log is the sum of two doubles, so that paths which all cross a mask are still told apart.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/problem.h"
#include "fsa/graph.h"
#include "fsa/scoring.h"
#include "fsa/totals.h"

namespace asrloss::cpu {

// `weights` holds the arcs' log weights, and `levels` is as in rows.h. In the tropical semiring,
// `tokens`, if not null, receives the tokens of the best path.
template <class Real>
LogTotal score_in_logs(const Kernels& kernels, const Graph& graph, const double* weights,
                       const Utterance<Real>& utterance, int32_t levels, Semiring semiring,
                       std::vector<int32_t>* tokens);

}  // namespace asrloss::cpu
