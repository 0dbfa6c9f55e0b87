#pragma once

#include <string_view>

#include "frontend/checker.h"
#include "frontend/limits.h"
#include "ops/sparse/map_data.h"

namespace gatherops::sparse {

void check_kernel_size(const Checker& check, const Dims& kernel_size);

/// Admits a map's tensors as inputs, and checks them.
const MapData& check_map(Checker& check, const Context& context, const KernelMap& map);

/// The pairs that lead to `targets`, which is one of a checked map's two sides.
Pairs pairs_towards(const Checker& check, const MapData& map, const Side& targets);

/// Checks that an admitted tensor is a matrix with a row for each row of one of the map's sides.
void check_rows_of(const Checker& check, const Argument& matrix, const MapData& map,
                   const Side& side);

}  // namespace gatherops::sparse
