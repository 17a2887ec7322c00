// Sums one utterance's occupancies, which run across nodes, into posteriors by slot.
//
// Lane by lane that is a scatter, which costs more than the recursion. So kWidth frames are kept,
// and then turned so that a node's frames form a vector and can be added to its slot at once.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

class Posteriors {
 public:
  // `slots` has a slot for each lane of `blocks` vectors.
  Posteriors(const Utterance<float>& utterance, int64_t num_slots, const int32_t* slots,
             int32_t blocks, Scratch& scratch)
      : out_(utterance.posteriors),
        num_slots_(num_slots),
        frames_(utterance.frames),
        slots_(slots),
        recent_(out_ == nullptr ? nullptr : scratch.take_zeros<Square>(blocks)),
        by_slot_(out_ == nullptr ? nullptr : scratch.take_zeros<Floats>(2 * num_slots + 2)) {}

  // Where a frame's occupancies go, for block b at [b * kWidth]. They are zero unless written.
  Floats* of(int32_t frame) const { return recent_->rows + frame % kWidth; }

  // Frames come last first, each with the blocks [low, high) that it may have written. Returns what
  // undoes the drift that rounding gives the occupancies' sum.
  [[gnu::always_inline]] float end_frame(int32_t frame, int32_t low, int32_t high) {
    low_ = std::min(low_, low);
    high_ = std::max(high_, high);
    const float* row = out_ + frame * num_slots_;  // which is written when the square is full
    for (int64_t slot = 0; slot < num_slots_; slot += 16) __builtin_prefetch(row + slot, 1, 2);
    return frame % kWidth == 0 ? write(frame) : 1;
  }

 private:
  // Each frame is normalised, so these errors do not add up over time.
  static constexpr int32_t kMostPlain = 4 * kRun;

  float write(int32_t frame) {
    Floats sum{};
    if ((high_ - low_) * int64_t{kWidth} <= kMostPlain) {
      for (int32_t block = low_; block < high_; ++block) sum += collect<false>(block);
    } else {
      Floats rest{};
      for (int32_t block = low_; block < high_; ++block)
        add_keeping(sum, rest, collect<true>(block));
      sum += rest;
      for (int64_t slot = 0; slot < num_slots_; ++slot) {
        by_slot_[slot] += rests()[slot];
        rests()[slot] = Floats{};
      }
    }
    low_ = std::numeric_limits<int32_t>::max();
    high_ = 0;
    std::array<float*, kWidth> rows{};
    for (int32_t i = 0; i < std::min(kWidth, frames_ - frame); ++i) {
      rows[i] = out_ + (frame + i) * num_slots_;
    }
    const Floats correction = 1 / sum;
    write_posteriors(by_slot_, num_slots_, correction, rows.data());
    return correction[0];
  }

  Floats* rests() const { return by_slot_ + num_slots_ + 1; }  // what the slots' sums have lost

  // Adds a block to its slots, clears it, and returns its sum in each frame.
  template <bool kKeeps>
  Floats collect(int64_t block) {
    Square square;  // NOLINT(*-member-init)
    Floats* frames = recent_[block].rows;
#pragma GCC unroll 16
    for (int i = 0; i < kWidth; ++i) {
      square.rows[i] = frames[i];
      frames[i] = Floats{};
    }
    transpose(square);
    const int32_t* slots = slots_ + block * kWidth;
    Floats* by_slot = by_slot_;
    Floats sum{};
#pragma GCC unroll 16
    for (int i = 0; i < kWidth; ++i) {
      if constexpr (kKeeps) {
        add_keeping(by_slot[slots[i]], rests()[slots[i]], square.rows[i]);
      } else {
        by_slot[slots[i]] += square.rows[i];
      }
      sum += square.rows[i];
    }
    return sum;
  }

  float* out_;
  int64_t num_slots_;
  int32_t frames_;
  int32_t low_ = std::numeric_limits<int32_t>::max();
  int32_t high_ = 0;
  const int32_t* slots_;
  Square* recent_;
  Floats* by_slot_;
};

}  // namespace asrloss::cpu::ASRLOSS_ISA
