// Each point has a gap: its squared distance from the nearest point taken. Each node knows its
// widest gap, and a new sample skips every node that lies at least so far away.

#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/points/cpu/farthest.cc"
#include <hwy/foreach_target.h>

#include "core/config.h"
#include "core/parallel.h"
#include "ops/points/cpu/leaf-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::points::HWY_NAMESPACE {
namespace {

template <class Real>
class Sampler {
 public:
  Sampler(const Context& context, const HostClouds& points, Index leaf_size)
      : points_(points),
        forest_(context, points, {leaf_size}),
        widest_(context, forest_.size()),
        first_gap_(context, forest_.size()),
        gaps_(context, place_gaps()) {}

  void sample(Index cloud, const Matrix& rows, Index count) const {
    start(cloud);
    for (Index slot = 0; slot < count; ++slot) {
      const Candidate next = widest_[cloud];
      *rows.at<Index>(cloud, slot) = next.gap == kTaken ? -1 : next.row;
      if (next.gap == kTaken) continue;
      gaps_[next.place] = kTaken;
      update(cloud, points_.at<Real>(next.row), next.row);
    }
  }

 private:
  /// Also the gap of a point that is not finite, and of a leaf's padding.
  static constexpr Real kTaken = -1;

  struct Candidate {
    Real gap;
    Row row;
    Index place;  ///< Among the gaps.
  };

  /// Gives each leaf whole vectors of gaps, and returns their total.
  Index place_gaps() {
    Index total = 0;
    for (Index node = 0; node < forest_.size(); ++node) {
      first_gap_[node] = total;
      if (forest_[node].children == 0) total += round_up(forest_[node].count, kWidth<Real>);
    }
    return total;
  }

  void start(Index index) const {
    const Node<Real>& node = forest_[index];
    if (node.children != 0) {
      start(node.children);
      start(node.children + 1);
      return choose_child(index);
    }
    const Leaf<Real> leaf = forest_.leaf(node);
    Candidate lowest{kTaken, kMaxRows, 0};
    for (Index i = 0; i < round_up(node.count, kWidth<Real>); ++i) {
      const bool is_point = i < node.count && !std::isnan(leaf.x[i]);
      const Index place = first_gap_[index] + i;
      gaps_[place] = is_point ? kInfinite<Real> : kTaken;
      if (is_point && leaf.row(i) < lowest.row) lowest = {kInfinite<Real>, leaf.row(i), place};
    }
    widest_[index] = lowest;
  }

  void choose_child(Index index) const {
    const Candidate* const both = &widest_[forest_[index].children];
    const bool second =
        both[1].gap > both[0].gap || (both[1].gap == both[0].gap && both[1].row < both[0].row);
    widest_[index] = both[second ? 1 : 0];
  }

  void update(Index index, const Position<Real>& sample, Row row) const {
    const Node<Real>& node = forest_[index];
    if (node.children == 0) return update_leaf(index, sample);
    for (const Index child : {node.children, node.children + 1}) {
      if (forest_[child].box.nearest(sample) < widest_[child].gap || widest_[child].row == row)
        update(child, sample, row);
    }
    choose_child(index);
  }

  HWY_INLINE void update_leaf(Index index, const Position<Real> sample) const {
    const Leaf<Real> leaf = forest_.leaf(forest_[index]);
    const Index count = forest_[index].count;
    Real* const gaps = &gaps_[first_gap_[index]];
    auto widest = hn::Set(kReals<Real>, kTaken);
    for (Index i = 0; i < count; i += kWidth<Real>) {
      const auto distances = distances_at(leaf, i, sample);
      const auto before = hn::Load(kReals<Real>, gaps + i);
      const auto after = hn::IfThenElse(hn::Lt(distances, before), distances, before);
      hn::Store(after, kReals<Real>, gaps + i);
      widest = hn::Max(widest, after);
    }
    Candidate& best = widest_[index];
    // Gaps only shrink, so a candidate that has kept its gap is still the best.
    if (gaps_[best.place] == best.gap) return;
    widest = hn::MaxOfLanes(kReals<Real>, widest);
    best.gap = hn::GetLane(widest);
    best.row = kMaxRows;
    if (best.gap == kTaken) return;
    for (Index i = 0; i < count; i += kWidth<Real>) {
      std::uint64_t ties =
          hn::BitsFromMask(kReals<Real>, hn::Eq(hn::Load(kReals<Real>, gaps + i), widest));
      for (; ties != 0; ties &= ties - 1) {
        const Index tie = i + std::countr_zero(ties);
        if (leaf.row(tie) < best.row) best = {best.gap, leaf.row(tie), first_gap_[index] + tie};
      }
    }
  }

  const HostClouds& points_;
  Forest<Real> forest_;
  Scratch<Candidate> widest_;
  Scratch<Index> first_gap_;
  Scratch<Real> gaps_;
};

void sample_forest(const Context& context, const SampleCall& call, Index leaf_size) {
  const HostClouds points(call.points);
  const Matrix rows(call.rows);
  const int threads = useful_threads(context, 256.0 * static_cast<double>(points.rows()));
  call.points.with_real([&]<class Real>(Real) HWY_ATTR {
    const Sampler<Real> sampler(context, points, leaf_size);
    parallel_for(context, threads, points.count(), [&](int, Index cloud) HWY_ATTR {
      sampler.sample(cloud, rows, call.rows.shape()[1]);
    });
  });
}

}  // namespace
}  // namespace gatherops::points::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gatherops::points {

void farthest_tree(const Context& context, const SampleCall& call, const Config& config) {
  GATHEROPS_DISPATCH(context.cpu_backend, sample_forest)(context, call, task_size(config["leaf"]));
}

}  // namespace gatherops::points
#endif
