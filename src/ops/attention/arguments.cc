#include "ops/attention/arguments.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <variant>

#include "core/element.h"
#include "ops/attention/cache_format.h"
#include "ops/attention/sequences.h"

namespace gatherops::attend {
namespace {

void read_window(const Checker& check, const AttentionOptions& options, Call& call) {
  const auto side = [&](const std::optional<Index>& size) {
    if (size && *size < 0) check.fail("window must have no negative side, got ", *size);
    return std::min(size.value_or(kFar), kFar);
  };
  call.left = side(options.window.left);
  call.right = side(options.window.right);
  if (options.causal.value_or(false)) call.right = 0;
}

void read_scaling(const Checker& check, const AttentionOptions& options, Call& call) {
  using Limits = std::numeric_limits<float>;
  const auto channels = static_cast<double>(std::max<Index>(call.q.shape()[3], 1));
  call.scale = options.scale.value_or(1 / std::sqrt(channels));
  if (!(std::abs(call.scale) <= Limits::max())) {
    check.fail("scale must be finite, got ", call.scale);
  }
  call.softcap = options.softcap;
  if (options.softcap &&
      !(*options.softcap >= Limits::min() && *options.softcap <= Limits::max())) {
    check.fail("softcap must be positive and finite, got ", *options.softcap);
  }
}

void check_q_offset(Checker& check, const AttentionOptions& options, Call& call) {
  if (const auto* tensor = std::get_if<TensorView>(&options.q_offset)) {
    check.input({"q_offset", *tensor});
    check.index({"q_offset", *tensor});
    call.tables.q_offsets = check.broadcast({"q_offset", *tensor}, {call.batch}, "[B]");
  } else if (const auto* number = std::get_if<Index>(&options.q_offset)) {
    if (*number < -kFarthest || *number > kFarthest) {
      check.fail("q_offset must be within 2^58 of zero, got ", *number);
    }
    call.q_offset = *number;
  }
}

void check_per_head(Checker& check, const AttentionOptions& options, Call& call) {
  const Index heads = call.q.shape()[2];
  if (options.alibi_slopes) {
    const Argument slopes{"alibi_slopes", *options.alibi_slopes};
    check.input(slopes);
    check.floating(slopes);
    const Dims each{call.batch, heads};
    check.shape(slopes, slopes.view.rank() == 2 ? each : Dims{heads}, "[H] or [B, H]");
    call.slopes = check.broadcast(slopes, each, "[B, H]");
  }
  if (options.sinks) {
    const Argument sinks{"sinks", *options.sinks};
    check.input(sinks);
    check.floating(sinks);
    check.shape(sinks, {heads}, "[H]");
    call.sinks = sinks.view;
  }
}

void check_dropout(Checker& check, const AttentionOptions& options, Call& call) {
  if (!(options.dropout_p >= 0 && options.dropout_p <= 1)) {
    check.fail("dropout_p must be from 0 to 1, got ", options.dropout_p);
  }
  call.dropout = Dropout::of(options.dropout_p);
  if (const auto* tensor = std::get_if<TensorView>(&options.dropout_seed)) {
    check.input({"dropout_seed", *tensor});
    check.index({"dropout_seed", *tensor});
    call.seed_tensor = check.broadcast({"dropout_seed", *tensor}, {1}, "[1]");
  } else if (const auto* number = std::get_if<Index>(&options.dropout_seed)) {
    call.seed = *number;
  } else if (options.dropout_p != 0) {
    check.fail("dropout_seed must be given with dropout_p, or every call would drop alike");
  }
}

/// The call's output has no data yet.
Call check_shapes(const Checker& check, const Form& form, const Argument& q, const Argument& k,
                  const Argument& v, const Argument& result) {
  check.floating(q);
  if (form.is_cache) {
    check_cache_dtype(check, k, q);
  } else {
    check.same_dtype(k, q);
  }
  check.same_dtype(v, k.view.dtype() == q.view.dtype() ? q : k);
  check.same_dtype(result, q);
  check.rank(q, form.q_rank, form.q);
  check.rank(k, form.kv_rank, form.k);
  check.rank(v, form.kv_rank, form.v);

  const Index heads = q.view.shape()[form.q_rank - 2];
  const Index channels = q.view.shape()[form.q_rank - 1];
  const Index kv_heads = k.view.shape()[form.kv_rank - 2];
  const Index value_channels = v.view.shape()[form.kv_rank - 1];
  Dims keys = without_last(k.view.shape());
  if (form.q_rank == 4) keys[0] = q.view.shape()[0];
  check.shape(k, with_last(keys, channels), form.k);
  check.shape(v, with_last(keys, value_channels), form.v);
  check.shape(result, with_last(without_last(q.view.shape()), value_channels),
              "q's, with Dv last,");
  if (kv_heads == 0 ? heads != 0 : heads % kv_heads != 0) {
    check.fail("q must have a multiple of the ", kv_heads, " heads of ", k.name, ", got ", heads);
  }
  const TensorView output = with_samples(result.view, 4);
  return {.q = with_samples(q.view, 4),
          .k = with_samples(k.view, 4),
          .v = with_samples(v.view, 4),
          .output = {nullptr, q.view.dtype(), output.shape(), output.strides()},
          .dense = form.q_rank == 4,
          .batch = q.view.shape()[0]};
}

}  // namespace

Call check_tensors(Checker& check, const Form& form, const Argument& q, const Argument& k,
                   const Argument& v, const MutableTensorView& output) {
  for (const Argument& input : {q, k, v}) check.input(input);
  check.output({"output", output});
  Call call = check_shapes(check, form, q, k, v, {"output", output});
  call.output = with_samples(output, 4);
  return call;
}

BackwardCall check_backward_tensors(Checker& check, const Form& form, const Argument& q,
                                    const Argument& k, const Argument& v,
                                    const TensorView& grad_output) {
  const Argument incoming{"grad_output", grad_output};
  for (const Argument& input : {q, k, v, incoming}) check.input(input);
  return {check_shapes(check, form, q, k, v, incoming), with_samples(grad_output, 4)};
}

void check_cu_seqlens_q(Checker& check, const TensorView& offsets, Call& call) {
  check.index_vector({"cu_seqlens_q", offsets}, "[B + 1]");
  if (offsets.empty()) check.fail("cu_seqlens_q must have shape [B + 1], got [0]");
  call.tables.cu_seqlens_q = offsets;
  call.batch = offsets.shape()[0] - 1;
}

void check_cu_seqlens_k(Checker& check, const TensorView& offsets, Call& call) {
  check.index_vector({"cu_seqlens_k", offsets}, "[B + 1]");
  check.shape({"cu_seqlens_k", offsets}, {call.batch + 1}, "[B + 1]");
  call.tables.cu_seqlens_k = offsets;
}

TensorView stretch_mask(const Checker& check, const TensorView& mask, const Call& call,
                        Index keys) {
  const Dims& q = call.q.shape();
  if (call.dense) {
    return transposed(check.broadcast({"mask", mask}, {q[0], q[2], q[1], keys}, "[B, H, Sq, Sk]"),
                      1, 2);
  }
  if (mask.rank() > 0) keys = std::max(keys, mask.shape()[mask.rank() - 1]);
  return as_one_sample(check.broadcast({"mask", mask}, {q[1], q[2], keys}, "[T, H, keys]"));
}

void check_options(Checker& check, const AttentionOptions& options, Call& call) {
  read_window(check, options, call);
  read_scaling(check, options, call);
  check_q_offset(check, options, call);
  check_per_head(check, options, call);
  check_dropout(check, options, call);
  call.precision = options.precision;
  if (call.precision != Precision::kStrict && call.precision != Precision::kFast) {
    check.fail("precision must be strict or fast, got ", static_cast<int>(call.precision));
  }
  if (options.mask) {
    check.input({"mask", *options.mask});
    const DType dtype = options.mask->dtype();
    if (dtype != DType::kBool && !is_floating(dtype)) {
      check.fail_dtype("mask must be bool (True keeps) or floating (added), got ", dtype);
    }
  }
}

void check_like_lse(const Checker& check, const Argument& lse, const TensorView& q) {
  check.dtype(lse, sum_dtype(q.dtype()));
  check.shape(lse, without_last(q.shape()), "q's, less the last axis,");
}

Problem make_problem(const Checker& check, const Context& context, const Call& call,
                     const std::optional<TensorView>& mask) {
  Problem problem{.heads = call.q.shape()[2],
                  .kv_heads = call.k.shape()[2],
                  .channels = call.q.shape()[3],
                  .value_channels = call.v.shape()[3],
                  .q = HeadRows(call.q),
                  .k = HeadRows(call.k),
                  .v = HeadRows(call.v),
                  .output = MutableHeadRows(call.output),
                  .lse = std::optional<MutableHeadRows>(call.lse),
                  .left = call.left,
                  .right = call.right,
                  .scale = call.scale,
                  .softcap = call.softcap,
                  .dropout = call.dropout,
                  .seed = call.seed,
                  .precision = call.precision,
                  .k_scale = call.k_scale,
                  .v_scale = call.v_scale};
  read_sequences(check, context, call, problem);
  if (mask && call.batch > 0) {
    const Index keys = std::ranges::max(problem.sequences, {}, &Sequence::keys).keys;
    problem.mask = HeadRows(stretch_mask(check, *mask, call, keys));
  }
  if (check.on_gpu()) return problem;
  if (call.slopes) problem.slopes = load_numbers(*call.slopes);
  if (call.sinks) problem.sinks = load_numbers(*call.sinks);
  if (call.seed_tensor) problem.seed = load_index(*call.seed_tensor, 0);
  return problem;
}

void prepare_for_gpu(const Checker& check, const Context& context,
                     const std::optional<TensorView>& mask, Call& call) {
  const Index rows = call.q.shape()[1] * call.q.shape()[2];
  if (std::max({rows, call.batch, call.most_keys(), call.k.shape()[1]}) > kMaxCudaCount) {
    check.fail("a GPU call must have at most 2^29 sequences, tokens times heads, and keys, got ",
               call.batch, ", ", rows, " and ", call.most_keys());
  }
  if (std::max(call.q.shape()[3], call.v.shape()[3]) > kMaxCudaCount) {
    check.fail("a GPU call must have heads of at most 2^29 channels, got ", call.q.shape()[3],
               " and ", call.v.shape()[3]);
  }
  if (check.reads_indices(context)) make_problem(check, context, call, mask);
  if (const Index tokens = call.q.shape()[1];
      call.tables.cu_seqlens_q && call.batch == 0 && tokens > 0)
    check.fail("cu_seqlens_q must run from 0 to the ", tokens, " tokens of q, got one offset");
  if (!mask || call.batch == 0) return;
  const Index packed_keys = mask->rank() == 0 ? 1 : 0;
  call.mask = stretch_mask(check, *mask, call, call.dense ? call.most_keys() : packed_keys);
}

}  // namespace gatherops::attend
