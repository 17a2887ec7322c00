#include "python/bindings.h"

namespace asrloss::python {

void bind_algorithms(py::module_& /*module*/) {}

}  // namespace asrloss::python
