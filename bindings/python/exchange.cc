#include "exchange.h"

#include <dlpack/dlpack.h>

#include <array>
#include <cstdint>
#include <span>

#include "core/dtype.h"

namespace gatherops::python {
namespace {

const DLPackExchangeAPI* exchange = nullptr;
std::array<nb::handle, kAllDTypes.size()> torch_dtypes;
nb::handle strided_layout;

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

std::optional<Description> from_dlpack(nb::handle tensor) {
  DLTensor raw;
  if (exchange->dltensor_from_py_object_no_sync(tensor.ptr(), &raw) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  Description found{static_cast<std::byte*>(raw.data) + raw.byte_offset, dtype_of(raw.dtype),
                    std::nullopt, raw.ndim};
  if (raw.device.device_type == kDLCPU) found.device = Device{};
  if (raw.device.device_type == kDLCUDA) found.device = {DeviceType::kCuda, raw.device.device_id};
  if (raw.ndim > Dims::kMaxRank) return found;
  const auto dims = [&](const std::int64_t* values) {
    return Dims(std::span(values, static_cast<std::size_t>(raw.ndim)));
  };
  found.shape = dims(raw.shape);
  found.strides = raw.strides != nullptr ? dims(raw.strides) : contiguous_strides(found.shape);
  return found;
}

Dims dims_in(const nb::tuple& numbers) {
  std::array<std::int64_t, Dims::kMaxRank> values{};
  for (std::size_t i = 0; i < numbers.size(); ++i) values[i] = nb::cast<std::int64_t>(numbers[i]);
  return Dims(std::span<const std::int64_t>(values.data(), numbers.size()));
}

std::optional<Description> from_attributes(nb::handle tensor) try {
  static const nb::handle layout = PyUnicode_InternFromString("layout");
  static const nb::handle shape = PyUnicode_InternFromString("shape");
  static const nb::handle stride = PyUnicode_InternFromString("stride");
  static const nb::handle data_ptr = PyUnicode_InternFromString("data_ptr");
  static const nb::handle dtype = PyUnicode_InternFromString("dtype");
  static const nb::handle is_cpu = PyUnicode_InternFromString("is_cpu");
  if (!tensor.attr(layout).is(strided_layout)) return std::nullopt;
  const auto sizes = nb::cast<nb::tuple>(tensor.attr(shape));
  Description found{PyLong_AsVoidPtr(tensor.attr(data_ptr)().ptr()), std::nullopt, std::nullopt,
                    static_cast<int>(sizes.size())};
  const nb::object own_dtype = tensor.attr(dtype);
  for (std::size_t i = 0; i < kAllDTypes.size(); ++i) {
    if (own_dtype.is(torch_dtypes[i])) found.dtype = kAllDTypes[i];
  }
  if (nb::cast<bool>(tensor.attr(is_cpu))) {
    found.device = Device{};
  } else if (nb::cast<bool>(tensor.attr("is_cuda"))) {
    found.device = {DeviceType::kCuda, nb::cast<int>(tensor.attr("get_device")())};
  } else if (nb::cast<bool>(tensor.attr("is_meta"))) {
    return std::nullopt;
  }
  if (found.rank > Dims::kMaxRank) return found;
  found.shape = dims_in(sizes);
  found.strides = dims_in(nb::cast<nb::tuple>(tensor.attr(stride)()));
  return found;
} catch (const nb::python_error& error) {
  if (!error.matches(PyExc_RuntimeError)) throw;
  return std::nullopt;  // It has no storage, or no sizes.
}

}  // namespace

void connect_exchange(const nb::module_& torch) {
  strided_layout = nb::object(torch.attr("strided")).release();
  for (std::size_t i = 0; i < kAllDTypes.size(); ++i) {
    const std::string_view name = name_of(kAllDTypes[i]);
    torch_dtypes[i] = nb::object(torch.attr(nb::str(name.data(), name.size()))).release();
  }
  const nb::object capsule =
      nb::getattr(torch.attr("Tensor"), "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return;
  const auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) {
    header = header->prev_api;
  }
  const auto* const api = reinterpret_cast<const DLPackExchangeAPI*>(header);
  if (api != nullptr && api->dltensor_from_py_object_no_sync != nullptr) exchange = api;
}

std::optional<Description> describe(nb::handle tensor) {
  return exchange != nullptr ? from_dlpack(tensor) : from_attributes(tensor);
}

void* current_stream(int gpu) {
  if (exchange == nullptr) {
    const nb::object raw = nb::module_::import_("torch._C").attr("_cuda_getCurrentRawStream")(gpu);
    return PyLong_AsVoidPtr(raw.ptr());
  }
  void* stream = nullptr;
  if (exchange->current_work_stream(kDLCUDA, gpu, &stream) != 0) throw nb::python_error();
  return stream;
}

}  // namespace gatherops::python
