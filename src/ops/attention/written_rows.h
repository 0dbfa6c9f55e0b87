#pragma once

#include <array>

#include "core/config.h"
#include "core/element.h"
#include "core/parallel.h"
#include "core/views.h"
#include "ops/attention/problem.h"

namespace gatherops::attend {

/// Walks a write on the CPU. It copies the rows that need no more, and for the others calls
/// `convert(worker, a token's head, its row in the cache, scale, chosen)`. Unless `chosen` is
/// null, `convert` chooses the scale and stores it there.
template <class Convert>
void for_each_written_row(const Context& context, const CacheWriteProblem& problem,
                          const Config& config, const Convert& convert) {
  const std::array tokens{HeadRows(as_one_sample(problem.tokens[0])),
                          HeadRows(as_one_sample(problem.tokens[1]))};
  const std::array caches{MutableHeadRows(problem.caches[0]), MutableHeadRows(problem.caches[1])};
  const Index page = problem.caches[0].shape()[1];
  const Index heads = problem.caches[0].shape()[2];
  const auto write_token = [&](int worker, Index token) {
    const Index slot = problem.checked_slots[token];
    if (slot < 0) return;
    for (int i = 0; i < 2; ++i) {
      for (Index head = 0; head < heads; ++head) {
        const Rows from = tokens[i].from(0, token, head);
        const MutableRows to = caches[i].from(slot / page, slot % page, head);
        if (problem.converts(i)) {
          const std::optional<MutableTensorView>& scales = problem.token_scales[i];
          float chosen = 0;
          convert(worker, from, to, problem.scales[i].of(head), scales ? &chosen : nullptr);
          if (scales)
            store_element(scales->dtype(), element_at(*scales, slot * heads + head), chosen);
        } else {
          copy_columns(from, to, 0, {.begin = 0, .end = from.columns});
        }
      }
    }
  };
  parallel_for(context, static_cast<int>(config["threads"]), std::ssize(problem.checked_slots),
               write_token);
}

}  // namespace gatherops::attend
