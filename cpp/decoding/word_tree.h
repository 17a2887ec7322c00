// The lexicon as the search reads it: a prefix tree of the words, and a few states between words.
//
// A sentence is  [silence] separator* word [silence] separator+ word ... [silence] separator*,
// without the silence or the separators if the lexicon has none.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "decoding/language_model.h"
#include "decoding/lists.h"
#include "fsa/transcript.h"

namespace asrloss::decoding {

struct Spelling {
  enum Place : uint8_t { kAnywhere, kFirst };  // in a sentence

  std::vector<int32_t> symbols;
  int32_t word;
  int32_t lm_symbol;
  double weight;
  Place place;
};

// The symbols that each token stands for. If there are none, the symbols are the tokens.
// The separator is a symbol too, so a token can end one word and go on into others.
using Pieces = std::map<int32_t, std::vector<int32_t>>;

class WordTree {
 public:
  // The states between words. The rest are prefixes.
  enum Boundary : uint8_t {
    kStart,
    kBeforeFirst,
    kAfterWord,
    kAfterSilence,
    kSeparated,
    kPrefixes
  };

  // A word that a prefix spells. Taking it leads to kAfterWord.
  struct Ending {
    int32_t word;
    int32_t lm_symbol;
    double weight;
  };

  // The best that a longer word with some prefix can add: the look-ahead.
  struct Promise {
    double lm;
    double weight;
  };

  // Most branches are pruned at sight, so each holds all that this takes.
  struct Branch {
    int32_t token;
    int32_t state;
    double weight = 0;
    Promise longer{};   // of `state`
    double ending = 0;  // the best log probability that any context gives a word that it ends
    // If the token goes on past the end of a word: see `onward`.
    int32_t rest = kNone;
  };

  WordTree(const std::vector<Spelling>& spellings, const Pieces& pieces, Silence silence,
           int32_t separator, LanguageModel model);

  static bool is_boundary(int32_t state) { return state < kPrefixes; }
  const LanguageModel& lm() const { return lm_; }
  Range<Branch> branches(int32_t state) const { return branches_[state]; }
  // What `branch` spells after the word that it ends. It leaves kAfterWord, and has no token.
  const Branch& onward(const Branch& branch) const { return rests_[branch.rest]; }
  Range<Ending> endings(int32_t state) const { return endings_[state]; }
  const Promise& promise(int32_t state) const { return promises_[state]; }
  // The weight of ending the sentence in a boundary state, or of leaving it but by silence.
  double leaving(int32_t state) const {
    return state == kStart || state == kAfterWord ? no_silence_ : 0;
  }

 private:
  LanguageModel lm_;
  double no_silence_;
  Lists<Branch> branches_;
  std::vector<Branch> rests_;
  Lists<Ending> endings_;
  std::vector<Promise> promises_;
};

}  // namespace asrloss::decoding
