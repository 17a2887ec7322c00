#include "decoding/transducer_search.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "fsa/hash.h"
#include "fsa/interrupt.h"
#include "fsa/log_add.h"

namespace asrloss::decoding {
namespace {

struct Hypothesis {
  History history;  // its score sums over the alignments, and its step ends the best one
  double best;      // the score of that alignment
  double ahead;     // the look-ahead of its prefix and its hotwords
  uint64_t id;      // a hash of its way through the word tree
  int32_t prefix;
  Context context;
  int32_t slot;
  int32_t unread;  // a token that the predictor has yet to read after `slot`, or kNone
  int32_t row;     // in the joiner's answer

  double outlook() const { return history.score + ahead; }
};

// Hypotheses that have come equally far.
struct Beam {
  std::vector<Hypothesis> members;
  std::unordered_map<uint64_t, int32_t> by_id;
  double floor = kImpossible;  // a lower outlook would be pruned
};

uint64_t with_choice(uint64_t id, const void* choice) {
  return scramble(id + std::hash<const void*>()(choice));
}

}  // namespace

class UtteranceSearch {
 public:
  UtteranceSearch(const WordTree& tree, const Transducer& model, const PredictorStates& states,
                  SearchOptions options, int32_t frames)
      : tree_(tree),
        scorer_(tree, options),
        model_(model),
        states_(states),
        options_(options),
        frames_(frames),
        seen_(options.nbest) {
    active_.push_back(
        {{0, 0, 0, kNone, kNone}, 0, 0, 0, WordTree::kStart, scorer_.start(), 0, kNone, kNone});
  }

  bool is_done() const { return frame_ == frames_; }
  int32_t frame() const { return frame_; }
  std::vector<Hypothesis>& active() { return active_; }

  template <class Visit>
  void for_each_hypothesis(const Visit& visit) {
    std::for_each(active_.begin(), active_.end(), visit);
    for (auto& [frame, beam] : later_)
      std::for_each(beam.members.begin(), beam.members.end(), visit);
  }

  void advance(const double* log_probs, int64_t width) {
    again_ = {};
    if (model_.is_greedy) {
      take_best(active_[0], log_probs + active_[0].row * width);
    } else {
      // Blanks go first: they fill the later beams, whose floors then refuse most tokens at sight.
      for (const Hypothesis& each : active_) take_blanks(each, log_probs + each.row * width);
      again_.floor = -kImpossible;
      for (auto& [frame, beam] : later_) {
        prune(beam);
        again_.floor = std::min(again_.floor, beam.floor);
      }
      if (later_.empty()) again_.floor = kImpossible;
      for (size_t i = 0; may_emit() && i < active_.size(); ++i) {
        take_tokens(active_[i], log_probs + active_[i].row * width);
      }
      prune(again_);
    }
    active_ = std::move(again_.members);
    ++symbols_;
    while (active_.empty() && !is_done()) next_frame();
    collect();
  }

  std::vector<Emissions> finish() const {
    std::vector<History> ends;
    for (const Hypothesis& each : active_) {
      if (!can_end(each)) continue;
      ends.push_back(each.history);
      ends.back().score += scorer_.end_sentence(each.prefix, each.context);
      if (ends.back().score == kImpossible && !model_.is_greedy) ends.pop_back();
    }
    std::stable_sort(ends.begin(), ends.end(), std::mem_fn(&History::beats));
    std::vector<Emissions> found;
    std::unordered_set<uint64_t> sentences;
    for (size_t i = 0; i < ends.size() && static_cast<int32_t>(found.size()) < options_.nbest;
         ++i) {
      if (sentences.insert(ends[i].words).second) found.push_back(read(ends[i]));
    }
    return found;
  }

 private:
  struct Jump {
    int32_t frames;
    double log_prob;
  };

  bool may_emit() const { return symbols_ < model_.max_symbols; }

  // A lexicon may have tokens that the model lacks.
  bool is_token(int32_t id) const { return id < model_.labels && id != model_.blank; }

  bool can_end(const Hypothesis& each) const {
    return WordTree::is_boundary(each.prefix) && tree_.lm().finish(each.context.lm) > kImpossible;
  }

  // Leaves in `jumps_` how far a blank or a token may move from this frame.
  void list_jumps(const double* row, bool is_blank) {
    jumps_.clear();
    if (model_.durations.empty()) jumps_.push_back({is_blank || model_.is_modified ? 1 : 0, 0});
    // A path ends with a blank on the last frame. Greedy search cannot plan for that, and stops.
    const int32_t room = frames_ - frame_ - (is_blank ? 0 : 1);
    for (size_t d = 0; d < model_.durations.size(); ++d) {
      const int32_t frames = model_.durations[d];
      if ((is_blank && frames == 0) || (frames > room && !model_.is_greedy)) continue;
      jumps_.push_back({std::min(frames, frames_ - frame_), row[model_.labels + d]});
    }
    if (!model_.is_greedy) return;
    const auto is_less = [](Jump a, Jump b) { return a.log_prob < b.log_prob; };
    jumps_ = {*std::max_element(jumps_.begin(), jumps_.end(), is_less)};
  }

  void take_best(const Hypothesis& from, const double* row) {
    const WordTree::Branch* best = nullptr;
    int32_t label = model_.blank;
    for (const WordTree::Branch& branch : tree_.branches(from.prefix)) {
      if (!is_token(branch.token) || !may_emit()) continue;
      const bool wins = row[branch.token] > row[label] ||
                        (row[branch.token] == row[label] && branch.token < label);
      if (wins) {
        best = &branch;
        label = branch.token;
      }
    }
    if (best == nullptr) return take_blanks(from, row);
    list_jumps(row, false);
    take_token(from, *best, row[label], 0);
  }

  void take_blanks(const Hypothesis& from, const double* row) {
    list_jumps(row, true);
    pending_ = {{nullptr, nullptr, frame_}};
    jump(from, row[model_.blank]);
    pending_.clear();
  }

  void take_tokens(const Hypothesis& from, const double* row) {
    poll_interrupt(tree_.branches(from.prefix).size());
    list_jumps(row, false);
    for (const WordTree::Branch& branch : tree_.branches(from.prefix)) {
      if (is_token(branch.token)) take_token(from, branch, row[branch.token], 0);
    }
    if (!tree_.can_stray(from.prefix)) return;
    const double most = from.history.score + scorer_.most_unknown();
    for (const WordTree::Branch& branch : tree_.branches(WordTree::kUnknown)) {
      if (!is_token(branch.token) || most + row[branch.token] < again_.floor) continue;
      if (!tree_.has_branch(from.prefix, branch.token)) {
        take_token(from, branch, row[branch.token], scorer_.stray(from.prefix, branch));
      }
    }
  }

  void take_token(Hypothesis from, const WordTree::Branch& branch, double log_prob, double gain) {
    from.unread = branch.token;
    ++from.history.num_tokens;
    follow(from, branch, log_prob, gain + log_prob);
  }

  // Goes on to the longer words of `branch`, and to each word that it ends. `gain` is what the
  // token has added so far.
  void follow(Hypothesis to, const WordTree::Branch& branch, double log_prob, double gain) {
    gain += scorer_.gain(branch);
    const double reached = to.history.score + gain;
    to.prefix = branch.state;
    to.ahead = scorer_.look_ahead(branch.state, branch.longer, to.context);
    const bool goes_on = to.ahead > kImpossible && reached + to.ahead >= again_.floor;
    const bool may_end = !(reached + scorer_.promised(branch.ending) < again_.floor);
    if (!goes_on && !may_end) return;
    to.id = with_choice(to.id, &branch);
    pending_.push_back({&branch, nullptr, frame_, kNone, kNone, log_prob});
    const uint64_t words = to.history.words;
    to.history.words = scorer_.hash(words, branch, nullptr);
    if (goes_on) jump(to, gain);
    for (const WordTree::Ending& ending : tree_.endings(branch.state)) {
      const auto [added, context] = scorer_.end_word(to.context, ending);
      if (added == kImpossible) continue;
      Hypothesis after = to;
      after.history.words = scorer_.hash(words, branch, &ending);
      after.id = with_choice(to.id, &ending);
      after.prefix = WordTree::kAfterWord;
      after.context = context;
      after.ahead = scorer_.look_ahead(after.prefix, context);
      pending_.back().ending = &ending;
      const double sum = gain + added;
      if (branch.rest == kNone) {
        jump(after, sum);
      } else {
        follow(after, tree_.onward(branch), log_prob, sum);
      }
    }
    pending_.pop_back();
  }

  // Offers a hypothesis, whose last steps are in `pending_`, to the beam of each of `jumps_`.
  void jump(const Hypothesis& from, double gain) {
    for (const auto [frames, log_prob] : jumps_) {
      Hypothesis to = from;
      to.history.score += gain + log_prob;
      to.best += gain + log_prob;
      if (!(to.history.score > kImpossible) && !model_.is_greedy) continue;
      if (frame_ + frames == frames_ && !can_end(to)) continue;
      Beam& beam = frames == 0 ? again_ : later_[frame_ + frames];
      // No blank is refused, since the last hypothesis that can end may be among them.
      if (to.unread != kNone && to.outlook() < beam.floor) continue;

      const auto [entry, is_new] =
          beam.by_id.try_emplace(to.id, static_cast<int32_t>(beam.members.size()));
      if (is_new) beam.members.push_back(to);
      Hypothesis& kept = beam.members[entry->second];
      if (!is_new) kept.history.score = log_add(kept.history.score, to.history.score);
      if (!is_new && to.best <= kept.best) continue;
      kept.best = to.best;
      kept.history.step = to.history.step;
      for (Trace::Step step : pending_) {
        step.column = frames;
        kept.history.step = trace_.add(kept.history.step, step);
      }
    }
  }

  // One hypothesis that can end always lives on, in case the speech stops within a word.
  void prune(Beam& beam) {
    std::vector<Hypothesis>& members = beam.members;
    if (members.empty()) return;
    std::stable_sort(members.begin(), members.end(), [](const Hypothesis& a, const Hypothesis& b) {
      return a.outlook() > b.outlook();
    });
    for (const Hypothesis& each : members) {
      const double earned = each.outlook() - scorer_.unearned(each.prefix, each.context);
      beam.floor = std::max(beam.floor, earned - options_.beam);
    }
    const int64_t most = std::max<int64_t>(options_.max_active, options_.nbest);
    const bool is_full = static_cast<int64_t>(members.size()) >= most;
    bool has_ender = &beam == &again_;
    int32_t count = 0;
    seen_.clear();
    beam.by_id.clear();
    for (size_t i = 0; i < members.size(); ++i) {
      const Hypothesis& each = members[i];
      const bool is_out = count >= most || each.outlook() < beam.floor;
      if (is_out && has_ender) break;
      if (is_out ? !can_end(each) : is_full && is_outdone(each)) continue;
      has_ender = has_ender || can_end(each);
      beam.by_id[each.id] = count;
      if (count + 1 == most) beam.floor = std::max(beam.floor, each.outlook());
      members[count++] = each;
    }
    members.resize(count);
  }

  // Whether `nbest` better hypotheses have the same futures. Those are the first to go when room is
  // short, or the beam would fill with variants of words long past.
  bool is_outdone(const Hypothesis& each) {
    const uint64_t key =
        each.unread == kNone ? states_.key(each.slot) : states_.key_after(each.slot, each.unread);
    const Place place{static_cast<int32_t>(key >> 33U), each.prefix, each.context};
    return seen_.offer(seen_.find(place), each.history) == kNone;
  }

  void next_frame() {
    symbols_ = 0;
    frame_ = frames_;
    if (later_.empty()) return;
    auto next = later_.extract(later_.begin());
    frame_ = next.key();
    if (!is_done() && !model_.is_greedy) prune(next.mapped());
    active_ = std::move(next.mapped().members);
  }

  void collect() {
    if (!trace_.is_crowded()) return;
    std::vector<History> histories;
    for_each_hypothesis([&](const Hypothesis& each) { histories.push_back(each.history); });
    trace_.collect({&histories});
    auto moved = histories.begin();
    for_each_hypothesis([&](Hypothesis& each) { each.history = *moved++; });
  }

  Emissions read(const History& history) const {
    const std::vector<const Trace::Step*> steps = trace_.steps(history);
    Emissions found{Trace::read(steps, history.score, scorer_), {}};
    std::vector<int32_t>& labels = found.sentence.path.labels;
    for (const Trace::Step* step : steps) {
      if (step->branch == nullptr) {
        labels.push_back(model_.blank);
      } else if (step->branch->token != kNone) {
        labels.push_back(step->branch->token);
        found.durations.push_back(step->column);
        found.sentence.heard.push_back(step->heard);
      }
    }
    return found;
  }

  const WordTree& tree_;
  const WordScorer scorer_;
  const Transducer& model_;
  const PredictorStates& states_;
  const SearchOptions options_;
  const int32_t frames_;
  int32_t frame_ = 0;
  int32_t symbols_ = 0;             // the tokens that the active hypotheses have on this frame
  std::vector<Hypothesis> active_;  // or when all is done, those that have read every frame
  Beam again_;                      // with one more token on this frame
  std::map<int32_t, Beam> later_;   // by frame
  Frontier seen_;
  Trace trace_;
  std::vector<Jump> jumps_;
  std::vector<Trace::Step> pending_;
};

TransducerSearch::TransducerSearch(const WordTree& tree, Transducer model, SearchOptions options,
                                   const std::vector<int32_t>& frames)
    : model_(std::move(model)), states_(model_.blank, model_.context_size) {
  const std::vector<int32_t>& durations = model_.durations;
  const auto [least, most] = std::minmax_element(durations.begin(), durations.end());
  if (!durations.empty() && (*least < 0 || *most == 0)) {
    throw std::invalid_argument("durations must not be negative, and one must be above 0");
  }
  if (model_.blank < 0 || model_.blank >= model_.labels) {
    throw std::invalid_argument("blank is " + std::to_string(model_.blank) +
                                ", but the joiner gives only " + std::to_string(model_.labels) +
                                " labels");
  }
  searches_.reserve(frames.size());
  for (const int32_t count : frames) searches_.emplace_back(tree, model_, states_, options, count);
}

TransducerSearch::~TransducerSearch() = default;

TransducerSearch::Question TransducerSearch::ask() {
  if (states_.is_crowded()) {
    std::vector<bool> is_used(states_.size());
    for (UtteranceSearch& search : searches_) {
      if (search.is_done()) continue;
      search.for_each_hypothesis([&](const Hypothesis& each) { is_used[each.slot] = true; });
    }
    states_.keep_only(is_used);
  }
  std::vector<PredictorStates::Reading> readings;
  std::unordered_map<int32_t, int32_t> rows;
  asked_.clear();
  for (size_t n = 0; n < searches_.size(); ++n) {
    if (searches_[n].is_done()) continue;
    rows.clear();
    for (Hypothesis& each : searches_[n].active()) {
      if (each.unread != kNone) each.slot = states_.after(each.slot, each.unread, readings);
      each.unread = kNone;
      const auto [entry, is_new] = rows.try_emplace(each.slot, static_cast<int32_t>(asked_.size()));
      if (is_new) asked_.push_back({static_cast<int64_t>(n), searches_[n].frame(), each.slot});
      each.row = entry->second;
    }
  }
  return {std::move(readings), asked_};
}

void TransducerSearch::advance(Range<double> log_probs) {
  const int64_t width = model_.labels + static_cast<int64_t>(model_.durations.size());
  if (asked_.empty() || log_probs.size() != width * static_cast<int64_t>(asked_.size())) {
    throw std::invalid_argument("the joiner's output does not match its input");
  }
  const double* nan =
      std::find_if(log_probs.begin(), log_probs.end(), [](double x) { return std::isnan(x); });
  if (nan != log_probs.end()) {
    const Node& node = asked_[(nan - log_probs.begin()) / width];
    throw std::invalid_argument("utterance " + std::to_string(node.utterance) +
                                ": the joiner gives NaN or +inf at frame " +
                                std::to_string(node.frame) + ", so it has no best path");
  }
  asked_.clear();
  for (UtteranceSearch& search : searches_) {
    if (!search.is_done()) search.advance(log_probs.data(), width);
  }
}

std::vector<std::vector<Emissions>> TransducerSearch::finish() const {
  std::vector<std::vector<Emissions>> found;
  found.reserve(searches_.size());
  for (const UtteranceSearch& search : searches_) found.push_back(search.finish());
  return found;
}

}  // namespace asrloss::decoding
