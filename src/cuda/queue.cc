#include "cuda/queue.h"

#include <new>

#include "core/new_tensor.h"

namespace gatherops::cuda {
namespace {

thread_local std::optional<void*> releasing_stream;

/// Memory from the context's factory, or else from CUDA's pool, which gets it back after `stream`.
Tensor device_tensor(const Context& context, DType dtype, const Dims& shape, Device device,
                     std::optional<void*> stream) {
  const Index bytes = checked_bytes(dtype, shape);
  if (context.factory != nullptr) return context.factory->empty(dtype, shape, device);
  std::shared_ptr<void> memory(allocate(bytes, context.stream), [device, stream](void* data) {
    release(data, device.index, stream ? stream : releasing_stream);
  });
  const MutableTensorView view(memory.get(), dtype, shape, contiguous_strides(shape), device);
  return {view, std::move(memory)};
}

}  // namespace

ReleaseAfter::ReleaseAfter(void* stream) { releasing_stream = stream; }
ReleaseAfter::~ReleaseAfter() { releasing_stream.reset(); }

void* Queue::scratch_bytes(Index count, Index size) {
  const std::optional<Index> bytes = checked_mul_add(count, size);
  if (!bytes) throw std::bad_alloc();
  if (*bytes == 0) return nullptr;
  const Dims words{ceil_div(*bytes, size_of(DType::kInt32))};
  return scratch_
      .emplace_back(device_tensor(context_, DType::kInt32, words, device_, context_.stream))
      .data();
}

Tensor Queue::result(DType dtype, const Dims& shape) const {
  return device_tensor(context_, dtype, shape, device_, std::nullopt);
}

Tensor on_host(const Context& context, const TensorView& view) {
  if (view.device().type == DeviceType::kCpu) {
    return {{const_cast<void*>(view.data()), view.dtype(), view.shape(), view.strides()}, nullptr};
  }
  const Queue queue(context, view.device());
  Range span{.begin = 0, .end = view.empty() ? 0 : 1};
  for (int axis = 0; axis < view.rank() && !view.empty(); ++axis) {
    const Index reach = (view.shape()[axis] - 1) * view.strides()[axis];
    (reach < 0 ? span.begin : span.end) += reach;
  }
  const Index size = size_of(view.dtype());
  const Tensor copy = new_tensor({}, view.dtype(), {span.size()});
  copy_and_wait(copy.data(), static_cast<const std::byte*>(view.data()) + span.begin * size,
                span.size() * size, context.stream);
  return {
      {data_of<std::byte>(copy) - span.begin * size, view.dtype(), view.shape(), view.strides()},
      copy.owner()};
}

}  // namespace gatherops::cuda
