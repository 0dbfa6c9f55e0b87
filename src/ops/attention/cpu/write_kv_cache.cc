// Only copies, so one kernel serves every CPU back end.

#include <array>

#include "core/config.h"
#include "core/parallel.h"
#include "core/views.h"
#include "ops/attention/problem.h"

namespace gatherops::attend {

void write_kv_cache_copy(const Context& context, const CacheWriteProblem& problem,
                         const Config& config) {
  const std::array tokens{HeadRows(as_one_sample(problem.tokens[0])),
                          HeadRows(as_one_sample(problem.tokens[1]))};
  const std::array caches{MutableHeadRows(problem.caches[0]), MutableHeadRows(problem.caches[1])};
  const Index page = problem.caches[0].shape()[1];
  const Index heads = problem.caches[0].shape()[2];
  const auto write_token = [&](int /*worker*/, Index token) {
    const Index slot = problem.checked_slots[token];
    if (slot < 0) return;
    for (int i = 0; i < 2; ++i) {
      for (Index head = 0; head < heads; ++head) {
        const Rows from = tokens[i].from(0, token, head);
        copy_columns(from, caches[i].from(slot / page, slot % page, head), 0,
                     {.begin = 0, .end = from.columns});
      }
    }
  };
  parallel_for(context, static_cast<int>(config["threads"]), std::ssize(problem.checked_slots),
               write_token);
}

}  // namespace gatherops::attend
