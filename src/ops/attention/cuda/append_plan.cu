#include "core/views.h"
#include "cuda/for_each.h"
#include "cuda/views.h"
#include "ops/attention/cuda/choose.h"

namespace gatherops::attend {
namespace {

using namespace cuda;  // NOLINT(google-build-using-namespace)

struct AngleCopy {
  explicit AngleCopy(const AngleRows& angles)
      : table(angles.table),
        rows(angles.rows),
        positions(angles.table.shape()[0]),
        steps(angles.rows.shape()[1]),
        pairs(angles.rows.shape()[2]),
        count(element_count(angles.rows.shape())) {}

  View<2> table;
  View<3> rows;
  Index positions;
  Index steps;
  Index pairs;
  Index count;
};

struct AppendArguments {
  View<1> cache_seqlens;
  View<2> block_table;
  std::array<AngleCopy, 2> angles;
  AppendSizes sizes;
  View<1> slots;
  View<1> kv_lens;
  View<1> cu_seqlens_q;
  View<1> cache_rows;
  Index batch;
  Index pages;
  Alarm alarm;
};

/// Thread i writes element i of each result.
__global__ void plan_append_kernel(const __grid_constant__ AppendArguments a) {
  const Index i = global_thread();
  const Index new_tokens = a.sizes.new_tokens;
  const auto length_of = [&](Index b) { return capped_length(a.cache_seqlens.index(b)); };
  const auto block_of = [&](Index b, Index page) {
    return a.block_table.present() ? a.block_table.index(b, page) : b;
  };
  if (i <= a.batch) *a.cu_seqlens_q.at<Index>(i) = i * a.sizes.queries;
  if (i < a.batch) {
    *a.kv_lens.at<Index>(i) = length_of(i) + new_tokens;
    *a.cache_rows.at<Index>(i) = i;
  }
  if (i < a.batch * new_tokens) {
    *a.slots.at<Index>(i) = slot_of_new_token(a.sizes, a.batch, a.pages, i / new_tokens,
                                              i % new_tokens, length_of, block_of);
  }
  GATHEROPS_NO_UNROLL
  for (const AngleCopy& copy : a.angles) {
    if (i >= copy.count) continue;
    const Index pair = i % copy.pairs;
    const Index step = i / copy.pairs % copy.steps;
    const Index b = i / copy.pairs / copy.steps;
    const Index position = length_of(b) + step;
    const bool is_inside = position >= 0 && position < copy.positions;
    if (!is_inside) a.alarm.raise(Rule::kPosition);
    copy.rows.set(is_inside ? copy.table.get<double>(position, pair) : kNaN<double>, b, step, pair);
  }
}

}  // namespace

void plan_append_cuda(Queue& queue, const AppendCall& call, const Config& /*config*/) {
  const AppendArguments a{.cache_seqlens = call.cache_seqlens,
                          .block_table = call.block_table,
                          .angles = {AngleCopy(call.angles[0]), AngleCopy(call.angles[1])},
                          .sizes = call.sizes,
                          .slots = call.slots,
                          .kv_lens = call.kv_lens,
                          .cu_seqlens_q = call.cu_seqlens_q,
                          .cache_rows = call.cache_rows,
                          .batch = call.batch(),
                          .pages = call.pages(),
                          .alarm = queue.alarm()};
  const Index threads =
      std::max({a.batch + 1, a.batch * a.sizes.new_tokens, a.angles[0].count, a.angles[1].count});
  queue.launch(plan_append_kernel, threads_for(threads), a);
}

}  // namespace gatherops::attend
