#include "core/scratch.h"

#include <new>

namespace gatherops::detail {
namespace {

class HeapAllocator final : public Allocator {
 public:
  void* allocate(std::size_t bytes) override {
    return ::operator new(bytes, std::align_val_t{kAlignment});
  }

  void deallocate(void* data, std::size_t /*bytes*/) noexcept override {
    ::operator delete(data, std::align_val_t{kAlignment});
  }
};

}  // namespace

ScratchBytes allocate_scratch(const Context& context, Index count, Index element_size) {
  static auto* const heap = new HeapAllocator();  // Outlives static destructors that call in.
  Allocator* const allocator = context.allocator != nullptr ? context.allocator : heap;
  if (count == 0) return {nullptr, {.allocator = allocator, .bytes = 0}};

  const auto padded = checked_mul_add(count, element_size, Allocator::kAlignment - 1);
  if (!padded) throw std::bad_alloc();
  const std::size_t bytes = *padded / Allocator::kAlignment * Allocator::kAlignment;
  void* const data = allocator->allocate(bytes);
  if (data == nullptr) throw std::bad_alloc();
  return {data, {.allocator = allocator, .bytes = bytes}};
}

}  // namespace gatherops::detail
