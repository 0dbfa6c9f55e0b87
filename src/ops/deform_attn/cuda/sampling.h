#pragma once

// What the forward and backward kernels share. A row is one head of one query, and belongs to a
// group of neighbouring lanes, each with 16 bytes of its channels. The group works in passes: every
// lane locates a few of the row's points, once, and all of them then read those from shared memory.

#include <bit>

#include "core/views.h"
#include "cuda/table.h"
#include "ops/deform_attn/cuda/bilinear.h"
#include "ops/deform_attn/cuda/choose.h"
#include "ops/deform_attn/cuda/level_table.h"

namespace gatherops::deform {

using namespace cuda;  // NOLINT(google-build-using-namespace)

constexpr int kThreads = 128;
constexpr int kPointsPerLane = 4;
constexpr int kCorners = 4;

/// A [B, Q, M, L, P, ...] or [B, Q, M, K, ...] tensor, seen as the former with P = K if need be.
struct PointView {
  PointView() = default;
  PointView(const std::optional<TensorView>& tensor, bool has_xy) {
    if (!tensor) return;
    const View<6> whole = has_xy ? *tensor : with_unit_axis(*tensor, tensor->rank());
    const bool by_level = tensor->rank() == (has_xy ? 6 : 5);
    view = whole;
    if (!by_level)
      view.strides = {whole.strides[1], whole.strides[2], whole.strides[3], 0,
                      whole.strides[4], whole.strides[5]};
    level_points = by_level ? static_cast<int>(tensor->shape()[4]) : 0;
  }

  /// Without a level table at hand.
  [[nodiscard]] GATHEROPS_DEVICE Index offset(Index sample, Index query, Index head,
                                              int point) const {
    const int level = level_points > 0 ? point / level_points : 0;
    return view.offset(sample, query, head, level, point - level * level_points);
  }

  View<6> view;
  int level_points = 0;
};

struct Sampling {
  Sampling(Queue& queue, const Call& call, const Config& config)
      : value(call.value),
        locations(call.locations, true),
        weights(call.weights, false),
        references(call.references),
        box_scale(call.box_scale),
        shapes(queue, call.shapes),
        starts(call.starts ? Table(queue, *call.starts) : Table()),
        point_ends(queue, {call.point_ends.data(), {std::ssize(call.point_ends)}}),
        pixels(call.value.shape()[1]),
        queries(call.locations.shape()[1]),
        heads(call.value.shape()[2]),
        channels(call.value.shape()[3]),
        rows(call.value.shape()[0] * queries * heads),
        levels(static_cast<int>(call.point_ends.size())),
        points(static_cast<int>(call.points())),
        lane_bits(std::countr_zero(static_cast<unsigned>(config["lanes"]))),
        reference_size(call.references ? static_cast<int>(call.references->shape()[3]) : 0),
        discrete(call.mode == SamplingMode::kDiscrete),
        alarm(queue.alarm()) {}

  [[nodiscard]] constexpr int lanes() const { return 1 << lane_bits; }
  [[nodiscard]] constexpr bool fused() const { return reference_size > 0; }
  [[nodiscard]] Index blocks() const { return ceil_div(rows, kThreads >> lane_bits); }

  View<4> value;
  PointView locations;
  PointView weights;
  View<4> references;  ///< With them, the two above are offsets and logits.
  double box_scale;
  Table shapes;
  Table starts;
  Table point_ends;
  Index pixels;
  Index queries;
  Index heads;
  Index channels;
  Index rows;
  int levels;
  int points;
  int lane_bits;
  int reference_size;  ///< 2 or 4, or 0 if the call is not fused.
  bool discrete;
  Alarm alarm;
};

/// The calling lane's place. Lanes past the last row still take part in the warp's operations.
struct Place {
  GATHEROPS_DEVICE explicit Place(const Sampling& s) {
    const Index row = (Index{block_index()} * kThreads + thread_index()) >> s.lane_bits;
    active = row < s.rows;
    const Index token = active ? row / s.heads : 0;
    head = active ? row - token * s.heads : 0;
    sample = token / s.queries;
    query = token - sample * s.queries;
    lane = thread_index() & (s.lanes() - 1);
  }

  [[nodiscard]] GATHEROPS_DEVICE Index offset(const PointView& tensor, int level, int point) const {
    return tensor.view.offset(sample, query, head, level, point - level * tensor.level_points);
  }

  Index sample;
  Index query;
  Index head;
  int lane;  ///< In the row's group.
  bool active;
};

struct alignas(16) LevelEntry {
  int height;  ///< Negative if the level does not lie within the value.
  int width;
  int first_pixel;
  int point_end;
};

/// One point, with its nearest corner first. A corner outside the map has pixel -1.
template <class Real>
struct Sample {
  std::array<int, kCorners> pixels{-1, -1, -1, -1};
  FromNearest<Real> x{0};
  FromNearest<Real> y{0};
  Real weight = 0;
  int level = 0;
  bool broken = false;  ///< Its level is, so its results are NaN.

  [[nodiscard]] GATHEROPS_DEVICE Real share_x(int corner) const {
    return corner % 2 == 0 ? 1 - x.distance : x.distance;
  }
  [[nodiscard]] GATHEROPS_DEVICE Real share_y(int corner) const {
    return corner / 2 == 0 ? 1 - y.distance : y.distance;
  }
};

/// Four values that move to and from shared memory together.
template <class T>
struct alignas(16) Corners {
  std::array<T, kCorners> at;
};

template <class Real>
struct SharedSamples {
  static constexpr int kSlots = kPointsPerLane * kThreads;

  static Index bytes(const Sampling& s) {
    return sizeof(SharedSamples) + s.levels * sizeof(LevelEntry);
  }
  GATHEROPS_DEVICE LevelEntry* levels() { return reinterpret_cast<LevelEntry*>(this + 1); }

  /// Of point i of a pass. Groups then read different banks.
  GATHEROPS_DEVICE static int slot(const Sampling& s, int i) {
    const int mask = s.lanes() - 1;
    return (i >> s.lane_bits) * kThreads + (thread_index() & ~mask) + (i & mask);
  }

  std::array<Corners<int>, kSlots> pixels;
  std::array<Corners<Real>, kSlots> factors;
};

/// Ends with a barrier.
GATHEROPS_DEVICE void read_levels(const Sampling& s, LevelEntry* levels) {
  for (int level = thread_index(); level < s.levels; level += kThreads) {
    const auto [height, width, first_pixel] = read_level(
        level, s.levels, s.pixels, s.starts.present(),
        [&](int of, int axis) { return s.shapes.at(of, axis); },
        [&](int of) { return s.starts.at(of); });
    if (height < 0) s.alarm.raise(Rule::kLevels);
    levels[level] = {height, width, first_pixel, static_cast<int>(s.point_ends.at(level))};
  }
  sync_block();
}

/// The first of the two pixels along an axis, and how far the point lies towards the second. In
/// double, which is exact: a gradient jumps where the pixel changes.
template <class Real>
GATHEROPS_DEVICE int first_pixel(double scaled, int size, bool discrete, Real& towards) {
  if (discrete) return static_cast<int>(std::fmin(std::fmax(scaled + 0.5, 0.0), size - 1.0));
  const double pixel = std::fmin(std::fmax(scaled - 0.5, -2.0), static_cast<double>(size));
  const double first = std::floor(pixel);
  towards = static_cast<Real>(pixel - first);
  return static_cast<int>(first);
}

/// A point's location and weight.
template <class Real>
struct Point {
  Real x = kNaN<Real>;
  Real y = 0;
  Real weight = 0;
  int level = -1;  ///< If there is no such point.
};

template <class Real>
GATHEROPS_DEVICE Point<Real> read_point(const Sampling& s, const Place& place,
                                        const LevelEntry* levels, int point) {
  if (!place.active || point >= s.points) return {};
  int level = 0;
  while (point >= levels[level].point_end) ++level;
  const View<6>& xy = s.locations.view;
  const Index at = place.offset(s.locations, level, point);
  return {load_number<Real>(xy.data, xy.dtype, at),
          load_number<Real>(xy.data, xy.dtype, at + xy.step()),
          load_number<Real>(s.weights.view.data, s.weights.view.dtype,
                            place.offset(s.weights, level, point)),
          level};
}

/// What turns a row's logits into weights.
template <class Real>
struct Softmax {
  Softmax() = default;

  /// With the other lanes of the row's group.
  GATHEROPS_DEVICE Softmax(const Sampling& s, const Place& place) : row_max(-kInfinity<Real>) {
    const auto logit = [&](int point) {
      return load_number<Real>(s.weights.view.data, s.weights.view.dtype,
                               s.weights.offset(place.sample, place.query, place.head, point));
    };
    for (int i = place.lane; i < s.points; i += s.lanes()) row_max = std::fmax(row_max, logit(i));
    row_max = max_of_lanes(row_max, s.lanes());
    for (int i = place.lane; i < s.points; i += s.lanes()) row_sum += std::exp(logit(i) - row_max);
    row_sum = sum_of_lanes(row_sum, s.lanes());
  }

  [[nodiscard]] GATHEROPS_DEVICE Real weight(Real logit) const {
    return std::exp(logit - row_max) / row_sum;
  }

  Real row_max = 0;
  Real row_sum = 0;
};

/// What part of a box's side an offset of 1 is, on a level that has points.
template <class Real>
GATHEROPS_DEVICE Real box_share(const Sampling& s, const LevelEntry* levels, int level) {
  const int points = levels[level].point_end - (level > 0 ? levels[level - 1].point_end : 0);
  return static_cast<Real>(s.box_scale) / static_cast<Real>(points);
}

/// How many pixels an offset of 1 moves a point of a fused call, along an axis of `size`.
template <class Real>
GATHEROPS_DEVICE Real pixels_per_offset(const Sampling& s, const Place& place,
                                        const LevelEntry* levels, int level, int axis, int size) {
  if (s.reference_size != 4) return 1;
  return s.references.get<Real>(place.sample, place.query, level, 2 + axis) *
         box_share<Real>(s, levels, level) * static_cast<Real>(size);
}

/// A point's x or y, in pixels from the map's edge.
template <class Real>
GATHEROPS_DEVICE double in_pixels(const Sampling& s, const Place& place, const LevelEntry* levels,
                                  int level, int axis, Real given) {
  const int size = axis == 0 ? levels[level].width : levels[level].height;
  if (!s.fused()) return static_cast<double>(given) * size;
  return static_cast<double>(s.references.get<Real>(place.sample, place.query, level, axis)) *
             size +
         static_cast<double>(given) *
             pixels_per_offset<double>(s, place, levels, level, axis, size);
}

template <class Real>
GATHEROPS_DEVICE Sample<Real> locate(const Sampling& s, const Place& place,
                                     const LevelEntry* levels, const Softmax<Real>& softmax,
                                     const Point<Real>& point) {
  Sample<Real> sample;
  if (point.level < 0) return sample;
  const LevelEntry level = levels[point.level];
  sample.level = point.level;
  sample.weight = s.fused() ? softmax.weight(point.weight) : point.weight;
  sample.broken = level.height < 0;
  if (level.height <= 0 || level.width == 0 || !std::isfinite(point.x) || !std::isfinite(point.y)) {
    return sample;
  }
  const double scaled_x = in_pixels(s, place, levels, point.level, 0, point.x);
  const double scaled_y = in_pixels(s, place, levels, point.level, 1, point.y);
  // first_pixel puts a NaN, which a reference point may bring, outside the map.
  Real right = 0;
  Real below = 0;
  const int column = first_pixel(scaled_x, level.width, s.discrete, right);
  const int row = first_pixel(scaled_y, level.height, s.discrete, below);
  sample.x = FromNearest(right);
  sample.y = FromNearest(below);
  GATHEROPS_UNROLL
  for (int corner = 0; corner < kCorners; ++corner) {
    const int x = column + sample.x.side(corner % 2);
    const int y = row + sample.y.side(corner / 2);
    if (x >= 0 && x < level.width && y >= 0 && y < level.height && (corner == 0 || !s.discrete)) {
      sample.pixels[corner] = level.first_pixel + y * level.width + x;
    }
  }
  return sample;
}

/// Locates the pass that begins at point `first`, and returns this lane's part of it.
template <class Real>
GATHEROPS_DEVICE std::array<Sample<Real>, kPointsPerLane> share_pass(const Sampling& s,
                                                                     const Place& place,
                                                                     const Softmax<Real>& softmax,
                                                                     int first,
                                                                     SharedSamples<Real>& shared) {
  std::array<Point<Real>, kPointsPerLane> points;
  GATHEROPS_UNROLL
  for (int i = 0; i < kPointsPerLane; ++i) {
    points[i] = read_point<Real>(s, place, shared.levels(), first + i * s.lanes() + place.lane);
  }
  sync_warp();  // The last pass has been read.
  std::array<Sample<Real>, kPointsPerLane> samples;
  GATHEROPS_UNROLL
  for (int i = 0; i < kPointsPerLane; ++i) {
    const Sample<Real> sample = samples[i] = locate(s, place, shared.levels(), softmax, points[i]);
    Corners<Real> factors;
    GATHEROPS_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      const Real factor = sample.weight * sample.share_x(corner) * sample.share_y(corner);
      factors.at[corner] = sample.pixels[corner] >= 0 ? factor : sample.broken ? kNaN<Real> : 0;
    }
    shared.pixels[i * kThreads + thread_index()] = {sample.pixels};
    shared.factors[i * kThreads + thread_index()] = factors;
  }
  sync_warp();
  return samples;
}

/// One lane's channels of a point's corners; zeros for a corner outside.
template <bool kAligned, class T>
GATHEROPS_DEVICE std::array<Words, kCorners> load_corners(const Sampling& s, const T* channels,
                                                          Index count, const Corners<int>& pixels) {
  std::array<Words, kCorners> packs{};
  GATHEROPS_UNROLL
  for (int corner = 0; corner < kCorners; ++corner) {
    if (pixels.at[corner] >= 0 && count > 0) {
      packs[corner] = load_pack<kAligned>(channels + pixels.at[corner] * s.value.strides[1],
                                          s.value.step(), count);
    }
  }
  return packs;
}

}  // namespace gatherops::deform
