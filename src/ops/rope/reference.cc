// The definition of rotary embedding: scalar, in double. It also serves float64 tensors.

#include <cmath>
#include <vector>

#include "core/config.h"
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

std::vector<double> read_frequencies(const RopeTableOptions& options, Index pairs) {
  if (options.inv_freq) return load_numbers(*options.inv_freq);
  std::vector<double> frequencies(pairs);
  for (Index i = 0; i < pairs; ++i) {
    frequencies[i] = std::pow(options.base, -static_cast<double>(i) / static_cast<double>(pairs));
  }
  return frequencies;
}

}  // namespace

void rope_reference(const Context& context, const Problem& problem, const Config& /*config*/) {
  parallel_for(context, useful_threads(context, 2 * problem.elements()), problem.tokens,
               [&](int /*worker*/, Index token) {
                 rotate(problem, problem.q, token);
                 if (problem.k) rotate(problem, *problem.k, token);
               });
}

// In double throughout: with float32 angles, the cosine at position 131,071 is off by 1e-3.
void rope_table_reference(const Context& context, const TableCall& call, const Config& /*config*/) {
  const MutableTensorView& table = call.table;
  const RopeTableOptions& options = call.options;
  const Index pairs = table.shape()[1] / 2;
  const std::vector<double> frequencies = read_frequencies(options, pairs);
  constexpr double kWorkOfASine = 200;
  const MutableTokenRows rows(table, 0);
  parallel_for(
      context,
      useful_threads(context, kWorkOfASine * static_cast<double>(element_count(table.shape()))),
      table.shape()[0], [&](int /*worker*/, Index position) {
        const MutableRows row = rows.token(position);
        for (Index i = 0; i < pairs; ++i) {
          const double angle = static_cast<double>(position) * frequencies[i];
          set(row, 0, i, options.scale * std::cos(angle));
          set(row, 0, pairs + i, options.scale * std::sin(angle));
        }
      });
}

}  // namespace gatherops::rotary
