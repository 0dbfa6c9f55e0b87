#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "core/element.h"
#include "core/views.h"
#include "cuda/for_each.h"
#include "cuda/views.h"

namespace gatherops::cuda {

/// A small matrix of indices, from the device or from the host. One from the host travels in kernel
/// arguments, since a copy from pageable memory would wait, and could not be captured in a graph.
class Table {
 public:
  static constexpr int kInline = 16;

  Table() = default;
  /// `view` is [rows] or [rows, columns].
  Table(Queue& queue, const TensorView& view);

  [[nodiscard]] constexpr bool present() const { return present_; }

  [[nodiscard]] GATHEROPS_DEVICE Index at(int row, int column = 0) const {
    const Index element = view_.offset(row, column);
    return view_.present() ? view_.index_at(element) : values_[element];
  }

 private:
  View<2> view_;
  std::array<Index, kInline> values_{};
  bool present_ = false;
};

inline void write_values(const Queue& queue, const std::array<Index, Table::kInline>& values,
                         Index count, Index* to) {
  for_each(queue, count, [=] __device__(Index i) { to[i] = values[i]; });
}

inline Table::Table(Queue& queue, const TensorView& view) : present_(true) {
  const Index columns = view.rank() == 2 ? view.shape()[1] : 1;
  const Index count = view.shape()[0] * columns;
  if (view.device().type == DeviceType::kCuda) {
    view_ = view;
    if (view.rank() == 1) view_.strides = {view_.step(), 0};
    return;
  }
  Index* const memory = count > kInline ? queue.scratch<Index>(count) : nullptr;
  view_.data = memory;
  view_.dtype = DType::kInt64;
  view_.strides = {columns, 1};
  const std::vector<Index> values = load_indices(view);
  for (const Range part : Parts({0, count}, kInline)) {
    std::copy(values.begin() + part.begin, values.begin() + part.end, values_.begin());
    if (memory != nullptr) write_values(queue, values_, part.end - part.begin, memory + part.begin);
  }
}

}  // namespace gatherops::cuda
