#pragma once

#include <string>

#include "bindings.h"
#include "gatherops/context.h"

namespace gatherops::python {

/// Finds torch's thread pool. Call once, before torch_context().
void connect_threads(const nb::module_& torch);

/// Runs on torch's threads: a second pool would fight with it for the cores.
Context torch_context();

/// Makes every later call use this back end, so that one process can test them all.
void force_cpu_backend(CpuBackend backend);

/// Likewise for Context::kernels. Needs the GIL.
void force_kernels(const std::string& names);

}  // namespace gatherops::python
