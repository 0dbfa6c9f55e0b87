// The forward pass: for each query, a weighted sum of pixels, with channels in lanes.

#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/deform_attn/cpu/forward.cc"
#include <hwy/foreach_target.h>

#include <array>

#include "core/workers.h"
#include "ops/deform_attn/cpu/value-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::deform::HWY_NAMESPACE {
namespace {

template <class Pixels, class Block>
HWY_NOINLINE void sum_pixels(const Tile& tile, const Pixels pixels, const Block block, float* sums,
                             Index sums_stride, Lookahead& lookahead) {
  // Eight independent sums hide the latency of a multiply-add and fit sixteen registers.
  constexpr int kChains = std::min(kCorners, 8 / Block::kVectors);
  const Index points = tile.points_per_query();
  const Index capacity = tile.capacity();
  const std::int32_t* pixel = tile.pixels(0);
  const float* share = tile.shares(0);

  for (Index query = tile.queries(); query > 0; --query, sums += sums_stride) {
    lookahead.step();
    std::array<std::array<Floats, Block::kVectors>, kChains> chains;
    HWY_UNROLL(4)
    for (auto& chain : chains) {
      HWY_UNROLL(4)
      for (Floats& sum : chain) sum = hn::Zero(kFloats);
    }
    for (const float* const end = share + points; share != end; ++share, ++pixel) {
      HWY_UNROLL(4)
      for (int corner = 0; corner < kCorners; ++corner) {
        const auto* row = pixels.row(pixel[corner * capacity]);
        const Floats weight = hn::Set(kFloats, share[corner * capacity]);
        HWY_UNROLL(4)
        for (int v = 0; v < Block::kVectors; ++v) {
          Floats& sum = chains[corner % kChains][v];
          sum = hn::MulAdd(weight, Pixels::read(row, block, v), sum);
        }
      }
    }
    HWY_UNROLL(4)
    for (int v = 0; v < Block::kVectors; ++v) {
      Floats sum = hn::Add(chains[0][v], chains[1][v]);
      if constexpr (kChains == 4) sum = hn::Add(sum, hn::Add(chains[2][v], chains[3][v]));
      hn::Store(sum, kFloats, sums + v * kLanes);
    }
  }
}

class ForwardWorker {
 public:
  ForwardWorker(const Context& context, const Problem& problem, const GatherPlan& plan,
                const MutableHeadRows& output, const HeadCopies& copies)
      : plan_(plan),
        output_(output),
        tile_(context, problem),
        value_(context, problem, copies, plan.packed),
        sums_(context, tile_.most_queries() * value_.stride()) {}

  void run(Index task) {
    const Index head = plan_.head_of(task);
    const MutableRows output = output_.head(head);
    value_.open(head);
    Lookahead lookahead;
    lookahead.add(output);
    tile_.sweep(head, plan_.queries_of(task), lookahead, [&](Index first_query) HWY_ATTR {
      tile_.place_weighted_corners();
      value_.for_each_block([&](const auto& pixels, const auto& block) HWY_ATTR {
        sum_pixels(tile_, pixels, block, &sums_[block.first], value_.stride(), lookahead);
      });
      tile_.write(sums_.data(), value_.stride(), output, first_query);
    });
  }

 private:
  const GatherPlan& plan_;
  const MutableHeadRows& output_;
  Tile tile_;
  ValueReader value_;
  Scratch<float> sums_;  // [tile's queries, padded D]
};

void forward(const Context& context, const ForwardProblem& problem, const GatherPlan& plan) {
  const HeadLayout layout = HeadLayout::plain(problem);
  const HeadCopies copies(context, problem, plan, layout);
  run_workers<ForwardWorker>(context, plan.threads, problem.all_heads() * plan.parts, problem, plan,
                             problem.output, copies);
}

}  // namespace
}  // namespace gatherops::deform::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gatherops::deform {

void deform_packed(const Context& context, const ForwardProblem& problem, const Config& config) {
  GATHEROPS_DISPATCH(context.cpu_backend, forward)(context, problem,
                                                   plan_gather(problem, config, true));
}

void deform_in_place(const Context& context, const ForwardProblem& problem, const Config& config) {
  GATHEROPS_DISPATCH(context.cpu_backend, forward)(context, problem,
                                                   plan_gather(problem, config, false));
}

}  // namespace gatherops::deform
#endif
