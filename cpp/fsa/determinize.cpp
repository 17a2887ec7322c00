#include "fsa/determinize.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <stdexcept>
#include <tuple>

#include "fsa/interrupt.h"

namespace asrloss {
namespace {

// How many input states the output's states may hold in all, beyond a multiple of the input's.
constexpr int64_t kSpareMembers = int64_t{1} << 23;

// An input state, and how far it lies below the best state of its subset.
struct Member {
  int32_t state;
  double residual;

  // Residuals that differ only by rounding must not split a state.
  bool operator<(const Member& other) const {
    if (state != other.state) return state < other.state;
    return std::rint(residual * 0x1p40) < std::rint(other.residual * 0x1p40);
  }
};

using Subset = std::vector<Member>;  // sorted by state

void keep_best(Subset& subset, Member member) {
  const auto place = std::partition_point(subset.begin(), subset.end(),
                                          [&](const Member& m) { return m.state < member.state; });
  if (place != subset.end() && place->state == member.state) {
    place->residual = std::max(place->residual, member.residual);
  } else {
    subset.insert(place, member);
  }
}

// Epsilon arcs lead to higher states, so one sweep finishes each member before it is followed.
void follow_epsilons(const Acceptor& input, Subset& subset) {
  for (size_t i = 0; i < subset.size(); ++i) {
    for (const Arc& arc : input.leaving(subset[i].state, kEpsilon)) {
      keep_best(subset, {arc.destination, subset[i].residual + arc.weight.constant});
    }
  }
}

struct Move {
  int32_t label;
  Member member;
};

void collect_moves(const Acceptor& input, const Subset& subset, std::vector<Move>& moves) {
  moves.clear();
  for (const Member& member : subset) {
    for (const Arc& arc : input.leaving(member.state)) {
      if (arc.label == kEpsilon) continue;
      moves.push_back({arc.label, {arc.destination, member.residual + arc.weight.constant}});
    }
  }
  std::sort(moves.begin(), moves.end(), [](const Move& a, const Move& b) {
    return std::tie(a.label, a.member.state) < std::tie(b.label, b.member.state);
  });
}

}  // namespace

Acceptor determinize(const Acceptor& input) {
  // An arc always raises the lowest member, so the map's order is a topological one: subsets are
  // numbered as they leave it, and none comes back.
  std::map<Subset, int32_t> waiting;
  std::vector<int32_t> numbers{0};  // by order of discovery
  Subset start{{0, 0}};
  follow_epsilons(input, start);
  waiting.emplace(std::move(start), 0);

  int64_t members_left = kSpareMembers + int64_t{16} * input.num_states();
  std::vector<Arc> arcs;
  arcs.reserve(2 * input.arcs().size());
  numbers.reserve(input.arcs().size());
  std::vector<Move> moves;
  int32_t state = 0;
  for (; !waiting.empty(); ++state) {
    numbers[waiting.begin()->second] = state;
    collect_moves(input, waiting.begin()->first, moves);
    waiting.erase(waiting.begin());
    poll_interrupt(static_cast<int64_t>(moves.size()));
    for (auto move = moves.begin(); move != moves.end();) {
      const int32_t label = move->label;
      double best = -std::numeric_limits<double>::infinity();
      Subset next;
      for (; move != moves.end() && move->label == label; ++move) {
        best = std::max(best, move->member.residual);
        keep_best(next, move->member);
      }
      if (label == kFinal) {
        arcs.push_back({state, 0, kFinal, {best}});
        continue;
      }
      for (Member& member : next) member.residual -= best;
      follow_epsilons(input, next);
      members_left -= static_cast<int64_t>(next.size());
      if (members_left < 0) {
        throw std::invalid_argument(
            "the transcript's pronunciations overlap in too many ways to count each once");
      }
      const auto [place, is_new] =
          waiting.try_emplace(std::move(next), static_cast<int32_t>(numbers.size()));
      if (is_new) numbers.push_back(0);
      arcs.push_back({state, place->second, label, {best}});
    }
  }
  for (Arc& arc : arcs) arc.destination = numbers[arc.destination];
  return {state, std::move(arcs)};
}

}  // namespace asrloss
