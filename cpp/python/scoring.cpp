// Bindings for scoring. Tensors arrive as addresses, which the caller keeps alive.
#include <array>
#include <tuple>

#include "cpu/job.h"
#include "cpu/parallel.h"
#include "python/bindings.h"

namespace asrloss::python {
namespace {

using cpu::Job;
using Address = uintptr_t;
using Triple = std::array<int64_t, 3>;
using ArrayTuple = std::tuple<Address, bool, Triple, Triple>;  // data, is_double, shape, strides
using TermTuple = std::tuple<std::shared_ptr<cpu::GraphBatch>, Address, int64_t, bool>;

template <class T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

cpu::ScoreArray to_array(const ArrayTuple& tuple) {
  const auto& [data, is_double, shape, strides] = tuple;
  return {at(data), is_double, shape[0], shape[1], shape[2], strides[0], strides[1], strides[2]};
}

Job make_job(const ArrayTuple& scores, const std::vector<Triple>& segment_rows,
             const std::vector<TermTuple>& term_rows, const std::string& instruction_set,
             int threads, cpu::Method method, bool tropical, bool wants_gradient,
             bool wants_tokens) {
  std::vector<cpu::Segment> segments;
  segments.reserve(segment_rows.size());
  for (const auto& [sequence, start, length] : segment_rows)
    segments.push_back({sequence, start, length});
  std::vector<cpu::Term> terms;
  terms.reserve(term_rows.size());
  for (const auto& [graphs, parameters, count, wants_counts] : term_rows) {
    terms.push_back({graphs, at<double>(parameters), count, wants_counts});
  }
  const auto semiring = tropical ? cpu::Semiring::kTropical : cpu::Semiring::kLog;
  return {to_array(scores),
          std::move(segments),
          std::move(terms),
          {&cpu::find_kernels(instruction_set), threads, semiring, method, wants_gradient,
           wants_tokens}};
}

}  // namespace

void bind_scoring(py::module_& module) {
  using WithoutGil = py::call_guard<py::gil_scoped_release>;
  py::enum_<cpu::Method>(module, "Method")
      .value("fastest", cpu::Method::kFastest)
      .value("extended", cpu::Method::kExtended)
      .value("logs", cpu::Method::kLogs);
  py::class_<Job>(module, "Job")
      .def(py::init(&make_job))
      .def("workspace_bytes", &Job::workspace_bytes)
      .def("fallbacks", &Job::fallbacks)
      .def("tokens", &Job::tokens)
      .def("statuses",
           [](const Job& job) {
             return py::bytes(reinterpret_cast<const char*>(job.statuses().data()),
                              job.statuses().size());
           })
      .def(
          "run",
          [](Job& job, Address workspace, Address totals) {
            job.run(at(workspace), at<double>(totals));
          },
          WithoutGil())
      .def(
          "write_score_gradient",
          [](const Job& job, Address workspace, Address upstream, const ArrayTuple& gradient) {
            job.write_score_gradient(at(workspace), at<double>(upstream), to_array(gradient));
          },
          WithoutGil())
      .def(
          "write_parameter_gradient",
          [](const Job& job, Address workspace, Address upstream, int64_t term, Address gradient) {
            job.write_parameter_gradient(at(workspace), at<double>(upstream), term,
                                         at<double>(gradient));
          },
          WithoutGil());
  module.def("has_openmp", cpu::has_openmp);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const cpu::Kernels* kernels : cpu::available_kernels()) names.emplace_back(kernels->name);
    return names;
  });
}

}  // namespace asrloss::python
