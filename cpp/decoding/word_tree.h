// The lexicon as the search reads it: a prefix tree of the words, and a few states between words.
//
// A sentence is  [silence] separator* word [silence] separator+ word ... [silence] separator*,
// without the silence or the separators if the lexicon has none.
//
// An open tree, over the bytes of UTF-8 text, has unknown words too: each prefix that is no word,
// and all that leaves the tree for kUnknown. So a text has one reading, and no known word is ever
// scored as an unknown one. Such a word pays for its end and for its new letters: those after the
// longest start that it shares with a word of the language model.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "decoding/hotwords.h"
#include "decoding/language_model.h"
#include "decoding/lists.h"
#include "decoding/path.h"
#include "fsa/transcript.h"
#include "fsa/trie.h"

namespace asrloss::decoding {

struct Spelling {
  enum Kind : uint8_t {
    kAnywhere,
    kFirst,    // only at the start of a sentence
    kUnknown,  // anywhere, as an unknown word
  };

  std::vector<int32_t> symbols;
  int32_t word;
  int32_t lm_symbol;
  double weight;
  Kind kind;
};

// The symbols that each token stands for. If there are none, the symbols are the tokens.
// The separator is a symbol too, so a token can end one word and go on into others.
using Pieces = std::map<int32_t, std::vector<int32_t>>;

struct Vocabulary {
  std::vector<Spelling> spellings;
  Pieces pieces;
  Silence silence;
  int32_t separator;
  // If there are unknown words: their symbol in the language model, and what a new letter or the
  // end adds to its log probability. With no separator, they are only the spellings of that kind,
  // which pay for their end alone.
  std::optional<int32_t> unknown_symbol;
  double letter_log_prob;
  std::map<int32_t, double> credits;  // each word's share of a hotword's weight, if it has one
};

class WordTree {
 public:
  // The states between words, and then the one within any unknown word. The rest are prefixes.
  enum State : uint8_t {
    kStart,
    kBeforeFirst,
    kAfterWord,
    kAfterSilence,
    kSeparated,
    kUnknown,
    kPrefixes
  };

  // A word that a prefix spells. Taking it leads to kAfterWord.
  struct Ending {
    int32_t word;  // kNone if only its tokens tell
    int32_t lm_symbol;
    double weight;
    int32_t letters = kNone;  // of an unknown word: those yet to be paid for, and one for its end

    bool is_unknown() const { return letters != kNone; }
  };

  // The best that some words can add, by part. It bears on pruning alone.
  struct Promise {
    static constexpr auto kNothing = static_cast<float>(kImpossible);

    float lm = kNothing;
    float weight = kNothing;
    float unknown = kNothing;  // the log probability of an unknown word, with its spelling
    float credit = 0;          // for hotwords
  };

  // What a branch of an open tree writes, and how that moves a hash of the text: h * factor + sum.
  struct Letters {
    uint64_t factor = 1;
    uint64_t sum = 0;
    std::vector<int32_t> symbols;
  };

  // Most branches are pruned at sight, so each holds all that this takes.
  struct Branch {
    int32_t token;
    int32_t state;
    double weight = 0;
    int32_t rest = kNone;  // if the token goes on past the end of a word: see `onward`
    int32_t letters = 0;
    int32_t new_letters = 0;  // if it leads to kUnknown
    Promise longer{};         // of `state`: the look-ahead
    Promise ending{};         // of the words that it ends, in their best contexts
  };

  WordTree(const Vocabulary& vocabulary, LanguageModel model, Hotwords hotwords);

  static bool is_boundary(int32_t state) { return state < kUnknown; }
  const LanguageModel& lm() const { return lm_; }
  const Hotwords& hotwords() const { return hotwords_; }
  // In order of their tokens.
  Range<Branch> branches(int32_t state) const { return branches_[state]; }
  bool has_branch(int32_t state, int32_t token) const;
  // Whether the tokens that the state lacks take their branches of kUnknown.
  bool can_stray(int32_t state) const { return is_open_ && state >= kPrefixes; }
  // What `branch` spells after the word that it ends. It leaves kAfterWord, and has no token.
  const Branch& onward(const Branch& branch) const { return rests_[branch.rest]; }
  Range<Ending> endings(int32_t state) const { return endings_[state]; }
  const Promise& promise(int32_t state) const { return promises_[state]; }
  const Letters& letters(const Branch& branch) const { return letters_[branch.letters]; }
  // The new letters of a prefix and of `branch` after it.
  int32_t new_letters(int32_t state, const Branch& branch) const;
  double letter_log_prob() const { return letter_log_prob_; }
  // The most that the language model gives an unknown word; -inf if there are none.
  double best_unknown() const { return best_unknown_; }
  // The weight of ending the sentence in a boundary state, or of leaving it but by silence.
  double leaving(int32_t state) const {
    return state == kStart || state == kAfterWord ? no_silence_ : 0;
  }

 private:
  void add_words(const Vocabulary& vocabulary, bool two_trees);
  void add_branches(const Vocabulary& vocabulary, bool two_trees);
  int32_t add_letters(const std::vector<int32_t>& symbols);
  void complete(Branch& branch, int32_t from) const;
  void offer(Promise& promise, const Ending& ending, double log_prob) const;

  LanguageModel lm_;
  Hotwords hotwords_;
  double no_silence_;
  bool is_open_;
  double letter_log_prob_;
  double best_unknown_;
  Trie tree_{kPrefixes};
  Lists<Branch> branches_;
  std::vector<Branch> rests_;
  Lists<Ending> endings_;
  std::vector<Promise> promises_;
  std::vector<Letters> letters_{1};
  std::vector<int32_t> new_letters_;  // of each prefix; only a hotword's has any
};

}  // namespace asrloss::decoding
