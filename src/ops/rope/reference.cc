// The definition of rotary embedding: scalar, in double. It also serves float64 tensors.

#include "core/element.h"
#include "core/parallel.h"
#include "ops/rope/problem.h"

namespace gatherops::rotary {
namespace {

void rotate(const Problem& problem, const Heads& heads, Index token) {
  const Rows input = heads.input.token(token);
  const MutableRows output = heads.output.token(token);
  const Rows cos = problem.cos.token(problem.angle_row(token));
  const Rows sin = problem.sin.token(problem.angle_row(token));
  const auto [interleaved, backward, per_channel] = problem.options;

  for (Index head = 0; head < heads.input.rows(); ++head) {
    for (Index pair = 0; pair < problem.pairs; ++pair) {
      const Index first = interleaved ? 2 * pair : pair;
      const Index second = interleaved ? first + 1 : first + problem.pairs;
      const double x = get(input, head, first);
      const double y = get(input, head, second);
      const double x_from_x = get(cos, 0, per_channel ? first : pair);
      const double x_from_y = -get(sin, 0, per_channel ? first : pair);
      const double y_from_x = get(sin, 0, per_channel ? second : pair);
      const double y_from_y = get(cos, 0, per_channel ? second : pair);
      set(output, head, first, x_from_x * x + (backward ? y_from_x : x_from_y) * y);
      set(output, head, second, y_from_y * y + (backward ? x_from_y : y_from_x) * x);
    }
    if (!heads.in_place)
      copy_columns(input, output, head, {.begin = 2 * problem.pairs, .end = input.columns});
  }
}

}  // namespace

void reference(const Context& context, const Problem& problem) {
  parallel_for(context, useful_threads(context, 2 * problem.elements()), problem.tokens,
               [&](int /*worker*/, Index token) {
                 rotate(problem, problem.q, token);
                 if (problem.k) rotate(problem, *problem.k, token);
               });
}

}  // namespace gatherops::rotary
