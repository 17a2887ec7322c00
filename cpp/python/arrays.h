// numpy arrays, in and out.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "algorithms/graph.h"
#include "fsa/range.h"
#include "python/bindings.h"

namespace asrloss::python {

template <class T>
using Array = py::array_t<T, py::array::c_style>;

// It also takes an array of a wider type, whose values the caller has checked.
template <class T>
using NarrowedArray = py::array_t<T, py::array::c_style | py::array::forcecast>;

template <class T>
Range<T> range(const Array<T>& array) {
  return {array.data(), array.data() + array.size()};
}

template <class T, int kFlags>
const T* sized(const py::array_t<T, kFlags>& values, int64_t size) {
  if (values.size() != size) throw std::invalid_argument("an array does not match the graphs");
  return values.data();
}

inline void check_splits(const Array<int64_t>& splits, int64_t size) {
  algorithms::check_splits(splits.data(), splits.size(), size);
}

// Throws unless `scores` is float32 or float64 and has that many axes.
inline bool holds_doubles(const py::array& scores, int axes) {
  const bool is_double = py::isinstance<py::array_t<double>>(scores);
  if (scores.ndim() != axes || !(is_double || py::isinstance<py::array_t<float>>(scores))) {
    throw std::invalid_argument("scores must be float32 or float64, with " + std::to_string(axes) +
                                " axes");
  }
  return is_double;
}

// Hands the memory to numpy, as rows of `Scalar` if an item holds several.
template <class Scalar, class T>
py::array give(std::vector<T>& values) {
  auto owner = std::make_unique<std::vector<T>>(std::move(values));
  std::vector<py::ssize_t> shape{static_cast<py::ssize_t>(owner->size())};
  if constexpr (!std::is_same_v<Scalar, T>) shape.push_back(sizeof(T) / sizeof(Scalar));
  const py::capsule base(owner.get(), [](void* p) { delete static_cast<std::vector<T>*>(p); });
  return py::array_t<Scalar>(shape, reinterpret_cast<Scalar*>(owner.release()->data()), base);
}

}  // namespace asrloss::python
