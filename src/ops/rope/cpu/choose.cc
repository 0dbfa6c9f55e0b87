#include "ops/rope/cpu/choose.h"

#include "core/parallel.h"

namespace gatherops::rotary {
namespace {

using simd::Capabilities;

bool supports_simd(const Problem& problem, const Capabilities& /*cpu*/) {
  return simd::is_vector_dtype(problem.q.input.dtype()) && problem.pairs > 0;
}

Config simd_config(const Problem& problem, const Capabilities& cpu) {
  return {{"threads", useful_threads(cpu.threads, 2 * problem.elements())},
          {"task_tokens", task_size(32)}};
}

}  // namespace

constinit const simd::Chooser<Problem> kCpuRope{
    {GATHEROPS_KERNEL(kCpuRope, rope_simd), .runs_on = simd::has_vectors, .supports = supports_simd,
     .configure = simd_config},
    {GATHEROPS_KERNEL(kCpuRope, rope_reference)},
};

constinit const simd::Chooser<TableCall> kCpuTable{
    {GATHEROPS_KERNEL(kCpuTable, rope_table_reference)},
};

}  // namespace gatherops::rotary
