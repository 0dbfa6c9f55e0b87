#include "ops/sparse/map_checks.h"

#include <algorithm>
#include <atomic>
#include <span>

#include "core/new_tensor.h"
#include "core/parallel.h"
#include "core/views.h"
#include "cuda/queue.h"
#include "ops/sparse/tiles.h"

namespace gatherops::sparse {
namespace {

constexpr Index kMaxTaps = Index{1} << 24;

void check_vector(Checker& check, const TensorView& view, DType dtype) {
  const Argument argument{"kmap", view};
  check.input(argument);
  check.dtype(argument, dtype);
  if (view.rank() != 1 || (view.shape()[0] > 1 && view.strides()[0] != 1)) {
    check.fail("kmap must hold contiguous vectors, got shape ", view.shape(), " and strides ",
               view.strides());
  }
}

// No early exits, so that the compiler can use vectors.
bool all_below(const Row* values, Range range, Index limit) {
  const auto last = static_cast<Row>(limit - 1);
  Row outside = 0;
  for (Index i = range.begin; i < range.end; ++i) outside |= values[i] | -Row{values[i] > last};
  return outside >= 0;
}

bool ascending(const Row* values, Range range) {
  Row descents = 0;
  for (Index i = range.begin + 1; i < range.end; ++i) descents |= -Row{values[i] < values[i - 1]};
  return descents == 0;
}

MapData on_host(const Context& context, MapData map) {
  for (Tensor* tensor : {&map.tap_starts, &map.inputs.order, &map.inputs.own, &map.inputs.other,
                         &map.outputs.order, &map.outputs.own, &map.outputs.other}) {
    *tensor = cuda::on_host(context, *tensor);
  }
  return map;
}

/// For some of a side's positions and pairs.
bool is_sound(const Side& side, const Side& opposite, std::span<const Index> starts,
              Range positions, Range pairs) {
  if (!all_below(data_of<Row>(side.order), positions, side.rows())) return false;
  const bool shared = side.other.data() == opposite.own.data();
  if (!shared && !all_below(data_of<Row>(side.other), pairs, opposite.rows())) return false;
  const Row* const own = data_of<Row>(side.own);
  for (auto end = std::ranges::upper_bound(starts, pairs.begin);
       end != starts.end() && end[-1] < pairs.end; ++end) {
    // From one pair earlier, so that the order across the border between two parts is checked too.
    const Range range = intersect({end[-1], *end}, {pairs.begin - 1, pairs.end});
    if (range.empty()) continue;
    if (own[range.begin] < 0 || own[range.end - 1] >= side.rows() || !ascending(own, range))
      return false;
  }
  return true;
}

bool is_sound(const Context& context, const MapData& map) {
  const Index count = map.inputs.own.shape()[0];
  const std::span starts(data_of<const Index>(map.tap_starts), map.tap_starts.shape()[0]);
  if (starts.front() != 0 || starts.back() > count || !std::ranges::is_sorted(starts)) return false;
  std::atomic<bool> sound = true;
  const int threads = useful_threads(context, 2.0 * static_cast<double>(count));
  parallel_for(context, threads, threads, [&](int, Index part) {
    const auto share_of = [&](Index total) {
      return nth_range(part, ceil_div(total, threads), total);
    };
    const Range pairs = share_of(starts.back());
    if (!is_sound(map.inputs, map.outputs, starts, share_of(map.inputs.rows()), pairs) ||
        !is_sound(map.outputs, map.inputs, starts, share_of(map.outputs.rows()), pairs)) {
      sound = false;
    }
  });
  return sound;
}

}  // namespace

void check_kernel_size(const Checker& check, const Dims& kernel_size) {
  bool fits = kernel_size.size() >= 1 && kernel_size.size() <= kMaxAxes;
  Index taps = 1;
  for (const Index size : kernel_size) {
    fits = fits && size >= 1 && size <= kMaxTaps / taps;
    if (fits) taps *= size;
  }
  if (!fits) {
    check.fail("kernel_size must hold 1 to ", kMaxAxes,
               " positive sizes, with at most 2^24 taps, got ", kernel_size);
  }
}

const MapData& check_map(Checker& check, const Context& context, const KernelMap& map) {
  const MapData& data = MapData::of(map);
  check_kernel_size(check, data.kernel_size);
  check_vector(check, data.tap_starts, DType::kInt64);
  check.shape({"kmap", data.tap_starts}, {element_count(data.kernel_size) + 1}, "[taps + 1]");
  for (const Side* side : {&data.inputs, &data.outputs}) {
    check_vector(check, side->order, DType::kInt32);
    check_row_count(check, "kmap", side->rows());
    if (side->tiles) {
      check_vector(check, *side->tiles, DType::kInt32);
      check.shape({"kmap", *side->tiles},
                  {Tiles::size(side->rows(), element_count(data.kernel_size))}, "[tiles]");
    }
    for (const Tensor* positions : {&side->own, &side->other}) {
      check_vector(check, *positions, DType::kInt32);
      check.shape({"kmap", *positions}, data.inputs.own.shape(), "[pairs]");
    }
  }
  if (!data.trusted && check.reads_indices(context) && !is_sound(context, on_host(context, data))) {
    check.fail("kmap must be as it was built, got indices that are out of range or order");
  }
  return data;
}

Pairs pairs_towards(const Checker& check, const MapData& map, const Side& targets) {
  const Side& sources = &targets == &map.inputs ? map.outputs : map.inputs;
  const Index taps = map.tap_starts.shape()[0] - 1;
  return {
      .taps = taps,
      .tap_starts = data_of<Index>(map.tap_starts),
      .targets = data_of<Row>(targets.own),
      .sources = data_of<Row>(targets.other),
      .target_rows = data_of<Row>(targets.order),
      .source_rows = data_of<Row>(sources.order),
      .num_targets = targets.rows(),
      .num_sources = sources.rows(),
      .count = check.on_gpu() ? targets.own.shape()[0] : data_of<Index>(map.tap_starts)[taps],
      .tiles = targets.tiles ? data_of<Row>(*targets.tiles) : nullptr,
      .listed = targets.own.data() != sources.other.data(),
      .alarm = check.on_gpu() ? cuda::alarm_for(check.device().index, check.op()) : cuda::Alarm{}};
}

void check_rows_of(const Checker& check, const Argument& matrix, const MapData& map,
                   const Side& side) {
  const std::string_view axes = &side == &map.inputs ? "[num_in, C]" : "[num_out, C]";
  check.floating(matrix);
  check.rank(matrix, 2, axes);
  check.shape(matrix, {side.rows(), matrix.view.shape()[1]}, axes);
}

}  // namespace gatherops::sparse
