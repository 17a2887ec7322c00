// The lattice of graphs against frames of scores.
//
// It has a state for each frame and graph state on a path that takes all the frames and scores more
// than -inf. States are in order of frame, then graph state; arcs in order of frame, then graph
// arc. An utterance with no such path gets no states. The graphs may have cycles.
//
// Takes O(arcs that leave active states) time, and beside the result O(active states) memory.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "algorithms/graph.h"
#include "algorithms/output.h"

namespace asrloss::lattices {

// float32 or float64 (N, T, C).
struct Emissions {
  const char* data;
  bool is_double;
  std::array<int64_t, 3> shape;
  std::array<int64_t, 3> byte_strides;
};

using Segment = std::array<int64_t, 3>;  // sequence, start, length

struct Pruning {
  double search_beam;  // after each frame, keep the states this close to the best,
  int64_t min_active;  // but at least this many
  int64_t max_active;  // and at most this many
  double output_beam;  // in the end, keep the arcs on a path this close to the best
  bool allow_partial;  // if no state after the last frame has a final arc, give each one
};

struct DenseOptions {
  std::optional<Pruning> pruning;  // with it, NaN or +inf on a path that is tried is an error
  int64_t max_states;              // a larger result is an error
  int64_t max_arcs;
  int threads;
};

// The map has each arc's graph arc, or -1 for one that `allow_partial` adds, and `extra` its frame
// within its segment.
//
// There must be one graph, or one for each segment; the segments must lie within the emissions, and
// the labels within their columns. Otherwise it throws std::invalid_argument.
algorithms::Output intersect_dense(const std::vector<algorithms::Graph>& graphs,
                                   const double* scores, const Emissions& emissions,
                                   const std::vector<Segment>& segments,
                                   const DenseOptions& options);

}  // namespace asrloss::lattices
