// Branch and bound, one query at a time. A node is skipped if neither its box nor its lowest row
// lets it improve on the k points so far, so that even thousands of equal points cost a few leaves.
//
// A ball wants its lowest rows, and may hold far more than k. So each cloud has a tree for each of
// several stages of its rows, which grow geometrically. The search ends with the stage that fills
// the ball, having met only a small multiple of k points.

#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/points/cpu/neighbours.cc"
#include <hwy/foreach_target.h>

#include <utility>

#include "core/config.h"
#include "core/parallel.h"
#include "ops/points/cpu/leaf-inl.h"
#include "ops/points/cpu/lowest_keys.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::points::HWY_NAMESPACE {
namespace {

/// A squared distance above a row, so that one comparison ranks a point and breaks its ties.
template <class Real>
struct Rank {
  using Bits = std::make_unsigned_t<LaneRow<Real>>;
  using Key = std::conditional_t<sizeof(Real) == 4, std::uint64_t, __uint128_t>;

  static Key key(Real distance, Row row) {
    return Key{std::bit_cast<Bits>(distance)} << 32 | static_cast<std::uint32_t>(row);
  }
  /// NaN for kNoKey.
  static Real distance(Key key) { return std::bit_cast<Real>(static_cast<Bits>(key >> 32)); }
  static Row row(Key key) { return static_cast<Row>(key); }
};

template <class Real>
struct Search {
  using Key = Rank<Real>::Key;

  void nearest(const Node<Real>& node) {
    if (node.children == 0) return nearest_in(forest.leaf(node), node.count);
    const Node<Real>* const children = &forest[node.children];
    const Key left = Rank<Real>::key(children[0].box.nearest(centre), children[0].lowest_row);
    const Key right = Rank<Real>::key(children[1].box.nearest(centre), children[1].lowest_row);
    const int first = right < left ? 1 : 0;
    if (std::min(left, right) >= best.bound()) return;
    nearest(children[first]);
    if (std::max(left, right) < best.bound()) nearest(children[1 - first]);
  }

  HWY_INLINE void nearest_in(const Leaf<Real> leaf, Index count) {
    const Position<Real> to = centre;
    HWY_ALIGN std::array<Real, kWordBits> distances;
    for (const Range word : Parts({0, count}, kWordBits)) {
      const Real worst = Rank<Real>::distance(best.bound());
      const auto bound = hn::Set(kReals<Real>, std::min(kInfinite<Real>, worst));
      std::uint64_t bits = 0;
      for (Index i = 0; i < word.size(); i += kWidth<Real>) {
        const auto some = distances_at(leaf, word.begin + i, to);
        hn::Store(some, kReals<Real>, &distances[i]);
        bits |= hn::BitsFromMask(kReals<Real>, hn::Le(some, bound)) << i;
      }
      for (bits &= lowest_bits(word.size()); bits != 0; bits &= bits - 1) {
        const int i = std::countr_zero(bits);
        best.offer(Rank<Real>::key(distances[i], leaf.row(word.begin + i)));
      }
    }
  }

  /// The keys are rows alone.
  void within(const HostClouds& stages, Range rows, const Shell<Real>& shell, LeafSizes leaves) {
    for (Index stage = stages.cloud_of(rows.begin); !rows.empty() && !best.is_full(); ++stage) {
      const Range own = stages.rows_of(stage);
      within(forest[stage], shell, own.size() <= leaves.as_a_root);
      rows.begin = own.end;
    }
  }

  void within(const Node<Real>& node, const Shell<Real>& shell, bool is_in_row_order) {
    if (Rank<Real>::key(0, node.lowest_row) >= best.bound() ||
        !(node.box.nearest(centre) < shell.outer) ||
        (shell.inner > 0 && node.box.farthest(centre) < shell.inner)) {
      return;
    }
    if (node.children == 0) return within(forest.leaf(node), node.count, shell, is_in_row_order);
    const Node<Real>* const children = &forest[node.children];
    const int first = children[1].lowest_row < children[0].lowest_row ? 1 : 0;
    within(children[first], shell, false);
    within(children[1 - first], shell, false);
  }

  HWY_INLINE void within(const Leaf<Real> leaf, Index count, const Shell<Real> shell,
                         bool is_in_row_order) {
    const Position<Real> to = centre;
    const auto outer = hn::Set(kReals<Real>, shell.outer);
    const hn::RebindToSigned<hn::ScalableTag<Real>> integers;
    for (const Range word : Parts({0, count}, kWordBits)) {
      std::uint64_t bits = 0;
      for (Index i = 0; i < word.size(); i += kWidth<Real>) {
        const auto is_near = hn::Lt(distances_at(leaf, word.begin + i, to), outer);
        bits |= hn::BitsFromMask(kReals<Real>, is_near) << i;
      }
      if (bits != 0 && best.is_full()) {
        const auto bound = hn::Set(integers, Rank<Real>::row(best.bound()));
        std::uint64_t lower = 0;
        for (Index i = 0; i < word.size(); i += kWidth<Real>) {
          const auto rows =
              hn::BitCast(integers, hn::LoadU(kReals<Real>, leaf.rows + word.begin + i));
          lower |= hn::BitsFromMask(integers, hn::Lt(rows, bound)) << i;
        }
        bits &= lower;
      }
      for (bits &= lowest_bits(word.size()); bits != 0; bits &= bits - 1) {
        const Index i = word.begin + std::countr_zero(bits);
        if (shell.inner > 0 &&
            !shell.holds(squared_distance({leaf.x[i], leaf.y[i], leaf.z[i]}, to)))
          continue;
        best.offer(Rank<Real>::key(0, leaf.row(i)));
        if (is_in_row_order && best.is_full()) return;
      }
    }
  }

  const Forest<Real>& forest;
  Position<Real> centre;
  LowestKeys<Key> best;
};

template <class Real>
void search_all(const Context& context, const NeighbourCall& call, LeafSizes leaves) {
  using Key = Rank<Real>::Key;
  const HostClouds points(call.points);
  const HostClouds queries(call.queries);
  const HostClouds stages = call.ball ? points.in_stages(leaves.as_a_root, 4) : points;
  const Forest<Real> forest(context, stages, leaves);
  const Matrix rows(call.rows);
  const std::optional<Matrix> distances(call.distances);
  const Index k = call.k();
  const Index capacity = std::clamp<Index>(points.rows(), 1, k);
  const Index stride = round_up(capacity + 1, 16);
  const Index work = 256 * capacity + 4 * std::min(leaves.as_a_root, points.rows());
  const int threads =
      useful_threads(context, static_cast<double>(queries.rows()) * static_cast<double>(work));
  const Scratch<Key> keys(context, threads * stride);
  parallel_ranges(
      context, threads, queries.rows(), task_size(ceil_div(1 << 18, work)),
      [&](int worker, Range range) HWY_ATTR {
        Index cloud = queries.cloud_of(range.begin);
        for (Index query = range.begin; query < range.end; ++query) {
          while (query >= queries.rows_of(cloud).end) ++cloud;
          Search<Real> search{forest, queries.at<Real>(query), {&keys[worker * stride], capacity}};
          if (is_finite(search.centre)) {
            call.ball
                ? search.within(stages, points.rows_of(cloud), Shell<Real>(*call.ball), leaves)
                : search.nearest(forest[cloud]);
          }
          const Index found = search.best.finish();
          for (Index i = 0; i < k; ++i) {
            const Key key = i < found ? search.best[i] : Rank<Real>::key(kInfinite<Real>, -1);
            *rows.at<Index>(query, i) = Rank<Real>::row(key);
            if (distances) *distances->at<Real>(query, i) = Rank<Real>::distance(key);
          }
        }
      });
}

void search_forest(const Context& context, const NeighbourCall& call, LeafSizes leaves) {
  call.points.with_real([&]<class Real>(Real)
                            HWY_ATTR { search_all<Real>(context, call, leaves); });
}

}  // namespace
}  // namespace gatherops::points::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gatherops::points {

void neighbours_tree(const Context& context, const NeighbourCall& call, const Config& config) {
  GATHEROPS_DISPATCH(context.cpu_backend, search_forest)(
      context, call, {task_size(config["leaf"]), task_size(config["root"])});
}

/// Each cloud is one leaf.
void neighbours_brute_force(const Context& context, const NeighbourCall& call,
                            const Config& /*config*/) {
  GATHEROPS_DISPATCH(context.cpu_backend, search_forest)(context, call, {kMaxRows});
}

}  // namespace gatherops::points
#endif
