#include "criteria/pieces.h"

#include <algorithm>
#include <numeric>

#include "criteria/alignments.h"
#include "criteria/rewrite.h"
#include "fsa/interrupt.h"

namespace asrloss::criteria {
namespace {

// Makes `label` compulsory before, between and after the labels of `input`.
Acceptor interleave(const Acceptor& input, int32_t label) {
  std::vector<Arc> arcs;
  for (int32_t state = 0; state < input.num_states(); ++state) {
    if (input.leaving(state).size() > 0) arcs.push_back({2 * state, 2 * state + 1, label, {}});
    for (const Arc& arc : input.leaving(state)) {
      arcs.push_back({2 * state + 1, 2 * arc.destination, arc.label, arc.weight});
    }
  }
  return {2 * input.num_states(), std::move(arcs)};
}

}  // namespace

Pieces::Pieces(const std::vector<std::vector<int32_t>>& pieces, Blank blank)
    : spellings_(pieces), size_(static_cast<int32_t>(pieces.size())), blank_(blank) {
  for (int32_t piece = 0; piece < size_; ++piece) {
    const int32_t node = prefixes_.insert(0, pieces[piece].begin(), pieces[piece].end());
    piece_at_.resize(prefixes_.size(), kNone);
    piece_at_[node] = piece;
  }
}

// Adds an arc for each piece that `units` can spell from `origin`, and its final arc.
void Pieces::add_matches(const Acceptor& units, int32_t origin, std::vector<Prefix>& open,
                         std::vector<Arc>& arcs) const {
  for (const Arc& arc : units.leaving(origin, kFinal)) arcs.push_back(arc);
  for (open.assign(1, {origin, 0, 0}); !open.empty();) {
    poll_interrupt();
    const Prefix prefix = open.back();
    open.pop_back();
    for (const Arc& arc : units.leaving(prefix.state)) {
      if (arc.label == kFinal) continue;
      const int32_t child = prefixes_.find(prefix.node, arc.label);
      if (child == kNone) continue;
      const double weight = prefix.weight + arc.weight.constant;
      const int32_t piece = piece_at_[child];
      if (piece != kNone) arcs.push_back({origin, arc.destination, piece, {weight}});
      open.push_back({arc.destination, child, weight});
    }
  }
}

Pieces::Splits Pieces::split(const Acceptor& units) const {
  std::vector<Arc> arcs;
  arcs.reserve(2 * units.arcs().size());
  std::vector<Prefix> open;
  std::vector<bool> reached(units.num_states());
  reached[0] = true;
  int32_t furthest = 0;
  for (int32_t state = 0; state < units.num_states(); ++state) {
    if (!reached[state]) continue;
    furthest = state;
    const size_t first = arcs.size();
    add_matches(units, state, open, arcs);
    for (size_t i = first; i < arcs.size(); ++i) {
      if (arcs[i].label != kFinal) reached[arcs[i].destination] = true;
    }
  }
  std::vector<bool> can_end(units.num_states());
  const auto is_dead = [&](const Arc& arc) {
    return arc.label != kFinal && !can_end[arc.destination];
  };
  for (auto arc = arcs.rbegin(); arc != arcs.rend(); ++arc) {
    if (!is_dead(*arc)) can_end[arc->source] = true;
  }
  arcs.erase(std::remove_if(arcs.begin(), arcs.end(), is_dead), arcs.end());
  return {{units.num_states(), std::move(arcs)}, can_end[0] ? kNone : furthest};
}

Acceptor Pieces::any_sequence() const {
  std::vector<int32_t> labels(size_);
  std::iota(labels.begin(), labels.end(), 0);
  return Acceptor::loop(labels);
}

Graph Pieces::align(const Acceptor& pieces, bool repeats, const Acceptor* transitions,
                    bool as_units) const {
  Graph graph = blank_ == Blank::kForced
                    ? alignments(interleave(pieces, size_), kNone, repeats, size_)
                    : alignments(pieces, blank_ == Blank::kAbsent ? kNone : size_, repeats, kNone);
  if (transitions != nullptr) graph = intersect(graph, *transitions);
  return as_units ? respell(graph, spellings_) : std::move(graph);
}

}  // namespace asrloss::criteria
