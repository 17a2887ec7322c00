#include "decoding/trace.h"

#include <algorithm>
#include <stdexcept>

namespace asrloss::decoding {

int32_t Trace::add(int32_t previous, Step step) {
  if (steps_.size() >= size_t{1} << 30) {
    throw std::invalid_argument("the search is too large; lower beam, max_active or nbest");
  }
  step.previous = previous;
  steps_.push_back(step);
  return static_cast<int32_t>(steps_.size()) - 1;
}

void Trace::collect(std::initializer_list<std::vector<History>*> histories) {
  if (!is_crowded()) return;
  std::vector<int32_t> places(steps_.size(), kNone);
  for (const std::vector<History>* list : histories) {
    for (const History& history : *list) {
      int32_t at = history.step;
      for (; at != kNone && places[at] == kNone; at = steps_[at].previous) places[at] = 0;
    }
  }
  const auto moved = [&](int32_t at) { return at == kNone ? kNone : places[at]; };
  int32_t kept = 0;
  for (size_t at = 0; at < steps_.size(); ++at) {
    if (places[at] == kNone) continue;
    places[at] = kept;
    steps_[kept] = steps_[at];
    steps_[kept].previous = moved(steps_[at].previous);
    ++kept;
  }
  steps_.resize(kept);
  for (int32_t& at : leader_) at = places[at];
  shorten_leader(std::find(leader_.begin(), leader_.end(), kNone) - leader_.begin());
  size_t roots = 0;
  for (std::vector<History>* list : histories) {
    for (History& history : *list) history.step = moved(history.step);
    roots += list->size();
  }
  limit_ = std::max(kLeastLimit, 2 * steps_.size() + roots);
}

std::vector<const Trace::Step*> Trace::steps(const History& history) const {
  std::vector<const Step*> found;
  for (int32_t at = history.step; at != kNone; at = steps_[at].previous) {
    found.push_back(&steps_[at]);
  }
  std::reverse(found.begin(), found.end());
  return found;
}

void Trace::shorten_leader(size_t steps) {
  leader_.resize(steps);
  while (!tokens_.empty() && static_cast<size_t>(tokens_.back()) >= steps) tokens_.pop_back();
}

int32_t Trace::lead(const History& history) {
  std::vector<int32_t> later;
  size_t shared = leader_.size();
  for (int32_t at = history.step;; at = steps_[at].previous) {
    while (shared > 0 && leader_[shared - 1] > at) --shared;
    if (at == kNone || (shared > 0 && leader_[shared - 1] == at)) break;
    later.push_back(at);
  }
  shorten_leader(shared);
  // A token that crosses words has several steps, and may share only the first.
  const auto same = static_cast<int32_t>(tokens_.size()) - (tokens_.empty() ? 0 : 1);
  for (auto at = later.rbegin(); at != later.rend(); ++at) {
    const WordTree::Branch* branch = steps_[*at].branch;
    if (branch != nullptr && branch->token != kNone) {
      tokens_.push_back(static_cast<int32_t>(leader_.size()));
    }
    leader_.push_back(*at);
  }
  return same;
}

std::vector<const Trace::Step*> Trace::leading(int32_t start) const {
  std::vector<const Step*> found;
  for (auto token = static_cast<size_t>(start); token < tokens_.size(); ++token) {
    size_t at = tokens_[token];
    do {
      found.push_back(&steps_[leader_[at++]]);
    } while (at < leader_.size() && steps_[leader_[at]].branch != nullptr &&
             steps_[leader_[at]].branch->token == kNone);
  }
  return found;
}

Sentence Trace::spell(const std::vector<const Step*>& steps) {
  Sentence sentence;
  Path& path = sentence.path;
  for (const Step* step : steps) {
    if (step->branch == nullptr) continue;
    if (step->branch->token != kNone) {
      path.tokens.push_back(step->branch->token);
      const bool is_merged = step->frame == kNone && !path.starts.empty();
      path.starts.push_back(is_merged ? path.starts.back() : step->frame);
    }
    const auto place = static_cast<int32_t>(path.tokens.size()) - 1;
    const bool is_between = sentence.firsts.size() == sentence.lasts.size();
    if (is_between && !WordTree::is_boundary(step->branch->state)) sentence.firsts.push_back(place);
    if (step->ending == nullptr) continue;
    sentence.words.push_back(step->ending->word);
    sentence.lasts.push_back(place + 1);
  }
  return sentence;
}

Sentence Trace::read(const std::vector<const Step*>& steps, double score,
                     const WordScorer& scorer) {
  const WordTree& tree = scorer.tree();
  Sentence sentence = spell(steps);
  sentence.path.score = score;
  Context context = scorer.start();
  int32_t state = WordTree::kStart;
  for (const Step* step : steps) {
    if (step->branch == nullptr) continue;
    sentence.lexicon += scorer.gain(*step->branch);
    if (step->branch->state == WordTree::kUnknown && tree.can_stray(state)) {
      sentence.lexicon += scorer.stray(state, *step->branch);
    }
    state = step->branch->state;
    if (step->ending == nullptr) continue;
    const LanguageModel::Step read = tree.lm().step(context.lm, step->ending->lm_symbol);
    const Hotwords::Step matched = tree.hotwords().step(context.hotwords, step->ending->word);
    sentence.lexicon += scorer.own(*step->ending);
    sentence.lm += read.log_prob;
    sentence.hotwords += matched.bonus;
    context = {read.context, matched.state};
    state = WordTree::kAfterWord;
  }
  sentence.lexicon += tree.leaving(state);
  sentence.lm += tree.lm().finish(context.lm);
  sentence.hotwords += tree.hotwords().finish(context.hotwords);
  sentence.added = sentence.lexicon + scorer.lm_weight() * sentence.lm + sentence.hotwords -
                   scorer.word_penalty() * static_cast<double>(sentence.words.size());
  return sentence;
}

}  // namespace asrloss::decoding
