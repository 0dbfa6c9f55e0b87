"""The table of rotary embedding: the function, and the torch op behind it."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gatherops._torch import checks
from gatherops._torch.op import Op

_NAME = "rope_table"


class TableArgs(NamedTuple):
    inv_freq: Tensor | None
    max_positions: int
    rotary_dim: int
    base: float
    scale: float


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
    shape = checks.int_list(_NAME, "max_positions and rotary_dim", [max_positions, rotary_dim])
    if shape[0] < 0 or shape[1] < 0:
        raise ValueError(f"{_NAME}: max_positions and rotary_dim must not be negative, got {shape}")
    if isinstance(inv_freq, Tensor):
        checks.require_tensors(_NAME, inv_freq=inv_freq)
    else:
        checks.require_constants(_NAME, "a list given as inv_freq", inv_freq)
    if inv_freq is not None:
        on_host = partial(torch.as_tensor, dtype=torch.float64, device="cpu")
        inv_freq = checks.converted(_NAME, "inv_freq", "hold numbers", on_host, inv_freq)
    base, scale = checks.float_list(_NAME, "base and scale", (base, scale), 2)
    table = _op(TableArgs(inv_freq, shape[0], shape[1], base, scale))
    # The compiler cannot trace `get_default_device`.
    return table.to(torch.empty(0).device if device is None else device)


def _new_table(args: TableArgs) -> Tensor:
    return torch.empty((args.max_positions, args.rotary_dim), dtype=torch.float32, device="cpu")


def _differentiate(args: TableArgs, _: Any, __: Any, grad: Tensor) -> dict[str, Tensor | None]:
    assert args.inv_freq is not None
    positions = torch.arange(grad.shape[0], dtype=torch.float64, device="cpu")[:, None]
    angles, pairs = positions * args.inv_freq, args.inv_freq.shape[0]
    grad_angles = grad[:, pairs:] * angles.cos() - grad[:, :pairs] * angles.sin()
    return {"inv_freq": args.scale * (positions * grad_angles).sum(0)}


_op = Op(_NAME, TableArgs, _new_table)
_op.define_gradient(_differentiate)
