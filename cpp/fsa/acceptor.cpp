#include "fsa/acceptor.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <tuple>

namespace asrloss {

void check_arc_count(int64_t count) {
  if (count > kMostArcs) throw std::invalid_argument("the graph needs more than 2^28 arcs");
}

Acceptor::Acceptor(int32_t num_states, std::vector<Arc> arcs)
    : ArcList(std::move(arcs), std::max(num_states, 1)) {
  const auto is_state = [&](int32_t state) { return state >= 0 && state < num_states; };
  index(0, static_cast<int32_t>(arcs_.size()), [&](int32_t i) {
    const Arc& arc = arcs_[i];
    if (!is_state(arc.source) || (arc.label != kFinal && !is_state(arc.destination))) {
      throw std::invalid_argument("the arc from state " + std::to_string(arc.source) +
                                  " to state " + std::to_string(arc.destination) +
                                  " lies outside a graph of " + std::to_string(num_states) +
                                  " states");
    }
  });
  const auto before = [](const Arc& a, const Arc& b) {
    return std::tie(a.source, a.label) < std::tie(b.source, b.label);
  };
  if (!std::is_sorted(arcs_.begin(), arcs_.end(), before)) {
    std::stable_sort(arcs_.begin(), arcs_.end(), before);
  }
}

Acceptor Acceptor::linear(const std::vector<int32_t>& labels) {
  const auto length = static_cast<int32_t>(labels.size());
  std::vector<Arc> arcs(labels.size() + 1);
  for (int32_t i = 0; i < length; ++i) arcs[i] = {i, i + 1, labels[i], {}};
  arcs[length] = {length, 0, kFinal, {}};
  return {length + 1, std::move(arcs)};
}

Acceptor Acceptor::loop(const std::vector<int32_t>& labels) {
  std::vector<Arc> arcs{{0, 0, kFinal, {}}};
  for (const int32_t label : labels) arcs.push_back({0, 0, label, {}});
  return {1, std::move(arcs)};
}

Acceptor Acceptor::from_k2(Range<int32_t> rows, int32_t num_states, int32_t label_offset,
                           bool zero_is_epsilon, int32_t first_parameter) {
  std::vector<Arc> arcs(rows.size() / 3);
  for (size_t i = 0; i < arcs.size(); ++i) {
    const int32_t* row = rows.first + 3 * i;
    int32_t label = row[2];
    const auto refuse = [&](const std::string& why) {
      throw std::invalid_argument("arc " + std::to_string(i) + " has label " +
                                  std::to_string(row[2]) + why);
    };
    if ((label == kFinal) != (row[1] == num_states - 1)) {
      refuse(" and enters state " + std::to_string(row[1]) +
             ", but the arcs labelled -1, and only they, must enter the last state");
    }
    if (label == 0 && zero_is_epsilon) {
      label = kEpsilon;
    } else if (label != kFinal) {
      if (label < label_offset) refuse(", below the first label, " + std::to_string(label_offset));
      label -= label_offset;
    }
    arcs[i] = {row[0], row[1], label, {0, first_parameter + static_cast<int32_t>(i)}};
  }
  return {num_states, std::move(arcs)};
}

Range<Arc> Acceptor::leaving(int32_t state, int32_t label) const {
  const Range<Arc> all = leaving(state);
  const Arc* first =
      std::partition_point(all.first, all.last, [&](const Arc& arc) { return arc.label < label; });
  return {first, std::find_if(first, all.last, [&](const Arc& arc) { return arc.label != label; })};
}

bool Acceptor::has_epsilons() const {
  return std::any_of(arcs_.begin(), arcs_.end(),
                     [](const Arc& arc) { return arc.label == kEpsilon; });
}

bool Acceptor::is_linear() const {
  if (end() != num_states()) return false;
  for (int32_t state = 0; state < num_states(); ++state) {
    const Arc& arc = arcs_[state];
    const bool continues = arc.label >= 0 && arc.destination == state + 1;
    if (arc.source != state || arc.weight.constant != 0 || arc.weight.parameter != kNone ||
        !(state + 1 == num_states() ? arc.label == kFinal : continues)) {
      return false;
    }
  }
  return true;
}

bool Acceptor::is_top_sorted() const {
  return std::all_of(arcs_.begin(), arcs_.end(), [](const Arc& arc) {
    return arc.label == kFinal || arc.destination > arc.source;
  });
}

}  // namespace asrloss
