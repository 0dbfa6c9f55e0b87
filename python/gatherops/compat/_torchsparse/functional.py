"""gatherops in place of `torchsparse.nn.functional`."""

import itertools
from typing import Any

import torch
from torch import Tensor

from gatherops import sparse
from gatherops._torch import checks
from gatherops._torch.tensors import widened
from gatherops.compat._shared.strided_sites import StridedSites
from gatherops.compat._torchsparse.conv import conv3d, downsampled
from gatherops.compat._torchsparse.tensor import (
    SparseTensor,
    StridedTensor,
    make_ntuple,
    require_coords,
)

__all__ = [
    "calc_ti_weights",
    "conv3d",
    "global_avg_pool",
    "global_max_pool",
    "leaky_relu",
    "relu",
    "spcount",
    "spcrop",
    "spdevoxelize",
    "spdownsample",
    "sphash",
    "sphashquery",
    "spvoxelize",
]

_FNV_BASIS = 0xCBF29CE484222325 - 2**64
_FNV_PRIME = 0x100000001B3


def sphash(coords: Tensor, offsets: Tensor | None = None) -> Tensor:
    """60-bit hashes of `[N, 4]`, as `[N]`; or of each row plus each of `[K, 3]`, as `[K, N]`."""
    hashes = fnv_hashes(coords, offsets, first_axis=0)
    return ((hashes >> 60) & 0xF) ^ (hashes & (2**60 - 1))


def fnv_hashes(coords: Tensor, offsets: Tensor | None, first_axis: int) -> Tensor:
    """The same with all 64 bits. x is in the column `first_axis`."""
    require_coords("sphash", coords)
    columns = list(coords.long().unbind(1))
    if offsets is not None:
        checks.require_indices("sphash", offsets=offsets)
        if offsets.shape[1:] != (3,):
            raise ValueError(f"sphash: offsets must have shape [K, 3], got {list(offsets.shape)}")
        for axis in range(3):
            columns[first_axis + axis] = columns[first_axis + axis] + offsets[:, axis, None]
    # FNV-1a, with each column as one 32-bit word. The products wrap around.
    hashes = columns[0].new_full((), _FNV_BASIS)
    for column in columns:
        hashes = (hashes ^ (column & 0xFFFFFFFF)).mul_(_FNV_PRIME)
    return hashes


def sphashquery(queries: Tensor, references: Tensor) -> Tensor:
    """The place of each query among the references, or -1."""
    known, asked = (
        torch.nn.functional.pad(x.reshape(-1, 1), (1, 0)) for x in (references, queries)
    )
    return sparse.find(known, asked).view(queries.shape)


def spcount(coords: Tensor, num: int) -> Tensor:
    """How often each of `num` rows is named, as int32. Negative entries do not count."""
    checks.require_indices("spcount", coords=coords)
    counts = coords.new_zeros(num + 1, dtype=torch.int32)
    rows = coords.flatten().long().clamp(min=-1) + 1
    return counts.index_add_(0, rows, counts.new_ones(()).expand(rows.shape))[1:]


def spvoxelize(feats: Tensor, coords: Tensor, counts: Tensor) -> Tensor:
    """Each voxel's sum over its count. `coords` holds each point's voxel, or -1."""
    wide = widened(feats) if feats.is_floating_point() else feats
    sums = sparse.scatter(wide, coords, num_rows=counts.shape[0])
    return (
        (sums / counts[:, None].clamp(min=1)).masked_fill(counts[:, None] == 0, 0).to(feats.dtype)
    )


def calc_ti_weights(coords: Tensor, idx_query: Tensor, scale: float = 1) -> Tensor:
    """The trilinear weights `[8, N]` of each point's corners, which sum to 1 over those present."""
    if idx_query.shape != (8, coords.shape[0]):
        raise ValueError(
            f"calc_ti_weights: idx_query must have shape [8, {coords.shape[0]}], "
            "as in TorchSparse 1.4, "
            f"got {list(idx_query.shape)}"
        )
    points = coords.detach()[:, :3]
    fractions = ((points - (points / scale).floor() * scale) / scale).T
    sides = ((1 - fraction, fraction) for fraction in fractions)
    weights = torch.stack([x * y * z for x, y, z in itertools.product(*sides)]).masked_fill(
        idx_query == -1, 0
    )
    return weights / (weights.sum(0) + 1e-8)


def spdevoxelize(feats: Tensor, coords: Tensor, weights: Tensor) -> Tensor:
    """Each point's weighted sum of its corners. Their rows and weights are `[N, 8]`."""
    if coords.shape[1:] != (8,):
        raise ValueError(f"spdevoxelize: coords must have shape [N, 8], got {list(coords.shape)}")
    return sparse.gather(feats, coords, weights.detach())


def spdownsample(
    coords: Tensor, stride: Any = 2, kernel_size: Any = 2, tensor_stride: Any = 1
) -> Tensor:
    """The coordinates after a strided layer, sorted by batch index and then by x, y and z."""
    require_coords("spdownsample", coords)
    stride, size, unit = (make_ntuple(x, 3) for x in (stride, kernel_size, tensor_stride))
    mirrored = StridedSites.of(coords.flip(1), unit[::-1])
    return downsampled(mirrored, stride[::-1], size[::-1], unit[::-1]).coords.flip(1)


def spcrop(input: StridedTensor, coords_min: Any = None, coords_max: Any = None) -> Any:
    """The rows from `coords_min` up to, but not including, `coords_max`."""
    places = input.coords[:, :3]
    inside = torch.ones_like(places, dtype=torch.bool)
    if coords_min is not None:
        inside &= places >= places.new_tensor(coords_min)
    if coords_max is not None:
        inside &= places < places.new_tensor(coords_max)
    return input._rows(inside.all(1).nonzero()[:, 0])


def samples_of(input: SparseTensor) -> tuple[Tensor, int]:
    """Each row's batch index, and the number of samples."""
    samples = input.coords[:, input._batch_column]
    return samples, int(samples.max()) + 1 if len(samples) else 0


def global_avg_pool(inputs: SparseTensor) -> Tensor:
    """Each sample's mean, `[B, C]`."""
    return sparse.global_pool(inputs.feats, *samples_of(inputs), "avg")


def global_max_pool(inputs: SparseTensor) -> Tensor:
    """Each sample's maximum, `[B, C]`."""
    return sparse.global_pool(inputs.feats, *samples_of(inputs), "max")


def relu(input: SparseTensor, inplace: bool = True) -> SparseTensor:
    """Of the features."""
    return input._like(torch.nn.functional.relu(input.feats, inplace))


def leaky_relu(
    input: SparseTensor, negative_slope: float = 0.1, inplace: bool = True
) -> SparseTensor:
    """Of the features."""
    return input._like(torch.nn.functional.leaky_relu(input.feats, negative_slope, inplace))
