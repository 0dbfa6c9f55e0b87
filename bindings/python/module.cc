#include <exception>

#include "bindings.h"
#include "cuda/faults.h"
#include "cuda/runtime.h"
#include "gatherops/error.h"
#include "gatherops/version.h"
#include "tensors.h"
#include "torch_context.h"

namespace gatherops::python {
namespace {

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyErr_SetString(error.kind() == Error::Kind::kDType ? PyExc_TypeError : PyExc_ValueError,
                    error.what());
  } catch (const cuda::OutOfMemory& error) {
    // What torch raises, and so what programs catch.
    PyErr_SetString(nb::module_::import_("torch").attr("OutOfMemoryError").ptr(), error.what());
  }
}

}  // namespace
}  // namespace gatherops::python

NB_MODULE(_C, module) {
  namespace python = gatherops::python;
  const nanobind::module_ torch = nanobind::module_::import_("torch");
  nanobind::set_leak_warnings(false);  // torch keeps the ops, and so their OpDefs, to the end.
  python::connect_tensors(torch);
  python::connect_threads(torch);
  nanobind::register_exception_translator(python::translate);
  const nanobind::exception<gatherops::cuda::RecordedFault> fault(module, "RecordedFault",
                                                                  PyExc_ValueError);
  module.attr("version") = GATHEROPS_VERSION;
  module.def("all_plain", python::all_plain);
  module.def("same_bytes", python::same_bytes);
  python::bind_op_defs(module);
  python::bind_attention(module);
  python::bind_sparse(module);
  python::bind_device_arguments(module);
  python::bind_tools(module);
}
