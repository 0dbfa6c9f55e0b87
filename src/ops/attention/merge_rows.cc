#include "ops/attention/merge_rows.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/element.h"
#include "core/parallel.h"
#include "core/token_rows.h"

namespace gatherops::attend {

void merge_rows(const Context& context, const MergeCall& call, Blend* blend) {
  constexpr double kNoKeys = -std::numeric_limits<double>::infinity();
  const TokenRows a(call.outs[0], 0);
  const TokenRows b(call.outs[1], 0);
  const MutableTokenRows to(call.out, 0);
  const DType lse_dtype = call.lse.dtype();
  const auto merge_row = [&](Index row) {
    const double lse_a = lse_of_part(load_element(lse_dtype, element_at(call.lses[0], row)));
    const double lse_b = lse_of_part(load_element(lse_dtype, element_at(call.lses[1], row)));
    double lse = lse_a == kNoKeys ? lse_b : lse_a;
    if (lse == kNoKeys) {
      for (Index c = 0; c < to.columns(); ++c) set(to.token(row), 0, c, 0);
    } else if (lse_a == kNoKeys || lse_b == kNoKeys) {
      copy_columns((lse_b == kNoKeys ? a : b).token(row), to.token(row), 0,
                   {.begin = 0, .end = to.columns()});
    } else {
      const double lse_max = std::max(lse_a, lse_b);
      const double share_a = std::exp(lse_a - lse_max);
      const double share_b = std::exp(lse_b - lse_max);
      const double sum = share_a + share_b;
      blend(a.token(row), share_a / sum, b.token(row), share_b / sum, to.token(row));
      lse = lse_max + std::log(sum);
    }
    store_element(lse_dtype, element_at(call.lse, row), lse);
  };

  constexpr Index kRowsPerTask = 64;
  const int threads =
      useful_threads(context, 2.0 * static_cast<double>(element_count(call.out.shape())));
  parallel_ranges(context, threads, element_count(call.lse.shape()), task_size(kRowsPerTask),
                  [&](int /*worker*/, Range rows) {
                    for (Index row = rows.begin; row < rows.end; ++row) merge_row(row);
                  });
}

}  // namespace gatherops::attend
