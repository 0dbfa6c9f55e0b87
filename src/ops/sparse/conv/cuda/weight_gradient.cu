// The gradients of the weight and the bias. Both sum over all rows, so they are cut into chunks
// whose size depends on the shapes alone, and the chunks' sums are added in order.

#include "core/dtype.h"
#include "core/new_tensor.h"
#include "cuda/for_each.h"
#include "ops/sparse/conv/cuda/choose.h"
#include "ops/sparse/conv/cuda/product.h"

namespace gatherops::sparse {
namespace {

constexpr int kSide = 64;  // Of a block's tile, which four warps share.
constexpr int kPairsAtOnce = 512;

struct GradientArguments {
  Pairs pairs;
  Gathered features;
  Gathered incoming;
  void* sums;   ///< [chunks, taps, Cin, Cout]
  Index chunk;  ///< In output positions.
  Index row_tiles;
  Index column_tiles;
};

template <class T>
struct GradientShared {
  std::array<SharedTile<T, kDepth<T>, kSide>, kStages> features;
  std::array<SharedTile<T, kDepth<T>, kSide>, kStages> incoming;
  std::array<std::array<Row, 2>, kPairsAtOnce> rows;
  std::array<Index, 2> range;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    weight_gradient_kernel(const __grid_constant__ GradientArguments a) {
  auto& shared = *reinterpret_cast<GradientShared<T>*>(shared_memory());
  const Index first_column = block_index() % a.column_tiles * kSide;
  const Index first_row = block_index() / a.column_tiles % a.row_tiles * kSide;
  const Index matrix = block_index() / a.column_tiles / a.row_tiles;
  if (thread_index() < 2) {
    shared.range[thread_index()] = first_pair_from(
        a.pairs, matrix % a.pairs.taps, (matrix / a.pairs.taps + thread_index()) * a.chunk);
  }
  sync_block();
  const auto [begin, end] = shared.range;
  const int warp_row = warp_index() / 2 * 32;
  const int warp_column = warp_index() % 2 * 32;
  const bool has_work =
      first_row + warp_row < a.features.columns && first_column + warp_column < a.incoming.columns;

  WarpSums<T, 32> sums{};
  for (Index first = begin; first < end; first += kPairsAtOnce) {
    const int count = end - first < kPairsAtOnce ? static_cast<int>(end - first) : kPairsAtOnce;
    GATHEROPS_UNROLL
    for (int start = 0; start < kPairsAtOnce; start += kThreads) {
      const int i = start + thread_index();
      shared.rows[i] = {i < count ? source_row_of(a.pairs, first + i) : kNoRow,
                        i < count ? target_row_of(a.pairs, first + i) : kNoRow};
    }
    sync_block();
    const auto load = [&, next = 0](int stage) mutable {
      auto& features = shared.features[stage];
      auto& incoming = shared.incoming[stage];
      features.template for_each_pack<kThreads>([&](int pair, int pack) {
        const auto [in, out] = shared.rows[next + pair];
        a.features.load<T>(features.pack_at(pair, pack), in, first_row + pack * kPack<T>);
        a.incoming.load<T>(incoming.pack_at(pair, pack), out, first_column + pack * kPack<T>);
      });
      next += kDepth<T>;
    };
    run_pipeline((count + kDepth<T> - 1) / kDepth<T>, load, [&](int stage) {
      if (has_work)
        add_step<T, 32, true>(sums, shared.features[stage], warp_row, shared.incoming[stage],
                              warp_column);
    });
  }

  for_each_two(sums, [&](int tile_row, int tile_column, Sum<T> first, Sum<T> second) {
    const Index row = first_row + warp_row + tile_row;
    const Index column = first_column + warp_column + tile_column;
    if (row >= a.features.columns || column >= a.incoming.columns) return;
    Sum<T>* const to = static_cast<Sum<T>*>(a.sums) +
                       (matrix * a.features.columns + row) * a.incoming.columns + column;
    to[0] = first;
    if (column + 1 < a.incoming.columns) to[1] = second;
  });
}

}  // namespace

void weight_gradient_cuda(Queue& queue, const WeightGradientCall& call, const Config& config) {
  const Pairs& pairs = call.pairs;
  const TensorView& features = call.features;
  const TensorView& grad_output = call.grad_output;
  const Index rows = features.shape()[1];
  const Index columns = grad_output.shape()[1];
  const Index chunk = config["chunk_rows"];
  const Index chunks = ceil_div(pairs.num_targets, chunk);
  const DType dtype = sum_dtype(features.dtype());
  void* const sums =
      queue.scratch<std::byte>(checked_bytes(dtype, {chunks, pairs.taps, rows, columns}));
  const GradientArguments a{
      pairs, features, grad_output, sums, chunk, ceil_div(rows, kSide), ceil_div(columns, kSide)};
  with_element_type(features.dtype(), [&]<class T>(T) {
    queue.launch(
        weight_gradient_kernel<T>,
        {chunks * pairs.taps * a.row_tiles * a.column_tiles, kThreads, sizeof(GradientShared<T>)},
        a);
  });

  const TapMatrices to(call.gradient);
  const Index count = element_count(call.gradient.shape());
  for_each(queue, count, [=] __device__(Index i) {
    double total = 0;
    for (Index part = 0; part < chunks; ++part)
      total += load_number<double>(sums, dtype, part * count + i);
    store_number(to.matrix.data, to.matrix.dtype,
                 to.offset(i / columns / rows, i / columns % rows, i % columns), total);
  });
}

void bias_gradient_cuda(Queue& queue, const BiasGradientCall& call, const Config& /*config*/) {
  const auto& [grad_output, gradient] = call;
  constexpr Index kChunk = 32;
  const Index columns = gradient.shape()[0];
  View<2> from = grad_output;
  Index rows = grad_output.shape()[0];
  do {
    const Index chunks = std::max<Index>(ceil_div(rows, kChunk), 1);
    const View<2> to =
        chunks == 1
            ? View<2>(gradient)
            : View<2>(TensorView(queue.scratch<double>(chunks * columns), {chunks, columns}));
    for_each(queue, chunks * columns, [=] __device__(Index i) {
      const Range range = nth_range(i / columns, kChunk, rows);
      double total = 0;
      for (Index row = range.begin; row < range.end; ++row)
        total += from.get<double>(row, i % columns);
      to.set(total, i / columns, i % columns);
    });
    from = to;
    rows = chunks;
  } while (rows > 1);
}

}  // namespace gatherops::sparse
