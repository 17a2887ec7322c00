#pragma once

#include <cstdint>

#include "fsa/acceptor.h"
#include "fsa/graph.h"

namespace asrloss::criteria {

// The standard CTC alignments of `acceptor`, or with `repeats` the modified ones, in which equal
// neighbours need no blank. `blank` may be kNone. The label `filler` begins no token.
Graph alignments(const Acceptor& acceptor, int32_t blank, bool repeats, int32_t filler);

}  // namespace asrloss::criteria
