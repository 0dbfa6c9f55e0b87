#include "ops/sparse/conv/cuda/tiled_plan.h"

#include <algorithm>
#include <bit>

#include "core/dtype.h"
#include "cuda/chooser.h"
#include "ops/sparse/tiles.h"

namespace gatherops::sparse::tiled {
namespace {

constexpr Index kMaxBytes = Index{1} << 30;  // Of a weight, or between two rows.
constexpr Index kMaxChannels = 1 << 14;

/// 16-bit, in whole packs of 16 bytes.
bool has_packed_rows(const TensorView& matrix) {
  const Index pitch = matrix.shape()[0] > 1 ? 2 * matrix.strides()[0] : 0;
  return is_half(matrix.dtype()) && !matrix.empty() && cuda::has_aligned_packs(matrix) &&
         matrix.shape()[1] <= kMaxChannels && pitch >= 0 && pitch < kMaxBytes;
}

bool has_tiled_operands(const ConvCall& call) {
  return can_be_tiled(call.pairs) && has_packed_rows(call.sources) &&
         has_packed_rows(call.targets) && (!call.residual || has_packed_rows(*call.residual)) &&
         layout_of(call.weight);
}

Index block_columns(const ConvCall& call, const cuda::Capabilities& card) {
  const Index columns = call.targets.shape()[1];
  if (columns <= 32) return 32;
  // Wide blocks read less, but few rows need narrow ones to reach every multiprocessor.
  const Index wide_blocks = ceil_div(call.pairs.num_targets, kTileRows) * ceil_div(columns, 128);
  const bool fits = conv_shared_bytes(128, 2, call.pairs.taps) <= card.shared_bytes;
  if (columns <= 64 || 4 * wide_blocks < Index{3} * card.processors || !fits) return 64;
  return columns <= 96 ? 96 : 128;
}

}  // namespace

std::optional<WeightLayout> layout_of(const TensorView& weight) {
  const int kernel_axes = weight.rank() - 2;
  const Dims& shape = weight.shape();
  const Dims& strides = weight.strides();
  Index tap_stride = 0;
  Index taps = 1;
  for (int axis = kernel_axes - 1; axis >= 0; --axis) {
    if (shape[axis] == 1) continue;
    if (taps == 1) tap_stride = strides[axis];
    if (strides[axis] != taps * tap_stride) return std::nullopt;
    taps *= shape[axis];
  }
  const bool depth_last = strides[kernel_axes] == 1;
  const int line_axis = kernel_axes + (depth_last ? 1 : 0);
  const Index line_stride = strides[line_axis];
  const bool usable =
      (depth_last || strides[kernel_axes + 1] == 1) && line_stride >= 0 &&
      reinterpret_cast<std::uintptr_t>(weight.data()) % 16 == 0 && tap_stride % 8 == 0 &&
      line_stride % 8 == 0 &&
      // Loads that are switched off still have an address, in the padding.
      taps * std::abs(tap_stride) + (shape[line_axis] + 128) * line_stride < kMaxBytes / 2;
  if (!usable) return std::nullopt;
  return WeightLayout{static_cast<int>(2 * tap_stride), static_cast<int>(2 * line_stride),
                      depth_last};
}

Index conv_shared_bytes(Index columns, Index stages, Index taps) {
  return stages * 2 * kRoundTerms * (kTileRows + columns) +
         4 * (kTileRows + taps * (kTileRows + 1));
}

bool supports_conv(const ConvCall& call, const cuda::Capabilities& card) {
  return has_tiled_operands(call) &&
         conv_shared_bytes(block_columns(call, card), 2, call.pairs.taps) <= card.shared_bytes;
}

Config conv_config(const ConvCall& call, const cuda::Capabilities& card) {
  const Index columns = block_columns(call, card);
  Index stages = columns == 32 ? 2 : columns == 64 ? 4 : 3;
  while (conv_shared_bytes(columns, stages, call.pairs.taps) > card.shared_bytes) --stages;
  return {{"columns", columns}, {"stages", stages}};
}

Config narrow_config(const ConvCall& call, const cuda::Capabilities& card) {
  const Index depth = call.sources.shape()[1] <= 16 ? 16 : 32;
  const Index columns = depth == 16 && call.targets.shape()[1] <= 16 ? 16 : 32;
  const Index resident = Index{card.processors} * (columns == 16 ? 2 : 1);
  return {{"depth", depth},
          {"columns", columns},
          {"blocks", std::min(resident, ceil_div(call.pairs.num_targets, 64))}};
}

bool supports_narrow_conv(const ConvCall& call, const cuda::Capabilities& card) {
  if (!has_tiled_operands(call) || std::max(call.sources.shape()[1], call.targets.shape()[1]) > 32)
    return false;
  const Config config = narrow_config(call, card);
  return 2 * call.pairs.taps * config["depth"] * config["columns"] <= card.shared_bytes;
}

bool supports_gradient(const WeightGradientCall& call, const cuda::Capabilities& card) {
  return can_be_tiled(call.pairs) && has_packed_rows(call.features) &&
         has_packed_rows(call.grad_output) && card.shared_bytes >= 96 << 10;
}

Config gradient_config(const WeightGradientCall& call, const cuda::Capabilities& /*card*/) {
  // Two for each of an H100's multiprocessors. It is a constant, as the bits depend on it.
  constexpr Index kBlocks = 264;
  const Index rows = call.features.shape()[1];
  const Index columns = call.grad_output.shape()[1];
  const Index side =
      std::bit_ceil(static_cast<unsigned>(std::clamp<Index>(std::max(rows, columns), 16, 128)));
  const Index tiles = ceil_div(rows, side) * ceil_div(columns, side);
  // No tap takes more parts than it has rounds of 64 pairs or more.
  const Index useful = call.pairs.count / 64 + call.pairs.taps;
  return {{"side", side},
          {"parts", std::max(std::min(kBlocks / tiles, useful), call.pairs.taps + 2)}};
}

}  // namespace gatherops::sparse::tiled
