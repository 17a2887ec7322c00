// The arcs' weights for a joiner that only adds, and their gradient, from float32 logits.
// asrloss/fsa/transducers/_mixture.py has the formula. Tables have two columns, and padding is not
// read.
#pragma once

#include "cpu/kernels.h"
#include "fsa/transducer.h"

namespace asrloss::cpu {

// The arrays are contiguous. Unless `am_scale` is 0, the unigram is a row before position 0.
struct Mixture {
  int64_t classes;
  const float* am;    // (utterances, frames, classes)
  const float* rows;  // (utterances, rows, classes)
  double lm_scale;
  double am_scale;
  double least_sum;
  double lowest_log;
  float* sums;  // (utterances, frames, rows): exp(Z), which the forward pass writes
};

// False if an exp(Z), or a log probability that an arc reads, is NaN or below its bound. The table
// is then incomplete.
bool weigh_mixture(const transducer::Grids& grids, const Mixture& mixture, double* table,
                   const Kernels& kernels, int threads);

struct MixtureGradient {
  const double* occupancies;
  const double* scales;  // for each utterance
  float* of_am;
  float* of_rows;
};

// Every element of both gradients is written.
void differentiate_mixture(const transducer::Grids& grids, const Mixture& mixture,
                           const MixtureGradient& gradient, const Kernels& kernels, int threads);

}  // namespace asrloss::cpu
