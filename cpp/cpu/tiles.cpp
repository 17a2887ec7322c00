#include "cpu/tiles.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "cpu/problem.h"
#include "fsa/groups.h"

namespace asrloss::cpu {
namespace {

// A dense column costs about as much as this many sparse entries.
constexpr int kRowsWorthDense = 3;

struct Entry {
  int32_t source;
  int32_t arc;
};

using Row = std::vector<Entry>;  // sorted by source

class Tiler {
 public:
  Tiler(const Graph& graph, std::vector<Row> rows) : graph_(graph), rows_(std::move(rows)) {
    for (Row& row : rows_) {
      std::stable_sort(row.begin(), row.end(),
                       [](const Entry& a, const Entry& b) { return a.source < b.source; });
    }
    rows_.emplace_back();  // the filler node's
  }

  TiledMatrix run() {
    matrix_.stages.push_back(0);
    for (int32_t stage = 0; stage < graph_.num_stages(); ++stage) {
      std::vector<int32_t> nodes(graph_.stages[stage + 1] - graph_.stages[stage]);
      std::iota(nodes.begin(), nodes.end(), graph_.stages[stage]);
      std::stable_sort(nodes.begin(), nodes.end(),
                       [&](int32_t a, int32_t b) { return likeness(a) < likeness(b); });
      for (size_t first = 0; first < nodes.size(); first += kTileRows) {
        std::array<int32_t, kTileRows> members{};
        for (size_t i = 0; i < kTileRows; ++i) {
          members[i] = first + i < nodes.size() ? nodes[first + i] : graph_.num_nodes();
        }
        add_tile(members);
      }
      matrix_.stages.push_back(static_cast<int32_t>(matrix_.tiles.size()));
    }
    return std::move(matrix_);
  }

 private:
  // Rows of one length waste no padding, and those with the same middle source tend to share more.
  std::pair<int64_t, int32_t> likeness(int32_t node) const {
    const Row& row = rows_[node];
    return {-static_cast<int64_t>(row.size()), row.empty() ? 0 : row[row.size() / 2].source};
  }

  void add_weight(Tile& tile, int32_t arc) {
    matrix_.arcs.push_back(arc);
    tile.learns |= arc != graph_.num_arcs() && graph_.weights[arc].parameter != kNone;
  }

  void add_tile(const std::array<int32_t, kTileRows>& members) {
    Tile tile{members,
              0,
              0,
              static_cast<int64_t>(matrix_.sources.size()),
              static_cast<int64_t>(matrix_.arcs.size()),
              false};
    std::array<size_t, kTileRows> next{};
    std::array<Row, kTileRows> rest;
    const auto head = [&](int i) {
      const Row& row = rows_[members[i]];
      return next[i] < row.size() ? row[next[i]].source : kUnreachable;
    };
    while (true) {
      int32_t source = kUnreachable;
      for (int i = 0; i < kTileRows; ++i) source = std::min(source, head(i));
      if (source == kUnreachable) break;
      int readers = 0;
      for (int i = 0; i < kTileRows; ++i) readers += head(i) == source ? 1 : 0;
      const bool dense = readers >= kRowsWorthDense;
      if (dense) {
        matrix_.sources.push_back(source);
        ++tile.dense;
      }
      for (int i = 0; i < kTileRows; ++i) {
        const bool reads = head(i) == source;
        const int32_t arc = reads ? rows_[members[i]][next[i]++].arc : graph_.num_arcs();
        if (dense) {
          add_weight(tile, arc);
        } else if (reads) {
          rest[i].push_back({source, arc});
          tile.sparse = std::max(tile.sparse, static_cast<int32_t>(rest[i].size()));
        }
      }
    }
    for (Row& row : rest) row.resize(tile.sparse, {0, graph_.num_arcs()});
    for (int32_t column = 0; column < tile.sparse; ++column) {
      for (const Row& row : rest) {
        matrix_.sources.push_back(row[column].source);
        add_weight(tile, row[column].arc);
      }
    }
    matrix_.tiles.push_back(tile);
  }

  const Graph& graph_;
  std::vector<Row> rows_;
  TiledMatrix matrix_;
};

}  // namespace

Tiles::Tiles(const Graph& graph) {
  std::vector<Row> entering(graph.num_nodes());
  std::vector<Row> leaving(graph.num_nodes());
  for (int32_t node = 0; node < graph.num_nodes(); ++node) {
    for (int32_t arc = graph.first_arc[node]; arc < graph.first_arc[node + 1]; ++arc) {
      entering[node].push_back({graph.sources[arc], arc});
      leaving[graph.sources[arc]].push_back({node, arc});
    }
  }
  forward = Tiler(graph, std::move(entering)).run();
  backward = Tiler(graph, std::move(leaving)).run();

  const auto num_slots = static_cast<int32_t>(graph.columns.size());
  const Groups readers =
      group(graph.slots.size() - 1, num_slots, [&](size_t i) { return graph.slots[i + 1]; });
  bins.resize(graph.slots.size());
  for (int32_t slot = 0; slot < num_slots; ++slot) {
    for (int32_t i = readers.first[slot], rank = 0; i < readers.first[slot + 1]; ++i, ++rank) {
      if (rank > 0 && rank % kRun == 0) spares.push_back(slot);
      bins[readers.order[i] + 1] =
          rank < kRun ? slot : num_slots + static_cast<int32_t>(spares.size()) - 1;
    }
  }
}

}  // namespace asrloss::cpu
