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

template <class Vector>
[[gnu::always_inline]] inline void copy_rows(const TileOf<Vector>& from, TileOf<Vector>& to) {
#pragma GCC unroll 8
  for (int i = 0; i < kTileRows; ++i) to.rows[i] = from.rows[i];
}

template <class Vector>
[[gnu::always_inline]] inline void add_rows(const TileOf<Vector>& terms, TileOf<Vector>& sums) {
#pragma GCC unroll 8
  for (int i = 0; i < kTileRows; ++i) sums.rows[i] += terms.rows[i];
}

[[gnu::always_inline]] inline Floats sum_of_rows(const TileSums& sums) {
  static_assert(kTileRows == 8);
  const auto& rows = sums.rows;
  return ((rows[0] + rows[1]) + (rows[2] + rows[3])) + ((rows[4] + rows[5]) + (rows[6] + rows[7]));
}

// The vector at one of a tile's offsets.
template <class Vector>
[[gnu::always_inline]] inline Vector& at(Vector* vectors, int64_t offset) {
  using Byte = std::conditional_t<std::is_const_v<Vector>, const char, char>;
  return *reinterpret_cast<Vector*>(reinterpret_cast<Byte*>(vectors) +
                                    offset * int64_t{sizeof(Vector) / kOffsetUnit});
}

template <int... kLanes>
inline Floats swap_neighbours(Floats vector, std::integer_sequence<int, kLanes...> /*lanes*/) {
  return pick<(kLanes ^ 1)...>(vector, vector);
}

template <int... kLanes>
inline Floats alternate(Floats even, Floats odd, std::integer_sequence<int, kLanes...> /*lanes*/) {
  return pick<(kLanes + kLanes % 2 * kWidth)...>(even, odd);
}

// Multiplies tiles by `values`, one after the other.
template <class Vector, class Scalar>
class TileProducts {
 public:
  [[gnu::always_inline]] TileProducts(const TiledMatrix& matrix, const Tile& first,
                                      const Scalar* weights, const Vector* values)
      : source_(matrix.sources.data() + first.first_source),
        weight_(weights + first.first_weight),
        values_(values) {}

  // For each row of the next tile, the weighted sum of the values at its sources. Columns are
  // summed in runs of kRun, and so are runs, so that few small terms meet a large sum. `held` has
  // room for the two sums that may be under way.
  [[gnu::always_inline]] void multiply(const Tile& tile, TileOf<Vector>* held,
                                       TileOf<Vector>& sums) {
    int32_t dense = tile.dense;
    int32_t sparse = tile.sparse;
    uint32_t runs = 0;
    for (; dense + sparse > kRun; ++runs) {
      const int32_t taken = std::min(dense, kRun);
      sum_run(taken, kRun - taken, sums);
      dense -= taken;
      sparse -= kRun - taken;
      const bool ends_block = runs % kRun == kRun - 1;
      if (runs % kRun != 0) add_rows(held[0], sums);
      if (ends_block && runs >= kRun) add_rows(held[1], sums);
      copy_rows(sums, held[ends_block ? 1 : 0]);
    }
    sum_run(dense, sparse, sums);
    if (runs == 0) return;
    if (runs % kRun != 0) add_rows(held[0], sums);
    if (runs >= kRun) add_rows(held[1], sums);
  }

 private:
  [[gnu::always_inline]] void sum_run(int32_t dense, int32_t sparse, TileOf<Vector>& sums) {
    clear(sums);
    if (dense > 0) sum_dense(dense, sums);
    for (; sparse > 0; --sparse, source_ += kTileRows, weight_ += kTileRows) {
#pragma GCC unroll 8
      for (int i = 0; i < kTileRows; ++i) {
        sums.rows[i] = mul_add(splat(weight_[i]), at(values_, source_[i]), sums.rows[i]);
      }
    }
  }

  // A broadcast for each weight would take longer than the arithmetic, so two rows share one. Their
  // weights alternate over the lanes, and multiply the value both as it is and with neighbouring
  // lanes swapped. The end sorts the products out, so `sums` must start at zero.
  [[gnu::always_inline]] void sum_dense(int32_t columns, TileSums& sums) {
    using Pairs = int64_t __attribute__((vector_size(sizeof(Floats))));
    constexpr auto kLanes = std::make_integer_sequence<int, kWidth>{};
#pragma GCC unroll 2
    for (const int32_t* end = source_ + columns; source_ != end; ++source_, weight_ += kTileRows) {
      const Floats value = at(values_, *source_);
      const Floats swapped = swap_neighbours(value, kLanes);
#pragma GCC unroll 4
      for (int i = 0; i < kTileRows; i += 2) {
        const auto pair = reinterpret_cast<Floats>(load<int64_t>(weight_ + i) - Pairs{});
        sums.rows[i] = mul_add(pair, value, sums.rows[i]);
        sums.rows[i + 1] = mul_add(pair, swapped, sums.rows[i + 1]);
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kTileRows; i += 2) {
      const Floats straight = sums.rows[i];
      const Floats crossed = swap_neighbours(sums.rows[i + 1], kLanes);
      sums.rows[i] = alternate(straight, crossed, kLanes);
      sums.rows[i + 1] = alternate(crossed, straight, kLanes);
    }
  }

  [[gnu::always_inline]] void sum_dense(int32_t columns, TileOf<Doubles>& sums) {
    for (; columns > 0; --columns, ++source_, weight_ += kTileRows) {
#pragma GCC unroll 8
      for (int i = 0; i < kTileRows; ++i) {
        sums.rows[i] = mul_add(splat(weight_[i]), at(values_, *source_), sums.rows[i]);
      }
    }
  }

  const int32_t* source_;
  const Scalar* weight_;
  const Vector* values_;
};

// The most roundings that a term meets in a stage's products, its weight's among them.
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
