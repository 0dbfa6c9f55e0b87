// The definition of deformable attention: scalar, in double. It also serves float64 tensors.

#include <algorithm>
#include <cmath>

#include "core/config.h"
#include "core/element.h"
#include "core/parallel.h"
#include "core/scratch.h"
#include "ops/deform_attn/problem.h"

namespace gatherops::deform {
namespace {

/// One pixel's part in a sample, and how that part changes with the location.
struct Corner {
  Index pixel;
  double share;
  double share_by_x = 0;
  double share_by_y = 0;
};

/// Calls `visit` for each pixel inside the map that the location (x, y) reads.
template <class Visit>
void for_each_corner(SamplingMode mode, const Level& level, double x, double y,
                     const Visit& visit) {
  if (!std::isfinite(x) || !std::isfinite(y) || level.area() == 0) return;
  const auto width = static_cast<double>(level.width);
  const auto height = static_cast<double>(level.height);
  const auto pixel_at = [&](double column, double row) {
    return level.first_pixel + static_cast<Index>(row) * level.width + static_cast<Index>(column);
  };

  if (mode == SamplingMode::kDiscrete) {
    visit(Corner{.pixel = pixel_at(std::clamp(std::trunc(x * width + 0.5), 0.0, width - 1),
                                   std::clamp(std::trunc(y * height + 0.5), 0.0, height - 1)),
                 .share = 1});
    return;
  }

  const double pixel_x = x * width - 0.5;
  const double pixel_y = y * height - 0.5;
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

/// Calls `visit(point, level, x, y, weight)` for each point of a query.
template <class Visit>
void for_each_point(const Problem& problem, Index head, Index query, const Visit& visit) {
  const Rows locations = problem.locations.head(head);
  const Rows weights = problem.weights.head(head);
  for (const Level& level : problem.levels) {
    for (Index point = level.first_point; point < level.first_point + level.points; ++point) {
      visit(point, level, get(locations, query, 2 * point), get(locations, query, 2 * point + 1),
            get(weights, query, point));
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
      for_each_point(problem_, head, query,
                     [&](Index /*point*/, const Level& level, double x, double y, double weight) {
                       for_each_corner(problem_.mode, level, x, y, [&](const Corner& corner) {
                         for (Index c = 0; c < problem_.channels; ++c) {
                           sums_[c] += weight * corner.share * get(value, corner.pixel, c);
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
  Backward(const Context& context, const Problem& problem, const HeadRows& grad_output,
           const Gradients& gradients)
      : problem_(problem),
        grad_output_(grad_output),
        gradients_(gradients),
        value_sums_(context, gradients.value ? problem.pixels * problem.channels : 0) {}

  void run(Index head) {
    if (gradients_.value) std::fill_n(value_sums_.data(), problem_.pixels * problem_.channels, 0.0);
    for (Index query = 0; query < problem_.queries && problem_.points > 0; ++query) {
      for_each_point(problem_, head, query,
                     [&](Index point, const Level& level, double x, double y, double weight) {
                       differentiate(head, query, point, level, x, y, weight);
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
  void differentiate(Index head, Index query, Index point, const Level& level, double x, double y,
                     double weight) {
    const Rows value = problem_.value.head(head);
    const Rows grad_output = grad_output_.head(head);
    double grad_weight = 0;
    double grad_x = 0;
    double grad_y = 0;
    for_each_corner(problem_.mode, level, x, y, [&](const Corner& corner) {
      double dot = 0;
      for (Index c = 0; c < problem_.channels; ++c) {
        const double incoming = get(grad_output, query, c);
        dot += incoming * get(value, corner.pixel, c);
        if (gradients_.value) {
          value_sums_[corner.pixel * problem_.channels + c] += weight * corner.share * incoming;
        }
      }
      grad_weight += corner.share * dot;
      if (problem_.mode == SamplingMode::kBilinear) {
        grad_x += weight * corner.share_by_x * dot;
        grad_y += weight * corner.share_by_y * dot;
      }
    });
    if (gradients_.weights) set(gradients_.weights->head(head), query, point, grad_weight);
    if (gradients_.locations) {
      set(gradients_.locations->head(head), query, 2 * point, grad_x);
      set(gradients_.locations->head(head), query, 2 * point + 1, grad_y);
    }
  }

  const Problem& problem_;
  const HeadRows& grad_output_;
  const Gradients& gradients_;
  Scratch<double> value_sums_;  // [S, D]
};

}  // namespace

void deform_reference(const Context& context, const ForwardProblem& problem,
                      const Config& /*config*/) {
  run_workers<Forward>(context, useful_threads(context, problem.multiply_adds()),
                       problem.all_heads(), context, problem, problem.output);
}

void deform_backward_reference(const Context& context, const BackwardProblem& problem,
                               const Config& /*config*/) {
  run_workers<Backward>(context, useful_threads(context, problem.multiply_adds()),
                        problem.all_heads(), context, problem, problem.grad_output,
                        problem.gradients);
}

}  // namespace gatherops::deform
