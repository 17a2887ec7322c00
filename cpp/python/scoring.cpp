// Bindings for the one scoring call: its request, and the job that runs it on the CPU.
#include <algorithm>
#include <array>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "cpu/job.h"
#include "cpu/parallel.h"
#include "cpu/softmax_rows.h"
#include "cpu/windows.h"
#include "python/addresses.h"
#include "python/bindings.h"
#include "python/items.h"
#include "python/tensors.h"

namespace asrloss::python {
namespace {

Reduction find_reduction(py::handle name) {
  constexpr std::array kNames{"totals", "none", "sum", "mean", "frame"};
  for (size_t i = 0; i < kNames.size() && PyUnicode_Check(name.ptr()); ++i) {
    if (PyUnicode_CompareWithASCIIString(name.ptr(), kNames[i]) == 0) {
      return static_cast<Reduction>(i);
    }
  }
  throw std::invalid_argument("there is no reduction " + std::string(py::str(name)));
}

// A brief step keeps the GIL, since getting it back from another thread would take longer.
std::unique_ptr<py::gil_scoped_release> release_unless(bool is_brief) {
  return is_brief ? nullptr : std::make_unique<py::gil_scoped_release>();
}

std::unique_ptr<cpu::Job> make_job(Request&& request, const std::string& instruction_set,
                                   int threads) {
  const auto is_shared = [](const Term& term) { return term.graphs->is_shared(); };  // so is tiled
  const auto release =
      release_unless(std::none_of(request.terms.begin(), request.terms.end(), is_shared));
  return std::make_unique<cpu::Job>(std::move(request), cpu::find_kernels(instruction_set),
                                    threads);
}

void bind_windows(py::module_& module) {
  using cpu::Windows;
  py::class_<Windows>(module, "Windows")
      .def(py::init([](const std::vector<std::shared_ptr<cpu::GraphBatch>>& graphs,
                       Address parameters, int64_t num_parameters, int32_t size, int64_t stride,
                       double lowest, Semiring semiring) {
        const Range<double> values{at<double>(parameters), at<double>(parameters) + num_parameters};
        return Windows({graphs.begin(), graphs.end()}, values, size, stride, lowest, semiring);
      }))
      .def(
          "forward",
          [](const Windows& windows, const ScoreArray& scores, Address totals, Address doubts,
             const std::string& name, int threads) {
            windows.forward(scores, at<double>(totals), at<bool>(doubts), cpu::find_kernels(name),
                            threads);
          },
          WithoutGil())
      .def(
          "backward",
          [](const Windows& windows, const ScoreArray& scores, Address upstream, Address doubts,
             Address of_windows, Address of_parameters, const std::string& name, int threads) {
            windows.backward(scores, at<double>(upstream), at<bool>(doubts), at(of_windows),
                             at<double>(of_parameters), cpu::find_kernels(name), threads);
          },
          WithoutGil());
}

}  // namespace

ScoreArray to_array(py::handle tuple) {
  if (tuple.is_none()) return {};
  const Items array(tuple);
  const Tensor tensor(array[0]);
  const std::array layout{tensor.shape(), tensor.strides()};
  const Items shape(layout[0]);
  const Items strides(layout[1]);
  const int sequences = array.flag(1) ? 0 : 1;
  const int frames = 1 - sequences;
  return {tensor.data(),           tensor.element(),  shape.integer(sequences),
          shape.integer(frames),   shape.integer(2),  strides.integer(sequences),
          strides.integer(frames), strides.integer(2)};
}

Request to_request(py::handle tuple) {
  const Items given(tuple);
  const Items segments(given[1]);
  const Items terms(given[2]);
  const Items loss(given[3]);
  Request request{};
  request.scores = to_array(given[0]);
  request.levels = to_array(given[5]);
  request.semiring = given[6].cast<Semiring>();
  request.method = given[7].cast<Method>();
  request.wants_gradient = given.flag(8);
  request.wants_tokens = given.flag(9);
  request.budget = given.integer(10);
  request.segments.resize(segments.size());
  request.frames.resize(request.size());
  for (int64_t n = 0; n < request.size(); ++n) {
    if (PyLong_Check(segments[n].ptr())) {
      request.segments[n] = {n, 0, segments.integer(n)};
    } else {
      const Items segment(segments[n]);
      request.segments[n] = {segment.integer(0), segment.integer(1), segment.integer(2)};
    }
    request.frames[n] = request.segments[n].length;
  }
  double offset_sign = given.real(4);
  for (int64_t i = 0; i < terms.size(); ++i) {
    const Items term(terms[i]);
    auto graphs = term[0].cast<std::shared_ptr<cpu::GraphBatch>>();
    if (!graphs) throw std::invalid_argument("a term has no graphs");
    request.terms.push_back(
        {std::move(graphs), term.address<double>(2), term.integer(3), term.flag(4)});
    offset_sign += request.signs.emplace_back(term.real(1));
  }
  request.target_lengths = Items(loss[1]).integers();
  if (const Items frames(loss[2]); frames.size() == request.size()) {
    request.frames = frames.integers();
  }
  request.loss = {find_reduction(loss[0]), loss.flag(5),  loss.flag(3), loss.flag(4), offset_sign,
                  request.num_terms(),     request.size()};
  return request;
}

void bind_scoring(py::module_& module) {
  using cpu::Job;
  py::enum_<Method>(module, "Method")
      .value("fastest", Method::kFastest)
      .value("extended", Method::kExtended)
      .value("logs", Method::kLogs);
  py::class_<Job>(module, "Job")
      .def(py::init(&make_job))
      .def("result_bytes", &Job::result_bytes)
      .def("scratch_bytes", &Job::scratch_bytes)
      .def("tokens", [](const Job& job, const py::object& /*results*/) { return job.tokens(); })
      .def("forward",
           [](Job& job, Address results, Address extra, Address extra_codes, Address value) {
             const auto release = release_unless(job.is_brief());
             job.forward(at(results), {at<double>(extra), at<double>(extra_codes)}, at(value));
           })
      .def("backward",
           [](const Job& job, Address results, Address upstream, const ScoreArray& gradient,
              const std::vector<ParameterTuple>& parameters) {
             const auto release = release_unless(job.is_brief());
             job.backward(at(results), at(upstream), gradient, to_gradients(parameters));
           });
  bind_windows(module);
  module.def("softmax_rows", [](const ScoreArray& logits, Address weights, Address softmaxes,
                                const ScoreArray& out, const std::string& name, int threads) {
    const py::gil_scoped_release release;
    cpu::softmax_rows(logits, at<double>(weights), at<transducer::Softmax>(softmaxes), out,
                      cpu::find_kernels(name), threads);
  });
  module.def("use_openmp", [](Address function) {
    cpu::use_openmp(at<std::remove_pointer_t<cpu::RunTeam>>(function));
  });
  module.def("has_openmp", cpu::has_openmp);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const cpu::Kernels* kernels : cpu::available_kernels()) names.emplace_back(kernels->name);
    return names;
  });
}

}  // namespace asrloss::python
