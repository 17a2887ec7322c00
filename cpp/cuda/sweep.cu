// The recursion of fsa/graph.h, with one block for each item and direction and the loop over time
// inside the kernel. The backward direction is the mirror image of the forward one:
//
//   a[t][n] = e[t][n] * sum over arcs m -> n of w a[t or t - 1][m]
//   g[t][m] = e[t][m] * sum over arcs m -> n of w g[t or t + 1][n]
//
// where an arc into an emitting node spans a frame, e is 1 for a non-emitting node, and the end has
// g = 1 after the last frame. Neither direction needs the other, so they run side by side.
#include "cuda/items.cuh"
#include "cuda/launches.cuh"

namespace asrloss::cuda {
namespace {

// What extended range can vouch for.
class Bounds {
 public:
  ASRLOSS_DEVICE Bounds(const Call& call, const Item& item) {
    const Weights& weights = call.weights[item.weights];
    const double arcs_on_path = (item.frames + 1.0) * item.graph->num_stages + 1;
    top_ = larger(larger(value_of(weights.top_emitting), value_of(weights.top_silent)),
                  larger(value_of(weights.top_final), 0.0));
    growth_ = arcs_on_path * (top_ + log(item.graph->most_links + 1.0));
    loss_ = item.frames * larger(value_of(item.extremes.depth), kShallow) +
            arcs_on_path * (larger(value_of(weights.extremes.depth), kShallow) + 2);
    highest_mask_ =
        larger(value_of(item.extremes.highest_mask), value_of(weights.extremes.highest_mask));
  }

  ASRLOSS_DEVICE bool exponents_fit() const {
    return top_ < kRange && growth_ + loss_ < (kExponentBudget / 2.0) * kLn2;
  }

  // All paths together weigh at most e^growth, and those that cross a mask must vanish.
  ASRLOSS_DEVICE bool masks_are_harmless(double log_total) const {
    return highest_mask_ == -kInfinity || highest_mask_ + growth_ < log_total - 50;
  }

 private:
  double top_;
  double growth_;
  double loss_;
  double highest_mask_;
};

template <class Arithmetic>
class Sweep {
 public:
  using Cell = typename Arithmetic::Cell;

  ASRLOSS_DEVICE Sweep(const WaveArguments& arguments, const Item& item, bool backward)
      : graph_(*item.graph),
        emissions_(arguments.call, item),
        rows_(arguments, item, backward ? 1 : 0),
        first_link_(backward ? graph_.backward.first : graph_.forward.first),
        neighbours_(graph_.neighbours),
        slots_(graph_.slots),
        weights_(Arithmetic::weights(arguments.call)
                     .part(arguments.call.weights[item.weights].first_link, neighbours_.size)),
        end_(graph_.num_nodes),
        num_emitting_(graph_.num_emitting),
        frames_(item.frames),
        backward_(backward),
        is_chain_(graph_.is_chain),
        stores_(arguments.wave.stores) {
    const int64_t size = end_ + 1;
    const bool fits = 2 * size * int64_t{sizeof(Cell)} <= arguments.shared_bytes;
    const Span<Cell> pair = fits ? shared_memory<Cell>(2 * size) : rows_.pair();
    other_ = pair.part(0, size);
    now_ = pair.part(size, size);
  }

  // Leaves the last row in `other_`.
  ASRLOSS_DEVICE void run() {
    for (int32_t node = thread_in_block(); node <= end_; node += threads_in_block()) {
      other_[node] = backward_ && node == end_ ? Arithmetic::one() : Arithmetic::zero();
    }
    __syncthreads();
    const int32_t num_stages = graph_.num_stages;
    for (int32_t step = 0; step <= frames_; ++step) {
      const int32_t t = backward_ ? frames_ - step : step;
      if (thread_in_block() == 0) now_[end_] = Arithmetic::zero();
      for (int32_t turn = 0; turn < num_stages; ++turn) {
        run_stage(backward_ ? num_stages - 1 - turn : turn, t);
        __syncthreads();  // the stage is complete
      }
      const Span<Cell> done = now_;
      now_ = other_;
      other_ = done;
    }
  }

  // After a forward run. The whole warp must call it.
  ASRLOSS_DEVICE Cell total() {
    now_ = other_;
    if (is_chain_) return gather_in_chain(end_);
    return gather<true>(end_);
  }

 private:
  ASRLOSS_DEVICE void run_stage(int32_t stage, int32_t t) {
    const int32_t first = stage == 0 ? 0 : graph_.stages[stage];
    const int32_t last = stage == 0 ? num_emitting_ : graph_.stages[stage + 1];
    for (int32_t node = first + thread_in_block(); node < last; node += threads_in_block()) {
      if (!is_chain_ && first_link_[node + 1] - first_link_[node] > kMostNarrow) continue;
      const Cell factor = emission(node, t);  // first, since it comes from the farthest memory
      put(node, t, factor, is_chain_ ? gather_in_chain(node) : gather<false>(node));
    }
    if (is_chain_) return;
    const Links& links = backward_ ? graph_.backward : graph_.forward;
    const int32_t last_wide = links.first_wide[stage + 1];
    for (int32_t i = links.first_wide[stage] + warp_in_block(); i < last_wide;
         i += threads_in_block() / kWarp) {
      const int32_t node = links.wide[i];
      const Cell factor = emission(node, t);
      const Cell sum = gather<true>(node);
      if (lane_in_warp() == 0) put(node, t, factor, sum);
    }
  }

  // At time 0 the start is the one emitting node that a path can be in.
  ASRLOSS_DEVICE Cell emission(int32_t node, int32_t t) const {
    if (node >= num_emitting_) return Arithmetic::one();
    if (node == 0 || t == 0) return node == t ? Arithmetic::one() : Arithmetic::zero();
    return emissions_.at(t - 1, slots_[node]);
  }

  ASRLOSS_DEVICE void put(int32_t node, int32_t t, Cell factor, Cell sum) {
    const Cell value =
        node == 0 && !backward_ ? factor : Arithmetic::tidy(Arithmetic::times(sum, factor));
    now_[node] = value;
    if (stores_) rows_.at(t)[node] = value;
  }

  template <bool kByWarp>
  ASRLOSS_DEVICE Cell gather(int32_t node) const {
    const auto term = [&](int32_t link) {
      const int32_t neighbour = neighbours_[link];
      const bool spans =
          backward_ ? neighbour < num_emitting_ || neighbour == end_ : node < num_emitting_;
      const Cell value = (spans ? other_ : now_)[neighbour];
      return Arithmetic::times(value, Arithmetic::weight(weights_[link]));
    };
    if (kByWarp) return plus_by_warp<Arithmetic>(first_link_[node], first_link_[node + 1], term);
    return plus_over<Arithmetic>(first_link_[node], first_link_[node + 1], 1, term);
  }

  // A node is reached from itself and its neighbour, and a token from a different token too.
  ASRLOSS_DEVICE Cell gather_in_chain(int32_t node) const {
    if (node == 0 && !backward_) return Arithmetic::zero();
    const int32_t step = backward_ ? 1 : -1;
    const Cell sum = Arithmetic::plus(other_[node], other_[node + step]);
    const bool skips = node % 2 == 0 && slots_[node] != slots_[node + 2 * step];
    return skips ? Arithmetic::plus(sum, other_[node + 2 * step]) : sum;
  }

  const DeviceGraph& graph_;
  typename Arithmetic::Emissions emissions_;
  Rows<Cell> rows_;
  Span<const int32_t> first_link_;
  Span<const int32_t> neighbours_;
  Span<const int32_t> slots_;
  decltype(Arithmetic::weights(Call{})) weights_;
  Span<Cell> now_;
  Span<Cell> other_;  // the row of the step before
  int32_t end_;
  int32_t num_emitting_;
  int32_t frames_;
  bool backward_;
  bool is_chain_;
  bool stores_;
};

ASRLOSS_DEVICE void hand_on(Item& item) { item.needs_logs = item.fell_back = true; }

template <class Arithmetic>
__global__ void __launch_bounds__(Arithmetic::kMostThreads, 1)
    sweep(const WaveArguments arguments) {
  constexpr bool kInRange = Arithmetic::kTier != Tier::kLogs;
  const Call& call = arguments.call;
  const Wave& wave = arguments.wave;
  const auto block = static_cast<int32_t>(blockIdx.x);
  Item& item = call.items[wave.first + block / wave.directions];
  const bool backward = block % wave.directions == 1;
  const bool reports = !backward && thread_in_block() == 0;
  if (!needs(item, Arithmetic::kTier)) return;
  if (has_nan(call, item)) {
    if (reports) item.total = {kNan};
    return;
  }
  if (kInRange && !Bounds(call, item).exponents_fit()) {
    if (reports) hand_on(item);
    return;
  }

  Sweep<Arithmetic> recursion(arguments, item, backward);
  recursion.run();
  if (backward || warp_in_block() != 0) return;
  const Wide rest = Arithmetic::log(recursion.total());
  const LogTotal total = with_references(call, item, rest);
  if (!reports) return;
  item.total = total;
  if (kInRange && !Bounds(call, item).masks_are_harmless(rest.high)) {
    hand_on(item);
  } else if (Arithmetic::kTier == Tier::kExtended && drift_matters(item, item.graph->roundings)) {
    item.needs_repeat = true;
  }
}

template <class Arithmetic>
void launch_sweep(const Plan& plan, const Wave& wave, cudaStream_t stream) {
  constexpr int32_t kUnasked = 48 << 10;  // the shared memory that every kernel may have
  const int64_t wanted = 2 * (wave.most_nodes + int64_t{1}) * sizeof(typename Arithmetic::Cell);
  const auto shared_bytes = static_cast<int32_t>(std::min<int64_t>(wanted, plan.shared_bytes));
  if (shared_bytes > kUnasked) {
    // Always the most, so that calls from several threads cannot lower it for each other.
    check(cudaFuncSetAttribute(sweep<Arithmetic>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               plan.shared_bytes),
          "asking for shared memory");
  }
  const auto threads = static_cast<int32_t>(
      std::min<int64_t>(divide_up(wave.useful_threads, kWarp) * kWarp, Arithmetic::kMostThreads));
  launch("sweep", sweep<Arithmetic>, {wave.count * wave.directions, threads, shared_bytes}, stream,
         {plan.call, wave, 1, shared_bytes});
}

}  // namespace

void sweep_wave(const Plan& plan, const Wave& wave, cudaStream_t stream) {
  if (wave.tier == Tier::kExtended) {
    launch_sweep<InRange<float>>(plan, wave, stream);
  } else if (wave.tier == Tier::kRepeat) {
    launch_sweep<InRange<double>>(plan, wave, stream);
  } else if (plan.call.semiring == Semiring::kTropical) {
    launch_sweep<InLogs<Semiring::kTropical>>(plan, wave, stream);
  } else {
    launch_sweep<InLogs<Semiring::kLog>>(plan, wave, stream);
  }
}

}  // namespace asrloss::cuda
