// Bindings for the steps of a transducer's loss.
#include "cpu/transducer.h"

#include <string>

#include "cpu/mixture.h"
#include "device/transducer.h"
#include "python/addresses.h"
#include "python/bindings.h"

namespace asrloss::python {
namespace {

// Fields are read one by one, which compiles much faster than a std::tuple's caster.
class TupleFields {
 public:
  explicit TupleFields(const py::tuple& tuple) : tuple_(tuple) {}

  int64_t integer() { return tuple_[next_++].cast<int64_t>(); }
  double real() { return tuple_[next_++].cast<double>(); }
  template <class T>
  T* address() {
    return at<T>(tuple_[next_++].cast<Address>());
  }

 private:
  const py::tuple& tuple_;
  size_t next_ = 0;
};

// Each tuple has the fields of its struct, in order.
transducer::Grids to_grids(const py::tuple& tuple) {
  TupleFields next(tuple);
  return {next.integer(),
          next.integer(),
          next.integer(),
          next.integer(),
          next.address<transducer::Bounds>(),
          next.address<transducer::Move>(),
          next.integer(),
          next.address<int64_t>(),
          next.integer(),
          static_cast<transducer::Normaliser>(next.integer()),
          next.real(),
          next.real()};
}

transducer::Logits to_logits(const py::tuple& tuple) {
  TupleFields next(tuple);
  return {next.address<void>(),   static_cast<Element>(next.integer()),
          next.integer(),         next.integer(),
          next.integer(),         next.integer(),
          next.integer(),         next.integer(),
          next.integer(),         next.integer(),
          next.address<int64_t>()};
}

transducer::Joiner to_joiner(const py::tuple& tuple) {
  TupleFields next(tuple);
  return {next.integer(),
          next.integer(),
          next.address<float>(),
          next.address<float>(),
          next.address<float>(),
          next.address<float>(),
          next.address<float>(),
          next.address<float>(),
          static_cast<transducer::Activation>(next.integer()),
          next.address<int16_t>(),
          next.address<int16_t>(),
          next.integer(),
          next.real()};
}

transducer::Weights to_weights(TupleFields& next) {
  return {next.address<double>(), next.address<double>()};
}

cpu::Mixture to_mixture(const py::tuple& tuple) {
  TupleFields next(tuple);
  return {next.integer(), next.address<float>(), next.address<float>(), next.real(),
          next.real(),    next.real(),           next.real(),           next.address<float>()};
}

// `where` is the instruction set and the number of threads.
template <class Step, class... Arguments>
auto run_cpu_step(const py::tuple& where, Step step, const Arguments&... arguments) {
  const cpu::Kernels& kernels = cpu::find_kernels(where[0].cast<std::string>());
  const auto threads = where[1].cast<int>();
  const py::gil_scoped_release release;
  return step(arguments..., kernels, threads);
}

// Here it may also be a GPU's module and stream.
template <class OnCpu, class OnGpu, class... Arguments>
void run_transducer_step(const py::tuple& where, OnCpu on_cpu, OnGpu on_gpu,
                         const Arguments&... arguments) {
  if (!py::isinstance<py::str>(where[0])) {
    const auto& module = where[0].cast<const device::Module&>();
    void* stream = at(where[1].cast<Address>());
    const py::gil_scoped_release release;
    on_gpu(arguments..., device::Queue(module, stream));
    return;
  }
  run_cpu_step(where, on_cpu, arguments...);
}

}  // namespace

void bind_transducer(py::module_& module) {
  using py::tuple;
  module.def("weigh_nodes",
             [](const tuple& where, const tuple& grids, const tuple& logits, const tuple& weights) {
               TupleFields next(weights);
               run_transducer_step(where, cpu::weigh_nodes, device::weigh_nodes, to_grids(grids),
                                   to_logits(logits), to_weights(next));
             });
  module.def("bound_nodes",
             [](const tuple& where, const tuple& grids, const tuple& joiner, const tuple& weights) {
               TupleFields next(weights);
               run_transducer_step(where, cpu::bound_nodes, device::bound_nodes, to_grids(grids),
                                   to_joiner(joiner), to_weights(next));
             });
  module.def("sweep_grids", [](const tuple& where, const tuple& grids, const tuple& fields) {
    TupleFields next(fields);
    const transducer::Sweep sweep{to_weights(next),
                                  static_cast<Semiring>(next.integer()),
                                  next.address<double>(),
                                  next.address<double>(),
                                  next.real(),
                                  next.address<double>()};
    run_transducer_step(where, cpu::sweep_grids, device::sweep_grids, to_grids(grids), sweep);
  });
  module.def("differentiate_nodes",
             [](const tuple& where, const tuple& grids, const tuple& logits, const tuple& fields) {
               TupleFields next(fields);
               const transducer::Gradient gradient{next.address<double>(), next.address<double>(),
                                                   next.real(), next.address<void>()};
               run_transducer_step(where, cpu::differentiate_nodes, device::differentiate_nodes,
                                   to_grids(grids), to_logits(logits), gradient);
             });
  module.def("weigh_mixture",
             [](const tuple& where, const tuple& grids, const tuple& mixture, Address table) {
               return run_cpu_step(where, cpu::weigh_mixture, to_grids(grids), to_mixture(mixture),
                                   at<double>(table));
             });
  module.def("differentiate_mixture", [](const tuple& where, const tuple& grids,
                                         const tuple& mixture, const tuple& fields) {
    TupleFields next(fields);
    const cpu::MixtureGradient gradient{next.address<double>(), next.address<double>(),
                                        next.address<float>(), next.address<float>()};
    run_cpu_step(where, cpu::differentiate_mixture, to_grids(grids), to_mixture(mixture), gradient);
  });
}

}  // namespace asrloss::python
