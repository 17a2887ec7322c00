// Numbers distinct keys in the order in which they come. The table is open-addressed, since a map
// of nodes takes several times the time and memory.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "fsa/arcs.h"
#include "fsa/hash.h"
#include "fsa/interrupt.h"
#include "fsa/pages.h"

namespace asrloss {

template <class Key>
class Numbering {
 public:
  int32_t size() const { return static_cast<int32_t>(keys_.size()); }
  const Key& operator[](int32_t number) const { return keys_[number]; }

  // The number of `key`, which is the old size() if it is new.
  int32_t number(const Key& key) {
    if (2 * keys_.size() >= slots_.size()) grow();
    const size_t slot = slot_of(key);
    if (slots_[slot] == kFree) {
      slots_[slot] = narrow(keys_.size());
      keys_.push_back(key);
    }
    return slots_[slot];
  }

  // The number of `key`, or -1 if it has none.
  int32_t find(const Key& key) const { return slots_.empty() ? kFree : slots_[slot_of(key)]; }

 private:
  static constexpr int32_t kFree = -1;

  // std::hash leaves an integer as it is, so it must be mixed.
  size_t home(const Key& key) const { return scramble(std::hash<Key>{}(key)) >> (64 - bits_); }
  size_t after(size_t slot) const { return (slot + 1) & (slots_.size() - 1); }

  // Where `key` is, or would go.
  size_t slot_of(const Key& key) const {
    size_t slot = home(key);
    while (slots_[slot] != kFree && keys_[slots_[slot]] != key) slot = after(slot);
    return slot;
  }

  // Both arrays are read at random.
  template <class T>
  static void reserve(std::vector<T>& items, size_t count) {
    items.reserve(count);
    prefer_huge_pages(items.data(), count * sizeof(T));
  }

  void grow() {
    const size_t count = size_t{1} << ++bits_;
    slots_.clear();
    reserve(slots_, count);
    reserve(keys_, count / 2);
    slots_.resize(count, kFree);
    for (int32_t number = 0; number < size(); ++number) {
      size_t slot = home(keys_[number]);
      while (slots_[slot] != kFree) slot = after(slot);
      slots_[slot] = number;
      poll_interrupt();
    }
  }

  std::vector<Key> keys_;
  std::vector<int32_t> slots_;
  int bits_ = 5;
};

}  // namespace asrloss
