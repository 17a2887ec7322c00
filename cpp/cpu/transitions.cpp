#include "cpu/transitions.h"

#include <limits>
#include <utility>

#include "cpu/sweep.h"

namespace asrloss::cpu {
namespace {

constexpr Wide kNoPath{-kInfinity};
// Terms this far below the best of a sum do not change it in float64, however many there are.
constexpr double kNegligibleLog = -50;

template <class Real>
double best_score(const Utterance<Real>& utterance, int32_t frame, int64_t size) {
  double best = -kInfinity;
  for (int64_t i = 0; i < size; ++i) {
    const double score = utterance.frame(frame)[i * utterance.column_stride];
    if (!(score < kInfinity)) return kNan;
    best = std::max(best, score);
  }
  return best > -kInfinity ? best : 0;
}

// The frames' references, or NaN.
template <class Real>
LogTotal references_of(const Utterance<Real>& utterance, int64_t size) {
  LogTotal total;
  for (int32_t t = 0; t < utterance.frames; ++t)
    total.add_reference(best_score(utterance, t, size));
  return total;
}

template <class Arithmetic>
struct Column {
  Wide value;        // v; after the last column, top
  Arithmetic share;  // a
  Arithmetic sum;    // s, or zero if it was done in logs
};

// For sweep.h. A row holds the utterances one after another.
template <class Arithmetic, class Real>
class MatrixRecursion {
 public:
  using Cell = Column<Arithmetic>;

  // `totals` holds the references, and gains the rest.
  MatrixRecursion(TransitionMatrix matrix, const MoveProbabilities<Arithmetic>& moves, int width,
                  Range<Utterance<Real>> utterances, LogTotal* totals, Flows* flows,
                  Scratch& scratch)
      : matrix_(matrix),
        moves_(moves),
        size_(matrix.size),
        width_(width),
        lanes_(utterances.size()),
        utterances_(utterances.first),
        totals_(totals),
        flows_(flows),
        frames_(lanes_),
        rests_(lanes_),
        in_(scratch.take_zeros<Arithmetic>(matrix.padded() * width)),
        out_(scratch.take<double>(matrix.padded() * width)),
        occupancies_(scratch.take<double>(lanes_ * size_)),
        earlier_(scratch.take<double>(lanes_ * size_)),
        shares_(scratch.take<double>(size_)) {
    for (int64_t lane = 0; lane < lanes_; ++lane) {
      frames_[lane] = std::isnan(totals[lane].modest) ? 0 : utterances_[lane].frames;
    }
  }

  int64_t row_size() const { return lanes_ * (size_ + 1); }
  void start(Cell* /*row*/) const {}
  void narrow(int32_t /*t*/) const {}
  void conclude(const Cell* /*row*/) const {}

  void advance(const Cell* before, Cell* row, int32_t t) {
    if (t > 1) {
      for (int64_t lane = 0; lane < lanes_; ++lane) {
        for (int64_t j = 0; j < size_; ++j) {
          in_[j * width_ + lane] = t <= frames_[lane] ? of(before, lane)[j].share : 0;
        }
      }
      moves_.multiply(false, in_, lanes_, out_);
    }
    for (int64_t lane = 0; lane < lanes_; ++lane) {
      if (t <= frames_[lane]) advance_lane(of(before, lane), of(row, lane), t, lane);
    }
  }

  double finish(const Cell* /*row*/) {
    for (int64_t lane = 0; lane < lanes_; ++lane) {
      totals_[lane] = totals_[lane] + rests_[lane];
      if (rests_[lane].high == -kInfinity) frames_[lane] = 0;
    }
    return 0;
  }

  void retreat(const Cell* before, const Cell* row, int32_t t) {
    std::fill_n(in_, size_ * width_, 0);
    std::fill_n(earlier_, lanes_ * size_, 0);
    for (int64_t lane = 0; lane < lanes_; ++lane) {
      if (t > frames_[lane]) continue;
      report(of(row, lane), t, lane);
      if (t > 1) divide(of(before, lane), of(row, lane), t, lane);
    }
    if (t == 1) return;
    moves_.multiply(true, in_, lanes_, out_);
    for (int64_t lane = 0; lane < lanes_; ++lane) {
      for (int64_t j = 0; t <= frames_[lane] && j < size_; ++j) {
        earlier_[lane * size_ + j] += of(before, lane)[j].share * out_[j * width_ + lane];
      }
    }
    std::swap(occupancies_, earlier_);
  }

 private:
  template <class Any>
  Any* of(Any* row, int64_t lane) const {
    return row + lane * (size_ + 1);
  }

  void advance_lane(const Cell* before, Cell* row, int32_t t, int64_t lane) {
    // Beside a sum this large, all its terms that underflowed are nothing.
    const double least = std::sqrt(double{std::numeric_limits<Arithmetic>::min()});
    const Utterance<Real>& utterance = utterances_[lane];
    const double reference = best_score(utterance, t - 1, size_);
    Wide top = kNoPath;
    for (int64_t i = 0; i < size_; ++i) {
      const double score = utterance.frame(t - 1)[i * utterance.column_stride];
      Cell& cell = row[i] = {kNoPath, 0, 0};
      if (t == 1) {
        cell.value = {matrix_.logs[i]};
      } else if (const double sum = out_[i * width_ + lane]; sum >= least) {
        cell = {before[size_].value + moves_.shift(i) + std::log(sum), 0,
                static_cast<Arithmetic>(sum)};
      } else if (score > -kInfinity && before[size_].value > kNoPath) {
        cell.value = sum_in_logs(before, i);
      }
      cell.value = cell.value + exact_sum(score, -reference);
      if (cell.value > top) top = cell.value;
    }
    row[size_].value = top;
    double sum = 0;
    for (int64_t i = 0; top > kNoPath && i < size_; ++i) {
      sum += row[i].share = static_cast<Arithmetic>(std::exp(row[i].value - top));
    }
    if (t == frames_[lane]) rests_[lane] = top + std::log(sum);
  }

  // The paths into a column. Leaves in `shares_` the part of them that comes from each.
  Wide sum_in_logs(const Cell* before, int64_t column) {
    poll_interrupt(size_);
    const Wide best = matrix_.best_move(column, [&](int64_t j) { return before[j].value; }).value;
    if (best.high == -kInfinity) return best;
    const double* weights = matrix_.into(column);
    double sum = 0;
    for (int64_t j = 0; j < size_; ++j) {
      const bool counts = may_reach(before[j].value, weights[j], best.high + kNegligibleLog);
      sum += shares_[j] = counts ? std::exp(before[j].value + weights[j] - best) : 0;
    }
    for (int64_t j = 0; j < size_; ++j) shares_[j] /= sum;
    return best + std::log(sum);
  }

  // Writes the posteriors of frame t - 1, from which the drift of rounding is taken out.
  void report(const Cell* row, int32_t t, int64_t lane) {
    double* occupancy = occupancies_ + lane * size_;
    double sum = 0;
    for (int64_t i = 0; i < size_; ++i) {
      sum += occupancy[i] = t == frames_[lane] ? row[i].share : occupancy[i];
    }
    for (int64_t i = 0; i < size_; ++i) {
      occupancy[i] /= sum;
      if (std::is_same_v<Real, float> && occupancy[i] <= kNegligible) occupancy[i] = 0;
      utterances_[lane].posteriors[(t - 1) * size_ + i] = static_cast<Real>(occupancy[i]);
    }
  }

  // Makes r, and sends back the occupancy of the sums that were done in logs.
  void divide(const Cell* before, const Cell* row, int32_t t, int64_t lane) {
    Real* counts = utterances_[lane].counts;
    if (counts != nullptr) {
      counts += (t - 1) * Transitions::counts_per_frame(size_);
      std::fill_n(counts, 2 * matrix_.padded(), 0);
    }
    for (int64_t i = 0; i < size_; ++i) {
      const double occupancy = occupancies_[lane * size_ + i];
      if (row[i].sum > 0) {
        in_[i * width_ + lane] = static_cast<Arithmetic>(occupancy / row[i].sum);
      } else if (occupancy > 0) {
        sum_in_logs(before, i);
        for (int64_t j = 0; j < size_; ++j) {
          const double flow = occupancy * shares_[j];
          earlier_[lane * size_ + j] += flow;
          if (counts != nullptr && flow > kNegligible) flows_[lane][(1 + i) * size_ + j] += flow;
        }
      }
      if (counts == nullptr) continue;
      counts[i] = static_cast<Real>(in_[i * width_ + lane]);
      counts[matrix_.padded() + i] = static_cast<Real>(before[i].share);
    }
  }

  TransitionMatrix matrix_;
  const MoveProbabilities<Arithmetic>& moves_;
  int64_t size_;
  int64_t width_;
  int64_t lanes_;
  const Utterance<Real>* utterances_;
  LogTotal* totals_;
  Flows* flows_;
  std::vector<int32_t> frames_;  // zero once a lane has nothing more to give
  std::vector<Wide> rests_;
  Arithmetic* in_;  // the two sides of a product
  double* out_;
  double* occupancies_;
  double* earlier_;
  double* shares_;
};

// Returns the path's log weight without the references, and appends its columns, one for each run.
template <class Real>
Wide best_path(TransitionMatrix matrix, const Utterance<Real>& utterance,
               std::vector<int32_t>& columns) {
  if (utterance.frames == 0) return {};
  const int64_t size = matrix.size;
  Scratch scratch;
  auto* sources = scratch.take<int32_t>(utterance.frames * size);
  auto* before = scratch.take<Wide>(size);
  auto* row = scratch.take<Wide>(size);
  for (int32_t t = 0; t < utterance.frames; ++t, std::swap(before, row)) {
    const double reference = best_score(utterance, t, size);
    for (int64_t i = 0; i < size; ++i) {
      poll_interrupt(size);
      const auto [value, source] = t == 0
                                       ? TransitionMatrix::Move{{matrix.logs[i]}, kNone}
                                       : matrix.best_move(i, [&](int64_t j) { return before[j]; });
      row[i] = value + exact_sum(utterance.frame(t)[i * utterance.column_stride], -reference);
      sources[t * size + i] = static_cast<int32_t>(source);
    }
  }
  const Wide* last = std::max_element(before, before + size, [](Wide a, Wide b) { return b > a; });
  auto column = static_cast<int32_t>(last - before);
  for (int64_t t = utterance.frames - 1; *last > kNoPath && t >= 0; --t) {
    if (sources[t * size + column] != column) columns.push_back(column);
    column = sources[t * size + column];
  }
  std::reverse(columns.begin(), columns.end());
  return *last;
}

}  // namespace

Transitions::Transitions(const Request& request, int64_t size, const std::vector<int32_t>& frames,
                         const Kernels& kernels, int threads, int64_t allowed_bytes)
    : size_(size),
      is_tropical_(request.semiring == Semiring::kTropical),
      kernels_(&kernels),
      threads_(threads),
      // In float64, which a total near zero needs.
      matrix_bytes_(is_tropical_ ? 0 : 8 * round_up(size, kPanel) * (round_up(size, kPanel) + 1)),
      flows_(frames.size()) {
  std::vector<Task> tasks;
  const auto count = static_cast<int64_t>(frames.size());
  for (int64_t rank = 0; rank < count; rank += is_tropical_ ? 1 : kernels.width) {
    const int64_t lanes = std::min<int64_t>(kernels.width, count - rank);
    const int64_t cell =
        request.scores.is_double() ? sizeof(Column<double>) : sizeof(Column<float>);
    tasks.push_back({Kernel::kMatrix, 0, rank,
                     is_tropical_ ? matrix_path_footprint(size, frames[rank])
                                  : matrix_footprint(size, lanes * cell, frames[rank],
                                                     kernels.width, request.wants_gradient)});
  }
  schedule_ = Schedule(std::move(tasks), threads, allowed_bytes - matrix_bytes_);
}

template <class Arithmetic, class Real>
void Transitions::sum_paths(TransitionMatrix matrix, const std::vector<Utterance<Real>>& utterances,
                            const std::vector<bool>& wanted, LogTotal* totals) {
  if (std::find(wanted.begin(), wanted.end(), true) == wanted.end()) return;
  const MoveProbabilities<Arithmetic> moves(matrix, *kernels_, threads_);
  const auto count = static_cast<int64_t>(utterances.size());
  const auto run_task = [&](int64_t index) {
    const Task& task = schedule_.tasks[index];
    const int64_t last = std::min(task.rank + kernels_->width, count);
    const auto end = wanted.begin() + last;
    if (std::find(wanted.begin() + task.rank, end, true) == end) return;
    const Range<Utterance<Real>> lanes{utterances.data() + task.rank, utterances.data() + last};
    std::vector<LogTotal> found;
    for (const Utterance<Real>& each : lanes) found.push_back(references_of(each, size_));
    const FlushSubnormals flush;
    Scratch scratch;
    MatrixRecursion<Arithmetic, Real> recursion(matrix, moves, kernels_->width, lanes, found.data(),
                                                flows_.data() + task.rank, scratch);
    const bool is_repeat = !std::is_same_v<Arithmetic, Real>;
    sweep(recursion, lanes.first->frames, is_repeat ? kForwardOnly : task.footprint.levels,
          scratch);
    for (int64_t rank = task.rank; rank < last; ++rank) {
      if (wanted[rank]) totals[rank] = found[rank - task.rank];
    }
  };
  parallel_for(static_cast<int64_t>(schedule_.tasks.size()), threads_, schedule_.workers, run_task);
}

template <class Real>
void Transitions::run(const double* logs, const std::vector<Utterance<Real>>& utterances,
                      LogTotal* totals, std::vector<std::vector<int32_t>>& tokens) {
  const TransitionMatrix matrix{logs, size_};
  const auto count = static_cast<int64_t>(utterances.size());
  tokens.resize(count);
  if (matrix.has_nan()) {
    std::fill_n(totals, count, LogTotal{kNan});
  } else if (is_tropical_) {
    parallel_for(count, threads_, schedule_.workers, [&](int64_t rank) {
      LogTotal& total = totals[rank] = references_of(utterances[rank], size_);
      if (std::isnan(total.modest)) return;
      total = total + best_path(matrix, utterances[rank], tokens[rank]);
    });
  } else {
    std::vector<bool> wanted(count, true);
    sum_paths<Real>(matrix, utterances, wanted, totals);
    for (int64_t rank = 0; rank < count; ++rank) {
      const double drift = worst_drift(utterances[rank].frames, kRun + 3);
      wanted[rank] = std::is_same_v<Real, float> && std::isfinite(totals[rank].modest) &&
                     drift_matters(drift, totals[rank].modest);
    }
    sum_paths<double>(matrix, utterances, wanted, totals);
  }
}

template <class Real>
void Transitions::add_gradient(const double* logs, const std::vector<Utterance<Real>>& utterances,
                               const std::vector<double>& upstream, double* gradient) const {
  const TransitionMatrix matrix{logs, size_};
  const int64_t padded = matrix.padded();
  const int64_t stride = counts_per_frame(size_);
  parallel_for(padded / kPanel, threads_, [&](int64_t panel) {
    Scratch scratch;
    auto* sums = scratch.take_zeros<double>(kPanel * padded);
    for (size_t rank = 0; rank < utterances.size(); ++rank) {
      const Utterance<Real>& each = utterances[rank];
      if (each.counts == nullptr || each.frames < 2) continue;
      const Real* second = each.counts + stride;  // no move leads into the first frame
      add_product<Real>(*kernels_, {kPanel, each.frames - 1, padded, second + panel * kPanel, 1,
                                    stride, second + padded, stride, upstream[rank], sums, padded});
    }
    for (int64_t i = panel * kPanel; i < std::min((panel + 1) * kPanel, size_); ++i) {
      const double shift = matrix.best_into(i);
      for (int64_t j = 0; shift > -kInfinity && j < size_; ++j) {
        const double probability = std::exp(matrix.into(i)[j] - shift);
        gradient[(1 + i) * size_ + j] += probability * sums[i % kPanel * padded + j];
      }
    }
  });
  for (size_t rank = 0; rank < utterances.size(); ++rank) {
    const Utterance<Real>& each = utterances[rank];
    if (each.counts == nullptr || each.frames == 0) continue;
    for (int64_t i = 0; i < size_; ++i) gradient[i] += upstream[rank] * each.posteriors[i];
    for (const auto& [place, flow] : flows_[rank]) gradient[place] += upstream[rank] * flow;
  }
}

template void Transitions::run(const double*, const std::vector<Utterance<float>>&, LogTotal*,
                               std::vector<std::vector<int32_t>>&);
template void Transitions::run(const double*, const std::vector<Utterance<double>>&, LogTotal*,
                               std::vector<std::vector<int32_t>>&);
template void Transitions::add_gradient(const double*, const std::vector<Utterance<float>>&,
                                        const std::vector<double>&, double*) const;
template void Transitions::add_gradient(const double*, const std::vector<Utterance<double>>&,
                                        const std::vector<double>&, double*) const;

}  // namespace asrloss::cpu
