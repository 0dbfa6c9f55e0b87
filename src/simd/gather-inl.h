// As rows-inl.h, for rows that a list of indices picks.

#if defined(GATHEROPS_SIMD_GATHER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_SIMD_GATHER_INL_H
#undef GATHEROPS_SIMD_GATHER_INL_H
#else
#define GATHEROPS_SIMD_GATHER_INL_H
#endif

#include <cstdint>

#include "core/scratch.h"
#include "simd/bfloat16-inl.h"
#include "simd/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::simd::HWY_NAMESPACE {

constexpr Index kPicksAhead = 16;
constexpr Index kLineFloats = kCacheLine / sizeof(float);

/// Reads row order[picks[i]] for each i below `count`. Writes whole vectors, as widen_rows does.
HWY_NOINLINE inline void gather_rows(const Rows& rows, const std::int32_t* order,
                                     const std::int32_t* picks, Index count, float* to,
                                     Index to_stride) {
  with_element_type(rows.dtype, [&]<class T>(T) HWY_ATTR {
    const Rows from = rows;  // A copy cannot alias `to`.
    for (Index i = 0; i < count; ++i, to += to_stride) {
      const Index row = order[picks[i]];
      if (from.column_bytes != nullptr) {
        widen_strided_row<T>(rows, row, to);
        continue;
      }
      if (i + kPicksAhead < count) {
        prefetch_bytes(from.data + order[picks[i + kPicksAhead]] * from.row_bytes,
                       from.columns * sizeof(T));
      }
      widen_row(reinterpret_cast<const T*>(from.data + row * from.row_bytes), from.columns, to);
    }
  });
}

enum class RowForm : std::uint8_t {
  kFloat32,
  kWholeVectors,  ///< Floats that can be read to the end of their last vector.
  kPacked,        ///< Of bfloat16 rows. The floats may alias them, so read them as bytes.
};

/// Gives picked rows as float pointers: to where they lie if they have the form, or else to copies.
class RowPointers {
 public:
  /// At most `most` rows are picked at once.
  RowPointers(const Context& context, const Rows& rows, const std::int32_t* order, Index most,
              RowForm form)
      : rows_(rows),
        order_(order),
        // An odd number of cache lines spreads a column over all cache sets.
        stride_((ceil_div(rows.columns, kLineFloats) | 1) * kLineFloats),
        packed_(form == RowForm::kPacked),
        in_place_(has_form(rows, form)),
        copies_(context, in_place_ ? 0 : most * stride_) {}

  /// If not, pointers hold only until the next call of point_at.
  [[nodiscard]] bool in_place() const { return in_place_; }

  /// Later rows are only these columns of `all`, which are the rows that it was built for.
  void select_columns(const Rows& all, Range columns) {
    rows_ = all.column_range(columns.begin, columns.size());
  }

  void point_at(const std::int32_t* picks, Index count, const float** pointers) const {
    if (in_place_) {
      const Rows rows = rows_;
      const std::int32_t* const order = order_;
      for (Index i = 0; i < count; ++i) {
        pointers[i] = reinterpret_cast<const float*>(rows.data + order[picks[i]] * rows.row_bytes);
      }
    } else {
      gather_rows(rows_, order_, picks, count, copies_.data(), stride_);
      for (Index i = 0; i < count; ++i) {
        float* const copy = &copies_[i * stride_];
        if (packed_) pack_row(copy, rows_.columns, copy);
        pointers[i] = copy;
      }
    }
  }

 private:
  static bool has_form(const Rows& rows, RowForm form) {
    if (rows.column_bytes != nullptr) return false;
    if (form == RowForm::kFloat32) return rows.dtype == DType::kFloat32;
    return form == RowForm::kPacked && rows.columns % 2 == 0 && rows.row_bytes % 4 == 0 &&
           reinterpret_cast<std::uintptr_t>(rows.data) % alignof(float) == 0;
  }

  Rows rows_;
  const std::int32_t* order_;
  Index stride_;
  bool packed_;
  bool in_place_;
  Scratch<float> copies_;
};

/// Writes row order[i] for each i below `count`. Reads whole vectors.
HWY_NOINLINE inline void scatter_rows(const float* from, Index from_stride, const MutableRows& rows,
                                      const std::int32_t* order, Index count) {
  with_element_type(rows.dtype, [&]<class T>(T) HWY_ATTR {
    const MutableRows to = rows;  // A copy cannot alias what is written.
    for (Index i = 0; i < count; ++i, from += from_stride) {
      if (to.column_bytes != nullptr) {
        narrow_strided_row<T>(from, rows, order[i]);
        continue;
      }
      if (i + kPicksAhead < count) {
        prefetch_bytes(to.data + order[i + kPicksAhead] * to.row_bytes, to.columns * sizeof(T));
      }
      narrow_row(from, to.columns, reinterpret_cast<T*>(to.data + order[i] * to.row_bytes));
    }
  });
}

}  // namespace gatherops::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
