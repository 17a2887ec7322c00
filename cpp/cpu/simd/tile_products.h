// The inner loops over a TiledMatrix, with one utterance in each lane.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

// A plain array, since a standard container's functions are not compiled for this target.
struct TileSums {
  Floats rows[kTileRows];  // NOLINT(modernize-avoid-c-arrays)
};

// For each row of the tile, the weighted sum of `values` at its sources.
[[gnu::always_inline]] inline TileSums multiply(const TiledMatrix& matrix, const Tile& tile,
                                                const float* weights, const Floats* values) {
  const int32_t* source = matrix.sources.data() + tile.first_source;
  const float* weight = weights + tile.first_weight;
  TileSums sums{};
  for (int32_t column = 0; column < tile.dense; ++column, ++source, weight += kTileRows) {
    const Floats value = values[*source];
#pragma GCC unroll 8
    for (int i = 0; i < kTileRows; ++i)
      sums.rows[i] = mul_add(splat(weight[i]), value, sums.rows[i]);
  }
  for (int32_t column = 0; column < tile.sparse;
       ++column, source += kTileRows, weight += kTileRows) {
#pragma GCC unroll 8
    for (int i = 0; i < kTileRows; ++i) {
      sums.rows[i] = mul_add(splat(weight[i]), values[source[i]], sums.rows[i]);
    }
  }
  return sums;
}

// Arc counts are sums over time of outer products. They are taken kHistory frames at a time, from
// copies that hold each node's frames side by side, so that the sums stay in registers.
constexpr int64_t kHistory = 32;
constexpr int64_t kHistoryStride = kHistory + 1;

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

}  // namespace asrloss::cpu::ASRLOSS_ISA
