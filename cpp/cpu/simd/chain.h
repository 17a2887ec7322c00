// One token sequence in a topology of stencils.h, in plain float64 with an exponent for each group
// of positions.
//
// A step of the sweep is a chunk of frames. Each group stays in registers for a whole chunk, and
// needs only its edge: the values of the last token before it. The group is first scaled so that
// the largest of those and of its own values is near 1. The start is the first group's edge before
// frame 0. Positions past the last token read slot 0 and lead nowhere, so they have no derivative.
//
// All that a group passes on is raised by a floor, which covers whatever it flushed to zero. So the
// total is an upper bound. The backward pass differentiates the forward one without the floor, and
// drops what is negligible, so what reaches the start is a lower bound. float64 leaves no doubt
// whether the two agree. They do not if a path that matters lies 600 nats below its group's scale.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

// NOLINTBEGIN(modernize-avoid-c-arrays, *-member-init)
template <class Stencil>
class ChainRecursion {
  static constexpr int kVectors = Positions::kVectors;
  static constexpr int kRows = Stencil::kRows;
  static constexpr bool kHasBlanks = kRows > 1;

  struct Group {  // multiples of 2^exponent; as derivatives, of 2^-exponent
    Positions rows[kRows];
    int64_t exponent;
  };

  struct Frames {  // of a chunk
    Positions at[kChunk];
  };

 public:
  struct Cell {
    Group group;     // at the end of a chunk
    Chunk edge;      // before each of its frames, with the same exponent
    Frames* tokens;  // after each of them, for the backward pass
  };

  // `slots` has those of `length` tokens, and `weight(i)` is w[i]. There is at least one frame.
  template <class Weight>
  ChainRecursion(const int32_t* slots, int32_t length, int32_t blank_slot, const Weight& weight,
                 const ChunkEmissions& emissions, const Utterance<float>& utterance, int32_t levels,
                 Scratch& scratch)
      : emissions_(emissions),
        frames_(utterance.frames),
        length_(length),
        blank_slot_(blank_slot),
        groups_((length - (kHasBlanks ? 0 : 1)) / kGroup + 1),
        high_(groups_),
        start_(-first_frame_of(0, frames_)),
        lag_(start_ + frames_ - (length - 1)),
        negligible_(0x1p-30 / chunks_in(frames_) / chunks_in(frames_)),
        offsets_(scratch.take_zeros<int64_t>(int64_t{groups_} * kGroup)),
        weights_(scratch.take_zeros<Positions>(groups_)),
        durations_(scratch.take_zeros<Positions>(groups_)),
        derivatives_(scratch.take_zeros<Group>(groups_)),
        emitted_(scratch.take<Frames>(1)),
        occupancies_(scratch.take<Frames>(1)),
        reports_(utterance.posteriors != nullptr),
        keeps_tokens_(reports_ && levels == 1),
        tokens_(
            scratch.take<Frames>(keeps_tokens_ ? int64_t{groups_} * chunks_in(frames_) + 1 : 2)),
        posteriors_(utterance, emissions.num_slots(), scratch) {
    for (int32_t i = 0; i < length; ++i) {
      offsets_[i] = int64_t{slots[i]} * kChunk;
      weights_[i / kGroup].set(i, weight(i));
    }
  }

  // An empty group follows those that a row holds.
  int64_t row_size() const { return groups_ + 1; }

  static void start(Cell* row) { clear(row[0].group); }

  // A path advances at most one position a frame, so only a band of groups can be reached from the
  // start and still reach the end, or on the way back the groups that are occupied.
  void advance(const Cell* before, Cell* row, int32_t step) {
    static_assert(kChunk == kGroup, "the band gains one group in each step");
    const int32_t high = std::min(high_, step);
    Chunk edge{};
    edge[start_] = 1;
    int64_t edge_exponent = step == 1 ? 0 : kLowest;
    for (int64_t g = std::max((step - 1) * kChunk - lag_, 0) / kGroup; g < high; ++g) {
      const Group& from = before[g].group;
      for (Doubles& part : edge.parts) part += kFloor;
      const int64_t exponent = std::max(from.exponent + top_exponent(from),
                                        edge_exponent + top_exponent<Chunk::kParts>(edge.parts));
      const double factor = power(edge_exponent - exponent);
      for (int i = 0; i < Chunk::kParts; ++i) row[g].edge.parts[i] = edge.parts[i] * factor;
      row[g].group.exponent = edge_exponent = exponent;
      row[g].tokens = keeps_tokens_ ? tokens_++ : tokens_;
      run_forward(step, g, from, row[g], row[g].group.rows, edge);
    }
    clear(row[high].group);
    poll_interrupt(int64_t{high} * kChunk);
  }

  // A path ends in the last token, or in the blank after it.
  double finish(const Cell* row) {
    const int32_t first = length_ > 0 ? 0 : 1;
    low_ = (length_ - 1 + first) / kGroup;
    const int64_t exponent = std::max(row[low_].group.exponent, row[groups_ - 1].group.exponent);
    const auto group_of = [&](int r) { return (length_ - 1 + r) / kGroup; };
    const auto factor = [&](int r) { return power(row[group_of(r)].group.exponent - exponent); };
    double sum = 0;
    for (int r = first; r < kRows; ++r) {
      sum += row[group_of(r)].group.rows[r].get(length_ - 1 + r) * factor(r);
    }
    for (int r = first; r < kRows; ++r) {
      derivatives_[group_of(r)].rows[r].set(length_ - 1 + r, factor(r) / sum);
      derivatives_[group_of(r)].exponent = row[group_of(r)].group.exponent;
    }
    high_ = std::min(high_, chunks_in(frames_));
    return std::log(sum) + static_cast<double>(exponent) * kLn2;
  }

  // The band's lowest group lacks its edge, so its exponent and its floor are not those of the
  // first pass. With one group to spare, no path that counts begins in that floor.
  void narrow(int32_t step) { lag_ = std::min(lag_, (step - low_ + 1) * kChunk); }

  void retreat(const Cell* before, const Cell* row, int32_t step) {
    if (reports_) posteriors_.prefetch(step - 1);
    const int32_t low = std::exchange(low_, groups_);
    Chunk edge{};
    int64_t edge_exponent = -kLowest;
    bool flows_on = false;
    for (int32_t g = std::exchange(high_, 0) - 1; g >= low || (flows_on && g >= 0); --g) {
      const int64_t exponent = row[g].group.exponent;
      if (reports_ && !keeps_tokens_) {
        Cell unused;
        run_forward(step, g, before[g].group, row[g], unused.group.rows, unused.edge);
      }
      for (Doubles& part : edge.parts) part *= power(exponent - edge_exponent);
      edge_exponent = exponent;
      Group& derivative = derivatives_[g];
      run_backward(step, g, row[g], edge);

      const double factor = power(before[g].group.exponent - exponent);
      Doubles staying{};
      for (int r = 0; r < kRows; ++r) {
        for (int v = 0; v < kVectors; ++v) {
          staying += derivative.rows[r][v] * (before[g].group.rows[r][v] * factor);
        }
      }
      Doubles leaving{};
      for (int i = 0; i < Chunk::kParts; ++i) leaving += edge.parts[i] * row[g].edge.parts[i];
      flows_on = any_lane(leaving > negligible_);
      if (any_lane(staying > negligible_)) {
        low_ = g;
        high_ = std::max(high_, g + 1);
      } else {
        clear(derivative);
      }
      if (step == 1) agreement_ = edge[start_] * row[g].edge[start_];
    }
    if (reports_) posteriors_.write(step - 1, kHasBlanks ? blank_slot_ : kNone);
  }

  void conclude(const Cell* /*row*/) {}

  // After the sweep. A frame's occupancies are off by no more than the bounds differ, which is
  // under 1e-8. In a duration that can add up over the frames, to 1e-5.
  bool is_certified() const { return std::abs(agreement_ - 1) * (frames_ + 1000.0) < 1e-5; }

  // The expected number of frames in a token, if there are no blanks.
  double duration(int32_t token) const { return durations_[token / kGroup].get(token); }

 private:
  // Values grow less than 2^26-fold in a chunk. So do the errors of flushing, of 2^-994 at most.
  static constexpr double kFloor = 0x1p-900;
  static constexpr int64_t kLowest = std::numeric_limits<int64_t>::min() / 4;  // zero's exponent

  static void clear(Group& group) {
    for (Positions& row : group.rows) {
      for (Doubles& vector : row.vectors) vector = Doubles{};
    }
    group.exponent = kLowest;
  }

  // 2^exponent, but zero if that is too small. It is too large only to scale zeros, since the floor
  // keeps an exponent from falling by more than 900 from one chunk or group to the next.
  static double power(int64_t exponent) {
    const int64_t bits = std::clamp<int64_t>(exponent + 1023, 0, 2046) << 52;
    return load<double>(&bits);
  }

  // That of the largest value.
  template <int kCount>
  [[gnu::always_inline]] static int64_t top_exponent(const Doubles* vectors) {
    Doubles values = vectors[0];
    for (int i = 1; i < kCount; ++i) values = larger(values, vectors[i]);
    double largest = values[0];
    for (int lane = 1; lane < kHalf; ++lane) largest = std::max(largest, values[lane]);
    return (load<int64_t>(&largest) >> 52) - 1023;
  }

  [[gnu::always_inline]] static int64_t top_exponent(const Group& group) {
    Positions values;
    for (int v = 0; v < kVectors; ++v) {
      values[v] = larger(group.rows[0][v], group.rows[kRows - 1][v]);
    }
    return top_exponent<kVectors>(values.vectors);
  }

  [[gnu::always_inline]] static void scale(const Group& from, int64_t bits, Positions* rows) {
    const double factor = power(bits);
    for (int r = 0; r < kRows; ++r) {
      for (int v = 0; v < kVectors; ++v) rows[r][v] = from.rows[r][v] * factor;
    }
  }

  // The recursion waits for its own results, so between its frames it transposes squares of kHalf
  // frames: emissions that it needs next, and occupancies that it has found. These do a frame's
  // share of the squares of one part of the chunk.
  [[gnu::always_inline]] static void spread(const Chunk* by_slot, const int64_t* offsets, int frame,
                                            Frames& to) {
    const int part = frame / kHalf;
    const auto* first = reinterpret_cast<const double*>(by_slot->parts + part);
    for (int v = first_square(frame % kHalf); v < first_square(frame % kHalf + 1); ++v) {
      Doubles square[kHalf];
      for (int i = 0; i < kHalf; ++i) square[i] = load<Doubles>(first + offsets[i * kVectors + v]);
      transpose(square);
      for (int i = 0; i < kHalf; ++i) to.at[part * kHalf + i][v] = square[i];
    }
  }

  [[gnu::always_inline]] static void collect(const Frames& from, const int64_t* offsets, int frame,
                                             Chunk* by_slot) {
    const int part = frame / kHalf;
    auto* first = reinterpret_cast<double*>(by_slot->parts + part);
    for (int v = first_square(frame % kHalf); v < first_square(frame % kHalf + 1); ++v) {
      Doubles square[kHalf];
      for (int i = 0; i < kHalf; ++i) square[i] = from.at[part * kHalf + i][v];
      transpose(square);
      for (int i = 0; i < kHalf; ++i) {
        double* sum = first + offsets[i * kVectors + v];
        store(sum, load<Doubles>(sum) + square[i]);
      }
    }
  }

  static constexpr int first_square(int frame) { return frame * kVectors / kHalf; }

  // Takes a group through a chunk, with the edge and the exponent of `cell`. Writes its values at
  // the end to `out`, and the next group's edge to `edge`.
  [[gnu::noinline]] void run_forward(int32_t step, int64_t g, const Group& from, const Cell& cell,
                                     Positions* out, Chunk& edge) const {
    const Chunk* by_slot = emissions_.by_slot(step - 1);
    const Chunk& blank = by_slot[blank_slot_];
    const int64_t* offsets = offsets_ + g * kGroup;
    const Positions& weights = weights_[g];
    Frames& emitted = *emitted_;
    Frames* tokens = cell.tokens;
#pragma GCC unroll 8
    for (int t = 0; t < kHalf; ++t) spread(by_slot, offsets, t, emitted);
    Positions rows[kRows];
    scale(from, from.exponent - cell.group.exponent, rows);
#pragma GCC unroll 16
    for (int t = 0; t < kChunk; ++t) {
      if (t + kHalf < kChunk) spread(by_slot, offsets, t + kHalf, emitted);
      edge[t] = rows[0].get(kGroup - 1);
      Stencil::forward(rows, cell.edge[t], weights, blank[t], emitted.at[t]);
      for (int v = 0; v < kVectors; ++v) tokens->at[t][v] = rows[0][v];
      for (int v = 0; v < kVectors; v += kVectors / 2) {
        __builtin_prefetch(tokens[1].at[t].vectors + v, 1);
      }
    }
    for (int r = 0; r < kRows; ++r) {
      for (int v = 0; v < kVectors; ++v) out[r][v] = rows[r][v] + kFloor;
    }
  }

  // Takes a group's derivatives back through a chunk, and adds its tokens' occupancies to their
  // slots. `edge` has the derivatives by the next group's edge, and gets those by this one's.
  [[gnu::noinline]] void run_backward(int32_t step, int64_t g, const Cell& cell, Chunk& edge) {
    const Chunk* by_slot = emissions_.by_slot(step - 1);
    const Chunk& blank = by_slot[blank_slot_];
    const int64_t* offsets = offsets_ + g * kGroup;
    const Positions& weights = weights_[g];
    Frames& emitted = *emitted_;
    Frames& occupancies = *occupancies_;
    const Frames& tokens = *cell.tokens;
    const int64_t exponent = cell.group.exponent;
    Chunk* sums = posteriors_.by_slot();
    const bool reports = reports_;
#pragma GCC unroll 8
    for (int t = kChunk - kHalf; t < kChunk; ++t) spread(by_slot, offsets, t, emitted);
    Group& group = derivatives_[g];
    Positions rows[kRows];
    scale(group, exponent - group.exponent, rows);
    Positions durations{};
#pragma GCC unroll 16
    for (int t = kChunk - 1; t >= 0; --t) {
      if (t >= kHalf) spread(by_slot, offsets, t - kHalf, emitted);
      for (int v = 0; v < kVectors; ++v) {
        durations[v] += occupancies.at[t][v] = tokens.at[t][v] * rows[0][v];
      }
      edge[t] = Stencil::backward(rows, edge[t], weights, blank[t], emitted.at[t]);
      if (reports && t + kHalf < kChunk) collect(occupancies, offsets, t + kHalf, sums);
    }
#pragma GCC unroll 8
    for (int t = 0; t < kHalf; ++t) {
      if (reports) collect(occupancies, offsets, t, sums);
    }
    for (int v = 0; v < kVectors; ++v) {
      for (int r = 0; r < kRows; ++r) group.rows[r][v] = rows[r][v];
      if constexpr (!kHasBlanks) durations_[g][v] += durations[v];
    }
    group.exponent = exponent;
  }

  const ChunkEmissions& emissions_;
  int32_t frames_;
  int32_t length_;
  int32_t blank_slot_;
  int32_t groups_;
  int32_t low_ = 0;  // the occupied groups are within [low_, high_)
  int32_t high_;
  int32_t start_;      // the place of frame 0 in its chunk
  int32_t lag_;        // t frames after the first chunk began, no position below t - lag_ matters
  double negligible_;  // so small that all that is dropped cannot fail the certificate
  double agreement_ = 0;  // the lower bound, as a share of the upper
  int64_t* offsets_;      // of the positions' slots in an array of Chunks, in doubles
  Positions* weights_;
  Positions* durations_;
  Group* derivatives_;  // of the log total
  Frames* emitted_;
  Frames* occupancies_;
  bool reports_;       // occupancies, or the backward pass only finds the lower bound
  bool keeps_tokens_;  // or the backward pass computes them again
  Frames* tokens_;     // the next place for them
  ChunkPosteriors posteriors_;
};
// NOLINTEND(modernize-avoid-c-arrays, *-member-init)

inline Total score_ctc(const CtcChain& chain, const Utterance<float>& utterance, int32_t levels) {
  const FlushSubnormals flush;
  Scratch scratch;
  const ChunkEmissions emissions(chain.columns, utterance, scratch);
  if (emissions.has_nan()) return LogTotal{kNan};
  if (utterance.frames < chain.fewest_frames()) return LogTotal{-kInfinity};
  if (utterance.frames == 0) return LogTotal{};
  const int32_t* slots = chain.slots.data();
  const auto weight = [&](int32_t i) { return i > 0 && slots[i] == slots[i - 1] ? 0.0 : 1.0; };
  ChainRecursion<CtcStencil> recursion(slots, chain.length(), chain.slots.back(), weight, emissions,
                                       utterance, levels, scratch);
  const double total = sweep(recursion, chunks_in(utterance.frames), levels, scratch);
  if (!recursion.is_certified()) return std::nullopt;
  return emissions.total(total);
}

// Every path takes each arc but the self-loops once, and self-loops in all its other frames. So
// only the differences between the self-loops' weights have to enter the recursion.
inline Total score_loops(const Graph& graph, const double* weights,
                         const Utterance<float>& utterance, int32_t levels) {
  const FlushSubnormals flush;
  Scratch scratch;
  const ChunkEmissions emissions(graph.columns, utterance, scratch);
  if (emissions.has_nan()) return LogTotal{kNan};
  const int32_t length = graph.num_nodes() - 1;
  if (utterance.frames < length) return LogTotal{-kInfinity};
  const auto loop = [&](int32_t i) { return 2 * i + (graph.sources[int64_t{2} * i] == i ? 1 : 0); };
  double shared = weights[graph.first_final_arc()];
  double best = -kHuge;
  double most = magnitude(shared);
  for (int32_t i = 0; i < length; ++i) {
    const double move = weights[loop(i) ^ 1];
    shared += move;
    most = std::max(most, magnitude(move));
    best = std::max(best, weights[loop(i)]);
  }
  if (most == kInfinity) return LogTotal{-kInfinity};
  if (is_huge(most) || is_huge(best)) return std::nullopt;

  const auto weight = [&](int32_t i) { return std::exp(weights[loop(i)] - best); };
  ChainRecursion<LoopStencil> recursion(graph.slots.data() + 1, length, 0, weight, emissions,
                                        utterance, levels, scratch);
  const double total = sweep(recursion, chunks_in(utterance.frames), levels, scratch);
  if (!recursion.is_certified()) return std::nullopt;
  if (float* counts = utterance.counts) {
    counts[graph.first_final_arc() * utterance.count_stride] = 1;
    for (int32_t i = 0; i < length; ++i) {
      const auto stays = static_cast<float>(recursion.duration(i) - 1);
      counts[loop(i) * utterance.count_stride] = stays > kLeastRemainder ? stays : 0;
      counts[(loop(i) ^ 1) * utterance.count_stride] = 1;
    }
  }
  return emissions.total(total + shared + best * (utterance.frames - length));
}

}  // namespace asrloss::cpu::ASRLOSS_ISA
