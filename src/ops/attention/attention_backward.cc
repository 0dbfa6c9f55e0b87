// The front end of the two backward calls.

#include "core/element.h"
#include "frontend/dispatcher.h"
#include "gatherops/attention.h"
#include "ops/attention/arguments.h"
#include "ops/attention/cpu/choose.h"
#include "ops/attention/cuda/choose.h"

namespace gatherops {
namespace attend {
namespace {

struct BackwardInputs {
  const TensorView& q;
  const TensorView& k;
  const TensorView& v;
  const ResultGradients& incoming;
  const AttentionGradients& gradients;
  const AttentionOptions& options;
  const std::optional<AttentionResults>& results;
};

void check_results(Checker& check, const BackwardInputs& in, BackwardCall& call) {
  if (in.incoming.lse) {
    check.input({"grad_lse", *in.incoming.lse});
    check_like_lse(check, {"grad_lse", *in.incoming.lse}, in.q);
    call.grad_lse = with_samples(*in.incoming.lse, 3);
  }
  if (!in.results) return;
  const Argument output{"output", in.results->output};
  const Argument lse{"lse", in.results->lse};
  for (const Argument& result : {output, lse}) check.input(result);
  check.like(output, {"q", in.q}, in.incoming.output.shape(), "q's, with Dv last,");
  check_like_lse(check, lse, in.q);
  call.results = {with_samples(output.view, 4), with_samples(lse.view, 3)};
}

void check_gradients(Checker& check, const BackwardInputs& in, BackwardCall& call) {
  const auto admit = [&](std::string_view name, const std::optional<MutableTensorView>& gradient,
                         const Argument& input) -> std::optional<MutableTensorView> {
    const auto view = check.gradient(name, gradient, input, input.view.shape());
    if (!view || view->rank() == 1) return view;
    return with_samples(*view, 4);
  };
  call.gradients.q = admit("q's gradient", in.gradients.q, {"q", in.q});
  call.gradients.k = admit("k's gradient", in.gradients.k, {"k", in.k});
  call.gradients.v = admit("v's gradient", in.gradients.v, {"v", in.v});
  if (!in.gradients.sinks) return;
  if (!call.sinks) check.fail("the sinks' gradient needs sinks, got none");
  call.gradients.sinks = admit("the sinks' gradient", in.gradients.sinks, {"sinks", *call.sinks});
}

/// Clears the packed rows before the first sequence and after the last, which no kernel writes.
void clear_unused_keys(const Problem& problem, Index tokens, const MutableHeadRows& gradient) {
  const auto clear = [&](Range keys) {
    for (Index head = 0; head < problem.kv_heads; ++head) {
      const MutableRows rows = gradient.from(0, 0, head);
      for (Index key = keys.begin; key < keys.end; ++key) {
        for (Index c = 0; c < rows.columns; ++c) set(rows, key, c, 0);
      }
    }
  };
  if (problem.sequences.empty()) return clear({0, tokens});
  clear({0, problem.sequences.front().first_key});
  clear({problem.sequences.back().first_key + problem.sequences.back().keys, tokens});
}

void run_backward(Checker& check, const Context& context, const BackwardInputs& in,
                  BackwardCall& call) {
  check_options(check, in.options, call);
  check_results(check, in, call);
  check_gradients(check, in, call);
  Dispatcher dispatcher(check, context);
  const AttentionGradients& wanted = call.gradients;
  const bool writes = wanted.q || wanted.k || wanted.v || wanted.sinks;
  if (call.dense && !writes) return;  // Its batch may be huge, and there is no table to check.
  if (check.on_gpu()) {
    prepare_for_gpu(check, context, in.options.mask, call);
    if (writes) dispatcher.run(kCudaAttentionBackward, call);
    return;
  }
  const BackwardProblem problem{make_problem(check, context, call, in.options.mask),
                                HeadRows(call.grad_output),
                                std::optional<HeadRows>(call.grad_lse),
                                std::optional<MutableHeadRows>(wanted.q),
                                std::optional<MutableHeadRows>(wanted.k),
                                std::optional<MutableHeadRows>(wanted.v),
                                wanted.sinks};
  if (!writes) return;
  dispatcher.run(kCpuAttentionBackward, problem);
  if (call.dense) return;
  if (problem.grad_k) clear_unused_keys(problem, call.k.shape()[1], *problem.grad_k);
  if (problem.grad_v) clear_unused_keys(problem, call.k.shape()[1], *problem.grad_v);
}

}  // namespace
}  // namespace attend

void attention_backward(const Context& context, const TensorView& q, const TensorView& k,
                        const TensorView& v, const ResultGradients& incoming,
                        const AttentionGradients& gradients, const AttentionOptions& options,
                        const std::optional<AttentionResults>& results) {
  Checker check("attention_backward");
  attend::BackwardCall call = check_backward_tensors(check, attend::kDenseForm, {"q", q}, {"k", k},
                                                     {"v", v}, incoming.output);
  attend::run_backward(check, context, {q, k, v, incoming, gradients, options, results}, call);
}

void varlen_attention_backward(const Context& context, const TensorView& q, const TensorView& k,
                               const TensorView& v, const TensorView& cu_seqlens_q,
                               const TensorView& cu_seqlens_k, const ResultGradients& incoming,
                               const AttentionGradients& gradients, const AttentionOptions& options,
                               const std::optional<AttentionResults>& results) {
  Checker check("varlen_attention_backward");
  attend::BackwardCall call = check_backward_tensors(check, attend::kPackedForm, {"q", q}, {"k", k},
                                                     {"v", v}, incoming.output);
  attend::check_cu_seqlens_q(check, cu_seqlens_q, call);
  attend::check_cu_seqlens_k(check, cu_seqlens_k, call);
  attend::run_backward(check, context, {q, k, v, incoming, gradients, options, results}, call);
}

}  // namespace gatherops
