// The front end of rope_table.

#include <cmath>

#include "frontend/dispatcher.h"
#include "gatherops/rope.h"
#include "ops/rope/cpu/choose.h"
#include "ops/rope/cuda/choose.h"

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
  Dispatcher dispatcher(check, context);

  if (table.empty()) return;
  const rotary::TableCall call{table, options};
  if (check.on_gpu()) return dispatcher.run(rotary::kCudaTable, call);
  dispatcher.run(rotary::kCpuTable, call);
}

}  // namespace gatherops
