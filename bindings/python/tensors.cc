#include "tensors.h"

#include <dlpack/dlpack.h>

#include <span>
#include <string>

#include "core/dtype.h"
#include "frontend/checker.h"
#include "torch_context.h"
#include "torch_factory.h"

namespace gatherops::python {
namespace {

nb::handle tensor_type;
const DLPackExchangeAPI* exchange = nullptr;

constexpr int dlpack_code(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
    case DType::kFloat32:
    case DType::kFloat64:
      return kDLFloat;
    case DType::kBFloat16:
      return kDLBfloat;
    case DType::kFloat8E4M3:
      return kDLFloat8_e4m3fn;
    case DType::kInt8:
    case DType::kInt32:
    case DType::kInt64:
      return kDLInt;
    case DType::kBool:
      return kDLBool;
  }
  unsupported(dtype);
}

std::optional<DType> dtype_of(DLDataType type) {
  for (const DType dtype : kAllDTypes) {
    if (type.code == dlpack_code(dtype) && type.bits == 8 * size_of(dtype) && type.lanes == 1) {
      return dtype;
    }
  }
  return std::nullopt;
}

bool is_tensor(nb::handle object) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type.ptr())) != 0;
}

std::string attribute(nb::handle tensor, const char* name) {
  return nb::str(nb::object(tensor.attr(name))).c_str();
}

}  // namespace

void connect_tensors(const nb::module_& torch) {
  tensor_type = nb::object(torch.attr("Tensor")).release();
  const nb::object capsule = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) {
    throw nb::import_error("gatherops needs torch 2.10 or later");
  }
  const auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) {
    header = header->prev_api;
  }
  exchange = reinterpret_cast<const DLPackExchangeAPI*>(header);
  if (exchange == nullptr || exchange->dltensor_from_py_object_no_sync == nullptr) {
    throw nb::import_error(
        "this torch's DLPack version is unknown to gatherops; upgrade gatherops");
  }
}

bool all_plain(const nb::tuple& inputs, bool gradients_matter) {
  static const nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  static const nb::handle requires_grad = PyUnicode_InternFromString("requires_grad");
  for (const nb::handle input : inputs) {
    if (!input.type().is(tensor_type)) {
      if (is_tensor(input)) return false;
    } else if (nb::cast<bool>(input.attr(is_neg)()) ||
               (gradients_matter && nb::cast<bool>(input.attr(requires_grad)))) {
      return false;
    }
  }
  return true;
}

MutableTensorView Borrower::operator()(std::string_view name, nb::handle tensor) const {
  if (!is_tensor(tensor)) {
    Checker(op_).fail_dtype(name, " must be a tensor, got ", nb::inst_name(tensor).c_str());
  }
  DLTensor raw;
  if (exchange->dltensor_from_py_object_no_sync(tensor.ptr(), &raw) != 0) {
    PyErr_Clear();
    Checker(op_).fail(name, " must be a plain strided tensor, got ", attribute(tensor, "dtype"),
                      " with layout ", attribute(tensor, "layout"), " on ",
                      attribute(tensor, "device"));
  }
  const std::optional<DType> dtype = dtype_of(raw.dtype);
  if (!dtype) {
    Checker(op_).fail_dtype(
        name, " must have a 16-, 32- or 64-bit floating dtype, or be ",
        name.ends_with("_cache") ? "float8_e4m3fn or int8" : "int32 or int64 if it holds indices",
        ", got ", attribute(tensor, "dtype"));
  }
  if (raw.device.device_type != kDLCPU && raw.device.device_type != kDLCUDA) {
    Checker(op_).fail(name, " must be on the CPU or a CUDA device, got ",
                      attribute(tensor, "device"));
  }
  if (raw.ndim > Dims::kMaxRank) {
    Checker(op_).fail(name, " must have at most ", Dims::kMaxRank, " axes, got ", raw.ndim);
  }

  const auto dims = [&](const std::int64_t* values) {
    return Dims(std::span(values, static_cast<std::size_t>(raw.ndim)));
  };
  const Dims shape = dims(raw.shape);
  const Device device = raw.device.device_type == kDLCPU
                            ? Device{}
                            : Device{.type = DeviceType::kCuda, .index = raw.device.device_id};
  if (device.type == DeviceType::kCuda && !gpu_) gpu_ = device.index;
  return {static_cast<std::byte*>(raw.data) + raw.byte_offset, *dtype, shape,
          raw.strides != nullptr ? dims(raw.strides) : contiguous_strides(shape), device};
}

Context context_on(std::optional<int> gpu) {
  static auto* const factory = new TorchFactory();  // Never destroyed, like the executor.
  Context context = torch_context();
  context.factory = factory;
  if (gpu && exchange->current_work_stream(kDLCUDA, *gpu, &context.stream) != 0)
    throw nb::python_error();
  return context;
}

}  // namespace gatherops::python
