#include "decoding/viterbi.h"

#include <cmath>
#include <utility>

#include "decoding/trellis.h"
#include "fsa/interrupt.h"

namespace asrloss::decoding {
namespace {

constexpr double kFirstBeam = 100;
// Far more than rounding can move a sum, relative to the size of its terms.
constexpr double kMargin = 1e-9;

// A row's values within its window.
struct Slice {
  Window window;
  std::vector<double> values;

  double operator[](int32_t position) const {
    return window.holds(position) ? values[position - window.first] : kImpossible;
  }
};

// A value for every position: -inf outside the window.
struct Row {
  explicit Row(int32_t size) : values(size, kImpossible) {}

  void move_to(Window next) {
    double* row = values.data();
    const Window kept = window & next;
    std::fill(row + window.first, row + std::min(kept.first, window.last), kImpossible);
    std::fill(row + std::min(kept.last, window.last), row + window.last, kImpossible);
    window = next;
  }

  Slice slice() const {
    return {window, {values.begin() + window.first, values.begin() + window.last}};
  }

  Window window;
  std::vector<double> values;
};

class Viterbi {
 public:
  Viterbi(const WeightedGraph& graph, const Scores& scores)
      : trellis_(graph),
        columns_(graph.graph.columns),
        scores_(scores),
        stretch_(1 + static_cast<int32_t>(2 * std::sqrt(scores.frames))),
        emissions_(columns_.size() + 1),
        row_(trellis_.size()),
        previous_(trellis_.size()) {}

  Aligned run() {
    Aligned result;
    if (!find_bounds()) {
      result.path.score = std::nan("");
    } else if (trellis_.fewest_frames > scores_.frames) {
      result.too_short = trellis_.fewest_frames != kUnreachable;
    } else {
      result.path.score = scores_.with_levels(exact_pass(beam_pass()), columns_);
      if (std::isfinite(result.path.score)) trace_back(result.path);
    }
    return result;
  }

 private:
  // False if the scores hold NaN or +inf.
  bool find_bounds() {
    bounds_.assign(scores_.frames + 1, trellis_.gains.back());
    for (int32_t t = scores_.frames - 1; t >= 0; --t) {
      if (!scores_.read(t, columns_, emissions_)) return false;
      double best = kImpossible;
      for (size_t slot = 0; slot < columns_.size(); ++slot) {
        best = std::max(best, emissions_[slot] + trellis_.gains[slot]);
      }
      bounds_[t] = bounds_[t + 1] + best;
      magnitude_ += std::abs(best);
    }
    return true;
  }

  void sweep(Window window) {
    const int32_t* first_arc = trellis_.first_arc.data();
    const int32_t* sources = trellis_.sources.data();
    const double* weights = trellis_.weights.data();
    double* row = row_.values.data();
    for (int32_t position = window.first; position < window.last; ++position) {
      const double* from = trellis_.emits(position) ? previous_.values.data() : row;
      double best = kImpossible;
      for (int32_t arc = first_arc[position]; arc < first_arc[position + 1]; ++arc) {
        best = std::max(best, from[sources[arc]] + weights[arc]);
      }
      row[position] = best + emissions_[trellis_.slots[position]];
    }
  }

  void start() {
    previous_.move_to({});
    row_.move_to({0, trellis_.size()});
    row_.values[0] = 0;
    sweep({1, trellis_.size()});
  }

  // Makes the row of t frames.
  void advance(int32_t t, Window window) {
    poll_interrupt(1 + window.last - window.first + static_cast<int64_t>(columns_.size()));
    std::swap(row_, previous_);
    row_.move_to(window);
    scores_.read(t - 1, columns_, emissions_);
    sweep(window);
  }

  // The cell's value without its credit, or -inf if it cannot finish in time.
  double worth(int32_t t, int32_t position) const {
    const double value = row_.values[position];
    if (value == kImpossible || trellis_.frames_left[position] > scores_.frames - t) {
      return kImpossible;
    }
    return value - trellis_.credits[position];
  }

  void trim(int32_t t, double least) {
    const auto is_dead = [&](int32_t position) {
      const double value = worth(t, position);
      return value == kImpossible || value < least;
    };
    Window window = row_.window;
    while (!window.empty() && is_dead(window.first)) ++window.first;
    while (!window.empty() && is_dead(window.last - 1)) --window.last;
    row_.move_to(window);
  }

  // Calls `prune(t)` on each row, and returns the best score that is left.
  template <class Prune>
  double forward(const Prune& prune) {
    start();
    prune(0);
    for (int32_t t = 1; t <= scores_.frames; ++t) {
      advance(t, trellis_.after(row_.window));
      prune(t);
    }
    return best_arc(trellis_.size(), row_.values).second;
  }

  double beam_pass() {
    return forward([&](int32_t t) {
      double best = kImpossible;
      for (int32_t position = row_.window.first; position < row_.window.last; ++position) {
        best = std::max(best, worth(t, position));
      }
      trim(t, best - kFirstBeam);
    });
  }

  double exact_pass(double floor) {
    floor -= kMargin * (1 + std::abs(floor) + magnitude_);
    return forward([&](int32_t t) {
      trim(t, floor - bounds_[t]);
      windows_.push_back(row_.window);
      if (t % stretch_ == 0) kept_.push_back(row_.slice());
    });
  }

  template <class Values>
  std::pair<int32_t, double> best_arc(int32_t position, const Values& values) const {
    std::pair<int32_t, double> best{kNone, kImpossible};
    for (int32_t arc = trellis_.first_arc[position]; arc < trellis_.first_arc[position + 1];
         ++arc) {
      const double value = values[trellis_.sources[arc]] + trellis_.weights[arc];
      if (value > best.second) best = {arc, value};
    }
    return best;
  }

  // The rows from the kept one of `first` frames to that of `last`, where they bear on `position`.
  std::vector<Slice> recompute(int32_t first, int32_t last, int32_t position) {
    std::vector<Slice> rows(last - first + 1);
    Window cone = trellis_.around(position);
    for (int32_t t = last; t > first; --t) {
      rows[t - first].window = cone & windows_[t];
      cone = trellis_.before(rows[t - first].window);
    }
    rows[0] = std::move(kept_[first / stretch_]);
    row_.move_to(rows[0].window);
    std::copy(rows[0].values.begin(), rows[0].values.end(),
              row_.values.begin() + row_.window.first);
    for (int32_t t = first + 1; t <= last; ++t) {
      advance(t, rows[t - first].window);
      rows[t - first] = row_.slice();
    }
    return rows;
  }

  void trace_back(Path& path) {
    int32_t position = trellis_.size();
    int32_t t = scores_.frames;
    const auto retreat = [&](const auto& values) {
      const int32_t arc = best_arc(position, values).first;
      if (trellis_.tokens[arc] != kNone) {
        path.tokens.push_back(trellis_.tokens[arc]);
        path.starts.push_back(t);
      }
      position = trellis_.sources[arc];
    };
    path.labels.resize(t);
    retreat(row_.values);
    for (int32_t first = t - t % stretch_; first >= 0; first -= stretch_) {
      const std::vector<Slice> rows = recompute(first, t, position);
      while (t > first || (t == 0 && position != 0)) {
        if (trellis_.emits(position)) path.labels[--t] = columns_[trellis_.slots[position]];
        retreat(rows[t - first]);
      }
    }
    std::reverse(path.tokens.begin(), path.tokens.end());
    std::reverse(path.starts.begin(), path.starts.end());
  }

  const Trellis trellis_;
  const std::vector<int32_t>& columns_;
  const Scores& scores_;
  const int32_t stretch_;          // the frames between kept rows
  std::vector<double> emissions_;  // of one frame, and 0 for the silent slot
  std::vector<double> bounds_;     // the most that a path can gain after each number of frames
  double magnitude_ = 0;
  Row row_;
  Row previous_;
  std::vector<Window> windows_;
  std::vector<Slice> kept_;
};

}  // namespace

Aligned best_path(const WeightedGraph& graph, const Scores& scores) {
  if (!graph.has_nan) return Viterbi(graph, scores).run();
  Aligned result;
  result.path.score = std::nan("");
  return result;
}

}  // namespace asrloss::decoding
