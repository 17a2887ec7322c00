#include "cpu/schedule.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "cpu/rows.h"

namespace asrloss::cpu {

Schedule::Schedule(std::vector<Task> all, int threads, int64_t allowed_bytes)
    : tasks(std::move(all)) {
  std::vector<int64_t> sizes(tasks.size());
  const auto largest_together = [&](int32_t levels) {
    std::transform(tasks.begin(), tasks.end(), sizes.begin(),
                   [&](const Task& task) { return task.footprint.deepened(levels).bytes(); });
    std::nth_element(sizes.begin(), sizes.begin() + workers, sizes.end(), std::greater<>());
    return std::accumulate(sizes.begin(), sizes.begin() + workers, int64_t{0});
  };
  workers = static_cast<int>(std::min<size_t>(std::max(threads, 1), tasks.size()));
  int32_t levels = 1;
  for (bytes = largest_together(levels); bytes > allowed_bytes; bytes = largest_together(levels)) {
    if (levels++ < kMostLevels) continue;
    is_tight = true;
    if (workers <= 1) break;
    --workers;
    levels = 1;
  }
  for (Task& task : tasks) {
    task.footprint = task.footprint.deepened(std::min(levels, kMostLevels));
    is_tight |= task.footprint.is_huge();
  }
}

}  // namespace asrloss::cpu
