#pragma once

#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include "python/bindings.h"

namespace asrloss::python {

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
