#include "fsa/transcript.h"

#include <cmath>
#include <stdexcept>

#include "fsa/determinize.h"
#include "fsa/interrupt.h"

namespace asrloss {
namespace {

// Builds an acceptor whose states pair a state of a top-sorted acceptor with a context. States are
// numbered by input state and then by discovery, which keeps neighbours in time close together.
class Product {
 public:
  struct State {
    int32_t input;
    int64_t context;
  };

  // Calls `expand(state, add)` once for each reachable state; `add(label, weight, next)` gives it
  // an arc. `next` is ignored for a final arc, and must not lie at an earlier input state.
  template <class Expand>
  static Acceptor build(const Acceptor& input, int64_t first_context, const Expand& expand) {
    Product product(input.num_states());
    product.find({0, first_context});
    std::vector<Arc> arcs;
    arcs.reserve(2 * input.arcs().size());
    int32_t number = 0;
    size_t polled = 0;
    const auto add = [&](int32_t label, Weight weight, State next) {
      arcs.push_back({number, label == kFinal ? 0 : product.find(next), label, weight});
    };
    for (int32_t state = 0; state < input.num_states(); ++state) {
      for (int32_t id = product.heads_[state]; id != kNone; id = product.found_[id].next) {
        product.found_[id].number = number;
        expand(State{state, product.found_[id].context}, add);
        ++number;
      }
      if (state % kStatesPerPoll != kStatesPerPoll - 1) continue;
      check_arc_count(static_cast<int64_t>(arcs.size()));
      poll_interrupt(static_cast<int64_t>(arcs.size() - std::exchange(polled, arcs.size())));
    }
    for (Arc& arc : arcs) arc.destination = product.found_[arc.destination].number;
    return {number, std::move(arcs)};
  }

 private:
  static constexpr int32_t kStatesPerPoll = 16;

  // An input state has few contexts, so they form a list.
  struct Found {
    int64_t context;
    int32_t next;
    int32_t number;
  };

  explicit Product(int32_t num_states) : heads_(num_states, kNone) {
    found_.reserve(2 * heads_.size());
  }

  int32_t find(State state) {
    int32_t* link = &heads_[state.input];
    for (; *link != kNone; link = &found_[*link].next) {
      if (found_[*link].context == state.context) return *link;
    }
    const auto id = static_cast<int32_t>(found_.size());
    *link = id;
    found_.push_back({state.context, kNone, 0});
    return id;
  }

  std::vector<int32_t> heads_;
  std::vector<Found> found_;
};

// The context is the column of the running token and how many further copies have been read but
// not yet written. `closed` copies mean that the run's replabel has been written.
Acceptor pack_repeats(const Acceptor& transcript, const std::vector<int32_t>& ranks,
                      const AsgLabels& labels) {
  const int32_t closed = labels.num_replabels;
  const bool keeps_repeats = labels.num_replabels == 0 && labels.garbage != kNone;
  const int64_t no_run = 0;
  const auto run = [&](int64_t column, int32_t copies) {
    return (column + 1) * (closed + 1) + copies;
  };
  return Product::build(transcript, no_run, [&](Product::State state, const auto& add) {
    const int64_t running = state.context / (closed + 1) - 1;
    const auto copies = static_cast<int32_t>(state.context % (closed + 1));
    const bool owes_replabel = copies > 0 && copies < closed;
    if (owes_replabel) add(copies - 1, {}, {state.input, run(running, closed)});
    for (const Arc& arc : transcript.leaving(state.input)) {
      const int32_t label = arc.label == kFinal ? kFinal : labels.num_replabels + ranks[arc.label];
      if (label == kFinal || label != running || keeps_repeats) {
        if (!owes_replabel) add(label, arc.weight, {arc.destination, run(label, 0)});
      } else if (labels.num_replabels == 0) {
        add(kEpsilon, arc.weight, {arc.destination, state.context});
      } else if (copies + 1 == closed) {
        add(copies, arc.weight, {arc.destination, no_run});
      } else if (copies < closed) {
        add(kEpsilon, arc.weight, {arc.destination, run(label, copies + 1)});
      }
    }
  });
}

Acceptor surround(const Acceptor& input, int32_t label) {
  const int64_t owed = 0;
  const int64_t written = 1;
  return Product::build(input, owed, [&](Product::State state, const auto& add) {
    if (state.context == owed) return add(label, {}, {state.input, written});
    for (const Arc& arc : input.leaving(state.input)) {
      add(arc.label, arc.weight, {arc.destination, owed});
    }
  });
}

// Appends `word` at `start`, the last state so far, and returns the new last state.
int32_t append_word(const Word& word, int32_t start, std::vector<Arc>& arcs) {
  int32_t end = start + 1;
  for (const auto& [tokens, weight] : word) {
    if (tokens.empty()) throw std::invalid_argument("a pronunciation has no tokens");
    end += static_cast<int32_t>(tokens.size()) - 1;
  }
  int32_t last = start;
  for (const auto& [tokens, weight] : word) {
    int32_t state = start;
    for (size_t i = 0; i < tokens.size(); ++i) {
      const int32_t next = i + 1 == tokens.size() ? end : ++last;
      if (i > 0 || std::isfinite(weight)) {
        arcs.push_back({state, next, tokens[i], {i == 0 ? weight : 0}});
      }
      state = next;
    }
  }
  return end;
}

int32_t append_silence(const Silence& silence, int32_t start, std::vector<Arc>& arcs) {
  if (silence.token == kNone || silence.probability <= 0) return start;
  if (silence.probability < 1) {
    arcs.push_back({start, start + 1, kEpsilon, {std::log1p(-silence.probability)}});
  }
  arcs.push_back({start, start + 1, silence.token, {std::log(silence.probability)}});
  return start + 1;
}

Acceptor all_spellings(const std::vector<Word>& words, const Silence& silence) {
  std::vector<Arc> arcs;
  arcs.reserve(8 * words.size() + 3);
  int32_t last = append_silence(silence, 0, arcs);
  for (const Word& word : words)
    last = append_silence(silence, append_word(word, last, arcs), arcs);
  arcs.push_back({last, 0, kFinal, {}});
  return {last + 1, std::move(arcs)};
}

}  // namespace

Acceptor concatenate(const std::vector<Word>& words) { return all_spellings(words, {}); }

Acceptor spell(const std::vector<Word>& words, const Silence& silence) {
  Acceptor spelled = all_spellings(words, silence);
  if (spelled.is_linear()) return spelled;
  return determinize(spelled);
}

Acceptor intersect(const Acceptor& transcript, const Acceptor& grammar) {
  return Product::build(transcript, 0, [&](Product::State state, const auto& add) {
    const auto history = static_cast<int32_t>(state.context);
    for (const Arc& arc : grammar.leaving(history, kEpsilon)) {
      add(kEpsilon, arc.weight, {state.input, arc.destination});
    }
    for (const Arc& arc : transcript.leaving(state.input)) {
      double constant = arc.weight.constant;
      Range<Arc> matches = grammar.leaving(history, arc.label);
      if (matches.size() == 0) {
        for (const Arc& back : grammar.leaving(history, kBackOff)) {
          constant += back.weight.constant;
          matches = grammar.leaving(back.destination, arc.label);
        }
      }
      for (const Arc& match : matches) {
        add(arc.label, {constant + match.weight.constant, match.weight.parameter},
            {arc.destination, match.destination});
      }
    }
  });
}

Acceptor to_asg_labels(const Acceptor& transcript, const std::vector<int32_t>& ranks,
                       const AsgLabels& labels) {
  Acceptor packed = pack_repeats(transcript, ranks, labels);
  if (packed.has_epsilons()) packed = determinize(packed);
  if (labels.garbage == kNone) return packed;
  return surround(packed, labels.garbage);
}

}  // namespace asrloss
