// The front end of KernelMap::from_pairs.

#include "core/element.h"
#include "core/views.h"
#include "frontend/dispatcher.h"
#include "ops/sparse/map/cpu/choose.h"
#include "ops/sparse/map/cuda/choose.h"
#include "ops/sparse/map_checks.h"

namespace gatherops::sparse {
namespace {

void check_below(const Checker& check, const Context& context, const Argument& list, Index limit) {
  const std::vector<Index> values = load_indices(cuda::on_host(context, list.view));
  for (Index i = 0; i < std::ssize(values); ++i) {
    if (values[i] < 0 || values[i] >= limit) {
      check.fail(list.name, " must be at least 0 and below ", limit, ", got ", values[i],
                 " for pair ", i);
    }
  }
}

}  // namespace

KernelMap KernelMap::from_pairs(const Context& context, const TensorView& in_rows,
                                const TensorView& out_rows, const TensorView& taps,
                                const PairOptions& options) {
  Checker check("KernelMap.from_pairs");
  const std::array<Argument, 3> lists{
      {{"in_rows", in_rows}, {"out_rows", out_rows}, {"taps", taps}}};
  for (const Argument& list : lists) {
    check.index_vector(list, "[P]");
    check.shape(list, in_rows.shape(), "[P]");
  }
  check_row_count(check, "num_in", options.num_in);
  check_row_count(check, "num_out", options.num_out);
  check_kernel_size(check, options.kernel_size);
  if (check.on_gpu()) check_gpu_items(check, "pairs", in_rows.shape()[0]);
  Dispatcher dispatcher(check, context);

  const FromPairsCall call{{in_rows, out_rows, taps}, options};
  std::optional<MapData> map =
      check.on_gpu() ? dispatcher.run(kCudaFromPairs, call) : dispatcher.run(kCpuFromPairs, call);
  if (map) return MapData::wrap(std::move(*map));

  check_below(check, context, lists[0], options.num_in);
  check_below(check, context, lists[1], options.num_out);
  check_below(check, context, lists[2], element_count(options.kernel_size));
  check.fail("in_rows, out_rows and taps must not change during the call");
}

}  // namespace gatherops::sparse
