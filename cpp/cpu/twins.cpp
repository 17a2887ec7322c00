#include "cpu/twins.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "fsa/groups.h"
#include "fsa/interrupt.h"

namespace asrloss::cpu {
namespace {

// Bits can be sorted even if some weights are NaN.
uint64_t bits_of_weight(const Weight& weight, const double* parameters) {
  const double value =
      weight.constant + (weight.parameter == kNone ? 0 : parameters[weight.parameter]);
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

}  // namespace

Twins::Twins(const Graph& graph) : num_nodes_(graph.num_nodes()) {
  std::vector<std::vector<int32_t>> destinations(num_nodes_);
  for (int32_t node = 0; node < graph.num_emitting(); ++node) {
    poll_interrupt(graph.first_arc[node + 1] - graph.first_arc[node]);
    for (int32_t arc = graph.first_arc[node]; arc < graph.first_arc[node + 1]; ++arc) {
      destinations[graph.sources[arc]].push_back(node);
    }
  }
  std::vector<int32_t> nodes(num_nodes_);
  std::iota(nodes.begin(), nodes.end(), 0);
  std::stable_sort(nodes.begin(), nodes.end(),
                   [&](int32_t a, int32_t b) { return destinations[a] < destinations[b]; });
  std::vector<Range<int32_t>> alike;
  int64_t most_saved = 0;
  for (const int32_t *first = nodes.data(), *end = first + num_nodes_; first != end;) {
    const std::vector<int32_t>& shared = destinations[*first];
    const int32_t* last =
        std::find_if(first, end, [&](int32_t node) { return destinations[node] != shared; });
    if (last - first > 1 && !shared.empty()) alike.push_back({first, last});
    most_saved += (last - first - 1) * static_cast<int64_t>(shared.size());
    first = last;
  }
  if (!is_worthwhile(most_saved)) return;

  // In the order of the nodes, which is mostly that of the parameters.
  std::sort(alike.begin(), alike.end(), [](auto a, auto b) { return *a.first < *b.first; });
  const Groups leaving = group(graph.first_arc[graph.num_emitting()], num_nodes_,
                               [&](size_t arc) { return graph.sources[arc]; });
  for (const Range<int32_t> members : alike) {
    const auto first = static_cast<int32_t>(candidates_.size());
    for (const int32_t node : members) {
      candidates_.push_back({node, static_cast<int32_t>(weights_.size())});
      for (const int32_t arc : leaving[node]) weights_.push_back(graph.weights[arc]);
    }
    families_.push_back({first, static_cast<int32_t>(candidates_.size()),
                         static_cast<int32_t>(leaving[*members.first].size())});
  }
}

// The sums cost about as much as three arcs for each node.
bool Twins::is_worthwhile(int64_t saved_arcs) const {
  return saved_arcs >= 3 * int64_t{num_nodes_};
}

std::vector<int32_t> Twins::leaders(const double* parameters) const {
  if (families_.empty()) return {};
  std::vector<int32_t> leaders(num_nodes_);
  std::iota(leaders.begin(), leaders.end(), 0);
  std::vector<Candidate> sorted;
  int64_t saved = 0;
  for (const Family& family : families_) {
    const auto compare = [&](const Candidate& a, const Candidate& b) {
      for (int32_t i = 0; i < family.degree; ++i) {
        const uint64_t left = bits_of_weight(weights_[a.first_weight + i], parameters);
        const uint64_t right = bits_of_weight(weights_[b.first_weight + i], parameters);
        if (left != right) return left < right ? -1 : 1;
      }
      return 0;
    };
    sorted.assign(candidates_.begin() + family.first, candidates_.begin() + family.last);
    if (sorted.size() > 2) {
      std::stable_sort(sorted.begin(), sorted.end(),
                       [&](const Candidate& a, const Candidate& b) { return compare(a, b) < 0; });
    }
    for (size_t i = 1; i < sorted.size(); ++i) {
      if (compare(sorted[i - 1], sorted[i]) != 0) continue;
      leaders[sorted[i].node] = leaders[sorted[i - 1].node];
      saved += family.degree;
    }
  }
  if (!is_worthwhile(saved)) leaders.clear();
  return leaders;
}

}  // namespace asrloss::cpu
