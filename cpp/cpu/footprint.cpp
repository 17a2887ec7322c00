#include "cpu/footprint.h"

#include <algorithm>

#include "cpu/diagonals.h"
#include "cpu/problem.h"
#include "cpu/rows.h"

namespace asrloss::cpu {
namespace {

// Past these sizes, computing rows again costs less than keeping them. A stencil recomputes only
// the few groups that are occupied. A row of the scaled kernel is dear, but so are fresh pages.
constexpr int64_t kStencilRowBytes = int64_t{2} << 20;
constexpr int64_t kGraphRowBytes = int64_t{16} << 20;
constexpr int64_t kAmpleRowBytes = int64_t{128} << 20;

constexpr int64_t kSmallArrays = 4096;

struct Size {
  int64_t nodes;
  int64_t arcs;
  int64_t slots;
  int64_t stages;
  int64_t own_bytes;  // of the graph, if the task must make it first
};

Size size_of(const AnyGraph& any) {
  if (const auto* chain = std::get_if<CtcChain>(&any)) {
    const int64_t length = chain->length() + 1;
    return {2 * length, 5 * length, static_cast<int64_t>(chain->columns.size()), 1, 1024 * length};
  }
  const auto& graph = std::get<Graph>(any);
  return {graph.num_nodes(), graph.num_arcs(), static_cast<int64_t>(graph.columns.size()),
          graph.num_stages(), 0};
}

int64_t bytes_of_rows(const Footprint& footprint) {
  return Spacing(footprint.frames, footprint.levels).num_rows() * footprint.row_bytes +
         (footprint.levels == 1 ? footprint.beside_all_rows : 0);
}

Footprint checkpointed(Footprint footprint) {
  for (int32_t levels = 2; levels <= kMostLevels; ++levels) {
    footprint = footprint.deepened(levels);
    if (!footprint.is_huge()) break;
  }
  return footprint;
}

Footprint fastest(int64_t fixed_bytes, int64_t row_bytes, int32_t frames, int64_t kept_bytes) {
  const Footprint all{fixed_bytes + kSmallArrays, row_bytes, frames, 1};
  return bytes_of_rows(all) <= kept_bytes ? all : checkpointed(all);
}

}  // namespace

int64_t Footprint::bytes() const { return fixed_bytes + bytes_of_rows(*this); }

bool Footprint::is_huge() const { return bytes_of_rows(*this) > kAmpleRowBytes; }

Footprint Footprint::deepened(int32_t wanted) const {
  Footprint best = *this;
  for (Footprint next = *this; levels != kForwardOnly && next.levels++ < wanted;) {
    if (next.bytes() < best.bytes()) best = next;
  }
  return best;
}

Footprint stencil_footprint(const AnyGraph& graph, int32_t frames, int width) {
  const auto* chain = std::get_if<CtcChain>(&graph);
  const Size size = size_of(graph);
  const int64_t groups = (chain != nullptr ? chain->length() : size.nodes) / kGroup + 2;
  const int32_t chunks = chunks_in(frames);
  const int64_t cell = int64_t{8} * (2 * kGroup + kChunk + width);
  const int64_t tokens = int64_t{8} * kGroup * kChunk;  // of a group in a chunk
  const int64_t by_slot = (chunks + int64_t{2}) * 8 * kChunk * (size.slots + 1);
  const int64_t fixed =
      by_slot + (2 * cell + int64_t{16} * kGroup) * groups + 4 * tokens + kSmallArrays;
  const Footprint all{fixed, cell * groups, chunks, 1, tokens * groups * chunks};
  return bytes_of_rows(all) <= kStencilRowBytes ? all : checkpointed(all);
}

Footprint extended_footprint(const AnyGraph& graph, int32_t frames, int width) {
  const Size size = size_of(graph);
  const int64_t positions = size.nodes + (size.stages + 2) * width;
  // At worst each arc is a diagonal, with a lane each for its weight, term, count and plan.
  const int64_t plan = (44 * width + 48) * size.arcs + 48 * positions;
  // Emissions, the posteriors that measuring a drift needs, and a tile of occupancies.
  const int64_t padded = round_up(size.slots + 1, width);
  const int64_t tables = (frames + int64_t{1}) * (8 * padded + 4 * size.slots + 4) +
                         (16 + 8 * width) * padded + 4 * positions * width;
  return fastest(size.own_bytes + plan + tables, 8 * positions, frames, kGraphRowBytes);
}

Footprint scaled_footprint(const Graph& graph, const Tiles& tiles, int32_t frames, int width,
                           bool wants_counts) {
  const int64_t vector = int64_t{4} * width;
  const int64_t nodes = graph.num_nodes() + 3;
  const int64_t slots = round_up(static_cast<int64_t>(graph.columns.size()) + 1, width);
  const auto entering = static_cast<int64_t>(tiles.forward.arcs.size());
  const auto leaving = static_cast<int64_t>(tiles.backward.arcs.size());
  int64_t weights = int64_t{20} * graph.num_arcs() + 12 * entering + 4 * leaving;
  // Three rows of the backward pass, and one for the forward pass's hubs.
  int64_t vectors = 4 * (tiles.size + int64_t{1}) + 3 * slots +
                    static_cast<int64_t>(tiles.spares.size()) + frames + 2;
  if (wants_counts) {
    const TiledMatrix& counted = tiles.counted();
    weights += tiles.has_hubs() ? 4 * static_cast<int64_t>(counted.arcs.size()) : 0;
    vectors += kHistoryStride * (nodes + kTileRows * static_cast<int64_t>(counted.tiles.size()));
  }
  return fastest(weights + vectors * vector + 4 * nodes + 8 * slots, (nodes + slots) * vector,
                 frames, kAmpleRowBytes);
}

Footprint logs_footprint(const AnyGraph& graph, int32_t frames, int width, bool backward) {
  const Size size = size_of(graph);
  const int64_t lanes = width / 2;
  const int64_t positions = size.nodes + (size.stages + 2) * lanes;
  // Each lane of a diagonal has a weight, a term, a count and its part of the plan.
  const int64_t spent = std::min(lanes * size.arcs, thrifty_lanes(size.arcs));
  const int64_t plan = 40 * spent + 8 * size.arcs + (16 * lanes + 32) * positions;
  const int64_t fixed = size.own_bytes + plan + 32 * (size.slots + lanes);
  Footprint footprint = fastest(fixed, 16 * positions, frames, kGraphRowBytes);
  if (!backward) footprint.levels = kForwardOnly;
  return footprint;
}

Footprint matrix_footprint(int64_t size, int64_t column_bytes, int32_t frames, int width,
                           bool backward) {
  const int64_t fixed = (size + kRun) * (64 * width + 8);  // with two rows for a repeat
  Footprint footprint = fastest(fixed, (size + 1) * column_bytes, frames, kAmpleRowBytes);
  if (!backward) footprint.levels = kForwardOnly;
  return footprint;
}

Footprint matrix_path_footprint(int64_t size, int32_t frames) {
  return {(4 * int64_t{frames} + 32) * size + kSmallArrays, 0, frames, kForwardOnly};
}

}  // namespace asrloss::cpu
