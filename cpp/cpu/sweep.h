// Forward and backward over one utterance, for any recursion.
//
// The backward pass does not run the mirror recursion. It differentiates the forward one: with
// occupancy g[t][n] the probability that a path is in node n after t frames,
//
//   flow of arc m -> n = g[t][n] * (w v[.][m]) / (sum over arcs k -> n of w v[.][k])
//   g[.][m]            = sum of the flows that leave m
//
// Occupancies lie in [0, 1] and sum to one, so they need no extended range and no emissions, no
// rounding of large totals can spoil them, and the pass can skip wherever they have vanished.
//
// For simd/chain.h, a frame of the sweep is a whole chunk of frames.
#pragma once

#include <cmath>
#include <cstdint>
#include <utility>

#include "cpu/rows.h"
#include "cpu/scratch.h"
#include "fsa/interrupt.h"

namespace asrloss::cpu {

// Returns the log total; `levels` is as in rows.h. A Recursion has a type Cell, and:
//
//   row_size()                  the cells in a row, which holds v[t] for one t
//   start(row)                  writes v[0]
//   advance(before, row, t)     writes v[t] from v[t - 1]
//   finish(row)                 returns the log total from v[T], and sets the occupancies at T
//   narrow(t)                   says that rows are now needed only as they bear on the occupancies,
//                               which stand at t
//   retreat(before, row, t)     reports frame t - 1 and moves the occupancies from t to t - 1
//   conclude(row)               follows the occupancies at 0 back to the start
template <class Recursion>
double sweep(Recursion& recursion, int32_t frames, int32_t levels, Scratch& scratch) {
  const int64_t size = recursion.row_size();
  const Rows<typename Recursion::Cell> rows(frames, levels, size, scratch);
  const auto advance = [&](int32_t from, int32_t to) {
    auto* row = rows[from];
    for (int32_t t = from + 1; t <= to; ++t) {
      const auto* before = std::exchange(row, rows.on_the_way(t, to));
      recursion.advance(before, row, t);
      poll_interrupt(size);
    }
  };
  recursion.start(rows[0]);
  advance(0, frames);
  const double total = recursion.finish(rows[frames]);
  if (levels == kForwardOnly || !std::isfinite(total)) return total;

  for (int32_t t = frames; t > 0; --t) {
    if (const int32_t kept = rows.kept_before(t); kept < t - 1) {
      recursion.narrow(t);
      advance(kept, t - 1);
    }
    recursion.retreat(rows[t - 1], rows[t], t);
    poll_interrupt(size);
  }
  recursion.conclude(rows[0]);
  return total;
}

}  // namespace asrloss::cpu
