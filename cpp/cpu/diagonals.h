// A graph's arcs arranged for vectors that run across its nodes.
//
// Nodes are cut into blocks of one vector each. The arcs into a block that span the same distance
// form a diagonal, whose sources are one unaligned load. Transcripts need a few diagonals a block;
// the worst graph needs one per arc.
#pragma once

#include <cstdint>
#include <vector>

#include "fsa/graph.h"

namespace asrloss::cpu {

// The most lanes that a thrifty plan spends on so many arcs. A small graph may waste any number.
constexpr int64_t thrifty_lanes(int64_t arcs) { return 2 * arcs + (int64_t{1} << 19); }

struct Diagonals {
  struct Block {
    int32_t first;  // its diagonals are [first, last)
    int32_t last;
    int32_t earliest;   // the fewest frames from the start to any of its nodes
    int32_t remaining;  // the fewest from any of them to the end
    int32_t low;        // the emitting nodes that it reads lie in the blocks [low, high)
    int32_t high;
  };

  Diagonals(const Graph& graph, int32_t width, bool is_thrifty = false);

  bool gave_up = false;  // at `thrifty_lanes` for the arcs so far; then nothing else is valid
  // Each stage begins a new block, so a node's position is its number plus the padding so far.
  std::vector<int32_t> positions;
  std::vector<Block> blocks;
  int32_t emitting_blocks = 0;
  std::vector<int32_t> slots;    // by position, for the emitting blocks
  std::vector<int32_t> origins;  // for each diagonal, the position that lane 0 reads; above -width
  std::vector<int32_t> arcs;     // for each diagonal and lane, the arc, or kNone
  int32_t most_diagonals = 0;    // in any block
  int32_t most_leaving = 0;      // of the arcs out of any node
  int32_t fewest_frames = 0;
};

}  // namespace asrloss::cpu
