#pragma once

#include <map>
#include <memory>

#include "machine/program.h"
#include "runtime/api.h"

namespace softgpu {

struct Kernel {
  const void* fatbin;
  const char* symbol;
  // The rest is set by `load_kernel`.
  std::string name;
  std::unique_ptr<Program> program;
  int registers = 0;
  bool was_launched = false;
  std::map<int, int> dynamic_shared_limits;  ///< By device, where the attribute was set.
};

/// Decodes it on first use. PTX from the folders in SOFTGPU_PTX comes before the fatbin's own.
Kernel& load_kernel(const void* host_function);

}  // namespace softgpu
