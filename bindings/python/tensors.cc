#include "tensors.h"

#include <cstring>
#include <string>

#include "exchange.h"
#include "frontend/checker.h"
#include "torch_context.h"
#include "torch_factory.h"

namespace gatherops::python {
namespace {

nb::handle tensor_type;

bool is_tensor(nb::handle object) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type.ptr())) != 0;
}

std::string attribute(nb::handle tensor, const char* name) {
  return nb::str(nb::object(tensor.attr(name))).c_str();
}

}  // namespace

void connect_tensors(const nb::module_& torch) {
  tensor_type = nb::object(torch.attr("Tensor")).release();
  connect_exchange(torch);
}

bool all_plain(const nb::tuple& inputs, bool gradients_matter) {
  static const nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  static const nb::handle requires_grad = PyUnicode_InternFromString("requires_grad");
  for (const nb::handle input : inputs) {
    if (!input.type().is(tensor_type)) {
      if (is_tensor(input)) return false;
      if (nb::isinstance<nb::tuple>(input) &&
          !all_plain(nb::borrow<nb::tuple>(input), gradients_matter))
        return false;
    } else if (nb::cast<bool>(input.attr(is_neg)()) ||
               (gradients_matter && nb::cast<bool>(input.attr(requires_grad)))) {
      return false;
    }
  }
  return true;
}

bool same_bytes(nb::handle first, nb::handle second) {
  const auto address = [](nb::handle tensor) {
    return PyLong_AsVoidPtr(tensor.attr("data_ptr")().ptr());
  };
  const auto bytes = nb::cast<std::size_t>(first.attr("nbytes"));
  return bytes == nb::cast<std::size_t>(second.attr("nbytes")) &&
         (bytes == 0 || std::memcmp(address(first), address(second), bytes) == 0);
}

MutableTensorView Borrower::operator()(std::string_view name, nb::handle tensor) const {
  if (!is_tensor(tensor)) {
    Checker(op_).fail_dtype(name, " must be a tensor, got ", nb::inst_name(tensor).c_str());
  }
  const std::optional<Description> found = describe(tensor);
  if (!found) {
    Checker(op_).fail(name, " must be a plain strided tensor, got ", attribute(tensor, "dtype"),
                      " with layout ", attribute(tensor, "layout"), " on ",
                      attribute(tensor, "device"));
  }
  if (!found->dtype) {
    Checker(op_).fail_dtype(
        name, " must have a 16-, 32- or 64-bit floating dtype, or be ",
        name.ends_with("_cache") ? "float8_e4m3fn or int8" : "int32 or int64 if it holds indices",
        ", got ", attribute(tensor, "dtype"));
  }
  if (!found->device) {
    Checker(op_).fail(name, " must be on the CPU or a CUDA device, got ",
                      attribute(tensor, "device"));
  }
  if (found->rank > Dims::kMaxRank) {
    Checker(op_).fail(name, " must have at most ", Dims::kMaxRank, " axes, got ", found->rank);
  }
  if (found->device->type == DeviceType::kCuda && !gpu_) gpu_ = found->device->index;
  return {found->data, *found->dtype, found->shape, found->strides, *found->device};
}

Context context_on(std::optional<int> gpu) {
  static auto* const factory = new TorchFactory();  // Never destroyed, like the executor.
  Context context = torch_context();
  context.factory = factory;
  if (gpu) context.stream = current_stream(*gpu);
  return context;
}

}  // namespace gatherops::python
