// The steps of a transducer's loss on the CPU. fsa/transducer.h has their terms.
#pragma once

#include <functional>

#include "cpu/kernels.h"
#include "fsa/transducer.h"

namespace asrloss::cpu {

// Runs `task(n)` for each utterance, the largest lattice first.
void for_each_grid(const transducer::Grids& grids, int threads,
                   const std::function<void(int64_t)>& task);

// Writes the weights of the nodes that `logits` has rows for.
void weigh_nodes(const transducer::Grids& grids, const transducer::Logits& logits,
                 const transducer::Weights& weights, const Kernels& kernels, int threads);

// Writes, for every node, weights that the joiner's own do not exceed.
void bound_nodes(const transducer::Grids& grids, const transducer::Joiner& joiner,
                 const transducer::Weights& weights, const Kernels& kernels, int threads);

// Every element of the results and of the occupancies is written.
void sweep_grids(const transducer::Grids& grids, const transducer::Sweep& sweep,
                 const Kernels& kernels, int threads);

// Every element of the gradient is written.
void differentiate_nodes(const transducer::Grids& grids, const transducer::Logits& logits,
                         const transducer::Gradient& gradient, const Kernels& kernels, int threads);

}  // namespace asrloss::cpu
