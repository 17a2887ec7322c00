// Tensors arrive as addresses, which the caller keeps alive.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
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
// graphs, sign, parameters, their number, and whether they need a gradient
using TermTuple = std::tuple<std::shared_ptr<cpu::GraphBatch>, double, Address, int64_t, bool>;
// reduction, target lengths, frames (or the segments'), zero_infinity, is_nonnegative, is_double
using LossTuple =
    std::tuple<std::string_view, std::vector<int64_t>, std::vector<int64_t>, bool, bool, bool>;
// scores, segments, terms, loss, other signs, levels, semiring, method, wants_gradient,
// wants_tokens, budget. The other signs are the sum of those of the loss's terms that earlier calls
// scored, and that share these terms' offsets.
using RequestTuple =
    std::tuple<ArrayTuple, std::vector<Triple>, std::vector<TermTuple>, LossTuple, double,
               std::optional<ArrayTuple>, Semiring, Method, bool, bool, int64_t>;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

template <class T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

Request to_request(RequestTuple tuple);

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
