// The front end of merge_attention and of its backward pass.

#include <array>
#include <span>

#include "core/views.h"
#include "frontend/dispatcher.h"
#include "gatherops/attention.h"
#include "ops/attention/cpu/choose.h"
#include "ops/attention/cuda/choose.h"

namespace gatherops {
namespace {

/// All must be like the first of `outs`, or like its LSE.
void check_parts(const Checker& check, std::span<const Argument> outs,
                 std::span<const Argument> lses) {
  const TensorView& out_a = outs[0].view;
  check.floating(outs[0]);
  if (out_a.rank() == 0) check.fail("out_a must have shape [..., Dv], got []");
  for (std::size_t i = 0; i < outs.size(); ++i) {
    check.like(outs[i], outs[0], out_a.shape(), "[..., Dv]");
    check.dtype(lses[i], sum_dtype(out_a.dtype()));
    check.shape(lses[i], without_last(out_a.shape()), "out_a's, less the last axis,");
  }
}

}  // namespace

void merge_attention(const Context& context, const TensorView& out_a, const TensorView& lse_a,
                     const TensorView& out_b, const TensorView& lse_b, const MutableTensorView& out,
                     const MutableTensorView& lse) {
  Checker check("merge_attention");
  const TensorView merged = out;
  const TensorView merged_lse = lse;
  const std::array<Argument, 3> outs{{{"out_a", out_a}, {"out_b", out_b}, {"out", merged}}};
  const std::array<Argument, 3> lses{{{"lse_a", lse_a}, {"lse_b", lse_b}, {"lse", merged_lse}}};
  for (const Argument& input : {outs[0], lses[0], outs[1], lses[1]}) check.input(input);
  for (const Argument& output : {outs[2], lses[2]}) check.output(output);
  check_parts(check, outs, lses);
  Dispatcher dispatcher(check, context);

  if (lse.empty()) return;
  const attend::MergeCall call{{out_a, out_b}, {lse_a, lse_b}, out, lse};
  if (check.on_gpu()) return dispatcher.run(attend::kCudaMerge, call);
  dispatcher.run(attend::kCpuMerge, call);
}

void merge_attention_backward(const Context& context, const TensorView& out_a,
                              const TensorView& lse_a, const TensorView& out_b,
                              const TensorView& lse_b, const ResultGradients& incoming,
                              const MergeGradients& gradients) {
  Checker check("merge_attention_backward");
  const std::array<TensorView, 4> written{gradients.out_a, gradients.out_b, gradients.lse_a,
                                          gradients.lse_b};
  const TensorView grad_lse = incoming.lse.value_or(lse_a);
  const std::array<Argument, 5> outs{{{"out_a", out_a},
                                      {"out_b", out_b},
                                      {"grad_out", incoming.output},
                                      {"out_a's gradient", written[0]},
                                      {"out_b's gradient", written[1]}}};
  const std::array<Argument, 5> lses{{{"lse_a", lse_a},
                                      {"lse_b", lse_b},
                                      {"grad_lse", grad_lse},
                                      {"lse_a's gradient", written[2]},
                                      {"lse_b's gradient", written[3]}}};
  for (int i = 0; i < 5; ++i) {
    for (const Argument& each : {outs[i], lses[i]}) i < 3 ? check.input(each) : check.output(each);
  }
  check_parts(check, outs, lses);
  Dispatcher dispatcher(check, context);

  if (lse_a.empty()) return;
  const attend::MergeBackwardCall call{{out_a, out_b},
                                       {lse_a, lse_b},
                                       incoming,
                                       {gradients.out_a, gradients.out_b},
                                       {gradients.lse_a, gradients.lse_b}};
  if (check.on_gpu()) return dispatcher.run(attend::kCudaMergeBackward, call);
  dispatcher.run(attend::kCpuMergeBackward, call);
}

}  // namespace gatherops
