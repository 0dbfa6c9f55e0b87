#include <algorithm>
#include <array>
#include <iterator>
#include <numeric>

#include "conformance/operands.h"
#include "core/element.h"
#include "core/text.h"
#include "gatherops/attention.h"
#include "ops/attention/cache_cases.h"

namespace gatherops::conformance {
namespace {

enum class View : std::uint8_t { kDense, kPacked, kPaged };

enum class Data : std::uint8_t {
  kAny,
  kAligned,  ///< And 16-bit, for tensor cores.
  /// Also with wide heads, many queries and plain scores, as in a language model's prompt. That
  /// has tiles of its own, which the others' draws seldom reach.
  kPrompt,
  /// Aligned, with no mask, ALiBi or dropout, and with tiles and steps enough to go around the
  /// Hopper kernels' rings.
  kLong
};

enum class Extra : std::uint8_t { kNone, kBackward, kNarrowCache, kTokenScales };

std::vector<Index> offsets_of(const std::vector<Index>& lengths) {
  std::vector<Index> offsets(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  return offsets;
}

/// In place of the draws, for a GPU's tiles that they seldom reach.
struct WideHeads {
  DType dtype;
  DType cache;
  Index channels;
};

class AttentionDraft : Operands {
 public:
  AttentionDraft(View view, int index, Data data = Data::kAny, Extra extra = Extra::kNone,
                 const std::optional<WideHeads>& wide = std::nullopt)
      : Operands(3 * index + static_cast<int>(view)),
        view_(view),
        backward_(extra == Extra::kBackward) {
    draw_sizes(index);
    if (backward_ && index % 8 == 0 && index % 3 != 0) draw_many_rows();
    if (data != Data::kAny) {
      aligned = true;
      dtype = random.pick({DType::kFloat16, DType::kBFloat16});
      const Index widest = backward_ ? 128 : 256;
      const Index pack = extra == Extra::kNarrowCache ? 16 : 8;
      channels_ = std::min<Index>(round_up(channels_, pack), widest);
      value_channels_ = std::min<Index>(round_up(value_channels_, pack), widest);
    }
    if (wide) {
      dtype = wide->dtype;
      channels_ = value_channels_ = wide->channels;
      batch_ = heads_ = 2;
      kv_heads_ = 1;
      queries_ = {1, 20};
      keys_ = {70, 45};
    }
    const bool plain = data == Data::kPrompt || data == Data::kLong;
    if (data == Data::kPrompt) draw_prompt(index);
    if (data == Data::kLong) draw_long(index);
    draw_options(plain);
    if (data == Data::kLong && !backward_ && random.chance(0.3))
      options_.softcap = random.pick({0.5, 30.0, 256.0});
    const Index tokens = offsets_of(queries_).back();
    const Dims rows =
        view == View::kDense ? Dims{batch_, queries_[0], heads_} : Dims{tokens, heads_};
    places_.q = add_random("q", dtype, with_last(rows, channels_), 2);
    add_keys();
    if (extra == Extra::kNarrowCache)
      narrow_cache(wide ? wide->cache : draw_cache_dtype(random, dtype));
    if (extra == Extra::kTokenScales) scale_each_token();
    if (view != View::kDense)
      places_.cu_q = add_indices("cu_seqlens_q", {batch_ + 1}, offsets_of(queries_));
    add_optional_inputs(tokens, plain);
    places_.output = add("output", dtype, with_last(rows, value_channels_));
    if (random.chance(0.7)) places_.lse = add("lse", sum_dtype(dtype), rows);
    if (backward_) add_gradients(rows);
    if (index % 5 == 3 && !plain) add_dropout();
    if (dtype == DType::kBFloat16 && !backward_ && random.chance(0.5))
      options_.precision = Precision::kFast;
    description_ = concat("case ", index, " (", dtype, " q ", list[places_.q].shape, ", ",
                          list[places_.v].dtype, " v ", list[places_.v].shape, ")");
  }

  Case finish() && {
    return {
        .description = std::move(description_),
        .operands = std::move(list),
        .call =
            [view = view_, at = places_, fixed = options_](const Context& context, Views views) {
              AttentionOptions options = fixed;
              if (at.mask) options.mask = views[*at.mask];
              if (at.q_offset) options.q_offset = TensorView(views[*at.q_offset]);
              if (at.slopes) options.alibi_slopes = views[*at.slopes];
              if (at.sinks) options.sinks = views[*at.sinks];
              if (at.seed) options.dropout_seed = TensorView(views[*at.seed]);
              if (at.lse) options.lse = views[*at.lse];
              if (view == View::kDense) {
                attention(context, views[at.q], views[at.k], views[at.v], views[at.output],
                          options);
              } else if (view == View::kPacked) {
                varlen_attention(context, views[at.q], views[at.k], views[at.v], views[at.cu_q],
                                 views[at.key_counts], views[at.output], options);
              } else {
                paged_attention(context, views[at.q],
                                {views[at.k], views[at.v], views[at.table], views[at.key_counts],
                                 at.scales[0].among(views), at.scales[1].among(views)},
                                views[at.cu_q], views[at.output], options);
              }
              if (at.incoming) differentiate(context, view, at, *at.incoming, views, options);
            },
        .rounds_weights = true,
        .rounds_gradients = backward_,
        .fast = options_.precision == Precision::kFast};
  }

 private:
  struct Places {
    std::size_t q, k, v, cu_q, key_counts, table, output;
    std::optional<std::size_t> mask, q_offset, slopes, sinks, lse, seed;
    std::optional<std::size_t> incoming, grad_lse, grad_q, grad_k, grad_v, grad_sinks;
    std::array<DraftScale, 2> scales;
  };

  static void differentiate(const Context& context, View view, const Places& at,
                            std::size_t grad_output, Views views, const AttentionOptions& options) {
    const auto given = [&](std::optional<std::size_t> place) {
      return place ? std::optional(views[*place]) : std::nullopt;
    };
    const ResultGradients incoming{views[grad_output], given(at.grad_lse)};
    const AttentionGradients to{given(at.grad_q), given(at.grad_k), given(at.grad_v),
                                given(at.grad_sinks)};
    std::optional<AttentionResults> results;
    if (at.lse) results = {views[at.output], views[*at.lse]};
    if (view == View::kDense) {
      attention_backward(context, views[at.q], views[at.k], views[at.v], incoming, to, options,
                         results);
    } else {
      varlen_attention_backward(context, views[at.q], views[at.k], views[at.v], views[at.cu_q],
                                views[at.key_counts], incoming, to, options, results);
    }
  }

  void add_gradients(const Dims& rows) {
    places_.incoming = add_random("grad_output", dtype, with_last(rows, value_channels_), 0.5);
    if (random.chance(0.4)) places_.grad_lse = add_random("grad_lse", sum_dtype(dtype), rows);
    const auto maybe = [&](std::optional<std::size_t> input) -> std::optional<std::size_t> {
      if (!input || random.chance(0.15)) return std::nullopt;
      return add(list[*input].name + "'s gradient", dtype, Dims(list[*input].shape));
    };
    places_.grad_q = maybe(places_.q);
    places_.grad_k = maybe(places_.k);
    places_.grad_v = maybe(places_.v);
    places_.grad_sinks = maybe(places_.sinks);
  }

  void add_dropout() {
    options_.dropout_p = random.pick({0.1, 0.3, 0.3, 1.0});
    options_.dropout_seed = random.integer(-1000, 1000);
    if (random.chance(0.5))
      places_.seed = add_indices("dropout_seed", {1}, {random.integer(0, 1000)});
  }

  /// Cases take turns at being long (keys are cut), wide, tall (many row blocks) or small.
  void draw_sizes(int index) {
    const bool is_long = index % 8 == 0;
    const bool is_wide = index % 8 == 1;
    const bool is_tall = index % 8 == 2;
    const bool is_small = !is_long && !is_wide && !is_tall;
    batch_ = is_small ? random.integer(1, 3) : random.integer(1, 2);
    kv_heads_ = is_small ? random.integer(1, 3) : random.integer(1, 2);
    heads_ = kv_heads_ * (is_tall ? random.integer(1, 3) : random.pick({1, 2, 3, 4, 5, 7}));
    channels_ = is_wide ? random.pick({72, 80, 96, 128, 192, 256, 576})
                        : random.integer(1, is_small ? 36 : 18);
    value_channels_ = is_wide ? std::min<Index>(channels_, random.pick({128, 512}))
                              : random.integer(1, is_small ? 36 : 18);
    for (Index b = 0; b < batch_; ++b) {
      const Index most_queries = is_tall    ? 120
                                 : is_small ? random.pick({1, 3, 24})
                                            : random.pick({1, 6});
      const bool same = view_ == View::kDense && b > 0;
      queries_.push_back(same ? queries_[0]
                         : random.chance(0.04)
                             ? 0
                             : random.integer((most_queries + 1) / 2, most_queries));
      keys_.push_back(same                  ? keys_[0]
                      : is_long             ? random.integer(1024, 1700)
                      : random.chance(0.04) ? 0
                                            : random.integer(1, is_tall ? 230 : 110));
    }
  }

  /// With rows enough for several parts, and few keys so that it stays quick.
  void draw_many_rows() {
    batch_ = kv_heads_ = 1;
    heads_ = 4;
    channels_ = value_channels_ = 8;
    queries_ = {random.integer(260, 400)};
    keys_ = {random.integer(8, 30)};
  }

  void draw_prompt(int index) {
    dtype = index % 2 == 0 ? DType::kFloat16 : DType::kBFloat16;
    batch_ = kv_heads_ = 1;
    heads_ = random.integer(1, 3);
    channels_ = std::array<Index, 4>{128, 96, 128, 256}[index / 2 % 4];
    value_channels_ = random.chance(0.7) ? channels_ : 72;
    queries_ = {random.integer(130, 160) / heads_};
    keys_ = {random.integer(65, 150)};
  }

  /// Packed sequences are long, short enough to be split, or empty.
  void draw_long(int index) {
    dtype = index / 6 % 2 == 0 ? DType::kFloat16 : DType::kBFloat16;
    const Index padded = Index{64} << index / 2 % (backward_ ? 2 : 3);
    channels_ = random.chance(0.5) ? padded : padded / 2 + 8 * random.integer(1, 3);
    value_channels_ = random.chance(0.7) ? channels_ : 8 * random.integer(1, padded / 8);
    batch_ = view_ == View::kDense ? random.integer(1, 2) : 3;
    kv_heads_ = batch_ == 1 ? 2 : 1;
    heads_ = kv_heads_ * random.pick({1, 2, 3, 8});
    const Index rows = padded == 64 ? random.integer(200, 420) : random.integer(130, 280);
    queries_.assign(batch_, rows * kv_heads_ / heads_);
    keys_.assign(batch_, padded == 64 ? random.integer(260, 560) : random.integer(140, 400));
    if (view_ == View::kDense) return;
    queries_[0] = random.pick({0, 1, 2});
    keys_[2] = random.pick({0, 1, 70});
    queries_[2] = random.integer(17, 40);
  }

  void draw_options(bool plain) {
    options_.causal = random.chance(0.5);
    if (random.chance(0.25)) options_.window.left = random.integer(0, keys_[0]);
    if (random.chance(0.15)) options_.window.right = random.integer(0, 20);
    if (random.chance(0.15)) options_.q_offset = random.integer(-5, keys_[0] + 5);
    if (random.chance(0.2)) options_.scale = random.real(plain ? 0.01 : -0.1, 0.1);
    if (!plain && random.chance(0.25)) options_.softcap = random.pick({0.5, 30.0});
  }

  void add_keys() {
    Dims rows{batch_, keys_[0], kv_heads_};
    std::vector<bool> used;
    if (view_ == View::kPacked) {
      // Keys outside every sequence must get gradients too.
      const Index spare = backward_ ? random.integer(0, 2) : 0;
      std::vector<Index> offsets = offsets_of(keys_);
      for (Index& offset : offsets) offset += spare;
      rows = {offsets.back() + spare, kv_heads_};
      places_.key_counts = add_indices("cu_seqlens_k", {batch_ + 1}, offsets);
    } else if (view_ == View::kPaged) {
      const Index page = random.pick({1, 3, 16, 50});
      used = add_page_table(page);
      rows = {std::ssize(used) / page, page, kv_heads_};
      places_.key_counts = add_indices("kv_lens", {batch_}, keys_);
    }
    places_.k = add_random("k", dtype, with_last(rows, channels_));
    places_.v = add_random("v", dtype, with_last(rows, value_channels_));

    for (const std::size_t place : {places_.k, places_.v}) {
      std::vector<double> values = list[place].values.value_or(std::vector<double>());
      for (std::size_t i = 0; i < values.size() && !used.empty(); ++i) {
        if (!used[i / (values.size() / used.size())]) values[i] = kNaN;
      }
      // A NaN in K must reach the queries that see it, and no others.
      if (place == places_.k && !backward_ && !values.empty() && random.chance(0.15))
        values[random.integer(0, std::ssize(values) - 1)] = kNaN;
      list[place].values = std::move(values);
    }
  }

  /// The stored values fill an 8-bit dtype's range, and the real ones stay within 1.
  void narrow_cache(DType stored) {
    const double range = is_quantized(stored) ? bounds_of(stored).highest : 1;
    for (const std::size_t place : {places_.k, places_.v}) {
      std::vector<double> values = list[place].values.value_or(std::vector<double>());
      for (double& value : values) value *= range;
      list[place].dtype = stored;
      list[place].values = std::move(values);
    }
    places_.scales = {DraftScale::draw(*this, "k_scale", kv_heads_, 1 / range),
                      DraftScale::draw(*this, "v_scale", kv_heads_, 1 / range)};
  }

  void scale_each_token() {
    const DType stored = random.pick({DType::kFloat8E4M3, DType::kInt8});
    narrow_cache(stored);
    const Dims shape = without_last(list[places_.k].shape);
    const double most = 1 / bounds_of(stored).highest;
    for (const int i : {0, 1}) {
      places_.scales[i] = {.tensor =
                               add(i == 0 ? "k_token_scales" : "v_token_scales", DType::kFloat32,
                                   shape, random.reals(shape, most / 8, most))};
    }
  }

  /// Draws blocks with replacement, so that they are shuffled and some are shared. Returns which
  /// slots hold a key.
  std::vector<bool> add_page_table(Index page) {
    const Index pages = ceil_div(std::ranges::max(keys_), page) + 1;
    const Index blocks = pages * batch_;
    std::vector<Index> table(batch_ * pages, -1);
    std::vector<bool> used(blocks * page);
    for (Index b = 0; b < batch_; ++b) {
      for (Index key = 0; key < keys_[b]; ++key) {
        Index& block = table[b * pages + key / page];
        if (block < 0) block = random.integer(0, blocks - 1);
        used[block * page + key % page] = true;
      }
    }
    places_.table = add_indices("block_table", {batch_, pages}, table);
    return used;
  }

  void add_optional_inputs(Index tokens, bool plain) {
    if (!plain && random.chance(0.35)) add_mask(tokens);
    if (random.chance(0.15)) {
      std::vector<Index> offsets = keys_;
      for (Index& offset : offsets) offset = random.integer(-3, offset);
      places_.q_offset = add_indices("q_offset", {batch_}, offsets);
    }
    if (!plain && random.chance(0.25)) {
      const Dims shape = random.chance(0.5) ? Dims{heads_} : Dims{batch_, heads_};
      places_.slopes = add("alibi_slopes", DType::kFloat32, shape, random.reals(shape, 0, 0.1));
    }
    if (random.chance(0.25)) places_.sinks = add_random("sinks", dtype, {heads_}, 4);
  }

  void add_mask(Index tokens) {
    const auto or_one = [&](Index size) { return random.chance(0.5) ? size : 1; };
    const Index keys = std::ranges::max(keys_);
    const Dims shape = view_ == View::kDense
                           ? Dims{or_one(batch_), or_one(heads_), or_one(queries_[0]), keys}
                           : Dims{or_one(tokens), or_one(heads_), keys + 2};
    const DType type = random.pick({DType::kBool, DType::kBool, DType::kFloat32, dtype});
    const bool scattered = random.chance(0.5);
    // Otherwise like padding, which hides and keeps whole tiles.
    const Index first_kept = random.integer(0, keys);
    std::vector<double> values = random.reals(shape, -1, 1);
    for (Index i = 0; i < std::ssize(values); ++i) {
      const bool kept = scattered ? random.chance(0.7) : i % shape[shape.size() - 1] >= first_kept;
      const double bias = scattered ? values[i] : 0;
      values[i] = type == DType::kBool ? static_cast<double>(kept) : kept ? bias : -kInf;
    }
    places_.mask = add("mask", type, shape, std::move(values));
  }

  View view_;
  bool backward_;
  Index batch_ = 0;
  Index heads_ = 0;
  Index kv_heads_ = 0;
  Index channels_ = 0;
  Index value_channels_ = 0;
  std::vector<Index> queries_;
  std::vector<Index> keys_;
  AttentionOptions options_;
  Places places_{};
  std::string description_;
};

Case merge_case(int index, std::optional<DType> dtype = {}) {
  Operands draft(index, dtype);
  draft.aligned = index % 3 == 0;
  const Dims rows{draft.random.integer(0, 50), draft.random.integer(1, 4)};
  const Dims shape = with_last(rows, round_up(draft.random.integer(1, 300), draft.aligned ? 8 : 1));
  for (const char* part : {"a", "b"}) {
    draft.add_random(concat("out_", part), draft.dtype, shape);
    std::vector<double> logs = draft.random.reals(rows, -9, 9);
    for (double& log : logs)
      log = draft.random.chance(0.2) ? draft.random.pick({-kInf, kInf, kNaN, -200.0}) : log;
    draft.add(concat("lse_", part), sum_dtype(draft.dtype), rows, logs);
  }
  draft.add("out", draft.dtype, shape);
  draft.add("lse", sum_dtype(draft.dtype), rows);
  draft.add_random("grad_out", draft.dtype, shape, 0.25);
  draft.add_random("grad_lse", sum_dtype(draft.dtype), rows);
  for (const char* part : {"a", "b"}) {
    draft.add(concat("out_", part, "'s gradient"), draft.dtype, shape);
    draft.add(concat("lse_", part, "'s gradient"), sum_dtype(draft.dtype), rows);
  }
  return {concat("case ", index), std::move(draft.list), [=](const Context& context, Views views) {
            merge_attention(context, views[0], views[1], views[2], views[3], views[4], views[5]);
            ResultGradients incoming{views[6]};
            if (index % 2 == 0) incoming.lse = views[7];
            merge_attention_backward(context, views[0], views[1], views[2], views[3], incoming,
                                     {views[8], views[9], views[10], views[11]});
          }};
}

Case long_case(View view, int index, Extra extra) {
  Case test = AttentionDraft(view, index, Data::kLong, extra).finish();
  test.spared_kernels = {"attention_simt", "attention_backward_simt"};
  return test;
}

template <View kView>
Case attention_case(int index) {
  return AttentionDraft(kView, index).finish();
}

Suite attention_suite() { return {"attention", 120, attention_case<View::kDense>}; }
Suite varlen_attention_suite() { return {"varlen_attention", 80, attention_case<View::kPacked>}; }
Suite paged_attention_suite() { return {"paged_attention", 120, attention_case<View::kPaged>}; }
Suite aligned_attention_suite() {
  return {"aligned_attention", 104, [](int index) {
            const Data data = index < 96 ? Data::kAligned : Data::kPrompt;
            return AttentionDraft(static_cast<View>(index % 3), 1000 + index, data).finish();
          }};
}
Suite narrow_cache_suite() {
  return {"narrow_cache", 48, [](int index) {
            const Data data = index / 8 % 2 == 0 ? Data::kAligned : Data::kAny;
            return AttentionDraft(View::kPaged, 3000 + index, data, Extra::kNarrowCache).finish();
          }};
}
Suite wide_8_bit_cache_suite() {
  static constexpr std::array<WideHeads, 4> kHeads{{{DType::kFloat16, DType::kInt8, 128},
                                                    {DType::kFloat16, DType::kFloat8E4M3, 256},
                                                    {DType::kBFloat16, DType::kFloat8E4M3, 128},
                                                    {DType::kBFloat16, DType::kInt8, 256}}};
  return {"wide_8_bit_cache", kHeads.size(), [](int index) {
            return AttentionDraft(View::kPaged, index, Data::kAligned, Extra::kNarrowCache,
                                  kHeads[index])
                .finish();
          }};
}
Suite attention_backward_suite() {
  return {"attention_backward", 64, [](int index) {
            const View view = index / 8 % 2 == 0 ? View::kDense : View::kPacked;
            const Data data = index / 16 % 2 == 0 ? Data::kAligned : Data::kAny;
            return AttentionDraft(view, 2000 + index, data, Extra::kBackward).finish();
          }};
}
Suite long_attention_suite() {
  const auto make = [](int index) {
    return long_case(static_cast<View>((index + index / 6) % 3), 4008 + index, Extra::kNone);
  };
  return {.name = "long_attention", .cases = 24, .make_case = make, .only_for_gpus = true};
}
Suite long_attention_backward_suite() {
  const auto make = [](int index) {
    return long_case(index % 2 == 0 ? View::kDense : View::kPacked, 5004 + index, Extra::kBackward);
  };
  return {.name = "long_attention_backward", .cases = 12, .make_case = make, .only_for_gpus = true};
}
Suite merge_attention_suite() {
  return {"merge_attention", 30, [](int index) { return merge_case(index); }};
}
Suite read_token_scales_suite() {
  return {
      "read_token_scales", 16, [](int index) {
        return AttentionDraft(View::kPaged, 6000 + index, Data::kAny, Extra::kTokenScales).finish();
      }};
}
Suite float64_merge_suite() {
  return {"float64_merge", 3, [](int index) { return merge_case(index, DType::kFloat64); }};
}

}  // namespace

std::vector<Suite> attention_suites() {
  std::vector<Suite> suites{
      attention_suite(),          varlen_attention_suite(),  paged_attention_suite(),
      merge_attention_suite(),    aligned_attention_suite(), narrow_cache_suite(),
      attention_backward_suite(), long_attention_suite(),    long_attention_backward_suite(),
      wide_8_bit_cache_suite(),   float64_merge_suite(),     read_token_scales_suite()};
  std::ranges::copy(cache_write_suites(), std::back_inserter(suites));
  return suites;
}

}  // namespace gatherops::conformance
