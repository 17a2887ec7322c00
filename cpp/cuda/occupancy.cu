// Posteriors and arc counts from the rows of sweep.cu, in parallel over time and over arcs.
//
// The paths that are in emitting node n at time t weigh a[t][n] g[t][n] / e[t][n]. Their sum over n
// is the total at every t, but rounding makes it drift, so each time is divided by its own sum.
#include "cuda/items.cuh"
#include "cuda/launches.cuh"

namespace asrloss::cuda {
namespace {

template <class Cell>
ASRLOSS_DEVICE Cell& normaliser(const Call& call, const Item& item, int32_t t) {
  return call.normalisers.part(item.first_time, item.frames + int64_t{1}).as<Cell>()[t];
}

template <class Arithmetic>
class Frame {
 public:
  using Cell = typename Arithmetic::Cell;

  ASRLOSS_DEVICE Frame(const WaveArguments& arguments, const Item& item, int32_t t)
      : graph_(*item.graph),
        emissions_(arguments.call, item),
        forward_(Rows<Cell>(arguments, item, 0).at(t)),
        backward_(Rows<Cell>(arguments, item, 1).at(t)),
        t_(t) {}

  // The whole warp must call it.
  ASRLOSS_DEVICE Cell total() const {
    if (t_ == 0) return backward_[0];
    return Arithmetic::tidy(plus_by_warp<Arithmetic>(1, graph_.num_emitting, [&](int32_t node) {
      return through(node, emissions_.at(t_ - 1, graph_.slots[node]));
    }));
  }

  ASRLOSS_DEVICE int32_t num_readers(int32_t slot) const {
    return graph_.first_reader[slot + 1] - graph_.first_reader[slot];
  }

  template <bool kByWarp>
  ASRLOSS_DEVICE Cell through_slot(int32_t slot) const {
    const Cell emission = emissions_.at(t_ - 1, slot);
    const auto term = [&](int32_t i) { return through(graph_.readers[i], emission); };
    const int32_t first = graph_.first_reader[slot];
    const int32_t last = graph_.first_reader[slot + 1];
    if (kByWarp) return plus_by_warp<Arithmetic>(first, last, term);
    return plus_over<Arithmetic>(first, last, 1, term);
  }

 private:
  // Dividing first keeps a mask near the limit of float64 from being counted twice.
  ASRLOSS_DEVICE Cell through(int32_t node, Cell emission) const {
    if (Arithmetic::is_zero(emission)) return Arithmetic::zero();
    return Arithmetic::times(Arithmetic::over(forward_[node], emission), backward_[node]);
  }

  const DeviceGraph& graph_;
  typename Arithmetic::Emissions emissions_;
  Span<Cell> forward_;
  Span<Cell> backward_;
  int32_t t_;
};

// A warp for each time.
template <class Arithmetic>
__global__ void find_posteriors(const WaveArguments arguments) {
  using Cell = typename Arithmetic::Cell;
  const Call& call = arguments.call;
  const Share share = share_of(arguments.blocks_each, kWarp);
  const Item& item = call.items[arguments.wave.first + share.owner];
  if (!has_paths_in(item, Arithmetic::kTier)) return;
  const DeviceGraph& graph = *item.graph;
  const auto num_slots = static_cast<int32_t>(graph.columns.size);
  for (int32_t t = share.first; t <= item.frames; t += share.step) {
    const Frame<Arithmetic> frame(arguments, item, t);
    const Cell total = frame.total();
    if (lane_in_warp() == 0) normaliser<Cell>(call, item, t) = total;
    if (t == 0) continue;
    const int64_t first = item.first_entry + int64_t{t - 1} * num_slots;
    for (int32_t slot = lane_in_warp(); slot < num_slots; slot += kWarp) {
      if (frame.num_readers(slot) > kMostNarrow) continue;
      write_result(call, first + slot,
                   Arithmetic::ratio(frame.template through_slot<false>(slot), total));
    }
    for (int64_t i = 0; i < graph.wide_slots.size; ++i) {
      const int32_t slot = graph.wide_slots[i];
      const Cell sum = frame.template through_slot<true>(slot);
      if (lane_in_warp() == 0) write_result(call, first + slot, Arithmetic::ratio(sum, total));
    }
  }
}

// A thread for each arc, which adds up its flows in the order of time.
template <class Arithmetic>
__global__ void count_arcs(const WaveArguments arguments) {
  using Cell = typename Arithmetic::Cell;
  const Call& call = arguments.call;
  const Share share = share_of(arguments.blocks_each, 1);
  const Item& item = call.items[arguments.wave.first + share.owner];
  if (item.first_count < 0 || !has_paths_in(item, Arithmetic::kTier)) return;
  const DeviceGraph& graph = *item.graph;
  const Rows<Cell> forward(arguments, item, 0);
  const Rows<Cell> backward(arguments, item, 1);
  const int64_t first_link = call.weights[item.weights].first_link;
  for (int32_t arc = share.first; arc < graph.num_arcs; arc += share.step) {
    const Cell weight = Arithmetic::weight(Arithmetic::weights(call)[first_link + arc]);
    const int32_t source = graph.neighbours[arc];
    const int32_t destination = graph.destinations[arc];
    const int32_t span = arc < graph.first_silent_arc ? 1 : 0;
    const bool ends = arc >= graph.first_final_arc;
    double count = 0;
    for (int32_t t = ends ? item.frames : span; t <= item.frames; ++t) {
      Cell paths = Arithmetic::times(forward.at(t - span)[source], weight);
      if (!ends) paths = Arithmetic::times(paths, backward.at(t)[destination]);
      count += Arithmetic::ratio(paths, normaliser<Cell>(call, item, t));
    }
    write_result(call, item.first_count + arc, count);
  }
}

template <class Arithmetic>
void launch_both(const Call& call, const Wave& wave, cudaStream_t stream) {
  int32_t each = blocks_for_each(wave.most_frames + int64_t{1}, kThreads / kWarp);
  launch("find_posteriors", find_posteriors<Arithmetic>, {wave.count * each}, stream,
         {call, wave, each, 0});
  if (wave.most_counted_arcs == 0) return;
  each = blocks_for_each(wave.most_counted_arcs, kThreads);
  launch("count_arcs", count_arcs<Arithmetic>, {wave.count * each}, stream, {call, wave, each, 0});
}

}  // namespace

void find_occupancies(const Call& call, const Wave& wave, cudaStream_t stream) {
  if (wave.tier == Tier::kExtended) {
    launch_both<InRange<float>>(call, wave, stream);
  } else {
    launch_both<InLogs<Semiring::kLog>>(call, wave, stream);
  }
}

}  // namespace asrloss::cuda
