// The arrays of an `Fsa`, in and out.
#pragma once

#include <stdexcept>
#include <tuple>
#include <vector>

#include "algorithms/graph.h"
#include "algorithms/output.h"
#include "python/arrays.h"

namespace asrloss::python {

// Arcs, arc splits, numbers of states, and whether it is a vector.
using Structure = std::tuple<NarrowedArray<int32_t>, Array<int64_t>, Array<int64_t>, bool>;

inline void require(bool condition) {
  if (!condition) throw std::invalid_argument("the arrays that describe the graphs do not agree");
}

inline int32_t num_arcs(const Structure& structure) {
  return narrow(std::get<0>(structure).size() / 3);
}

// They borrow the arcs.
inline std::vector<algorithms::Graph> read_graphs(const Structure& structure) {
  const auto& [arcs, splits, states, is_vector] = structure;
  require(arcs.ndim() == 2 && arcs.shape(1) == 3 && splits.size() == states.size() + 1);
  check_splits(splits, arcs.shape(0));
  const auto* first = reinterpret_cast<const UnweightedArc*>(arcs.data());
  const Range<UnweightedArc> all{first, first + arcs.shape(0)};
  const int64_t count = states.size();
  const py::gil_scoped_release release;
  std::vector<algorithms::Graph> graphs;
  graphs.reserve(count);
  for (int64_t n = 0; n < count; ++n) {
    graphs.emplace_back(all, narrow(splits.data()[n]), narrow(splits.data()[n + 1]),
                        narrow(states.data()[n]), is_vector ? n : -1);
  }
  return graphs;
}

inline py::tuple give_graphs(algorithms::Output& out) {
  return py::make_tuple(give<int32_t>(out.arcs), give<int64_t>(out.arc_splits),
                        give<int64_t>(out.num_states), give<int32_t>(out.map),
                        give<int64_t>(out.map_splits), give<int32_t>(out.extra));
}

}  // namespace asrloss::python
