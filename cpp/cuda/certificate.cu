// From the rows of the scaled tier (scaled.cuh): posteriors, leaks, verdicts and arc counts.
#include "cuda/launches.cuh"
#include "cuda/scaled.cuh"

namespace asrloss::cuda {
namespace {

// Over some nodes, in float64, since a product of two values need not fit a float.
struct Sums {
  double products = 0;
  double values = 0;

  ASRLOSS_DEVICE void add(double forward, double backward) {
    products = fma(forward, backward, products);
    values += forward + backward;
  }
};

ASRLOSS_DEVICE Sums sum_readers(const DeviceGraph& graph, int64_t slot, const Lane<float>& forward,
                                const Lane<float>& backward) {
  Sums sums;
  const int32_t last = graph.first_reader[slot + 1];
#pragma unroll 4
  for (int32_t i = graph.first_reader[slot]; i < last; ++i) {
    sums.add(forward[graph.readers[i]], backward[graph.readers[i]]);
  }
  return sums;
}

// A thread for each time and lane.
__global__ void weigh_times(const LanesArguments arguments) {
  const Call& call = arguments.call;
  const Lanes& lanes = arguments.lanes;
  const DeviceGraph& graph = lanes.graph;
  const int64_t index = thread_in_grid();
  const auto lane = static_cast<int32_t>(index % lanes.width);
  if (index / lanes.width > lanes.lengths[lane]) return;
  const auto t = static_cast<int32_t>(index / lanes.width);
  const Lane<float> forward = row_of(lanes, 0, t, lane);
  const Lane<float> backward = row_of(lanes, 1, t, lane);
  const double cover = call.weights[lanes.weights].cover;
  const int64_t num_slots = t == 0 ? 0 : graph.columns.size;

  Sums silent;  // and the start
  silent.add(forward[0], backward[0]);
  double total = silent.products;
#pragma unroll 4
  for (int32_t node = graph.num_emitting; node < graph.num_nodes; ++node) {
    silent.add(forward[node], backward[node]);
  }
  double leak = silent.values * (cover + kFloor);
  for (int64_t slot = 0; slot < num_slots; ++slot) {
    const double emission = emissions_of(lanes, t - 1, lane)[slot];
    if (emission == 0) continue;
    const Sums sums = sum_readers(graph, slot, forward, backward);
    total += sums.products / emission;
    leak += sums.values * (cover + kFloor / emission);
    if (emission <= kRaised) leak += sums.products / emission;
  }
  const int32_t power = smaller(power_of(lanes, 0, t, lane), power_of(lanes, 1, t, lane));
  // Below this total, the products of count_lanes could overflow.
  lanes.leaks[index] = power >= -kMostGrowth && total > 0x1p-56 ? leak / total : kInfinity;
  lanes.roots[index] = static_cast<float>(1 / sqrt(total));

  if (!call.wants_gradient) return;
  const int64_t first = call.items[lanes.first + lane].first_entry + (t - 1) * num_slots;
  for (int64_t slot = 0; slot < num_slots; ++slot) {
    const double emission = emissions_of(lanes, t - 1, lane)[slot];
    const double products = sum_readers(graph, slot, forward, backward).products;
    write_result(call, first + slot, emission == 0 ? 0 : products / (emission * total));
  }
}

// A warp for each lane.
__global__ void certify(const LanesArguments arguments) {
  using Logs = InLogs<Semiring::kLog>;
  const Call& call = arguments.call;
  const Lanes& lanes = arguments.lanes;
  const DeviceGraph& graph = lanes.graph;
  const auto lane = static_cast<int32_t>(blockIdx.x);
  Item& item = call.items[lanes.first + lane];
  const Weights& weights = call.weights[lanes.weights];

  double leak = 0;
  double powers = 0;
  for (int32_t t = lane_in_warp(); t <= item.frames; t += kWarp) {
    leak += lanes.leaks[int64_t{t} * lanes.width + lane];
    powers += t == 0 ? kTop : power_of(lanes, 0, t - 1, lane);
  }
  Wide finals = Logs::zero();
  const Lane<float> last = row_of(lanes, 0, item.frames, lane);
  for (int32_t arc = graph.first_final_arc + lane_in_warp(); arc < graph.num_arcs; arc += kWarp) {
    const double value = last[graph.neighbours[arc]];
    finals = Logs::plus(finals, exact_sum(log(value), call.log_weights[lanes.first_link + arc]));
  }
  leak = sum_across_warp(leak);
  const double shift = shift_of(weights.top_emitting);
  const double rest =
      plus_across_warp<Logs>(finals).high + item.frames * shift - sum_across_warp(powers) * kLn2;
  const LogTotal total = with_references(call, item, {rest, 0});
  if (lane_in_warp() != 0) return;

  // The shifts were rounded to float32, and a silent arc has none.
  const bool weights_fit = fabs(shift) < kRange && fabs(shift_of(weights.top_final)) < kRange &&
                           value_of(weights.top_silent) < 20;
  item.total = total;
  if (has_nan(call, item)) {
    item.total = {kNan};
  } else if (!(weights_fit && leak * (item.frames + 1.0) < 1e-5 && isfinite(rest))) {
    item.needs_extended = item.fell_back = true;  // arc counts can add a leak up over the frames
  } else if (drift_matters(item, 4 * graph.num_stages + 2)) {
    item.needs_repeat = true;
  }
}

// A thread for each arc and lane. Each factor takes the root of 1 / total, which fits a float.
__global__ void count_lanes(const LanesArguments arguments) {
  constexpr int32_t kRun = 16;  // frames that are summed in float32
  const Call& call = arguments.call;
  const Lanes& lanes = arguments.lanes;
  const DeviceGraph& graph = lanes.graph;
  const auto lane = static_cast<int32_t>(thread_in_grid() % lanes.width);
  const int64_t arc = thread_in_grid() / lanes.width;
  const int32_t frames = lanes.lengths[lane];
  if (arc >= graph.num_arcs || frames < 0) return;
  const float weight = call.scaled_weights[lanes.first_link + arc];
  const int32_t source = graph.neighbours[arc];
  const int32_t destination = graph.destinations[arc];
  const int32_t span = arc < graph.first_silent_arc ? 1 : 0;
  const bool ends = arc >= graph.first_final_arc;
  double count = 0;
  for (int32_t first = ends ? frames : span; first <= frames; first += kRun) {
    float run = 0;
    const int32_t last = smaller(first + kRun - 1, frames);
#pragma unroll 4
    for (int32_t t = first; t <= last; ++t) {
      float behind = row_of(lanes, 0, t - span, lane)[source];
      if (span == 1) behind *= power_of_two<float>(power_of(lanes, 0, t - 1, lane));
      const float ahead = ends ? power_of_two<float>(kTop) : row_of(lanes, 1, t, lane)[destination];
      const float root = lanes.roots[int64_t{t} * lanes.width + lane];
      run = fma(behind * weight * root, ahead * root, run);
    }
    count += run;
  }
  write_result(call, call.items[lanes.first + lane].first_count + arc, count);
}

}  // namespace

void certify_lanes(const Call& call, const Lanes& lanes, cudaStream_t stream) {
  launch("weigh_times", weigh_times, {divide_up(lanes.leaks.size, kThreads)}, stream,
         {call, lanes});
  launch("certify", certify, {lanes.count, kWarp}, stream, {call, lanes});
  if (!lanes.wants_counts) return;
  const int64_t threads = int64_t{lanes.graph.num_arcs} * lanes.width;
  launch("count_lanes", count_lanes, {divide_up(threads, kThreads)}, stream, {call, lanes});
}

}  // namespace asrloss::cuda
