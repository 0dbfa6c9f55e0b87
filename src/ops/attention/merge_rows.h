#pragma once

#include "core/rows.h"
#include "ops/attention/call.h"

namespace gatherops::attend {

/// out = weight_a * a + weight_b * b, for one row.
using Blend = void(const Rows& a, double weight_a, const Rows& b, double weight_b,
                   const MutableRows& out);

/// merge_attention on the host, with the weights in double. Its kernels differ only in `blend`.
void merge_rows(const Context& context, const MergeCall& call, Blend* blend);

/// Writes each part's share of `incoming` to its gradient, and returns incoming · (a - b).
using SplitGradient = double(const Rows& incoming, const std::array<Rows, 2>& outs,
                             const std::array<double, 2>& shares,
                             const std::array<MutableRows, 2>& gradients);

/// The backward pass, with `split` for the rows in which both parts have keys.
void merge_rows_backward(const Context& context, const MergeBackwardCall& call,
                         SplitGradient* split);

}  // namespace gatherops::attend
