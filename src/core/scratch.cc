#include "core/scratch.h"

#include <sys/mman.h>

#include <memory>
#include <new>

#include "core/simulation.h"

namespace gatherops {
namespace {

/// malloc returns large blocks to the system, so each call faults them in and frees them anew. In
/// small pages that takes milliseconds, most of them on one thread.
void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  if (bytes >= 2 * kHugePage && std::align(kHugePage, kHugePage, data, bytes) != nullptr)
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

class HeapAllocator final : public Allocator {
 public:
  void* allocate(std::size_t bytes) override {
    void* const data = ::operator new(bytes, std::align_val_t{kAlignment});
    advise_huge_pages(data, bytes);
    return data;
  }

  void deallocate(void* data, std::size_t /*bytes*/) noexcept override {
    ::operator delete(data, std::align_val_t{kAlignment});
  }
};

}  // namespace

Allocator& heap_allocator() {
  static auto* const heap = new HeapAllocator();  // Outlives static destructors that call in.
  return *heap;
}

Allocator& allocator_of(const Context& context) {
  if (context.allocator != nullptr) return *context.allocator;
  SimulatedThreads* const simulation = SimulatedThreads::current();
  return simulation != nullptr ? *simulation : heap_allocator();
}

detail::ScratchBytes detail::allocate_scratch(const Context& context, Index count,
                                              Index element_size) {
  Allocator* const allocator = &allocator_of(context);
  if (count == 0) return {nullptr, {.allocator = allocator, .bytes = 0}};

  const auto padded = checked_mul_add(count, element_size, Allocator::kAlignment - 1);
  if (!padded) throw std::bad_alloc();
  const std::size_t bytes = *padded / Allocator::kAlignment * Allocator::kAlignment;
  void* const data = allocator->allocate(bytes);
  if (data == nullptr) throw std::bad_alloc();
  return {data, {.allocator = allocator, .bytes = bytes}};
}

}  // namespace gatherops
