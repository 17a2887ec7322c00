// From words to the label sequences that they allow. Every result is acyclic, and about as large
// as the transcript.
#pragma once

#include <utility>
#include <vector>

#include "fsa/acceptor.h"

namespace asrloss {

using Pronunciation = std::pair<std::vector<int32_t>, double>;  // tokens, log probability
using Word = std::vector<Pronunciation>;

struct Silence {
  int32_t token = kNone;
  double probability = 0;
};

// The token sequences of `words`, with optional silence at the start and after each word. Each
// has one path, at its best weight. The result is top-sorted and epsilon-free.
Acceptor spell(const std::vector<Word>& words, const Silence& silence);

// The same sequences with no silence, and a path for every choice of pronunciations.
Acceptor concatenate(const std::vector<Word>& words);

// The paths that `transcript` and `grammar` share, with the constants of the first and the
// parameters of the second. `transcript` must be top-sorted and epsilon-free. `grammar` may back
// off, by one arc from a state and once for each label.
Acceptor intersect(const Acceptor& transcript, const Acceptor& grammar);

// How ASG writes tokens as columns: replabels first, then the tokens by rank, then garbage.
struct AsgLabels {
  int32_t num_replabels = 0;
  int32_t garbage = kNone;  // its column
};

// Rewrites tokens as ASG's columns, in which no label follows itself. Sequences that become equal
// count once. `transcript` must be top-sorted and epsilon-free, and `ranks` must cover its labels.
Acceptor to_asg_labels(const Acceptor& transcript, const std::vector<int32_t>& ranks,
                       const AsgLabels& labels);

}  // namespace asrloss
