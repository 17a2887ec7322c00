// The inner loops over a TiledMatrix, with one utterance in each lane.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

// A plain array, since a standard container's functions are not compiled for this target.
template <class Vector>
struct TileOf {
  Vector rows[kTileRows];  // NOLINT(modernize-avoid-c-arrays)
};
using TileSums = TileOf<Floats>;

// Row by row: GCC keeps a struct in memory if it is ever cleared or copied whole.
template <class Vector>
[[gnu::always_inline]] inline void clear(TileOf<Vector>& sums) {
#pragma GCC unroll 8
  for (int i = 0; i < kTileRows; ++i) sums.rows[i] = Vector{};  // NOLINT(modernize-loop-convert)
}

template <bool kDense, class Vector, class Scalar>
[[gnu::always_inline]] inline void add_columns(int32_t columns, const int32_t*& source,
                                               const Scalar*& weight, const Vector* values,
                                               TileOf<Vector>& sums) {
  for (; columns > 0; --columns, source += kDense ? 1 : kTileRows, weight += kTileRows) {
#pragma GCC unroll 8
    for (int i = 0; i < kTileRows; ++i) {
      sums.rows[i] = mul_add(splat(weight[i]), values[source[kDense ? 0 : i]], sums.rows[i]);
    }
  }
}

template <class Vector>
[[gnu::always_inline]] inline void add_rows(const TileOf<Vector>& terms, TileOf<Vector>& sums) {
#pragma GCC unroll 8
  for (int i = 0; i < kTileRows; ++i) sums.rows[i] += terms.rows[i];
}

// Adds up to kRun runs of kRun columns, the first `dense` of them dense, to `sums`. Few small terms
// then meet a large sum. It is not inlined, so that the registers are all its own.
template <class Vector, class Scalar>
[[gnu::noinline]] void add_runs(int32_t columns, int32_t dense, const int32_t* source,
                                const Scalar* weight, const Vector* values, TileOf<Vector>& sums) {
  TileOf<Vector> runs;
  clear(runs);
  for (; columns > 0; columns -= kRun, dense -= kRun) {
    const int32_t first_sparse = std::clamp(dense, 0, kRun);
    TileOf<Vector> run;
    clear(run);
    add_columns<true>(first_sparse, source, weight, values, run);
    add_columns<false>(std::min(columns, kRun) - first_sparse, source, weight, values, run);
    add_rows(run, runs);
  }
  add_rows(runs, sums);
}

// For each row of the tile, the weighted sum of `values` at its sources.
template <class Vector, class Scalar>
[[gnu::always_inline]] inline void multiply(const TiledMatrix& matrix, const Tile& tile,
                                            const Scalar* weights, const Vector* values,
                                            TileOf<Vector>& sums) {
  const int32_t* source = matrix.sources.data() + tile.first_source;
  const Scalar* weight = weights + tile.first_weight;
  clear(sums);
  if (tile.dense + tile.sparse <= kRun) {
    add_columns<true>(tile.dense, source, weight, values, sums);
    add_columns<false>(tile.sparse, source, weight, values, sums);
    return;
  }
  TileOf<Vector> in_memory;
  clear(in_memory);
  for (int32_t first = 0, size = tile.dense + tile.sparse; first < size; first += kRun * kRun) {
    const int32_t columns = std::min(kRun * kRun, size - first);
    const int32_t dense = std::clamp(tile.dense - first, 0, columns);
    add_runs(columns, dense, source, weight, values, in_memory);
    source += dense + int64_t{columns - dense} * kTileRows;
    weight += int64_t{columns} * kTileRows;
  }
  add_rows(in_memory, sums);
}

// The most roundings that a term meets in `multiply`, its weight's among them.
inline int32_t most_roundings(const TiledMatrix& matrix, int32_t stage) {
  int32_t most = 0;
  for (int32_t index = matrix.stages[stage]; index < matrix.stages[stage + 1]; ++index) {
    const Tile& tile = matrix.tiles[index];
    const int32_t columns = tile.dense + tile.sparse;
    most = std::max(most, std::min(columns, kRun) + std::min(columns / kRun, kRun) +
                              columns / (kRun * kRun) + 3);
  }
  return most;
}

}  // namespace asrloss::cpu::ASRLOSS_ISA
