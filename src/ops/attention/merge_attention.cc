// The front end of merge_attention.

#include <array>

#include "core/views.h"
#include "frontend/dispatcher.h"
#include "gatherops/attention.h"
#include "ops/attention/cpu/choose.h"
#include "ops/attention/cuda/choose.h"

namespace gatherops {

void merge_attention(const Context& context, const TensorView& out_a, const TensorView& lse_a,
                     const TensorView& out_b, const TensorView& lse_b, const MutableTensorView& out,
                     const MutableTensorView& lse) {
  Checker check("merge_attention");
  const TensorView merged = out;
  const TensorView merged_lse = lse;
  const std::array<Argument, 3> outs{{{"out_a", out_a}, {"out_b", out_b}, {"out", merged}}};
  const std::array<Argument, 3> lses{{{"lse_a", lse_a}, {"lse_b", lse_b}, {"lse", merged_lse}}};
  for (const Argument& input : {outs[0], lses[0], outs[1], lses[1]}) check.input(input);
  for (const Argument& output : {outs[2], lses[2]}) check.output(output);
  check.floating(outs[0]);
  if (out_a.rank() == 0) check.fail("out_a must have shape [..., Dv], got []");
  for (int i = 0; i < 3; ++i) {
    check.like(outs[i], outs[0], out_a.shape(), "[..., Dv]");
    check.dtype(lses[i], sum_dtype(out_a.dtype()));
    check.shape(lses[i], without_last(out_a.shape()), "out_a's, less the last axis,");
  }
  Dispatcher dispatcher(check, context);

  if (lse.empty()) return;
  const attend::MergeCall call{{out_a, out_b}, {lse_a, lse_b}, out, lse};
  if (check.on_gpu()) return dispatcher.run(attend::kCudaMerge, call);
  dispatcher.run(attend::kCpuMerge, call);
}

}  // namespace gatherops
