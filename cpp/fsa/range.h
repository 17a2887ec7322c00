// Items that lie next to each other, borrowed.
#pragma once

#include <cstdint>

namespace asrloss {

template <class T>
struct Range {
  using value_type = T;

  const T* first;
  const T* last;
  const T* data() const { return first; }
  const T* begin() const { return first; }
  const T* end() const { return last; }
  int64_t size() const { return last - first; }
};

}  // namespace asrloss
