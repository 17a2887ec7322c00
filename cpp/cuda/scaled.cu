// The sweeps of the scaled tier (scaled.cuh). The order of launches is the barrier between stages.
#include "cuda/launches.cuh"
#include "cuda/scaled.cuh"

namespace asrloss::cuda {
namespace {

constexpr int32_t kWarpsInStep = 8;

// A thread for each arc.
__global__ void scale_weights(const LanesArguments arguments) {
  const DeviceGraph& graph = arguments.lanes.graph;
  const int64_t arc = thread_in_grid();
  if (arc >= graph.num_arcs) return;
  Weights& weights = arguments.call.weights[arguments.lanes.weights];
  const double shift = arc < graph.first_silent_arc  ? shift_of(weights.top_emitting)
                       : arc < graph.first_final_arc ? 0
                                                     : shift_of(weights.top_final);
  const double log = arguments.call.log_weights[weights.first_link + arc] - shift;
  auto weight = static_cast<float>(exp(smaller(log, 80.0)));
  if (weight < kRaised) {
    weight = 0;
    offer(weights.top_flushed, log);
  }
  const Span<float> scaled = arguments.call.scaled_weights;
  scaled[weights.first_link + arc] = weight;
  scaled[weights.first_link + graph.backward_links[arc]] = weight;
}

// A thread for each frame, slot and lane. The first also settles the cover.
__global__ void scale_emissions(const LanesArguments arguments) {
  const Call& call = arguments.call;
  const Lanes& lanes = arguments.lanes;
  const int64_t index = thread_in_grid();
  if (index == 0) {
    Weights& weights = call.weights[lanes.weights];
    const double most = lanes.graph.most_links * power_of_two<double>(kTop + kMostGrowth + 2);
    weights.cover = static_cast<float>(most * exp(value_of(weights.top_flushed)));
  }
  if (index >= lanes.emissions.size) return;
  const auto lane = static_cast<int32_t>(index % lanes.width);
  const int64_t slot = index / lanes.width % lanes.graph.columns.size;
  const auto frame = static_cast<int32_t>(index / lanes.width / lanes.graph.columns.size);
  if (frame >= lanes.lengths[lane]) return;
  const Item& item = call.items[lanes.first + lane];
  const double score = read_score(call.scores, item, frame, lanes.graph.columns[slot]);
  const auto emission = static_cast<float>(exp(score - call.references[item.first_time + frame]));
  lanes.emissions[index] = score > -kInfinity ? larger(emission, kRaised) : 0;
}

struct StepArguments {
  Lanes lanes;
  Span<float> weights;
  const Weights* notes;
  int32_t step;
  int32_t turn;
};

// One lane of one direction at one time.
class Step {
 public:
  ASRLOSS_DEVICE Step(const StepArguments& arguments, int32_t direction, int32_t t, int32_t lane,
                      int32_t frames)
      : arguments_(arguments),
        graph_(arguments.lanes.graph),
        direction_(direction),
        t_(t),
        lane_(lane),
        is_first_(t == (direction == 0 ? 0 : frames)) {}

  // A compensated sum, whose error does not grow with the number of links.
  ASRLOSS_DEVICE float gather(int32_t node, int32_t first, int32_t last, int32_t step) const {
    const Lanes& lanes = arguments_.lanes;
    const int32_t before = is_first_ ? t_ : t_ - 1 + 2 * direction_;
    const Lane<float> now = row_of(lanes, direction_, t_, lane_);
    const Lane<float> other = row_of(lanes, direction_, before, lane_);
    const float scale =
        is_first_ ? 0 : power_of_two<float>(power_of(lanes, direction_, before, lane_));
    float sum = 0;
    float excess = 0;
#pragma unroll 4
    for (int32_t link = first; link < last; link += step) {
      const int32_t neighbour = graph_.neighbours[link];
      float value = 0;
      if (neighbour == graph_.num_nodes) {
        value = is_first_ ? power_of_two<float>(kTop) : 0;
      } else if ((direction_ == 0 ? node : neighbour) >= graph_.num_emitting) {
        value = now[neighbour];
      } else if (!is_first_) {
        value = other[neighbour] * scale;
      }
      const float term = fma(arguments_.weights[link], value, -excess);
      const float next = sum + term;
      excess = (next - sum) - term;
      sum = next;
    }
    return sum;
  }

  // Returns the value's bits.
  ASRLOSS_DEVICE uint32_t put(int32_t node, float sum) const {
    float emission = 1;
    if (node < graph_.num_emitting && node + t_ > 0) {
      const bool reads = node > 0 && t_ > 0;
      emission = reads ? emissions_of(arguments_.lanes, t_ - 1, lane_)[graph_.slots[node]] : 0;
    }
    if (direction_ == 0 && node == 0) sum = power_of_two<float>(kTop);
    const float value = emission > 0 ? fma(emission, sum + arguments_.notes->cover, kFloor) : 0;
    row_of(arguments_.lanes, direction_, t_, lane_)[node] = value;
    return __float_as_uint(value);
  }

 private:
  const StepArguments& arguments_;
  const DeviceGraph& graph_;
  int32_t direction_;
  int32_t t_;
  int32_t lane_;
  bool is_first_;
};

// One stage of one time, in both directions. The first blocks have a narrow node for each warp,
// and the others one wide node each.
__global__ void __launch_bounds__(kWarpsInStep* kWarp) scaled_step(const StepArguments arguments) {
  const Lanes& lanes = arguments.lanes;
  const DeviceGraph& graph = lanes.graph;
  const auto direction = static_cast<int32_t>(blockIdx.z);
  const Links& links = direction == 0 ? graph.forward : graph.backward;
  const int32_t stage = direction == 0 ? arguments.turn : graph.num_stages - 1 - arguments.turn;
  const int32_t t = direction == 0 ? arguments.step : lanes.frames - arguments.step;
  const int32_t lane = static_cast<int32_t>(blockIdx.y) * kWarp + lane_in_warp();
  const int32_t frames = lane < lanes.width ? lanes.lengths[lane] : -1;
  const bool is_live = t <= frames;

  const int32_t last_node = graph.stages[stage + 1];
  const int32_t narrow_blocks = (last_node - graph.stages[stage] + kWarpsInStep - 1) / kWarpsInStep;
  const auto block = static_cast<int32_t>(blockIdx.x);
  const bool is_wide = block >= narrow_blocks;
  int32_t node = graph.stages[stage] + block * kWarpsInStep + warp_in_block();
  if (is_wide) {
    const int32_t i = links.first_wide[stage] + block - narrow_blocks;
    if (i >= links.first_wide[stage + 1]) return;
    node = links.wide[i];
  }

  const Step step(arguments, direction, t, lane, frames);
  uint32_t bits = 0;
  if (is_live && node < last_node) {
    const int32_t first = links.first[node];
    const int32_t last = links.first[node + 1];
    if (is_wide) {
      bits = __float_as_uint(step.gather(node, first + warp_in_block(), last, kWarpsInStep));
    } else if (last - first <= kMostNarrow) {
      bits = step.put(node, step.gather(node, first, last, 1));
    }
  }
  const Span<uint32_t> parts = shared_memory<uint32_t>(int64_t{kWarpsInStep} * kWarp);
  parts[thread_in_block()] = bits;
  __syncthreads();  // every warp has given its part
  if (warp_in_block() != 0 || !is_live) return;
  if (is_wide) {
    double sum = 0;
    for (int32_t i = lane_in_warp(); i < parts.size; i += kWarp) sum += __uint_as_float(parts[i]);
    bits = step.put(node, static_cast<float>(sum));
  } else {
    for (int32_t i = lane_in_warp(); i < parts.size; i += kWarp) bits = larger(bits, parts[i]);
  }
  atomicMax(&peak_of(lanes, direction, t, lane), bits);
}

}  // namespace

void sweep_lanes(const Call& call, const Lanes& lanes, cudaStream_t stream) {
  clear(lanes.peaks, stream);
  launch("scale_weights", scale_weights, {divide_up(lanes.graph.num_arcs, kThreads)}, stream,
         {call, lanes});
  launch("scale_emissions", scale_emissions, {lanes.emissions.size / kThreads + 1}, stream,
         {call, lanes});
  StepArguments arguments{lanes,
                          call.scaled_weights.part(lanes.first_link, lanes.graph.neighbours.size),
                          call.weights.data + lanes.weights, 0, 0};
  constexpr int32_t kStepThreads = kWarpsInStep * kWarp;
  for (arguments.step = 0; arguments.step <= lanes.frames; ++arguments.step) {
    for (arguments.turn = 0; arguments.turn < lanes.turns.size; ++arguments.turn) {
      const Turn turn = lanes.turns[arguments.turn];
      const Shape shape{divide_up(turn.nodes, kWarpsInStep) + turn.wide_nodes, kStepThreads,
                        kStepThreads * int32_t{sizeof(uint32_t)},
                        static_cast<int32_t>(divide_up(lanes.width, kWarp)), 2};
      launch("scaled_step", scaled_step, shape, stream, arguments);
    }
  }
}

}  // namespace asrloss::cuda
