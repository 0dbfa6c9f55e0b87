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

/// The fields of AttentionArgs.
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
  kDropoutP,
  kDropoutSeed,
  kFast,
  kKScales,
  kVScales,
  kKScale,
  kVScale,
};

nb::object at(const nb::tuple& in, Input which) { return in[static_cast<int>(which)]; }

CacheScale read_scale(const Borrower& borrow, std::string_view name, const nb::tuple& in,
                      Input for_each_head, Input for_all) {
  if (!at(in, for_each_head).is_none()) return TensorView(borrow(name, at(in, for_each_head)));
  return nb::cast<double>(at(in, for_all));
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
  options.dropout_p = nb::cast<double>(at(in, kDropoutP));
  if (!at(in, kDropoutSeed).is_none())
    options.dropout_seed = TensorView(borrow("dropout_seed", at(in, kDropoutSeed)));
  if (nb::cast<bool>(at(in, kFast))) options.precision = Precision::kFast;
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
    const PagedKv kv{k,
                     v,
                     borrow("block_table", at(in, kBlockTable)),
                     borrow("kv_lens", at(in, kKvLens)),
                     read_scale(borrow, "k_scale", in, kKScales, kKScale),
                     read_scale(borrow, "v_scale", in, kVScales, kVScale)};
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

}  // namespace

void bind_attention(nb::module_& module) {
  module.def("attention", attend, nb::arg(), nb::arg(), nb::arg().none(), nb::arg() = false);
  module.def("attention_backward", attend_backward);
}

}  // namespace gatherops::python
