#include "registry/operators.h"

#include <algorithm>
#include <iterator>

namespace gatherops {

const std::vector<OpDef>& all_calls() {
  // Never destroyed: other threads and static destructors may still call in at exit.
  static const auto& calls = *[] {
    auto* const all = new std::vector<OpDef>();
#define GATHEROPS_ADD_CALLS(name) std::ranges::move(name##_calls(), std::back_inserter(*all));
    GATHEROPS_FOR_EACH_OPERATOR(GATHEROPS_ADD_CALLS)
#undef GATHEROPS_ADD_CALLS
    return all;
  }();
  return calls;
}

}  // namespace gatherops
