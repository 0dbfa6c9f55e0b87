// KernelMap::from_pairs: sorts any list of pairs once for each side.

#include <bit>
#include <span>

#include "core/element.h"
#include "core/new_tensor.h"
#include "core/radix_sort.h"
#include "core/views.h"
#include "ops/sparse/call.h"
#include "ops/sparse/map_checks.h"

namespace gatherops::sparse {
namespace {

struct Pair {
  Row in;
  Row out;
  Row tap;
};

int bits_for(Index count) { return std::bit_width(static_cast<std::uint64_t>(count)); }

void read_field(const Checker& check, const Argument& values, Index limit, std::span<Pair> pairs,
                Row Pair::* field) {
  for (Index i = 0; i < std::ssize(pairs); ++i) {
    const Index value = load_index(values.view, i * values.view.strides()[0]);
    if (value < 0 || value >= limit) {
      check.fail(values.name, " must be at least 0 and below ", limit, ", got ", value,
                 " for pair ", i);
    }
    pairs[i].*field = static_cast<Row>(value);
  }
}

/// Needs the pairs of each tap to be sorted by `other`, and leaves them sorted by `own`.
Side sorted_side(const Context& context, std::span<Pair> pairs, Index taps, Index rows,
                 Row Pair::* own, Row Pair::* other) {
  const int row_bits = bits_for(rows);
  radix_sort(context, pairs, bits_for(taps) + row_bits,
             [=](const Pair& pair) { return Index{pair.tap} << row_bits | pair.*own; });
  Side side{.order = rows_in_order(context, rows),
            .own = new_tensor(context, DType::kInt32, {std::ssize(pairs)}),
            .other = new_tensor(context, DType::kInt32, {std::ssize(pairs)})};
  std::ranges::transform(pairs, data_of<Row>(side.own), own);
  std::ranges::transform(pairs, data_of<Row>(side.other), other);
  return side;
}

}  // namespace

KernelMap KernelMap::from_pairs(const Context& context, const TensorView& in_rows,
                                const TensorView& out_rows, const TensorView& taps,
                                const PairOptions& options) {
  Checker check("KernelMap.from_pairs");
  const std::array<Argument, 3> lists{
      {{"in_rows", in_rows}, {"out_rows", out_rows}, {"taps", taps}}};
  for (const Argument& list : lists) {
    check.index_vector(list, "[P]");
    check.shape(list, in_rows.shape(), "[P]");
  }
  check_row_count(check, "num_in", options.num_in);
  check_row_count(check, "num_out", options.num_out);
  check_kernel_size(check, options.kernel_size);
  const Index tap_count = element_count(options.kernel_size);

  if (check.on_gpu()) {
    check_gpu_items(check, "pairs", in_rows.shape()[0]);
    cuda::Queue queue(context, check.device());
    // If it refuses, reading the lists here says why.
    if (auto map = cuda_from_pairs(queue, {in_rows, out_rows, taps}, options))
      return MapData::wrap(std::move(*map));
  }

  const Scratch<Pair> memory(context, in_rows.shape()[0]);
  const std::span pairs(memory.data(), in_rows.shape()[0]);
  read_field(check, {"in_rows", cuda::on_host(context, in_rows)}, options.num_in, pairs, &Pair::in);
  read_field(check, {"out_rows", cuda::on_host(context, out_rows)}, options.num_out, pairs,
             &Pair::out);
  read_field(check, {"taps", cuda::on_host(context, taps)}, tap_count, pairs, &Pair::tap);

  radix_sort(context, pairs, bits_for(options.num_out),
             [](const Pair& pair) { return Index{pair.out}; });
  const Side inputs = sorted_side(context, pairs, tap_count, options.num_in, &Pair::in, &Pair::out);
  const Side outputs =
      sorted_side(context, pairs, tap_count, options.num_out, &Pair::out, &Pair::in);
  const Tensor starts = new_tensor(context, DType::kInt64, {tap_count + 1});
  for (Index tap = 0; tap <= tap_count; ++tap) {
    data_of<Index>(starts)[tap] =
        std::ranges::lower_bound(pairs, tap, {}, &Pair::tap) - pairs.begin();
  }
  return MapData::wrap({options.kernel_size, starts, inputs, outputs});
}

}  // namespace gatherops::sparse
