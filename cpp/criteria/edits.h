// Levenshtein's distance from the sequences of an acceptor to one sequence, for the minimum-risk
// criterion and for error rates.
//
// `reference` is top-sorted and epsilon-free. The label `ignored` is left out of both sides. Time
// is the reference's arcs times the length of the hypothesis.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "fsa/acceptor.h"

namespace asrloss::criteria {

// The fewest substitutions, insertions and deletions that turn any sequence of `reference` into
// `hypothesis`.
int32_t edit_distance(const Acceptor& reference, std::vector<int32_t> hypothesis, int32_t ignored);

// A label of the reference and one of the hypothesis. An insertion or a deletion lacks one.
using Pairing = std::pair<std::optional<int32_t>, std::optional<int32_t>>;

// An alignment with that many edits, to the shortest of the closest sequences. From the end, a tie
// goes to an insertion and then to a deletion, which gives kaldialign's counts of each kind. Memory
// is the reference's states times the length of the hypothesis.
std::vector<Pairing> align_edits(const Acceptor& reference, std::vector<int32_t> hypothesis,
                                 int32_t ignored);

}  // namespace asrloss::criteria
