// Word pieces: every split of a text, and how pieces spread over frames.
#pragma once

#include <cstdint>
#include <vector>

#include "fsa/acceptor.h"
#include "fsa/graph.h"
#include "fsa/trie.h"

namespace asrloss::criteria {

// Piece i is a sequence of units and reads column i. The blank's column follows them all.
class Pieces {
 public:
  enum class Blank : uint8_t { kAbsent, kOptional, kForced };

  struct Splits {
    Acceptor pieces;  // one path for each split of each unit sequence, and no dead ends
    int32_t stuck;    // kNone if there is a path, or else the furthest state that pieces reach
  };

  // The pieces must be distinct and not empty.
  Pieces(const std::vector<std::vector<int32_t>>& pieces, Blank blank);

  // `units` is top-sorted and epsilon-free. Time is linear in it, times the longest piece.
  Splits split(const Acceptor& units) const;
  // Every sequence of pieces.
  Acceptor any_sequence() const;
  // The alignments of `pieces`, weighted by `transitions` over columns if that is not null. Their
  // tokens are the pieces, or with `as_units` the units of those.
  Graph align(const Acceptor& pieces, bool repeats, const Acceptor* transitions,
              bool as_units) const;

 private:
  struct Prefix {  // of a piece, which leads to a state of the units
    int32_t state;
    int32_t node;
    double weight;
  };

  void add_matches(const Acceptor& units, int32_t origin, std::vector<Prefix>& open,
                   std::vector<Arc>& arcs) const;

  std::vector<std::vector<int32_t>> spellings_;
  int32_t size_;
  Blank blank_;
  Trie prefixes_;
  std::vector<int32_t> piece_at_{kNone};  // for each of its nodes
};

}  // namespace asrloss::criteria
