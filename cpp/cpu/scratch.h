#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace asrloss::cpu {

// Throws std::invalid_argument for a size that only a mistake would ask for.
void check_workspace(size_t bytes);

// The most that this thread's Scratches have held at once since it last asked.
size_t take_scratch_peak();

// Frees all but `bytes` of what this thread keeps. It must have no Scratch.
void trim_scratch(size_t bytes);

// Working memory, valid until the Scratch dies. Only a thread's newest Scratch may be asked. Each
// thread keeps a bounded amount between calls, so that a steady training step faults in no pages.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  // Uninitialised, and aligned for any vector.
  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(take_bytes(static_cast<size_t>(count) * sizeof(T)));
  }

  template <class T>
  T* take_zeros(int64_t count) {
    const size_t bytes = static_cast<size_t>(count) * sizeof(T);
    void* data = take_bytes(bytes);
    std::fill_n(static_cast<char*>(data), bytes, 0);
    return static_cast<T*>(data);
  }

 private:
  static void* take_bytes(size_t bytes);

  size_t first_;
  size_t held_before_;
};

}  // namespace asrloss::cpu
