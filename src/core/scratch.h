#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <type_traits>

#include "core/arithmetic.h"
#include "gatherops/context.h"

namespace gatherops {

/// operator new.
Allocator& heap_allocator();
Allocator& allocator_of(const Context& context);

namespace detail {

struct ScratchDeleter {
  Allocator* allocator;
  std::size_t bytes;
  void operator()(void* data) const noexcept { allocator->deallocate(data, bytes); }
};

using ScratchBytes = std::unique_ptr<void, ScratchDeleter>;
ScratchBytes allocate_scratch(const Context& context, Index count, Index element_size);

}  // namespace detail

/// An uninitialised array from the context's allocator, on cache lines of its own.
template <class T>
  requires std::is_trivial_v<T>
class Scratch {
 public:
  Scratch(const Context& context, Index count)
      : bytes_(detail::allocate_scratch(context, count, sizeof(T))) {}

  Scratch(const Context& context, Index count, T fill) : Scratch(context, count) {
    std::fill_n(data(), count, fill);
  }

  [[nodiscard]] T* data() const { return static_cast<T*>(bytes_.get()); }
  T& operator[](Index index) const { return data()[index]; }

 private:
  detail::ScratchBytes bytes_;
};

}  // namespace gatherops
