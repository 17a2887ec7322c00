#pragma once

#include "fsa/acceptor.h"

namespace asrloss {

// Returns a top-sorted, epsilon-free acceptor with one path for each label sequence of `input`,
// at the best weight that `input` gives it.
//
// `input` must be top-sorted and have constant, finite weights. Time is linear where ambiguity
// is local, as in real lexicons; where the result explodes, std::invalid_argument is thrown.
Acceptor determinize(const Acceptor& input);

}  // namespace asrloss
