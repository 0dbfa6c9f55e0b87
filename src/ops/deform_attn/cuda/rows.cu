// Launches the gathers of rows.h.

#include "ops/deform_attn/cuda/rows.h"

#include "cuda/block_sort.h"
#include "ops/deform_attn/cuda/choose.h"

namespace gatherops::deform {
namespace dense {
namespace {

template <class R, bool kBackward>
__global__ void __launch_bounds__(kBackward ? large_backward_block(R::kFused) : kLargeBlock, 1)
    rows_kernel(const __grid_constant__ RowArguments args) {
  walk_rows<R, kBackward>(args, block_index());
}

struct OrderArguments {
  Problem p;
  int* order;
};

/// Sorts a sample's queries by where their first point falls, on a grid of 8 bands of 128 columns.
__global__ void __launch_bounds__(kLargeBlock, 1)
    order_kernel(const __grid_constant__ OrderArguments args) {
  const Problem& p = args.p;
  int* const counts = reinterpret_cast<int*>(shared_memory());
  int* const totals = counts + kLargeBlock;
  auto* const keys = reinterpret_cast<std::uint16_t*>(totals + kWarp);
  const Index first = Index{block_index()} * p.queries;
  const void* const from = p.fused() ? p.references : p.locations;
  const DType dtype = p.fused() ? p.reference_dtype : p.location_dtype;
  const int stride = p.fused() ? p.reference_levels * p.reference_size : p.heads * p.points * 2;
  const auto step = [](float at, int steps) {
    return static_cast<int>(std::fmin(std::fmax(at * steps, 0.F), steps - 1.F));
  };
  counts[thread_index()] = 0;
  for (int query = thread_index(); query < p.queries; query += kLargeBlock) {
    const Index x = (first + query) * stride;
    keys[query] = step(load_number<float>(from, dtype, x + 1), 8) * 128 +
                  step(load_number<float>(from, dtype, x), 128);
  }
  sync_block();
  for (int query = thread_index(); query < p.queries; query += kLargeBlock) {
    take_tickets(counts + keys[query], 1);
  }
  sync_block();
  counts[thread_index()] = sum_before(counts[thread_index()], totals);
  sync_block();
  for (int query = thread_index(); query < p.queries; query += kLargeBlock) {
    args.order[first + take_tickets(counts + keys[query], 1)] = query;
  }
}

const int* sort_queries(Queue& queue, const Problem& p) {
  int* const order = queue.scratch<int>(Index{p.batch} * p.queries);
  const Index bytes = (kLargeBlock + kWarp) * sizeof(int) + p.queries * sizeof(std::uint16_t);
  queue.launch(order_kernel, {p.batch, kLargeBlock, bytes}, OrderArguments{p, order});
  return order;
}

template <bool kBackward>
void launch_rows(Queue& queue, const Call& call, const Problem& p, const Config& config,
                 Located* located = nullptr, float* by_reference = nullptr) {
  const bool sorted = static_cast<QueryOrder>(config["order"]) == QueryOrder::kSorted;
  const int* const order = sorted ? sort_queries(queue, p) : nullptr;
  const auto launch = [&]<class R>(R teams) {
    RowArguments args(teams, p, config, kBackward);
    args.order = order;
    args.located = located;
    args.by_reference = by_reference;
    if (!p.has_host_levels) {
      args.shapes = call.shapes;
      args.starts = call.starts;
      args.alarm = queue.alarm();
    }
    queue.launch(rows_kernel<R, kBackward>, args.grid(), args);
  };
  p.fused() ? with_teams<true>(p, launch) : with_teams<false>(p, launch);
}

}  // namespace

const Located* gather_point_gradients(Queue& queue, const BackwardCall& call, const Config& config,
                                      bool keep_points) {
  const Problem p = problem_of(call);
  auto* const located = queue.scratch<Located>(keep_points && p.fused() ? p.rows() * p.points : 0);
  auto* const by_reference =
      queue.scratch<float>(call.grad_references ? p.rows() * p.points * p.reference_size : 0);
  if (located != nullptr || by_reference != nullptr || p.grad_locations != nullptr ||
      p.grad_weights != nullptr) {
    launch_rows<true>(queue, call, p, config, located, by_reference);
  }
  if (call.grad_references) sum_reference_gradients(queue, call, by_reference);
  return located;
}

}  // namespace dense

void deform_rows(cuda::Queue& queue, const ForwardCall& call, const Config& config) {
  dense::launch_rows<false>(queue, call, dense::problem_of(call), config);
}

void deform_backward_rows(cuda::Queue& queue, const BackwardCall& call, const Config& config) {
  dense::gather_point_gradients(queue, call, config, false);
  if (!call.gradients.value) return;
  BackwardCall scatter = call;
  scatter.gradients = {.value = call.gradients.value};
  scatter.grad_references.reset();
  deform_backward_atomic(queue, scatter, general_backward_config(scatter));
}

}  // namespace gatherops::deform
