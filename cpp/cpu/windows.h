// Many small graphs, each scored on every window of a few frames: the work of a convolution.
//
// As a Job that would be thousands of tiny tasks. Here a group of windows lies across the lanes,
// and all graphs share its emissions. No posteriors are kept, since the backward pass can repeat
// the forward one in less time than it would take to store them.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "cpu/graph_batch.h"
#include "cpu/kernels.h"
#include "fsa/scoring.h"

namespace asrloss::cpu {

constexpr int kWindowsInGroup = 16;  // for any instruction set, so sums keep their order

struct Windows {
  struct Entry {
    const Graph* graph;
    int64_t index;       // among the graphs
    int64_t first_node;  // in `slots` and `times`
    int64_t first_arc;   // in `weights`
    int64_t first_parameter;
    double offset;  // what `weights` lack along any path
  };

  // The graphs must be shared ones whose nodes all emit. They take their parameters in turn. Window
  // i of a sequence is the `size` frames from i * `stride` on. If its frames' best scores add up to
  // less than `lowest`, its totals are -inf.
  Windows(std::vector<std::shared_ptr<const GraphBatch>> graphs, Range<double> parameters,
          int32_t size, int64_t stride, double lowest, Semiring semiring);

  int64_t num_entries() const { return static_cast<int64_t>(entries.size()); }
  int64_t in_sequence(const ScoreArray& scores) const {
    return scores.frames < size ? 0 : (scores.frames - size) / stride + 1;
  }
  int64_t count(const ScoreArray& scores) const { return scores.sequences * in_sequence(scores); }

  // Writes the (windows, graphs) log totals, and for each window whether it is in doubt. If it is,
  // its totals mean nothing, it gets no gradient, and a Job must score it.
  void forward(const ScoreArray& scores, double* totals, bool* doubts, const Kernels& kernels,
               int threads) const;
  // `of_windows` is (windows, size, columns) in the type of the scores. It and `of_parameters`,
  // which may be null, must hold zeros.
  void backward(const ScoreArray& scores, const double* upstream, bool* doubts, void* of_windows,
                double* of_parameters, const Kernels& kernels, int threads) const;

  std::vector<std::shared_ptr<const GraphBatch>> graphs;
  int32_t size;
  int64_t stride;
  double lowest;
  Semiring semiring;
  std::vector<Entry> entries;    // by size, which makes branches predictable
  std::vector<int32_t> columns;  // that any graph reads
  std::vector<int32_t> slots;    // for each node, its place in `columns`
  // For each node, the first and the last time at which a whole path can be in it.
  std::vector<std::pair<int32_t, int32_t>> times;
  std::vector<double> weights;  // at most 1; logs in the tropical semiring
  // A total is in doubt unless its log, less the offset and the frames' best scores, is above this.
  double least;
};

// The arrays of one pass, as `forward` and `backward` describe them.
struct WindowPass {
  ScoreArray scores;
  double* totals;  // null on the way back
  bool* doubts;
  const double* upstream;
  void* of_windows;
  double* counts;  // (groups, arcs), weighted by `upstream`; may be null
};

}  // namespace asrloss::cpu
