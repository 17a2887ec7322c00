// Arcs, and the one list of them that every graph is built from or read as.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <utility>
#include <vector>

#include "fsa/range.h"

namespace asrloss {

constexpr int32_t kFinal = -1;  // label of an arc that ends the path

// `size` as the number of a state or an arc. Throws if 32 bits cannot hold it.
inline int32_t narrow(size_t size) {
  if (size >= static_cast<size_t>(std::numeric_limits<int32_t>::max())) {
    throw std::length_error("the graph is too large for states and arcs with 32-bit numbers");
  }
  return static_cast<int32_t>(size);
}

// It has the layout of a row of k2's arcs, whose scores are kept in an array of their own.
struct UnweightedArc {
  int32_t source;
  int32_t destination;
  int32_t label;
};

// Arcs in order of their source, with the first of each state's. State 0 starts. `Storage` is a
// std::vector to own the arcs, or a Range to borrow them, and may hold other graphs' arcs too.
template <class Storage>
class ArcList {
 public:
  int32_t num_states() const { return static_cast<int32_t>(first_.size()) - 1; }

  // The numbers of the graph's arcs are [begin(), end()), and of a state's [begin(s), end(s)).
  int32_t begin() const { return first_.front(); }
  int32_t end() const { return first_.back(); }
  int32_t begin(int32_t state) const { return first_[state]; }
  int32_t end(int32_t state) const { return first_[state + 1]; }

  const auto& operator[](int32_t arc) const { return arcs_.data()[arc]; }
  auto leaving(int32_t state) const {
    return Range<typename Storage::value_type>{arcs_.data() + begin(state),
                                               arcs_.data() + end(state)};
  }

 protected:
  ArcList(Storage arcs, int32_t num_states)
      : arcs_(std::move(arcs)), first_(static_cast<size_t>(num_states) + 1) {}

  // Takes arcs [begin, end) as the graph's. `check(arc)` must throw unless its source is a state.
  template <class Check>
  void index(int32_t begin, int32_t end, const Check& check) {
    for (int32_t arc = begin; arc < end; ++arc) {
      check(arc);
      ++first_[(*this)[arc].source + 1];
    }
    first_[0] = begin;
    std::partial_sum(first_.begin(), first_.end(), first_.begin());
  }

  Storage arcs_;

 private:
  std::vector<int32_t> first_;
};

}  // namespace asrloss
