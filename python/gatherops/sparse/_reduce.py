"""Reductions that no window describes: over each sample, and over several tensors' sites."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gatherops._ops.sparse.gather import scatter
from gatherops._ops.sparse.kernel_map import KernelMap
from gatherops._ops.sparse.lookup import unique
from gatherops._ops.sparse.pool import max_pool, require_rows, sum_pool
from gatherops._torch import checks
from gatherops._torch.tensors import widened
from gatherops.sparse._tensor import SparseTensor

# A sample's rows are dealt to this many partial results, which keeps sums short and a GPU busy.
_PARTIALS = 64


def global_pool(features: Tensor, samples: Tensor, batch_size: int, mode: str = "avg") -> Tensor:
    """Reduce each sample's rows: `[N, C]` to `[batch_size, C]`. A sample with no row is zero.

    Args:
        features: `[N, C]`. The result is differentiable in them.
        samples: `[N]`, int32 or int64: each row's batch index, such as `coords[:, 0]`.
        batch_size: The number of samples.
        mode: "avg", "sum" or "max". On a tie, one row gets the gradient of a maximum.
    """
    name = "sparse.global_pool"
    require_rows(name, features=features)
    checks.require_tensors(name, samples=samples)
    checks.require_indices(name, samples=samples)
    (batch_size,) = checks.int_list(name, "batch_size", [batch_size])
    if not (isinstance(mode, str) and mode in ("avg", "sum", "max")):
        raise ValueError(f"{name}: mode must be 'avg', 'sum' or 'max', got {mode!r}")
    if samples.shape != features.shape[:1] or samples.device != features.device:
        raise ValueError(
            f"{name}: samples must have shape [{features.shape[0]}] and be on {features.device}, "
            f"got {list(samples.shape)} on {samples.device}"
        )
    if not torch.compiler.is_compiling() and not 0 <= batch_size < 2**31 // _PARTIALS:
        raise ValueError(f"{name}: batch_size must be from 0 to 2^25 - 1, got {batch_size}")
    if samples.is_cpu and not torch.compiler.is_compiling():
        outside = samples[(samples < 0) | (samples >= batch_size)]
        if len(outside):
            raise ValueError(
                f"{name}: samples must be at least 0 and below batch_size, {batch_size}, "
                f"got {int(outside[0])}"
            )

    ascending, rows = samples.long().sort(stable=True)
    starts = torch.searchsorted(ascending, torch.arange(batch_size + 1, device=rows.device))
    ranks = torch.arange(rows.shape[0], device=rows.device) - starts[ascending.clamp(0, batch_size)]
    kmap = KernelMap.from_pairs(
        rows,
        ascending.clamp(-1, batch_size) * _PARTIALS + ranks % _PARTIALS,
        torch.zeros_like(rows),
        num_in=features.shape[0],
        num_out=batch_size * _PARTIALS,
        kernel_size=1,
    )
    counts = starts.diff()[:, None].clamp(min=1)
    if mode == "max":
        partials: Tensor = max_pool(features, kmap).unflatten(0, (batch_size, _PARTIALS))
        unused = torch.arange(_PARTIALS, device=rows.device) >= counts
        return partials.masked_fill(unused[..., None], -torch.inf).max(1).values
    wide = widened(features)
    sums: Tensor = sum_pool(wide, kmap).unflatten(0, (batch_size, _PARTIALS)).sum(1)
    return (sums if mode == "sum" else sums / counts).to(features.dtype)


def add(*tensors: SparseTensor) -> SparseTensor:
    """Sum tensors on one grid whose sites may differ. Differentiable.

    The result has each site once, in first-seen order.
    """
    if not tensors or not all(isinstance(x, SparseTensor) for x in tensors):
        kinds = [type(x).__name__ for x in tensors]
        raise TypeError(f"sparse.add: the arguments must be one or more SparseTensors, got {kinds}")
    if any(x.spatial_shape != tensors[0].spatial_shape for x in tensors):
        shapes = [x.spatial_shape for x in tensors]
        raise ValueError(f"sparse.add: the tensors must have one spatial_shape, got {shapes}")
    features, coords = add_rows(
        "sparse.add", [x.features for x in tensors], [x.coords for x in tensors]
    )
    sizes = [x._sites.batch_size for x in tensors]
    batch_size = None if None in sizes else max(size or 0 for size in sizes)
    return SparseTensor(features, coords, tensors[0].spatial_shape, batch_size)


def add_rows(
    name: str, features: Sequence[Tensor], coords: Sequence[Tensor], order: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The sum at each distinct coordinate, and those as they first come in `order`."""
    if any(x.shape[1] != features[0].shape[1] for x in features):
        channels = [x.shape[1] for x in features]
        raise ValueError(f"{name}: the tensors must have equal numbers of channels, got {channels}")
    rows, every = torch.cat(list(features)), torch.cat(list(coords))
    if order is not None:
        rows, every = rows[order], every[order]
    first_rows, inverse = unique(every)
    return scatter(rows, inverse, num_rows=first_rows.shape[0]), every[first_rows]
