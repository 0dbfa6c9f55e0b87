// What fused_deform_attn adds to a tile of points: the softmax, the reference point of each point,
// and the chain rule through both.

#if defined(GATHEROPS_DEFORM_ATTN_CPU_FUSED_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_DEFORM_ATTN_CPU_FUSED_INL_H
#undef GATHEROPS_DEFORM_ATTN_CPU_FUSED_INL_H
#else
#define GATHEROPS_DEFORM_ATTN_CPU_FUSED_INL_H
#endif

#include <algorithm>
#include <cstring>
#include <limits>
#include <span>

#include "core/scratch.h"
#include "ops/deform_attn/problem.h"
#include "simd/math-inl.h"
#include "simd/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::deform::HWY_NAMESPACE {

using namespace simd::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

struct XY {
  Floats x;
  Floats y;
};

/// From an array in which x and y alternate.
HWY_INLINE XY load_xy(const float* pairs, Index lane) {
  XY both;
  hn::LoadInterleaved2(kFloats, pairs + 2 * lane, both.x, both.y);
  return both;
}

/// `combine` over `count` floats, lane by lane. Reads whole vectors.
template <class Combine>
HWY_INLINE Floats fold_row(const float* row, Index count, Floats neutral, const Combine& combine) {
  Floats result = neutral;
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) result = combine(result, load(row + i));
  if (i == count) return result;
  return combine(result, hn::IfThenElse(hn::FirstN(kFloats, count - i), load(row + i), neutral));
}

/// The same bits in every lane, which SumOfLanes does not give with AVX-512.
HWY_INLINE Floats sum_of_row(const float* row, Index count) {
  const auto add = [](Floats a, Floats b) HWY_ATTR { return hn::Add(a, b); };
  return hn::Set(kFloats, hn::ReduceSum(kFloats, fold_row(row, count, hn::Zero(kFloats), add)));
}

/// Arrays are [query, point] as in the tile. Queries are written in order, each over what the
/// whole vectors of the one before it overran.
class FusedPoints {
 public:
  /// The tile holds up to `most_queries` queries, and `capacity` points with its padding.
  FusedPoints(const Context& context, const Problem& problem, const References& references,
              Index most_queries, Index capacity)
      : problem_(problem),
        references_(references),
        capacity_(capacity),
        floats_(context, kArrays * capacity, 0.0F),
        rows_(context, most_queries * references.columns() + kLanes),
        runs_(context, problem.points) {}

  /// Cuts a query's `points` into runs that one vector each can fill.
  void select_points(Range points) {
    run_count_ = 0;
    for (Index l = 0; l < std::ssize(problem_.levels); ++l) {
      const Level& level = problem_.levels[l];
      const Range own = intersect(points, {level.first_point, level.first_point + level.points});
      for (const Range run : Parts(own, kLanes / 2)) {
        runs_[run_count_++] = {.at = 2 * (run.begin - points.begin),
                               .column = references_.column_of(l),
                               .box_share = static_cast<float>(references_.box_share(level))};
      }
    }
  }

  /// Fills the tile's `locations` with reference points, and its `weights`.
  HWY_NOINLINE void load_tile(Index head, Index first_query, Index queries, Range points,
                              float* locations, float* weights) {
    const Rows offsets = problem_.locations.head(head).from_row(first_query);
    widen_rows(offsets.column_range(2 * points.begin, 2 * points.size()), queries, 0,
               array(kOffsets), 2 * points.size());
    widen_rows(problem_.weights.head(head).from_row(first_query), queries, 0, array(kLogits),
               problem_.points);
    widen_rows(references_.rows.from(head / problem_.heads, first_query, 0), queries, 0,
               rows_.data(), references_.columns());
    spread_references(queries, points, locations);
    softmax(queries, points, weights);
  }

  /// How many pixels each point lies from its reference point.
  [[nodiscard]] HWY_INLINE XY shifts(Index lane, Floats width, Floats height) const {
    const XY offsets = load_xy(array(kOffsets), lane);
    if (!references_.has_boxes()) return offsets;
    const XY steps = load_xy(array(kSteps), lane);
    return {hn::Mul(hn::Mul(offsets.x, steps.x), width),
            hn::Mul(hn::Mul(offsets.y, steps.y), height)};
  }

  /// From the gradients of the locations, which are zero for a point that `reads` nothing.
  [[nodiscard]] HWY_INLINE XY offset_gradients(Index lane, XY by_location, Floats width,
                                               Floats height, hn::Mask<FloatTag> reads) const {
    XY gradients{hn::Div(by_location.x, width), hn::Div(by_location.y, height)};
    if (references_.has_boxes()) {
      const XY steps = load_xy(array(kSteps), lane);
      const XY offsets = load_xy(array(kOffsets), lane);
      gradients = {hn::Mul(by_location.x, steps.x), hn::Mul(by_location.y, steps.y)};
      hn::StoreInterleaved2(hn::IfThenElseZero(reads, hn::Mul(by_location.x, offsets.x)),
                            hn::IfThenElseZero(reads, hn::Mul(by_location.y, offsets.y)), kFloats,
                            array(kByStep) + 2 * lane);
    }
    return {hn::IfThenElseZero(reads, gradients.x), hn::IfThenElseZero(reads, gradients.y)};
  }

  /// Adds to `sums`, [queries, references.columns()]. Comes after offset_gradients.
  void add_reference_gradients(Index queries, const float* by_location, float* sums) const {
    const float* by_step = array(kByStep);
    for (Index query = 0; query < queries; ++query, sums += references_.columns()) {
      for (Index l = 0; l < std::ssize(problem_.levels); ++l) {
        const Level& level = problem_.levels[l];
        float* const to = sums + references_.column_of(l);
        for (Index i = 0; i < 2 * level.points; ++i) to[i % 2] += *by_location++;
        if (!references_.has_boxes()) continue;
        const auto share = static_cast<float>(references_.box_share(level));
        for (Index i = 0; i < 2 * level.points; ++i) to[2 + i % 2] += share * *by_step++;
      }
    }
  }

  /// Turns the gradients of the weights into those of the logits, in place.
  HWY_NOINLINE void logit_gradients(Index queries, const float* weights, float* gradients) const {
    const Index points = problem_.points;
    float* const products = array(kLogits);
    for (Index i = 0; i < queries * points; i += kLanes) {
      store(hn::Mul(load(weights + i), load(gradients + i)), products + i);
    }
    for (Index first = 0; first < queries * points; first += points) {
      const Floats mean = sum_of_row(products + first, points);
      for (Index i = first; i < first + points; i += kLanes) {
        store(hn::NegMulAdd(load(weights + i), mean, load(products + i)), gradients + i);
      }
    }
  }

 private:
  /// Points of one level.
  struct Run {
    Index at;      ///< Among a query's x and y.
    Index column;  ///< Of its reference point.
    float box_share;
  };

  // These three are two arrays long: x and y alternate.
  static constexpr int kOffsets = 0;
  static constexpr int kSteps = 2;  // With boxes: how far an offset of 1 moves the location.
  static constexpr int kByStep = 4;
  static constexpr int kLogits = 6;
  static constexpr int kPowers = 7;
  static constexpr int kArrays = 8;

  [[nodiscard]] float* array(int which) const { return &floats_[which * capacity_]; }

  static HWY_INLINE Floats repeat_pair(const float* pair) {
    double both = 0;
    std::memcpy(&both, pair, sizeof(both));
    return hn::BitCast(kFloats, hn::Set(hn::Repartition<double, FloatTag>(), both));
  }

  HWY_INLINE void spread_references(Index queries, Range points, float* locations) const {
    const std::span<const Run> runs(runs_.data(), run_count_);
    const Index columns = references_.columns();
    const Index stride = 2 * points.size();
    const float* row = rows_.data();
    for (Index query = 0; query < queries; ++query, row += columns, locations += stride) {
      for (const Run& run : runs) store(repeat_pair(row + run.column), locations + run.at);
    }
    if (!references_.has_boxes()) return;
    row = rows_.data();
    float* steps = array(kSteps);
    for (Index query = 0; query < queries; ++query, row += columns, steps += stride) {
      for (const Run& run : runs) {
        const Floats sides = repeat_pair(row + run.column + 2);
        store(hn::Mul(sides, hn::Set(kFloats, run.box_share)), steps + run.at);
      }
    }
  }

  /// Over all of a query's points; `weights` gets those in `points`.
  HWY_INLINE void softmax(Index queries, Range points, float* weights) const {
    const Index all = problem_.points;
    const float* const logits = array(kLogits);
    float* const powers = array(kPowers);
    const Floats lowest = hn::Set(kFloats, -std::numeric_limits<float>::infinity());
    const auto larger = [](Floats a, Floats b) HWY_ATTR { return hn::Max(a, b); };
    for (Index first = 0; first < queries * all; first += all) {
      const Floats row_max = hn::MaxOfLanes(kFloats, fold_row(logits + first, all, lowest, larger));
      for (Index i = first; i < first + all; i += kLanes) {
        store(hn::Sub(load(logits + i), row_max), powers + i);
      }
    }
    for (Index i = 0; i < queries * all; i += kLanes) {
      store(exp_of_nonpositive(load(powers + i)), powers + i);
    }
    for (Index first = 0; first < queries * all; first += all, weights += points.size()) {
      const Floats row_sum = sum_of_row(powers + first, all);
      for (Index i = 0; i < points.size(); i += kLanes) {
        store(hn::Div(load(powers + first + points.begin + i), row_sum), weights + i);
      }
    }
  }

  const Problem& problem_;
  const References& references_;
  Index capacity_;
  Scratch<float> floats_;
  Scratch<float> rows_;  // The reference points of the tile's queries.
  Scratch<Run> runs_;
  Index run_count_ = 0;
};

}  // namespace gatherops::deform::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
