"""Joins the results of attention over the shards of a cache."""

from typing import Any, NamedTuple

from torch import Tensor

from gatherops._torch import checks
from gatherops._torch.op import Op
from gatherops._torch.tensors import by_name, new_like


class MergeArgs(NamedTuple):
    out_a: Tensor
    lse_a: Tensor
    out_b: Tensor
    lse_b: Tensor


class MergeBackwardArgs(NamedTuple):
    grad_out: Tensor
    grad_lse: Tensor
    forward: MergeArgs


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """Join attention over two disjoint sets of keys, and return the output and the LSE.

    Outputs are `[..., Dv]` and LSEs `[...]`, as `return_lse=True` gives them. A part whose LSE is
    -inf is left out, as is one with +inf, FlashAttention's mark for a row that sees no key. Give
    `sinks` to one of the parts only. Differentiable once in all four.
    """
    checks.require_tensors("merge_attention", out_a=out_a, lse_a=lse_a, out_b=out_b, lse_b=lse_b)
    return _op(MergeArgs(out_a, lse_a, out_b, lse_b))


def _differentiate(
    args: MergeArgs, _: Any, __: Any, grad_out: Tensor, grad_lse: Tensor
) -> dict[str, Tensor | None]:
    return by_name(args._fields, _backward_op(MergeBackwardArgs(grad_out, grad_lse, args)))


_op = Op(
    "merge_attention",
    MergeArgs,
    lambda args: (new_like(args.out_a), new_like(args.lse_a)),
    flops=lambda args: 3 * args.out_a.numel(),
)
_op.define_gradient(_differentiate)
_backward_op = Op(
    "merge_attention_backward",
    MergeBackwardArgs,
    lambda args: tuple(map(new_like, args.forward)),
    flops=lambda args: 5 * args.grad_out.numel(),
)
_backward_op.forbid_double_backward("merge_attention")
