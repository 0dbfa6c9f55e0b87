#pragma once

#include "frontend/checker.h"
#include "ops/attention/call.h"
#include "ops/attention/problem.h"

namespace gatherops::attend {

/// Reads and checks the tables that say where each sequence lies, and fills in the problem's
/// sequences and pages. Needs its window. Errors name the sequence.
void read_sequences(const Checker& check, const Context& context, const Call& call,
                    Problem& problem);

}  // namespace gatherops::attend
