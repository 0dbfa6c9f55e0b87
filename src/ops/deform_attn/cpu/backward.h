#pragma once

#include "ops/deform_attn/cpu/plan.h"

// The backward kernels' two passes. One only gathers and the other only scatters, so each splits
// over threads in its own way and has half the cache footprint. Fused, encoders take a fifth
// longer.

namespace gatherops::deform {

/// All the gradients that are wanted but the value's.
void point_gradients(const Context& context, const BackwardProblem& problem,
                     const GatherPlan& plan);

void value_gradient(const Context& context, const Problem& problem, const HeadRows& grad_output,
                    const MutableHeadRows& grad_value);

}  // namespace gatherops::deform
