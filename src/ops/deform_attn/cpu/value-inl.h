// Where the gathering passes read one head of `value`: a dense float copy, or the tensor itself.
// Either way an outside corner reads zeros. A zero weight would not do: the pixel may hold NaN.

#if defined(GATHEROPS_DEFORM_ATTN_CPU_VALUE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_DEFORM_ATTN_CPU_VALUE_INL_H
#undef GATHEROPS_DEFORM_ATTN_CPU_VALUE_INL_H
#else
#define GATHEROPS_DEFORM_ATTN_CPU_VALUE_INL_H
#endif

#include <cstdint>

#include "core/scratch.h"
#include "ops/deform_attn/cpu/head_copies-inl.h"
#include "ops/deform_attn/cpu/tile-inl.h"
#include "simd/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::deform::HWY_NAMESPACE {

/// Rows padded to whole vectors, after a row of zeros that kOutside lands on.
struct PackedPixels {
  const float* first;
  Index stride;

  [[nodiscard]] HWY_INLINE const float* row(std::int32_t pixel) const {
    return first + pixel * stride;
  }
  [[nodiscard]] PackedPixels from_channel(Index channel) const {
    return {.first = first + channel, .stride = stride};
  }
  template <class Block>
  static HWY_INLINE Floats read(const float* row, const Block& /*block*/, int vector) {
    return hn::Load(kFloats, row + vector * kLanes);
  }
  template <class Block>
  HWY_INLINE void prefetch(std::int32_t pixel) const {
    prefetch_bytes(row(pixel), Block::kVectors * sizeof(Floats));
  }
};

template <class T>
struct PixelsInPlace {
  const T* first;
  Index stride;
  const T* zeros;

  [[nodiscard]] HWY_INLINE const T* row(std::int32_t pixel) const {
    // Masks, not a branch: which corners are outside is unpredictable.
    const auto outside = static_cast<std::uintptr_t>(Index{pixel} >> 63);
    const std::uintptr_t inside =
        reinterpret_cast<std::uintptr_t>(first) + pixel * stride * sizeof(T);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<const T*>((inside & ~outside) |
                                      (reinterpret_cast<std::uintptr_t>(zeros) & outside));
  }
  [[nodiscard]] PixelsInPlace from_channel(Index channel) const {
    return {.first = first + channel, .stride = stride, .zeros = zeros};
  }
  template <class Block>
  static HWY_INLINE Floats read(const T* row, const Block& block, int vector) {
    return block.load(row, vector);
  }
  /// Here a prefetch costs more than it saves.
  template <class Block>
  void prefetch(std::int32_t /*pixel*/) const {}
};

class ValueReader {
 public:
  ValueReader(const Context& context, const Problem& problem, const HeadCopies& copies, bool packed)
      : problem_(problem),
        packed_(packed),
        stride_(round_up(problem.channels, kLanes)),
        own_(context, copies, packed),
        zeros_(context, packed ? 0 : stride_, 0.0F) {}

  /// D, padded to whole vectors.
  [[nodiscard]] Index stride() const { return stride_; }

  void open(Index head) {
    in_place_ = problem_.value.head(head);
    if (packed_) copy_ = own_.open(head);
  }

  /// Calls `body(pixels, block)` for each block of channels, with `pixels` starting at the block.
  template <class Body>
  HWY_INLINE void for_each_block(const Body& body) const {
    const auto visit = [&](const auto& pixels) HWY_ATTR {
      for_each_column_block(problem_.channels, [&](const auto& block) HWY_ATTR {
        body(pixels.from_channel(block.first), block);
      });
    };
    if (packed_) {
      visit(PackedPixels{.first = copy_ + stride_, .stride = stride_});
      return;
    }
    with_element_type(in_place_.dtype, [&]<class T>(T) HWY_ATTR {
      visit(PixelsInPlace<T>{.first = reinterpret_cast<const T*>(in_place_.data),
                             .stride = in_place_.row_bytes / Index{sizeof(T)},
                             .zeros = reinterpret_cast<const T*>(zeros_.data())});
    });
  }

 private:
  const Problem& problem_;
  bool packed_;
  Index stride_;
  OwnHead own_;
  Scratch<float> zeros_;
  const float* copy_ = nullptr;
  Rows in_place_{};
};

}  // namespace gatherops::deform::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
