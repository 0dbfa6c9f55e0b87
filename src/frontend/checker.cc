#include "frontend/checker.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <optional>

#include "core/arithmetic.h"
#include "core/element.h"
#include "cuda/runtime.h"
#include "frontend/overlap.h"
#include "simd/backends.h"

namespace gatherops {
namespace {

// More than any address space, and small enough that sums of byte offsets cannot overflow.
constexpr Index kMaxElements = Index{1} << 56;

bool fits(std::optional<Index> count) { return count && *count <= kMaxElements; }

}  // namespace

bool is_switched_on(const char* variable) {
  const char* const setting = std::getenv(variable);
  return setting != nullptr && std::string_view(setting) == "1";
}

void Checker::sound_view(const Argument& argument) const {
  const auto& [name, view] = argument;
  if (view.strides().size() != view.rank()) {
    fail(name, " must have one stride for each axis, got shape ", view.shape(), " and strides ",
         view.strides());
  }
  Index elements = 1;
  Index span = 0;
  for (int axis = 0; axis < view.rank(); ++axis) {
    const Index size = view.shape()[axis];
    if (size < 0) fail(name, " must have no negative size, got shape ", view.shape());
    if (size <= 1) continue;
    const Index stride = std::abs(std::max(view.strides()[axis], -kMaxElements - 1));
    const auto more_elements = checked_mul_add(elements, size);
    const auto more_span = checked_mul_add(stride, size - 1, span);
    if (!fits(more_elements) || !fits(more_span)) {
      fail(name, " must span at most 2^56 elements, got shape ", view.shape(), " and strides ",
           view.strides());
    }
    elements = more_elements.value_or(0);
    span = more_span.value_or(0);
  }
  if (view.empty()) return;
  if (view.data() == nullptr) fail(name, " must have data, got a null pointer");
  if (reinterpret_cast<std::uintptr_t>(view.data()) % size_of(view.dtype()) != 0) {
    fail(name, " must be aligned to its ", view.dtype(), " elements, got address ", view.data());
  }
}

void Checker::admit(const Argument& argument, bool is_output) {
  const auto& [name, view] = argument;
  if (count_ > 0 && view.device() != device()) {
    fail(name, " must be on the device of ", first().name, ", ", device(), ", got ", view.device());
  }
  if (count_ == 0 && view.device().type == DeviceType::kCuda) {
    if (const auto reason = cuda::refusal(view.device().index)) {
      fail(name, " must be on a device that gatherops can use, got ", view.device(), ": ", *reason);
    }
  }
  sound_view(argument);
  if (is_output && provably_overlaps_itself(view)) {
    fail(name, " must not overlap itself, got shape ", view.shape(), " and strides ",
         view.strides());
  }
  for (const std::optional<Seen>& entry : seen_) {
    if (!entry) break;
    const Seen& other = *entry;
    if ((is_output || other.is_output) && provably_overlap(view, other.view)) {
      fail(name, " must not overlap ", other.name, ", got addresses ", view.data(), " and ",
           other.view.data());
    }
  }
  seen_.at(count_++) = Seen{.name = name, .view = view, .is_output = is_output};
}

void Checker::rank(const Argument& argument, int rank, std::string_view axes) const {
  if (argument.view.rank() != rank) {
    fail(argument.name, " must have shape ", axes, ", got ", argument.view.shape());
  }
}

void Checker::shape(const Argument& argument, const Dims& shape, std::string_view axes) const {
  if (argument.view.shape() != shape) {
    fail(argument.name, " must have shape ", axes, " = ", shape, ", got ", argument.view.shape());
  }
}

void Checker::floating(const Argument& argument) const {
  if (!is_floating(argument.view.dtype())) {
    fail_dtype(argument.name, " must be float32, float16, bfloat16 or float64, got ",
               argument.view.dtype());
  }
}

void Checker::index(const Argument& argument) const {
  if (!is_index(argument.view.dtype())) {
    fail_dtype(argument.name, " must be int32 or int64, got ", argument.view.dtype());
  }
}

void Checker::dtype(const Argument& argument, DType dtype) const {
  if (argument.view.dtype() != dtype) {
    fail_dtype(argument.name, " must be ", dtype, ", got ", argument.view.dtype());
  }
}

void Checker::same_or_float32(const Argument& argument, const Argument& other) const {
  const DType dtype = other.view.dtype();
  if (!is_half(dtype)) return same_dtype(argument, other);
  if (argument.view.dtype() != dtype && argument.view.dtype() != DType::kFloat32) {
    fail_dtype(argument.name, " must be float32 or have the dtype of ", other.name, ", ", dtype,
               ", got ", argument.view.dtype());
  }
}

void Checker::same_dtype(const Argument& argument, const Argument& other) const {
  if (argument.view.dtype() != other.view.dtype()) {
    fail_dtype(argument.name, " must have the dtype of ", other.name, ", ", other.view.dtype(),
               ", got ", argument.view.dtype());
  }
}

void Checker::like(const Argument& argument, const Argument& other, const Dims& shape,
                   std::string_view axes) const {
  same_dtype(argument, other);
  this->shape(argument, shape, axes);
}

std::optional<MutableTensorView> Checker::gradient(std::string_view name,
                                                   const std::optional<MutableTensorView>& view,
                                                   const Argument& other, const Dims& shape) {
  if (!view) return std::nullopt;
  output({name, *view});
  like({name, *view}, other, shape, "that of its input");
  return view->empty() ? std::nullopt : view;
}

TensorView Checker::broadcast(const Argument& argument, const Dims& shape,
                              std::string_view axes) const {
  const TensorView& view = argument.view;
  const int added = shape.size() - view.rank();
  bool fits_shape = added >= 0;
  Dims strides = shape;
  for (int axis = 0; axis < shape.size() && fits_shape; ++axis) {
    const bool stretched = axis < added || view.shape()[axis - added] == 1;
    fits_shape = stretched || view.shape()[axis - added] == shape[axis];
    strides[axis] = stretched ? 0 : view.strides()[axis - added];
  }
  if (!fits_shape) {
    fail(argument.name, " must broadcast to ", axes, " = ", shape, ", got ", view.shape());
  }
  return {view.data(), view.dtype(), shape, strides, view.device()};
}

void Checker::index_vector(const Argument& argument, std::string_view axes) {
  input(argument);
  index(argument);
  rank(argument, 1, axes);
}

void Checker::table(const Argument& argument) {
  on_gpu() && argument.view.device().type == DeviceType::kCpu ? sound_view(argument)
                                                              : input(argument);
}

bool Checker::reads_indices(const Context& context) const {
  static const bool always = is_switched_on("GATHEROPS_CHECK");
  // A captured call cannot wait. The variable covers a whole program, which must still run.
  return !on_gpu() || context.check_indices ||
         (always && !cuda::is_capturing(device().index, context.stream));
}

CpuBackend Checker::cpu_backend(const Context& context) const {
  if (context.cpu_backend == CpuBackend::kAuto) return default_cpu_backend();
  if (!simd::can_run(context.cpu_backend)) {
    fail("context.cpu_backend must be one that this machine runs (", simd::available_names(),
         "), got ", name_of(context.cpu_backend));
  }
  return context.cpu_backend;
}

}  // namespace gatherops
