#pragma once

#include "core/rows.h"
#include "ops/attention/call.h"

namespace gatherops::attend {

/// out = weight_a * a + weight_b * b, for one row.
using Blend = void(const Rows& a, double weight_a, const Rows& b, double weight_b,
                   const MutableRows& out);

/// merge_attention on the host, with the weights in double. Its kernels differ only in `blend`.
void merge_rows(const Context& context, const MergeCall& call, Blend* blend);

}  // namespace gatherops::attend
