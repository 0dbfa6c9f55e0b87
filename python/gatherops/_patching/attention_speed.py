"""Where a patched layer takes our attention: only where it has been timed ahead of torch's."""

import torch
from torch import Tensor

from gatherops._torch import private

# With fewer, SDPA trains as fast, or our autograd's fixed costs outweigh the gain.
_LEAST_QUERIES = 128
_LEAST_SCORES = 1 << 19
# With fewer, and no groups of heads that share them, our fixed costs outweigh the gain over SDPA.
_LEAST_KEYS = 128
# In a layer whose calls we watch, where no causal rule or group of heads saves us work.
LEAST_WATCHED_KEYS = 256
# Where torch's own layer would otherwise take its fused path.
LEAST_UNFUSED_KEYS = 512


@private.constant_when_compiled
def torch_has_amx_for(dtype: torch.dtype) -> bool:
    """Whether torch's products of this dtype may run on AMX, which we have no kernels for."""
    return dtype in (torch.float16, torch.bfloat16) and private.has_amx()


@private.constant_when_compiled
def _flash_is_enabled() -> bool:
    """Those who turn SDPA's flash kernel off want another."""
    return bool(torch.backends.cuda.flash_sdp_enabled())


def _working_dtype(query: Tensor) -> torch.dtype:
    narrowed = torch.is_autocast_enabled("cpu") and query.dtype != torch.float64
    return torch.get_autocast_dtype("cpu") if narrowed else query.dtype


def infers_faster(query: Tensor, key: Tensor, *, than_sdpa: bool) -> bool:
    """For `[B, H, S, D]`. No GPU has timed our kernels, and a compiled graph serves any length."""
    if (
        than_sdpa
        and not torch.compiler.is_compiling()
        and key.shape[-2] < _LEAST_KEYS
        and key.shape[1] == query.shape[1]
    ):
        return False
    return query.is_cpu and not (torch_has_amx_for(_working_dtype(query)) and query.shape[-2] > 1)


def trains_faster(query: Tensor, key: Tensor, *constants: Tensor | None) -> bool:
    """Likewise. The `constants` would get no gradient."""
    if not query.is_cpu or query.dim() != 4 or key.dim() != 4:
        return False
    batch, heads, queries, _ = query.shape
    sizes = queries >= _LEAST_QUERIES, batch * heads * queries * key.shape[2] >= _LEAST_SCORES
    if torch.compiler.is_compiling():  # A graph for every length must not ask.
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        sizes = statically_known_true(sizes[0]), statically_known_true(sizes[1])
    dtype = _working_dtype(query)
    return (
        all(sizes)
        and dtype != torch.float64
        and not torch_has_amx_for(dtype)
        and _flash_is_enabled()
        and not any(x is not None and x.requires_grad for x in constants)
    )
