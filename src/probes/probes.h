#pragma once

#include <span>

#include "core/arithmetic.h"
#include "gatherops/context.h"

// Loops that run at the machine's limits, for the benchmark to time. `threads` share the work, and
// each probe returns a sum that depends on all of it.

namespace gatherops::probes {

struct Flops {
  double count;
  double checksum;
};

/// Independent float32 multiply-adds in registers, `rounds` rounds on each thread.
Flops multiply_add(const Context& context, int threads, Index rounds);

/// Reads `data` once.
double read(const Context& context, int threads, std::span<const float> data);

}  // namespace gatherops::probes
