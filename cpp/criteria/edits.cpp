#include "criteria/edits.h"

#include <algorithm>
#include <limits>
#include <stdexcept>

#include "fsa/groups.h"
#include "fsa/interrupt.h"

namespace asrloss::criteria {
namespace {

// rows[state][j] is the least cost of turning a way to `state` into the first j labels of the
// hypothesis. Each edit costs `edit`, and each label of the reference a further `length`.
template <class Cost>
class Table {
 public:
  static constexpr Cost kFar = std::numeric_limits<Cost>::max() / 2;

  Table(const Acceptor& reference, std::vector<int32_t> hypothesis, int32_t ignored, Cost edit,
        Cost length)
      : reference_(reference),
        hypothesis_(std::move(hypothesis)),
        ignored_(ignored),
        edit_(edit),
        length_(length),
        rows_(reference.num_states()) {
    hypothesis_.erase(std::remove(hypothesis_.begin(), hypothesis_.end(), ignored),
                      hypothesis_.end());
  }

  // The least cost of all. Unless it is kept, a row lives only from the first arc into its state to
  // the last arc out.
  Cost fill(bool keeps_rows) {
    const size_t width = hypothesis_.size() + 1;
    const Cost edit =
        edit_;  // Locals, which no store to a row can change, let the loops vectorize.
    const Cost length = length_;
    rows_[0].assign(width, kFar);
    rows_[0][0] = 0;
    Cost best = kFar;
    for (int32_t state = 0; state < reference_.num_states(); ++state) {
      std::vector<Cost> row = std::move(rows_[state]);
      if (row.empty()) continue;
      poll_interrupt(static_cast<int64_t>(width));
      for (size_t j = 1; j < width; ++j) row[j] = std::min(row[j], row[j - 1] + edit);
      for (const Arc& arc : reference_.leaving(state)) {
        const int32_t label = arc.label;
        if (label == kFinal) {
          if (row.back() < best) last_state_ = state;
          best = std::min(best, row.back());
          continue;
        }
        std::vector<Cost>& next = rows_[arc.destination];
        next.resize(width, kFar);
        const Cost deleted = deletion(label);
        for (size_t j = 0; j < width; ++j) next[j] = std::min(next[j], row[j] + deleted);
        for (size_t j = 1; j < width; ++j) {
          const Cost paired = length + (label == hypothesis_[j - 1] ? 0 : edit);
          next[j] = std::min(next[j], row[j - 1] + paired);
        }
      }
      if (keeps_rows) rows_[state] = std::move(row);
    }
    return best;
  }

  std::vector<Pairing> align() {
    if (fill(true) == kFar) throw std::invalid_argument("the reference has no sequence");
    const std::vector<Arc>& arcs = reference_.arcs();
    // No way leads back to the start, so the final arcs can be left in its group.
    const Groups entering = group(arcs.size(), reference_.num_states(), [&](size_t i) {
      return arcs[i].label == kFinal ? 0 : arcs[i].destination;
    });
    std::vector<Pairing> pairs;
    size_t j = hypothesis_.size();
    for (int32_t state = last_state_; state > 0 || j > 0;) {
      const Cost cost = rows_[state][j];
      // The arc that gave `cost`, coming from `column` at `price(label)`; or null.
      const auto find = [&](size_t column, const auto& price) -> const Arc* {
        for (const int32_t i : entering[state]) {
          const std::vector<Cost>& row = rows_[arcs[i].source];
          if (!row.empty() && row[column] + price(arcs[i].label) == cost) return &arcs[i];
        }
        return nullptr;
      };
      if (j > 0 && rows_[state][j - 1] + edit_ == cost) {
        pairs.emplace_back(std::nullopt, hypothesis_[--j]);
      } else if (const Arc* deleted = find(j, [&](int32_t label) { return deletion(label); })) {
        if (deleted->label != ignored_) pairs.emplace_back(deleted->label, std::nullopt);
        state = deleted->source;
      } else {
        const int32_t heard = hypothesis_[--j];
        const Arc* paired =
            find(j, [&](int32_t label) { return length_ + (label == heard ? 0 : edit_); });
        pairs.emplace_back(paired->label, heard);
        state = paired->source;
      }
    }
    std::reverse(pairs.begin(), pairs.end());
    return pairs;
  }

 private:
  Cost deletion(int32_t label) const { return label == ignored_ ? 0 : edit_ + length_; }

  const Acceptor& reference_;
  std::vector<int32_t> hypothesis_;
  int32_t ignored_;
  Cost edit_;
  Cost length_;
  std::vector<std::vector<Cost>> rows_;
  int32_t last_state_ = 0;  // of the best way
};

}  // namespace

int32_t edit_distance(const Acceptor& reference, std::vector<int32_t> hypothesis, int32_t ignored) {
  return Table<int32_t>(reference, std::move(hypothesis), ignored, 1, 0).fill(false);
}

std::vector<Pairing> align_edits(const Acceptor& reference, std::vector<int32_t> hypothesis,
                                 int32_t ignored) {
  // An edit outweighs any difference in length, so one integer orders by both.
  const int32_t length = reference.is_linear() ? 0 : 1;
  const int32_t edit = 1 + length * reference.num_states();
  const int64_t most_edits = reference.num_states() + static_cast<int64_t>(hypothesis.size());
  if ((most_edits + 1) * edit < Table<int32_t>::kFar) {
    return Table<int32_t>(reference, std::move(hypothesis), ignored, edit, length).align();
  }
  return Table<int64_t>(reference, std::move(hypothesis), ignored, edit, length).align();
}

}  // namespace asrloss::criteria
