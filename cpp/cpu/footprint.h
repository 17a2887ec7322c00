// The working memory of each kernel, known before it runs. These are upper bounds: a build with
// sanitizers checks every task against its own.
#pragma once

#include <cstdint>

#include "cpu/tiles.h"
#include "fsa/topology.h"

namespace asrloss::cpu {

struct Footprint {
  int64_t fixed_bytes;
  int64_t row_bytes;
  int32_t frames;
  int32_t levels;  // of checkpoints (rows.h); at first, as many as make the kernel fastest
  int64_t beside_all_rows = 0;  // bytes that are kept only with one level

  int64_t bytes() const;
  // Whether even the checkpoints are larger than a task should be when no budget is set.
  bool is_huge() const;
  // The same in at least `wanted` levels, as far as they save memory.
  Footprint deepened(int32_t wanted) const;
};

// The float32 kernels count the backward pass always, since they may need it to vouch for a total.
Footprint stencil_footprint(const AnyGraph& graph, int32_t frames, int width);
Footprint extended_footprint(const AnyGraph& graph, int32_t frames, int width);
Footprint scaled_footprint(const Graph& graph, const Tiles& tiles, int32_t frames, int width,
                           bool wants_counts);
Footprint logs_footprint(const AnyGraph& graph, int32_t frames, int width, bool backward);
// Those of transitions.h, beside its matrix. `column_bytes` is what a row holds for each column.
Footprint matrix_footprint(int64_t size, int64_t column_bytes, int32_t frames, int width,
                           bool backward);
Footprint matrix_path_footprint(int64_t size, int32_t frames);

}  // namespace asrloss::cpu
