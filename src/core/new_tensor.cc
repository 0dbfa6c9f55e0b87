#include "core/new_tensor.h"

#include <memory>
#include <new>
#include <optional>
#include <utility>

#include "core/arithmetic.h"
#include "core/scratch.h"

namespace gatherops {

Index checked_bytes(DType dtype, const Dims& shape) {
  Index bytes = size_of(dtype);
  for (const Index size : shape) {
    const std::optional<Index> more = checked_mul_add(bytes, size);
    if (!more) throw std::bad_alloc();
    bytes = *more;
  }
  return bytes;
}

Tensor new_tensor(const Context& context, DType dtype, const Dims& shape) {
  const Index bytes = checked_bytes(dtype, shape);
  if (context.factory != nullptr) return context.factory->empty(dtype, shape, {});
  // Not from the context's allocator, whose memory goes back before the call ends.
  std::shared_ptr<void> memory = detail::allocate_scratch({}, bytes, 1);
  const MutableTensorView view(memory.get(), dtype, shape);
  return {view, std::move(memory)};
}

}  // namespace gatherops
