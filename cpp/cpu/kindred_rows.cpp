#include "cpu/kindred_rows.h"

#include <algorithm>
#include <utility>

#include "fsa/interrupt.h"

namespace asrloss::cpu {
namespace {

// Of a source's readers, only so many are considered, which keeps the time linear.
constexpr size_t kMostReaders = 64;

class Search {
 public:
  Search(const std::vector<std::vector<int32_t>>& rows, int32_t num_sources)
      : rows_(rows),
        readers_(num_sources),
        group_of_source_(num_sources, -1),
        shared_(rows.size()),
        taken_(rows.size()) {
    // The longest last, where they are looked at first and are cheap to remove.
    for (auto row = static_cast<int32_t>(rows.size()); row-- > 0;) {
      for (const int32_t source : rows[row]) readers_[source].push_back(row);
    }
  }

  std::vector<int32_t> run(int size) {
    const size_t trial = std::max<size_t>(rows_.size() / 16, 512);
    std::vector<int32_t> order;
    while (order.size() < rows_.size()) {
      if (order.size() == trial && 4 * kin_found_ < trial) return {};
      if (order.size() % size == 0) start_group();
      poll_interrupt(static_cast<int64_t>(candidates_.size()));
      order.push_back(closest());
      take(order.back());
    }
    return order;
  }

 private:
  void start_group() {
    for (const int32_t row : candidates_) shared_[row] = 0;
    candidates_.clear();
    ++group_;
  }

  // The row that shares most with the group and adds least to it; failing that, the longest.
  int32_t closest() {
    while (taken_[longest_]) ++longest_;
    int32_t best = longest_;
    int64_t best_gain = 0;
    for (const int32_t row : candidates_) {
      const int64_t gain = 2 * int64_t{shared_[row]} - static_cast<int64_t>(rows_[row].size());
      if (taken_[row] || gain <= best_gain) continue;
      best = row;
      best_gain = gain;
    }
    kin_found_ += best_gain > 0 ? 1 : 0;
    return best;
  }

  void take(int32_t row) {
    taken_[row] = true;
    for (const int32_t source : rows_[row]) {
      if (std::exchange(group_of_source_[source], group_) == group_) continue;
      std::vector<int32_t>& readers = readers_[source];
      const auto first =
          readers.end() - static_cast<int64_t>(std::min(readers.size(), kMostReaders));
      for (auto reader = first; reader != readers.end(); ++reader) {
        if (!taken_[*reader] && shared_[*reader]++ == 0) candidates_.push_back(*reader);
      }
      readers.erase(
          std::remove_if(first, readers.end(), [&](int32_t each) { return taken_[each]; }),
          readers.end());
    }
  }

  const std::vector<std::vector<int32_t>>& rows_;
  std::vector<std::vector<int32_t>> readers_;  // by source
  std::vector<int32_t> group_of_source_;       // the latest that reads it
  std::vector<int32_t> shared_;                // by row, its sources that the group reads
  std::vector<bool> taken_;
  std::vector<int32_t> candidates_;
  size_t kin_found_ = 0;
  int32_t group_ = 0;
  int32_t longest_ = 0;
};

}  // namespace

std::vector<int32_t> order_by_kin(const std::vector<std::vector<int32_t>>& rows,
                                  int32_t num_sources, int size) {
  return Search(rows, num_sources).run(size);
}

}  // namespace asrloss::cpu
