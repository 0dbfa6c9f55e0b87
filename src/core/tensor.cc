#include "gatherops/tensor.h"

#include <algorithm>

#include "core/dtype.h"
#include "core/text.h"
#include "gatherops/error.h"

namespace gatherops {

std::string_view name_of(DType dtype) noexcept { return info_of(dtype).name; }

Dims::Dims(std::span<const std::int64_t> values) : size_(static_cast<int>(values.size())) {
  if (values.size() > kMaxRank) {
    throw Error(Error::Kind::kValue,
                concat("a tensor may have at most ", kMaxRank, " axes, got ", values.size()));
  }
  std::ranges::copy(values, values_.begin());
}

Dims contiguous_strides(const Dims& shape) noexcept {
  Dims strides = shape;
  std::uint64_t stride = 1;  // May wrap: the operator then rejects the shape.
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = static_cast<std::int64_t>(stride);
    stride *= static_cast<std::uint64_t>(std::max<std::int64_t>(shape[axis], 1));
  }
  return strides;
}

}  // namespace gatherops
