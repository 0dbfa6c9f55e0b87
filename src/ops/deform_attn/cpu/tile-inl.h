// Turns locations and weights into the four pixels that each point reads, and their weights.
// Lanes run over the points of several queries, so any point count fills the vectors.

#if defined(GATHEROPS_DEFORM_ATTN_CPU_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_DEFORM_ATTN_CPU_TILE_INL_H
#undef GATHEROPS_DEFORM_ATTN_CPU_TILE_INL_H
#else
#define GATHEROPS_DEFORM_ATTN_CPU_TILE_INL_H
#endif

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "core/scratch.h"
#include "ops/deform_attn/cpu/fused-inl.h"
#include "ops/deform_attn/cpu/head_layout.h"
#include "ops/deform_attn/cpu/lookahead.h"
#include "ops/deform_attn/cpu/plan.h"
#include "ops/deform_attn/problem.h"
#include "simd/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::deform::HWY_NAMESPACE {

using namespace simd::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

/// Top left, top right, bottom left, bottom right. Discrete mode uses the first alone.
constexpr int kCorners = 4;
/// The pixel number of a corner that reads nothing.
constexpr std::int32_t kOutside = -1;

/// Which points have a corner whose pixel number is not negative.
HWY_INLINE hn::Mask<IntTag> any_inside(const std::array<Ints, kCorners>& pixels) {
  const Ints signs = hn::And(hn::And(pixels[0], pixels[1]), hn::And(pixels[2], pixels[3]));
  return hn::Ge(signs, hn::Zero(kInts));
}

/// A position on one axis: pixel + fraction, with the fraction in [0, 1].
struct Position {
  Floats pixel;
  Floats fraction;
};

/// a * b + c with one rounding, for a product that is exact in double.
HWY_INLINE Floats fused_mul_add(Floats a, Floats b, Floats c) {
#if HWY_NATIVE_FMA
  return hn::MulAdd(a, b, c);
#else
  const hn::Repartition<double, FloatTag> doubles;
  const hn::Half<FloatTag> half;
  const auto lower = hn::MulAdd(hn::PromoteLowerTo(doubles, a), hn::PromoteLowerTo(doubles, b),
                                hn::PromoteLowerTo(doubles, c));
  const auto upper = hn::MulAdd(hn::PromoteUpperTo(doubles, a), hn::PromoteUpperTo(doubles, b),
                                hn::PromoteUpperTo(doubles, c));
  return hn::Combine(kFloats, hn::DemoteTo(half, upper), hn::DemoteTo(half, lower));
#endif
}

/// location * size - 0.5. The location gradient jumps at whole pixels, so the pixel must be the
/// one that exact arithmetic gives: a second fused step recovers what the first rounded away.
HWY_INLINE Position position_of(Floats location, Floats size) {
  const Floats minus_half = hn::Set(kFloats, -0.5F);
  const Floats pixel = hn::Floor(fused_mul_add(location, size, minus_half));
  const Floats fraction = fused_mul_add(location, size, hn::Sub(minus_half, pixel));
  const Floats borrow =
      hn::IfThenElseZero(hn::Lt(fraction, hn::Zero(kFloats)), hn::Set(kFloats, 1.0F));
  return {.pixel = hn::Sub(pixel, borrow), .fraction = hn::Add(fraction, borrow)};
}

/// reference * size + shift - 0.5, counted from the nearest pixel and with the shift's whole pixels
/// apart, so that a point on a pixel's centre also lands as in exact arithmetic.
HWY_INLINE Position position_of(Floats reference, Floats shift, Floats size) {
  const Floats minus_half = hn::Set(kFloats, -0.5F);
  const Floats one = hn::Set(kFloats, 1.0F);
  const Floats nearest = hn::Round(fused_mul_add(reference, size, hn::Add(shift, minus_half)));
  const Floats whole = hn::Round(shift);
  const Floats rest =
      hn::Add(fused_mul_add(reference, size, hn::Add(hn::Sub(whole, nearest), minus_half)),
              hn::Sub(shift, whole));
  const Floats borrow = hn::IfThenElseZero(hn::Lt(rest, hn::Zero(kFloats)), one);
  // Further out a point reads nothing. NaN fails the comparison and goes there too.
  const Floats beyond = hn::Add(size, one);
  const auto near = hn::Lt(hn::Abs(nearest), beyond);
  return {.pixel = hn::IfThenElse(near, hn::Sub(nearest, borrow), beyond),
          .fraction = hn::IfThenElseZero(near, hn::Add(rest, borrow))};
}

/// A weight times each corner's bilinear one.
HWY_INLINE std::array<Floats, kCorners> shares_of(Floats weight, Floats fraction_x,
                                                  Floats fraction_y) {
  const Floats one = hn::Set(kFloats, 1.0F);
  const Floats top = hn::Mul(weight, hn::Sub(one, fraction_y));
  const Floats bottom = hn::Mul(weight, fraction_y);
  const Floats left = hn::Sub(one, fraction_x);
  return {hn::Mul(top, left), hn::Mul(top, fraction_x), hn::Mul(bottom, left),
          hn::Mul(bottom, fraction_x)};
}

/// One vector of points, placed on their maps.
struct Cells {
  Floats fraction_x;
  Floats fraction_y;
  Ints top_left;  ///< In S. Meaningless where the corner is outside.
  Ints width;
  std::array<hn::Mask<FloatTag>, kCorners> inside;
};

/// The points of a few consecutive queries of one head, flattened to [query, point].
class Tile {
 public:
  static constexpr Index kBorderedCapacity = kBorderedPoints + kLanes;

  /// With a bordered layout, a tile holds many more points, and place_bordered places them.
  Tile(const Context& context, const Problem& problem, const HeadLayout* bordered = nullptr)
      : problem_(problem),
        bordered_(bordered),
        most_points_(bordered != nullptr ? kBorderedPoints : kPoints),
        // The row helpers overrun by up to a vector.
        capacity_(round_up(std::max(most_points_, problem.points), kLanes) + kLanes),
        floats_(context, kFloatArrays * capacity_, 0.0F),
        ints_(context, kIntArrays * capacity_, 0) {
    select_points({.begin = 0, .end = problem.points});
    if (problem.references) {
      fused_.emplace(context, problem, *problem.references, max_queries_, capacity_);
      fused_->select_points(points_);
    }
  }

  /// Restricts the tile to some of each query's points; `points` is not empty.
  void select_points(Range points) {
    if (points.begin == points_.begin && points.end == points_.end) return;
    points_ = points;
    if (fused_) fused_->select_points(points);
    const Index read = problem_.references ? problem_.points : points.size();  // For the softmax.
    max_queries_ = std::clamp<Index>(most_points_ / read, 1, most_queries());
    Index lane = 0;
    for (Index query = 0; query < max_queries_; ++query) {
      for (std::size_t l = 0; l < problem_.levels.size(); ++l) {
        const Level& level = problem_.levels[l];
        const Index start = bordered_ != nullptr ? bordered_->maps()[l].start : level.first_pixel;
        const Index end = std::min(level.first_point + level.points, points.end);
        for (Index point = std::max(level.first_point, points.begin); point < end; ++point) {
          array(kWidth)[lane] = static_cast<float>(level.width);
          array(kHeight)[lane] = static_cast<float>(level.height);
          query_numbers()[lane] = static_cast<std::int32_t>(query);
          first_pixels()[lane++] = static_cast<std::int32_t>(start);
        }
      }
    }
  }

  /// Calls `body(first_query)` with each tile of `queries` loaded in turn. `lookahead` has the
  /// rows that `body` reads or writes, and `body` should step it once for each query.
  template <class Body>
  HWY_INLINE void sweep(Index head, Range queries, Lookahead& lookahead, const Body& body) {
    const Index points = points_.size();
    const Rows locations =
        problem_.locations.head(head).column_range(2 * points_.begin, 2 * points);
    const Rows weights = problem_.weights.head(head).column_range(points_.begin, points);
    const auto is_plain = [](const Rows& rows) {
      return rows.dtype == DType::kFloat32 && rows.column_bytes == nullptr;
    };
    const bool in_place = bordered_ != nullptr && !fused_ && points % kLanes == 0 &&
                          is_plain(locations) && is_plain(weights);
    lookahead.add(locations);
    lookahead.add(fused_ ? problem_.weights.head(head) : weights);
    const Index distance = std::max(Lookahead::kQueriesAhead, max_queries_);
    lookahead.aim_at(intersect(queries, {queries.begin, queries.begin + distance}));
    for (const auto [first, end] : Parts(queries, max_queries_)) {
      lookahead.finish();
      lookahead.aim_at(intersect(queries, {first + distance, end + distance}));
      queries_ = end - first;
      source_ = {1, size(), array(kLocations), 0, array(kAttention), 0};
      if (in_place) {
        source_ = {queries_,
                   points,
                   reinterpret_cast<const float*>(locations.at(first, 0)),
                   locations.row_bytes / Index{sizeof(float)},
                   reinterpret_cast<const float*>(weights.at(first, 0)),
                   weights.row_bytes / Index{sizeof(float)}};
      } else if (fused_) {
        fused_->load_tile(head, first, queries_, points_, array(kLocations), array(kAttention));
      } else {
        widen_rows(locations.from_row(first), queries_, 0, array(kLocations), 2 * points);
        widen_rows(weights.from_row(first), queries_, 0, array(kAttention), points);
      }
      body(first);
    }
  }

  /// Reads or writes the tile's queries of another per-query tensor.
  void read(const Rows& rows, Index first_query, float* to, Index stride) const {
    widen_rows(rows.from_row(first_query), queries_, 0, to, stride);
  }
  void write(const float* from, Index stride, const MutableRows& rows, Index first_query) const {
    narrow_rows(from, stride, rows.from_row(first_query), queries_, 0);
  }

  /// Fills pixels() and shares(): a share is the attention weight times the bilinear one.
  HWY_NOINLINE void place_weighted_corners() {
    for_each_cells([&](Index lane, const Cells& cells) HWY_ATTR {
      store_pixels(lane, cells);
      const auto shares =
          shares_of(hn::Load(kFloats, attention() + lane), cells.fraction_x, cells.fraction_y);
      HWY_UNROLL(4)
      for (int corner = 0; corner < kCorners; ++corner) {
        hn::Store(hn::IfThenElseZero(cells.inside[corner], shares[corner]), kFloats,
                  array(kShares + corner) + lane);
      }
    });
  }

  /// Fills pixels(), fractions_x() and fractions_y().
  HWY_NOINLINE void place_corners() {
    for_each_cells([&](Index lane, const Cells& cells) HWY_ATTR {
      store_pixels(lane, cells);
      hn::Store(cells.fraction_x, kFloats, array(kFractionX) + lane);
      hn::Store(cells.fraction_y, kFloats, array(kFractionY) + lane);
    });
  }

  /// Fills pixels(0) with the byte offset of each point's top left corner, less `shift` pixels. It
  /// is 0 for a point with no corner in its level's `rows`. Returns whether any point has one.
  template <bool kWithShares, bool kWithFractions>
  HWY_NOINLINE bool place_bordered(Range rows = {0, kMaxRows}, Index shift = 0) {
    const Floats one = hn::Set(kFloats, 1.0F);
    const Floats minus_one = hn::Set(kFloats, -1.0F);
    const Floats first_row = hn::Set(kFloats, static_cast<float>(rows.begin - 1));
    const Floats end_row = hn::Set(kFloats, static_cast<float>(rows.end));
    const Ints shifts = hn::Set(kInts, static_cast<std::int32_t>(shift));
    // Copies, as each store below might otherwise have changed the members.
    float* const floats = floats_.data();
    std::int32_t* const offsets = pixels(0);
    Ints any = hn::Zero(kInts);
    for_each_position([&](Index lane, const Points& points) HWY_ATTR {
      const auto& [column, row, width, height, start, weight] = points;
      const auto reads = hn::And(
          hn::And(hn::Ge(column.pixel, minus_one), hn::Lt(column.pixel, width)),
          hn::And(hn::Ge(row.pixel, first_row), hn::Lt(row.pixel, hn::Min(height, end_row))));
      const Floats in_level = hn::MulAdd(row.pixel, hn::Add(width, one), column.pixel);
      const Ints pixel = hn::Add(hn::ConvertInRangeTo(kInts, hn::IfThenElseZero(reads, in_level)),
                                 hn::Sub(start, shifts));
      const Ints offset =
          hn::IfThenElseZero(hn::RebindMask(kInts, reads), hn::ShiftLeft<kBorderedShift>(pixel));
      hn::Store(offset, kInts, offsets + lane);
      any = hn::Or(any, offset);
      if constexpr (kWithShares) {
        // A point that reads nothing adds nothing, even with a weight that is not finite.
        const auto shares =
            shares_of(hn::IfThenElseZero(reads, weight), column.fraction, row.fraction);
        HWY_UNROLL(4)
        for (int corner = 0; corner < kCorners; ++corner)
          hn::Store(shares[corner], kFloats,
                    floats + (kShares + corner) * kBorderedCapacity + lane);
      }
      if constexpr (kWithFractions) {
        hn::Store(weight, kFloats, floats + kAttention * kBorderedCapacity + lane);
        hn::Store(column.fraction, kFloats, floats + kFractionX * kBorderedCapacity + lane);
        hn::Store(row.fraction, kFloats, floats + kFractionY * kBorderedCapacity + lane);
      }
    });
    return !hn::AllTrue(kInts, hn::Eq(any, hn::Zero(kInts)));
  }

  /// Which of a vector of placed points have a corner on their map.
  [[nodiscard]] HWY_INLINE hn::Mask<FloatTag> reads(Index lane) const {
    return hn::RebindMask(kFloats, bordered_ != nullptr
                                       ? hn::Gt(hn::Load(kInts, pixels(0) + lane), hn::Zero(kInts))
                                       : any_inside(load_pixels(lane)));
  }

  [[nodiscard]] Index most_queries() const { return bordered_ != nullptr ? 64 : 32; }
  [[nodiscard]] const std::optional<FusedPoints>& fused() const { return fused_; }
  [[nodiscard]] Index queries() const { return queries_; }
  [[nodiscard]] Index points_per_query() const { return points_.size(); }
  [[nodiscard]] Index size() const { return queries_ * points_.size(); }
  /// The length of each array below, a multiple of kLanes. Lanes past size() hold valid leftovers.
  [[nodiscard]] Index capacity() const { return capacity_; }

  [[nodiscard]] std::int32_t* pixels(int corner) const { return &ints_[corner * capacity_]; }
  [[nodiscard]] std::int32_t* query_numbers() const { return &ints_[(kCorners + 1) * capacity_]; }
  [[nodiscard]] const float* shares(int corner) const { return array(kShares + corner); }
  [[nodiscard]] const float* fractions_x() const { return array(kFractionX); }
  [[nodiscard]] const float* fractions_y() const { return array(kFractionY); }
  [[nodiscard]] const float* attention() const { return array(kAttention); }
  [[nodiscard]] const float* widths() const { return array(kWidth); }
  [[nodiscard]] const float* heights() const { return array(kHeight); }

  [[nodiscard]] HWY_INLINE std::array<Ints, kCorners> load_pixels(Index lane) const {
    return {hn::Load(kInts, pixels(0) + lane), hn::Load(kInts, pixels(1) + lane),
            hn::Load(kInts, pixels(2) + lane), hn::Load(kInts, pixels(3) + lane)};
  }

 private:
  /// Where the points are read: each query's in its tensors, or all as one run in the arrays.
  struct Source {
    Index runs;
    Index lanes;  ///< Of a run.
    const float* locations;
    Index location_stride;
    const float* weights;
    Index weight_stride;
  };

  /// One vector of bilinear points.
  struct Points {
    Position column;
    Position row;
    Floats width;
    Floats height;
    Ints start;  ///< Of their levels.
    Floats weight;
  };

  // Enough to spread a tile's fixed costs; more would crowd `value` out of the L1 cache.
  static constexpr Index kPoints = 128;

  static constexpr int kLocations = 0;  // Two arrays long: x and y alternate.
  static constexpr int kAttention = 2;
  static constexpr int kWidth = 3;
  static constexpr int kHeight = 4;
  static constexpr int kShares = 5;  // One array a corner.
  static constexpr int kFractionX = kShares + kCorners;
  static constexpr int kFractionY = kFractionX + 1;
  static constexpr int kFloatArrays = kFractionY + 1;
  static constexpr int kIntArrays = kCorners + 2;

  [[nodiscard]] float* array(int which) const { return &floats_[which * capacity_]; }
  [[nodiscard]] std::int32_t* first_pixels() const { return &ints_[kCorners * capacity_]; }

  template <class Body>
  HWY_INLINE void for_each_cells(const Body& body) const {
    if (problem_.mode != SamplingMode::kBilinear) {
      for (Index lane = 0, lanes = size(); lane < lanes; lane += kLanes)
        body(lane, discrete_cells(lane));
      return;
    }
    for_each_position([&](Index lane, const Points& points) HWY_ATTR {
      const auto& [column, row, width, height, start, weight] = points;
      body(lane, cells_at(lane, column, row, width, height));
    });
  }

  /// Calls `body(lane, points)` for each vector of bilinear points.
  template <class Body>
  HWY_INLINE void for_each_position(const Body& body) const {
    const Source source = source_;
    const float* const all_widths = widths();
    const float* const all_heights = heights();
    const std::int32_t* const starts = first_pixels();
    const auto sweep = [&](const auto& positions_of) HWY_ATTR {
      for (Index run = 0; run < source.runs; ++run) {
        const float* const locations = source.locations + run * source.location_stride;
        const float* const weights = source.weights + run * source.weight_stride;
        for (Index i = 0; i < source.lanes; i += kLanes) {
          const Floats width = hn::Load(kFloats, all_widths + i);
          const Floats height = hn::Load(kFloats, all_heights + i);
          const auto [column, row] = positions_of(i, load_xy(locations, i), width, height);
          body(run * source.lanes + i,
               Points{column, row, width, height, hn::Load(kInts, starts + i), load(weights + i)});
        }
      }
    };
    if (fused_) {
      const FusedPoints& fused = *fused_;
      return sweep([&](Index lane, XY reference, Floats width, Floats height) HWY_ATTR {
        const XY shift = fused.shifts(lane, width, height);
        return std::array{position_of(reference.x, shift.x, width),
                          position_of(reference.y, shift.y, height)};
      });
    }
    sweep([](Index, XY at, Floats width, Floats height) HWY_ATTR {
      // At 2 a point is outside any map. NaN fails the comparison and goes there too.
      const Floats far = hn::Set(kFloats, 2.0F);
      return std::array{position_of(hn::IfThenElse(hn::Lt(hn::Abs(at.x), far), at.x, far), width),
                        position_of(hn::IfThenElse(hn::Lt(hn::Abs(at.y), far), at.y, far), height)};
    });
  }

  [[nodiscard]] HWY_INLINE Cells cells_at(Index lane, Position column, Position row, Floats width,
                                          Floats height) const {
    const Floats one = hn::Set(kFloats, 1.0F);
    const auto left = within(column.pixel, width);
    const auto right = within(hn::Add(column.pixel, one), width);
    const auto top = within(row.pixel, height);
    const auto bottom = within(hn::Add(row.pixel, one), height);
    return {.fraction_x = column.fraction,
            .fraction_y = row.fraction,
            .top_left = pixel_number(lane, column.pixel, row.pixel, width),
            .width = hn::ConvertInRangeTo(kInts, width),
            .inside = {hn::And(top, left), hn::And(top, right), hn::And(bottom, left),
                       hn::And(bottom, right)}};
  }

  [[nodiscard]] HWY_INLINE Cells discrete_cells(Index lane) const {
    const auto [x, y] = load_xy(array(kLocations), lane);
    const auto finite = hn::And(hn::IsFinite(x), hn::IsFinite(y));
    const Floats width = hn::Load(kFloats, widths() + lane);
    const Floats height = hn::Load(kFloats, heights() + lane);
    const Floats column = nearest_pixel(hn::IfThenElseZero(finite, x), width);
    const Floats row = nearest_pixel(hn::IfThenElseZero(finite, y), height);
    const auto on_a_map = hn::And(within(column, width), within(row, height));  // It may be empty.
    const auto never = hn::MaskFalse(kFloats);
    return {.fraction_x = hn::Zero(kFloats),
            .fraction_y = hn::Zero(kFloats),
            .top_left = pixel_number(lane, column, row, width),
            .width = hn::Zero(kInts),
            .inside = {hn::And(finite, on_a_map), never, never, never}};
  }

  static HWY_INLINE Floats nearest_pixel(Floats location, Floats size) {
    const Floats one = hn::Set(kFloats, 1.0F);
    const Position position = position_of(hn::Clamp(location, hn::Zero(kFloats), one), size);
    return hn::Min(hn::Add(position.pixel, one), hn::Sub(size, one));
  }

  static HWY_INLINE hn::Mask<FloatTag> within(Floats pixel, Floats size) {
    return hn::And(hn::Ge(pixel, hn::Zero(kFloats)), hn::Lt(pixel, size));
  }

  [[nodiscard]] HWY_INLINE Ints pixel_number(Index lane, Floats column, Floats row,
                                             Floats width) const {
    const Ints in_level =
        hn::MulAdd(hn::ConvertInRangeTo(kInts, row), hn::ConvertInRangeTo(kInts, width),
                   hn::ConvertInRangeTo(kInts, column));
    return hn::Add(hn::Load(kInts, first_pixels() + lane), in_level);
  }

  HWY_INLINE void store_pixels(Index lane, const Cells& cells) const {
    const Ints one = hn::Set(kInts, 1);
    const Ints below = hn::Add(cells.top_left, cells.width);
    const std::array numbers{cells.top_left, hn::Add(cells.top_left, one), below,
                             hn::Add(below, one)};
    HWY_UNROLL(4)
    for (int corner = 0; corner < kCorners; ++corner) {
      hn::Store(hn::IfThenElse(hn::RebindMask(kInts, cells.inside[corner]), numbers[corner],
                               hn::Set(kInts, kOutside)),
                kInts, pixels(corner) + lane);
    }
  }

  const Problem& problem_;
  const HeadLayout* bordered_;
  Index most_points_;
  Index capacity_;
  Scratch<float> floats_;
  Scratch<std::int32_t> ints_;
  std::optional<FusedPoints> fused_;
  Range points_{.begin = 0, .end = 0};
  Source source_{};
  Index max_queries_ = 0;
  Index queries_ = 0;
};

}  // namespace gatherops::deform::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
