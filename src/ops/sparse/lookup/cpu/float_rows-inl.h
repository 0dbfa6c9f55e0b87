// Single rows of any dtype and strides, as whole vectors of floats.

#if defined(GATHEROPS_LOOKUP_FLOAT_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_LOOKUP_FLOAT_ROWS_INL_H
#undef GATHEROPS_LOOKUP_FLOAT_ROWS_INL_H
#else
#define GATHEROPS_LOOKUP_FLOAT_ROWS_INL_H
#endif

#include "core/token_rows.h"
#include "simd/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::sparse::HWY_NAMESPACE {

using namespace simd::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

template <class Byte>
class BasicFloatRows {
 public:
  explicit BasicFloatRows(const BasicTokenRows<Byte>::View& view)
      : rows_(view),
        in_place_(rows_.dtype == DType::kFloat32 && rows_.column_bytes == nullptr &&
                  rows_.columns % kLanes == 0) {}

  /// Where the row lies, or else a copy in `stage`.
  HWY_INLINE const float* read(Index row, float* stage) const {
    if (in_place_) return reinterpret_cast<const float*>(rows_.data + row * rows_.row_bytes);
    widen_rows(rows_.from_row(row), 1, 0, stage, 0);
    return stage;
  }

  HWY_INLINE void prefetch(Index row) const {
    if (rows_.column_bytes != nullptr) return;
    prefetch_bytes(rows_.data + row * rows_.row_bytes,
                   std::min(rows_.columns * size_of(rows_.dtype), 8 * kCacheLine));
  }

  /// Where to build a row, which `finish` then takes.
  HWY_INLINE float* start(Index row, float* stage) const {
    return in_place_ ? reinterpret_cast<float*>(rows_.data + row * rows_.row_bytes) : stage;
  }

  HWY_INLINE void finish(Index row, const float* floats) const {
    if (!in_place_) narrow_rows(floats, 0, rows_.from_row(row), 1, 0);
  }

 private:
  BasicTensorRows<Byte> rows_;
  bool in_place_;
};

using FloatRows = BasicFloatRows<const std::byte>;
using MutableFloatRows = BasicFloatRows<std::byte>;

/// How many rows ahead to prefetch.
constexpr Index kTermsAhead = 12;

}  // namespace gatherops::sparse::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
