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
};

nb::object at(const nb::tuple& in, Input which) { return in[static_cast<int>(which)]; }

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
    const PagedKv kv{k, v, borrow("block_table", at(in, kBlockTable)),
                     borrow("kv_lens", at(in, kKvLens))};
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

void write(nb::handle k, nb::handle v, nb::handle k_cache, nb::handle v_cache, nb::handle slots) {
  const Borrower borrow("write_kv_cache");
  const std::array views{borrow("k", k), borrow("v", v), borrow("k_cache", k_cache),
                         borrow("v_cache", v_cache), borrow("slots", slots)};
  borrow.run([&](const Context& context) {
    write_kv_cache(context, views[0], views[1], views[2], views[3], views[4]);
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

}  // namespace

void bind_attention(nb::module_& module) {
  module.def("attention", attend, nb::arg(), nb::arg(), nb::arg().none(), nb::arg() = false);
  module.def("write_kv_cache", write);
  module.def("merge_attention", merge);
}

}  // namespace gatherops::python
