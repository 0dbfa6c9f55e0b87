#include "node.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <string>

#include "core/new_tensor.h"

#ifdef GATHEROPS_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

namespace gatherops::ort {
namespace {

/// For a failure that only means that something is absent.
bool succeeded(OrtStatus* status) {
  api->ReleaseStatus(status);
  return status == nullptr;
}

DType dtype_of(ONNXTensorElementDataType type) {
  switch (type) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT:
      return DType::kFloat32;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16:
      return DType::kFloat16;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16:
      return DType::kBFloat16;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE:
      return DType::kFloat64;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32:
      return DType::kInt32;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64:
      return DType::kInt64;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL:
      return DType::kBool;
    default:
      throw Error(Error::Kind::kDType,
                  "gatherops: an input must be floating, int32 or int64, got ONNX type " +
                      std::to_string(type));
  }
}

Device gpu_of(const OrtValue* value) {
  const OrtMemoryInfo* memory = nullptr;
  check(api->GetTensorMemoryInfo(value, &memory));
  Device device{.type = DeviceType::kCuda};
  check(api->MemoryInfoGetId(memory, &device.index));
  return device;
}

/// The node's provider says where a tensor lies. Its own label would not: from version 1.23 on,
/// ONNX Runtime labels pinned host memory as a GPU's.
MutableTensorView view_of(const OrtValue* value, bool on_gpu) {
  OrtTensorTypeAndShapeInfo* info = nullptr;
  check(api->GetTensorTypeAndShape(value, &info));
  const std::unique_ptr<OrtTensorTypeAndShapeInfo, decltype(api->ReleaseTensorTypeAndShapeInfo)>
      owner(info, api->ReleaseTensorTypeAndShapeInfo);
  ONNXTensorElementDataType type{};
  std::size_t rank = 0;
  check(api->GetTensorElementType(info, &type));
  check(api->GetDimensionsCount(info, &rank));
  std::vector<std::int64_t> sizes(rank);
  check(api->GetDimensions(info, sizes.data(), rank));
  void* data = nullptr;
  check(api->GetTensorMutableData(const_cast<OrtValue*>(value), &data));
  const Dims shape(sizes);
  return {data, dtype_of(type), shape, contiguous_strides(shape),
          on_gpu ? gpu_of(value) : Device{}};
}

void copy_on_gpu([[maybe_unused]] void* to, [[maybe_unused]] const void* from,
                 [[maybe_unused]] std::size_t bytes, [[maybe_unused]] void* stream) {
#ifdef GATHEROPS_HAS_CUDA
  const cudaError_t status =
      cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream));
  if (status == cudaSuccess) return;
#endif
  throw std::runtime_error("gatherops: CUDA failed while copying a result");
}

}  // namespace

void check(OrtStatus* status) {
  const std::unique_ptr<OrtStatus, decltype(api->ReleaseStatus)> owner(status, api->ReleaseStatus);
  if (status != nullptr) throw std::runtime_error(api->GetErrorMessage(status));
}

std::optional<std::int64_t> Attributes::integer(const char* name) const {
  std::int64_t value = 0;
  if (!succeeded(api->KernelInfoGetAttribute_int64(info_, name, &value))) return std::nullopt;
  return value;
}

std::optional<std::vector<std::int64_t>> Attributes::integers(const char* name) const {
  std::size_t count = 0;
  if (!succeeded(api->KernelInfoGetAttributeArray_int64(info_, name, nullptr, &count)))
    return std::nullopt;
  std::vector<std::int64_t> values(count);
  check(api->KernelInfoGetAttributeArray_int64(info_, name, values.data(), &count));
  return values;
}

Run::Run(OrtKernelContext* run, std::string_view inputs, bool on_gpu)
    : run_(run), inputs_(inputs), on_gpu_(on_gpu), context_{.executor = this} {
  if (!on_gpu) return;
  check(api->KernelContext_GetGPUComputeStream(run, &context_.stream));
  context_.factory = this;
}

Tensor Run::empty(DType dtype, const Dims& shape, Device device) {
  OrtMemoryInfo* where = nullptr;
  check(api->CreateMemoryInfo("Cuda", OrtDeviceAllocator, device.index, OrtMemTypeDefault, &where));
  const std::unique_ptr<OrtMemoryInfo, decltype(api->ReleaseMemoryInfo)> owner(
      where, api->ReleaseMemoryInfo);
  OrtAllocator* arena = nullptr;
  check(api->KernelContext_GetAllocator(run_, where, &arena));
  const std::shared_ptr<OrtAllocator> allocator(arena, api->ReleaseAllocator);
  void* data = nullptr;
  // Unlike the allocator's own memory, this is tied to the node's stream, so it may be freed early.
  if (const std::int64_t bytes = checked_bytes(dtype, shape); bytes > 0)
    check(api->KernelContext_GetScratchBuffer(run_, where, bytes, &data));
  return {{data, dtype, shape, contiguous_strides(shape), device},
          std::shared_ptr<void>(data, [allocator](void* memory) {
            if (memory != nullptr) allocator->Free(allocator.get(), memory);
          })};
}

std::optional<TensorView> Run::optional_input(std::size_t index) const {
  std::size_t count = 0;
  const OrtValue* value = nullptr;
  check(api->KernelContext_GetInputCount(run_, &count));
  if (index < count) check(api->KernelContext_GetInput(run_, index, &value));
  if (value == nullptr) return std::nullopt;
  return view_of(value, on_gpu_ && inputs_[index] != 'h');
}

TensorView Run::input(std::size_t index) const {
  const std::optional<TensorView> view = optional_input(index);
  if (view) return *view;
  throw Error(Error::Kind::kValue, "gatherops: input " + std::to_string(index) + " must be given");
}

TensorView Run::host_input(std::size_t index, DType dtype,
                           std::optional<std::int64_t> count) const {
  const TensorView view = input(index);
  if (view.dtype() == dtype && view.device() == Device{} && view.rank() == 1 &&
      view.shape()[0] == count.value_or(view.shape()[0])) {
    return view;
  }
  throw Error(Error::Kind::kValue, "gatherops: input " + std::to_string(index) +
                                       " must be a vector of " +
                                       (count ? std::to_string(*count) + " " : "") +
                                       std::string(name_of(dtype)) + " on the CPU");
}

MutableTensorView Run::output(std::size_t index, const Dims& shape) const {
  OrtValue* value = nullptr;
  check(api->KernelContext_GetOutput(run_, index, shape.begin(), shape.size(), &value));
  if (value != nullptr) return view_of(value, on_gpu_);
  throw Error(Error::Kind::kValue, "gatherops: output " + std::to_string(index) + " must be named");
}

void Run::copy_to_output(std::size_t index, const TensorView& result) const {
  const MutableTensorView to = output(index, result.shape());
  if (to.dtype() != result.dtype()) {
    throw Error(Error::Kind::kDType, "gatherops: output " + std::to_string(index) + " must be " +
                                         std::string(name_of(result.dtype())));
  }
  const std::int64_t bytes = std::accumulate(result.shape().begin(), result.shape().end(),
                                             size_of(result.dtype()), std::multiplies());
  if (bytes == 0) return;
  if (to.device().type == DeviceType::kCuda)
    return copy_on_gpu(to.data(), result.data(), bytes, context_.stream);

  // Fresh memory faults as it is written, so threads help even a plain copy.
  static constexpr std::int64_t kPiece = 1 << 18;
  struct Copy {
    std::byte* to;
    const std::byte* from;
    std::int64_t bytes;
  } copy{static_cast<std::byte*>(to.data()), static_cast<const std::byte*>(result.data()), bytes};
  const Job copy_piece = [](void* state, int piece) noexcept {
    const Copy& whole = *static_cast<Copy*>(state);
    const std::int64_t at = piece * kPiece;
    std::memcpy(whole.to + at, whole.from + at, std::min(kPiece, whole.bytes - at));
  };
  context_.executor->run(static_cast<int>((bytes + kPiece - 1) / kPiece), copy_piece, &copy);
}

// ONNX Runtime does not tell a kernel the size of its pool. Jobs beyond that run one after another.
int Run::num_threads() const {
  static const int cores = ThreadPool().num_threads();
  return cores;
}

void Run::run(int count, Job job, void* state) {
  struct Jobs {
    Job job;
    void* state;
  } jobs{job, state};
  const auto run_one = [](void* opaque, std::size_t index) {
    const Jobs& all = *static_cast<Jobs*>(opaque);
    all.job(all.state, static_cast<int>(index));
  };
  check(api->KernelContext_ParallelFor(run_, run_one, count, 0, &jobs));
}

}  // namespace gatherops::ort
