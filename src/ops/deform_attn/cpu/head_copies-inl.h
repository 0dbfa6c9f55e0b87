// Dense float copies of the heads of `value`. In place, a head's pixels lie M * D elements apart,
// and use only a few of the cache's sets.

#if defined(GATHEROPS_DEFORM_ATTN_CPU_HEAD_COPIES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_DEFORM_ATTN_CPU_HEAD_COPIES_INL_H
#undef GATHEROPS_DEFORM_ATTN_CPU_HEAD_COPIES_INL_H
#else
#define GATHEROPS_DEFORM_ATTN_CPU_HEAD_COPIES_INL_H
#endif

#include <algorithm>

#include "core/parallel.h"
#include "core/scratch.h"
#include "ops/deform_attn/cpu/head_layout.h"
#include "ops/deform_attn/cpu/plan.h"
#include "simd/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::deform::HWY_NAMESPACE {

using namespace simd::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

/// If the plan shares copies, all threads make them here, together. If not, each thread's OwnHead
/// makes those that it needs.
class HeadCopies {
 public:
  HeadCopies(const Context& context, const Problem& problem, const GatherPlan& plan,
             const HeadLayout& layout)
      : problem_(problem),
        layout_(layout),
        stride_(round_up(problem.channels, kLanes)),
        shared_(plan.packed && plan.shares_heads),
        floats_(context, shared_ ? problem.all_heads() * head_floats() : 0) {
    if (!shared_) return;
    // A few pixels of all heads at a time, as those lie together.
    const Index step = task_size(256, problem.batch * problem.pixels, plan.threads);
    const Index parts = ceil_div(problem.pixels, step);
    parallel_for(context, plan.threads, problem.batch * parts, [&](int, Index task) HWY_ATTR {
      const Index first_head = task / parts * problem.heads;
      for (const Range pixels : Parts(nth_range(task % parts, step, problem.pixels), 32)) {
        for (Index head = first_head; head < first_head + problem.heads; ++head)
          copy(head, pixels, &floats_[head * head_floats()]);
      }
    });
  }

  /// D, padded to whole vectors.
  [[nodiscard]] Index stride() const { return stride_; }
  [[nodiscard]] Index head_floats() const { return layout_.size() * stride_; }
  [[nodiscard]] bool shared() const { return shared_; }

  /// Returns the shared copy, or `own` after filling it.
  const float* open(Index head, float* own) const {
    if (shared_) return &floats_[head * head_floats()];
    copy(head, {0, problem_.pixels}, own);
    return own;
  }

 private:
  void copy(Index head, Range pixels, float* to) const {
    const Rows rows = problem_.value.head(head);
    if (pixels.begin == 0) std::fill_n(to, layout_.maps().front().start * stride_, 0.0F);
    layout_.for_each_run(pixels, [&](Range run, Index start, Index zeros) HWY_ATTR {
      widen_rows(rows.from_row(run.begin), run.size(), problem_.pixels - run.begin,
                 to + start * stride_, stride_);
      std::fill_n(to + (start + run.size()) * stride_, zeros * stride_, 0.0F);
    });
  }

  const Problem& problem_;
  const HeadLayout& layout_;
  Index stride_;
  bool shared_;
  Scratch<float> floats_;
};

/// The copy of the head that a thread is working on.
class OwnHead {
 public:
  OwnHead(const Context& context, const HeadCopies& copies, bool wanted)
      : copies_(copies), floats_(context, wanted && !copies.shared() ? copies.head_floats() : 0) {}

  const float* open(Index head) {
    if (head != head_) copy_ = copies_.open(head, floats_.data());
    head_ = head;
    return copy_;
  }

 private:
  const HeadCopies& copies_;
  Scratch<float> floats_;
  Index head_ = -1;
  const float* copy_ = nullptr;
};

}  // namespace gatherops::deform::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
