#pragma once

// The argument checks that attention's forward and backward passes share.

#include <string_view>

#include "core/views.h"
#include "frontend/checker.h"
#include "ops/attention/problem.h"

namespace gatherops::attend {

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
  bool is_cache = false;
};

constexpr Form kDenseForm{4, 4, "[B, Sq, H, D]", "[B, Sk, Hkv, D]", "[B, Sk, Hkv, Dv]"};
constexpr Form kPackedForm{3, 3, "[T, H, D]", "[Tk, Hkv, D]", "[Tk, Hkv, Dv]"};

Call check_tensors(Checker& check, const Form& form, const Argument& q, const Argument& k,
                   const Argument& v, const MutableTensorView& output);
BackwardCall check_backward_tensors(Checker& check, const Form& form, const Argument& q,
                                    const Argument& k, const Argument& v,
                                    const TensorView& grad_output);

/// Without it, each token is a sequence.
void check_cu_seqlens_q(Checker& check, const TensorView& offsets, Call& call);
void check_cu_seqlens_k(Checker& check, const TensorView& offsets, Call& call);

/// All but the LSE.
void check_options(Checker& check, const AttentionOptions& options, Call& call);
void check_like_lse(const Checker& check, const Argument& lse, const TensorView& q);

/// The mask as [samples, tokens, heads, keys]. Outside the dense call it may have more keys.
TensorView stretch_mask(const Checker& check, const TensorView& mask, const Call& call, Index keys);

/// Reads and checks the tables. Slopes, sinks and a seed that lie on a GPU are left out.
Problem make_problem(const Checker& check, const Context& context, const Call& call,
                     const std::optional<TensorView>& mask);

/// Checks the CUDA kernels' limits, and gives the call its mask.
void prepare_for_gpu(const Checker& check, const Context& context,
                     const std::optional<TensorView>& mask, Call& call);

}  // namespace gatherops::attend
