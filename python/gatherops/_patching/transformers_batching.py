"""Continuous batching in transformers, reading its pool of keys and values in place.

The stock cache copies every sequence's whole context in each layer at each step. transformers has
no hook to stop that, and newer versions refuse attention of any name but their own. So once a
model is patched, three of its methods are wrapped; for any other model they behave as before. A
patched model takes our name while the manager runs, as a stock one takes that of FlashAttention.
"""

import copy
import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
import wrapt
from torch import Tensor, nn

from gatherops._ops.attention.functions import paged_attention, varlen_attention
from gatherops._ops.attention.merge import merge_attention
from gatherops._patching import attention_speed, fallback, reading, rewire, transformers_layers

NAME = "gatherops"
_PACKAGE = "transformers.generation.continuous_batching"
_HANDOVER = "gatherops_layer"


@dataclass(frozen=True)
class Layer:
    """One layer's part of the pool, and this step's indices into it.

    Attributes:
        k_pool: `[slots, Hkv, D]`.
        v_pool: `[slots, Hkv, Dv]`.
        read_index: Each sequence's slots, past and then new; empty if none has a past.
        write_index: The new tokens' slots.
        cu_seqlens_k: Where each sequence's slots start in `read_index`.
        window: For a sliding layer, whose slots are a ring, its size.
    """

    k_pool: Tensor
    v_pool: Tensor
    read_index: Tensor
    write_index: Tensor
    cu_seqlens_k: Tensor
    window: int | None


@functools.cache
def register() -> None:
    """Wrap the methods when their modules are imported."""
    wrapt.register_post_import_hook(_defer_updates, f"{_PACKAGE}.cache")
    wrapt.register_post_import_hook(_accept_our_name, f"{_PACKAGE}.continuous_api")
    wrapt.register_post_import_hook(_default_to_no_cuda_graphs, f"{_PACKAGE}.continuous_api")


def _layers_update_the_cache(cache_class: Any) -> bool:
    """In older versions the attention function does, and so needs no help."""
    update = getattr(cache_class, "update", None)
    return update is not None and "kwargs" in inspect.signature(update).parameters


def _can_read_the_pool_for(model: Any) -> bool:
    """Whether a patched model may take our name, and with it our reading of the pool."""
    if model.device.type != "cpu" or attention_speed.torch_has_amx_for(model.dtype):
        return False
    layers = list(filter(transformers_layers.looks_up_attention, model.modules()))
    if not (layers and all(map(transformers_layers.is_switched, layers))):
        return False
    forwards = {rewire.stock_class(layer).forward for layer in layers}
    kinds = {rewire.stock_class(module) for module in model.modules()}
    if (
        model.config.get_text_config() is model.config
        and getattr(model.config, "kv_lora_rank", None) is None
        and all(reading.attends_to_what_it_caches(f, transformers_layers.CALLEE) for f in forwards)
        and not any(map(reading.compares_attention_name, kinds))
    ):
        return True
    fallback.tell(f"continuous batching cannot read the pool of a {type(model).__name__} in place")
    return False


def _accept_our_name(module: Any) -> None:
    manager = getattr(module, "ContinuousBatchingManager", None)
    stock = getattr(manager, "switch_to_cb_friendly_attn", None)
    if stock is None:
        return
    knows_every_name = not _layers_update_the_cache(getattr(module, "PagedAttentionCache", None))

    @functools.wraps(stock)
    def switch(self: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        original = name = model.config._attn_implementation
        if name == NAME or (name in ("sdpa", "eager") and _can_read_the_pool_for(model)):
            if fallback.serves(model.device.type, model.device.index):
                name = NAME
            elif name == NAME:
                name = "eager"
        if name != original:
            model.set_attn_implementation(name)
        if name != NAME or knows_every_name:
            stock(self, model, *arguments, **keywords)
        if name != original:
            self._original_attn_impl = original  # The manager restores it when it stops.

    module.ContinuousBatchingManager.switch_to_cb_friendly_attn = switch


def _default_to_no_cuda_graphs(module: Any) -> None:
    """`attend` reads lengths on the host, which a graph cannot."""
    stock = module.ContinuousBatchingManager.__init__

    @functools.wraps(stock)
    def initialise(*arguments: Any, **keywords: Any) -> None:
        call = inspect.signature(stock).bind(*arguments, **keywords)
        config = call.arguments["continuous_batching_config"]
        is_ours = call.arguments["model"].config._attn_implementation == NAME
        if is_ours and config.use_cuda_graph is None:
            config = call.arguments["continuous_batching_config"] = copy.copy(config)
            config.use_cuda_graph = False
        stock(*call.args, **call.kwargs)

    module.ContinuousBatchingManager.__init__ = initialise


def _defer_updates(module: Any) -> None:
    if not _layers_update_the_cache(getattr(module, "PagedAttentionCache", None)):
        return
    stock = module.PagedAttentionCache.update

    @functools.wraps(stock)
    def update(
        self: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> Any:
        if self.config._attn_implementation != NAME:
            return stock(self, key_states, value_states, layer_idx, kwargs)
        allocator = self.layer_to_allocator[layer_idx]
        if not hasattr(allocator, "_kv_token_views"):
            raise NotImplementedError(
                f"gatherops: continuous batching cannot read a {type(allocator).__name__}"
            )
        layer = Layer(
            *allocator._kv_token_views[layer_idx],  # type: ignore[call-arg]
            kwargs["read_index"][allocator.index],
            kwargs["write_index"][allocator.index],
            kwargs["cu_seq_lens_k"][allocator.layer_type],
            getattr(allocator, "sliding_window", None),
        )
        kwargs[_HANDOVER] = (layer, key_states, value_states)
        return key_states, value_states

    module.PagedAttentionCache.update = update


def find_layer(
    module: nn.Module, key: Tensor, value: Tensor, kwargs: dict[str, Any]
) -> Layer | None:
    """The layer's part of the pool, or None outside continuous batching."""
    if "read_index" not in kwargs:
        return None
    if _HANDOVER in kwargs:
        layer, handed_key, handed_value = kwargs[_HANDOVER]
        if handed_key is key and handed_value is value:
            return layer  # type: ignore[no-any-return]
    elif hasattr(cache := kwargs.get("cache"), "layer_index_to_group_indices"):
        return _layer_of_older_cache(cache, module.layer_idx, kwargs)
    raise NotImplementedError(
        f"gatherops: continuous batching cannot serve {type(module).__name__}, which does not "
        "attend to its keys and values as it caches them"
    )


def _layer_of_older_cache(cache: Any, index: Any, kwargs: dict[str, Any]) -> Layer:
    group, place = cache.layer_index_to_group_indices[index]
    window = cache.sliding_windows[index] if cache.sliding_windows[index] > 1 else None
    offsets = kwargs["cu_seq_lens_k"]
    if isinstance(offsets, dict):
        offsets = offsets["sliding_attention" if window else "full_attention"]
    indices = kwargs["read_index"][group], kwargs["write_index"][group]
    return Layer(cache.key_cache[place], cache.value_cache[place], *indices, offsets, window)


def attend(
    layer: Layer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kwargs: dict[str, Any],
    options: dict[str, Any],
) -> Tensor:
    """Attend and cache the new tokens. Takes `[1, H, T, D]` and returns `[1, T, H, Dv]`."""
    if query.is_cuda and torch.cuda.is_current_stream_capturing():
        raise NotImplementedError(
            "gatherops: continuous batching reads lengths on the host; set use_cuda_graph=False"
        )
    # A compiled step is padded with tokens that belong to no sequence.
    cu_seqlens_q = kwargs["cu_seq_lens_q"]
    tokens = int(cu_seqlens_q[-1])
    q, k, v = (x[0, :, :tokens].transpose(0, 1).to(layer.v_pool.dtype) for x in (query, key, value))
    window = (layer.window and layer.window - 1, None)
    options = options | {"causal": True, "window": window, "precision": "fast"}

    def write() -> None:
        # Not write_kv_cache: the two pools are views of one buffer, and spare tokens share a slot.
        layer.k_pool.index_copy_(0, layer.write_index[:tokens], k)
        layer.v_pool.index_copy_(0, layer.write_index[:tokens], v)

    def attend_to_pool(lengths: Tensor, **more: Any) -> Any:
        # Each slot is a page of one token. Entries past a sequence's length are never read.
        steps = torch.arange(int(lengths.max()), device=lengths.device)
        places = layer.cu_seqlens_k[: len(lengths), None] + steps
        table = layer.read_index[places.clamp_(max=len(layer.read_index) - 1)]
        slots = min(len(layer.k_pool), len(layer.v_pool))
        pools = layer.k_pool[:slots, None], layer.v_pool[:slots, None]
        return paged_attention(
            q, *pools, table, lengths, cu_seqlens_q=cu_seqlens_q, **options | more
        )

    lengths = layer.cu_seqlens_k[: len(cu_seqlens_q)].diff()
    if len(layer.read_index) == 0:
        output = varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_q, **options)
        write()
    elif layer.window is None:
        write()
        output = attend_to_pool(lengths)
    else:
        # The new tokens overwrite slots of the ring that they still need to see.
        past = lengths - cu_seqlens_q.diff()
        old = attend_to_pool(past, q_offset=past, sinks=None, return_lse=True)
        new = varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_q, return_lse=True, **options)
        output, _ = merge_attention(*old, *new)
        write()
    padding = query.shape[2] - tokens
    return nn.functional.pad(output, (0, 0, 0, 0, 0, padding))[None] if padding else output[None]
