#include "decoding/beam_search.h"

#include <algorithm>

#include "fsa/interrupt.h"

namespace asrloss::decoding {
namespace {

// When `max_active` cuts closer than the beam, the next frame's beam is this much wider than the
// cut.
constexpr double kBeamSlack = 0.5;
// If scores only added up, the state of rank r and its branch of rank k could be among the best M
// only if r k <= M. As they also depend on each other, a state tries this many times M / r
// branches, or all if it has few. So a frame costs M log M, however many tokens there are.
constexpr double kQuotaSlack = 2;
constexpr int64_t kFewBranches = 64;
// Tokens from here on share one bound, so that a graph's large ids need no table.
constexpr int32_t kMostPeaks = 1 << 20;

}  // namespace

BeamSearch::BeamSearch(const Moves& moves, const WordScorer& scorer, const SearchOptions& options,
                       Trace& trace)
    : moves_(moves), scorer_(scorer), tree_(scorer.tree()), options_(options), trace_(trace) {
  const int32_t last = moves.onsets().empty() ? 0 : moves.onsets().back().token;
  peaks_.assign(std::min(last, kMostPeaks) + 1, kImpossible);
}

bool BeamSearch::can_end(Place place) const {
  return WordTree::is_boundary(place.prefix) && moves_.ending(place.node) > kImpossible;
}

void BeamSearch::advance(const Frontier& now, const Frame& frame, Frontier& next) {
  frame_ = frame;
  next_ = &next;
  next.clear();
  ranked_.clear();
  Ranked ender{kImpossible, kNone};
  double top = kImpossible;
  for (size_t i = 0; i < now.states.size(); ++i) {
    const Place place = now.states[i].place;
    const double outlook =
        now.histories[now.states[i].best].score + scorer_.look_ahead(place.prefix, place.context);
    ranked_.push_back({outlook, static_cast<int32_t>(i)});
    if (outlook > top) top = std::max(top, outlook - scorer_.unearned(place.prefix, place.context));
    if (ranked_.back() < ender && can_end(place)) ender = ranked_.back();
  }
  best_ = kImpossible;
  beam_ = width_ = -kImpossible;
  if (frame.kind != Frame::kEnd) prune(top);
  if (frame.kind == Frame::kLast) width_ = beam_;
  std::sort(ranked_.begin(), ranked_.end());
  find_peaks();
  const auto most = static_cast<double>(std::max<int64_t>(options_.max_active, options_.nbest));
  for (size_t rank = 0; rank < ranked_.size(); ++rank) {
    leave(now, ranked_[rank].index);
    quota_ = (kQuotaSlack * frame.widening * most + kFewBranches) / static_cast<double>(rank + 1);
    if (frame.kind != Frame::kEnd || moves_.has_frameless_tokens()) {
      expand(source_, 0, true);
    } else {
      stay(source_, 0);
    }
  }
  // One state that can end always lives on, in case the speech stops within a word.
  if (ender.index != kNone) {
    leave(now, ender.index);
    width_ = -kImpossible;
    stay(source_, 0);
  }
}

void BeamSearch::prune(double top) {
  const size_t count = ranked_.size();
  beam_ = width_ = options_.beam * frame_.widening;
  const auto is_out = [&](const Ranked& ranked) { return ranked.outlook < top - beam_; };
  ranked_.erase(std::remove_if(ranked_.begin(), ranked_.end(), is_out), ranked_.end());
  const int64_t most = options_.max_active * frame_.widening;
  if (static_cast<int64_t>(ranked_.size()) > most) {
    const auto cut = ranked_.begin() + most;
    std::nth_element(ranked_.begin(), cut, ranked_.end());
    width_ = std::min(beam_, std::max(top - cut->outlook, 0.0) + kBeamSlack);
    ranked_.erase(cut, ranked_.end());
  }
  has_pruned_ |= ranked_.size() < count;
}

void BeamSearch::find_peaks() {
  const std::vector<double>& emissions = *frame_.emissions;
  best_emission_ = *std::max_element(emissions.begin(), emissions.end());
  best_peak_ = kImpossible;
  int32_t last = kNone;
  for (const auto& [token, slot, weight] : moves_.onsets()) {
    const double value = weight + (slot == kNone ? best_emission_ : emissions[slot]);
    const int32_t place = std::min(token, kMostPeaks);
    peaks_[place] = place == last ? std::max(peaks_[place], value) : value;
    best_peak_ = std::max(best_peak_, value);
    last = place;
  }
  if (!best_branches_.empty()) best_branches_.clear();
}

double BeamSearch::peak(int32_t token) const {
  const auto place = static_cast<size_t>(std::min(token, kMostPeaks));
  return place < peaks_.size() ? peaks_[place] : kImpossible;
}

// The state's branches by their outlook on this frame, in any context. Tokens far outside the beam
// are not worth sorting.
const std::vector<BeamSearch::Ranked>& BeamSearch::best_branches(int32_t state) {
  const auto [entry, is_new] = best_branches_.try_emplace(state);
  std::vector<Ranked>& order = entry->second;
  if (!is_new) return order;
  const Range<Branch> branches = tree_.branches(state);
  for (const Branch& branch : branches) {
    const double own = peak(branch.token);
    if (own < best_peak_ - 2 * beam_ - scorer_.most()) continue;
    const double words = WordTree::is_boundary(branch.state) ? 0 : scorer_.guess(branch);
    const double outlook = own + scorer_.gain(branch) + words;
    if (outlook > kImpossible) {
      order.push_back({outlook, static_cast<int32_t>(&branch - branches.first)});
    }
  }
  std::sort(order.begin(), order.end());
  return order;
}

// The frame that led to a state joins the trace only now, so a pruned state leaves none of it.
void BeamSearch::leave(const Frontier& now, int32_t state) {
  source_ = now.states[state].place;
  histories_.clear();
  for (int32_t at = now.states[state].best; at != kNone; at = now.histories[at].next) {
    histories_.push_back(now.histories[at]);
    if (frame_.index == 0) continue;
    const int32_t slot = moves_.slot(source_.node);
    const int32_t column = moves_.columns()[slot];
    int32_t& step = histories_.back().step;
    step = trace_.add(step,
                      {nullptr, nullptr, frame_.index - 1, column, kNone, (*frame_.heard)[slot]});
  }
  source_score_ = histories_[0].score;
}

// In what follows, `gain` is what the tokens in `pending_` have added to the histories of
// `source_`, and `place` is where they have led.
void BeamSearch::expand(Place place, double gain, bool may_leave_boundary) {
  stay(place, gain);
  begin_tokens(place, place.prefix, gain, scorer_.most());
  if (tree_.can_stray(place.prefix)) {
    begin_tokens(place, WordTree::kUnknown, gain, scorer_.most_unknown());
  }
  // A word of one token could merge for ever, so one boundary is crossed at most. So could an
  // unknown word, which has no need to.
  const bool at_boundary = WordTree::is_boundary(place.prefix);
  if (moves_.repeats() != Repeats::kMerged || (at_boundary && !may_leave_boundary)) return;
  for (const Branch& branch : tree_.branches(place.prefix)) {
    if (branch.token != moves_.token(place.node) || branch.rest != kNone) continue;
    if (branch.state == WordTree::kUnknown) continue;
    follow(
        {place.node, branch.state, place.context}, branch, gain, kNone, best_emission_,
        [&](Place to, double sum, double) { expand(to, sum, may_leave_boundary && !at_boundary); });
  }
}

void BeamSearch::stay(Place place, double gain) {
  const double ahead = scorer_.look_ahead(place.prefix, place.context);
  for (const Moves::Move& move : moves_.stays(place.node)) {
    emit({move.node, place.prefix, place.context}, gain + move.weight, ahead);
  }
}

// Takes the branches of `state`, which add `most` at best. If that is not the place's own, they are
// only for the tokens that the place lacks.
void BeamSearch::begin_tokens(Place place, int32_t state, double gain, double most) {
  const Range<Moves::Move> departures = moves_.departures(place.node);
  double reach = kImpossible;
  for (const Moves::Move& departure : departures) reach = std::max(reach, departure.weight);
  reach += source_score_ + gain + most;
  poll_interrupt();
  if (is_hopeless(reach + best_peak_)) return;

  // Whether the branch counts against the quota, as all do that could be taken.
  const auto take = [&](const Branch& branch) {
    if (is_hopeless(reach + peak(branch.token))) return true;
    const bool strays = state != place.prefix;
    if (strays && tree_.has_branch(place.prefix, branch.token)) return false;
    const double sum = strays ? gain + scorer_.stray(place.prefix, branch) : gain;
    bool is_taken = false;
    for (const Moves::Move& departure : departures) {
      for (const Moves::Move& move : moves_.beginning(departure.node, branch.token)) {
        if (moves_.repeats() == Repeats::kApart && move.node == source_.node) continue;
        begin_token({move.node, branch.state, place.context}, branch,
                    sum + departure.weight + move.weight);
        is_taken = true;
      }
    }
    return is_taken;
  };
  const Range<Branch> branches = tree_.branches(state);
  poll_interrupt(options_.nbest * branches.size());
  if (branches.size() <= kFewBranches || static_cast<double>(branches.size()) <= quota_ ||
      frame_.kind == Frame::kEnd) {
    for (const Branch& branch : branches) take(branch);
    return;
  }
  has_pruned_ = true;
  double left = quota_;
  for (const Ranked& ranked : best_branches(state)) {
    if (take(branches.first[ranked.index]) && --left <= 0) break;
  }
}

// As a call of its own, it slows the search by a seventh.
[[gnu::always_inline]] inline void BeamSearch::begin_token(Place place, const Branch& branch,
                                                           double gain) {
  if (branch.rest != kNone) return cross_words(place, branch, gain);
  const int32_t slot = moves_.slot(place.node);
  if (slot == kNone) {
    return follow(place, branch, gain, frame_.index, best_emission_,
                  [&](Place to, double sum, double) { expand(to, sum, false); });
  }
  follow(place, branch, gain, frame_.index, (*frame_.emissions)[slot],
         [&](Place to, double sum, double ahead) { emit(to, sum, ahead); });
}

// A token that ends a word and goes on.
[[gnu::noinline]] void BeamSearch::cross_words(Place place, const Branch& branch, double gain) {
  const Branch& rest = tree_.onward(branch);
  follow(place, branch, gain, frame_.index, best_emission_, [&](Place to, double sum, double) {
    begin_token({to.node, rest.state, to.context}, rest, sum);
  });
}

// Calls `arrive(place, gain, look-ahead)` for the longer words that `branch` goes on to, and for
// each word that it ends, unless they are hopeless even with `emission` to come.
template <class Arrive>
void BeamSearch::follow(Place place, const Branch& branch, double gain, int32_t frame,
                        double emission, const Arrive& arrive) {
  gain += scorer_.gain(branch);
  const double reached = source_score_ + gain + emission;
  const double ahead = scorer_.look_ahead(branch.state, branch.longer, place.context);
  if (!is_hopeless(reached + ahead)) {
    pending_.push_back({&branch, nullptr, frame});
    arrive(place, gain, ahead);
    pending_.pop_back();
  }
  if (is_hopeless(reached + scorer_.promised(branch.ending))) return;
  for (const WordTree::Ending& ending : tree_.endings(branch.state)) {
    const auto [added, context] = scorer_.end_word(place.context, ending);
    if (added == kImpossible) continue;
    pending_.push_back({&branch, &ending, frame});
    arrive({place.node, WordTree::kAfterWord, context}, gain + added,
           scorer_.look_ahead(WordTree::kAfterWord, context));
    pending_.pop_back();
  }
}

bool BeamSearch::is_hopeless(double outlook) {
  if (!(outlook > kImpossible)) return true;  // NaN too, should a sum have overflowed
  const bool is_out = outlook < best_ - width_;
  has_pruned_ |= is_out;
  return is_out;
}

// Reads the frame in `place`, and offers the histories to its state.
void BeamSearch::emit(Place place, double gain, double ahead) {
  gain += (*frame_.emissions)[moves_.slot(place.node)];
  ahead += gain;
  const double outlook = source_score_ + ahead;
  if (is_hopeless(outlook)) return;
  // At the last frame, a state that cannot end must not crowd out those that can.
  if (frame_.kind == Frame::kLast && !can_end(place)) {
    if (!moves_.has_frameless_tokens()) return;
  } else if (outlook > best_) {
    best_ = std::max(best_, outlook - scorer_.unearned(place.prefix, place.context));
  }

  const int32_t state = next_->find(place);
  for (History history : histories_) {
    if (history.score + ahead < std::min(outlook, best_ - beam_)) break;
    history.score += gain;
    if (history.score < next_->states[state].floor) break;
    history.num_tokens += static_cast<int32_t>(pending_.size());
    for (const Trace::Step& step : pending_) {
      history.words = scorer_.hash(history.words, *step.branch, step.ending);
    }
    const int32_t added = next_->offer(state, history);
    if (added == kNone) continue;
    int32_t& last = next_->histories[added].step;
    for (const Trace::Step& step : pending_) last = trace_.add(last, step);
  }
}

}  // namespace asrloss::decoding
