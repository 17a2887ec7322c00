#include "device/job.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

#include "cpu/problem.h"
#include "fsa/groups.h"

namespace asrloss::device {
namespace {

using cuda::kWarp;
using cuda::Tier;

constexpr int64_t kLine = 128;  // a warp's floats are one line of the cache if they are aligned
constexpr int64_t kMostLanes = 1 << 15;
// A tier that is seldom needed gets no more rows than the first one, or else this much.
constexpr int64_t kAmpleBytes = int64_t{256} << 20;

void succeed(const char* error) {
  if (error != nullptr) throw std::runtime_error(std::string("asrloss's CUDA kernels, ") + error);
}

template <class T>
Span<const T> view(const std::vector<T>& values) {
  return {values.data(), static_cast<int64_t>(values.size())};
}

void lay_out(Arena& arena, cuda::Lanes& lanes) {
  const int64_t times = (lanes.frames + int64_t{1}) * lanes.width;
  lanes.rows = arena.reserve<float>(2 * times * lanes.graph.num_nodes, kLine);
  lanes.emissions = arena.reserve<float>((times - lanes.width) * lanes.graph.columns.size);
  lanes.peaks = arena.reserve<uint32_t>(2 * times);
  lanes.roots = arena.reserve<float>(times);
  lanes.leaks = arena.reserve<double>(times);
}

int64_t bytes_of(cuda::Lanes lanes) {
  Arena sizing;
  lay_out(sizing, lanes);
  return sizing.bytes();
}

}  // namespace

Job::Job(Request request, std::vector<std::shared_ptr<const PackedGraphs>> graphs,
         const cuda::Library& library, const Limits& limits)
    : request_(std::move(request)),
      graphs_(std::move(graphs)),
      library_(&library),
      limits_(limits) {
  request_.check();
  if (std::max(request_.size(), request_.scores.sequences) >= 1 << 30) {
    throw std::invalid_argument("the batch has 2^30 utterances or more");
  }
  cuda::Call& call = plan_.call;
  call.scores = request_.scores;
  call.levels = request_.levels;
  call.utterances = request_.size();
  call.semiring = request_.semiring;
  call.loss = request_.loss;
  call.wants_gradient = request_.wants_gradient;
  plan_.shared_bytes = limits.shared_bytes;
  add_items();
  plan_rows();
  const int64_t excess = table_bytes_ + result_bytes_ + scratch_bytes_ - request_.budget;
  if (request_.budget > 0 && excess > 0) {
    // Each further set of lanes adds its lengths to the table.
    limits_.row_bytes = rows_bytes_ - excess - kLine * static_cast<int64_t>(items_.size());
    plan_rows();
  }
}

void Job::plan_rows() {
  lanes_.clear();
  waves_.clear();
  rows_bytes_ = 0;
  for (int64_t term = 0; term < request_.num_terms(); ++term) {
    if (starts_scaled(term)) add_lanes(term);
  }
  // Room for all items in the tier that they start in, and for any one of them in the widest.
  const bool in_float32 = request_.starts_in_float32();
  int64_t first_tier = 0;
  int64_t last_tier = 0;
  for (int64_t i = 0; i < static_cast<int64_t>(items_.size()); ++i) {
    if (!items_[i].needs_scaled)
      first_tier += row_bytes(in_float32 ? Tier::kExtended : Tier::kLogs, i);
    last_tier += row_bytes(Tier::kLogs, i);
    rows_bytes_ = std::max(rows_bytes_, row_bytes(Tier::kLogs, i));
  }
  const int64_t wanted = std::max(first_tier, std::min(last_tier, kAmpleBytes));
  rows_bytes_ = std::max(rows_bytes_, std::min(wanted, limits_.row_bytes));
  if (in_float32) {
    add_waves(Tier::kExtended);
    add_waves(Tier::kRepeat);
  }
  add_waves(Tier::kLogs);

  Arena table;
  Arena results;
  Arena scratch;
  lay_out_table(table);
  lay_out_results(results);
  lay_out_scratch(scratch);
  table_bytes_ = table.bytes();
  result_bytes_ = results.bytes();
  scratch_bytes_ = scratch.bytes();
}

const PackedGraph& Job::graph_of(int64_t item) const {
  const PackedGraphs& graphs = *graphs_.at(item / request_.size());
  return graphs[graphs.uses().is_shared ? 0 : item % request_.size()];
}

bool Job::starts_scaled(int64_t term) const {
  if (!request_.starts_in_float32() || request_.method != Method::kFastest) return false;
  if (!request_.terms[term].graphs->is_shared()) return false;
  const cuda::DeviceGraph& graph = (*graphs_.at(term))[0].graph;
  return graph.num_arcs >= limits_.scaled_arcs * graph.num_stages;
}

void Job::add_items() {
  int64_t row_cells = 0;
  int64_t all_cells = 0;
  items_.reserve(request_.num_terms() * request_.size());
  for (int64_t t = 0; t < request_.num_terms(); ++t) {
    const Term& term = request_.terms[t];
    const bool is_scaled = starts_scaled(t);
    for (int64_t n = 0; n < request_.size(); ++n) {
      const PackedGraph& packed = graph_of(t * request_.size() + n);
      const cuda::DeviceGraph& graph = packed.graph;
      if (n == 0 || !term.graphs->is_shared()) {
        cuda::Weights& weights = weights_.emplace_back();
        weights.graph = packed.address;
        weights.parameters = {term.parameters, term.num_parameters};
        weights.first_link = std::exchange(num_links_, num_links_ + graph.neighbours.size);
        plan_.most_arcs = std::max(plan_.most_arcs, graph.num_arcs);
      }
      const auto [sequence, start, frames] = request_.segments[n];
      cuda::Item& item = items_.emplace_back();
      item.graph = packed.address;
      item.weights = static_cast<int64_t>(weights_.size()) - 1;
      item.sequence = sequence;
      item.start = start;
      item.frames = static_cast<int32_t>(frames);
      item.is_short = packed.fewest_frames != kUnreachable && frames < packed.fewest_frames;
      item.first_time = std::exchange(num_times_, num_times_ + frames + 1);
      item.first_entry = std::exchange(num_entries_, num_entries_ + frames * graph.columns.size);
      const int64_t row = graph.num_nodes + 1;
      item.row_cells_before = std::exchange(row_cells, row_cells + row);
      item.all_cells_before = std::exchange(all_cells, all_cells + row * (frames + 1));
      if (request_.wants_tokens && t == 0) {  // a path has an arc for each stage and time at most
        item.first_token =
            std::exchange(num_tokens_, num_tokens_ + (frames + 1) * graph.num_stages + 1);
      }
      (is_scaled                      ? item.needs_scaled
       : request_.starts_in_float32() ? item.needs_extended
                                      : item.needs_logs) = true;
      plan_.most_frames = std::max(plan_.most_frames, item.frames);
    }
  }
  if (!request_.wants_gradient) return;
  num_reals_ = num_entries_;
  for (int64_t i = 0; i < static_cast<int64_t>(items_.size()); ++i) {
    if (!request_.terms[i / request_.size()].wants_counts) continue;
    items_[i].first_count = std::exchange(num_reals_, num_reals_ + graph_of(i).graph.num_arcs);
  }
}

void Job::add_lanes(int64_t term) {
  if (request_.size() == 0) return;
  cuda::Lanes widest;
  widest.graph = graph_of(term * request_.size()).graph;
  widest.frames = plan_.most_frames;
  widest.width = static_cast<int32_t>(std::min(cpu::round_up(request_.size(), kWarp), kMostLanes));
  // Whole warps for as long as one fits, and then fewer lanes, beside which threads stay idle.
  const int32_t least = limits_.scaled_arcs == 0 ? kWarp : 1;
  while (widest.width > least && bytes_of(widest) > limits_.row_bytes) {
    widest.width -= widest.width > kWarp ? kWarp : widest.width / 2;
  }
  const int64_t last = (term + 1) * request_.size();
  for (int64_t first = term * request_.size(); first < last; first += widest.width) {
    const int64_t count = std::min<int64_t>(widest.width, last - first);
    int32_t frames = 0;
    for (int64_t i = first; i < first + count; ++i) frames = std::max(frames, items_[i].frames);
    cuda::Lanes& lanes = lanes_.emplace_back();
    lanes.graph = graph_of(first).graph;
    lanes.turns = view(graph_of(first).turns);
    lanes.first = first;
    lanes.weights = items_[first].weights;
    lanes.first_link = weights_[lanes.weights].first_link;
    lanes.count = static_cast<int32_t>(count);
    lanes.width = static_cast<int32_t>(widest.width < kWarp ? count : cpu::round_up(count, kWarp));
    lanes.frames = frames;
    lanes.wants_counts = items_[first].first_count >= 0;
  }
  for (const cuda::Lanes& lanes : lanes_) rows_bytes_ = std::max(rows_bytes_, bytes_of(lanes));
}

cuda::Wave Job::empty_wave(Tier tier, int64_t first) const {
  cuda::Wave wave;
  wave.tier = tier;
  wave.first = first;
  wave.stores = tier != Tier::kRepeat && (request_.wants_gradient || request_.wants_tokens);
  wave.directions = wave.stores && request_.semiring == Semiring::kLog ? 2 : 1;
  wave.row_cells_before = items_[first].row_cells_before;
  wave.all_cells_before = items_[first].all_cells_before;
  return wave;
}

// As cuda/items.cuh lays them out.
int64_t Job::row_bytes(Tier tier, int64_t item) const {
  static_assert(sizeof(cuda::Extended<double>) == sizeof(cuda::Wide));
  const cuda::Wave wave = empty_wave(tier, item);
  const int64_t cell = tier == Tier::kExtended ? sizeof(cuda::Extended<float>) : sizeof(cuda::Wide);
  const int64_t rows = wave.stores ? items_[item].frames + int64_t{3} : 2;
  return wave.directions * rows * (graph_of(item).graph.num_nodes + 1) * cell;
}

void Job::add_waves(Tier tier) {
  int64_t used = 0;
  for (int64_t i = 0; i < static_cast<int64_t>(items_.size()); ++i) {
    const int64_t bytes = row_bytes(tier, i);
    // A large shared graph would make every block of a wave as large as its own.
    if (i == 0 || used + bytes > rows_bytes_ ||
        items_[i].needs_scaled != items_[i - 1].needs_scaled) {
      waves_.push_back(empty_wave(tier, i));
      used = 0;
    }
    used += bytes;
    cuda::Wave& wave = waves_.back();
    const PackedGraph& packed = graph_of(i);
    ++wave.count;
    wave.most_frames = std::max(wave.most_frames, items_[i].frames);
    wave.most_nodes = std::max(wave.most_nodes, packed.graph.num_nodes);
    if (items_[i].first_count >= 0) {
      wave.most_counted_arcs = std::max(wave.most_counted_arcs, packed.graph.num_arcs);
    }
    for (const cuda::Turn& turn : packed.turns) {
      wave.useful_threads =
          std::max({wave.useful_threads, int64_t{turn.nodes}, int64_t{turn.wide_nodes} * kWarp});
    }
  }
}

void Job::lay_out_table(Arena& arena) {
  cuda::Call& call = plan_.call;
  call.items = arena.put_mutable(items_);
  call.weights = arena.put_mutable(weights_);
  const Groups segments =
      group(request_.segments.size(), static_cast<int32_t>(request_.scores.sequences),
            [&](size_t n) { return request_.segments[n].sequence; });
  call.first_segment = arena.put(segments.first);
  call.segments = arena.put(segments.order);
  call.loss.signs = arena.put(request_.signs).data;
  call.loss.frames = arena.put(request_.frames).data;
  call.loss.target_lengths = arena.put(request_.target_lengths).data;
  for (cuda::Lanes& lanes : lanes_) {
    std::vector<int32_t> lengths(lanes.width, -1);
    for (int32_t i = 0; i < lanes.count; ++i) lengths[i] = items_[lanes.first + i].frames;
    lanes.lengths = arena.put(lengths);
  }
}

cuda::Results Job::lay_out_results(Arena& arena) const {
  const int64_t real = request_.scores.is_double() ? sizeof(double) : sizeof(float);
  return {arena.reserve<std::byte>(num_reals_ * real),
          arena.reserve<int32_t>(num_tokens_),
          arena.reserve<int8_t>(2 * request_.size()),
          {arena.reserve<double>(Report::size(request_.num_terms(), request_.size())).data,
           request_.size()}};
}

void Job::lay_out_scratch(Arena& arena) {
  cuda::Call& call = plan_.call;
  const bool in_float32 = request_.starts_in_float32();
  call.references = arena.reserve<double>(num_times_);
  call.normalisers = arena.reserve<cuda::Wide>(request_.wants_gradient ? num_times_ : 0);
  call.emissions = arena.reserve<cuda::Extended<float>>(in_float32 ? num_entries_ : 0);
  call.log_weights = arena.reserve<double>(num_links_);
  call.single_weights = arena.reserve<cuda::Extended<float>>(in_float32 ? num_links_ : 0);
  call.double_weights = arena.reserve<cuda::Extended<double>>(in_float32 ? num_links_ : 0);
  call.scaled_weights = arena.reserve<float>(lanes_.empty() ? 0 : num_links_);
  call.rows = arena.reserve<std::byte>(rows_bytes_, kLine);
  for (cuda::Lanes& lanes : lanes_) {
    Arena rows(reinterpret_cast<Address>(call.rows.data));
    lay_out(rows, lanes);
  }
}

void Job::write(Address staging, Address device) {
  Arena arena(device, staging);
  lay_out_table(arena);
}

cuda::Call Job::call_with(Address results) const {
  cuda::Call call = plan_.call;
  Arena arena(results);
  call.results = lay_out_results(arena);
  return call;
}

void Job::forward(Address results, Address scratch, const Extra& extra, void* value,
                  cuda::Queue queue) {
  Arena arena(scratch);
  lay_out_scratch(arena);
  plan_.call = call_with(results);
  plan_.lanes = view(lanes_);
  plan_.waves = view(waves_);
  succeed(library_->forward(plan_, extra, value, queue));
}

void Job::backward(Address results, const void* upstream, const ScoreArray& gradient,
                   const std::vector<ParameterGradient>& parameters, cuda::Queue queue) const {
  const cuda::Call call = call_with(results);
  if (gradient.data != nullptr) succeed(library_->score_gradient(call, upstream, gradient, queue));
  for (const ParameterGradient& each : parameters) {
    const Span<double> out{each.gradient, request_.terms.at(each.term).num_parameters};
    succeed(library_->parameter_gradient(call, upstream, each.term, graphs_[each.term]->uses(), out,
                                         queue));
  }
}

std::vector<std::vector<int32_t>> Job::tokens(Address results) const {
  const Span<int32_t> all = call_with(results).results.tokens;
  std::vector<std::vector<int32_t>> paths(request_.wants_tokens ? request_.size() : 0);
  for (size_t n = 0; n < paths.size(); ++n) {
    const int32_t* length = all.data + items_[n].first_token;
    paths[n].assign(length + 1, length + 1 + *length);
    std::reverse(paths[n].begin(), paths[n].end());
  }
  return paths;
}

}  // namespace asrloss::device
