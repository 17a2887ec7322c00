// The expected uses of a shared graph's arcs, with one utterance in each lane.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

// For kColumns columns of a tile and each of their arcs, adds weight * the sum over f of
// from[source][f] * to[f][row] to the arc's count. Returns the sum of all that it added. Dense
// columns go three at a time and by half tiles, which takes the fewest loads that 16 registers can.
template <int kColumns, bool kDense>
[[gnu::always_inline]] inline Floats count_columns(const int32_t* sources, const int32_t* arcs,
                                                   const float* weights, const Floats* from,
                                                   const TileSums* to, int64_t frames,
                                                   Floats* counts) {
  constexpr int32_t kArcsAhead = 6;
  constexpr int kRows = kColumns == 1 ? kTileRows : kTileRows / 2;
  Floats added{};
  for (int first = 0; first < kTileRows; first += kRows) {
    Floats sums[kColumns][kRows] = {};  // NOLINT(modernize-avoid-c-arrays)
#pragma GCC unroll 2
    for (int64_t f = 0; f < frames; ++f) {
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 3
        for (int j = 0; j < kColumns; ++j) {
          const Floats value = at(from + f, sources[kDense ? j : first + i] * kHistoryStride);
          sums[j][i] = mul_add(value, to[f].rows[first + i], sums[j][i]);
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      Floats row_sum = splat(-0.0F);
#pragma GCC unroll 3
      for (int j = 0; j < kColumns; ++j) {
        const int place = j * kTileRows + first + i;
        // With no arc to bound it, the sum may have overflowed, and then the product is NaN.
        const Floats count = max(sums[j][i] * weights[place], Floats{});
        Floats* total = counts + arcs[place];
        *total += count;
        row_sum += count;
        if (j % 2 == 0) __builtin_prefetch(total + kArcsAhead, 1);
      }
      added += row_sum;
    }
  }
  return added;
}

[[gnu::noinline]] inline Floats count_arcs(const TiledMatrix& matrix, const Tile& tile,
                                           const float* weights, const Floats* from,
                                           const TileSums* to, int64_t frames, Floats* counts) {
  const int32_t* source = matrix.sources.data() + tile.first_source;
  const int32_t* arcs = matrix.arcs.data();
  int64_t place = tile.first_weight;
  int32_t dense = tile.dense;
  Floats added{};
  for (; dense >= 3; dense -= 3, source += 3, place += 3 * int64_t{kTileRows}) {
    added +=
        count_columns<3, true>(source, arcs + place, weights + place, from, to, frames, counts);
  }
  for (; dense > 0; --dense, ++source, place += kTileRows) {
    added +=
        count_columns<1, true>(source, arcs + place, weights + place, from, to, frames, counts);
  }
  for (int32_t sparse = tile.sparse; sparse > 0;
       --sparse, source += kTileRows, place += kTileRows) {
    added +=
        count_columns<1, false>(source, arcs + place, weights + place, from, to, frames, counts);
  }
  return added;
}

class ArcCounts {
 public:
  // `counts` has a vector for each arc and one more; it is null if none are wanted.
  ArcCounts(const Graph& graph, const Tiles& tiles, const float* weights, int32_t frames,
            Floats* counts, Scratch& scratch)
      : entering_(tiles.counted()),
        sources_(tiles.learning_sources),
        weights_(weights),
        frames_(frames),
        counts_(counts) {
    if (counts == nullptr) return;
    std::memset(counts, 0, (graph.num_arcs() + size_t{1}) * sizeof(Floats));
    for (const Tile& tile : entering_.tiles) {
      if (tile.learns) learning_.push_back(&tile);
    }
    past_values_ = scratch.take_zeros<Floats>(graph.num_nodes() * kHistoryStride);
    past_ahead_ = scratch.take<TileSums>(static_cast<int64_t>(learning_.size()) * kHistoryStride);
  }

  // Every arc that leaves at time t has flow values[source] * weight * ahead[destination] * factor.
  // Times come last first. They are grouped by t alone, so that a lane's sums do not depend on the
  // lengths of the others.
  void record(int32_t t, const Floats* values, const Floats* ahead, Floats factor) {
    if (counts_ == nullptr) return;
    const int64_t place = t % kHistory;
    Floats* past_values = past_values_ + place;
    for (const int64_t node : sources_) {
      past_values[node * kHistoryStride] = values[node];
    }
    const int64_t frames = std::min<int64_t>(kHistory, frames_ + 1 - t);
    TileSums* past_ahead = past_ahead_;
    for (const Tile* tile : learning_) {
#pragma GCC unroll 8
      for (int i = 0; i < kTileRows; ++i)
        past_ahead[place].rows[i] = at(ahead, tile->rows[i]) * factor;
      if (place == 0) {
        sum_ += count_arcs(entering_, *tile, weights_, past_values_, past_ahead, frames, counts_);
      }
      past_ahead += kHistoryStride;
    }
  }

  Ints overflowed() const { return ~(sum_ < kFloatInfinity); }

 private:
  Floats sum_{};
  const TiledMatrix& entering_;
  const std::vector<int32_t>& sources_;
  const float* weights_;
  int32_t frames_;
  Floats* counts_;
  std::vector<const Tile*> learning_;
  Floats* past_values_ = nullptr;   // by node
  TileSums* past_ahead_ = nullptr;  // by learning tile
};

}  // namespace asrloss::cpu::ASRLOSS_ISA
