// In double throughout: with float32 angles, the cosine at position 131,071 is off by 1e-3.

#include <cmath>
#include <vector>

#include "core/element.h"
#include "core/parallel.h"
#include "core/token_rows.h"
#include "frontend/checker.h"
#include "gatherops/rope.h"
#include "ops/rope/call.h"

namespace gatherops {
namespace {

void check_frequencies(Checker& check, const RopeTableOptions& options, Index pairs) {
  if (options.inv_freq) {
    const Argument given{"inv_freq", *options.inv_freq};
    check.input(given);
    check.floating(given);
    check.shape(given, {pairs}, "[rotary_dim / 2]");
  } else if (!(options.base > 0) || std::isinf(options.base)) {
    check.fail("base must be positive and finite, got ", options.base);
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

void rope_table(const Context& context, const MutableTensorView& table,
                const RopeTableOptions& options) {
  Checker check("rope_table");
  check.output({"table", table});
  check.floating({"table", table});
  check.rank({"table", table}, 2, "[positions, rotary_dim]");
  if (table.shape()[1] % 2 != 0) check.fail("rotary_dim must be even, got ", table.shape()[1]);
  if (!std::isfinite(options.scale)) check.fail("scale must be finite, got ", options.scale);
  const Index pairs = table.shape()[1] / 2;
  check_frequencies(check, options, pairs);
  if (table.empty()) return;
  if (check.on_gpu()) {
    cuda::Queue queue(context, check.device());
    return rotary::cuda_table(queue, table, options);
  }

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

}  // namespace gatherops
