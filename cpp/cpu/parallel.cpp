#include "cpu/parallel.h"

#include <pthread.h>

#include <exception>
#include <mutex>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace asrloss::cpu {
namespace {

// A forked child has lost OpenMP's threads, and a parallel region would wait for them for ever.
bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;  // MXCSR: flush to zero, denormals are zero
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = uint64_t{1} << 24;  // FPCR: flush to zero
uint64_t float_mode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
constexpr uint64_t kFlushBits = 0;
uint64_t float_mode() { return 0; }
void set_float_mode(uint64_t) {}
#endif

}  // namespace

bool has_openmp() {
#ifdef _OPENMP
  return true;
#else
  return false;
#endif
}

void parallel_for(int64_t count, int threads, const std::function<void(int64_t)>& task) {
  if (count <= 1 || threads <= 1 || forked) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  std::mutex mutex;
  std::exception_ptr error;
  int64_t failed = count;
  // The team keeps torch's size even for few tasks: libgomp ends the threads that a region omits.
#ifdef _OPENMP
#pragma omp parallel for schedule(dynamic) num_threads(threads)
#endif
  for (int64_t i = 0; i < count; ++i) {
    try {
      task(i);
    } catch (...) {
      const std::scoped_lock lock(mutex);
      if (i < failed) {
        failed = i;
        error = std::current_exception();
      }
    }
  }
  if (error) std::rethrow_exception(error);
}

FlushSubnormals::FlushSubnormals() : saved_(float_mode()) { set_float_mode(saved_ | kFlushBits); }

FlushSubnormals::~FlushSubnormals() { set_float_mode(saved_); }

}  // namespace asrloss::cpu
