// The denominator of ASG over many columns, scored from its matrix. A graph would hold each of the
// C * C moves several times over, and a count of each for each utterance.
//
// With v[t][i] the log weight of the paths that read column i at frame t, a = exp(v[t - 1] - top)
// for the best of them, and P the moves' probabilities, each row divided by its best:
//
//   v[t][i] = score[t][i] + top + log(the row's best) + log s[i],    s = P a
//
// The product takes one utterance in each vector lane. Where s[i] is so small that what underflowed
// might matter, that one sum is done in logs instead, so no range is lost. As in sweep.h, the way
// back carries occupancies g. With r = g / s, the move from j to i has the flow r[i] P[i][j] a[j],
// so r and a are all that the gradient of the matrix needs.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "cpu/request.h"
#include "cpu/schedule.h"
#include "cpu/transition_matrix.h"

namespace asrloss::cpu {

// By place in the matrix, an utterance's flows into the sums that were done in logs.
using Flows = std::unordered_map<int64_t, double>;

// All its lists are of the utterances in one order, the longest first.
class Transitions {
 public:
  Transitions(const Request& request, int64_t size, const std::vector<int32_t>& frames,
              const Kernels& kernels, int threads, int64_t allowed_bytes);

  // What an utterance's `counts` must hold for each frame: r and a.
  static int64_t counts_per_frame(int64_t size) { return 2 * round_up(size, kPanel) + 16; }

  int64_t scratch_bytes() const { return matrix_bytes_ + schedule_.bytes; }
  bool is_tight() const { return schedule_.is_tight; }

  // In the tropical semiring there is no gradient, and `tokens` receives each best path's columns.
  template <class Real>
  void run(const double* logs, const std::vector<Utterance<Real>>& utterances, LogTotal* totals,
           std::vector<std::vector<int32_t>>& tokens);

  // An utterance whose `counts` are null adds nothing.
  template <class Real>
  void add_gradient(const double* logs, const std::vector<Utterance<Real>>& utterances,
                    const std::vector<double>& upstream, double* gradient) const;

 private:
  template <class Arithmetic, class Real>
  void sum_paths(TransitionMatrix matrix, const std::vector<Utterance<Real>>& utterances,
                 const std::vector<bool>& wanted, LogTotal* totals);

  int64_t size_;
  bool is_tropical_;
  const Kernels* kernels_;
  int threads_;
  int64_t matrix_bytes_;
  Schedule schedule_;
  std::vector<Flows> flows_;
};

}  // namespace asrloss::cpu
