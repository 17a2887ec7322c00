// Tensors arrive as addresses, which the caller keeps alive.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <tuple>
#include <vector>

#include "cpu/request.h"
#include "python/bindings.h"

namespace asrloss::python {

using Address = uintptr_t;
using Triple = std::array<int64_t, 3>;
// data, element, shape, strides, and whether sequences come before frames in those
using ArrayTuple = std::tuple<Address, uint8_t, Triple, Triple, bool>;
using ParameterTuple = std::tuple<int64_t, Address, Address>;  // as in ParameterGradient
using WithoutGil = py::call_guard<py::gil_scoped_release>;

template <class T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// None gives an array without data.
inline ScoreArray to_array(const std::optional<ArrayTuple>& tuple) {
  if (!tuple) return {};
  const auto& [data, element, shape, strides, batch_first] = *tuple;
  const int sequences = batch_first ? 0 : 1;
  const int frames = 1 - sequences;
  return {at(data), Element{element},   shape[sequences], shape[frames],
          shape[2], strides[sequences], strides[frames],  strides[2]};
}

inline std::vector<ParameterGradient> to_gradients(const std::vector<ParameterTuple>& tuples) {
  std::vector<ParameterGradient> gradients;
  gradients.reserve(tuples.size());
  for (const auto& [term, parameters, gradient] : tuples) {
    gradients.push_back({term, at<double>(parameters), at<double>(gradient)});
  }
  return gradients;
}

}  // namespace asrloss::python
