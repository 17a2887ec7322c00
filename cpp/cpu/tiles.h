// A shared graph's arcs arranged for vectors that run across utterances.
//
// One step of the recursion is a sparse matrix product. Rows are taken kTileRows at a time, each
// with its sum in a register. A source that several of them read is a dense column of the tile and
// is loaded once, so a bigram or ASG's transitions run as a dense product without being declared.
// Rows share a tile by length or by common sources (kindred_rows.h), whichever costs less.
//
// If the graph has twins (twins.h), every arc into an emitting node leaves from a hub: a further
// non-emitting node that sums a node and its twins. The hubs are numbered after the filler, and are
// a last stage.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "fsa/graph.h"

namespace asrloss::cpu {

constexpr int kTileRows = 8;

// Arc counts are sums over time of outer products. They are taken kHistory frames at a time, from
// copies that hold each node's frames side by side, so that the sums stay in registers.
constexpr int64_t kHistory = 32;
constexpr int64_t kHistoryStride = kHistory + 1;

// Tiles name a node, slot or bin by an offset: its number times this. An address can scale that to
// a vector of 8 lanes, which saves an instruction at every use.
constexpr int32_t kOffsetUnit = 4;

struct Tile {
  std::array<int32_t, kTileRows> rows;   // nodes; a short tile is filled with node `num_nodes`
  std::array<int32_t, kTileRows> slots;  // of emitting nodes
  std::array<int32_t, kTileRows> bins;   // where the backward pass sums their occupancies
  int32_t dense;                         // columns of one source and kTileRows weights
  int32_t sparse;                        // then columns of kTileRows sources and weights
  int64_t first_source;
  int64_t first_weight;
  bool learns;  // whether any of its arcs has a parameter
};

struct TiledMatrix {
  std::vector<Tile> tiles;
  std::vector<int32_t> stages;  // the tiles of stage s are [stages[s], stages[s + 1])
  std::vector<int32_t> sources;
  // For each weight, its arc. `num_arcs` is padding, and the one after it an arc into a hub.
  std::vector<int32_t> arcs;
  // The most by which a row's node lies past the row's own place, hubs aside.
  int32_t reach = 0;
};

struct Tiles {
  Tiles(const Graph& graph, std::vector<int32_t> twins_leaders, bool wants_counts);

  bool has_hubs() const { return !leaders.empty(); }
  // Where arcs are counted: `forward`, unless that has hubs.
  const TiledMatrix& counted() const { return without_hubs ? *without_hubs : forward; }
  bool can_count() const { return !has_hubs() || without_hubs; }

  std::vector<int32_t> leaders;
  int32_t size;  // the nodes, the filler and the hubs

  TiledMatrix forward;   // a row holds the arcs into a node
  TiledMatrix backward;  // a row holds the arcs out of a node, final arcs aside
  std::optional<TiledMatrix> without_hubs;

  std::vector<int32_t> learning_sources;  // the nodes that an arc with a parameter leaves

  // The first bins are the slots. One that has over kRun nodes has spare bins too, and this gives
  // the slot of each, rising.
  std::vector<int32_t> spares;
};

}  // namespace asrloss::cpu
