// A connected, arc-sorted graph with one path for each label sequence, at its old best score.
// Epsilon is a label like any other. The rows of the map along a path, put together, are the marks
// of the old best path. Arcs at -inf are dropped, and NaN and +inf are errors.
//
// This is Mohri's subset construction. A state of the result is a set of old states, each with the
// score and the marks that its best path still owes. An arc pays what all of them have in common.
//
// The sets need not be finite in number, and can be exponentially many. So steps are counted: one
// for each old arc followed and each mark moved. A step takes constant memory and logarithmic time,
// and it is an error to need more than `max_steps`.
#include <algorithm>
#include <cmath>
#include <functional>
#include <string>
#include <tuple>
#include <unordered_map>

#include "algorithms/algorithms.h"
#include "algorithms/sequences.h"
#include "fsa/hash.h"

namespace asrloss::algorithms {

namespace {

struct Member {
  int32_t state;
  int32_t owed_marks;
  double owed_score;
};

struct Move {
  int32_t arc;
  int32_t owed_marks;
  double score;
};

class Determinizer {
 public:
  Determinizer(const Graph& graph, const DeterminizeOptions& options, Output& out,
               std::vector<double>& out_scores)
      : graph_(graph),
        options_(options),
        out_(out),
        out_scores_(out_scores),
        useful_(useful_states(graph, options.scores)) {}

  void run() {
    if (graph_.empty() || !useful_[0]) {
      out_.finish(0);
      return;
    }
    set_ = {{0, Sequences::kEmpty, 0}};
    number_set();
    for (; source_ + 1 < narrow(first_.size()); ++source_) {
      collect_moves();
      for (size_t k = 0; k < moves_.size();) {
        const int32_t label = graph_[moves_[k].arc].label;
        set_.clear();
        for (; k < moves_.size() && graph_[moves_[k].arc].label == label; ++k) {
          const Move& move = moves_[k];
          const int32_t state = graph_[move.arc].destination;
          if (!set_.empty() && set_.back().state == state) continue;
          set_.push_back(
              {state, sequences_.append(move.owed_marks, options_.marks[move.arc]), move.score});
        }
        pay_score();
        pay_marks();
        out_.add_with_row({source_, label == kFinal ? 0 : number_set(), label});
      }
    }
    out_.finish(narrow(first_.size()));
  }

 private:
  // The moves of the present set, by label and destination, the best first.
  void collect_moves() {
    moves_.clear();
    for (size_t k = first_[source_]; k < first_[source_ + 1]; ++k) {
      const Member& member = members_[k];
      spend(graph_.end(member.state) - graph_.begin(member.state));
      for (int32_t i = graph_.begin(member.state); i < graph_.end(member.state); ++i) {
        const double score = member.owed_score + options_.scores[i];
        if (useful_[graph_[i].destination] && std::isfinite(score)) {
          moves_.push_back({i, member.owed_marks, score});
        }
      }
    }
    const auto key = [&](const Move& move) {
      const UnweightedArc& arc = graph_[move.arc];
      return std::make_tuple(rank_of(arc.label), arc.destination, -move.score, move.arc);
    };
    std::sort(moves_.begin(), moves_.end(),
              [&](const Move& x, const Move& y) { return key(x) < key(y); });
  }

  void pay_score() {
    double paid = set_[0].owed_score;
    for (const Member& member : set_) paid = std::max(paid, member.owed_score);
    if (options_.pushing == Semiring::kLog) {
      double sum = 0;
      for (const Member& member : set_) sum += std::exp(member.owed_score - paid);
      paid += std::log(sum);
    }
    for (Member& member : set_) member.owed_score -= paid;
    out_scores_.push_back(paid);
  }

  void pay_marks() {
    const int32_t front = sequences_.front(set_[0].owed_marks);
    const auto differs = [&](const Member& m) { return sequences_.front(m.owed_marks) != front; };
    if (front == kNoArc || std::any_of(set_.begin(), set_.end(), differs)) return;
    std::vector<int32_t> common;
    std::vector<int32_t> marks;
    sequences_.write(set_[0].owed_marks, common);
    for (const Member& member : set_) {
      marks.clear();
      sequences_.write(member.owed_marks, marks);
      spend(narrow(marks.size()));
      common.erase(std::mismatch(common.begin(), common.end(), marks.begin(), marks.end()).first,
                   common.end());
    }
    for (Member& member : set_) {
      marks.clear();
      sequences_.write(member.owed_marks, marks);
      member.owed_marks = Sequences::kEmpty;
      for (size_t k = common.size(); k < marks.size(); ++k) {
        member.owed_marks = sequences_.append(member.owed_marks, marks[k]);
      }
    }
    out_.map.insert(out_.map.end(), common.begin(), common.end());
  }

  // Adding 0 turns -0 into 0.
  double rounded(const Member& member) const {
    return std::nearbyint(member.owed_score / options_.resolution) + 0.0;
  }

  // The state that stands for `set_`, which is new if no equal set has been seen.
  int32_t number_set() {
    uint64_t hash = 0;
    for (const Member& member : set_) {
      hash = scramble(hash + pair_key(member.state, member.owed_marks)) +
             std::hash<double>{}(rounded(member));
    }
    const auto same = [&](const Member& x, const Member& y) {
      return x.state == y.state && x.owed_marks == y.owed_marks && rounded(x) == rounded(y);
    };
    for (auto [entry, end] = numbers_.equal_range(hash); entry != end; ++entry) {
      if (std::equal(set_.begin(), set_.end(), members_.data() + first_[entry->second],
                     members_.data() + first_[entry->second + 1], same)) {
        return entry->second;
      }
    }
    const int32_t number = narrow(first_.size()) - 1;
    numbers_.emplace(hash, number);
    members_.insert(members_.end(), set_.begin(), set_.end());
    first_.push_back(members_.size());
    return number;
  }

  void spend(int64_t steps) {
    poll_interrupt(steps);
    steps_ += steps;
    if (steps_ <= options_.max_steps) return;
    const size_t first = first_[source_];
    const size_t last = first_[source_ + 1] - 1;
    std::string where = std::to_string(members_[first].state);
    where = first == last ? "state " + where
                          : "states " + where + " and " + std::to_string(members_[last].state) +
                                ", which the same labels reach";
    graph_.fail(
        "determinize did not end within max_steps=" + std::to_string(options_.max_steps) +
        "; it had made " + std::to_string(first_.size() - 1) + " states and was at " + where +
        ". It cannot end if two such states have cycles with the same labels but different "
        "scores or attributes, or with scores that require grad. Otherwise raise max_steps");
  }

  const Graph& graph_;
  const DeterminizeOptions& options_;
  Output& out_;
  std::vector<double>& out_scores_;
  std::vector<bool> useful_;
  Sequences sequences_;
  std::vector<Member> members_;  // of all sets; set n has [first_[n], first_[n + 1])
  std::vector<size_t> first_{0};
  std::unordered_multimap<uint64_t, int32_t> numbers_;
  std::vector<Move> moves_;
  std::vector<Member> set_;
  int32_t source_ = 0;
  int64_t steps_ = 0;
};

}  // namespace

void determinize(const Graph& graph, const DeterminizeOptions& options, Output& out,
                 std::vector<double>& out_scores) {
  graph.check_scores(options.scores);
  Determinizer(graph, options, out, out_scores).run();
}

}  // namespace asrloss::algorithms
