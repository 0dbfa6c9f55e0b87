#pragma once

#include "cuda/numbers.h"

namespace gatherops::cuda {

/// Elements that move in one access.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  std::array<T, kCount> at;
};

template <class T, int kCount>
GATHEROPS_DEVICE void store_narrowed(T* to, const float* from) {
  if constexpr (sizeof(T) == 2 && kCount > 1) {
    Vector<std::uint32_t, kCount / 2> words;
    GATHEROPS_UNROLL
    for (int i = 0; i < kCount; i += 2) words.at[i / 2] = narrow_pair<T>(from[i], from[i + 1]);
    *reinterpret_cast<decltype(words)*>(to) = words;
  } else {
    Vector<T, kCount> elements;
    GATHEROPS_UNROLL
    for (int i = 0; i < kCount; ++i) elements.at[i] = narrow<T>(from[i]);
    *reinterpret_cast<decltype(elements)*>(to) = elements;
  }
}

}  // namespace gatherops::cuda
