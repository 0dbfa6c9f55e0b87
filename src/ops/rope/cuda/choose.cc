#include "ops/rope/cuda/choose.h"

namespace gatherops::rotary {
namespace {

using cuda::all_aligned;

Config rope_config(const Call& call, const cuda::Capabilities& /*card*/) {
  const bool whole_packs = call.pairs * size_of(call.q.input.dtype()) % 16 == 0;
  return {{"aligned", whole_packs && all_aligned(call.q.input, call.q.output, call.cos, call.sin) &&
                          (!call.k || all_aligned(call.k->input, call.k->output))}};
}

}  // namespace

constinit const cuda::Chooser<Call> kCudaRope{
    {GATHEROPS_CUDA_KERNEL(kCudaRope, rope_cuda), .configure = rope_config},
};

constinit const cuda::Chooser<TableCall> kCudaTable{
    {GATHEROPS_CUDA_KERNEL(kCudaTable, rope_table_cuda)},
};

}  // namespace gatherops::rotary
