// The definition of deformable attention: scalar, in double. It also serves float64 tensors.

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "core/config.h"
#include "core/element.h"
#include "core/scratch.h"
#include "core/workers.h"
#include "ops/deform_attn/problem.h"
#include "ops/deform_attn/reference_sums.h"

namespace gatherops::deform {
namespace {

/// One pixel's part in a sample, and how that part changes with the location.
struct Corner {
  Index pixel;
  double share;
  double share_by_x = 0;
  double share_by_y = 0;
};

struct Point {
  Index number;
  Index level;
  std::array<double, 2> at;  ///< x and y, in pixels from the map's top left edge.
  double weight;
};

/// Calls `visit` for each pixel inside the map that a point reads.
template <class Visit>
void for_each_corner(const Problem& problem, const Point& point, const Visit& visit) {
  const Level& level = problem.levels[point.level];
  const auto [x, y] = point.at;
  if (!std::isfinite(x) || !std::isfinite(y) || level.area() == 0) return;
  const auto width = static_cast<double>(level.width);
  const auto height = static_cast<double>(level.height);
  const auto pixel_at = [&](double column, double row) {
    return level.first_pixel + static_cast<Index>(row) * level.width + static_cast<Index>(column);
  };

  if (problem.mode == SamplingMode::kDiscrete) {
    visit(Corner{.pixel = pixel_at(std::clamp(std::trunc(x + 0.5), 0.0, width - 1),
                                   std::clamp(std::trunc(y + 0.5), 0.0, height - 1)),
                 .share = 1});
    return;
  }

  const double pixel_x = x - 0.5;
  const double pixel_y = y - 0.5;
  for (const bool below : {false, true}) {
    for (const bool right : {false, true}) {
      const double column = std::floor(pixel_x) + (right ? 1 : 0);
      const double row = std::floor(pixel_y) + (below ? 1 : 0);
      if (column < 0 || column >= width || row < 0 || row >= height) continue;
      const double share_x = 1 - std::abs(pixel_x - column);
      const double share_y = 1 - std::abs(pixel_y - row);
      visit(Corner{.pixel = pixel_at(column, row),
                   .share = share_x * share_y,
                   .share_by_x = (right ? width : -width) * share_y,
                   .share_by_y = (below ? height : -height) * share_x});
    }
  }
}

double side_of(const Level& level, int axis) {
  return static_cast<double>(axis == 0 ? level.width : level.height);
}

/// How many pixels an offset of 1 moves a point of a fused call.
double pixels_per_offset(const Problem& problem, const References& references, const Rows& row,
                         Index level, int axis) {
  if (!references.has_boxes()) return 1;
  return get(row, 0, references.column_of(level) + 2 + axis) *
         references.box_share(problem.levels[level]) * side_of(problem.levels[level], axis);
}

/// Calls `visit(point)` for each point of a query.
template <class Visit>
void for_each_point(const Problem& problem, Index head, Index query, const Visit& visit) {
  const Rows locations = problem.locations.head(head).from_row(query);
  const Rows weights = problem.weights.head(head).from_row(query);
  double row_max = -std::numeric_limits<double>::infinity();
  double row_sum = 0;
  if (problem.references) {
    for (Index k = 0; k < problem.points; ++k) row_max = std::max(row_max, get(weights, 0, k));
    for (Index k = 0; k < problem.points; ++k) row_sum += std::exp(get(weights, 0, k) - row_max);
  }
  for (Index l = 0; l < std::ssize(problem.levels); ++l) {
    const Level& level = problem.levels[l];
    for (Index k = level.first_point; k < level.first_point + level.points; ++k) {
      Point point{.number = k, .level = l, .at = {}, .weight = get(weights, 0, k)};
      if (problem.references) point.weight = std::exp(point.weight - row_max) / row_sum;
      for (const int axis : {0, 1}) {
        const double given = get(locations, 0, 2 * k + axis);
        if (const auto& references = problem.references) {
          const Rows row = references->rows.from(head / problem.heads, query, 0);
          point.at[axis] = get(row, 0, references->column_of(l) + axis) * side_of(level, axis) +
                           given * pixels_per_offset(problem, *references, row, l, axis);
        } else {
          // A finite location stays finite: discrete mode clamps it onto the map.
          point.at[axis] =
              (std::isfinite(given) ? std::clamp(given, -2.0, 2.0) : given) * side_of(level, axis);
        }
      }
      visit(point);
    }
  }
}

class Forward {
 public:
  Forward(const Context& context, const Problem& problem, const MutableHeadRows& output)
      : problem_(problem), output_(output), sums_(context, problem.channels) {}

  void run(Index head) {
    const Rows value = problem_.value.head(head);
    for (Index query = 0; query < problem_.queries; ++query) {
      std::fill_n(sums_.data(), problem_.channels, 0.0);
      for_each_point(problem_, head, query, [&](const Point& point) {
        for_each_corner(problem_, point, [&](const Corner& corner) {
          for (Index c = 0; c < problem_.channels; ++c) {
            sums_[c] += point.weight * corner.share * get(value, corner.pixel, c);
          }
        });
      });
      const MutableRows output = output_.head(head);
      for (Index c = 0; c < problem_.channels; ++c) set(output, query, c, sums_[c]);
    }
  }

 private:
  const Problem& problem_;
  const MutableHeadRows& output_;
  Scratch<double> sums_;  // [D]
};

class Backward {
 public:
  Backward(const Context& context, const BackwardProblem& problem,
           const ReferenceSums<double>& reference_sums)
      : problem_(problem),
        gradients_(problem.gradients),
        reference_sums_(reference_sums),
        value_sums_(context, gradients_.value ? problem.pixels * problem.channels : 0),
        by_weight_(context, problem.queries > 0 ? problem.points : 0) {}

  void run(Index head) {
    if (gradients_.value) std::fill_n(value_sums_.data(), problem_.pixels * problem_.channels, 0.0);
    for (Index query = 0; query < problem_.queries && problem_.points > 0; ++query) {
      double mean = 0;
      for_each_point(problem_, head, query, [&](const Point& point) {
        by_weight_[point.number] = differentiate(head, query, point);
        mean += point.weight * by_weight_[point.number];
      });
      if (!gradients_.weights) continue;
      for_each_point(problem_, head, query, [&](const Point& point) {
        const double gradient = by_weight_[point.number];
        set(gradients_.weights->head(head), query, point.number,
            problem_.references ? point.weight * (gradient - mean) : gradient);
      });
    }
    if (!gradients_.value) return;
    const MutableRows grad_value = gradients_.value->head(head);
    for (Index pixel = 0; pixel < problem_.pixels; ++pixel) {
      for (Index c = 0; c < problem_.channels; ++c) {
        set(grad_value, pixel, c, value_sums_[pixel * problem_.channels + c]);
      }
    }
  }

 private:
  /// Returns the gradient of the point's weight.
  double differentiate(Index head, Index query, const Point& point) {
    const Rows value = problem_.value.head(head);
    const Rows grad_output = problem_.grad_output.head(head);
    double by_weight = 0;
    std::array<double, 2> by_location{};
    bool reads = false;
    for_each_corner(problem_, point, [&](const Corner& corner) {
      double dot = 0;
      for (Index c = 0; c < problem_.channels; ++c) {
        const double incoming = get(grad_output, query, c);
        dot += incoming * get(value, corner.pixel, c);
        if (gradients_.value) {
          value_sums_[corner.pixel * problem_.channels + c] +=
              point.weight * corner.share * incoming;
        }
      }
      reads = true;
      by_weight += corner.share * dot;
      if (problem_.mode == SamplingMode::kBilinear) {
        by_location[0] += point.weight * corner.share_by_x * dot;
        by_location[1] += point.weight * corner.share_by_y * dot;
      }
    });
    for (const int axis : {0, 1}) {
      double gradient = by_location[axis];
      if (problem_.references && reads) {
        gradient = through_references(*problem_.references, head, query, point, axis, gradient);
      }
      if (gradients_.locations) {
        set(gradients_.locations->head(head), query, 2 * point.number + axis, gradient);
      }
    }
    return by_weight;
  }

  /// Adds to the gradient of the reference point, and returns that of the offset.
  [[nodiscard]] double through_references(const References& references, Index head, Index query,
                                          const Point& point, int axis, double by_location) const {
    const Level& level = problem_.levels[point.level];
    if (reference_sums_.wanted()) {
      double* const sums = reference_sums_.at(head, query) + references.column_of(point.level);
      sums[axis] += by_location;
      if (references.has_boxes()) {
        sums[2 + axis] += by_location * references.box_share(level) *
                          get(problem_.locations.head(head), query, 2 * point.number + axis);
      }
    }
    const Rows row = references.rows.from(head / problem_.heads, query, 0);
    return by_location / side_of(level, axis) *
           pixels_per_offset(problem_, references, row, point.level, axis);
  }

  const BackwardProblem& problem_;
  const Gradients& gradients_;
  const ReferenceSums<double>& reference_sums_;
  Scratch<double> value_sums_;  // [S, D]
  Scratch<double> by_weight_;   // [K]
};

}  // namespace

void deform_reference(const Context& context, const ForwardProblem& problem,
                      const Config& /*config*/) {
  run_workers<Forward>(context, useful_threads(context, problem.multiply_adds()),
                       problem.all_heads(), problem, problem.output);
}

void deform_backward_reference(const Context& context, const BackwardProblem& problem,
                               const Config& /*config*/) {
  const ReferenceSums<double> reference_sums(context, problem);
  const bool has_work = problem.points > 0 || problem.gradients.value;
  run_workers<Backward>(context, useful_threads(context, problem.multiply_adds()),
                        has_work ? problem.all_heads() : 0, problem, reference_sums);
  reference_sums.write(context);
}

}  // namespace gatherops::deform
