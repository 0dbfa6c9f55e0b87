"""Rotary position embedding: the functions, and the torch ops behind them."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from gatherops._torch import checks
from gatherops._torch.op import Op
from gatherops._torch.tensors import new_like, widened

_Key = TypeVar("_Key", Tensor, None)


class RopeArgs(NamedTuple):
    q: Tensor
    k: Tensor | None
    positions: Tensor
    table: Tensor
    interleaved: bool
    backward: bool = False
    per_channel: bool = False


class ApplyArgs(NamedTuple):
    q: Tensor
    k: Tensor | None
    cos: Tensor
    sin: Tensor
    interleaved: bool
    backward: bool = False
    per_channel: bool = False


class InPlaceArgs(NamedTuple):
    q: Tensor
    k: Tensor | None
    positions: Tensor
    table: Tensor
    interleaved: bool


def rope(
    q: Tensor, k: _Key, positions: Tensor, table: Tensor, *, interleaved: bool = False
) -> tuple[Tensor, _Key]:
    """Rotate q and k by rows of a table. Differentiable.

    Args:
        q: `[..., H, D]`. Channels past the table's width keep their bits.
        k: `[..., Hkv, D]`, or None, which comes back as None.
        positions: int32 or int64 rows of the table; broadcasts over the leading axes.
        table: `[P, rotary_dim]`, as from `rope_table`; float32 or the data's dtype.
        interleaved: Pairs are channels (2i, 2i + 1), not (i, i + rotary_dim / 2).

    Raises:
        TypeError: For a wrong type or dtype.
        ValueError: For any other bad argument, such as a position outside the table.
    """
    checks.require_tensors("rope", q=q, positions=positions, table=table, **checks.present(k=k))
    q_out, k_out = _rope_op(RopeArgs(q, k, positions, table, bool(interleaved)))
    return q_out, k if k is None else k_out


def rope_(
    q: Tensor, k: _Key, positions: Tensor, table: Tensor, *, interleaved: bool = False
) -> tuple[Tensor, _Key]:
    """`rope` in place; q and k may be slices of one tensor. Raises if a gradient is needed."""
    _in_place_op(InPlaceArgs(q, k, positions, table, bool(interleaved)))
    return q, k


def apply_rope(
    q: Tensor, k: _Key, cos: Tensor, sin: Tensor, *, interleaved: bool = False
) -> tuple[Tensor, _Key]:
    """`rope` with `cos` and `sin`, `[..., rotary_dim / 2]`, already gathered."""
    checks.require_tensors("apply_rope", q=q, cos=cos, sin=sin, **checks.present(k=k))
    q_out, k_out = apply_op(ApplyArgs(q, k, cos, sin, bool(interleaved)))
    return q_out, k if k is None else k_out


def _new_outputs(args: RopeArgs | ApplyArgs) -> tuple[Tensor, Tensor]:
    """Without k the second is empty: an op cannot return None."""
    return new_like(args.q), args.q.new_empty(0) if args.k is None else new_like(args.k)


def _flops(args: RopeArgs | ApplyArgs | InPlaceArgs) -> Any:
    if isinstance(args, ApplyArgs):
        rotary_dim = args.cos.shape[-1] * (1 if args.per_channel else 2)
    else:
        rotary_dim = args.table.shape[-1]
    return 3 * rotary_dim * sum(x.shape[:-1].numel() for x in (args.q, args.k) if x is not None)


def _check_in_place(args: InPlaceArgs) -> None:
    """For one token, these would take as long as the rotation."""
    q, k, positions, table, _ = args
    checks.require_tensors("rope_", q=q, positions=positions, table=table, **checks.present(k=k))
    checks.require_writable("rope_", {"q": q, "k": k}, table)


def _in_place_with_torch_writes(args: InPlaceArgs) -> None:
    for target, rotated in zip((args.q, args.k), _rope_op(RopeArgs(*args)), strict=True):
        if target is not None:
            target.copy_(rotated)


def _drop_the_heads(_: RopeArgs | ApplyArgs, needs: Collection[str]) -> tuple[str, ...]:
    """They are needed only for the angles' own gradient, which is rare."""
    return ("q", "k") if {"table", "cos", "sin"}.isdisjoint(needs) else ()


def _angle_gradients(
    args: RopeArgs | ApplyArgs, incoming: Sequence[Tensor | None], pairs: int
) -> tuple[Tensor, Tensor]:
    """The gradients of each token's cosines and sines."""
    if args.per_channel:
        raise NotImplementedError("apply_rope: per-channel angles have no gradient")

    def split(tensors: Sequence[Tensor | None]) -> Sequence[Tensor]:
        heads = widened(torch.cat([x for x in tensors if x is not None], dim=-2)[..., : 2 * pairs])
        return (heads[..., 0::2], heads[..., 1::2]) if args.interleaved else heads.chunk(2, dim=-1)

    (x, y), (grad_x, grad_y) = split((args.q, args.k)), split(incoming)
    grad_sin = (grad_y * x - grad_x * y).sum(-2)
    return (grad_x * x + grad_y * y).sum(-2), -grad_sin if args.backward else grad_sin


def _sum_by_position(rows: Tensor, positions: Tensor, shape: Sequence[int]) -> Tensor:
    """Each of these two uses atomics on the other device, and would not repeat there."""
    table = rows.new_zeros(shape)
    if rows.is_cpu:
        return table.index_add(0, positions, rows)
    return table.index_put((positions,), rows, accumulate=True)


def _differentiate(
    args: RopeArgs | ApplyArgs, needs: Collection[str], _: Any, grad_q: Tensor, grad_k: Tensor
) -> dict[str, Tensor | None]:
    incoming = grad_q, grad_k if grad_k.dim() > 1 else None
    turned_back = args._replace(q=incoming[0], k=incoming[1], backward=not args.backward)
    q, k = apply_op(turned_back) if isinstance(turned_back, ApplyArgs) else _rope_op(turned_back)
    gradients: dict[str, Tensor | None] = {"q": q, "k": k}
    if isinstance(args, ApplyArgs) and ("cos" in needs or "sin" in needs):
        cos, sin = _angle_gradients(args, incoming, args.sin.shape[-1])
        gradients["cos"] = cos.sum_to_size(args.cos.shape)
        gradients["sin"] = sin.sum_to_size(args.sin.shape)
    elif isinstance(args, RopeArgs) and "table" in needs:
        pairs = args.table.shape[-1] // 2
        rows = torch.cat(_angle_gradients(args, incoming, pairs), dim=-1)
        positions = args.positions.expand(rows.shape[:-1]).flatten()
        rows = rows.reshape(-1, 2 * pairs)
        gradients["table"] = _sum_by_position(rows, positions, args.table.shape)
    return gradients


_rope_op = Op("rope", RopeArgs, _new_outputs, flops=_flops)
_rope_op.define_gradient(_differentiate, drops=_drop_the_heads)
apply_op = Op("apply_rope", ApplyArgs, _new_outputs, flops=_flops)
apply_op.define_gradient(_differentiate, drops=_drop_the_heads)
_in_place_op = Op("rope_", InPlaceArgs, lambda _: None, flops=_flops, check=_check_in_place)
_in_place_op.define_writes(_in_place_with_torch_writes)
