#include "ops/attention/cuda/choose.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/dtype.h"
#include "ops/attention/cuda/tiling.h"

namespace gatherops::attend {
namespace {

using cuda::all_aligned;
using cuda::Capabilities;

struct Splitting {
  explicit Splitting(const Call& call) {
    const Index group = call.q.shape()[2] / call.k.shape()[2];
    const Index most_queries = call.dense || call.tables.cu_seqlens_q ? call.q.shape()[1] : 1;
    queries = std::clamp<Index>(kSplitRows / group, 1, most_queries);
    has_long = may_have_long_sequence(call, queries);
    if (!has_long || !call.dense) {
      splits = std::clamp<Index>(ceil_div(call.most_keys(), kShortestSplit), 1, kMaxSplits);
    }
  }

  Index queries;
  Index splits = 1;
  bool has_long;
};

Config simt_config(const Call& call, const Capabilities& /*card*/) {
  const Splitting splitting(call);
  return {{"split_queries", splitting.queries}, {"splits", splitting.splits}};
}

/// The place in kFlashTiles of the best tile that holds the call's heads and fits the card.
std::optional<Index> flash_tile(const Call& call, const Capabilities& card, bool splits_keys) {
  const auto found = std::ranges::find_if(kFlashTiles, [&](const FlashTile& tile) {
    return tile.splits_keys == splits_keys &&
           tile.head >= std::max(call.q.shape()[3], call.v.shape()[3]) &&
           tile.shared_bytes() <= card.shared_bytes &&
           (!tile.only_plain_scores ||
            (has_plain_scores(call) && !call.dropout.active() && !is_quantized(call.k.dtype())));
  });
  return found != kFlashTiles.end() ? std::optional(found - kFlashTiles.begin()) : std::nullopt;
}

bool has_mma(const Capabilities& card) { return card.architecture >= 80; }

/// The flash kernel unrolls a path for each of these dtypes, with offsets of 32 bits.
bool has_usual_mask(const Call& call) {
  if (!call.mask) return true;
  const DType dtype = call.mask->dtype();
  const Index step = call.mask->shape()[3] > 1 ? call.mask->strides()[3] : 0;
  return (dtype == call.q.dtype() || dtype == DType::kBool || dtype == DType::kFloat32) &&
         std::in_range<int>(step);
}

bool supports_flash(const Call& call, const Capabilities& card) {
  const auto [q, cache, output] = call.dtypes();
  return is_half(q) && has_usual_mask(call) && (cache == q || is_quantized(cache)) && output == q &&
         !call.k_scale.per_token && !call.v_scale.per_token &&
         all_aligned(call.q, call.k, call.v, call.output) && flash_tile(call, card, false) &&
         flash_tile(call, card, true);
}

Config flash_config(const Call& call, const Capabilities& card) {
  const Splitting splitting(call);
  const Index long_tile = flash_tile(call, card, false).value_or(0);
  const Index split_tile = flash_tile(call, card, true).value_or(0);
  const FlashTile& shown = kFlashTiles[splitting.has_long ? long_tile : split_tile];
  return {{"head", shown.head},         {"tile_rows", shown.rows()},
          {"tile_keys", shown.keys},    {"split_queries", splitting.queries},
          {"splits", splitting.splits}, {"long_tile", long_tile},
          {"split_tile", split_tile}};
}

Index widest_head(const Call& call) { return std::max(call.q.shape()[3], call.v.shape()[3]); }

/// wgmma is in no later architecture.
bool is_hopper(const Capabilities& card) {
  return GATHEROPS_HAS_SM90 && card.architecture == 90 && card.shared_bytes >= kHopperSharedBytes;
}

/// The kernels fold a positive scale into the exponent, with neither an overflow nor a zero.
bool has_bare_scores(const Call& call) {
  return call.scale > 1e-30 && call.scale < 1e30 && !call.mask && !call.slopes &&
         !call.dropout.active();
}

bool supports_hopper(const Call& call, const Capabilities& card) {
  // The softcap joins the factor in the exponent too.
  const bool has_usual_softcap = !call.softcap || (*call.softcap >= 0x1p-8 && *call.softcap <= 256);
  return supports_flash(call, card) && call.k.dtype() == call.q.dtype() && has_bare_scores(call) &&
         has_usual_softcap && call.k_scale.is_one() && call.v_scale.is_one() &&
         Splitting(call).has_long &&
         // It counts its tiles, of which each sequence has a spare, and the pages in 32 bits.
         call.batch * call.k.shape()[2] <= kMaxCudaCount && call.k.shape()[0] <= kMaxCudaCount;
}

Config hopper_config(const Call& call, const Capabilities& card) {
  const Splitting splitting(call);
  const auto* const tile =
      std::ranges::lower_bound(kHopperTiles, widest_head(call), {}, &HopperTile::head);
  return {{"head", tile->head},
          {"tile_rows", tile->rows},
          {"tile_keys", tile->keys},
          {"split_queries", splitting.queries},
          {"splits", splitting.splits},
          {"long_tile", tile - kHopperTiles.begin()},
          {"split_tile", flash_tile(call, card, true).value_or(0)},
          {"blocks", card.processors}};
}

bool supports_flash_backward(const BackwardCall& call, const Capabilities& /*card*/) {
  const auto aligned = [](const std::optional<MutableTensorView>& gradient) {
    return !gradient || all_aligned(*gradient);
  };
  const AttentionGradients& to = call.gradients;
  return is_half(call.q.dtype()) && widest_head(call) <= kBackwardHeads.back() && !call.q.empty() &&
         !call.v.empty() && all_aligned(call.q, call.k, call.v, call.grad_output) &&
         aligned(to.q) && aligned(to.k) && aligned(to.v);
}

Config flash_backward_config(const BackwardCall& call, const Capabilities& /*card*/) {
  return {{"head", *std::ranges::lower_bound(kBackwardHeads, widest_head(call))}};
}

bool supports_hopper_backward(const BackwardCall& call, const Capabilities& card) {
  return supports_flash_backward(call, card) && has_bare_scores(call) && !call.softcap;
}

Config hopper_backward_config(const BackwardCall& call, const Capabilities& /*card*/) {
  return {{"head", widest_head(call) <= 64 ? 64 : 128}};
}

Config merge_config(const MergeCall& call, const Capabilities& /*card*/) {
  return {{"aligned", !call.out.empty() && all_aligned(call.outs[0], call.outs[1], call.out)}};
}

bool only_copies(const CacheWriteCall& call, const Capabilities& /*card*/) {
  return !call.converts();
}

Config write_config(const CacheWriteCall& call, const Capabilities& /*card*/) {
  return {{"aligned", all_aligned(call.tokens[0], call.tokens[1], call.caches[0], call.caches[1])}};
}

}  // namespace

constinit const cuda::Chooser<Call> kCudaAttention{
    {GATHEROPS_SM90_KERNEL(kCudaAttention, flash_sm90), .runs_on = is_hopper,
     .supports = supports_hopper, .by_default = kOffByDefault, .configure = hopper_config},
    {GATHEROPS_CUDA_KERNEL(kCudaAttention, flash_sm80), .runs_on = has_mma,
     .supports = supports_flash, .configure = flash_config},
    {GATHEROPS_CUDA_KERNEL(kCudaAttention, attention_simt), .configure = simt_config},
};

constinit const cuda::Chooser<BackwardCall> kCudaAttentionBackward{
    {GATHEROPS_SM90_KERNEL(kCudaAttentionBackward, flash_backward_sm90), .runs_on = is_hopper,
     .supports = supports_hopper_backward, .by_default = kOffByDefault,
     .configure = hopper_backward_config},
    {GATHEROPS_CUDA_KERNEL(kCudaAttentionBackward, flash_backward_sm80), .runs_on = has_mma,
     .supports = supports_flash_backward, .configure = flash_backward_config},
    {GATHEROPS_CUDA_KERNEL(kCudaAttentionBackward, attention_backward_simt)},
};

constinit const cuda::Chooser<MergeCall> kCudaMerge{
    {GATHEROPS_CUDA_KERNEL(kCudaMerge, merge_cuda), .configure = merge_config},
};

constinit const cuda::Chooser<MergeBackwardCall> kCudaMergeBackward{
    {GATHEROPS_CUDA_KERNEL(kCudaMergeBackward, merge_backward_cuda)},
};

constinit const cuda::Chooser<CacheWriteCall> kCudaCacheWrite{
    {GATHEROPS_CUDA_KERNEL(kCudaCacheWrite, write_kv_cache_cuda), .supports = only_copies,
     .configure = write_config},
    {GATHEROPS_CUDA_KERNEL(kCudaCacheWrite, write_kv_cache_converting)},
};

constinit const cuda::Chooser<AppendCall> kCudaAppendPlan{
    {GATHEROPS_CUDA_KERNEL(kCudaAppendPlan, plan_append_cuda)},
};

}  // namespace gatherops::attend
