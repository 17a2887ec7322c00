// The utterances in the lanes of the scaled kernel: their scores on the way in, and their
// posteriors on the way out.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

class Lanes {
 public:
  Lanes(const Graph& graph, Range<Utterance<float>> utterances, Scratch& scratch)
      : utterances_(utterances),
        reader_(graph.columns, utterances.first->column_stride, scratch),
        num_slots_(static_cast<int64_t>(graph.columns.size())) {
    for (int lane = 0; lane < size(); ++lane) {
      lengths_[lane] = utterances.first[lane].frames;
      if (lengths_[lane] > longest()) longest_ = utterances.first + lane;
    }
  }

  int size() const { return static_cast<int>(utterances_.size()); }
  Ints lengths() const { return lengths_; }  // -1 where there is no utterance
  int32_t longest() const { return longest_->frames; }
  bool any_ends_at(int32_t t) const { return any_above(lengths_ == t ? splat(1.0F) : Floats{}, 0); }
  int64_t num_slots() const { return num_slots_; }
  int64_t padded_slots() const { return int64_t{reader_.vectors()} * kWidth; }
  bool has_nan(int lane) const { return faults_[lane] != 0; }  // or +inf, in a frame read so far

  // Writes a frame's scores by slot, and returns the best. That is 0 if all are -inf, and +inf in
  // the lanes that have ended, whose emissions are thus as low as any.
  Floats read_scores(int32_t frame, Floats* scores) {
    constexpr int32_t kFramesAhead = 2;
    const ColumnReader reader = reader_;
    std::array<const float*, kWidth> rows{};
    rows.fill(longest_->frame(frame));  // so that every lane has something to read
    for (int lane = 0; lane < size(); ++lane) {
      const Utterance<float>& utterance = utterances_.first[lane];
      if (frame < utterance.frames) rows[lane] = utterance.frame(frame);
      if (frame + kFramesAhead < utterance.frames) {
        reader.prefetch(utterance.frame(frame + kFramesAhead));
      }
    }
    Floats best = splat(-kFloatInfinity);
    Ints sound = splat(-1);
    for (int64_t vector = 0; vector < reader.vectors(); ++vector) {
      Square square;  // NOLINT(*-member-init)
#pragma GCC unroll 16
      for (int lane = 0; lane < kWidth; ++lane) square.rows[lane] = reader.read(rows[lane], vector);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) {
        scores[vector * kWidth + i] = square.rows[i];
        best = max(best, square.rows[i]);
        sound &= square.rows[i] < kFloatInfinity;
      }
    }
    const Ints is_alive = lengths_ > frame;
    faults_ |= is_alive & ~sound;
    return is_alive ? (best > -kFloatInfinity ? best : Floats{}) : splat(kFloatInfinity);
  }

  // Writes a frame's emissions, divided by the best and raised to kRaised, and returns the log of
  // that best, or 0 in the lanes that have ended.
  Floats read(int32_t frame, Floats* emissions) {
    const Floats best = read_scores(frame, emissions);
#pragma GCC unroll 2
    for (int64_t slot = 0, end = std::max<int64_t>(num_slots_, 1); slot < end; ++slot) {
      const Floats emission = scaled_to(exp_of_difference(emissions[slot], best), Ints{});
      emissions[slot] = max(emission, splat(kRaised));
    }
    return lengths_ > frame ? best : Floats{};
  }

  // Writes a frame's posteriors, times `factor`, to the utterances that want them, and clears them.
  void write(int32_t frame, Floats* posteriors, Floats factor) const {
    std::array<float*, kWidth> rows{};
    for (int lane = 0; lane < size(); ++lane) {
      const Utterance<float>& utterance = utterances_.first[lane];
      if (frame >= utterance.frames || utterance.posteriors == nullptr) continue;
      rows[lane] = utterance.posteriors + frame * num_slots_;
    }
    write_posteriors(posteriors, num_slots_, factor, rows.data());
  }

 private:
  Ints lengths_ = splat(-1);
  Ints faults_{};
  Range<Utterance<float>> utterances_;
  ColumnReader reader_;
  int64_t num_slots_;
  const Utterance<float>* longest_ = utterances_.first;
};

}  // namespace asrloss::cpu::ASRLOSS_ISA
