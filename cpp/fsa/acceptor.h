// A weighted acceptor: the form that transcripts, language models and users' graphs take before
// they are laid out for scoring.
#pragma once

#include <cstdint>
#include <vector>

#include "fsa/arcs.h"
#include "fsa/range.h"

namespace asrloss {

constexpr int32_t kEpsilon = -2;  // label of an arc that reads nothing
constexpr int32_t kBackOff = -3;  // label of an arc to follow only if no other arc matches
constexpr int32_t kNone = -1;     // no parameter, no token, no column or no arc

// The log weight `constant + parameters[parameter]`. Graphs hold no parameter values, so they
// stay valid while the parameters are trained.
struct Weight {
  double constant = 0;
  int32_t parameter = kNone;
};

// The destination of a final arc is unused.
struct Arc : UnweightedArc {
  Arc() = default;
  Arc(int32_t source, int32_t destination, int32_t label, Weight weight)
      : UnweightedArc{source, destination, label}, weight(weight) {}

  Weight weight;
};

constexpr int64_t kMostArcs = int64_t{1} << 28;
// Throws std::invalid_argument past kMostArcs.
void check_arc_count(int64_t count);

// Each state's arcs are kept sorted by label.
class Acceptor : public ArcList<std::vector<Arc>> {
 public:
  Acceptor() : Acceptor(1, {}) {}
  // Throws std::invalid_argument if an arc names a state outside [0, num_states).
  Acceptor(int32_t num_states, std::vector<Arc> arcs);

  // The acceptor of one sequence, at weight 0.
  static Acceptor linear(const std::vector<int32_t>& labels);
  // The acceptor of every sequence over `labels`, at weight 0.
  static Acceptor loop(const std::vector<int32_t>& labels);
  // Reads k2's (source, destination, label) rows, subtracting `label_offset` from the labels.
  // Row i takes parameter `first_parameter + i`.
  static Acceptor from_k2(Range<int32_t> rows, int32_t num_states, int32_t label_offset,
                          bool zero_is_epsilon, int32_t first_parameter);

  const std::vector<Arc>& arcs() const { return arcs_; }
  using ArcList::leaving;
  Range<Arc> leaving(int32_t state, int32_t label) const;

  bool has_epsilons() const;
  // Whether `linear` could have made it.
  bool is_linear() const;
  // Whether every arc leads to a higher state, which rules out cycles.
  bool is_top_sorted() const;
};

}  // namespace asrloss
