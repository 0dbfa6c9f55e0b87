"""The table of rotary embedding: the function, and the torch op behind it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gatherops import _C
from gatherops._torch import library

_NAME = "rope_table"


def rope_table(
    max_positions: int,
    rotary_dim: int,
    *,
    base: float = 10000.0,
    inv_freq: Tensor | Sequence[float] | None = None,
    scale: float = 1.0,
    device: torch.device | str | None = None,
) -> Tensor:
    """A float32 table `[max_positions, rotary_dim]` of cosines and then sines, computed in float64.

    Args:
        max_positions: The number of rows.
        rotary_dim: How many channels of a head are rotated; even.
        base: Pair i turns by `base ** (-2 * i / rotary_dim)` a position.
        inv_freq: `[rotary_dim / 2]`: each pair's angle for one position, in place of `base`. The
            table is differentiable in it.
        scale: Multiplies the table, as YaRN does.
        device: Where to put the table.
    """
    shape = library.int_list(_NAME, "max_positions and rotary_dim", [max_positions, rotary_dim])
    if shape[0] < 0 or shape[1] < 0:
        raise ValueError(f"{_NAME}: max_positions and rotary_dim must not be negative, got {shape}")
    if isinstance(inv_freq, Tensor):
        library.require_tensors(_NAME, inv_freq=inv_freq)
    else:
        library.require_constants(_NAME, "a list given as inv_freq", inv_freq)
    if inv_freq is not None:
        on_host = partial(torch.as_tensor, dtype=torch.float64, device="cpu")
        inv_freq = library.converted(_NAME, "inv_freq", "hold numbers", on_host, inv_freq)
    base, scale = library.float_list(_NAME, "base and scale", (base, scale), 2)
    table: Tensor = library.call(_op, inv_freq, *shape, base, scale)
    # The compiler cannot trace `get_default_device`.
    return table.to(torch.empty(0).device if device is None else device)


def _new_table(_: Tensor | None, max_positions: int, rotary_dim: int, *__: float) -> Tensor:
    return torch.empty((max_positions, rotary_dim), dtype=torch.float32, device="cpu")


def _kernel(
    inv_freq: Tensor | None, max_positions: int, rotary_dim: int, base: float, scale: float
) -> Tensor:
    table = _new_table(inv_freq, max_positions, rotary_dim)
    _C.rope_table(table, base, inv_freq, scale)
    return table


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.scale = inputs[-1]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    (inv_freq,) = ctx.saved_tensors
    positions = torch.arange(grad.shape[0], dtype=torch.float64, device="cpu")[:, None]
    angles, pairs = positions * inv_freq, inv_freq.shape[0]
    grad_angles = grad[:, pairs:] * angles.cos() - grad[:, :pairs] * angles.sin()
    return (ctx.scale * (positions * grad_angles).sum(0),)


_op = library.define(
    "rope_table(Tensor? inv_freq, SymInt max_positions, SymInt rotary_dim, float base, "
    "float scale) -> Tensor",
    _kernel,
    _new_table,
)
library.define_gradient(_op, _differentiate, _save)
