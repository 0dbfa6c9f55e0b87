"""The copy of spconv 1 in `mmcv._ext`. Its maps are `pairs [K, 2, N]` and `counts [K]`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gatherops import sparse
from gatherops._ops.sparse.conv import conv_gradients
from gatherops._torch import private
from gatherops.compat._shared import groups

__all__ = [
    "fused_indice_conv_forward",
    "get_indice_pairs_2d_forward",
    "get_indice_pairs_3d_forward",
    "get_indice_pairs_4d_forward",
    "indice_conv_backward",
    "indice_conv_forward",
    "indice_maxpool_backward",
    "indice_maxpool_forward",
]

# For each tensor of pairs that we made: its map, its counts, and the versions that both had.
_MAPS = WeakIdKeyDictionary()


def _get_indice_pairs(
    indices: Tensor,
    batch_size: int,
    out_shape: Sequence[int],
    spatial_shape: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    out_padding: Sequence[int],
    subm: int,
    transpose: int,
) -> list[Tensor]:
    """Return the output sites, the pairs and their counts."""
    if (subm or transpose) and max(dilation) > 1:
        raise NotImplementedError(
            "get_indice_pairs: mmcv misplaces the window of a dilated submanifold or transposed "
            f"layer, and gatherops does not copy that; got dilation {list(dilation)}"
        )
    window: dict[str, Any] = {"keep_repeats": True, "submanifold": bool(subm)}
    if not subm:
        window |= {"stride": stride, "padding": padding, "dilation": dilation}
        window |= {"transposed": True, "output_padding": out_padding} if transpose else {}
    elif not all(size % 2 for size in kernel_size):
        window = {"padding": [size // 2 for size in kernel_size], "out_coords": indices}
    kmap = sparse.kernel_map(indices, [int(x) for x in spatial_shape], kernel_size, **window)

    in_rows, out_rows, taps = kmap.pairs()
    num_taps, slots = torch.Size(kmap.kernel_size).numel(), groups.ranks_in_sorted(taps)
    # Outside inference mode, tensors count the writes to them.
    with torch.inference_mode(False):
        pairs = indices.new_full((num_taps, 2, len(indices)), -1, dtype=torch.int32)
        counts = pairs.new_empty(num_taps)
    pairs[taps, 0, slots], pairs[taps, 1, slots] = in_rows.int(), out_rows.int()
    counts.copy_(torch.bincount(taps, minlength=num_taps))
    _MAPS[pairs] = kmap, counts, [private.version_of(x) for x in (pairs, counts)]
    return [indices if subm else kmap._out_coords.clone(), pairs, counts]


get_indice_pairs_2d_forward = _get_indice_pairs
get_indice_pairs_3d_forward = _get_indice_pairs
get_indice_pairs_4d_forward = _get_indice_pairs


def _listed(pairs: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    slots = torch.arange(pairs.shape[2], device=pairs.device)
    taps, slots = (slots < counts.to(pairs.device)[:, None]).nonzero().unbind(1)
    return pairs[taps, 0, slots].long(), pairs[taps, 1, slots].long(), taps


def _map_of(
    pairs: Tensor, counts: Tensor, num_in: int, num_out: int, inverse: int = 0
) -> sparse.KernelMap:
    sizes = (num_out, num_in) if inverse else (num_in, num_out)
    kmap, its_counts, versions = _MAPS.get(pairs, (None, None, None))
    if not (
        its_counts is counts
        and versions == [private.version_of(x) for x in (pairs, counts)]
        and (kmap.num_in, kmap.num_out) == sizes
    ):
        kmap = sparse.KernelMap.from_pairs(
            *_listed(pairs, counts), num_in=sizes[0], num_out=sizes[1], kernel_size=len(pairs)
        )
    return kmap.inverse() if inverse else kmap  # type: ignore[no-any-return]


def _weight_for(kmap: sparse.KernelMap, filters: Tensor) -> Tensor:
    """Layers of different shapes may share a map, as in Cylinder3D. They use their first taps."""
    taps = torch.Size(kmap.kernel_size)
    return filters.flatten(0, -3)[: taps.numel()].view(*taps, *filters.shape[-2:])


@torch.no_grad()
def fused_indice_conv_forward(
    features: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    pairs: Tensor,
    counts: Tensor,
    num_out: int,
    inverse: int,
    subm: int,
) -> Tensor:
    """Return the convolution with `filters [*kernel, Cin, Cout]`, plus the bias."""
    kmap = _map_of(pairs, counts, len(features), int(num_out), inverse)
    return sparse.conv(features, _weight_for(kmap, filters), kmap, bias)


def indice_conv_forward(features: Tensor, filters: Tensor, *others: Any) -> Tensor:
    """The same, without a bias."""
    return fused_indice_conv_forward(features, filters, None, *others)


@torch.no_grad()
def indice_conv_backward(
    features: Tensor,
    filters: Tensor,
    grad: Tensor,
    pairs: Tensor,
    counts: Tensor,
    inverse: int,
    subm: int,
) -> list[Tensor]:
    """Return the gradients of the features and the filters."""
    kmap = _map_of(pairs, counts, len(features), len(grad), inverse)
    # The forward pass may have been under autocast, which is off by now.
    operands = features.to(grad.dtype), _weight_for(kmap, filters).to(grad.dtype)
    of_features, of_weight, _ = conv_gradients(grad, (True, True, False), *operands, kmap)
    assert of_features is not None
    assert of_weight is not None
    of_filters = filters.new_zeros(filters.shape)
    _weight_for(kmap, of_filters).copy_(of_weight)
    return [of_features.to(features.dtype), of_filters]


@torch.no_grad()
def indice_maxpool_forward(features: Tensor, pairs: Tensor, counts: Tensor, num_out: int) -> Tensor:
    """Return each window's maximum, which starts from zero."""
    return sparse.max_pool(features, _map_of(pairs, counts, len(features), int(num_out))).relu_()


@torch.no_grad()
def indice_maxpool_backward(
    features: Tensor, out_features: Tensor, grad: Tensor, pairs: Tensor, counts: Tensor
) -> Tensor:
    """Return the features' gradient. Every row that equals a maximum gets the whole of it."""
    in_rows, out_rows, _ = _listed(pairs, counts)
    shares = torch.where(features[in_rows] == out_features[out_rows], grad[out_rows], 0)
    return sparse.scatter(shares, in_rows, num_rows=len(features))
