// The location and weight gradients, for any shape.

#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/deform_attn/cpu/point_gradients.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <array>

#include "core/workers.h"
#include "ops/deform_attn/cpu/backward.h"
#include "ops/deform_attn/cpu/point_gradients-inl.h"
#include "ops/deform_attn/cpu/value-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::deform::HWY_NAMESPACE {
namespace {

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
      auto sums = dot_corners(gradient, [&](int corner, int v) HWY_ATTR {
        return Pixels::read(rows[corner], block, v);
      });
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

class PointGradientsWorker {
 public:
  PointGradientsWorker(const Context& context, const BackwardProblem& problem,
                       const GatherPlan& plan, const HeadCopies& copies,
                       const ReferenceSums<float>& reference_sums)
      : problem_(problem),
        plan_(plan),
        tile_(context, problem),
        value_(context, problem, copies, plan.packed),
        gradients_(context, problem, tile_, reference_sums),
        incoming_(context, tile_.most_queries() * value_.stride()),
        lost_(context, kDots * tile_.capacity()) {}

  void run(Index task) {
    const Index head = plan_.head_of(task);
    const Rows grad_output = problem_.grad_output.head(head);
    value_.open(head);
    Lookahead lookahead;
    lookahead.add(grad_output);
    gradients_.add_outputs(head, lookahead);

    tile_.sweep(head, plan_.queries_of(task), lookahead, [&](Index first_query) HWY_ATTR {
      tile_.read(grad_output, first_query, incoming_.data(), value_.stride());
      tile_.place_corners();
      Index blocks = 0;
      value_.for_each_block([&](const auto& pixels, const auto& block) HWY_ATTR {
        if (++blocks == 2) std::fill_n(lost_.data(), kDots * tile_.size(), 0.0F);
        dot_pixels(tile_, pixels, block, &incoming_[block.first], value_.stride(),
                   gradients_.dots(), lost_.data(), lookahead);
      });
      gradients_.write(head, first_query);
    });
  }

 private:
  const BackwardProblem& problem_;
  const GatherPlan& plan_;
  Tile tile_;
  ValueReader value_;
  PointGradients gradients_;
  Scratch<float> incoming_;  // [tile's queries, padded D]
  Scratch<float> lost_;
};

void run(const Context& context, const BackwardProblem& problem, const GatherPlan& plan) {
  const ReferenceSums<float> reference_sums(context, problem);
  const HeadLayout layout = HeadLayout::plain(problem);
  const HeadCopies copies(context, problem, plan, layout);
  run_workers<PointGradientsWorker>(context, plan.threads, problem.all_heads() * plan.parts,
                                    problem, plan, copies, reference_sums);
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
