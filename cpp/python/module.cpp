#include "python/bindings.h"

PYBIND11_MODULE(_native, module) {
  module.doc() = "The finite-state engine. Private: it trusts asrloss.engine with raw pointers.";
  asrloss::python::bind_graphs(module);
  asrloss::python::bind_scoring(module);
  asrloss::python::bind_algorithms(module);
  asrloss::python::bind_lattices(module);
}
