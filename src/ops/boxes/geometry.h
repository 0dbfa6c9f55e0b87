#pragma once

// The geometry of rotated boxes, for every back end. It works in one box's own frame, so its error
// does not grow with the distance from the origin.

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/arithmetic.h"
#include "core/portable.h"

namespace gatherops::boxes {

struct Point {
  double x;
  double y;
};

/// A box on the ground plane has a height of 1, so that its volume is its area.
struct Box {
  Point centre;
  double half_length;
  double half_width;
  double cos;
  double sin;
  double z;
  double half_height;
  double volume;  ///< 0 if a size is not positive, and NaN if a number is not finite.
};

/// Which of a row's numbers make the box.
struct BoxFormat {
  bool has_seven_columns;
  bool has_height;
};

template <class Table>
GATHEROPS_PORTABLE Box box_at(const Table& table, Index row, BoxFormat format) {
  const auto number = [&](Index column) { return table.template get<double>(row, column); };
  const Index sizes = format.has_seven_columns ? 3 : 2;
  const double angle = number(2 * sizes);
  const double length = number(sizes);
  const double width = number(sizes + 1);
  const double height = format.has_height ? number(5) : 1;
  const Point centre{number(0), number(1)};
  const double z = format.has_height ? number(2) : 0;
  const bool is_finite = std::isfinite(centre.x + centre.y + z + angle + length * width * height);
  const double volume = length > 0 && width > 0 && height > 0 ? length * width * height : 0;
  return {.centre = centre,
          .half_length = length / 2,
          .half_width = width / 2,
          .cos = std::cos(angle),
          .sin = std::sin(angle),
          .z = z,
          .half_height = height / 2,
          .volume = is_finite ? volume : std::numeric_limits<double>::quiet_NaN()};
}

/// With x along the box's length.
GATHEROPS_PORTABLE Point in_frame_of(const Box& box, Point point) {
  const double x = point.x - box.centre.x;
  const double y = point.y - box.centre.y;
  return {x * box.cos + y * box.sin, y * box.cos - x * box.sin};
}

GATHEROPS_PORTABLE double clamped(double value, double bound) {
  return std::min(std::max(value, -bound), bound);
}

/// The mean of clamped(y, bound), as y runs evenly from one value to the other.
GATHEROPS_PORTABLE double mean_clamped(double from, double to, double bound) {
  const double low = std::min(from, to);
  const double high = std::max(from, to);
  const double enters = clamped(low, bound);
  const double leaves = clamped(high, bound);
  if (enters == leaves) return enters;
  const double outside = (high - leaves) - (enters - low);
  return ((leaves - enters) * (leaves + enters) / 2 + bound * outside) / (high - low);
}

/// The integral of y dx along an edge, after each of its points has moved to the nearest point of
/// `box`, in whose frame it is given.
GATHEROPS_PORTABLE double swept_area(Point from, Point to, const Box& box) {
  const double first_x = clamped(from.x, box.half_length);
  const double last_x = clamped(to.x, box.half_length);
  if (first_x == last_x) return 0;
  const double run = to.x - from.x;
  const double rise = to.y - from.y;
  const double first_y = from.y + (first_x - from.x) / run * rise;
  const double last_y = to.y + (last_x - to.x) / run * rise;
  return (last_x - first_x) * mean_clamped(first_y, last_y, box.half_width);
}

/// Green's theorem, on b's outline pressed into a. Unlike a list of the shared polygon's vertices,
/// it is continuous in every number, so shared edges and corners need no special case.
GATHEROPS_PORTABLE double shared_area(const Box& a, const Box& b) {
  const bool is_parallel = a.cos == b.cos && a.sin == b.sin;
  const double cos = is_parallel ? 1 : a.cos * b.cos + a.sin * b.sin;
  const double sin = is_parallel ? 0 : a.cos * b.sin - a.sin * b.cos;
  const auto [x, y] = in_frame_of(a, b.centre);

  // A separating axis makes the answer exactly zero.
  const double along = std::abs(cos);
  const double across = std::abs(sin);
  // NOLINTNEXTLINE(modernize-min-max-use-initializer-list): a list goes through memory on a GPU.
  const double gap = std::max(
      std::max(std::abs(x) - a.half_length - (along * b.half_length + across * b.half_width),
               std::abs(y) - a.half_width - (across * b.half_length + along * b.half_width)),
      std::max(std::abs(x * cos + y * sin) - b.half_length -
                   (along * a.half_length + across * a.half_width),
               std::abs(y * cos - x * sin) - b.half_width -
                   (across * a.half_length + along * a.half_width)));
  if (!(gap < 0)) return 0;

  const auto corner = [&, centre = Point{x, y}](double forward, double left) {
    return Point{centre.x + (forward * cos - left * sin), centre.y + (forward * sin + left * cos)};
  };
  const Point front_left = corner(b.half_length, b.half_width);
  const Point front_right = corner(b.half_length, -b.half_width);
  const Point back_right = corner(-b.half_length, -b.half_width);
  const Point back_left = corner(-b.half_length, b.half_width);
  return (swept_area(front_left, front_right, a) + swept_area(back_right, back_left, a)) +
         (swept_area(front_right, back_right, a) + swept_area(back_left, front_left, a));
}

/// Never more than either box's own volume.
GATHEROPS_PORTABLE double shared_volume(const Box& a, const Box& b) {
  if (std::isnan(a.volume + b.volume)) return a.volume + b.volume;
  const double smaller = std::min(a.volume, b.volume);
  const double height = std::min(a.half_height + b.half_height - std::abs(a.z - b.z),
                                 2 * std::min(a.half_height, b.half_height));
  if (smaller == 0 || height <= 0) return 0;
  // In the smaller box's frame, the error is small beside that box.
  const bool a_is_smaller = a.half_length * a.half_width <= b.half_length * b.half_width;
  const double area = shared_area(a_is_smaller ? a : b, a_is_smaller ? b : a);
  return std::min(std::max(area, 0.0) * height, smaller);
}

GATHEROPS_PORTABLE double iou_of(const Box& a, const Box& b) {
  const double shared = shared_volume(a, b);
  if (!(shared > 0)) return shared;
  return shared / (std::max(a.volume, b.volume) + (std::min(a.volume, b.volume) - shared));
}

GATHEROPS_PORTABLE bool holds(const Box& box, Point point, double z, double margin) {
  const auto [x, y] = in_frame_of(box, point);
  return box.half_length >= 0 && box.half_width >= 0 && std::abs(x) < box.half_length + margin &&
         std::abs(y) < box.half_width + margin && std::abs(z - box.z) <= box.half_height;
}

}  // namespace gatherops::boxes
