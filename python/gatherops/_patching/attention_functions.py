"""Stands in for the attention functions of transformers: SDPA's, and each model's eager one.

A function is served only for the keywords that it is shown to treat as we do: its source says which
it reads, and a numerical probe what it does with them. Any other call goes to it unchanged.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.random import fork_rng

from gatherops import _C
from gatherops._ops.attention.functions import Window, attend_heads_first
from gatherops._ops.attention.ops import AttentionArgs, forward_op
from gatherops._patching import attention_speed, fallback, reading
from gatherops._patching.second_derivatives import call_twice_differentiably

Function = Callable[..., tuple[Tensor, Tensor | None]]

_CAPTURING = "transformers.utils.output_capturing"
# From here on, skipping masked tiles repays a pass over the mask.
_MANY_QUERIES = 128


class Convention(NamedTuple):
    """What a stock function does."""

    # Keywords that it uses as we do, and those that it reads to some other end.
    served: frozenset[str]
    foreign: tuple[str, ...]
    # It adds its mask, is never causal by itself, and returns the weights.
    eager: bool
    scales_by_default: bool = True
    sinks_of_module: bool = False
    drops_only_in_training: bool = False


def with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    """One additive mask from a mask and a bias."""
    if mask is None:
        return bias
    return (
        bias + mask if mask.is_floating_point() else bias.where(mask, torch.finfo(bias.dtype).min)
    )


def as_sdpa_takes(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Narrowed as autocast would, and with a batch of one broadcast."""
    device = query.device.type
    if not query.is_meta and torch.is_autocast_enabled(device) and value.dtype != torch.float64:
        narrow = torch.get_autocast_dtype(device)
        query, key, value = query.to(narrow), key.to(narrow), value.to(narrow)
    if query.shape[0] != key.shape[0]:
        batch = max(query.shape[0], key.shape[0])
        query, key, value = (x.expand(batch, -1, -1, -1) for x in (query, key, value))
    return query, key, value


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether a call on these would be recorded for a backward pass."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def train(
    stock: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    causal: bool = False,
    window: Window = (None, None),
    q_offset: int | None = None,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """`attend_heads_first`, which gives what `stock(q, k, v)` does."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    args = AttentionArgs(
        q,
        k,
        v,
        mask=mask,
        sinks=sinks,
        causal=causal,
        left=window[0],
        right=window[1],
        q_offset=q_offset,
        scale=scale,
        softcap=softcap,
        fast=torch.compiler.is_compiling(),
    )
    return call_twice_differentiably(
        forward_op, args, lambda given: stock(*(x.transpose(1, 2) for x in given[:3]))
    )


def _with_infinities(mask: Tensor) -> Tensor:
    """Eager masks hold the lowest finite number, and the kernel skips only -inf.

    A row that is masked throughout stays as it is, and so still gets even weights.
    """
    far_below = mask.amax(-1, keepdim=True) + torch.finfo(mask.dtype).min / 2
    return mask.masked_fill(mask < far_below, -torch.inf)


def _attend(
    convention: Convention,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    keywords: dict[str, Any],
    stock: Function,
) -> Tensor | None:
    """The output, or None where the stock function has to give it."""
    served = convention.served
    scale = keywords.get("scaling") if "scaling" in served else None
    softcap = keywords.get("softcap") if "softcap" in served else None
    bias = keywords.get("position_bias") if "position_bias" in served else None
    sinks = keywords.get("sinks") if "sinks" in served else None
    if convention.sinks_of_module:
        sinks = module.sinks
    trains = needs_gradient(query, key, value, mask, bias, sinks)
    if trains and not attention_speed.trains_faster(query, key, mask, bias):
        return None
    if keywords.get("dropout") and (module.training or not convention.drops_only_in_training):
        return None
    for name in convention.foreign:
        if keywords.get(name) is not None:
            fallback.tell(f"their attention is given `{name}`, which we do not support")
            return None
    if scale is None and not convention.scales_by_default:
        fallback.tell("their attention has a scale of its own")
        return None
    if mask is not None and convention.eager and not mask.is_floating_point():
        fallback.tell(f"their eager attention is given a {mask.dtype} mask; give an additive one")
        return None

    stock_mask = mask

    def in_stock_code(*qkv: Tensor) -> Tensor:
        return stock(module, *qkv, stock_mask, **keywords)[0]

    run = functools.partial(train, in_stock_code) if trains else attend_heads_first
    causal = False
    if mask is None and not convention.eager and query.shape[2] > 1:
        given = keywords.get("is_causal")
        causal = bool(getattr(module, "is_causal", True) if given is None else given)
    if bias is not None:
        mask = with_bias(mask, bias)
    elif mask is not None and convention.eager and _is_long(query):
        mask = _with_infinities(mask)
    options: dict[str, Any] = {"scale": scale, "softcap": softcap, "sinks": sinks}
    try:
        return run(*as_sdpa_takes(query, key, value), mask, causal=causal, q_offset=0, **options)
    except _C.RecordedFault:
        raise
    except (TypeError, ValueError, IndexError) as error:
        fallback.tell(f"our kernel refuses their arguments ({error})")
        return None


def _is_long(query: Tensor) -> bool:
    """A compiled graph serves every length, so it does not ask."""
    return not torch.compiler.is_compiling() and query.is_cpu and query.shape[2] >= _MANY_QUERIES


def _weights_are_unseen(module: nn.Module, keywords: dict[str, Any]) -> bool:
    """Whether nobody will look at the weights that an eager function returns."""
    for hook in module._forward_hooks.values():
        if getattr(hook, "__module__", None) != _CAPTURING:
            fallback.tell("a forward hook may read eager attention's weights; load with SDPA")
            return False
    collected = sys.modules[_CAPTURING]._active_collector.get()
    if collected is None:  # The layer's caller gets them, unless it has declined them.
        return "output_attentions" in keywords
    return not any("attention" in name for name in collected)


def stand_in(stock: Function, convention: Convention) -> Function:
    """A function that gives what `stock` gives, on our kernel wherever it can."""

    def attend(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        *more: Any,
        **keywords: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if (
            not (more or keywords.get("output_attentions"))
            and attention_speed.infers_faster(query, key, than_sdpa=not convention.eager)
            and fallback.runs_on(query)
            and (not convention.eager or _weights_are_unseen(module, keywords))
        ):
            output = _attend(convention, module, query, key, value, attention_mask, keywords, stock)
            if output is not None:
                return output, None
        return stock(module, query, key, value, attention_mask, *more, **keywords)

    return attend


class _ProbedLayer:
    """Has the attributes that we know the meaning of, and notes which are asked for."""

    def __init__(self, **attributes: Any) -> None:
        self._attributes = attributes
        self.asked: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        self.asked.add(name)
        if name not in self._attributes:
            raise AttributeError(name)
        return self._attributes[name]


@functools.cache
def convention_of(stock: Function, eager: bool) -> Convention | None:
    """What a function is shown to do, or None if it is not attention as we compute it."""
    read = reading.keywords_read(stock)
    if read is None:
        return None
    draw = functools.partial(
        torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu"
    )
    # A head_dim that is not the tensors' shows a scale that comes from the module.
    known = {"training": False, "is_causal": True, "head_dim": 5, "sinks": draw(4)}
    asked: set[str] = set()

    def agrees(convention: Convention, groups: int = 1, **keywords: Any) -> bool:
        layer = _ProbedLayer(num_key_value_groups=groups, **known)
        keywords = {"scaling": 0.7, "dropout": 0.0} | keywords
        keep = draw(2, 1, 3, 6) > -1
        additive = draw(2, 1, 3, 6).masked_fill(~keep, torch.finfo(torch.float32).min)
        trials = [(3, additive), (3, None), (1, None)] + ([] if eager else [(3, keep)])
        for queries, mask in trials:
            q, (k, v) = draw(2, 4, queries, 8), draw(2, 2, 4 // groups, 6, 8)
            try:
                with torch.no_grad(), torch.autocast("cpu", enabled=False), fork_rng(devices=[]):
                    theirs, _ = stock(layer, q, k, v, mask, **keywords)
                    ours = _attend(convention, layer, q, k, v, mask, keywords, stock)
            except Exception:  # It takes other arguments.
                if mask is None and eager:  # Then no layer that works gives it these.
                    continue
                return False
            finally:
                asked.update(layer.asked)
            if ours is None or ours.shape != theirs.shape or not ours.allclose(theirs, atol=1e-5):
                return False
        return True

    plain = Convention(read & {"scaling"}, (), eager)
    base = next((c for c in (plain, plain._replace(sinks_of_module=True)) if agrees(c)), None)
    if base is None or ("num_key_value_groups" in asked and not agrees(base, groups=2)):
        return None
    if not eager and not agrees(base, is_causal=False):
        return None
    options: dict[str, Any] = {"softcap": 0.5, "position_bias": draw(1, 4, 1, 6), "sinks": draw(4)}
    served = base.served | {
        name
        for name in read & options.keys()
        if agrees(base._replace(served=base.served | {name}), **{name: options[name]})
    }
    harmless = {"dropout", "output_attentions"} | (set() if eager else {"is_causal"})
    convention = base._replace(
        served=served,
        foreign=tuple(sorted(read - served - harmless)),
        scales_by_default=agrees(base, scaling=None),
        drops_only_in_training=agrees(base._replace(drops_only_in_training=True), dropout=0.5),
    )
    return convention if asked <= {*known, "num_key_value_groups"} else None
