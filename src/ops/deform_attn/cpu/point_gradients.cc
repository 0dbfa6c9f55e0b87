// The location and weight gradients. Both follow from four dot products a point, of the incoming
// gradient with the top left pixel and with three differences between corners. Subtracting before
// the dot product keeps a large offset common to all pixels from swamping the slopes.

#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/deform_attn/cpu/point_gradients.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <array>

#include "core/parallel.h"
#include "ops/deform_attn/cpu/backward.h"
#include "ops/deform_attn/cpu/value-inl.h"
#include "ops/deform_attn/reference_sums.h"
#include "simd/shuffles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::deform::HWY_NAMESPACE {
namespace {

constexpr int kDots = 4;
// No more than the tile's padding.
constexpr Index kPointsAhead = std::min<Index>(8, kLanes);

/// Adds one block of channels to `dots`, [point, 4]; the first block overwrites. A wide head has
/// hundreds of blocks, so `lost` carries each sum's rounding error to the next (Kahan summation).
template <class Pixels, class Block>
HWY_NOINLINE void dot_pixels(const Tile& tile, const Pixels pixels, const Block block,
                             const float* incoming, Index incoming_stride, float* dots, float* lost,
                             Lookahead& lookahead) {
  const Index points = tile.points_per_query();
  const Index capacity = tile.capacity();
  const std::int32_t* pixel = tile.pixels(0);

  for (Index query = tile.queries(); query > 0; --query, incoming += incoming_stride) {
    lookahead.step();
    std::array<Floats, Block::kVectors> gradient;
    HWY_UNROLL(4)
    for (int v = 0; v < Block::kVectors; ++v)
      gradient[v] = hn::Load(kFloats, incoming + v * kLanes);

    for (const std::int32_t* const end = pixel + points; pixel != end;
         ++pixel, dots += kDots, lost += kDots) {
      const std::array rows{pixels.row(pixel[0]), pixels.row(pixel[capacity]),
                            pixels.row(pixel[2 * capacity]), pixels.row(pixel[3 * capacity])};
      // This loop is too long for the processor to reach later points' loads by itself.
      HWY_UNROLL(4)
      for (int corner = 0; corner < kCorners; ++corner) {
        pixels.template prefetch<Block>(pixel[corner * capacity + kPointsAhead]);
      }
      Floats origin = hn::Zero(kFloats);
      Floats along_top = origin;
      Floats down_left = origin;
      Floats along_bottom = origin;
      HWY_UNROLL(4)
      for (int v = 0; v < Block::kVectors; ++v) {
        const Floats top_left = Pixels::read(rows[0], block, v);
        const Floats top_right = Pixels::read(rows[1], block, v);
        const Floats bottom_left = Pixels::read(rows[2], block, v);
        const Floats bottom_right = Pixels::read(rows[3], block, v);
        origin = hn::MulAdd(gradient[v], top_left, origin);
        along_top = hn::MulAdd(gradient[v], hn::Sub(top_right, top_left), along_top);
        down_left = hn::MulAdd(gradient[v], hn::Sub(bottom_left, top_left), down_left);
        along_bottom = hn::MulAdd(gradient[v], hn::Sub(bottom_right, bottom_left), along_bottom);
      }
      auto sums = sum_each(origin, along_top, down_left, along_bottom);
      if (block.first > 0) {
        const auto before = hn::Load(kFour, dots);
        const auto addend = hn::Add(sums, hn::Load(kFour, lost));
        sums = hn::Add(before, addend);
        hn::Store(hn::Sub(addend, hn::Sub(sums, before)), kFour, lost);
      }
      hn::Store(sums, kFour, dots);
    }
  }
}

/// Turns a tile's dot products into `grad_locations`, [point, 2], and `grad_weights`, [point].
HWY_NOINLINE void combine_dots(const Tile& tile, SamplingMode mode, const float* dots,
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
    const auto reads = hn::RebindMask(kFloats, any_inside(tile.load_pixels(lane)));
    hn::Store(hn::IfThenElseZero(reads, sample), kFloats, grad_weights + lane);
    hn::StoreInterleaved2(hn::IfThenElseZero(reads, grad_x), hn::IfThenElseZero(reads, grad_y),
                          kFloats, grad_locations + 2 * lane);
  }
}

HWY_NOINLINE void offset_gradients(const Tile& tile, const FusedPoints& fused,
                                   const float* by_location, float* by_offset) {
  for (Index lane = 0; lane < tile.size(); lane += kLanes) {
    const XY gradients = fused.offset_gradients(
        lane, load_xy(by_location, lane), load(tile.widths() + lane), load(tile.heights() + lane),
        hn::RebindMask(kFloats, any_inside(tile.load_pixels(lane))));
    hn::StoreInterleaved2(gradients.x, gradients.y, kFloats, by_offset + 2 * lane);
  }
}

class PointGradientsWorker {
 public:
  PointGradientsWorker(const Context& context, const BackwardProblem& problem,
                       const GatherPlan& plan, const ReferenceSums<float>& reference_sums)
      : problem_(problem),
        plan_(plan),
        grad_output_(problem.grad_output),
        gradients_(problem.gradients),
        reference_sums_(reference_sums),
        tile_(context, problem),
        value_(context, problem, plan.packed),
        incoming_(context, Tile::kMaxQueries * value_.stride()),
        dots_(context, kDots * tile_.capacity(), 0.0F),
        lost_(context, kDots * tile_.capacity()),
        grad_locations_(context, 2 * tile_.capacity(), 0.0F),
        grad_weights_(context, tile_.capacity(), 0.0F),
        grad_offsets_(context, problem.references ? 2 * tile_.capacity() : 0, 0.0F) {}

  void run(Index task) {
    const Index head = plan_.head_of(task);
    const Rows grad_output = grad_output_.head(head);
    const auto rows_of = [&](const std::optional<MutableHeadRows>& gradient) {
      return gradient ? std::optional(gradient->head(head)) : std::nullopt;
    };
    const std::optional<MutableRows> locations = rows_of(gradients_.locations);
    const std::optional<MutableRows> weights = rows_of(gradients_.weights);
    value_.open(head);
    Lookahead lookahead;
    lookahead.add(grad_output);
    if (locations) lookahead.add(*locations);
    if (weights) lookahead.add(*weights);

    tile_.sweep(head, plan_.queries_of(task), lookahead, [&](Index first_query) HWY_ATTR {
      tile_.read(grad_output, first_query, incoming_.data(), value_.stride());
      tile_.place_corners();
      Index blocks = 0;
      value_.for_each_block([&](const auto& pixels, const auto& block) HWY_ATTR {
        if (++blocks == 2) std::fill_n(lost_.data(), kDots * tile_.size(), 0.0F);
        dot_pixels(tile_, pixels, block, &incoming_[block.first], value_.stride(), dots_.data(),
                   lost_.data(), lookahead);
      });
      combine_dots(tile_, problem_.mode, dots_.data(), grad_locations_.data(),
                   grad_weights_.data());
      const auto& fused = tile_.fused();
      if (fused) {
        offset_gradients(tile_, *fused, grad_locations_.data(), grad_offsets_.data());
        fused->logit_gradients(tile_.queries(), tile_.attention(), grad_weights_.data());
        if (reference_sums_.wanted()) {
          fused->add_reference_gradients(tile_.queries(), grad_locations_.data(),
                                         reference_sums_.at(head, first_query));
        }
      }
      if (locations)
        tile_.write((fused ? grad_offsets_ : grad_locations_).data(), 2 * problem_.points,
                    *locations, first_query);
      if (weights) tile_.write(grad_weights_.data(), problem_.points, *weights, first_query);
    });
  }

 private:
  const Problem& problem_;
  const GatherPlan& plan_;
  const HeadRows& grad_output_;
  const Gradients& gradients_;
  const ReferenceSums<float>& reference_sums_;
  Tile tile_;
  ValueReader value_;
  Scratch<float> incoming_;  // [tile's queries, padded D]
  Scratch<float> dots_;
  Scratch<float> lost_;
  Scratch<float> grad_locations_;
  Scratch<float> grad_weights_;
  Scratch<float> grad_offsets_;
};

void run(const Context& context, const BackwardProblem& problem, const GatherPlan& plan) {
  const ReferenceSums<float> reference_sums(context, problem);
  run_workers<PointGradientsWorker>(context, plan.threads, problem.all_heads() * plan.parts,
                                    context, problem, plan, reference_sums);
  reference_sums.write(context);
}

}  // namespace
}  // namespace gatherops::deform::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gatherops::deform {

void point_gradients(const Context& context, const BackwardProblem& problem,
                     const GatherPlan& plan) {
  GATHEROPS_DISPATCH(context.cpu_backend, run)(context, problem, plan);
}

}  // namespace gatherops::deform
#endif
