// The scales of a tile's keys, for a cache that has one for each token and head.

#if defined(GATHEROPS_ATTENTION_CPU_TOKEN_SCALES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_ATTENTION_CPU_TOKEN_SCALES_INL_H
#undef GATHEROPS_ATTENTION_CPU_TOKEN_SCALES_INL_H
#else
#define GATHEROPS_ATTENTION_CPU_TOKEN_SCALES_INL_H
#endif

#include <array>
#include <optional>

#include "ops/attention/cpu/common-inl.h"
#include "simd/shuffles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::attend::HWY_NAMESPACE {

template <Index kMaxKeys>
class TileScales {
 public:
  TileScales(const Problem& problem, const Scale& scale) : problem_(problem) {
    if (scale.per_token) tensor_.emplace(*scale.per_token);
  }

  explicit operator bool() const { return tensor_.has_value(); }

  /// Finds the scales, and starts to fetch them.
  HWY_NOINLINE void open(const Sequence& sequence, Range keys, Range kv_heads) {
    if (!tensor_) return;
    count_ = keys.size();
    head_bytes_ = tensor_->head_bytes();
    locate_keys(problem_, *tensor_, sequence, keys, addresses_.data());
    for (Index key = 0; key < count_; key += 2)
      prefetch_bytes<Cache::kL2>(addresses_[key] + kv_heads.begin * head_bytes_, 1);
  }

  [[nodiscard]] HWY_INLINE float of(Index key, Index kv_head) const {
    return *reinterpret_cast<const float*>(addresses_[key] + kv_head * head_bytes_);
  }

  /// Multiplies rows of kMaxKeys scores or weights, of which each KV head has `head_rows`.
  HWY_NOINLINE void multiply_rows(Range kv_heads, Index head_rows, float* rows) const {
    Index head = kv_heads.begin;
    // Where heads adjoin, four are transposed at once.
    for (; head_bytes_ == sizeof(float) && count_ == kMaxKeys && head + 4 <= kv_heads.end;
         head += 4) {
      for (Index key = 0; key < kMaxKeys; key += kLanes) {
        const auto scales = load_columns(
            [&](Index i) { return reinterpret_cast<const float*>(addresses_[key + i]) + head; });
        HWY_UNROLL(4)
        for (Index i = 0; i < 4; ++i)
          multiply_column(scales[i], rows + i * head_rows * kMaxKeys + key, head_rows);
      }
      rows += 4 * head_rows * kMaxKeys;
    }
    for (; head < kv_heads.end; ++head, rows += head_rows * kMaxKeys) {
      std::array<float, kMaxKeys> scales;
      if (count_ < kMaxKeys) scales.fill(0);
      HWY_UNROLL(8)
      for (Index key = 0; key < count_; ++key) scales[key] = of(key, head);
      for (Index key = 0; key < count_; key += kLanes)
        multiply_column(load(&scales[key]), rows + key, head_rows);
    }
  }

  /// Multiplies the first `columns` of a row for each of `keys`, which count from the tile's first.
  HWY_NOINLINE void multiply_keys(Range keys, Index kv_head, float* rows, Index stride,
                                  Index columns) const {
    for (Index key = keys.begin; key < keys.end; ++key, rows += stride) {
      const Floats scale = hn::Set(kFloats, of(key, kv_head));
      for (Index c = 0; c < columns; c += kLanes) store(hn::Mul(load(rows + c), scale), rows + c);
    }
  }

 private:
  static HWY_INLINE void multiply_column(Floats scales, float* at, Index rows) {
    for (; rows > 0; --rows, at += kMaxKeys) store(hn::Mul(load(at), scales), at);
  }

  const Problem& problem_;
  std::optional<HeadRows> tensor_;
  std::array<const std::byte*, kMaxKeys> addresses_{};  // At KV head 0.
  Index head_bytes_ = 0;
  Index count_ = 0;
};

}  // namespace gatherops::attend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
