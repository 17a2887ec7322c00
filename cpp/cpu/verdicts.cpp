// Turns what a Job's kernels found into each utterance's totals, offset and status.
#include <algorithm>
#include <cmath>

#include "cpu/job.h"

namespace asrloss::cpu {
namespace {

double element(const ScoreArray& array, const Segment& segment, int64_t frame, int64_t column) {
  const int64_t index = segment.sequence * array.sequence_stride +
                        (segment.start + frame) * array.frame_stride + column * array.column_stride;
  return array.is_double() ? static_cast<const double*>(array.data)[index]
                           : static_cast<const float*>(array.data)[index];
}

// Takes a level off each frame of utterance n, in all its `totals`, and returns their sum.
double level_frames(const Request& request, int64_t n, std::vector<LogTotal>& totals) {
  const bool omits = std::any_of(totals.begin(), totals.end(),
                                 [](const LogTotal& total) { return total.omits_references; });
  const bool is_given = request.levels.data != nullptr;
  if (!omits && !is_given) return 0;
  const Segment& segment = request.segments[n];
  std::vector<double> references(totals.size());
  double sum = 0;
  for (int64_t frame = 0; frame < segment.length; ++frame) {
    for (size_t term = 0; omits && term < totals.size(); ++term) {
      double best = -kInfinity;
      for (const int32_t column : request.terms[term].graphs->columns(n)) {
        best = std::max(best, element(request.scores, segment, frame, column));
      }
      references[term] = std::isfinite(best) ? best : 0;
    }
    const double level =
        is_given ? element(request.levels, segment, frame, 0)
                 : shared_by(request.num_terms(), [&](int64_t term) { return references[term]; });
    for (size_t term = 0; term < totals.size(); ++term) {
      totals[term].level_frame(references[term], level);
    }
    sum += level;
  }
  return sum;
}

}  // namespace

void Job::judge(const std::vector<LogTotal>& found, double* totals, double* offsets) {
  std::vector<LogTotal> own(num_terms());
  for (int64_t rank = 0; rank < size(); ++rank) {
    const int64_t n = order_[rank];
    for (int64_t term = 0; term < num_terms(); ++term) own[term] = found[term * size() + rank];
    offsets[n] = level_frames(request_, n, own);
    const double shared = shared_by(num_terms(), [&](int64_t term) { return own[term].huge; });
    offsets[n] += shared;

    Status& status = statuses_[n];
    for (int64_t term = 0; term < num_terms(); ++term) {
      const double total = totals[term * size() + n] = own[term].without(shared);
      if (!(total < kInfinity)) {
        status = Status::kNan;
      } else if (total == -kInfinity && status == Status::kOk) {
        const int32_t needed = request_.terms[term].graphs->fewest_frames(n);
        const bool too_short = needed != kUnreachable && request_.segments[n].length < needed;
        status = too_short ? Status::kTooShort : Status::kNotAllowed;
      }
    }
    if (status != Status::kNan) continue;
    for (int64_t term = 0; term < num_terms(); ++term) totals[term * size() + n] = kNan;
  }
}

}  // namespace asrloss::cpu
