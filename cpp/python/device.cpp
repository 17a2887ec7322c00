// Bindings for scoring on a GPU. The kernels are in another library, which this one does not need.
#include <stdexcept>
#include <utility>

#include "device/job.h"
#include "python/addresses.h"
#include "python/bindings.h"

namespace asrloss::python {
namespace {

using device::PackedGraphs;
using QueuePair = std::pair<int32_t, Address>;

struct Library {
  const cuda::Library* functions;
};

cuda::Queue to_queue(const QueuePair& pair) { return {pair.first, at(pair.second)}; }

}  // namespace

void bind_device(py::module_& module) {
  using device::Job;
  py::class_<Library>(module, "CudaLibrary")
      .def(py::init([](Address address) { return Library{at<cuda::Library>(address)}; }))
      .def(
          "probe",
          [](const Library& library, int32_t device) {
            int32_t shared_bytes = 0;
            const char* error = library.functions->probe(device, &shared_bytes);
            if (error != nullptr) throw std::runtime_error(error);
            return shared_bytes;
          },
          WithoutGil());
  py::class_<PackedGraphs, std::shared_ptr<PackedGraphs>>(module, "PackedGraphs")
      .def(py::init<const cpu::GraphBatch&, bool>())
      .def("bytes", &PackedGraphs::bytes)
      .def("write", &PackedGraphs::write);
  py::class_<Job>(module, "DeviceJob")
      .def(py::init(
          [](const Request& request, const std::vector<std::shared_ptr<PackedGraphs>>& graphs,
             const Library& library, int32_t shared_bytes, int64_t row_bytes, int64_t scaled_arcs) {
            return Job(request, {graphs.begin(), graphs.end()}, *library.functions,
                       {shared_bytes, row_bytes, scaled_arcs});
          }))
      .def("bytes", &Job::bytes)
      .def("result_bytes", &Job::result_bytes)
      .def("scratch_bytes", &Job::scratch_bytes)
      .def("write", &Job::write)
      .def("tokens", &Job::tokens)
      .def(
          "run",
          [](Job& job, Address results, Address scratch, Address totals, Address offsets,
             Address codes, const QueuePair& queue) {
            job.run(results, scratch, totals, offsets, codes, to_queue(queue));
          },
          WithoutGil())
      .def(
          "write_score_gradient",
          [](const Job& job, Address results, Address upstream, const ArrayTuple& gradient,
             const QueuePair& queue) {
            job.write_score_gradient(results, upstream, to_array(gradient), to_queue(queue));
          },
          WithoutGil())
      .def(
          "add_parameter_gradient",
          [](const Job& job, Address results, Address upstream, int64_t term, Address gradient,
             const QueuePair& queue) {
            job.add_parameter_gradient(results, upstream, term, gradient, to_queue(queue));
          },
          WithoutGil());
}

}  // namespace asrloss::python
