// The front end of the three attention calls: checks the arguments, builds a Problem and picks the
// back end.

#include "gatherops/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "core/checker.h"
#include "core/element.h"
#include "core/views.h"
#include "ops/attention/problem.h"
#include "ops/attention/sequences.h"

namespace gatherops {
namespace attend {
namespace {

template <class Void>
BasicTensorView<Void> with_samples(const BasicTensorView<Void>& view, int rank) {
  return view.rank() == rank ? view : as_one_sample(view);
}

/// What a call's q, k and v look like: their rank, and their shapes as errors spell them.
struct Form {
  int q_rank;
  int kv_rank;
  std::string_view q;
  std::string_view k;
  std::string_view v;
};

Problem make_problem(Checker& check, const Form& form, const Argument& q, const Argument& k,
                     const Argument& v, const MutableTensorView& output) {
  for (const Argument& input : {q, k, v}) check.input(input);
  check.output({"output", output});
  check.floating(q);
  for (const Argument& other : {k, v}) check.same_dtype(other, q);
  check.same_dtype({"output", output}, q);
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
  check.shape({"output", output}, with_last(without_last(q.view.shape()), value_channels),
              "q's, with Dv last,");
  if (kv_heads == 0 ? heads != 0 : heads % kv_heads != 0) {
    check.fail("q must have a multiple of the ", kv_heads, " heads of ", k.name, ", got ", heads);
  }
  return {.heads = heads,
          .kv_heads = kv_heads,
          .channels = channels,
          .value_channels = value_channels,
          .q = HeadRows(with_samples(q.view, 4)),
          .k = HeadRows(with_samples(k.view, 4)),
          .v = HeadRows(with_samples(v.view, 4)),
          .output = MutableHeadRows(with_samples(output, 4))};
}

void read_window(const Checker& check, const AttentionOptions& options, Problem& problem) {
  const auto side = [&](const std::optional<Index>& size) {
    if (size && *size < 0) check.fail("window must have no negative side, got ", *size);
    return std::min(size.value_or(kFar), kFar);
  };
  problem.left = side(options.window.left);
  problem.right = side(options.window.right);
  if (options.causal.value_or(false)) problem.right = 0;
}

void read_scaling(const Checker& check, const AttentionOptions& options, Problem& problem) {
  using Limits = std::numeric_limits<float>;
  const auto channels = static_cast<double>(std::max<Index>(problem.channels, 1));
  problem.scale = options.scale.value_or(1 / std::sqrt(channels));
  if (!(std::abs(problem.scale) <= Limits::max())) {
    check.fail("scale must be finite, got ", problem.scale);
  }
  problem.softcap = options.softcap;
  if (options.softcap &&
      !(*options.softcap >= Limits::min() && *options.softcap <= Limits::max())) {
    check.fail("softcap must be positive and finite, got ", *options.softcap);
  }
}

std::vector<double> read_numbers(const TensorView& view) {
  std::vector<double> numbers(element_count(view.shape()));
  const auto* data = static_cast<const std::byte*>(view.data());
  for (Index i = 0; i < std::ssize(numbers); ++i) {
    const Index offset = leading_offset(view, view.rank(), i) * size_of(view.dtype());
    numbers[i] = load_element(view.dtype(), data + offset);
  }
  return numbers;
}

void read_per_head(Checker& check, const AttentionOptions& options, Problem& problem) {
  if (options.alibi_slopes) {
    const Argument slopes{"alibi_slopes", *options.alibi_slopes};
    check.input(slopes);
    check.floating(slopes);
    const Dims each{std::ssize(problem.sequences), problem.heads};
    check.shape(slopes, slopes.view.rank() == 2 ? each : Dims{problem.heads}, "[H] or [B, H]");
    problem.slopes = read_numbers(check.broadcast(slopes, each, "[B, H]"));
  }
  if (options.sinks) {
    const Argument sinks{"sinks", *options.sinks};
    check.input(sinks);
    check.floating(sinks);
    check.shape(sinks, {problem.heads}, "[H]");
    problem.sinks = read_numbers(sinks.view);
  }
}

void read_mask(Checker& check, const Argument& mask, const Dims& q, Problem& problem) {
  check.input(mask);
  const DType dtype = mask.view.dtype();
  if (dtype != DType::kBool && !is_floating(dtype)) {
    check.fail_dtype("mask must be bool (True keeps) or floating (added), got ", dtype);
  }
  Index keys = 0;
  for (const Sequence& sequence : problem.sequences) keys = std::max(keys, sequence.keys);
  if (q.size() == 4) {
    if (q[0] == 0) return;
    const TensorView full = check.broadcast(mask, {q[0], q[2], q[1], keys}, "[B, H, Sq, Sk]");
    problem.mask = HeadRows(transposed(full, 1, 2));
    return;
  }
  if (mask.view.rank() > 0) keys = std::max(keys, mask.view.shape()[mask.view.rank() - 1]);
  problem.mask = HeadRows(as_one_sample(check.broadcast(mask, {q[0], q[1], keys}, "[T, H, keys]")));
}

/// Needs the sequences' lengths.
void read_options(Checker& check, const AttentionOptions& options, const TensorView& q,
                  Problem& problem) {
  read_window(check, options, problem);
  read_scaling(check, options, problem);
  read_q_offsets(check, options, problem.sequences);
  read_per_head(check, options, problem);
  if (options.mask) read_mask(check, {"mask", *options.mask}, q.shape(), problem);
  if (options.lse) {
    check.output({"lse", *options.lse});
    check.dtype({"lse", *options.lse}, sum_dtype(q.dtype()));
    check.shape({"lse", *options.lse}, without_last(q.shape()), "q's, less the last axis,");
    problem.lse = MutableHeadRows(with_samples(*options.lse, 3));
  }
}

void run(const Checker& check, const Context& context, const Problem& problem) {
  const CpuBackend backend = check.cpu_backend(context);
  if (problem.heads == 0 || (problem.value_channels == 0 && !problem.lse)) return;
  if (backend == CpuBackend::kReference || problem.q.dtype() == DType::kFloat64 ||
      problem.channels == 0 || problem.value_channels == 0) {
    reference(context, problem);
  } else {
    cpu(backend, context, problem);
  }
}

}  // namespace
}  // namespace attend

void attention(const Context& context, const TensorView& q, const TensorView& k,
               const TensorView& v, const MutableTensorView& output,
               const AttentionOptions& options) {
  constexpr attend::Form kForm{4, 4, "[B, Sq, H, D]", "[B, Sk, Hkv, D]", "[B, Sk, Hkv, Dv]"};
  Checker check("attention");
  attend::Problem problem = make_problem(check, kForm, {"q", q}, {"k", k}, {"v", v}, output);
  problem.sequences = attend::dense_sequences(q.shape()[0], q.shape()[1], k.shape()[1]);
  attend::read_options(check, options, q, problem);
  attend::run(check, context, problem);
}

void varlen_attention(const Context& context, const TensorView& q, const TensorView& k,
                      const TensorView& v, const TensorView& cu_seqlens_q,
                      const TensorView& cu_seqlens_k, const MutableTensorView& output,
                      const AttentionOptions& options) {
  constexpr attend::Form kForm{3, 3, "[T, H, D]", "[Tk, Hkv, D]", "[Tk, Hkv, Dv]"};
  Checker check("varlen_attention");
  attend::Problem problem = make_problem(check, kForm, {"q", q}, {"k", k}, {"v", v}, output);
  problem.sequences = attend::packed_queries(check, cu_seqlens_q, q.shape()[0]);
  attend::read_packed_keys(check, cu_seqlens_k, k.shape()[0], problem.sequences);
  attend::read_options(check, options, q, problem);
  attend::run(check, context, problem);
}

void paged_attention(const Context& context, const TensorView& q, const PagedKv& kv,
                     const std::optional<TensorView>& cu_seqlens_q, const MutableTensorView& output,
                     const AttentionOptions& options) {
  constexpr attend::Form kForm{3, 4, "[T, H, D]", "[blocks, page, Hkv, D]",
                               "[blocks, page, Hkv, Dv]"};
  Checker check("paged_attention");
  // A wrong default would pass every decode test, and leak the future in prefill.
  if (!options.causal) check.fail("causal must be given, got no value");
  attend::Problem problem = make_problem(check, kForm, {"q", q}, {"k_cache", kv.k_cache},
                                         {"v_cache", kv.v_cache}, output);
  problem.sequences = attend::packed_queries(check, cu_seqlens_q, q.shape()[0]);
  attend::read_kv_lens(check, kv, problem.sequences);
  attend::read_options(check, options, q, problem);
  attend::read_pages(check, kv, problem);
  attend::run(check, context, problem);
}

}  // namespace gatherops
