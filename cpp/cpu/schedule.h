// Fits the tasks of a call into the working memory that they may use together.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/footprint.h"

namespace asrloss::cpu {

enum class Kernel : uint8_t { kScaled, kStencil, kExtended, kLogs, kMatrix };

// One utterance in one term; for the scaled and matrix kernels, as many as fill a vector.
struct Task {
  Kernel kernel;
  int64_t term;
  int64_t rank;  // among the utterances, longest first
  Footprint footprint;
};

struct Schedule {
  // Adds levels of checkpoints first, and only then leaves threads idle. If that is still not
  // enough, it is the smallest schedule that there is. None of this changes a bit of the results.
  Schedule(std::vector<Task> tasks, int threads, int64_t allowed_bytes);
  Schedule() = default;

  std::vector<Task> tasks;
  int workers = 0;        // the most tasks that run at once
  int64_t bytes = 0;      // the most that they use together
  bool is_tight = false;  // whether it would gain from smaller tasks
};

}  // namespace asrloss::cpu
