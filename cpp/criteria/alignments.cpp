#include "criteria/alignments.h"

#include <algorithm>
#include <numeric>

#include "fsa/topology.h"

namespace asrloss::criteria {

Graph alignments(const Acceptor& acceptor, int32_t blank, bool repeats, int32_t filler) {
  Topology topology;
  topology.kind = repeats ? Topology::Kind::kModified : Topology::Kind::kStandard;
  topology.blank = blank;
  int32_t highest = kNone;
  for (const Arc& arc : acceptor.arcs()) highest = std::max(highest, arc.label);
  topology.ranks.resize(highest + 1);
  std::iota(topology.ranks.begin(), topology.ranks.end(), 0);
  Graph graph = topology.denominator(&acceptor);
  std::replace(graph.tokens.begin(), graph.tokens.end(), filler, kNone);
  return graph;
}

}  // namespace asrloss::criteria
