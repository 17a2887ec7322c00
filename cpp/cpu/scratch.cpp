#include "cpu/scratch.h"

#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "fsa/pages.h"

namespace asrloss::cpu {
namespace {

constexpr size_t kMostGibibytes = 32;
// Enough for a shared graph's rows at the size from which they are checkpointed (footprint.cpp).
constexpr size_t kKeptBytes = size_t{160} << 20;
constexpr std::align_val_t kAlignment{64};

struct Release {
  void operator()(void* data) const { ::operator delete(data, kAlignment); }
};

struct Buffer {
  std::unique_ptr<void, Release> data;
  size_t bytes = 0;
};

// The i-th request of a call reuses the i-th buffer of the one before.
struct Pool {
  std::vector<Buffer> buffers;
  size_t taken = 0;
  size_t held = 0;  // in bytes, as asked for
  size_t peak = 0;
};

thread_local Pool pool;

}  // namespace

void check_workspace(size_t bytes) {
  if (bytes <= kMostGibibytes << 30) return;
  throw std::invalid_argument("this call needs " + std::to_string(((bytes - 1) >> 30) + 1) +
                              " GiB of working memory, over the limit of " +
                              std::to_string(kMostGibibytes) +
                              " GiB; use fewer or shorter utterances, or a smaller graph");
}

size_t take_scratch_peak() { return std::exchange(pool.peak, pool.held); }

Scratch::Scratch() : first_(pool.taken), held_before_(pool.held) {}

Scratch::~Scratch() {
  pool.taken = first_;
  pool.held = held_before_;
  if (first_ == 0) trim_scratch(kKeptBytes);
}

void trim_scratch(size_t bytes) {
  size_t kept = 0;
  for (Buffer& buffer : pool.buffers) {
    if (kept + buffer.bytes > bytes) buffer = {};
    kept += buffer.bytes;
  }
}

void* Scratch::take_bytes(size_t bytes) {
  check_workspace(bytes);
  pool.held += bytes;
  pool.peak = std::max(pool.peak, pool.held);
  if (pool.taken == pool.buffers.size()) pool.buffers.emplace_back();
  Buffer& buffer = pool.buffers[pool.taken++];
  if (buffer.bytes < bytes || !buffer.data) {
    buffer = {};
    buffer.data.reset(::operator new(bytes, kAlignment));
    buffer.bytes = bytes;
    prefer_huge_pages(buffer.data.get(), bytes);
  }
  return buffer.data.get();
}

}  // namespace asrloss::cpu
