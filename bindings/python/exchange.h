#pragma once

// How torch describes a tensor's memory. From 2.10 on it has DLPack's C exchange API, which takes
// well under a microsecond. Before that, the tensor's Python attributes say the same.

#include <optional>

#include "bindings.h"
#include "gatherops/tensor.h"

namespace gatherops::python {

/// Each part is absent where the library has no such thing.
struct Description {
  void* data;
  std::optional<DType> dtype;
  std::optional<Device> device;
  int rank;
  Dims shape{};  ///< Like the strides, empty if the rank is too high.
  Dims strides{};
};

/// Call once, before the others.
void connect_exchange(const nb::module_& torch);

/// Nothing for a tensor that is not plain, strided memory.
std::optional<Description> describe(nb::handle tensor);

void* current_stream(int gpu);

}  // namespace gatherops::python
