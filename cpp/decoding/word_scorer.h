// What words add to a path's score, and what a search may hope that they will: the part that the
// search of a graph and that of a transducer share.
#pragma once

#include <algorithm>
#include <cstdint>

#include "decoding/path.h"
#include "decoding/word_tree.h"
#include "fsa/hash.h"

namespace asrloss::decoding {

struct SearchOptions {
  double lm_weight;
  double word_penalty;
  double unknown_penalty;
  double beam;
  int64_t max_active;
  int32_t nbest;
};

// All that bears on the scores of the words to come.
struct Context {
  int32_t lm;
  int32_t hotwords;
};

class WordScorer {
 public:
  struct Step {
    double gain;
    Context context;
  };

  WordScorer(const WordTree& tree, const SearchOptions& options)
      : tree_(tree),
        lm_weight_(options.lm_weight),
        word_penalty_(options.word_penalty),
        unknown_penalty_(options.unknown_penalty) {}

  const WordTree& tree() const { return tree_; }
  Context start() const { return {tree_.lm().start(), tree_.hotwords().start()}; }

  // What a branch adds, whatever word it is a part of.
  double gain(const WordTree::Branch& branch) const {
    return branch.weight + spelling(branch.new_letters);
  }
  // What a branch of kUnknown adds to that, if a prefix takes it. Their sum is never above 0.
  double stray(int32_t prefix, const WordTree::Branch& branch) const {
    return spelling(tree_.new_letters(prefix, branch) - branch.new_letters);
  }
  // The lexicon's part of what a word adds.
  double own(const WordTree::Ending& ending) const {
    return ending.is_unknown() ? spelling(ending.letters) - unknown_penalty_ : ending.weight;
  }

  Step end_word(Context context, const WordTree::Ending& ending) const {
    const auto [log_prob, lm] = tree_.lm().step(context.lm, ending.lm_symbol);
    const auto [bonus, hotwords] = tree_.hotwords().step(context.hotwords, ending.word);
    return {word(log_prob) + own(ending) + bonus, {lm, hotwords}};
  }

  double end_sentence(int32_t prefix, Context context) const {
    const double log_prob = tree_.lm().finish(context.lm);
    if (!WordTree::is_boundary(prefix) || log_prob == kImpossible) return kImpossible;
    return tree_.leaving(prefix) + lm_weight_ * log_prob +
           tree_.hotwords().finish(context.hotwords);
  }

  // The hash of a hypothesis's words, after a branch and the word that it ends, if any.
  uint64_t hash(uint64_t words, const WordTree::Branch& branch,
                const WordTree::Ending* ending) const {
    const WordTree::Letters& letters = tree_.letters(branch);
    words = words * letters.factor + letters.sum;
    return ending == nullptr ? words : scramble(words + 2 + ending->word);
  }

  double promised(const WordTree::Promise& promise) const {
    const double known = word(promise.lm) + promise.weight;
    return std::max(known, word(promise.unknown) - unknown_penalty_) + promise.credit;
  }

  double look_ahead(int32_t prefix, const WordTree::Promise& promise, Context context) const {
    const double credit = tree_.hotwords().credit(context.hotwords);
    return WordTree::is_boundary(prefix) ? credit : credit + promised(promise);
  }
  double look_ahead(int32_t prefix, Context context) const {
    return look_ahead(prefix, tree_.promise(prefix), context);
  }

  // The same for the best of a branch's words, whether they end with it or go on.
  double guess(const WordTree::Branch& branch) const {
    double best = promised(branch.longer);
    for (const WordTree::Ending& ending : tree_.endings(branch.state)) {
      best = std::max(best, word(tree_.lm().guess(ending.lm_symbol)) + own(ending));
    }
    return best;
  }

  // The part of a state's outlook that hotwords may yet fail to earn: the credit for unfinished
  // ones, and the bonus of one that may be only the start of a longer word. It keeps the state
  // alive, but the beam is measured without it, so a match that breaks off has pruned nothing.
  double unearned(int32_t prefix, Context context) const {
    const Hotwords& hotwords = tree_.hotwords();
    const double credit = hotwords.credit(context.hotwords);
    if (!WordTree::is_boundary(prefix)) return credit + tree_.promise(prefix).credit;
    if (prefix == WordTree::kSeparated) return credit;
    return credit + std::max(0.0, hotwords.bonus(context.hotwords));
  }

  // The most that a branch and the look-ahead after it add; and the same in an unknown word.
  double most() const {
    return std::max(std::max(0.0, -word_penalty_) + tree_.hotwords().most(), most_unknown());
  }
  double most_unknown() const {
    return word(tree_.best_unknown()) - unknown_penalty_ + tree_.hotwords().most();
  }

  double lm_weight() const { return lm_weight_; }
  double word_penalty() const { return word_penalty_; }

 private:
  // The impossible stays so at an lm_weight of 0.
  double word(double lm) const { return lm == kImpossible ? lm : lm_weight_ * lm - word_penalty_; }
  double spelling(int32_t letters) const { return lm_weight_ * tree_.letter_log_prob() * letters; }

  const WordTree& tree_;
  double lm_weight_;
  double word_penalty_;
  double unknown_penalty_;
};

}  // namespace asrloss::decoding
