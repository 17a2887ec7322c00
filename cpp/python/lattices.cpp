#include "python/bindings.h"

namespace asrloss::python {

void bind_lattices(py::module_& /*module*/) {}

}  // namespace asrloss::python
