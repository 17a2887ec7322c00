// The expected uses of a shared graph's arcs, with one utterance in each lane.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

// Adds weight[arc] * sum over f of from[source][f] * to[destination][f] to counts[arc], for each
// arc of the tile. Returns the sum of all that it added.
inline Floats count_arcs(const TiledMatrix& matrix, const Tile& tile, const float* arc_weights,
                         const Floats* from, const Floats* to, int64_t frames, Floats* counts) {
  const int32_t* source = matrix.sources.data() + tile.first_source;
  const int32_t* arc = matrix.arcs.data() + tile.first_weight;
  TileSums rows[kHistory];  // NOLINT(modernize-avoid-c-arrays)
  for (int64_t f = 0; f < frames; ++f) {
    for (int i = 0; i < kTileRows; ++i) rows[f].rows[i] = to[tile.rows[i] * kHistoryStride + f];
  }
  Floats added{};
  for (int32_t column = 0; column < tile.dense + tile.sparse; ++column, arc += kTileRows) {
    TileSums sums{};
    if (column < tile.dense) {
      const Floats* values = from + *source++ * kHistoryStride;
      for (int64_t f = 0; f < frames; ++f) {
#pragma GCC unroll 8
        for (int i = 0; i < kTileRows; ++i)
          sums.rows[i] = mul_add(values[f], rows[f].rows[i], sums.rows[i]);
      }
    } else {
      for (int64_t f = 0; f < frames; ++f) {
#pragma GCC unroll 8
        for (int i = 0; i < kTileRows; ++i) {
          sums.rows[i] =
              mul_add(from[source[i] * kHistoryStride + f], rows[f].rows[i], sums.rows[i]);
        }
      }
      source += kTileRows;
    }
#pragma GCC unroll 8
    for (int i = 0; i < kTileRows; ++i) {
      // With no arc to bound it, the sum may have overflowed.
      if (arc_weights[arc[i]] == 0) continue;
      const Floats count = sums.rows[i] * arc_weights[arc[i]];
      counts[arc[i]] += count;
      added += count;
    }
  }
  return added;
}

class ArcCounts {
 public:
  // `counts` has a vector for each arc and one more; it is null if none are wanted.
  ArcCounts(const Graph& graph, const TiledMatrix& entering, const float* weights, int32_t frames,
            Floats* counts, Scratch& scratch)
      : entering_(entering),
        weights_(weights),
        nodes_(graph.num_nodes()),
        frames_(frames),
        counts_(counts) {
    if (counts == nullptr) return;
    std::memset(counts, 0, (graph.num_arcs() + size_t{1}) * sizeof(Floats));
    past_values_ = scratch.take<Floats>(nodes_ * kHistoryStride);
    past_ahead_ = scratch.take_zeros<Floats>((nodes_ + 1) * kHistoryStride);
  }

  // Every arc that leaves at time t has flow values[source] * weight * ahead[destination] * factor.
  // Times come last first. They are grouped by t alone, so that a lane's sums do not depend on the
  // lengths of the others.
  void record(int32_t t, const Floats* values, const Floats* ahead, Floats factor) {
    if (counts_ == nullptr) return;
    const int64_t place = t % kHistory;
    Floats* past_values = past_values_ + place;
    Floats* past_ahead = past_ahead_ + place;
    for (int64_t node = 0, end = nodes_; node < end; ++node) {
      past_values[node * kHistoryStride] = values[node];
      past_ahead[node * kHistoryStride] = ahead[node] * factor;
    }
    if (place != 0) return;
    const int64_t frames = std::min<int64_t>(kHistory, frames_ + 1 - t);
    for (const Tile& tile : entering_.tiles) {
      if (!tile.learns) continue;
      sum_ += count_arcs(entering_, tile, weights_, past_values_, past_ahead_, frames, counts_);
    }
  }

  Ints overflowed() const { return ~(sum_ < kFloatInfinity); }

 private:
  Floats sum_{};
  const TiledMatrix& entering_;
  const float* weights_;
  int64_t nodes_;
  int32_t frames_;
  Floats* counts_;
  Floats* past_values_ = nullptr;
  Floats* past_ahead_ = nullptr;
};

}  // namespace asrloss::cpu::ASRLOSS_ISA
