#pragma once

// The index arithmetic of FlashAttention's call that appends to a cache, in one pass. rope,
// write_kv_cache and paged_attention then do the work, and refuse the bad slots and lengths.

#include <algorithm>
#include <array>
#include <optional>

#include "core/arithmetic.h"
#include "gatherops/context.h"
#include "ops/attention/call.h"

namespace gatherops::attend {

struct AppendSizes {
  Index queries;  ///< Of each sequence, like the next.
  Index new_tokens;
  Index blocks;
  Index page_size;
};

struct AngleRows {
  TensorView table;        ///< [positions, pairs]
  MutableTensorView rows;  ///< [B, steps, pairs]: from each sequence's length on.
};

/// The results are int64.
struct AppendCall {
  TensorView cache_seqlens;               ///< [B]
  std::optional<TensorView> block_table;  ///< Without it, sequence b has the one block b.
  std::array<AngleRows, 2> angles;        ///< The cosines and the sines.
  AppendSizes sizes;
  MutableTensorView slots;         ///< [B * new_tokens]
  MutableTensorView kv_lens;       ///< [B]
  MutableTensorView cu_seqlens_q;  ///< [B + 1]
  MutableTensorView cache_rows;    ///< [B]: 0, 1, 2 and so on, for a call without a table.

  [[nodiscard]] Index batch() const { return cache_seqlens.shape()[0]; }
  [[nodiscard]] Index pages() const { return block_table ? block_table->shape()[1] : 1; }
};

void plan_cache_append(const Context& context, const AppendCall& call);

/// A length that no sum overflows, and that is as bad as it was.
constexpr Index capped_length(Index length) {
  return std::clamp<Index>(length, -2 * kFarthest, 2 * kFarthest);
}

/// The slot of a sequence's new token. It is past the cache if the table has none, and -1 if a
/// later token takes the same one, as padding requests do.
template <class LengthOf, class BlockOf>
constexpr Index slot_of_new_token(const AppendSizes& sizes, Index batch, Index pages,
                                  Index sequence, Index step, const LengthOf& length_of,
                                  const BlockOf& block_of) {
  const Index page_size = sizes.page_size;
  const Index position = length_of(sequence) + step;
  const bool has_page = position >= 0 && position / page_size < pages;
  const Index block = has_page ? block_of(sequence, position / page_size) : -1;
  if (block < 0 || block >= sizes.blocks) return sizes.blocks * page_size;
  const Index offset = position % page_size;
  for (Index other = sequence; other < batch; ++other) {
    const Index length = length_of(other);
    const Index first = other == sequence ? position + 1 : std::max<Index>(length, 0);
    for (Index page = (first - offset + page_size - 1) / page_size;
         page < pages && page * page_size + offset < length + sizes.new_tokens; ++page) {
      if (block_of(other, page) == block) return -1;
    }
  }
  return block * page_size + offset;
}

}  // namespace gatherops::attend
