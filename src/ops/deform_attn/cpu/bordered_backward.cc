// The backward pass of encoders, over copies of the heads that have borders of zeros. A thread with
// whole heads places each point once for all gradients. Threads that share heads make two passes,
// and cut the first by queries and the second by pixels. Each sum's order is the same either way.

#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/deform_attn/cpu/bordered_backward.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <array>
#include <vector>

#include "core/workers.h"
#include "ops/deform_attn/cpu/bordered-inl.h"
#include "ops/deform_attn/cpu/head_copies-inl.h"
#include "ops/deform_attn/cpu/point_gradients-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::deform::HWY_NAMESPACE {
namespace {

HWY_NOINLINE void dot_group(const GroupSweep<const float>& given, const float* incoming,
                            float* dots) {
  const GroupSweep<const float> sweep = given;  // A copy cannot alias `dots`.
  for (Index query = 0; query < sweep.queries(); ++query, incoming += kBorderedChannels) {
    const Index first = sweep.enter(query);
    const Pixel gradient = load_pixel(incoming);
    HWY_UNROLL(4)
    for (int i = 0; i < kBorderedGroup; ++i) {
      const Index offset = sweep.offset(first + i);
      const auto read = [&](int corner, int v) HWY_ATTR {
        return hn::Load(kFloats, sweep.pixel(offset, corner) + v * kLanes);
      };
      hn::Store(dot_corners(gradient, read), kFour, dots + kDots * (first + i));
    }
  }
}

/// Takes all of a level's `points` of each query in turn, so that no sum depends on the tiles. A
/// point that reads nothing adds to the zeros at offset 0, or with `kSkips` is passed over.
template <bool kSkips>
HWY_NOINLINE void scatter_level(const GroupSweep<float>& given, Index points,
                                const float* incoming) {
  const GroupSweep<float> sweep = given;
  for (Index query = 0; query < sweep.queries(); ++query, incoming += kBorderedChannels) {
    const Index first = sweep.enter(query);
    const Pixel gradient = load_pixel(incoming);
    for (Index lane = first; lane < first + points; ++lane) {
      const Index offset = sweep.offset(lane);
      if (kSkips && offset == 0) continue;
      HWY_UNROLL(4)
      for (int corner = 0; corner < kCorners; ++corner) {
        const Floats share = sweep.share(lane, corner);
        float* const sums = sweep.pixel(offset, corner);
        HWY_UNROLL(8)
        for (int v = 0; v < kPixelVectors; ++v) {
          float* const sum = sums + v * kLanes;
          hn::Store(hn::MulAdd(share, gradient[v], hn::Load(kFloats, sum)), kFloats, sum);
        }
      }
    }
  }
}

/// `sums` lacks the layout's first `shift` pixels.
void write_value_gradient(const HeadLayout& layout, Range pixels, const float* sums, Index shift,
                          const MutableRows& to) {
  layout.for_each_run(pixels, [&](Range run, Index start, Index /*zeros*/) HWY_ATTR {
    narrow_rows(sums + (start - shift) * kBorderedChannels, kBorderedChannels,
                to.from_row(run.begin), run.size(), pixels.end - run.begin);
  });
}

/// The gradients of a run of queries' points. With `grad_value`, the run is a whole head.
class QueriesWorker {
 public:
  QueriesWorker(const Context& context, const BackwardProblem& problem, const GatherPlan& plan,
                const HeadLayout& layout, const HeadCopies& copies,
                const ReferenceSums<float>& reference_sums, const MutableHeadRows* grad_value)
      : problem_(problem),
        plan_(plan),
        layout_(layout),
        grad_value_(grad_value),
        tile_(context, problem, &layout),
        value_(context, copies, true),
        gradients_(context, problem, tile_, reference_sums),
        incoming_(context, tile_.most_queries() * kBorderedChannels),
        sums_(context, grad_value != nullptr ? copies.head_floats() : 0) {}

  void run(Index task) {
    const Index head = plan_.head_of(task);
    const Rows grad_output = problem_.grad_output.head(head);
    const float* const copy = value_.open(head);
    const bool scatters = grad_value_ != nullptr;
    if (scatters) std::fill_n(sums_.data(), layout_.size() * kBorderedChannels, 0.0F);
    Lookahead lookahead;
    lookahead.add(grad_output);
    gradients_.add_outputs(head, lookahead);
    tile_.sweep(head, plan_.queries_of(task), lookahead, [&](Index first_query) HWY_ATTR {
      tile_.read(grad_output, first_query, incoming_.data(), kBorderedChannels);
      scatters ? tile_.place_bordered<true, true>() : tile_.place_bordered<false, true>();
      const Index sweeps =
          problem_.points / kBorderedGroup + (scatters ? std::ssize(problem_.levels) : 0);
      Index sweep = 0;
      for_each_group(problem_.levels, [&](const Level& level, Index point) HWY_ATTR {
        dot_group({tile_, level, point, copy, lookahead.share(sweep++, sweeps)}, incoming_.data(),
                  gradients_.dots());
        if (!scatters || point != level.first_point) return;
        scatter_level<false>({tile_, level, point, sums_.data(), lookahead.share(sweep++, sweeps)},
                             level.points, incoming_.data());
      });
      gradients_.write(head, first_query);
    });
    if (scatters)
      write_value_gradient(layout_, {0, problem_.pixels}, sums_.data(), 0, grad_value_->head(head));
  }

 private:
  const BackwardProblem& problem_;
  const GatherPlan& plan_;
  const HeadLayout& layout_;
  const MutableHeadRows* grad_value_;
  Tile tile_;
  OwnHead value_;
  PointGradients gradients_;
  Scratch<float> incoming_;
  Scratch<float> sums_;
};

/// The value gradient of some rows of one level.
class RowsWorker {
 public:
  RowsWorker(const Context& context, const BackwardProblem& problem, const HeadLayout& layout,
             const std::vector<LevelRows>& tasks, Index most_pixels,
             const MutableHeadRows& grad_value)
      : problem_(problem),
        layout_(layout),
        tasks_(tasks),
        grad_value_(grad_value),
        tile_(context, problem, &layout),
        incoming_(context, tile_.most_queries() * kBorderedChannels),
        sums_(context, most_pixels * kBorderedChannels) {}

  /// A border above and below the rows, and before those a place for points that read nothing.
  static Index pixels_for(const Level& level, Range rows) {
    return (rows.size() + 3) * (level.width + 1) + 3;
  }

  void run(Index index) {
    const auto [head, l, rows, cost] = tasks_[index];
    const Level& level = problem_.levels[l];
    const HeadLayout::Map& map = layout_.maps()[l];
    const Index shift = map.start + (rows.begin - 2) * map.pitch - 3;
    std::fill_n(sums_.data(), pixels_for(level, rows) * kBorderedChannels, 0.0F);
    const Rows grad_output = problem_.grad_output.head(head);
    const auto scatter = rows.size() < level.height ? scatter_level<true> : scatter_level<false>;
    tile_.select_points({level.first_point, level.first_point + level.points});
    Lookahead lookahead;
    lookahead.add(grad_output);
    tile_.sweep(head, {0, problem_.queries}, lookahead, [&](Index first_query) HWY_ATTR {
      if (!tile_.place_bordered<true, false>(rows, shift)) return;
      tile_.read(grad_output, first_query, incoming_.data(), kBorderedChannels);
      scatter({tile_, level, 0, sums_.data(), lookahead.share(0, 1)}, level.points,
              incoming_.data());
    });
    const Range pixels{level.first_pixel + rows.begin * level.width,
                       level.first_pixel + rows.end * level.width};
    write_value_gradient(layout_, pixels, sums_.data(), shift, grad_value_.head(head));
  }

 private:
  const BackwardProblem& problem_;
  const HeadLayout& layout_;
  const std::vector<LevelRows>& tasks_;
  const MutableHeadRows& grad_value_;
  Tile tile_;
  Scratch<float> incoming_;
  Scratch<float> sums_;
};

void bordered_backward(const Context& context, const BackwardProblem& problem,
                       const GatherPlan& plan) {
  const HeadLayout layout = HeadLayout::bordered(problem);
  const Gradients& wanted = problem.gradients;
  const MutableHeadRows* const at_once =
      wanted.value && wanted.of_points() && plan.parts == 1 ? &*wanted.value : nullptr;
  if (wanted.of_points()) {
    const ReferenceSums<float> reference_sums(context, problem);
    const HeadCopies copies(context, problem, plan, layout);
    run_workers<QueriesWorker>(context, plan.threads, problem.all_heads() * plan.parts, problem,
                               plan, layout, copies, reference_sums, at_once);
    reference_sums.write(context);
  }
  if (!wanted.value || at_once != nullptr) return;
  const std::vector<LevelRows> tasks = cut_levels(problem, plan.threads);
  Index most_pixels = 0;
  for (const LevelRows& task : tasks)
    most_pixels =
        std::max(most_pixels, RowsWorker::pixels_for(problem.levels[task.level], task.rows));
  run_workers<RowsWorker>(context, plan.threads, std::ssize(tasks), problem, layout, tasks,
                          most_pixels, *wanted.value);
}

}  // namespace
}  // namespace gatherops::deform::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gatherops::deform {

void deform_backward_bordered(const Context& context, const BackwardProblem& problem,
                              const Config& config) {
  GATHEROPS_DISPATCH(context.cpu_backend, bordered_backward)(context, problem,
                                                             plan_gather(problem, config, true));
}

}  // namespace gatherops::deform
#endif
