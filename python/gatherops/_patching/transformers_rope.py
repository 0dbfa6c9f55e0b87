"""Replaces the `apply_rotary_pos_emb` of a transformers model.

Each model file has its own, and they pair channels and lay out angles differently. A numerical
probe finds which convention one follows; one that follows none is left alone.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gatherops._ops.rope.rotation import ApplyArgs, apply_op
from gatherops._patching import reading, rewire
from gatherops._patching.fallback import runs_on

_NAME = "apply_rotary_pos_emb"


class _Convention(NamedTuple):
    interleaved: bool
    per_channel: bool
    # The angles come at full width, but only the first half is read.
    first_half: bool = False
    # The angles may cover only the first channels of a head.
    partial: bool = False
    # Beside float32 angles, 16-bit heads come back as float32.
    promotes: bool = False


_CONVENTIONS = [
    _Convention(interleaved, *layout)
    for interleaved in (False, True)
    for layout in ((True, False), (False, False), (False, True))
]


def _rotate(
    convention: _Convention, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    """Takes q and k as `[B, H, S, D]`, and the angles as `[B, S, width]`."""
    if convention.first_half:
        cos, sin = cos[..., : cos.shape[-1] // 2], sin[..., : cos.shape[-1] // 2]
    if convention.promotes and q.dtype != cos.dtype:
        q, k = q.float(), k.float()
    q, k = q.transpose(1, 2), k.transpose(1, 2)
    q, k = apply_op(
        ApplyArgs(q, k, cos, sin, convention.interleaved, False, convention.per_channel)
    )
    return q.transpose(1, 2), k.transpose(1, 2)


def _channels_for_each_angle(convention: _Convention) -> int:
    return 1 if convention.per_channel or convention.first_half else 2


def _agrees(stock: Callable[..., Any], convention: _Convention, rotary_dim: int) -> bool:
    draw = functools.partial(
        torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu"
    )
    width = rotary_dim // _channels_for_each_angle(convention)
    inputs = draw(2, 3, 5, 16), draw(2, 1, 5, 16), draw(2, 5, width), draw(2, 5, width)
    try:
        with torch.autocast("cpu", enabled=False):
            pairs = zip(
                stock(*(x.clone() for x in inputs)), _rotate(convention, *inputs), strict=True
            )
        return all(a.shape == b.shape and torch.allclose(a, b, atol=1e-5) for a, b in pairs)
    except Exception:  # It takes other arguments or shapes.
        return False


def _promotes(stock: Callable[..., Any], convention: _Convention) -> bool:
    heads = torch.zeros(1, 1, 1, 16, dtype=torch.bfloat16, device="cpu")
    angles = heads.new_zeros(1, 1, 16 // _channels_for_each_angle(convention)).float()
    return bool(stock(heads, heads, angles, angles)[0].dtype == torch.float32)


@functools.cache
def _convention_of(stock: Callable[..., Any]) -> _Convention | None:
    for convention in _CONVENTIONS:
        if _agrees(stock, convention, 16):
            return convention._replace(
                partial=_agrees(stock, convention, 8), promotes=_promotes(stock, convention)
            )
    return None


def _as_probed(convention: _Convention, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if not (runs_on(q) and q.dim() == k.dim() == 4 and cos.dim() == 3 and cos.shape == sin.shape):
        return False
    batch, _, tokens, channels = q.shape
    rotary_dim = cos.shape[2] * _channels_for_each_angle(convention)
    return (
        (k.shape[0], k.shape[2], k.shape[3]) == (batch, tokens, channels)
        and cos.shape[0] in (1, batch)
        and cos.shape[1] == tokens
        and (rotary_dim == channels or (convention.partial and rotary_dim < channels))
        and rotary_dim % 2 == 0
        and q.dtype == k.dtype
        and cos.dtype == sin.dtype
        and (cos.dtype == q.dtype or (cos.dtype == torch.float32 and q.dtype != torch.float64))
        and not (cos.requires_grad or sin.requires_grad)
    )


def recipe(layer: type[nn.Module]) -> Callable[..., Any]:
    """The layer's `forward`, on our kernel. Pickles refer to this function by name."""
    stock = rewire.global_used_by(layer.forward, _NAME)
    convention = None if stock is None else _convention_of(stock)
    if convention is None:  # A pickle from another version of transformers.
        return layer.forward

    def stand_in_for(real: Callable[[], Any]) -> Callable[..., Any]:
        def stand_in(*arguments: Any, **keywords: Any) -> Any:
            function = real()
            as_usual = function is stock and len(arguments) == 4 and not keywords
            if as_usual and _as_probed(convention, *arguments):
                return _rotate(convention, *arguments)
            return function(*arguments, **keywords)

        return stand_in

    return rewire.with_global(layer.forward, _NAME, stand_in_for)


def switch(module: nn.Module) -> rewire.Undo | None:
    """Switch one module if it applies a rotary embedding that we know."""
    stock = rewire.global_used_by(type(module).forward, _NAME)
    if not callable(stock):
        return None
    forward = rewire.stock_class(module).forward
    calls = reading.calls_made_by(module, forward, _NAME)
    names = inspect.unwrap(forward).__code__.co_names
    has_another = any(name != _NAME and name.startswith("apply_rotary") for name in names)
    if calls == [] and not has_another:  # Its settings give it no rotation.
        return None
    as_usual = calls is None or any(len(x.args) == 4 and not x.keywords for x in calls)
    if not as_usual or _convention_of(stock) is None:
        raise rewire.CannotRewireError("its rotary embedding is not one that we know")
    return rewire.replace_forward(module, recipe)
