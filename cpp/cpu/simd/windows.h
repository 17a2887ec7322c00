// All graphs on one group of windows (cpu/windows.h), with a window in each lane.
//
// A window is so short that plain float64 probabilities have range enough, once each frame is
// divided by its best emission. The tropical semiring works on their logs.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

template <Semiring kSemiring>
class WindowGroup {
 public:
  WindowGroup(const Windows& windows, const WindowPass& pass, int64_t group)
      : windows_(windows),
        pass_(pass),
        group_(group),
        first_(group * kWindowsInGroup),
        count_(std::min<int64_t>(kWindowsInGroup, windows.count(pass.scores) - first_)),
        num_slots_(static_cast<int64_t>(windows.columns.size())),
        emissions_(scratch_.take<Values>(windows.size * num_slots_)) {
    for (const Windows::Entry& entry : windows.entries) {
      most_nodes_ = std::max<int64_t>(most_nodes_, entry.graph->num_nodes());
      most_arcs_ = std::max<int64_t>(most_arcs_, entry.graph->num_arcs());
    }
    rows_ = scratch_.take<Values>((windows.size + 1) * most_nodes_);
  }

  template <class Real>
  void run() {
    read<Real>();
    if (pass_.totals != nullptr) return write_totals();
    Values* gradient = scratch_.take_zeros<Values>(windows_.size * num_slots_);
    Values* spare = scratch_.take<Values>(2 * most_nodes_ + most_arcs_);
    for (const Windows::Entry& entry : windows_.entries) {
      if (pass_.counts != nullptr) {
        add_gradient<true>(entry, gradient, spare);
      } else {
        add_gradient<false>(entry, gradient, spare);
      }
    }
    write_gradient<Real>(gradient);
  }

 private:
  static constexpr bool kSums = kSemiring == Semiring::kLog;
  static constexpr double kNothing = kSums ? 0 : -kInfinity;
  static constexpr int kVectors = kWindowsInGroup / kHalf;

  struct Values {
    Doubles at[kVectors];  // NOLINT(modernize-avoid-c-arrays)

    double& operator[](int64_t lane) { return reinterpret_cast<double*>(at)[lane]; }
    double operator[](int64_t lane) const { return reinterpret_cast<const double*>(at)[lane]; }
  };

  [[gnu::always_inline]] static Values all(double value) {
    Values values;  // NOLINT(*-member-init)
    for (int i = 0; i < kVectors; ++i) values.at[i] = splat(value);
    return values;
  }

  static Doubles times(Doubles a, Doubles b) { return kSums ? a * b : a + b; }

  // One entry's graph.
  struct Arcs {
    Arcs(const Windows& windows, const Windows::Entry& entry)
        : nodes(entry.graph->num_nodes()),
          first(entry.graph->first_arc.data()),
          sources(entry.graph->sources.data()),
          slots(windows.slots.data() + entry.first_node),
          times(windows.times.data() + entry.first_node),
          weights(windows.weights.data() + entry.first_arc) {}

    [[gnu::always_inline]] Values into(int64_t node, const Values* row) const {
      Values sum = all(kNothing);
      for (int64_t arc = first[node], last = first[node + 1]; arc < last; ++arc) {
        const Doubles* from = row[sources[arc]].at;
        const Doubles weight = splat(weights[arc]);
        for (int i = 0; i < kVectors; ++i) {
          sum.at[i] =
              kSums ? mul_add(from[i], weight, sum.at[i]) : larger(sum.at[i], from[i] + weight);
        }
      }
      return sum;
    }

    // The derivative of `into`, added to `out`. In the log semiring both are by a probability, and
    // in the tropical one by its log, where the first of the best arcs takes all.
    template <bool kCounts>
    [[gnu::always_inline]] void back(int64_t node, Values by_sum, const Values* row, Values* out,
                                     Values* counts) const {
      const Values best = kSums ? by_sum : into(node, row);
      for (int64_t arc = first[node], last = first[node + 1]; arc < last; ++arc) {
        const Doubles* from = row[sources[arc]].at;
        Doubles* to = out[sources[arc]].at;
        const Doubles weight = splat(weights[arc]);
        for (int i = 0; i < kVectors; ++i) {
          Doubles part = by_sum.at[i] * weight;
          if constexpr (!kSums) {
            part = from[i] + weight == best.at[i] ? by_sum.at[i] : Doubles{};
            by_sum.at[i] -= part;
          }
          to[i] += part;
          if constexpr (kCounts) counts[arc].at[i] += kSums ? part * from[i] : part;
        }
      }
    }

    int64_t nodes;
    const int32_t* first;
    const int32_t* sources;
    const int32_t* slots;
    const std::pair<int32_t, int32_t>* times;
    const double* weights;
  };

  // Lanes with no window repeat the last.
  template <class Real>
  void read() {
    const ScoreArray& scores = pass_.scores;
    std::array<int64_t, kWindowsInGroup> starts{};
    for (int64_t lane = 0; lane < kWindowsInGroup; ++lane) {
      const int64_t window = first_ + std::min(lane, count_ - 1);
      starts[lane] = window / windows_.in_sequence(scores) * scores.sequence_stride +
                     window % windows_.in_sequence(scores) * windows_.stride * scores.frame_stride;
    }
    for (int64_t t = 0; t < windows_.size; ++t) {
      const Real* frame = static_cast<const Real*>(scores.data) + t * scores.frame_stride;
      Values* emissions = emissions_ + t * num_slots_;
      for (int64_t i = 0; i < kVectors; ++i) {
        Doubles best = splat(-kInfinity);
        Longs faults{};
        for (int64_t slot = 0; slot < num_slots_; ++slot) {
          const Doubles each = emissions[slot].at[i] = doubles_at(
              frame + windows_.columns[slot] * scores.column_stride, starts.data() + i * kHalf);
          best = larger(best, each);
          faults |= ~(each <= kHuge);
        }
        references_.at[i] += faults ? splat(kNan) : best;
        for (int64_t slot = 0; slot < num_slots_; ++slot) {
          const Doubles log = emissions[slot].at[i] - best;
          emissions[slot].at[i] = kSums ? exp_of_negative(log) : log;
        }
      }
    }
  }

  // Fills the rows, and returns the total.
  Values advance(const Arcs arcs) const {
    const int64_t num_slots = num_slots_;
    const Values* emissions = emissions_;
    Values* row = rows_;
    row[0] = all(kSums ? 1 : 0);
    for (int64_t node = 1; node < arcs.nodes; ++node) row[node] = all(kNothing);
    for (int32_t t = 1, end = windows_.size; t <= end; ++t, emissions += num_slots) {
      const Values* before = std::exchange(row, row + arcs.nodes);
      for (int64_t node = 0; node < arcs.nodes; ++node) {
        if (t > arcs.times[node].second) continue;  // and it will not be read
        if (t < arcs.times[node].first || node == 0) {
          for (Doubles& each : row[node].at) each = splat(kNothing);
          continue;
        }
        const Values sum = arcs.into(node, before);
        const Doubles* emission = emissions[arcs.slots[node]].at;
        for (int i = 0; i < kVectors; ++i) row[node].at[i] = times(sum.at[i], emission[i]);
      }
    }
    poll_interrupt(windows_.size * arcs.nodes * kWindowsInGroup);
    return arcs.into(arcs.nodes, row);
  }

  void write_totals() const {
    const int64_t num_entries = windows_.num_entries();
    std::array<bool, kWindowsInGroup> doubts{};  // Those of the pass share cache lines.
    for (const Windows::Entry& entry : windows_.entries) {
      const Values rests = advance({windows_, entry});
      for (int64_t lane = 0; lane < count_; ++lane) {
        const double rest = kSums ? std::log(rests[lane]) : rests[lane];
        const double total = rest + (references_[lane] + entry.offset);
        const bool is_masked = references_[lane] < windows_.lowest;
        pass_.totals[(first_ + lane) * num_entries + entry.index] = is_masked ? -kInfinity : total;
        doubts[lane] |= !(is_masked || (rest > windows_.least && is_finite(total)));
      }
    }
    std::copy_n(doubts.begin(), count_, pass_.doubts + first_);
  }

  bool has_gradient(int64_t lane) const {
    return !pass_.doubts[first_ + lane] && references_[lane] >= windows_.lowest;
  }

  template <bool kCounts>
  void add_gradient(const Windows::Entry& entry, Values* gradient, Values* spare) const {
    const Arcs arcs(windows_, entry);
    const int64_t num_arcs = entry.graph->num_arcs();
    Values upstream = all(0);
    for (int64_t lane = 0; lane < count_; ++lane) {
      upstream[lane] = pass_.upstream[(first_ + lane) * windows_.num_entries() + entry.index];
    }
    Values by_total = advance(arcs);
    for (Doubles& each : by_total.at) each = kSums ? 1 / each : splat(1.0);

    Values* by_row = spare;
    Values* earlier = spare + arcs.nodes;
    Values* counts = earlier + arcs.nodes;
    std::fill(spare, counts + (kCounts ? num_arcs : 0), all(0));
    const Values* row = rows_ + windows_.size * arcs.nodes;
    arcs.template back<kCounts>(arcs.nodes, by_total, row, by_row, counts);
    for (int64_t t = windows_.size - 1; t >= 0; --t, row -= arcs.nodes) {
      const Values* emissions = emissions_ + t * num_slots_;
      Values* by_score = gradient + t * num_slots_;
      for (int64_t node = 1; node < arcs.nodes; ++node) {
        if (t + 1 < arcs.times[node].first || t + 1 > arcs.times[node].second) continue;
        const int64_t slot = arcs.slots[node];
        Values by_sum;  // NOLINT(*-member-init)
        for (int i = 0; i < kVectors; ++i) {
          const Doubles by_node = by_row[node].at[i];
          by_row[node].at[i] = Doubles{};
          const Doubles occupancy = kSums ? by_node * row[node].at[i] : by_node;
          by_score[slot].at[i] = mul_add(occupancy, upstream.at[i], by_score[slot].at[i]);
          by_sum.at[i] = kSums ? by_node * emissions[slot].at[i] : by_node;
        }
        arcs.template back<kCounts>(node, by_sum, row - arcs.nodes, earlier, counts);
      }
      std::swap(by_row, earlier);
    }
    for (int64_t arc = 0; kCounts && arc < num_arcs; ++arc) {
      double sum = 0;
      for (int64_t lane = 0; lane < count_; ++lane) {
        if (has_gradient(lane)) sum += upstream[lane] * counts[arc][lane];
      }
      pass_.counts[group_ * windows_.weights.size() + entry.first_arc + arc] = sum;
    }
  }

  template <class Real>
  void write_gradient(const Values* gradient) const {
    const int32_t* columns = windows_.columns.data();
    for (int64_t t = 0; t < windows_.size; ++t, gradient += num_slots_) {
      for (int64_t lane = 0; lane < count_; ++lane) {
        if (!has_gradient(lane)) continue;
        Real* out = static_cast<Real*>(pass_.of_windows) +
                    ((first_ + lane) * windows_.size + t) * pass_.scores.columns;
        for (int64_t slot = 0, end = num_slots_; slot < end; ++slot) {
          out[columns[slot]] = static_cast<Real>(gradient[slot][lane]);
        }
      }
    }
  }

  Values references_{};  // the sum of the frames' best scores; NaN if one is above kHuge
  Scratch scratch_;
  const Windows& windows_;
  const WindowPass& pass_;
  int64_t group_;
  int64_t first_;  // window
  int64_t count_;
  int64_t num_slots_;
  int64_t most_nodes_ = 0;
  int64_t most_arcs_ = 0;
  Values* emissions_;  // (frames, slots)
  Values* rows_;       // (frames + 1, nodes), of one entry
};

template <Semiring kSemiring>
void sweep_windows_in(const Windows& windows, const WindowPass& pass, int64_t group) {
  WindowGroup<kSemiring> its(windows, pass, group);
  pass.scores.is_double() ? its.template run<double>() : its.template run<float>();
}

inline void sweep_windows(const Windows& windows, const WindowPass& pass, int64_t group) {
  const FlushSubnormals flush;
  if (windows.semiring == Semiring::kLog) {
    sweep_windows_in<Semiring::kLog>(windows, pass, group);
  } else {
    sweep_windows_in<Semiring::kTropical>(windows, pass, group);
  }
}

}  // namespace asrloss::cpu::ASRLOSS_ISA
