#pragma once

// Tensors as kernel arguments.

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "cuda/numbers.h"
#include "gatherops/tensor.h"

namespace gatherops::cuda {

/// A tensor's address and its last kRank strides; null for an absent tensor. A kernel is trusted to
/// write only its outputs.
template <int kRank>
struct View {
  View() = default;
  View(const TensorView& tensor) : data(const_cast<void*>(tensor.data())), dtype(tensor.dtype()) {
    for (int i = 1; i <= std::min(kRank, tensor.rank()); ++i) {
      const int axis = tensor.rank() - i;
      // The strides of an empty tensor, or of an axis of one, are arbitrary.
      strides[kRank - i] = tensor.empty() || tensor.shape()[axis] == 1 ? 0 : tensor.strides()[axis];
    }
  }
  View(const MutableTensorView& tensor) : View(TensorView(tensor)) {}
  template <class Tensor>
  View(const std::optional<Tensor>& tensor) {
    if (tensor) *this = View(*tensor);
  }

  /// Of the leading axes that are given.
  template <class... Indices>
  [[nodiscard]] GATHEROPS_DEVICE Index offset(Indices... indices) const {
    Index total = 0;
    int axis = 0;
    ((total += indices * strides[axis++]), ...);
    return total;
  }

  template <class T, class... Indices>
  [[nodiscard]] GATHEROPS_DEVICE T* at(Indices... indices) const {
    return static_cast<T*>(data) + offset(indices...);
  }

  template <class Real, class... Indices>
  [[nodiscard]] GATHEROPS_DEVICE Real get(Indices... indices) const {
    return load_number<Real>(data, dtype, offset(indices...));
  }

  template <class Real, class... Indices>
  GATHEROPS_DEVICE void set(Real value, Indices... indices) const {
    store_number(data, dtype, offset(indices...), value);
  }

  /// Of an int32 or int64 tensor.
  [[nodiscard]] GATHEROPS_DEVICE Index index_at(Index element) const {
    return dtype == DType::kInt32 ? static_cast<const std::int32_t*>(data)[element]
                                  : static_cast<const Index*>(data)[element];
  }

  template <class... Indices>
  [[nodiscard]] GATHEROPS_DEVICE Index index(Indices... indices) const {
    return index_at(offset(indices...));
  }

  [[nodiscard]] constexpr bool present() const { return data != nullptr; }
  [[nodiscard]] constexpr Index step() const { return strides[kRank - 1]; }

  void* data = nullptr;
  std::array<Index, kRank> strides{};
  DType dtype = DType::kFloat32;
};

/// The leading axes that kCount tensors share, merged wherever all of them allow.
template <int kCount>
class LeadingAxes {
 public:
  /// A null tensor has offsets of zero.
  LeadingAxes(const Dims& shape, const std::array<const TensorView*, kCount>& tensors) {
    for (int axis = shape.size() - 1; axis >= 0; --axis) {
      if (shape[axis] == 1) continue;
      Axis next{.size = shape[axis]};
      bool merges = rank_ > 0;
      for (int i = 0; i < kCount; ++i) {
        const bool has_data = tensors[i] != nullptr && !tensors[i]->empty();
        next.strides[i] = has_data ? tensors[i]->strides()[axis] : 0;
        merges = merges && next.strides[i] == axes_[rank_ - 1].strides[i] * axes_[rank_ - 1].size;
      }
      if (merges) {
        axes_[rank_ - 1].size *= next.size;
      } else {
        axes_[rank_++] = next;
      }
    }
  }

  /// Each tensor's offset at a position counted in row-major order.
  [[nodiscard]] GATHEROPS_DEVICE std::array<Index, kCount> offsets(Index flat) const {
    std::array<Index, kCount> result{};
    GATHEROPS_NO_UNROLL
    for (int axis = 0; axis < rank_; ++axis) {
      const Index outer = axis + 1 < rank_ ? flat / axes_[axis].size : 0;
      const Index along = flat - outer * axes_[axis].size;
      GATHEROPS_UNROLL
      for (int i = 0; i < kCount; ++i) result[i] += along * axes_[axis].strides[i];
      flat = outer;
    }
    return result;
  }

 private:
  struct Axis {
    Index size = 1;
    std::array<Index, kCount> strides{};
  };

  std::array<Axis, Dims::kMaxRank - 1> axes_{};  // Innermost first.
  int rank_ = 0;
};

}  // namespace gatherops::cuda
