#include "fsa/topology.h"

#include <algorithm>
#include <map>
#include <stdexcept>
#include <string>

#include "fsa/context.h"
#include "fsa/interrupt.h"
#include "fsa/partial_sums.h"

namespace asrloss {
namespace {

using Kind = Topology::Kind;

// With this many arcs leaving a state, it pays to sum its nodes once and leave from the sum.
constexpr int64_t kArcsWorthHub = 8;
// With this many different tokens before a state, and arcs leaving it, partial sums pay.
constexpr int64_t kTokensWorthSums = 64;

// Expands an acceptor by a topology, in time linear in the result. The acceptor may have cycles
// and epsilon arcs. For ASG its labels are columns already, and with biphones they are classes.
class Expansion {
 public:
  Expansion(const Topology& topology, const Acceptor& acceptor)
      : topology_(topology), acceptor_(acceptor) {
    // Enough for a transcript, whose arrays would otherwise spend as long growing as being filled.
    const size_t size = std::min<size_t>(acceptor.arcs().size(), 4096) + 1;
    builder_.reserve(2 * size, 6 * size);
    exits_.reserve(2 * size);
    add_nodes();
    if (acceptor.has_epsilons()) follow_epsilons();
    for (auto first = exits_.cbegin(); first != exits_.cend();) {
      const auto last = std::find_if(first, exits_.cend(),
                                     [&](const Exit& exit) { return exit.state != first->state; });
      connect({&*first, &*first + (last - first)});
      first = last;
    }
  }

  Graph finish() const { return builder_.finish(); }

 private:
  // A node from which the arcs of `state` can be taken. `last` is the token that it holds, where
  // the topology cares, and otherwise kNone.
  struct Exit {
    int32_t state;
    int32_t node;
    int32_t last;
  };

  Weight with_move(Weight weight, int32_t from, int32_t to) const {
    if (topology_.kind == Kind::kAsg) {
      weight.parameter = from == kNone ? to : (1 + to) * topology_.num_columns + from;
    }
    return weight;
  }

  // The token that an arc with `label` begins.
  int32_t token_of(int32_t label) const {
    if (label == kFinal) return kNone;
    return topology_.biphones ? topology_.tokens[label % topology_.tokens.size()] : label;
  }

  // Adds the nodes of `label` on its way into `state`, and returns the first.
  int32_t add_token(int32_t state, int32_t label) {
    const Kind kind = topology_.kind;
    if (kind == Kind::kChain) {
      const int32_t column = 2 * (topology_.biphones ? label : topology_.ranks[label]);
      const int32_t first = builder_.add_emitting(column);
      const int32_t rest = builder_.add_emitting(column + 1);
      for (const int32_t node : {first, rest}) {
        builder_.add_arc(node, rest);
        exits_.push_back({state, node, kNone});
      }
      return first;
    }
    const bool past_blank = topology_.biphones && label >= topology_.blank;
    const int32_t node = builder_.add_emitting(past_blank ? label + 1 : label);
    if (kind != Kind::kSelfless && kind != Kind::kMinimal) {
      builder_.add_arc(node, node, with_move({}, label, label));
    }
    const bool may_repeat = kind == Kind::kModified || kind == Kind::kMinimal;
    exits_.push_back({state, node, may_repeat ? kNone : token_of(label)});
    return node;
  }

  void add_nodes() {
    const std::vector<Arc>& arcs = acceptor_.arcs();
    std::vector<const Arc*> entering;
    entering.reserve(arcs.size());
    for (const Arc& arc : arcs) {
      if (arc.label >= 0) entering.push_back(&arc);
    }
    const auto before = [](const Arc* a, const Arc* b) {
      return std::pair(a->destination, a->label) < std::pair(b->destination, b->label);
    };
    if (!std::is_sorted(entering.begin(), entering.end(), before)) {
      std::sort(entering.begin(), entering.end(), before);
    }
    node_of_arc_.assign(arcs.size(), GraphBuilder::kEnd);
    auto arc = entering.begin();
    for (int32_t state = 0; state < acceptor_.num_states(); ++state) {
      const size_t first_exit = exits_.size();
      if (state == 0) exits_.push_back({0, GraphBuilder::kStart, kNone});
      for (int32_t node = kNone; arc != entering.end() && (*arc)->destination == state; ++arc) {
        if (node == kNone || before(*(arc - 1), *arc)) node = add_token(state, (*arc)->label);
        node_of_arc_[*arc - arcs.data()] = node;
      }
      if (topology_.blank == kNone || exits_.size() == first_exit) continue;
      const int32_t blank = builder_.add_emitting(topology_.blank);
      exits_.push_back({state, blank, kNone});
      for (size_t i = first_exit; i < exits_.size(); ++i) builder_.add_arc(exits_[i].node, blank);
    }
  }

  // Blanks come before epsilon arcs and never after, so that no alignment is counted twice.
  void follow_epsilons() {
    std::map<std::pair<int32_t, int32_t>, int32_t> nodes;
    for (size_t i = 0; i < exits_.size(); ++i) {
      const Exit exit = exits_[i];
      for (const Arc& arc : acceptor_.leaving(exit.state, kEpsilon)) {
        const auto [place, is_new] = nodes.try_emplace({arc.destination, exit.last});
        if (is_new) {
          place->second = builder_.add_non_emitting();
          exits_.push_back({arc.destination, place->second, exit.last});
        }
        builder_.add_arc(exit.node, place->second, arc.weight);
      }
    }
    std::stable_sort(exits_.begin(), exits_.end(),
                     [](const Exit& a, const Exit& b) { return a.state < b.state; });
  }

  // Adds the arcs that leave one state from each of its exits.
  void connect(Range<Exit> exits) {
    const Range<Arc> arcs = acceptor_.leaving(exits.first->state);
    int32_t hub = kNone;
    std::vector<int32_t> held;
    if (arcs.size() >= kArcsWorthHub) {
      poll_interrupt(arcs.size());
      held = tokens_in(exits);
      if (topology_.kind == Kind::kAsg) {
        check_arc_count(exits.size() * arcs.size());
      } else if (arcs.size() >= kTokensWorthSums && held.size() >= kTokensWorthSums) {
        return connect_through_sums(exits, arcs);
      } else {
        hub = builder_.add_non_emitting();
        for (const Exit& exit : exits) builder_.add_arc(exit.node, hub);
      }
    }
    for (const Arc& arc : arcs) {
      if (arc.label == kEpsilon) continue;
      const int32_t node = node_of_arc_[&arc - acceptor_.arcs().data()];
      const bool ends = arc.label == kFinal;
      const int32_t token = token_of(arc.label);
      if (hub != kNone && !std::binary_search(held.begin(), held.end(), token)) {
        builder_.add_arc(hub, node, arc.weight, token);
        continue;
      }
      if (exits.size() >= kTokensWorthSums) poll_interrupt(exits.size());
      for (const Exit& exit : exits) {
        if (!ends && exit.last == token) continue;
        builder_.add_arc(exit.node, node,
                         ends ? arc.weight : with_move(arc.weight, exit.last, token), token);
      }
    }
  }

  // The distinct ones, rising.
  static std::vector<int32_t> tokens_in(Range<Exit> exits) {
    std::vector<int32_t> held;
    for (const Exit& exit : exits) {
      if (exit.last != kNone) held.push_back(exit.last);
    }
    return compact(held.data(), held.data() + held.size());
  }

  // Each token follows every exit but those that hold it, which one by one would be V * V arcs.
  void connect_through_sums(Range<Exit> exits, Range<Arc> arcs) {
    std::vector<std::pair<int32_t, int32_t>> keyed;
    for (const Exit& exit : exits) keyed.emplace_back(exit.last, exit.node);
    const PartialSums sums(builder_, std::move(keyed));
    for (const Arc& arc : arcs) {
      if (arc.label == kEpsilon) continue;
      const int32_t node = node_of_arc_[&arc - acceptor_.arcs().data()];
      const int32_t token = token_of(arc.label);
      for (const int32_t part : token == kNone ? sums.all() : sums.all_but(token)) {
        builder_.add_arc(part, node, arc.weight, token);
      }
    }
  }

  const Topology& topology_;
  const Acceptor& acceptor_;
  GraphBuilder builder_;
  std::vector<Exit> exits_;
  std::vector<int32_t> node_of_arc_;
};

Graph expand(const Topology& topology, const Acceptor& tokens) {
  if (!topology.biphones) return Expansion(topology, tokens).finish();
  const auto count = static_cast<int32_t>(topology.tokens.size());
  return Expansion(topology, with_left_context(tokens, topology.ranks, count)).finish();
}

CtcChain to_chain(const Acceptor& linear, int32_t blank) {
  std::vector<int32_t> tokens;
  tokens.reserve(linear.arcs().size());
  for (const Arc& arc : linear.arcs()) {
    if (arc.label != kFinal) tokens.push_back(arc.label);
  }
  return CtcChain::of(std::move(tokens), blank);
}

}  // namespace

CtcChain CtcChain::of(std::vector<int32_t> tokens, int32_t blank) {
  tokens.push_back(blank);
  std::vector<int32_t> columns = compact(tokens.data(), tokens.data() + tokens.size());
  return {std::move(columns), std::move(tokens)};
}

int32_t CtcChain::fewest_frames() const {
  int32_t frames = length();
  for (int32_t i = 1; i < length(); ++i) frames += slots[i] == slots[i - 1] ? 1 : 0;
  return frames;
}

Graph CtcChain::to_graph() const {
  std::vector<int32_t> tokens(length());
  for (int32_t i = 0; i < length(); ++i) tokens[i] = columns[slots[i]];
  Topology standard;
  standard.blank = columns[slots.back()];
  return Expansion(standard, Acceptor::linear(tokens)).finish();
}

bool Topology::is_token(int64_t id) const {
  return id >= 0 && id < static_cast<int64_t>(ranks.size()) && ranks[id] != kNone;
}

void Topology::check_token(int64_t id) const {
  if (is_token(id)) return;
  const std::string label = "label " + std::to_string(id);
  if (blank != kNone && id == blank) throw std::invalid_argument(label + " is the blank");
  const auto first = std::find(ranks.begin(), ranks.end(), 0);
  if (first == ranks.end())
    throw std::invalid_argument(label + " is out of range: no token exists");
  throw std::invalid_argument(
      label + " is out of range: it is not among the tokens, whose ids run from " +
      std::to_string(first - ranks.begin()) + " to " + std::to_string(ranks.size() - 1));
}

void Topology::check_tokens(const Acceptor& acceptor) const {
  for (const Arc& arc : acceptor.arcs()) {
    if (arc.label != kFinal && arc.label != kEpsilon && !is_token(arc.label))
      check_token(arc.label);
  }
}

AnyGraph Topology::numerator(const Acceptor& transcript, const Acceptor* grammar) const {
  check_tokens(transcript);
  if (kind == Kind::kAsg) return Expansion(*this, to_asg_labels(transcript, ranks, asg)).finish();
  if (grammar != nullptr) return expand(*this, intersect(transcript, *grammar));
  if (gives_chains(grammar) && transcript.is_linear()) return to_chain(transcript, blank);
  return expand(*this, transcript);
}

Graph Topology::denominator(const Acceptor* grammar) const {
  if (grammar != nullptr) {
    check_tokens(*grammar);
    return expand(*this, *grammar);
  }
  std::vector<int32_t> labels;
  const auto bound = kind == Kind::kAsg ? num_columns : static_cast<int32_t>(ranks.size());
  for (int32_t label = 0; label < bound; ++label) {
    if (kind == Kind::kAsg || is_token(label)) labels.push_back(label);
  }
  return expand(*this, Acceptor::loop(labels));
}

}  // namespace asrloss
