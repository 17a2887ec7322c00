// The rows of a forward pass, kept for the backward one in as little memory as is asked for.
//
// With one level, every row is kept. With k levels and a fan f near the k-th root of T, level l
// keeps the latest f rows whose times are multiples of f^l. On the way back, the rows between two
// checkpoints are computed again, to the same bits. So k f rows cost k forward passes.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/scratch.h"

namespace asrloss::cpu {

constexpr int32_t kForwardOnly = 0;  // as a number of levels: two rows take turns
constexpr int32_t kMostLevels = 4;

// Where each time's row is.
class Spacing {
 public:
  Spacing(int32_t frames, int32_t levels) : frames_(frames), top_(std::max(levels - 1, 0)) {
    if (levels == kForwardOnly) {
      frames_ = 1;
      mask_ = 1;
    } else if (levels > 1) {
      while (rows_with(bits_ + 1) < rows_with(bits_)) ++bits_;
      mask_ = (1 << bits_) - 1;
    }
  }

  int64_t num_rows() const { return rows_with(bits_); }
  bool keeps_all() const { return mask_ == -1; }

  int64_t place(int32_t t) const {
    if (top_ == 0 || (t & mask_) != 0) return t & mask_;
    const int32_t level = level_of(t);
    const int32_t index = t >> (level * bits_);
    return (int64_t{level} << bits_) + (level == top_ ? index : index & mask_);
  }

  // On the way forward to `goal`, rows that will be overwritten unread share two warm places.
  int64_t place(int32_t t, int32_t goal) const {
    return top_ > 0 && (t & mask_) != 0 && (t | mask_) < goal ? t & 1 : place(t);
  }

  // Going back from t, the latest earlier time whose row is still there.
  int32_t kept_before(int32_t t) const {
    return top_ == 0 || (t & mask_) != 0 ? t - 1 : t - (1 << (level_of(t) * bits_));
  }

 private:
  int64_t rows_with(int32_t bits) const {
    return (int64_t{top_} << bits) + (int64_t{frames_} >> (top_ * bits)) + 1;
  }

  int32_t level_of(int32_t t) const {
    return t == 0 ? top_ : std::min(__builtin_ctz(t) / bits_, top_);
  }

  int32_t frames_;
  int32_t top_;        // the highest level
  int32_t bits_ = 1;   // of the fan
  int32_t mask_ = -1;  // of a row's place in level 0
};

template <class Cell>
class Rows : public Spacing {
 public:
  Rows(int32_t frames, int32_t levels, int64_t size, Scratch& scratch)
      : Spacing(frames, levels), size_(size), cells_(scratch.take<Cell>(num_rows() * size)) {}

  Cell* operator[](int32_t t) const { return cells_ + place(t) * size_; }
  Cell* on_the_way(int32_t t, int32_t goal) const { return cells_ + place(t, goal) * size_; }

 private:
  int64_t size_;
  Cell* cells_;
};

}  // namespace asrloss::cpu
