#include "gatherops/attention.h"

#include <nanobind/stl/optional.h>

#include <array>
#include <cstdint>
#include <optional>

#include "bindings.h"
#include "core/views.h"
#include "tensors.h"

namespace gatherops::python {
namespace {

/// The order of the torch schema.
enum Input : std::uint8_t {
  kQ,
  kK,
  kV,
  kCuSeqlensQ,
  kCuSeqlensK,
  kBlockTable,
  kKvLens,
  kMask,
  kQOffsets,
  kSlopes,
  kSinks,
  kCausal,
  kLeft,
  kRight,
  kQOffset,
  kScale,
  kSoftcap,
  kReturnLse,
  kDropoutP,  // From here on, they may be left off.
  kDropoutSeed,
  kFast,
  kScales,  // Four, as read_scales takes them.
};

nb::object at(const nb::tuple& in, Input which) { return in[static_cast<int>(which)]; }

/// From `first` on: K's and V's tensors or None, and then their numbers.
std::array<CacheScale, 2> read_scales(const Borrower& borrow, const nb::tuple& in,
                                      std::size_t first) {
  const auto read = [&](std::string_view name, std::size_t at) -> CacheScale {
    if (in.size() > at && !in[at].is_none()) return TensorView(borrow(name, in[at]));
    return in.size() > at + 2 ? nb::cast<double>(in[at + 2]) : 1.0;
  };
  return {read("k_scale", first), read("v_scale", first + 1)};
}

AttentionOptions read_options(const Borrower& borrow, const nb::tuple& in, nb::handle lse) {
  const auto integer = [&](Input which) {
    return nb::cast<std::optional<std::int64_t>>(at(in, which));
  };
  const auto real = [&](Input which) { return nb::cast<std::optional<double>>(at(in, which)); };
  AttentionOptions options{.causal = nb::cast<bool>(at(in, kCausal)),
                           .mask = borrow.unless_none("mask", at(in, kMask)),
                           .window = {.left = integer(kLeft), .right = integer(kRight)},
                           .scale = real(kScale),
                           .softcap = real(kSoftcap),
                           .alibi_slopes = borrow.unless_none("alibi_slopes", at(in, kSlopes)),
                           .sinks = borrow.unless_none("sinks", at(in, kSinks)),
                           .lse = borrow.unless_none("lse", lse)};
  if (const auto number = integer(kQOffset)) options.q_offset = *number;
  if (const auto each = borrow.unless_none("q_offset", at(in, kQOffsets)))
    options.q_offset = TensorView(*each);
  if (in.size() > kDropoutP) options.dropout_p = nb::cast<double>(at(in, kDropoutP));
  if (in.size() > kDropoutSeed && !at(in, kDropoutSeed).is_none())
    options.dropout_seed = TensorView(borrow("dropout_seed", at(in, kDropoutSeed)));
  if (in.size() > kFast && nb::cast<bool>(at(in, kFast))) options.precision = Precision::kFast;
  return options;
}

/// The tables that are given say which of the three calls this is. With `heads_first`, q, k and v
/// are [B, H, S, D].
void attend(const nb::tuple& in, nb::handle output, nb::handle lse, bool heads_first) {
  const bool paged = !at(in, kBlockTable).is_none();
  const bool packed = !at(in, kCuSeqlensK).is_none();
  const Borrower borrow(paged ? "paged_attention" : packed ? "varlen_attention" : "attention");
  const auto tokens_first = [&](std::string_view name, Input which) {
    const TensorView view = borrow(name, at(in, which));
    return heads_first && view.rank() == 4 ? transposed(view, 1, 2) : view;
  };
  const TensorView q = tokens_first("q", kQ);
  const TensorView k = tokens_first(paged ? "k_cache" : "k", kK);
  const TensorView v = tokens_first(paged ? "v_cache" : "v", kV);
  const MutableTensorView out = borrow("out", output);
  const AttentionOptions options = read_options(borrow, in, lse);

  if (paged) {
    const auto [k_scale, v_scale] = read_scales(borrow, in, kScales);
    const PagedKv kv{k,
                     v,
                     borrow("block_table", at(in, kBlockTable)),
                     borrow("kv_lens", at(in, kKvLens)),
                     k_scale,
                     v_scale};
    const std::optional<TensorView> cu_seqlens_q =
        borrow.unless_none("cu_seqlens_q", at(in, kCuSeqlensQ));
    borrow.run([&](const Context& context) {
      paged_attention(context, q, kv, cu_seqlens_q, out, options);
    });
  } else if (packed) {
    const TensorView cu_seqlens_q = borrow("cu_seqlens_q", at(in, kCuSeqlensQ));
    const TensorView cu_seqlens_k = borrow("cu_seqlens_k", at(in, kCuSeqlensK));
    borrow.run([&](const Context& context) {
      varlen_attention(context, q, k, v, cu_seqlens_q, cu_seqlens_k, out, options);
    });
  } else {
    borrow.run([&](const Context& context) { attention(context, q, k, v, out, options); });
  }
}

/// `incoming` and `results` are for the output and the LSE, and `to` for q, k, v and the sinks.
void attend_backward(const nb::tuple& in, const nb::tuple& incoming, const nb::tuple& results,
                     const nb::tuple& to) {
  const bool packed = !at(in, kCuSeqlensK).is_none();
  const Borrower borrow(packed ? "varlen_attention_backward" : "attention_backward");
  const std::array<TensorView, 3> qkv{borrow("q", at(in, kQ)), borrow("k", at(in, kK)),
                                      borrow("v", at(in, kV))};
  const ResultGradients given{borrow("grad_output", incoming[0]),
                              borrow.unless_none("grad_lse", incoming[1])};
  const AttentionGradients gradients{
      borrow.unless_none("q's gradient", to[0]), borrow.unless_none("k's gradient", to[1]),
      borrow.unless_none("v's gradient", to[2]), borrow.unless_none("the sinks' gradient", to[3])};
  std::optional<AttentionResults> saved;
  if (!results[0].is_none()) saved = {borrow("output", results[0]), borrow("lse", results[1])};
  const AttentionOptions options = read_options(borrow, in, nb::none());
  if (!packed) {
    return borrow.run([&](const Context& context) {
      attention_backward(context, qkv[0], qkv[1], qkv[2], given, gradients, options, saved);
    });
  }
  const TensorView cu_seqlens_q = borrow("cu_seqlens_q", at(in, kCuSeqlensQ));
  const TensorView cu_seqlens_k = borrow("cu_seqlens_k", at(in, kCuSeqlensK));
  borrow.run([&](const Context& context) {
    varlen_attention_backward(context, qkv[0], qkv[1], qkv[2], cu_seqlens_q, cu_seqlens_k, given,
                              gradients, options, saved);
  });
}

void write(nb::handle k, nb::handle v, nb::handle k_cache, nb::handle v_cache, nb::handle slots,
           const nb::tuple& scales) {
  const Borrower borrow("write_kv_cache");
  const std::array views{borrow("k", k), borrow("v", v), borrow("k_cache", k_cache),
                         borrow("v_cache", v_cache), borrow("slots", slots)};
  const std::array<CacheScale, 2> each = read_scales(borrow, scales, 0);
  borrow.run([&](const Context& context) {
    write_kv_cache(context, views[0], views[1], views[2], views[3], views[4], each[0], each[1]);
  });
}

void merge(nb::handle out_a, nb::handle lse_a, nb::handle out_b, nb::handle lse_b, nb::handle out,
           nb::handle lse) {
  const Borrower borrow("merge_attention");
  const std::array views{borrow("out_a", out_a), borrow("lse_a", lse_a), borrow("out_b", out_b),
                         borrow("lse_b", lse_b), borrow("out", out),     borrow("lse", lse)};
  borrow.run([&](const Context& context) {
    merge_attention(context, views[0], views[1], views[2], views[3], views[4], views[5]);
  });
}

/// `in` and `to` are for out_a, lse_a, out_b and lse_b.
void merge_backward(nb::handle grad_out, nb::handle grad_lse, const nb::tuple& in,
                    const nb::tuple& to) {
  const Borrower borrow("merge_attention_backward");
  const std::array views{borrow("out_a", in[0]), borrow("lse_a", in[1]), borrow("out_b", in[2]),
                         borrow("lse_b", in[3])};
  const ResultGradients given{borrow("grad_out", grad_out), borrow("grad_lse", grad_lse)};
  const MergeGradients gradients{
      borrow("out_a's gradient", to[0]), borrow("lse_a's gradient", to[1]),
      borrow("out_b's gradient", to[2]), borrow("lse_b's gradient", to[3])};
  borrow.run([&](const Context& context) {
    merge_attention_backward(context, views[0], views[1], views[2], views[3], given, gradients);
  });
}

}  // namespace

void bind_attention(nb::module_& module) {
  module.def("attention", attend, nb::arg(), nb::arg(), nb::arg().none(), nb::arg() = false);
  module.def("attention_backward", attend_backward);
  module.def("merge_attention_backward", merge_backward);
  module.def("write_kv_cache", write);
  module.def("merge_attention", merge);
}

}  // namespace gatherops::python
