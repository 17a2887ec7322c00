// Bindings for scoring on the CPU.
#include <optional>

#include "cpu/job.h"
#include "cpu/parallel.h"
#include "python/addresses.h"
#include "python/bindings.h"

namespace asrloss::python {
namespace {

using TermTuple = std::tuple<std::shared_ptr<cpu::GraphBatch>, Address, int64_t, bool>;

Request make_request(const ArrayTuple& scores, const std::vector<Triple>& segments,
                     const std::vector<TermTuple>& terms, Method method, bool tropical,
                     bool wants_gradient, bool wants_tokens, int64_t budget,
                     const std::optional<ArrayTuple>& levels) {
  const auto semiring = tropical ? Semiring::kTropical : Semiring::kLog;
  Request request{to_array(scores), {}, {}, semiring, method, wants_gradient, wants_tokens, budget};
  if (levels) request.levels = to_array(*levels);
  request.segments.reserve(segments.size());
  for (const auto& [sequence, start, length] : segments) {
    request.segments.push_back({sequence, start, length});
  }
  for (const auto& [graphs, parameters, count, wants_counts] : terms) {
    request.terms.push_back({graphs, at<double>(parameters), count, wants_counts});
  }
  return request;
}

}  // namespace

void bind_scoring(py::module_& module) {
  using cpu::Job;
  py::enum_<Method>(module, "Method")
      .value("fastest", Method::kFastest)
      .value("extended", Method::kExtended)
      .value("logs", Method::kLogs);
  py::class_<Request>(module, "Request").def(py::init(&make_request));
  py::class_<Job>(module, "Job")
      .def(py::init([](const Request& request, const std::string& instruction_set, int threads) {
        const py::gil_scoped_release release;  // a shared graph may have to be tiled
        return Job(request, cpu::find_kernels(instruction_set), threads);
      }))
      .def("result_bytes", &Job::result_bytes)
      .def("scratch_bytes", &Job::scratch_bytes)
      .def("tokens", &Job::tokens)
      .def(
          "run",
          [](Job& job, Address results, Address totals, Address offsets, Address codes) {
            return job.run(at(results), at<double>(totals), at<double>(offsets), at<int8_t>(codes));
          },
          WithoutGil())
      .def(
          "write_score_gradient",
          [](const Job& job, Address results, Address upstream, const ArrayTuple& gradient) {
            job.write_score_gradient(at(results), at<double>(upstream), to_array(gradient));
          },
          WithoutGil())
      .def(
          "add_parameter_gradient",
          [](const Job& job, Address results, Address upstream, int64_t term, Address parameters,
             Address gradient) {
            job.add_parameter_gradient(at(results), at<double>(upstream), term,
                                       at<double>(parameters), at<double>(gradient));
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
