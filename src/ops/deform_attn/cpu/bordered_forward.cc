// The forward pass of encoders, over copies of the heads that have borders of zeros.

#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/deform_attn/cpu/bordered_forward.cc"
#include <hwy/foreach_target.h>

#include <array>

#include "core/workers.h"
#include "ops/deform_attn/cpu/bordered-inl.h"
#include "ops/deform_attn/cpu/head_copies-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::deform::HWY_NAMESPACE {
namespace {

/// Adds to `sums`, [queries, channels], or with `kFirst` to zeros, and writes rows `stride` apart.
template <bool kFirst>
HWY_NOINLINE void sum_group(const GroupSweep<const float>& given, const float* sums, float* to,
                            Index stride) {
  // Eight independent sums hide the latency of a multiply-add.
  constexpr int kChains = 8 / kPixelVectors;
  const GroupSweep<const float> sweep = given;  // A copy cannot alias `to`.
  for (Index query = 0; query < sweep.queries(); ++query, sums += kBorderedChannels, to += stride) {
    const Index first = sweep.enter(query);
    std::array<Pixel, kChains> chains;
    HWY_UNROLL(4)
    for (Pixel& chain : chains) {
      HWY_UNROLL(8)
      for (Floats& sum : chain) sum = hn::Zero(kFloats);
    }
    if constexpr (!kFirst) chains[0] = load_pixel(sums);
    HWY_UNROLL(4)
    for (int i = 0; i < kBorderedGroup; ++i) {
      const Index offset = sweep.offset(first + i);
      HWY_UNROLL(4)
      for (int corner = 0; corner < kCorners; ++corner) {
        const Floats share = sweep.share(first + i, corner);
        const float* const pixel = sweep.pixel(offset, corner);
        HWY_UNROLL(8)
        for (int v = 0; v < kPixelVectors; ++v) {
          Floats& sum = chains[corner % kChains][v];
          sum = hn::MulAdd(share, hn::Load(kFloats, pixel + v * kLanes), sum);
        }
      }
    }
    HWY_UNROLL(8)
    for (int v = 0; v < kPixelVectors; ++v) {
      HWY_UNROLL(4)
      for (int chain = 1; chain < kChains; ++chain)
        chains[0][v] = hn::Add(chains[0][v], chains[chain][v]);
      store(chains[0][v], to + v * kLanes);
    }
  }
}

class BorderedForwardWorker {
 public:
  BorderedForwardWorker(const Context& context, const ForwardProblem& problem,
                        const GatherPlan& plan, const HeadLayout& layout, const HeadCopies& copies)
      : problem_(problem),
        plan_(plan),
        tile_(context, problem, &layout),
        value_(context, copies, true),
        sums_(context, tile_.most_queries() * kBorderedChannels) {}

  void run(Index task) {
    const Index head = plan_.head_of(task);
    const MutableRows output = problem_.output.head(head);
    const float* const copy = value_.open(head);
    const bool is_plain = output.dtype == DType::kFloat32 && output.column_bytes == nullptr;
    Lookahead lookahead;
    lookahead.add(output);
    tile_.sweep(head, plan_.queries_of(task), lookahead, [&](Index first_query) HWY_ATTR {
      tile_.place_bordered<true, false>();
      for_each_group(problem_.levels, [&](const Level& level, Index point) HWY_ATTR {
        const bool writes = is_plain && point + kBorderedGroup == problem_.points;
        (point == 0 ? sum_group<true>
                    : sum_group<false>)({tile_, level, point, copy,
                                         lookahead.share(point / kBorderedGroup,
                                                         problem_.points / kBorderedGroup)},
                                        sums_.data(),
                                        writes ? reinterpret_cast<float*>(output.at(first_query, 0))
                                               : sums_.data(),
                                        writes ? output.row_bytes / Index{sizeof(float)}
                                               : kBorderedChannels);
      });
      if (!is_plain) tile_.write(sums_.data(), kBorderedChannels, output, first_query);
    });
  }

 private:
  const ForwardProblem& problem_;
  const GatherPlan& plan_;
  Tile tile_;
  OwnHead value_;
  Scratch<float> sums_;
};

void bordered_forward(const Context& context, const ForwardProblem& problem,
                      const GatherPlan& plan) {
  const HeadLayout layout = HeadLayout::bordered(problem);
  const HeadCopies copies(context, problem, plan, layout);
  run_workers<BorderedForwardWorker>(context, plan.threads, problem.all_heads() * plan.parts,
                                     problem, plan, layout, copies);
}

}  // namespace
}  // namespace gatherops::deform::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gatherops::deform {

void deform_bordered(const Context& context, const ForwardProblem& problem, const Config& config) {
  GATHEROPS_DISPATCH(context.cpu_backend, bordered_forward)(context, problem,
                                                            plan_gather(problem, config, true));
}

}  // namespace gatherops::deform
#endif
