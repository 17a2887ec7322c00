#include "cpu/tiles.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "cpu/kindred_rows.h"
#include "cpu/problem.h"
#include "fsa/groups.h"

namespace asrloss::cpu {
namespace {

// In cycles, roughly. A sparse column loads a source for each row, mostly from the second cache.
constexpr int64_t kDenseCost = 5;
constexpr int64_t kSparseCost = 20;
constexpr int kMostReadersWanted = 3;  // for a dense column
// Past this, looking for dense blocks would take seconds.
constexpr int32_t kMostArcsToSearch = 1 << 22;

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
    rows_.emplace_back();  // the filler node's
  }

  TiledMatrix run() {
    matrix_.stages.push_back(0);
    for (int32_t stage = 0; stage < graph_.num_stages(); ++stage) {
      std::vector<int32_t> nodes(graph_.stages[stage + 1] - graph_.stages[stage]);
      std::iota(nodes.begin(), nodes.end(), graph_.stages[stage]);
      std::stable_sort(nodes.begin(), nodes.end(),
                       [&](int32_t a, int32_t b) { return likeness(a) < likeness(b); });
      std::vector<Plan> plans = plan_all(nodes);
      int64_t entries = 0;
      for (const int32_t node : nodes) entries += static_cast<int64_t>(rows_[node].size());
      // At a cycle for each entry, the rows are in dense blocks already.
      if (entries <= kMostArcsToSearch && cost_of(plans) > entries) {
        std::vector<Plan> others = plan_all(by_kin(nodes));
        if (!others.empty() && cost_of(others) < cost_of(plans)) plans.swap(others);
      }
      for (const Plan& each : plans) add_tile(each);
      matrix_.stages.push_back(static_cast<int32_t>(matrix_.tiles.size()));
    }
    return std::move(matrix_);
  }

 private:
  struct Plan {
    Members members;
    int readers;  // the fewest rows that make a source's column dense
    int64_t cost;
  };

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
    tile.learns |= arc != graph_.num_arcs() && graph_.weights[arc].parameter != kNone;
  }

  void add_tile(const Plan& planned) {
    Tile tile{planned.members,
              0,
              0,
              static_cast<int64_t>(matrix_.sources.size()),
              static_cast<int64_t>(matrix_.arcs.size()),
              false};
    std::array<Row, kTileRows> rest;
    merge(planned.members, [&](int32_t source, const Members& arcs, int readers) {
      if (readers >= planned.readers) {
        matrix_.sources.push_back(source);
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
