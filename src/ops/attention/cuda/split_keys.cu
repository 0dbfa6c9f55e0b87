// Chooses the kernels for a call, and joins the parts of the sequences that were split.

#include "core/element.h"
#include "core/new_tensor.h"
#include "cuda/for_each.h"
#include "ops/attention/call.h"
#include "ops/attention/cuda/work.h"

namespace gatherops::attend {
namespace {

/// A warp joins one row. Each lane weighs one part, and then sums its own channels.
template <class Real>
__global__ void combine_kernel(const __grid_constant__ KernelArguments a) {
  static_assert(kMaxSplits == kWarp);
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

KernelArguments arguments_of(const Checked& c) {
  const auto size = [](const TensorView& view, int axis) {
    return static_cast<int>(view.shape()[axis]);
  };
  const auto most_keys = static_cast<int>(c.most_keys());
  const int group = size(c.q, 2) / size(c.k, 2);
  const int most_queries = c.dense || c.tables.cu_seqlens_q ? size(c.q, 1) : 1;
  const Index mask_keys = c.mask && c.mask->shape()[3] != 1 ? c.mask->shape()[3] : most_keys;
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
          .dense = c.dense,
          .has_q_offset = c.q_offset.has_value(),
          .q_offset = c.q_offset.value_or(0),
          .left = c.left,
          .right = c.right,
          .scale = c.scale,
          .softcap = c.softcap.value_or(0),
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
          .split_queries = std::clamp(kSplitRows / group, 1, most_queries),
          .splits = static_cast<int>(
              std::clamp<Index>(ceil_div(most_keys, kShortestSplit), 1, kMaxSplits)),
          .parts_by_key = c.tables.cu_seqlens_k.has_value(),
          .parts = nullptr};
}

}  // namespace

void cuda_attend(Queue& queue, const Checked& checked) {
  KernelArguments a = arguments_of(checked);
  const bool on_tensor_cores =
      is_half(a.q.dtype) && std::max(a.channels, a.value_channels) <= 256 &&
      std::ranges::all_of(
          std::array<TensorView, 4>{checked.q, checked.k, checked.v, checked.output},
          has_aligned_packs);
  auto* const attend = on_tensor_cores ? launch_on_tensor_cores : launch_plain;
  const bool has_long = (a.dense || a.cu_seqlens_q.present()) && a.tokens > a.split_queries;
  if (has_long) attend(queue, a, false);
  if (has_long && a.dense) return;

  const Index heads = Index{a.kv_heads} * a.group;
  const Index real_size = size_of(sum_dtype(a.q.dtype));
  if (a.splits > 1) {
    const Index parts =
        a.parts_by_key ? a.most_keys / kShortestSplit + a.batch : Index{a.batch} * a.splits;
    a.parts = queue.scratch<std::byte>(checked_bytes(
        sum_dtype(a.q.dtype), {parts, a.split_queries, heads, 2 + Index{a.value_channels}}));
  }
  attend(queue, a, true);
  if (a.splits == 1) return;
  Grid grid = threads_for(a.batch * heads * a.split_queries * kWarp);
  grid.shared_bytes = kPlainThreads * real_size;
  queue.launch(a.q.dtype == DType::kFloat64 ? combine_kernel<double> : combine_kernel<float>, grid,
               a);
}

}  // namespace gatherops::attend
