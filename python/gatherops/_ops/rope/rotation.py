"""Rotary position embedding: the functions, and the torch ops behind them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from gatherops import _C
from gatherops._torch import library

_Key = TypeVar("_Key", Tensor, None)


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
    library.require_tensors("rope", q=q, positions=positions, table=table, **library.present(k=k))
    return _rotate(_rope_op, q, k, positions, table, bool(interleaved))


def rope_(
    q: Tensor, k: _Key, positions: Tensor, table: Tensor, *, interleaved: bool = False
) -> tuple[Tensor, _Key]:
    """`rope` in place; q and k may be slices of one tensor. Raises if a gradient is needed."""
    # For one token, the checks would take as long as the rotation.
    library.call(_in_place_op, q, k, positions, table, bool(interleaved), check=_check_in_place)
    return q, k


def apply_rope(
    q: Tensor, k: _Key, cos: Tensor, sin: Tensor, *, interleaved: bool = False
) -> tuple[Tensor, _Key]:
    """`rope` with `cos` and `sin`, `[..., rotary_dim / 2]`, already gathered."""
    library.require_tensors("apply_rope", q=q, cos=cos, sin=sin, **library.present(k=k))
    return _rotate(apply_op, q, k, cos, sin, bool(interleaved))


def _rotate(op: Any, q: Tensor, k: _Key, *angles_and_pairing: Any) -> tuple[Tensor, _Key]:
    q_out, k_out = library.call(op, q, k, *angles_and_pairing, False, False)
    return q_out, k if k is None else k_out


def _new_outputs(q: Tensor, k: Tensor | None) -> tuple[Tensor, Tensor]:
    """Without k the second is empty: an op cannot return None."""
    return library.new_like(q), q.new_empty(0) if k is None else library.new_like(k)


def _kernel(name: str, q: Tensor, k: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    outputs = _new_outputs(q, k)
    getattr(_C, name)(q, k, *outputs, *rest)
    return outputs


def _fake(op: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
    library.require_one_device(op, inputs)
    return _new_outputs(*inputs[:2])


def _check_in_place(q: Tensor, k: Tensor | None, positions: Tensor, table: Tensor, _: bool) -> None:
    library.require_tensors("rope_", q=q, positions=positions, table=table, **library.present(k=k))
    library.require_writable("rope_", {"q": q, "k": k}, table)


def _in_place(
    q: Tensor, k: Tensor | None, positions: Tensor, table: Tensor, interleaved: bool
) -> None:
    _C.rope(q, k, q, k, positions, table, interleaved, False, False)
    torch.autograd.graph.increment_version((q,) if k is None else (q, k))


def _in_place_fake(*inputs: Any) -> None:
    library.require_one_device(_in_place_op, inputs)


def _in_place_with_torch_writes(q: Tensor, k: Tensor | None, *rest: Any) -> None:
    for target, rotated in zip((q, k), _rope_op(q, k, *rest, False, False), strict=True):
        if target is not None:
            target.copy_(rotated)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    q, k, first, second, *ctx.flags = inputs
    ctx.has_k = k is not None
    # The data is needed only for the angles' own gradient, which is rare.
    ctx.save_for_backward(first, second, *((q, k) if any(ctx.needs_input_grad[2:4]) else ()))


def _angle_gradients(
    ctx: Any, data: Sequence[Tensor], incoming: Sequence[Tensor], pairs: int
) -> tuple[Tensor, Tensor]:
    """The gradients of each token's cosines and sines."""
    interleaved, backward, per_channel = ctx.flags
    if per_channel:
        raise NotImplementedError("apply_rope: per-channel angles have no gradient")

    def split(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        heads = torch.cat(list(tensors[: 1 + ctx.has_k]), dim=-2)[..., : 2 * pairs]
        heads = library.widened(heads)
        return (heads[..., 0::2], heads[..., 1::2]) if interleaved else heads.chunk(2, dim=-1)

    (x, y), (grad_x, grad_y) = split(data), split(incoming)
    grad_sin = (grad_y * x - grad_x * y).sum(-2)
    return (grad_x * x + grad_y * y).sum(-2), -grad_sin if backward else grad_sin


def _sum_by_position(rows: Tensor, positions: Tensor, shape: Sequence[int]) -> Tensor:
    """Each of these two uses atomics on the other device, and would not repeat there."""
    table = rows.new_zeros(shape)
    if rows.is_cpu:
        return table.index_add(0, positions, rows)
    return table.index_put((positions,), rows, accumulate=True)


def _differentiate(gathered: bool, ctx: Any, grad_q: Tensor, grad_k: Tensor) -> tuple[Any, ...]:
    # Checkpointing lets them be read only once.
    first, second, *saved_data = ctx.saved_tensors
    interleaved, backward, per_channel = ctx.flags
    op = apply_op if gathered else _rope_op
    data = op(
        grad_q, grad_k if ctx.has_k else None, first, second, interleaved, not backward, per_channel
    )

    angles: list[Tensor | None] = [None, None]
    if any(ctx.needs_input_grad[2:4]):
        pairs = second.shape[-1] // (1 if gathered else 2)
        cos_and_sin = _angle_gradients(ctx, saved_data, (grad_q, grad_k), pairs)
        if gathered:
            angles = [gradient.sum_to_size(second.shape) for gradient in cos_and_sin]
        else:
            rows = torch.cat(cos_and_sin, dim=-1)
            positions = first.expand(rows.shape[:-1]).flatten()
            angles[1] = _sum_by_position(rows.reshape(-1, 2 * pairs), positions, second.shape)
    return data[0], data[1] if ctx.has_k else None, *angles


def _define(name: str, angles: str) -> Any:
    flags = "bool interleaved, bool backward, bool per_channel"
    schema = f"{name}(Tensor q, Tensor? k, {angles}, {flags}) -> (Tensor, Tensor)"
    op: Any = library.define(schema, partial(_kernel, name), lambda *inputs: _fake(op, *inputs))
    library.define_gradient(op, partial(_differentiate, name == "apply_rope"), _save)
    return op


_rope_op = _define("rope", "Tensor positions, Tensor table")
apply_op = _define("apply_rope", "Tensor cos, Tensor sin")
_in_place_op = library.define(
    "rope_(Tensor(a!) q, Tensor(b!)? k, Tensor positions, Tensor table, bool interleaved) -> ()",
    _in_place,
    _in_place_fake,
)
library.define_writes(_in_place_op, _in_place_fake, _in_place_with_torch_writes)
