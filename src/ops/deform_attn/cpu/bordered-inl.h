// The inner loops of the bordered kernels. Each takes a tile's queries through one group of a
// level's points, and has the channels and the group unrolled.

#if defined(GATHEROPS_DEFORM_ATTN_CPU_BORDERED_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_DEFORM_ATTN_CPU_BORDERED_INL_H
#undef GATHEROPS_DEFORM_ATTN_CPU_BORDERED_INL_H
#else
#define GATHEROPS_DEFORM_ATTN_CPU_BORDERED_INL_H
#endif

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "ops/deform_attn/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::deform::HWY_NAMESPACE {

constexpr int kPixelVectors = kBorderedChannels / kLanes;
using Pixel = std::array<Floats, kPixelVectors>;

HWY_INLINE Pixel load_pixel(const float* from) {
  Pixel pixel;
  HWY_UNROLL(8)
  for (int v = 0; v < kPixelVectors; ++v) pixel[v] = hn::Load(kFloats, from + v * kLanes);
  return pixel;
}

/// One group of each query's points in a placed tile, and their corners in a copy. `Float` is const
/// or not.
template <class Float>
class GroupSweep {
 public:
  /// `first` counts within the tile's points.
  GroupSweep(const Tile& tile, const Level& level, Index first, Float* copy, Lookahead::Share ahead)
      : offsets_(tile.pixels(0)),
        shares_(tile.shares(0)),
        top_(reinterpret_cast<Byte*>(copy)),
        bottom_(top_ + ((level.width + 1) << kBorderedShift)),
        first_(first),
        queries_(tile.queries()),
        stride_(tile.points_per_query()),
        ahead_(ahead) {}

  [[nodiscard]] Index queries() const { return queries_; }

  /// Returns the lane of the query's first point, and prefetches for a later query.
  [[nodiscard]] HWY_INLINE Index enter(Index query) const {
    for (const Lookahead::Line& line : ahead_.lines) line.prefetch(ahead_.first_query + query);
    return first_ + query * stride_;
  }

  [[nodiscard]] HWY_INLINE Index offset(Index lane) const { return offsets_[lane]; }
  [[nodiscard]] HWY_INLINE Floats share(Index lane, int corner) const {
    return hn::Set(kFloats, shares_[corner * Tile::kBorderedCapacity + lane]);
  }
  [[nodiscard]] HWY_INLINE Float* pixel(Index offset, int corner) const {
    return reinterpret_cast<Float*>((corner < 2 ? top_ : bottom_) + offset) +
           corner % 2 * kBorderedChannels;
  }

 private:
  using Byte = std::conditional_t<std::is_const_v<Float>, const std::byte, std::byte>;

  const std::int32_t* offsets_;
  const float* shares_;
  Byte* top_;
  Byte* bottom_;
  Index first_;
  Index queries_;
  Index stride_;
  Lookahead::Share ahead_;
};

/// Calls `body(level, first point)` for each group of points.
template <class Body>
HWY_INLINE void for_each_group(std::span<const Level> levels, const Body& body) {
  for (const Level& level : levels) {
    for (Index point = 0; point < level.points; point += kBorderedGroup)
      body(level, level.first_point + point);
  }
}

}  // namespace gatherops::deform::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
