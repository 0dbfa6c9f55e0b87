// Cuts a row of any length into blocks whose size the compiler knows, so they stay in registers.

#if defined(GATHEROPS_SIMD_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_SIMD_BLOCKS_INL_H
#undef GATHEROPS_SIMD_BLOCKS_INL_H
#else
#define GATHEROPS_SIMD_BLOCKS_INL_H
#endif

#include "simd/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::simd::HWY_NAMESPACE {

template <int kCount>
struct WholeVectors {
  static constexpr int kVectors = kCount;
  Index first;  ///< The block's first column.

  template <class T>
  HWY_INLINE Floats load(const T* block, int vector) const {
    return HWY_NAMESPACE::load(block + vector * kLanes);
  }
  template <class T>
  HWY_INLINE void store(Floats values, T* block) const {
    HWY_NAMESPACE::store(values, block);
  }
};

/// The end of a row: less than a vector, loaded with zeros in the other lanes.
struct PartialVector {
  static constexpr int kVectors = 1;
  Index first;
  Index lanes;

  template <class T>
  HWY_INLINE Floats load(const T* block, int /*vector*/) const {
    return HWY_NAMESPACE::load(block, lanes);
  }
  template <class T>
  HWY_INLINE void store(Floats values, T* block) const {
    HWY_NAMESPACE::store(values, block, lanes);
  }
};

template <class Body>
HWY_INLINE void for_each_vector(Range columns, const Body& body) {
  Index first = columns.begin;
  for (; first + kLanes <= columns.end; first += kLanes) body(WholeVectors<1>{first});
  if (first < columns.end) body(PartialVector{.first = first, .lanes = columns.end - first});
}

template <class Body>
HWY_INLINE void for_each_column_block(Index columns, const Body& body) {
  Index first = 0;
  for (; first + 4 * kLanes <= columns; first += 4 * kLanes) body(WholeVectors<4>{first});
  if (first + 2 * kLanes <= columns) {
    body(WholeVectors<2>{first});
    first += 2 * kLanes;
  }
  if (first + kLanes <= columns) {
    body(WholeVectors<1>{first});
    first += kLanes;
  }
  if (first < columns) body(PartialVector{.first = first, .lanes = columns - first});
}

}  // namespace gatherops::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
