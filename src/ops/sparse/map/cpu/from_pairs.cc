// KernelMap::from_pairs: sorts any list of pairs once for each side.

#include <bit>
#include <span>

#include "core/config.h"
#include "core/element.h"
#include "core/new_tensor.h"
#include "core/radix_sort.h"
#include "core/views.h"
#include "ops/sparse/map/call.h"

namespace gatherops::sparse {
namespace {

struct Pair {
  Row in;
  Row out;
  Row tap;
};

int bits_for(Index count) { return std::bit_width(static_cast<std::uint64_t>(count)); }

/// False if a value is out of range.
bool read_field(const TensorView& values, Index limit, std::span<Pair> pairs, Row Pair::* field) {
  for (Index i = 0; i < std::ssize(pairs); ++i) {
    const Index value = load_index(values, i * values.strides()[0]);
    if (value < 0 || value >= limit) return false;
    pairs[i].*field = static_cast<Row>(value);
  }
  return true;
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

std::optional<MapData> from_pairs_sort(const Context& context, const FromPairsCall& call,
                                       const Config& /*config*/) {
  const auto& [lists, options] = call;
  const Index tap_count = element_count(options.kernel_size);
  const Scratch<Pair> memory(context, lists[0].shape()[0]);
  const std::span pairs(memory.data(), lists[0].shape()[0]);
  if (!read_field(lists[0], options.num_in, pairs, &Pair::in) ||
      !read_field(lists[1], options.num_out, pairs, &Pair::out) ||
      !read_field(lists[2], tap_count, pairs, &Pair::tap)) {
    return std::nullopt;
  }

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
  return MapData{options.kernel_size, starts, inputs, outputs};
}

}  // namespace gatherops::sparse
