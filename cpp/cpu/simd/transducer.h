// The total and the occupancies of a transducer's lattice (fsa/transducer.h).
//
//   alpha(node) = log sum over arcs into it of exp(alpha(source) + weight)
//   share(arc)  = that arc's part of the sum
//   flow(arc)   = flow(destination) * share(arc), and flow(node) sums the arcs that leave it
//
// The nodes of a diagonal t + u do not depend on each other, and fill the lanes. Logs are pairs of
// doubles, so no range of weights needs another kernel. The way back only divides a flow of 1, so
// the occupancies add up whatever has been rounded.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

// For x >= 1, as n log 2 + 2 atanh((m - 1) / (m + 1)), with m within a factor of sqrt(2) of 1.
inline Doubles log_of_sum(Doubles x) {
  const Longs n = (reinterpret_cast<Longs>(x) - 0x3FE6A09E667F3BCD) >> 52;
  const auto m = reinterpret_cast<Doubles>(reinterpret_cast<Longs>(x) - (n << 52));
  const Doubles z = (m - 1) / (m + 1);
  Doubles series{};
#pragma GCC unroll 11
  for (int k = 21; k > 0; k -= 2) series = mul_add(series, z * z, splat(2.0 / k));
  const Doubles count = reinterpret_cast<Doubles>(n | 0x4330000000000000) - 0x1p52;
  return mul_add(count, splat(kLn2), series * z);
}

class GridSweep {
 public:
  GridSweep(const transducer::Grids& grids, const transducer::Sweep& sweep, int64_t n)
      : grid_(grids, n), sweep_(sweep), width_(grid_.tokens + 2 + kHalf) {
    for (int64_t m = 0; m < grids.num_moves; ++m) {
      if (grids.moves[m].frames > grid_.frames) continue;
      moves_.push_back(grids.moves[m]);
      while (depth_ <= moves_.back().frames + moves_.back().tokens) depth_ *= 2;
    }
    count_ = static_cast<int64_t>(moves_.size());
    diagonals_ = scratch_.take<Diagonal>(last_diagonal() + 1);
    highs_ = scratch_.take_zeros<double>(depth_ * width_);
    lows_ = scratch_.take_zeros<double>(depth_ * width_);
    arc_highs_ = scratch_.take<double>(count_ * width_);
    arc_lows_ = scratch_.take<double>(count_ * width_);
    const int64_t lanes = (grid_.frames + 1) * (grid_.tokens + 1) + last_diagonal() * kHalf;
    shares_ = scratch_.take<double>(count_ * (sweep.occupancies == nullptr ? width_ : lanes));
  }

  double forward() {
    diagonals_[0] = {0, 0, {0, 1}};
    for (int64_t d = 1; d <= last_diagonal(); ++d) {
      Positions all{grid_.tokens + 1, 0};
      for (const transducer::Move& move : moves_) {
        const Positions its = reached(move, d);
        if (its.first < its.end) all = {std::min(all.first, its.first), std::max(all.end, its.end)};
      }
      const int64_t lanes = round_up(std::max<int64_t>(all.end - all.first, 0), kHalf);
      poll_interrupt(lanes + 1);
      diagonals_[d] = {all.first, lanes, {}};
      for (int64_t m = 0; m < count_; ++m) gather(d, m);
      add_arcs(d);
      const double* highs = highs_ + place(d, 0);
      while (all.first < all.end && highs[all.first] == -kInfinity) ++all.first;
      while (all.first < all.end && highs[all.end - 1] == -kInfinity) --all.end;
      diagonals_[d].live = all;
      if (sweep_.occupancies != nullptr) shares_ += count_ * lanes;
    }
    const Positions last = diagonals_[last_diagonal()].live;
    const int64_t end = place(last_diagonal(), grid_.tokens);
    return last.first < last.end ? highs_[end] + lows_[end] : -kInfinity;
  }

  // Adds to the occupancies.
  void backward() {
    double* flows = highs_;
    std::fill_n(flows, depth_ * width_, 0);
    flows[place(last_diagonal(), grid_.tokens)] = 1;
    const transducer::Grid grid = grid_;
    const double negligible = sweep_.negligible;
    for (int64_t d = last_diagonal(); d > 0; --d) {
      const auto [first, lanes, live] = diagonals_[d];
      poll_interrupt(lanes + 1);
      shares_ -= count_ * lanes;
      double* here = flows + place(d, 0);
      Positions used = live;
      while (used.first < used.end && here[used.first] == 0) ++used.first;
      while (used.first < used.end && here[used.end - 1] == 0) --used.end;
      for (int64_t m = 0; m < count_; ++m) {
        const transducer::Move move = moves_[m];
        const double* shares = shares_ + m * lanes;
        double* sources = flows + source_of(d, move);
        for (int64_t u = used.first; u < used.end; ++u) {
          const double flow = here[u] * shares[u - first];
          if (flow <= negligible) continue;  // as where there is no arc
          double* node = sweep_.occupancies + grid.at(d - u - move.frames, u - move.tokens);
          sources[u] += flow;
          node[move.tokens] += flow;
          if (move.second != 0) node[move.second] += flow;
        }
      }
      for (int64_t u = used.first; u < used.end; ++u) here[u] = 0;
    }
  }

 private:
  struct Positions {
    int64_t first;
    int64_t end;
  };

  struct Diagonal {
    int64_t first;  // the position of its first lane
    int64_t lanes;
    Positions live;  // No path reaches the others, as most in a pruned lattice.
  };

  int64_t last_diagonal() const { return grid_.frames + grid_.tokens; }
  // The latest diagonals take turns with `depth_` rows, which begin at u = -1.
  int64_t place(int64_t d, int64_t u) const { return (d & (depth_ - 1)) * width_ + u + 1; }
  int64_t source_of(int64_t d, const transducer::Move& move) const {
    return place(d - move.frames - move.tokens, -move.tokens);
  }

  Positions reached(const transducer::Move& move, int64_t d) const {
    if (d < move.frames + move.tokens) return {};
    const Positions from = diagonals_[d - move.frames - move.tokens].live;
    return {std::max(grid_.first_reached(move, d), from.first + move.tokens),
            std::min(grid_.last_reached(move, d) + 1, from.end + move.tokens)};
  }

  // The scores of a move's paths into a diagonal.
  void gather(int64_t d, int64_t m) {
    const transducer::Move move = moves_[m];
    const transducer::Grid grid = grid_;
    const transducer::Weights weights = sweep_.weights;
    const auto [first, lanes, live] = diagonals_[d];
    const auto [from, end] = reached(move, d);
    double* highs = arc_highs_ + m * width_;
    double* lows = arc_lows_ + m * width_;
    for (int64_t i = 0; i < lanes; i += kHalf) {
      store(highs + i, splat(-kInfinity));
      store(lows + i, Doubles{});
    }
    if (move.second == 0 && (move.tokens == 0 || grid.delay_penalty == 0)) {
      const int64_t start = grid.at(d - move.frames, -move.tokens) + move.tokens;
      const int64_t step = grid.columns - grid.line;
      for (int64_t u = from; u < end; ++u) highs[u - first] = weights.highs[start + u * step];
      for (int64_t u = from; weights.lows != nullptr && u < end; ++u) {
        lows[u - first] = weights.lows[start + u * step];
      }
    } else {
      for (int64_t u = from; u < end; ++u) {
        const auto weight = grid.weight(weights, move, d - u - move.frames, u - move.tokens);
        highs[u - first] = weight.high;
        lows[u - first] = weight.low;
      }
    }
    const double* source_highs = highs_ + source_of(d, move) + first;
    const double* source_lows = lows_ + source_of(d, move) + first;
    for (int64_t i = 0; i < lanes; i += kHalf) {
      const auto a = load<Doubles>(source_highs + i);
      const auto b = load<Doubles>(highs + i);
      const Doubles sum = a + b;
      const Doubles part = sum - a;
      const Doubles low = load<Doubles>(source_lows + i) + load<Doubles>(lows + i);
      store(highs + i, sum);
      store(lows + i, sum > -kInfinity ? low + ((a - (sum - part)) + (b - part)) : Doubles{});
    }
  }

  // In two loops, whose short bodies let the processor overlap the series of several vectors.
  void add_arcs(int64_t d) {
    const int64_t lanes = diagonals_[d].lanes;
    const int64_t count = count_;
    const int64_t width = width_;
    const bool sums = sweep_.semiring == Semiring::kLog;
    const double* arc_highs = arc_highs_;
    const double* arc_lows = arc_lows_;
    double* highs = highs_ + place(d, diagonals_[d].first);
    double* lows = lows_ + place(d, diagonals_[d].first);
    double* shares = shares_;
    for (int64_t i = 0; i < lanes; i += kHalf) {
      auto high = load<Doubles>(arc_highs + i);
      auto low = load<Doubles>(arc_lows + i);
      store(shares + i, high > -kInfinity ? splat(1.0) : Doubles{});
      // Each arc's term is relative to the best so far, which takes one exp for each later arc.
      for (int64_t m = 1; m < count; ++m) {
        const auto its_high = load<Doubles>(arc_highs + m * width + i);
        const auto its_low = load<Doubles>(arc_lows + m * width + i);
        const Doubles lead = (its_high - high) + (its_low - low);
        const auto wins = lead > 0;
        const Doubles ratio = sums ? exp_of_negative(wins ? -lead : lead) : Doubles{};
        const Doubles factor = wins ? ratio : splat(1.0);
        for (int64_t k = 0; k < m; ++k) {
          store(shares + k * lanes + i, load<Doubles>(shares + k * lanes + i) * factor);
        }
        store(shares + m * lanes + i, wins ? splat(1.0) : ratio);
        high = wins ? its_high : high;
        low = wins ? its_low : low;
      }
      store(highs + i, high);
      store(lows + i, low);
    }
    for (int64_t i = 0; i < lanes; i += kHalf) {
      Doubles sum{};
      for (int64_t m = 0; m < count; ++m) sum += load<Doubles>(shares + m * lanes + i);
      sum = max(sum, splat(1.0));
      store(lows + i, load<Doubles>(lows + i) + log_of_sum(sum));
      const Doubles inverse = 1 / sum;
      for (int64_t m = 0; m < count; ++m) {
        store(shares + m * lanes + i, load<Doubles>(shares + m * lanes + i) * inverse);
      }
    }
  }

  transducer::Grid grid_;
  transducer::Sweep sweep_;
  std::vector<transducer::Move> moves_;
  int64_t count_ = 0;  // of moves
  int64_t width_;
  int64_t depth_ = 1;
  Scratch scratch_;
  Diagonal* diagonals_;
  double* highs_;
  double* lows_;
  double* arc_highs_;
  double* arc_lows_;
  double* shares_;  // (moves, lanes) of the diagonal at hand
};

// No weight may be NaN or +inf.
inline double sweep_grid(const transducer::Grids& grids, const transducer::Sweep& sweep,
                         int64_t n) {
  GridSweep recursion(grids, sweep, n);
  const double total = recursion.forward();
  if (sweep.occupancies != nullptr && is_finite(total)) recursion.backward();
  return total;
}

}  // namespace asrloss::cpu::ASRLOSS_ISA
