// A shared graph's arcs arranged for vectors that run across utterances.
//
// One step of the recursion is a sparse matrix product. Rows are taken kTileRows at a time, each
// with its sum in a register. A source that several of them read is a dense column of the tile and
// is loaded once, so a bigram or ASG's transitions run as a dense product without being declared.
// Rows share a tile by length or by common sources (kindred_rows.h), whichever costs less.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "fsa/graph.h"

namespace asrloss::cpu {

constexpr int kTileRows = 8;

// Arc counts are sums over time of outer products. They are taken kHistory frames at a time, from
// copies that hold each node's frames side by side, so that the sums stay in registers.
constexpr int64_t kHistory = 32;
constexpr int64_t kHistoryStride = kHistory + 1;

struct Tile {
  std::array<int32_t, kTileRows> rows;  // nodes; a short tile is filled with node `num_nodes`
  int32_t dense;                        // columns of one source and kTileRows weights
  int32_t sparse;                       // then columns of kTileRows sources and weights
  int64_t first_source;
  int64_t first_weight;
  bool learns;  // whether any of its arcs has a parameter
};

struct TiledMatrix {
  std::vector<Tile> tiles;
  std::vector<int32_t> stages;  // the tiles of the graph's stage s are [stages[s], stages[s + 1])
  std::vector<int32_t> sources;
  std::vector<int32_t> arcs;  // for each weight, its arc; `num_arcs` where it is padding
};

struct Tiles {
  explicit Tiles(const Graph& graph);

  TiledMatrix forward;   // a row holds the arcs into a node
  TiledMatrix backward;  // a row holds the arcs out of a node, final arcs aside

  // Where each emitting node's occupancy is summed. The first bins are the slots. One that has over
  // kRun nodes has spare bins too, and `spares` gives the slot of each, rising.
  std::vector<int32_t> bins;
  std::vector<int32_t> spares;
};

}  // namespace asrloss::cpu
