"""`attn_implementation="gatherops"` in transformers."""

import functools
import sys
from typing import Any

import torch
import wrapt
from torch import Tensor, nn

from gatherops._ops.attention.functions import attend_heads_first
from gatherops._patching import attention_speed, reading
from gatherops._patching import transformers_batching as batching
from gatherops._patching.attention_functions import as_sdpa_takes, needs_gradient, train, with_bias
from gatherops._patching.fallback import runs_on
from gatherops._patching.transformers_layers import eager_functions
from gatherops._torch import private

# What transformers hands down to every layer, and no attention with a mask needs.
_BOOKKEEPING = frozenset(
    (
        *("cache", "cache_position", "past_key_values", "use_cache", "position_ids", "seq_idx"),
        *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "deterministic"),
        *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
        *("logits_to_keep", "num_items_in_batch"),
    )
)


def register() -> None:
    """Make the name known to transformers, without importing it."""
    wrapt.register_post_import_hook(_register_function, "transformers.modeling_utils")
    wrapt.register_post_import_hook(_register_mask, "transformers.masking_utils")


def _register_function(module: Any) -> None:
    if hasattr(module, "AttentionInterface"):
        module.AttentionInterface.register(batching.NAME, attention_forward)
        # Older versions switch to this name for continuous batching.
        module.AttentionInterface.register(f"paged|{batching.NAME}", attention_forward)


def _expects_additive_mask(config_module: str) -> bool:
    """Whether a model needs eager attention's masks.

    One that knows only eager attention may do arithmetic on them. One that allows neither SDPA nor
    a third party's attention may not say which of its layers are causal.
    """
    modeling = sys.modules.get(config_module.replace(".configuration_", ".modeling_"))
    members = vars(modeling).values() if modeling else ()
    models = [x for x in members if isinstance(x, type) and hasattr(x, "_supports_sdpa")]

    def supports(*kinds: str) -> bool:
        return any(getattr(x, f"_supports_{kind}", False) for x in models for kind in kinds)

    fused = supports("sdpa") or (
        supports("attention_backend") and supports("flash_attn", "flex_attn")
    )
    return bool(models) and not fused


def _register_mask(module: Any) -> None:
    if not hasattr(module, "AttentionMaskInterface"):
        return
    additive = torch.compiler.assume_constant_result(_expects_additive_mask)

    def make_mask(*arguments: Any, **keywords: Any) -> Any:
        # So that without a mask, the last query is always the last key.
        if keywords.get("q_length") not in (1, keywords.get("kv_length")):
            keywords["allow_is_causal_skip"] = False
        eager = additive(type(keywords.get("config")).__module__)
        return (module.eager_mask if eager else module.sdpa_mask)(*arguments, **keywords)

    # Without this, transformers would make no mask, and padding would be silently ignored.
    module.AttentionMaskInterface.register(batching.NAME, make_mask)


@private.constant_when_compiled
def _can_be_ignored(keyword: str, *layer_and_parts: Any) -> bool:
    return _ignored_by_eager(keyword, *layer_and_parts)


@functools.cache
def _ignored_by_eager(keyword: str, layer: Any, *parts: Any) -> bool:
    """Whether a layer would give its eager function the same, and that would not read it."""
    read = [reading.keywords_read(function) for function in eager_functions(layer.forward)]
    return (
        bool(read)
        and all(keywords is not None and keyword not in keywords for keywords in read)
        and not any(map(reading.compares_attention_name, (layer, *parts)))
    )


def _refuse_unknown_keywords(module: nn.Module, keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if value is None or name in _BOOKKEEPING:
            continue
        if not _can_be_ignored(name, *[type(part) for part in module.modules()]):
            raise NotImplementedError(
                f"gatherops: {type(module).__name__} gives its attention `{name}`, which we do not "
                "know; load the model without attn_implementation, and call gatherops.patch"
            )


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes `[B, H, S, D]` and returns `[B, Sq, H, Dv]`, with the weights if they are asked for."""
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap or None, "sinks": s_aux}
    if (layer := batching.find_layer(module, key, value, kwargs)) is not None:
        if dropout or position_bias is not None or attention_mask is not None:
            raise NotImplementedError(
                "gatherops: continuous batching takes no dropout, bias or mask"
            )
        return batching.attend(layer, query, key, value, kwargs, options), None

    _refuse_unknown_keywords(module, kwargs)

    # As for SDPA, a mask says everything.
    mask = attention_mask
    if mask is None:
        causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
        reach = None if sliding_window is None else sliding_window - 1
        options |= {"causal": causal, "window": (reach, reach)}
    else:
        mask = mask[..., : key.shape[2]]
        mask = mask if mask.is_floating_point() else mask.bool()
    if position_bias is not None:
        mask = with_bias(mask, position_bias)

    query, key, value = as_sdpa_takes(query, key, value)
    if not query.dtype == key.dtype == value.dtype:
        query, key = query.to(value.dtype), key.to(value.dtype)

    wants_weights = kwargs.get("output_attentions")
    if wants_weights is None:
        wants_weights = getattr(getattr(module, "config", None), "output_attentions", False)
    trains = needs_gradient(query, key, value, mask, s_aux)
    is_slower = trains and not attention_speed.trains_faster(query, key, mask)
    if dropout or is_slower or wants_weights or not runs_on(query):
        return _stock(query, key, value, mask, dropout, bool(wants_weights), **options)

    def in_stock_code(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return _stock(q, k, v, mask, 0.0, False, **options)[0]

    if trains:
        return train(in_stock_code, query, key, value, mask, **options), None
    return attend_heads_first(query, key, value, mask, **options), None


def _stock(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    wants_weights: bool,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] = (None, None),
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """The same attention in PyTorch, for what our kernel lacks. SDPA has no softcap or sinks."""
    queries, keys = q.shape[2], k.shape[2]
    fused = softcap is None and sinks is None and not wants_weights
    causal = causal and queries > 1
    reach = window[0] if window[0] is not None and window[0] < max(queries, keys) - 1 else None

    if reach is not None or (causal and not (fused and mask is None and queries == keys)):
        offset = keys - queries
        seen = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
        seen = seen if reach is None else seen.triu(offset - reach).tril(offset + reach)
        seen = seen.tril(offset) if causal else seen
        mask, causal = seen if mask is None else with_bias(seen, mask), False
    # On a GPU, SDPA would serve groups under a mask with its slowest kernel.
    groups = q.shape[1] // k.shape[1]
    shared = groups > 1 and fused and k.shape[-1] == v.shape[-1] and (mask is None or q.is_cpu)
    if groups > 1 and not shared:
        k, v = k.repeat_interleave(groups, dim=1), v.repeat_interleave(groups, dim=1)
    if fused:
        mask = mask.to(q.dtype) if mask is not None and mask.is_floating_point() else mask
        output = nn.functional.scaled_dot_product_attention(
            q, k, v, mask, dropout, causal, scale=scale, enable_gqa=shared
        )
        return output.transpose(1, 2).contiguous(), None

    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = with_bias(mask, scores)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], dim=-1)
    weights = nn.functional.dropout(scores.softmax(-1)[..., :keys], dropout).to(v.dtype)
    return (weights @ v).transpose(1, 2).contiguous(), weights
