#include "cpu/tiles.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "cpu/kindred_rows.h"
#include "cpu/problem.h"
#include "cpu/scratch.h"
#include "fsa/groups.h"

namespace asrloss::cpu {
namespace {

// In cycles, roughly. A sparse column loads a source for each row.
constexpr int64_t kDenseCost = 4;
constexpr int64_t kSparseCost = 10;
constexpr int kMostReadersWanted = 4;  // for a dense column
// Past this, looking for dense blocks would take seconds.
constexpr int32_t kMostArcsToSearch = 1 << 22;
// Rows are sorted only among so many, so that a pass over a large graph moves steadily through it.
constexpr int64_t kSortedRows = 1024;

struct Entry {
  int32_t source;
  int32_t arc;
};

using Row = std::vector<Entry>;  // sorted by source
using Members = std::array<int32_t, kTileRows>;

class Tiler {
 public:
  Tiler(const Graph& graph, std::vector<Row> rows) : graph_(graph), rows_(std::move(rows)) {
    for (Row& row : rows_) {
      std::stable_sort(row.begin(), row.end(),
                       [](const Entry& a, const Entry& b) { return a.source < b.source; });
    }
  }

  TiledMatrix run() {
    matrix_.stages.push_back(0);
    for (int32_t stage = 0; stage < graph_.num_stages(); ++stage) {
      add_stage(graph_.stages[stage], graph_.stages[stage + 1]);
    }
    for (size_t row = 0; row < matrix_.tiles.size() * kTileRows; ++row) {
      const int32_t node = matrix_.tiles[row / kTileRows].rows[row % kTileRows] / kOffsetUnit;
      if (node == graph_.num_nodes()) continue;
      matrix_.reach = std::max(matrix_.reach, node - static_cast<int32_t>(row));
    }
    const auto size = static_cast<int32_t>(rows_.size());
    if (size > graph_.num_nodes() + 1) add_stage(graph_.num_nodes() + 1, size);
    return std::move(matrix_);
  }

 private:
  struct Plan {
    Members members;
    int readers;  // the fewest rows that make a source's column dense
    int64_t cost;
  };

  void add_stage(int32_t first, int32_t last) {
    std::vector<int32_t> nodes(last - first);
    std::iota(nodes.begin(), nodes.end(), first);
    const auto is_before = [&](int32_t a, int32_t b) { return likeness(a) < likeness(b); };
    for (auto next = nodes.begin(); next != nodes.end();) {
      const auto begin =
          std::exchange(next, next + std::min<int64_t>(kSortedRows, nodes.end() - next));
      std::stable_sort(begin, next, is_before);
    }
    std::vector<Plan> plans = plan_all(nodes);
    int64_t entries = 0;
    for (const int32_t node : nodes) entries += static_cast<int64_t>(rows_[node].size());
    // At two cycles for three entries, the rows are in dense blocks already.
    if (entries <= kMostArcsToSearch && 3 * cost_of(plans) > 2 * entries) {
      std::stable_sort(nodes.begin(), nodes.end(), is_before);
      std::vector<Plan> others = plan_all(by_kin(nodes));
      // They lose the order of the nodes, and so must gain a tenth.
      if (!others.empty() && 10 * cost_of(others) < 9 * cost_of(plans)) plans.swap(others);
    }
    for (const Plan& each : plans) add_tile(each);
    matrix_.stages.push_back(static_cast<int32_t>(matrix_.tiles.size()));
  }

  static int64_t cost_of(const std::vector<Plan>& plans) {
    return std::accumulate(plans.begin(), plans.end(), int64_t{0},
                           [](int64_t sum, const Plan& each) { return sum + each.cost; });
  }

  // Rows of one length waste no padding, and those with the same middle source tend to share more.
  std::pair<int64_t, int32_t> likeness(int32_t node) const {
    const Row& row = rows_[node];
    return {-static_cast<int64_t>(row.size()), row.empty() ? 0 : row[row.size() / 2].source};
  }

  std::vector<int32_t> by_kin(const std::vector<int32_t>& nodes) const {
    // Numbered anew, so that a small stage of a large graph takes little time.
    std::vector<int32_t> sources;
    for (const int32_t node : nodes) {
      for (const Entry& entry : rows_[node]) sources.push_back(entry.source);
    }
    const size_t distinct = compact(sources.data(), sources.data() + sources.size()).size();
    std::vector<std::vector<int32_t>> rows;
    auto next = sources.begin();
    for (const int32_t node : nodes) {
      const auto first = std::exchange(next, next + static_cast<int64_t>(rows_[node].size()));
      rows.emplace_back(first, next);
    }
    std::vector<int32_t> order = order_by_kin(rows, static_cast<int32_t>(distinct), kTileRows);
    for (int32_t& index : order) index = nodes[index];
    return order;
  }

  // Calls `visit(source, arcs, readers)` for the sources of some rows, rising. `arcs` has each
  // row's arc from there, or the padding; a parallel arc comes in a visit of its own.
  template <class Visit>
  void merge(const Members& members, const Visit& visit) const {
    std::array<size_t, kTileRows> next{};
    const auto head = [&](int i) {
      const Row& row = rows_[members[i]];
      return next[i] < row.size() ? row[next[i]].source : kUnreachable;
    };
    while (true) {
      int32_t source = kUnreachable;
      for (int i = 0; i < kTileRows; ++i) source = std::min(source, head(i));
      if (source == kUnreachable) return;
      Members arcs{};
      int readers = 0;
      for (int i = 0; i < kTileRows; ++i) {
        const bool reads = head(i) == source;
        arcs[i] = reads ? rows_[members[i]][next[i]++].arc : graph_.num_arcs();
        readers += reads ? 1 : 0;
      }
      visit(source, arcs, readers);
    }
  }

  Plan plan(const Members& members) const {
    std::array<int64_t, kMostReadersWanted + 1> dense{};
    std::array<Members, kMostReadersWanted + 1> sparse{};
    merge(members, [&](int32_t /*source*/, const Members& arcs, int readers) {
      for (int wanted = 1; wanted <= kMostReadersWanted; ++wanted) {
        dense[wanted] += readers >= wanted ? 1 : 0;
        for (int i = 0; readers < wanted && i < kTileRows; ++i) {
          sparse[wanted][i] += arcs[i] != graph_.num_arcs() ? 1 : 0;
        }
      }
    });
    Plan best{members, 0, std::numeric_limits<int64_t>::max()};
    for (int wanted = 1; wanted <= kMostReadersWanted; ++wanted) {
      const int64_t longest = *std::max_element(sparse[wanted].begin(), sparse[wanted].end());
      const int64_t cost = kDenseCost * dense[wanted] + kSparseCost * longest;
      if (cost < best.cost) best = {members, wanted, cost};
    }
    return best;
  }

  std::vector<Plan> plan_all(const std::vector<int32_t>& nodes) const {
    std::vector<Plan> plans;
    for (size_t first = 0; first < nodes.size(); first += kTileRows) {
      Members members{};
      for (size_t i = 0; i < kTileRows; ++i) {
        members[i] = first + i < nodes.size() ? nodes[first + i] : graph_.num_nodes();
      }
      plans.push_back(plan(members));
    }
    return plans;
  }

  void add_weight(Tile& tile, int32_t arc) {
    matrix_.arcs.push_back(arc);
    tile.learns |= arc < graph_.num_arcs() && graph_.weights[arc].parameter != kNone;
  }

  void add_tile(const Plan& planned) {
    Tile tile{};
    tile.first_source = static_cast<int64_t>(matrix_.sources.size());
    tile.first_weight = static_cast<int64_t>(matrix_.arcs.size());
    for (int i = 0; i < kTileRows; ++i) {
      const int32_t node = planned.members[i];
      tile.rows[i] = node * kOffsetUnit;
      tile.slots[i] = node < graph_.num_emitting() ? graph_.slots[node] * kOffsetUnit : 0;
    }
    std::array<Row, kTileRows> rest;
    merge(planned.members, [&](int32_t source, const Members& arcs, int readers) {
      if (readers >= planned.readers) {
        matrix_.sources.push_back(source * kOffsetUnit);
        ++tile.dense;
        for (const int32_t arc : arcs) add_weight(tile, arc);
        return;
      }
      for (int i = 0; i < kTileRows; ++i) {
        if (arcs[i] != graph_.num_arcs()) rest[i].push_back({source, arcs[i]});
        tile.sparse = std::max(tile.sparse, static_cast<int32_t>(rest[i].size()));
      }
    });
    for (Row& row : rest) row.resize(tile.sparse, {0, graph_.num_arcs()});
    for (int32_t column = 0; column < tile.sparse; ++column) {
      for (const Row& row : rest) {
        matrix_.sources.push_back(row[column].source * kOffsetUnit);
        add_weight(tile, row[column].arc);
      }
    }
    matrix_.tiles.push_back(tile);
  }

  const Graph& graph_;
  std::vector<Row> rows_;
  TiledMatrix matrix_;
};

// The arcs into each node, the filler and each hub.
std::vector<Row> entering_rows(const Graph& graph, const std::vector<int32_t>& leaders) {
  std::vector<Row> rows(graph.num_nodes() + 1);
  std::vector<int32_t> hubs(leaders.size(), kNone);
  if (!leaders.empty()) {
    std::vector<bool> needs_hub(leaders.size());
    for (int32_t arc = 0; arc < graph.first_arc[graph.num_emitting()]; ++arc) {
      needs_hub[graph.sources[arc]] = true;
    }
    for (int32_t node = 0; node < graph.num_nodes(); ++node) {
      if (!needs_hub[node]) continue;
      if (leaders[node] == node) {
        hubs[node] = static_cast<int32_t>(rows.size());
        rows.emplace_back();
      }
      rows[hubs[leaders[node]]].push_back({node, graph.num_arcs() + 1});
    }
  }
  for (int32_t node = 0; node < graph.num_nodes(); ++node) {
    const bool reads_hubs = !leaders.empty() && node < graph.num_emitting();
    for (int32_t arc = graph.first_arc[node]; arc < graph.first_arc[node + 1]; ++arc) {
      const int32_t source = reads_hubs ? hubs[graph.sources[arc]] : graph.sources[arc];
      if (source != kNone) rows[node].push_back({source, arc});
    }
  }
  return rows;
}

std::vector<Row> transposed(const std::vector<Row>& rows) {
  std::vector<Row> columns(rows.size());
  for (size_t node = 0; node < rows.size(); ++node) {
    for (const Entry& entry : rows[node]) {
      columns[entry.source].push_back({static_cast<int32_t>(node), entry.arc});
    }
  }
  return columns;
}

// Gives the rows of the backward tiles their bins, and returns the slots of the spare ones.
std::vector<int32_t> assign_bins(const Graph& graph, TiledMatrix& backward) {
  std::vector<int32_t> spares;
  // Nodes that come in turn take turns among some bins, so that none waits for the sum before it.
  constexpr int32_t kMostTurns = 4;
  const auto num_slots = static_cast<int32_t>(graph.columns.size());
  const auto tile_of = [&](size_t row) -> Tile& { return backward.tiles[row / kTileRows]; };
  const Groups readers =
      group(size_t{kTileRows} * backward.stages[1], num_slots + 1, [&](size_t row) {
        const int32_t node = tile_of(row).rows[row % kTileRows] / kOffsetUnit;
        return node == 0 || node == graph.num_nodes() ? num_slots : graph.slots[node];
      });
  for (int32_t slot = 0; slot < num_slots; ++slot) {
    const int32_t count = readers.first[slot + 1] - readers.first[slot];
    const int32_t turns = std::min((count + kRun - 1) / kRun, kMostTurns);
    const auto before = static_cast<int32_t>(spares.size());
    for (int32_t rank = 0; rank < count; ++rank) {
      const int32_t bin = rank / (turns * kRun) * turns + rank % turns;
      if (before + bin > static_cast<int32_t>(spares.size())) spares.push_back(slot);
      const int32_t row = readers.order[readers.first[slot] + rank];
      tile_of(row).bins[row % kTileRows] =
          (bin == 0 ? slot : num_slots + before + bin - 1) * kOffsetUnit;
    }
  }
  return spares;
}

}  // namespace

Tiles::Tiles(const Graph& graph, std::vector<int32_t> twins_leaders, bool wants_counts)
    : leaders(std::move(twins_leaders)) {
  std::vector<Row> entering = entering_rows(graph, leaders);
  check_workspace(64 * entering.size());  // two rows of 8 lanes; so offsets fit in 32 bits too
  size = static_cast<int32_t>(entering.size());
  backward = Tiler(graph, transposed(entering)).run();
  forward = Tiler(graph, std::move(entering)).run();
  if (wants_counts && has_hubs()) without_hubs = Tiler(graph, entering_rows(graph, {})).run();
  spares = assign_bins(graph, backward);
  for (int32_t arc = 0; arc < graph.first_final_arc(); ++arc) {
    if (graph.weights[arc].parameter != kNone) learning_sources.push_back(graph.sources[arc]);
  }
  learning_sources =
      compact(learning_sources.data(), learning_sources.data() + learning_sources.size());
}

}  // namespace asrloss::cpu
