// The front end of write_kv_cache.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "core/element.h"
#include "core/head_rows.h"
#include "core/views.h"
#include "frontend/dispatcher.h"
#include "gatherops/attention.h"
#include "ops/attention/cache_format.h"
#include "ops/attention/cpu/choose.h"
#include "ops/attention/cuda/choose.h"

namespace gatherops {
namespace {

void check_pair(Checker& check, const Argument& tokens, const Argument& cache) {
  check.input(tokens);
  check.output(cache);
  check.floating(tokens);
  attend::check_cache_dtype(check, cache, tokens);
  check.rank(cache, 4, "[blocks, page, Hkv, D]");
  check.rank(tokens, 3, "[T, Hkv, D]");
  const Dims& shape = cache.view.shape();
  check.shape(tokens, {tokens.view.shape()[0], shape[2], shape[3]}, "[T, Hkv, D]");
}

void check_slots(const Checker& check, const std::vector<Index>& slots, Index capacity) {
  std::vector<std::pair<Index, Index>> used;
  for (Index token = 0; token < std::ssize(slots); ++token) {
    if (slots[token] >= capacity) {
      check.fail("slots must be below the cache's ", capacity, " slots, got ", slots[token],
                 " for token ", token);
    }
    if (slots[token] >= 0) used.emplace_back(slots[token], token);
  }
  std::ranges::sort(used);
  const auto repeat = std::ranges::adjacent_find(used, {}, &std::pair<Index, Index>::first);
  if (repeat != used.end()) {
    check.fail("slots must not repeat, got ", repeat->first, " for tokens ", repeat->second,
               " and ", repeat[1].second);
  }
}

/// Reads bits, with no early exit, so that the compiler can use vectors.
template <class Word>
bool has_finite_words(const Rows& row) {
  const DTypeInfo format = info_of(row.dtype);
  const auto exponent =
      static_cast<Word>(((2ULL * format.exponent_bias) + 1) << format.fraction_bits);
  Word special = 0;
  for (Index c = 0; c < row.columns; ++c) {
    Word word = 0;
    std::memcpy(&word, row.data + c * sizeof(Word), sizeof(Word));
    special |= static_cast<Word>((word & exponent) == exponent);
  }
  return special == 0;
}

/// int8 has no value that would show an infinity or a NaN to the call that reads it.
void check_finite(const Checker& check, const Context& context, const Argument& tokens,
                  const std::vector<Index>& slots) {
  if (tokens.view.empty() || slots.empty()) return;
  const Tensor on_host = cuda::on_host(context, tokens.view);
  const HeadRows rows(as_one_sample(TensorView(on_host)));
  const Index size = size_of(tokens.view.dtype());
  for (Index token = 0; token < std::ssize(slots); ++token) {
    for (Index head = 0; slots[token] >= 0 && head < tokens.view.shape()[1]; ++head) {
      const Rows row = rows.from(0, token, head);
      if (row.column_bytes == nullptr && size <= 4 &&
          (size == 2 ? has_finite_words<std::uint16_t>(row) : has_finite_words<std::uint32_t>(row)))
        continue;
      for (Index c = 0; c < row.columns; ++c) {
        if (std::isfinite(get(row, 0, c))) continue;
        check.fail(tokens.name, " must be finite for an int8 cache, got ", get(row, 0, c),
                   " for token ", token);
      }
    }
  }
}

}  // namespace

void write_kv_cache(const Context& context, const TensorView& k, const TensorView& v,
                    const MutableTensorView& k_cache, const MutableTensorView& v_cache,
                    const TensorView& slots, const CacheScale& k_scale, const CacheScale& v_scale) {
  Checker check("write_kv_cache");
  check_pair(check, {"k", k}, {"k_cache", k_cache});
  check_pair(check, {"v", v}, {"v_cache", v_cache});
  const Index tokens = k.shape()[0];
  const Index page = k_cache.shape()[1];
  const Index heads = k_cache.shape()[2];
  check.shape({"v_cache", v_cache}, with_last(without_last(k_cache.shape()), v.shape()[2]),
              "[blocks, page, Hkv, Dv]");
  check.shape({"v", v}, {tokens, heads, v.shape()[2]}, "[T, Hkv, Dv]");
  check.index_vector({"slots", slots}, "[T]");
  check.shape({"slots", slots}, {tokens}, "[T]");
  const std::array scales{attend::check_scale(check, context, "k_scale", k_scale, k, k_cache),
                          attend::check_scale(check, context, "v_scale", v_scale, v, v_cache)};
  std::vector<Index> places;
  if (check.reads_indices(context)) places = load_indices(cuda::on_host(context, slots));
  check_slots(check, places, k_cache.shape()[0] * page);
  if (k_cache.dtype() == DType::kInt8) check_finite(check, context, {"k", k}, places);
  if (v_cache.dtype() == DType::kInt8) check_finite(check, context, {"v", v}, places);
  Dispatcher dispatcher(check, context);

  if (k.empty() && v.empty()) return;
  const attend::CacheWriteCall call{{k, v}, {k_cache, v_cache}, slots, scales};
  if (check.on_gpu()) return dispatcher.run(attend::kCudaCacheWrite, call);
  dispatcher.run(attend::kCpuCacheWrite, {call, std::move(places)});
}

}  // namespace gatherops
