// Where an item's rows lie, and what becomes of its total.
#pragma once

#include "cuda/arithmetic.cuh"

namespace asrloss::cuda {

struct WaveArguments {
  Call call;
  Wave wave;
  int32_t blocks_each;
  int32_t shared_bytes;
};

// One direction of an item in a wave: two rows to work in, and then the stored ones.
template <class Cell>
class Rows {
 public:
  ASRLOSS_DEVICE Rows(const WaveArguments& arguments, const Item& item, int32_t direction)
      : size_(item.graph->num_nodes + 1) {
    const Wave& wave = arguments.wave;
    const int64_t before = 2 * (item.row_cells_before - wave.row_cells_before) +
                           (wave.stores ? item.all_cells_before - wave.all_cells_before : 0);
    const int64_t count = size_ * (wave.stores ? item.frames + int64_t{3} : 2);
    cells_ =
        arguments.call.rows.as<Cell>().part(wave.directions * before + direction * count, count);
  }

  ASRLOSS_DEVICE Span<Cell> pair() const { return cells_.part(0, int64_t{2} * size_); }
  ASRLOSS_DEVICE Span<Cell> at(int32_t t) const {
    return cells_.part((t + int64_t{2}) * size_, size_);
  }

 private:
  int32_t size_;
  Span<Cell> cells_;
};

ASRLOSS_DEVICE bool needs(const Item& item, Tier tier) {
  return tier == Tier::kExtended ? item.needs_extended
         : tier == Tier::kRepeat ? item.needs_repeat
                                 : item.needs_logs;
}

// After a tier's sweep: whether its rows are those that the gradient comes from.
ASRLOSS_DEVICE bool has_paths_in(const Item& item, Tier tier) {
  return needs(item, tier) && (tier == Tier::kLogs || !item.needs_logs) &&
         isfinite(item.total.modest);
}

ASRLOSS_DEVICE bool has_nan(const Call& call, const Item& item) {
  return item.extremes.has_nan != 0 || call.weights[item.weights].extremes.has_nan != 0;
}

// The total of a sweep that found `rest`, with all that was divided out of the frames. The whole
// warp must call it.
ASRLOSS_DEVICE LogTotal with_references(const Call& call, const Item& item, Wide rest) {
  LogTotal own;
  for (int32_t frame = lane_in_warp(); frame < item.frames; frame += kWarp) {
    own.add_reference(call.references[item.first_time + frame]);
  }
  LogTotal total{sum_across_warp(own.modest), 0, sum_across_warp(own.omits_references ? 1 : 0) > 0};
  total.add(rest.high);
  total.add(rest.low);
  return total;
}

// float32 drops any term below 2^-24 of its sum, and a confident model has such terms in every
// frame. This tells whether a total is so near zero that the worst such drift would show.
ASRLOSS_DEVICE bool drift_matters(const Item& item, int32_t roundings) {
  return (item.frames + 1.0) * roundings * 0x1p-24 > 5e-6 * larger(1.0, fabs(item.total.modest));
}

}  // namespace asrloss::cuda
