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

/// Whether `part` is `whole`, but for fewer channels at the end.
bool is_prefix(const TensorView& part, const TensorView& whole) {
  const int last = whole.rank() - 1;
  if (part.data() != whole.data() || part.dtype() != whole.dtype() || part.rank() != whole.rank() ||
      last < 0 || part.empty() || part.shape()[last] > whole.shape()[last])
    return false;
  for (int axis = 0; axis <= last; ++axis) {
    if (axis < last && part.shape()[axis] != whole.shape()[axis]) return false;
    if (part.shape()[axis] > 1 && part.strides()[axis] != whole.strides()[axis]) return false;
  }
  return true;
}

bool is_same_view(const TensorView& a, const TensorView& b) {
  return is_prefix(a, b) && a.shape() == b.shape();
}

bool is_same_scale(const CacheScale& a, const CacheScale& b) {
  if (a.index() != b.index()) return false;
  if (const auto* number = std::get_if<double>(&a)) return *number == std::get<double>(b);
  const auto* tensor = std::get_if<TensorView>(&a);
  return tensor == nullptr || is_same_view(*tensor, std::get<TensorView>(b));
}

template <class Void>
BasicTensorView<Void> without_channels(const BasicTensorView<Void>& view) {
  return {view.data(), view.dtype(), with_last(without_last(view.shape()), 0), view.strides(),
          view.device()};
}

/// In latent attention (MLA), V is a part of K. Writing K then writes V, which is left empty here.
bool drop_aliased_values(attend::CacheWriteCall& call) {
  auto& [k, v] = call.tokens;
  auto& [k_cache, v_cache] = call.caches;
  if (!is_prefix(v_cache, k_cache) ||
      !(is_prefix(v, k) || (k.empty() && v.empty() && v.rank() == 3)) ||
      v.shape()[v.rank() - 1] != v_cache.shape()[v_cache.rank() - 1])
    return false;
  v = without_channels(v);
  v_cache = without_channels(v_cache);
  return true;
}

void check_tensors(Checker& check, const attend::CacheWriteCall& call) {
  const auto& [k, v] = call.tokens;
  const auto& [k_cache, v_cache] = call.caches;
  check_pair(check, {"k", k}, {"k_cache", k_cache});
  check_pair(check, {"v", v}, {"v_cache", v_cache});
  const Index tokens = k.shape()[0];
  const Index heads = k_cache.shape()[2];
  check.shape({"v_cache", v_cache}, with_last(without_last(k_cache.shape()), v.shape()[2]),
              "[blocks, page, Hkv, Dv]");
  check.shape({"v", v}, {tokens, heads, v.shape()[2]}, "[T, Hkv, Dv]");
  check.index_vector({"slots", call.slots}, "[T]");
  check.shape({"slots", call.slots}, {tokens}, "[T]");
}

void check_values_and_write(Checker& check, const Context& context,
                            const attend::CacheWriteCall& call) {
  const auto& [k, v] = call.tokens;
  const auto& [k_cache, v_cache] = call.caches;
  std::vector<Index> places;
  if (check.reads_indices(context)) places = load_indices(cuda::on_host(context, call.slots));
  check_slots(check, places, k_cache.shape()[0] * k_cache.shape()[1]);
  if (k_cache.dtype() == DType::kInt8) check_finite(check, context, {"k", k}, places);
  if (v_cache.dtype() == DType::kInt8) check_finite(check, context, {"v", v}, places);
  Dispatcher dispatcher(check, context);

  if (k.empty() && v.empty()) return;
  if (check.on_gpu()) return dispatcher.run(attend::kCudaCacheWrite, call);
  dispatcher.run(attend::kCpuCacheWrite, {call, std::move(places)});
}

}  // namespace

void write_kv_cache(const Context& context, const TensorView& k, const TensorView& v,
                    const MutableTensorView& k_cache, const MutableTensorView& v_cache,
                    const TensorView& slots, const CacheScale& k_scale, const CacheScale& v_scale) {
  Checker check("write_kv_cache");
  attend::CacheWriteCall call{{k, v}, {k_cache, v_cache}, slots};
  if (is_same_scale(k_scale, v_scale)) drop_aliased_values(call);
  check_tensors(check, call);
  call.scales = {attend::check_scale(check, context, "k_scale", k_scale, k, k_cache),
                 attend::check_scale(check, context, "v_scale", v_scale, v, v_cache)};
  if (call.scales[0].per_token || call.scales[1].per_token)
    check.fail("k_scale and v_scale must both be outputs of [blocks, page, Hkv], or neither");
  check_values_and_write(check, context, call);
}

void write_kv_cache(const Context& context, const TensorView& k, const TensorView& v,
                    const MutableTensorView& k_cache, const MutableTensorView& v_cache,
                    const TensorView& slots, const TokenScales& scales) {
  Checker check("write_kv_cache");
  attend::CacheWriteCall call{{k, v}, {k_cache, v_cache}, slots};
  const bool aliased = is_same_view(scales.k, scales.v) && drop_aliased_values(call);
  check_tensors(check, call);
  const auto admit = [&](int i, std::string_view name, const MutableTensorView& view) {
    check.output({name, view});
    attend::check_token_scales(check, {name, view}, call.tokens[i], call.caches[i]);
    call.token_scales[i] = view;
  };
  admit(0, "k_scale", scales.k);
  if (!aliased) admit(1, "v_scale", scales.v);
  check_values_and_write(check, context, call);
}

}  // namespace gatherops
