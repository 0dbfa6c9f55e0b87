#include "ops/deform_attn/cuda/dense_plan.h"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/dtype.h"
#include "core/element.h"
#include "core/views.h"

namespace gatherops::deform::dense {
namespace {

constexpr Index kMaxIndex = Index{1} << 30;
constexpr Index kMaxSide = (Index{1} << 15) - 1;  // A cell's row and column share an int.

constexpr Index kMaxUnseenPixels = Index{1} << 22;  // Then float32 holds any side's half pixels.

// Only a card can settle these three.
constexpr int kMostQueriesInBlock = 2048;
constexpr Index kPointsInTile = 2048;  // If they are spread evenly.
constexpr Index kWorkInStrip = 2000;   // Pixels and points together.

bool is_contiguous(const TensorView& view) {
  bool packed = reinterpret_cast<std::uintptr_t>(view.data()) % 16 == 0;
  const Dims strides = contiguous_strides(view.shape());
  for (int axis = 0; axis < view.rank(); ++axis) {
    packed &= view.shape()[axis] == 1 || view.strides()[axis] == strides[axis];
  }
  return packed;
}

bool has_dense_tensors(const Call& call) {
  const DType dtype = call.value.dtype();
  const auto is_dense = [&](const TensorView& view) {
    return (view.dtype() == dtype || view.dtype() == DType::kFloat32) && is_contiguous(view);
  };
  return (dtype == DType::kFloat32 || is_half(dtype)) && is_dense(call.value) &&
         is_dense(call.locations) && is_dense(call.weights) &&
         (!call.references || is_dense(*call.references));
}

bool has_dense_sizes(const Call& call) {
  const Dims& value = call.value.shape();
  if (call.value.empty() || call.weights.empty() || (value[3] != 16 && value[3] != 32))
    return false;
  return std::ssize(call.point_ends) <= kMaxLevels && call.points() <= kMaxPoints &&
         element_count(call.weights.shape()) < kMaxIndex &&
         value[0] * value[1] * value[2] < kMaxIndex &&
         call.weights.shape()[1] * value[2] < Index{1} << (31 - kCellBits);
}

Index side_of(const Call& call, Index level, int axis) {
  return load_index(call.shapes,
                    level * call.shapes.strides()[0] + axis * call.shapes.strides()[1]);
}

bool has_host_levels(const Call& call) {
  const auto on_host = [](const TensorView& table) {
    return table.device().type == DeviceType::kCpu;
  };
  return on_host(call.shapes) && (!call.starts || on_host(*call.starts));
}

/// Whether each level has points; and if the host can tell, pixels that follow the last level's.
bool has_dense_levels(const Call& call) {
  if (call.point_ends[0] == 0 ||
      std::ranges::adjacent_find(call.point_ends) != call.point_ends.end())
    return false;
  if (!has_host_levels(call)) {
    const bool both_on_device = !call.starts || call.starts->device() == call.shapes.device();
    return both_on_device && call.value.shape()[1] <= kMaxUnseenPixels;
  }
  Index pixels = 0;
  for (Index level = 0; level < std::ssize(call.point_ends); ++level) {
    const Index height = side_of(call, level, 0);
    const Index width = side_of(call, level, 1);
    if (std::min(height, width) < 1 || std::max(height, width) > kMaxSide ||
        (call.starts && load_index(*call.starts, level * call.starts->strides()[0]) != pixels)) {
      return false;
    }
    pixels += height * width;
  }
  return pixels == call.value.shape()[1];
}

Problem inputs_of(const Call& call) {
  const Dims& value = call.value.shape();
  Problem p{.value = call.value.data(),
            .locations = call.locations.data(),
            .weights = call.weights.data(),
            .dtype = call.value.dtype(),
            .location_dtype = call.locations.dtype(),
            .weight_dtype = call.weights.dtype(),
            .has_host_levels = has_host_levels(call),
            .batch = static_cast<int>(value[0]),
            .pixels = static_cast<int>(value[1]),
            .queries = static_cast<int>(call.locations.shape()[1]),
            .heads = static_cast<int>(value[2]),
            .channels = static_cast<int>(value[3]),
            .points = static_cast<int>(call.points()),
            .level_count = static_cast<int>(call.point_ends.size()),
            .box_scale = call.box_scale};
  if (call.references) {
    p.references = call.references->data();
    p.reference_dtype = call.references->dtype();
    p.reference_levels = static_cast<int>(call.references->shape()[2]);
    p.reference_size = static_cast<int>(call.references->shape()[3]);
  }
  for (int index = 0; index < p.level_count; ++index) {
    p.levels[index + 1].first_point = static_cast<int>(call.point_ends[index]);
    if (!p.has_host_levels) continue;
    Level& level = p.levels[index];
    level.height = static_cast<int>(side_of(call, index, 0));
    level.width = static_cast<int>(side_of(call, index, 1));
    p.levels[index + 1].first_pixel = level.first_pixel + level.height * level.width;
  }
  return p;
}

/// The lanes that hold one pixel's channels, 16 bytes each.
int lanes_of(const Problem& p) { return static_cast<int>(p.channels * size_of(p.dtype) / 16); }

bool covers_inputs(const Call& call) {
  if (call.mode != SamplingMode::kBilinear || !has_dense_tensors(call) || !has_dense_sizes(call) ||
      !has_dense_levels(call)) {
    return false;
  }
  // The softmax needs a lane for each point.
  const Problem p = inputs_of(call);
  return !p.fused() || p.points <= lanes_of(p) * parts_of(p);
}

Config as_config(int threads, Index span, QueryOrder order) {
  return {{"threads", threads}, {"span", span}, {"order", static_cast<Index>(order)}};
}

TiledLevel tiles_of(const Problem& p, int index) {
  const Level& level = p.levels[index];
  const Index points = Index{p.queries} * p.points_of(index);
  const Index cells = Index{level.width + 1} * (level.height + 1);
  int bits = std::countr_zero(static_cast<unsigned>(kSortThreads / (p.channels / 8)));
  while (bits > 0 && points << bits > kPointsInTile * cells) --bits;
  const int row_bits = bits / 2;
  const int column_bits = bits - row_bits;
  const int columns = (level.width >> column_bits) + 1;
  return {.points = p.points_of(index),
          .tile_columns = columns,
          .tile_width = (1 << column_bits) + 1,
          .column_bits = column_bits,
          .row_bits = row_bits,
          .chunks = static_cast<int>(ceil_div(points, kChunk)),
          .tiles = columns * ((level.height >> row_bits) + 1)};
}

}  // namespace

bool covers(const ForwardCall& call) { return covers_inputs(call) && is_contiguous(call.output); }

bool covers(const BackwardCall& call) {
  const auto& [value, locations, weights] = call.gradients;
  return covers_inputs(call) && is_contiguous(call.grad_output) &&
         (!value || is_contiguous(*value)) && (!locations || is_contiguous(*locations)) &&
         (!weights || is_contiguous(*weights));
}

Problem problem_of(const ForwardCall& call) {
  Problem p = inputs_of(call);
  p.output = call.output.data();
  return p;
}

Problem problem_of(const BackwardCall& call) {
  const auto data = [](const std::optional<MutableTensorView>& gradient) {
    return gradient ? gradient->data() : nullptr;
  };
  Problem p = inputs_of(call);
  p.grad_output = call.grad_output.data();
  p.grad_value = data(call.gradients.value);
  p.grad_locations = data(call.gradients.sampling_locations);
  p.grad_weights = data(call.gradients.attention_weights);
  return p;
}

int parts_of(const Problem& p) {
  if (p.channels == 32) return 16 / lanes_of(p);
  return p.points <= lanes_of(p) ? 1 : 4;
}

Config small_rows_config(const Problem& p) {
  return as_config(kSmallBlock, 2 * kSmallBlock / (8 * parts_of(p)), QueryOrder::kGiven);
}

Config rows_config(const Problem& p, const cuda::Capabilities& card, bool backward) {
  if (p.rows() < Index{kLargeBlock} * card.processors) return small_rows_config(p);
  // Whole waves of blocks, each with one cache line's worth of heads.
  const Index lines = p.batch * ceil_div(p.heads, 8 / lanes_of(p));
  const Index waves = ceil_div(lines * ceil_div(p.queries, kMostQueriesInBlock), card.processors);
  const QueryOrder order = p.queries == p.pixels      ? QueryOrder::kBands
                           : p.queries <= kMostSorted ? QueryOrder::kSorted
                                                      : QueryOrder::kGiven;
  return as_config(backward ? large_backward_block(p.fused()) : kLargeBlock,
                   ceil_div(p.queries, waves * card.processors / lines), order);
}

bool fits_tiles(const Problem& p) {
  if (!p.has_host_levels) return false;
  for (int index = 0; index < p.level_count; ++index) {
    const TiledLevel level = tiles_of(p, index);
    if (level.tiles > 1 << kTileBits || level.chunks > kSortThreads) return false;
  }
  return true;
}

bool fits_strips(const Problem& p) {
  if (!p.has_host_levels) return false;
  for (int index = 0; index < p.level_count; ++index) {
    const bool two_rows_fit = 2 * (p.levels[index].width + 1) <= 1 << kStripBits;
    if (!two_rows_fit || p.queries * p.points_of(index) > kChunk) return false;
  }
  return true;
}

TilePlan plan_tiles(const Problem& p) {
  TilePlan plan{};
  for (int index = 0; index < p.level_count; ++index) plan[index] = tiles_of(p, index);
  for (int index = 0; index < p.level_count; ++index) {
    const TiledLevel& level = plan[index];
    TiledLevel& next = plan[index + 1];
    next.first_chunk = level.first_chunk + level.chunks;
    next.first_tile = level.first_tile + level.tiles;
    next.first_start = level.first_start + level.chunks * (level.tiles + 1);
    next.first_seam =
        level.first_seam + level.tiles * ((1 << level.row_bits) + 1) * level.tile_width.value();
  }
  return plan;
}

StripPlan plan_strips(const Problem& p) {
  StripPlan plan{};
  for (int index = 0; index < p.level_count; ++index) {
    const Level& level = p.levels[index];
    const Index work = Index{level.height} * level.width + Index{p.queries} * p.points_of(index);
    const Index rows = std::min<Index>((1 << kStripBits) / (level.width + 1) - 1,
                                       ceil_div(level.height, ceil_div(work, kWorkInStrip)));
    plan[index].points = p.points_of(index);
    plan[index].width = level.width;
    plan[index].strip_rows = static_cast<int>(rows);
    plan[index + 1].first_strip =
        plan[index].first_strip + static_cast<int>(ceil_div(level.height, rows));
  }
  return plan;
}

}  // namespace gatherops::deform::dense
