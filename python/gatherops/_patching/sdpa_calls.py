"""Takes the calls of `scaled_dot_product_attention` (SDPA) that one layer makes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gatherops._ops.attention.functions import attend_heads_first
from gatherops._patching import attention_speed, fallback, rewire
from gatherops._patching.attention_functions import as_sdpa_takes, needs_gradient, train
from gatherops._torch import private

SDPA = "scaled_dot_product_attention"
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_FLASH_TAKES_GROUPS = torch.__version__ >= "2.9"
_stock_sdpa: Callable[..., Tensor] = functional.scaled_dot_product_attention
_stock_multi_head = functional.multi_head_attention_forward


def is_ordinary(tensor: object) -> bool:
    """Dense, and of no subclass that gives SDPA another meaning."""
    return (
        isinstance(tensor, Tensor)
        and (torch.compiler.is_compiling() or type(tensor) in (Tensor, nn.Parameter))
        and tensor.is_cpu
        and not tensor.is_nested
        and tensor.layout == torch.strided
    )


def _fits(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    """Whether SDPA would take these `[B, H, S, D]` as we do. It raises its own errors."""
    batch, heads, queries, channels = q.shape
    scores = batch, heads, queries, k.shape[2]
    return (
        q.dtype in _DTYPES
        and q.dtype == k.dtype == v.dtype
        and k.shape[:3] == v.shape[:3]
        and (k.shape[0], k.shape[3]) == (batch, channels)
        and 0 not in (*q.shape, *v.shape)
        and (heads % k.shape[1] == 0 if grouped else heads == k.shape[1])
        and (
            mask is None
            or (
                mask.dtype in (torch.bool, torch.float32, q.dtype)
                and 2 <= mask.dim() <= 4
                and all(n in (1, m) for n, m in zip(mask.shape[::-1], scores[::-1], strict=False))
            )
        )
    )


def _attend(
    may_train: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    **unknown: Any,
) -> Tensor | None:
    """SDPA's result, or None where SDPA has to give it."""
    tensors = [x for x in (query, key, value, attn_mask) if x is not None]
    if (
        unknown
        or dropout_p
        or (is_causal and attn_mask is not None)
        or not all(map(is_ordinary, tensors))
    ):
        return None
    if not (query.dim() == key.dim() == value.dim() == 4 and fallback.runs_on(query)):
        return None
    takes_any_length = is_causal or enable_gqa or torch.compiler.is_compiling()
    if not takes_any_length and key.shape[2] < attention_speed.LEAST_WATCHED_KEYS:
        return None
    trains = needs_gradient(*tensors)
    if query.shape[0] != key.shape[0] or not attention_speed.infers_faster(
        query, key, than_sdpa=True
    ):
        return None
    if trains and not (may_train and attention_speed.trains_faster(query, key, attn_mask)):
        return None
    q, k, v = as_sdpa_takes(query, key, value)
    if not _fits(q, k, v, attn_mask, enable_gqa):
        return None

    def in_stock_code(*qkv: Any) -> Tensor:
        options: dict[str, Any] = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
        return _stock_sdpa(*qkv, attn_mask=attn_mask, **options).transpose(1, 2)

    run = functools.partial(train, in_stock_code) if trains else attend_heads_first
    output: Tensor = run(
        q, k, v, attn_mask, causal=is_causal, q_offset=0, scale=scale, softcap=None, sinks=None
    ).transpose(1, 2)
    # Callers take views of the result, so it gets SDPA's strides: the query's, on its flash path.
    grouped_in_math = q.shape[1] != k.shape[1] and not _FLASH_TAKES_GROUPS
    if grouped_in_math or q.shape != output.shape or any(x.stride(3) != 1 for x in (q, k, v)):
        return output.contiguous()
    like_query = torch.empty_like(q)
    return output if like_query.stride() == output.stride() else like_query.copy_(output)


def _sdpa(may_train: bool, *arguments: Any, **keywords: Any) -> Tensor:
    output = _attend(may_train, *arguments, **keywords)
    return _stock_sdpa(*arguments, **keywords) if output is None else output


def _multi_head_on_our_sdpa(may_train: bool) -> Callable[..., Any]:
    """A mode does not see inside a function that it is handed, so this copy calls us itself."""
    copy = rewire.with_global(
        _stock_multi_head, SDPA, lambda _: functools.partial(_sdpa, may_train)
    )
    # An outer mode would be handed the stock function again.
    return rewire.with_global(copy, "has_torch_function", lambda _: lambda _tensors: False)


_MULTI_HEAD = {may_train: _multi_head_on_our_sdpa(may_train) for may_train in (False, True)}


class SdpaMode(TorchFunctionMode):
    """While it is entered, on this thread alone."""

    def __init__(self) -> None:
        super().__init__()
        self._hooks = _saved_tensors_hooks()

    def _may_train(self) -> bool:
        """A checkpoint that starts inside the layer is recomputed outside it, by SDPA."""
        if torch.compiler.is_compiling():
            return True
        return (
            not private.is_missing(private.saved_tensors_hooks)
            and _saved_tensors_hooks() == self._hooks
        )

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is _stock_sdpa:
            return _sdpa(self._may_train(), *arguments, **keywords or {})
        if function is _stock_multi_head and all(map(is_ordinary, arguments[:3])):
            return _MULTI_HEAD[self._may_train()](*arguments, **keywords or {})
        return function(*arguments, **keywords or {})


def _saved_tensors_hooks() -> object:
    if torch.compiler.is_compiling() or private.is_missing(private.saved_tensors_hooks):
        return None
    return private.saved_tensors_hooks(True)
