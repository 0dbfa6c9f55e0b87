#pragma once

#include <string_view>

#include "frontend/checker.h"
#include "ops/sparse/map_data.h"

namespace gatherops::sparse {

void check_row_count(const Checker& check, std::string_view name, Index rows);
/// For what a GPU sorts or scans: CUB counts in an int in the older toolkits.
void check_gpu_items(const Checker& check, std::string_view name, Index count);
void check_kernel_size(const Checker& check, const Dims& kernel_size);

/// Admits a map's tensors as inputs, and checks them.
const MapData& check_map(Checker& check, const Context& context, const KernelMap& map);

/// The pairs that lead to `targets`, which is one of a checked map's two sides.
Pairs pairs_towards(const Checker& check, const MapData& map, const Side& targets);

/// Checks that an admitted tensor is a matrix with a row for each row of one of the map's sides.
void check_rows_of(const Checker& check, const Argument& matrix, const MapData& map,
                   const Side& side);

}  // namespace gatherops::sparse
