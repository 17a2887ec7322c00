// What the host's plan (device/job.h) hands to the kernels, and the functions that launch them.
//
// The host never learns how an utterance fares. It launches every tier of arithmetic that might be
// needed, and the blocks of an item that does not need a tier return at once.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/graph.h"
#include "cuda/span.h"
#include "fsa/reduction.h"
#include "fsa/scoring.h"
#include "fsa/totals.h"

namespace asrloss::cuda {

// mantissa * 2^exponent
template <class Real>
struct alignas(2 * sizeof(Real)) Extended {
  Real mantissa;
  int32_t exponent;
};

// A log as an unevaluated sum, which holds a mask such as -3e38 and the scores beside it.
struct alignas(16) Wide {
  double high;
  double low;
};

// In the order in which they run, after the scaled tier that large shared graphs start in.
enum class Tier : uint8_t {
  kExtended,  // float32 mantissas
  kRepeat,    // float64 mantissas, forward only, for a total so near zero that its drift matters
  kLogs,
};

// The largest float that any thread has offered; -inf at first. Being an integer maximum, it does
// not depend on their order.
struct Maximum {
  uint32_t key = 0;
};

// What is known of a set of emissions, each divided by its frame's best, or of arc weights.
struct Extremes {
  Maximum depth;         // minus the lowest log that is no mask
  Maximum highest_mask;  // the highest finite log below -kRange
  int32_t has_nan = 0;   // or +inf
};

// The arc weights of one graph in one term.
struct Weights {
  const DeviceGraph* graph = nullptr;
  Span<const double> parameters;
  int64_t first_link = 0;  // in the call's arrays of weights
  Extremes extremes;
  Maximum top_emitting;
  Maximum top_silent;
  Maximum top_final;
  Maximum top_flushed;  // the highest that underflows in the scaled tier, as a log
  float cover = 0;      // what makes up for those; see scaled.cuh
};

// One utterance in one term.
struct Item {
  const DeviceGraph* graph = nullptr;
  int64_t weights = 0;
  int64_t sequence = 0;
  int64_t start = 0;
  int32_t frames = 0;
  bool is_short = false;  // whether every path needs more frames

  int64_t first_time = 0;   // in the arrays with frames + 1 entries for each item
  int64_t first_entry = 0;  // in the emissions and the posteriors, which are (frames, slots)
  int64_t first_count = -1;
  int64_t first_token = 0;
  int64_t row_cells_before = 0;  // over the items before it, the sum of one row each
  int64_t all_cells_before = 0;  // and of frames + 1 rows each

  // The kernels' notes. Each flag is set by an earlier launch than any that reads it.
  bool needs_scaled = false;
  bool needs_extended = false;
  bool needs_repeat = false;
  bool needs_logs = false;
  bool fell_back = false;
  Extremes extremes;
  LogTotal total;
};

// Memory that lasts from the forward call to the backward one.
struct Results {
  Span<std::byte> reals;  // posteriors and arc counts: double for float64 scores, else float
  Span<int32_t> tokens;   // for each best path, its length and then its tokens, last first
  Span<int8_t> codes;     // (2, utterances): the status, and 1 after a fallback
  Report report;
};

struct Call {
  ScoreArray scores{};
  ScoreArray levels{};  // as in cpu/request.h
  int64_t utterances = 0;
  Semiring semiring = Semiring::kLog;
  bool wants_gradient = false;
  Span<Item> items;  // (terms, utterances)
  Span<Weights> weights;

  // Sequence s holds the utterances [first_segment[s], first_segment[s + 1]) of `segments`.
  Span<const int32_t> first_segment;
  Span<const int32_t> segments;

  Loss loss;
  Results results;

  // Scratch, which only the forward call has. What no tier of the call reads is empty.
  Span<double> references;  // by time: the frame's best score
  Span<Wide> normalisers;   // by time: room for the total as that time sees it
  Span<Extended<float>> emissions;
  Span<double> log_weights;  // these four by link
  Span<Extended<float>> single_weights;
  Span<Extended<double>> double_weights;
  Span<float> scaled_weights;
  Span<std::byte> rows;  // each wave and each set of lanes in turn has all of it
};

// Items that a tier sweeps at once, with a block for each item and direction.
struct Wave {
  Tier tier = Tier::kLogs;
  int64_t first = 0;
  int64_t count = 0;
  int32_t directions = 1;
  bool stores = false;  // whether every row is kept, beside the two that the sweep works in
  int64_t row_cells_before = 0;  // those of its first item
  int64_t all_cells_before = 0;
  int32_t most_frames = 0;
  int32_t most_nodes = 0;
  int32_t most_counted_arcs = 0;
  int64_t useful_threads = 0;
};

// The most nodes, and the most wide nodes, that either direction has in one turn of a frame.
struct Turn {
  int32_t nodes = 0;
  int32_t wide_nodes = 0;
};

// Items of one shared graph that the scaled tier sweeps at once. Its arrays have them innermost.
struct Lanes {
  DeviceGraph graph;
  Span<const Turn> turns;  // in host memory; one for each stage
  int64_t first = 0;
  int64_t weights = 0;
  int64_t first_link = 0;
  int32_t count = 0;
  int32_t width = 0;  // `count`, rounded up to whole warps unless memory is short
  int32_t frames = 0;
  bool wants_counts = false;
  Span<const int32_t> lengths;  // (width); -1 where there is no item
  Span<float> rows;             // (2, frames + 1, nodes, width)
  Span<float> emissions;        // (frames, slots, width)
  Span<uint32_t> peaks;         // (2, frames + 1, width): the bits of a row's highest value
  Span<float> roots;            // (frames + 1, width)
  Span<double> leaks;           // (frames + 1, width)
};

// In host memory.
struct Plan {
  Call call;
  int32_t most_frames = 0;
  int32_t most_arcs = 0;
  int32_t shared_bytes = 0;  // the most that a block may ask for
  Span<const Lanes> lanes;
  Span<const Wave> waves;
};

struct Queue {
  int32_t device;
  void* stream;
};

// Each returns null, or else what went wrong. None of them waits for the device.
struct Library {
  // Checks that the device can run the kernels, and tells its shared memory for a block.
  const char* (*probe)(int32_t device, int32_t* shared_bytes);
  const char* (*forward)(const Plan& plan, const Extra& extra, void* value, Queue queue);
  // `upstream` is the gradient of the value. Every element of `gradient` is written.
  const char* (*score_gradient)(const Call& call, const void* upstream, const ScoreArray& gradient,
                                Queue queue);
  // This one adds to `gradient`.
  const char* (*parameter_gradient)(const Call& call, const void* upstream, int64_t term,
                                    const Uses& uses, Span<double> gradient, Queue queue);
};

}  // namespace asrloss::cuda

extern "C" __attribute__((visibility("default"))) const asrloss::cuda::Library*
asrloss_cuda_library();
