// The forward recursion of scaled.h in float64, for a total so near zero that rounding would show.
// A vector holds half as many lanes, so each half of them has values of its own.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

class ExactRecursion {
 public:
  ExactRecursion(const Tiles& tiles, const double* weights, int64_t padded_slots, Scratch& scratch)
      : matrix_(tiles.forward),
        weights_(weights),
        emissions_(scratch.take_zeros<Doubles>(padded_slots)),
        values_{scratch.take_zeros<Doubles>(tiles.size), scratch.take_zeros<Doubles>(tiles.size)},
        spare_(scratch.take_zeros<Doubles>(tiles.size)) {}

  // Both return the half's new values.
  const Doubles* start(int half, double first_value) {
    values_[half][0] = splat(first_value);
    multiply(matrix_.stages[1], nullptr, values_[half]);
    return values_[half];
  }

  const Doubles* advance(int half, const Floats* scores, int64_t num_slots, Floats best,
                         Floats scale) {
    const int first = half * kHalf;
    const Doubles reference = widen(best, first);
    const Doubles factor = widen(scale, first);
#pragma GCC unroll 2
    for (int64_t slot = 0; slot < num_slots; ++slot) {
      emissions_[slot] = exp_of_negative(widen(scores[slot], first) - reference) * factor;
    }
    std::swap(values_[half], spare_);
    multiply(0, spare_, values_[half]);
    return values_[half];
  }

 private:
  // The tiles from `first` on. Those that emit read `before`.
  void multiply(int32_t first, const Doubles* before, Doubles* values) const {
    TileOf<Doubles> held[2];  // NOLINT(modernize-avoid-c-arrays)
    for (int32_t index = first; index < matrix_.stages.back(); ++index) {
      const Tile& tile = matrix_.tiles[index];
      const bool emits = index < matrix_.stages[1];
      TileOf<Doubles> sums;
      TileProducts(matrix_, tile, weights_, emits ? before : values).multiply(tile, held, sums);
#pragma GCC unroll 8
      for (int i = 0; i < kTileRows; ++i) {
        at(values, tile.rows[i]) =
            emits ? sums.rows[i] * at(emissions_, tile.slots[i]) : sums.rows[i];
      }
    }
  }

  const TiledMatrix& matrix_;
  const double* weights_;
  Doubles* emissions_;
  Doubles* values_[2];  // NOLINT(modernize-avoid-c-arrays)
  Doubles* spare_;
};

}  // namespace asrloss::cpu::ASRLOSS_ISA
