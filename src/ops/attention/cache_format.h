#pragma once

// The checks of a KV cache's dtype and scales, which reading and writing share.

#include <string_view>
#include <vector>

#include "frontend/checker.h"
#include "ops/attention/call.h"

namespace gatherops::attend {

/// `data` is floating: the queries, or the tokens to write.
void check_cache_dtype(const Checker& check, const Argument& cache, const Argument& data);

/// The tensor is already admitted.
void check_token_scales(const Checker& check, const Argument& scales, const TensorView& data,
                        const TensorView& cache);

/// The values of a tensor [Hkv] are checked wherever indices are.
Scale check_scale(Checker& check, const Context& context, std::string_view name,
                  const CacheScale& scale, const TensorView& data, const TensorView& cache);

}  // namespace gatherops::attend
