#pragma once

#include "frontend/checker.h"
#include "ops/sparse/map/call.h"

// What kernel_map checks of its coordinates' values.

namespace gatherops::sparse {

/// Copies a matrix on the CPU to a contiguous one of its dtype, and returns its columns' extents.
Box copy_and_measure(const Context& context, const TensorView& from, const Tensor& to);

/// Each throws if a coordinate lies outside its grid. The keys may not fit.
KeyLayout checked_layout(const Checker& check, const Context& context, const MapProblem& problem,
                         const Box& box);
KeyLayout checked_layout(const Checker& check, const Context& context, const OntoProblem& problem,
                         const OntoBoxes& boxes);

}  // namespace gatherops::sparse
