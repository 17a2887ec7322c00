#include "cpu/diagonals.h"

#include <algorithm>

#include "cpu/problem.h"

namespace asrloss::cpu {

Diagonals::Diagonals(const Graph& graph, int32_t width, bool is_thrifty)
    : positions(graph.num_nodes()) {
  int32_t size = 0;
  for (int32_t stage = 0; stage < graph.num_stages(); ++stage) {
    for (int32_t node = graph.stages[stage]; node < graph.stages[stage + 1]; ++node) {
      positions[node] = size++;
    }
    size = static_cast<int32_t>(round_up(size, width));
    if (stage == 0) emitting_blocks = size / width;
  }
  slots = graph.slots;
  slots.resize(static_cast<size_t>(emitting_blocks) * width);

  blocks.assign(size / width, {0, 0, kUnreachable, kUnreachable, emitting_blocks, 0});
  // The latest diagonal of each origin. Parallel arcs need one each, so they are chained.
  std::vector<int32_t> latest(size + width, kNone);
  std::vector<int32_t> previous;
  const size_t usual = 4 * blocks.size();
  previous.reserve(usual);
  origins.reserve(usual);
  arcs.reserve(usual * width);
  std::vector<int32_t> leaving(graph.num_nodes());
  for (int32_t node = 0; node < graph.num_nodes(); ++node) {
    Block& block = blocks[positions[node] / width];
    const int64_t lane = positions[node] % width;
    if (lane == 0) block.first = static_cast<int32_t>(origins.size());
    for (int32_t arc = graph.first_arc[node]; arc < graph.first_arc[node + 1]; ++arc) {
      const int32_t source = graph.sources[arc];
      most_leaving = std::max(most_leaving, ++leaving[source]);
      if (source < graph.num_emitting()) {
        block.low = std::min(block.low, source / width);
        block.high = std::max(block.high, source / width + 1);
      }
      const auto origin = static_cast<int32_t>(positions[source] - lane);
      int64_t diagonal = latest[origin + width];
      while (diagonal >= block.first && arcs[diagonal * width + lane] != kNone) {
        diagonal = previous[diagonal];
      }
      if (diagonal < block.first) {
        diagonal = static_cast<int64_t>(origins.size());
        previous.push_back(latest[origin + width]);
        latest[origin + width] = static_cast<int32_t>(diagonal);
        origins.push_back(origin);
        arcs.resize(arcs.size() + width, kNone);
      }
      arcs[diagonal * width + lane] = arc;
    }
    block.last = static_cast<int32_t>(origins.size());
    most_diagonals = std::max(most_diagonals, block.last - block.first);
    gave_up =
        is_thrifty && static_cast<int64_t>(arcs.size()) > thrifty_lanes(graph.first_arc[node + 1]);
    if (gave_up) return;
  }

  const std::vector<int32_t> from_start = frames_from_start(graph);
  const std::vector<int32_t> to_end = frames_to_end(graph);
  fewest_frames = from_start.back();
  for (int32_t node = 0; node < graph.num_nodes(); ++node) {
    Block& block = blocks[positions[node] / width];
    block.earliest = std::min(block.earliest, from_start[node]);
    block.remaining = std::min(block.remaining, to_end[node]);
  }
}

}  // namespace asrloss::cpu
