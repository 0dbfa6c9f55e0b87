#pragma once

#include <nanobind/nanobind.h>

namespace gatherops::python {

namespace nb = nanobind;

void bind_attention(nb::module_& module);
void bind_sparse(nb::module_& module);
void bind_op_defs(nb::module_& module);
void bind_device_arguments(nb::module_& module);
/// What `python -m gatherops` and the tests need.
void bind_tools(nb::module_& module);

}  // namespace gatherops::python
