// What the graph algorithms write: graphs in k2's form, and maps back to the input arcs.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

#include "algorithms/graph.h"
#include "fsa/interrupt.h"

namespace asrloss::algorithms {

constexpr size_t kMapEntriesPerArc = 5;  // that take as much memory as an arc

// A vector of graphs under construction. Each algorithm appends to it.
struct Output {
  std::vector<UnweightedArc> arcs;
  std::vector<int64_t> arc_splits{0};
  std::vector<int64_t> num_states;
  // The input arc behind each arc; or, with `map_splits`, a row of input arcs for each.
  std::vector<int32_t> map;
  std::vector<int64_t> map_splits{0};
  // A second number for each arc. The algorithms that write it say what it is.
  std::vector<int32_t> extra;
  // For the algorithms whose result can far outgrow their input.
  int64_t max_arcs = std::numeric_limits<int64_t>::max();

  void add(const UnweightedArc& arc, int32_t origin) {
    arcs.push_back(arc);
    map.push_back(origin);
    check_size(arcs.size());
  }
  // Adds an arc whose row is all that has been appended to `map` since the last one.
  void add_with_row(const UnweightedArc& arc) {
    arcs.push_back(arc);
    map_splits.push_back(narrow(map.size()));
    check_size(std::max(arcs.size(), map.size() / kMapEntriesPerArc));
  }
  // Throws if the result has grown to the worth of more than `max_arcs` arcs, or on an interrupt.
  void check_size(size_t size) const {
    if (static_cast<int64_t>(size) > max_arcs) refuse_size();
    poll_interrupt();
  }
  [[noreturn]] void refuse_size() const;
  // Ends a graph. Its arcs with label -1 are pointed at its last state.
  void finish(int64_t states);
};

}  // namespace asrloss::algorithms
