// The layout that every kernel scores.
//
// A node is a state together with the one column that it reads, so an emission is applied once per
// node and not once per arc. With v[t][n] the weight of the paths that are in node n after t
// frames:
//
//   emitting n:      v[t][n] = e[t][n] * sum over arcs m -> n of w v[t - 1][m]
//   non-emitting n:  v[t][n] =           sum over arcs m -> n of w v[t][m]
//   total                    =           sum over final arcs  of w v[T][m]
//
// where e[t][n] is exp(scores[t - 1][column of n]).
//
// Node 0 is the start: it counts as emitting, has no arc into it, and v[0][0] = 1.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "fsa/acceptor.h"

namespace asrloss {

constexpr int32_t kUnreachable = std::numeric_limits<int32_t>::max();

struct Graph {
  std::vector<int32_t> columns;  // the distinct columns that the graph names, rising
  std::vector<int32_t> slots;    // for each emitting node, its place in `columns`
  // Stage s holds nodes [stages[s], stages[s + 1]). Stage 0 emits; a later one reads only the
  // stages before it.
  std::vector<int32_t> stages;
  // The arcs into node n are [first_arc[n], first_arc[n + 1]); the final arcs follow them all.
  std::vector<int32_t> first_arc;
  std::vector<int32_t> sources;
  std::vector<Weight> weights;
  std::vector<int32_t> tokens;  // for each arc, the token that it begins, or kNone
  int32_t num_parameters = 0;   // one past the highest parameter

  int32_t num_stages() const { return static_cast<int32_t>(stages.size()) - 1; }
  int32_t num_emitting() const { return stages[1]; }
  int32_t num_nodes() const { return stages.back(); }
  int32_t num_arcs() const { return first_arc.back(); }
  int32_t first_final_arc() const { return first_arc[num_nodes()]; }
  int32_t max_arcs_into_node() const;
  // Whether each node but the start emits, and is entered only from itself and from the one before;
  // and the last alone is final. So is ASG's graph of one token sequence.
  bool is_chain_of_loops() const;
};

// For each node, the fewest frames that lead to it, or kUnreachable; last, the same for the end.
std::vector<int32_t> frames_from_start(const Graph& graph);
// For each node, the fewest frames that lead from it to the end, or kUnreachable.
std::vector<int32_t> frames_to_end(const Graph& graph);

// Replaces each of `values` by its place among their distinct values, and returns those, rising.
std::vector<int32_t> compact(int32_t* first, int32_t* last);

class GraphBuilder {
 public:
  static constexpr int32_t kStart = 0;
  static constexpr int32_t kEnd = -1;  // the destination of final arcs

  void reserve(size_t nodes, size_t arcs);
  // Emitting nodes keep their order; kernels are fastest when arcs join close ones.
  int32_t add_emitting(int32_t column);
  int32_t add_non_emitting() { return add_emitting(kNone); }
  // A node that reads what `node` of `graph` reads. `node` is not the start.
  int32_t add_like(const Graph& graph, int32_t node) {
    return add_emitting(node < graph.num_emitting() ? graph.columns[graph.slots[node]] : kNone);
  }
  void add_arc(int32_t source, int32_t destination, Weight weight = {}, int32_t token = kNone);

  // Throws std::invalid_argument if non-emitting nodes form a cycle.
  Graph finish() const;

 private:
  std::vector<int32_t> stage_of_nodes() const;

  std::vector<int32_t> columns_{0};
  std::vector<Arc> arcs_;  // the label holds the token
};

// The graph of an acceptor whose labels are columns.
Graph lay_out(const Acceptor& acceptor);

}  // namespace asrloss
