// The location and weight gradients. Both follow from four dot products a point, of the incoming
// gradient with the top left pixel and with three differences between corners. Subtracting before
// the dot product keeps a large offset common to all pixels from swamping the slopes.

#if defined(GATHEROPS_DEFORM_ATTN_CPU_POINT_GRADIENTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_DEFORM_ATTN_CPU_POINT_GRADIENTS_INL_H
#undef GATHEROPS_DEFORM_ATTN_CPU_POINT_GRADIENTS_INL_H
#else
#define GATHEROPS_DEFORM_ATTN_CPU_POINT_GRADIENTS_INL_H
#endif

#include <array>
#include <optional>

#include "ops/deform_attn/cpu/tile-inl.h"
#include "ops/deform_attn/reference_sums.h"
#include "simd/shuffles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::deform::HWY_NAMESPACE {

constexpr int kDots = 4;

/// A point's four dot products, over some vectors of channels. `read(corner, v)` loads one.
template <std::size_t kVectors, class Read>
HWY_INLINE auto dot_corners(const std::array<Floats, kVectors>& gradient, const Read& read) {
  Floats origin = hn::Zero(kFloats);
  Floats along_top = origin;
  Floats down_left = origin;
  Floats along_bottom = origin;
  HWY_UNROLL(8)
  for (std::size_t v = 0; v < kVectors; ++v) {
    const Floats top_left = in_register(read(0, v));
    const Floats bottom_left = in_register(read(2, v));
    origin = hn::MulAdd(gradient[v], top_left, origin);
    along_top = hn::MulAdd(gradient[v], hn::Sub(read(1, v), top_left), along_top);
    down_left = hn::MulAdd(gradient[v], hn::Sub(bottom_left, top_left), down_left);
    along_bottom = hn::MulAdd(gradient[v], hn::Sub(read(3, v), bottom_left), along_bottom);
  }
  return sum_each(origin, along_top, down_left, along_bottom);
}

/// Turns a tile's dot products into `grad_locations`, [point, 2], and `grad_weights`, [point].
HWY_NOINLINE inline void combine_dots(const Tile& tile, SamplingMode mode, const float* dots,
                                      float* grad_locations, float* grad_weights) {
  for (Index lane = 0; lane < tile.size(); lane += kLanes) {
    Floats origin;
    Floats along_top;
    Floats down_left;
    Floats along_bottom;
    hn::LoadInterleaved4(kFloats, dots + kDots * lane, origin, along_top, down_left, along_bottom);

    Floats sample = origin;
    Floats grad_x = hn::Zero(kFloats);
    Floats grad_y = hn::Zero(kFloats);
    if (mode == SamplingMode::kBilinear) {
      const Floats fraction_x = hn::Load(kFloats, tile.fractions_x() + lane);
      const Floats fraction_y = hn::Load(kFloats, tile.fractions_y() + lane);
      const Floats twist = hn::Sub(along_bottom, along_top);
      const Floats slope_x = hn::MulAdd(fraction_y, twist, along_top);
      const Floats slope_y = hn::MulAdd(fraction_x, twist, down_left);
      sample = hn::MulAdd(fraction_y, slope_y, hn::MulAdd(fraction_x, along_top, origin));
      const Floats weight = hn::Load(kFloats, tile.attention() + lane);
      grad_x = hn::Mul(hn::Mul(weight, slope_x), hn::Load(kFloats, tile.widths() + lane));
      grad_y = hn::Mul(hn::Mul(weight, slope_y), hn::Load(kFloats, tile.heights() + lane));
    }

    // A point that reads nothing has zero gradients, even under a NaN weight or incoming gradient.
    const auto reads = tile.reads(lane);
    hn::Store(hn::IfThenElseZero(reads, sample), kFloats, grad_weights + lane);
    hn::StoreInterleaved2(hn::IfThenElseZero(reads, grad_x), hn::IfThenElseZero(reads, grad_y),
                          kFloats, grad_locations + 2 * lane);
  }
}

HWY_NOINLINE inline void offset_gradients(const Tile& tile, const FusedPoints& fused,
                                          const float* by_location, float* by_offset) {
  for (Index lane = 0; lane < tile.size(); lane += kLanes) {
    const XY gradients =
        fused.offset_gradients(lane, load_xy(by_location, lane), load(tile.widths() + lane),
                               load(tile.heights() + lane), tile.reads(lane));
    hn::StoreInterleaved2(gradients.x, gradients.y, kFloats, by_offset + 2 * lane);
  }
}

/// Takes a tile's dot products to every gradient but the value's.
class PointGradients {
 public:
  PointGradients(const Context& context, const BackwardProblem& problem, const Tile& tile,
                 const ReferenceSums<float>& reference_sums)
      : problem_(problem),
        tile_(tile),
        reference_sums_(reference_sums),
        dots_(context, kDots * tile.capacity(), 0.0F),
        grad_locations_(context, 2 * tile.capacity(), 0.0F),
        grad_weights_(context, tile.capacity(), 0.0F),
        grad_offsets_(context, problem.references ? 2 * tile.capacity() : 0, 0.0F) {}

  /// [point, kDots]
  [[nodiscard]] float* dots() const { return dots_.data(); }

  void add_outputs(Index head, Lookahead& lookahead) const {
    const Gradients& wanted = problem_.gradients;
    if (wanted.locations) lookahead.add(wanted.locations->head(head));
    if (wanted.weights) lookahead.add(wanted.weights->head(head));
  }

  void write(Index head, Index first_query) const {
    combine_dots(tile_, problem_.mode, dots_.data(), grad_locations_.data(), grad_weights_.data());
    const auto& fused = tile_.fused();
    if (fused) {
      offset_gradients(tile_, *fused, grad_locations_.data(), grad_offsets_.data());
      fused->logit_gradients(tile_.queries(), tile_.attention(), grad_weights_.data());
      if (reference_sums_.wanted()) {
        fused->add_reference_gradients(tile_.queries(), grad_locations_.data(),
                                       reference_sums_.at(head, first_query));
      }
    }
    const Gradients& wanted = problem_.gradients;
    if (wanted.locations) {
      tile_.write((fused ? grad_offsets_ : grad_locations_).data(), 2 * problem_.points,
                  wanted.locations->head(head), first_query);
    }
    if (wanted.weights)
      tile_.write(grad_weights_.data(), problem_.points, wanted.weights->head(head), first_query);
  }

 private:
  const BackwardProblem& problem_;
  const Tile& tile_;
  const ReferenceSums<float>& reference_sums_;
  Scratch<float> dots_;
  Scratch<float> grad_locations_;
  Scratch<float> grad_weights_;
  Scratch<float> grad_offsets_;
};

}  // namespace gatherops::deform::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
