// What the attention kernels share: their arguments, and combining the parts of split sequences.

#include "core/dtype.h"
#include "core/new_tensor.h"
#include "cuda/for_each.h"
#include "ops/attention/cuda/offset_guard.h"
#include "ops/attention/cuda/work.h"

namespace gatherops::attend {
namespace {

struct Finish : KernelArguments {
  OffsetGuard guard;
  Index combining_blocks;  ///< One more block follows, if the call has offsets to guard.
};

/// A warp combines one row. Each lane weighs one part, and then sums its own channels.
template <class Real>
__global__ void combine_kernel(const __grid_constant__ Finish a) {
  static_assert(kMaxSplits == kWarp);
  if (block_index() == a.combining_blocks) return a.guard.run();
  const int rows = a.split_queries * a.group;
  const Index warp = global_thread() / kWarp;
  const int lane = thread_index() % kWarp;
  if (warp / rows / a.kv_heads >= a.batch) return;
  Work work = whole_sequence(a, static_cast<int>(warp / rows / a.kv_heads));
  take_split(work, 0);
  if (!is_split(a, work) || work.splits == 1 || warp % rows >= work.rows) return;
  work.kv_head = static_cast<int>(warp / rows % a.kv_heads);
  const QueryRow row(a, work, static_cast<int>(warp % rows));

  const Real* const own = part_of<Real>(a, work, row, lane < work.splits ? lane : 0);
  const Real row_max = max_of_lanes(own[0]);
  const Real share =
      lane < work.splits ? std::exp(own[0] - (row_max == -kInfinity<Real> ? 0 : row_max)) : 0;
  const Real factor = finish_row(a, work, row, row_max, sum_of_lanes(share * own[1]), lane == 0);
  Real* const shares = reinterpret_cast<Real*>(shared_memory()) + (thread_index() - lane);
  shares[lane] = share;
  sync_warp();

  const Real* const first = part_of<Real>(a, work, row, 0) + 2;
  const Index stride = part_of<Real>(a, work, row, 1) + 2 - first;
  constexpr int kAtOnce = 4;
  for (int start = lane; start < a.value_channels; start += kAtOnce * kWarp) {
    std::array<Real, kAtOnce> sums{};
    for (int split = 0; split < work.splits; ++split) {
      GATHEROPS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int c = start + i * kWarp;
        if (c < a.value_channels) sums[i] += shares[split] * first[split * stride + c];
      }
    }
    GATHEROPS_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const int c = start + i * kWarp;
      if (c < a.value_channels) a.output.set(sums[i] * factor, work.sample, row.token, row.head, c);
    }
  }
}

}  // namespace

KernelArguments arguments_of(const Queue& queue, const Call& c) {
  const auto size = [](const TensorView& view, int axis) {
    return static_cast<int>(view.shape()[axis]);
  };
  const auto most_keys = static_cast<int>(c.most_keys());
  const int group = size(c.q, 2) / size(c.k, 2);
  const Index mask_keys = c.mask && c.mask->shape()[3] != 1 ? c.mask->shape()[3] : most_keys;
  constexpr Index kCachedBytes = Index{32} << 20;
  const Index stream_bytes =
      1 + most_keys * (c.k.shape()[3] + c.v.shape()[3]) * size_of(c.k.dtype());
  return {.q = c.q,
          .k = c.k,
          .v = c.v,
          .output = c.output,
          .mask = c.mask,
          .lse = c.lse,
          .slopes = c.slopes,
          .block_table = c.tables.block_table,
          .sinks = c.sinks,
          .cu_seqlens_q = c.tables.cu_seqlens_q,
          .cu_seqlens_k = c.tables.cu_seqlens_k,
          .kv_lens = c.tables.kv_lens,
          .q_offsets = c.tables.q_offsets,
          .seed_tensor = c.seed_tensor,
          .seed = c.seed,
          .dropout = c.dropout,
          .dense = c.dense,
          .has_q_offset = c.q_offset.has_value(),
          .plain_scores = has_plain_scores(c),
          .q_offset = c.q_offset.value_or(0),
          .left = c.left,
          .right = c.right,
          .scale = c.scale,
          .softcap = c.softcap.value_or(0),
          .k_scale = c.k_scale,
          .v_scale = c.v_scale,
          .blocks = c.k.shape()[0],
          .page_size = c.tables.block_table ? size(c.k, 1) : 0,
          .most_keys = most_keys,
          .mask_keys = static_cast<int>(std::min<Index>(mask_keys, most_keys)),
          .batch = static_cast<int>(c.batch),
          .tokens = size(c.q, 1),
          .kv_heads = size(c.k, 2),
          .group = group,
          .channels = size(c.q, 3),
          .value_channels = size(c.v, 3),
          .streams_at_once = static_cast<int>(std::max<Index>(kCachedBytes / stream_bytes, 1)),
          .split_queries = 0,
          .splits = 1,
          .parts_by_key = c.tables.cu_seqlens_k.has_value(),
          .parts = nullptr,
          .alarm = queue.alarm()};
}

void launch_and_combine(Queue& queue, const Call& call, const Config& config,
                        LaunchBlocks* launch) {
  KernelArguments a = arguments_of(queue, call);
  a.split_queries = static_cast<int>(config["split_queries"]);
  a.splits = static_cast<int>(config["splits"]);
  const bool has_long = may_have_long_sequence(call, a.split_queries);
  if (has_long) launch(queue, a, config, false);
  if (has_long && a.dense) return;

  const Index heads = Index{a.kv_heads} * a.group;
  if (a.splits > 1) {
    const Index parts =
        a.parts_by_key ? a.most_keys / kShortestSplit + a.batch : Index{a.batch} * a.splits;
    a.parts = queue.scratch<std::byte>(checked_bytes(
        sum_dtype(a.q.dtype), {parts, a.split_queries, heads, 2 + Index{a.value_channels}}));
  }
  launch(queue, a, config, true);
  Grid grid = threads_for(a.splits > 1 ? a.batch * heads * a.split_queries * kWarp : 0);
  const Finish finish{a, OffsetGuard(queue, call, {call.output, call.lse}), grid.blocks};
  if (call.tables.cu_seqlens_q) ++grid.blocks;
  with_element_type(a.q.dtype, [&]<class Q>(Q) {
    grid.shared_bytes = kPlainThreads * sizeof(Sum<Q>);
    queue.launch(combine_kernel<Sum<Q>>, grid, finish);
  });
}

}  // namespace gatherops::attend
