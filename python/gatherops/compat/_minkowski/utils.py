"""gatherops in place of `MinkowskiEngine.utils`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatherops import sparse
from gatherops.compat._minkowski.summary import summary
from gatherops.compat._shared.arrays import as_tensor
from gatherops.compat._shared.arrays import ravel_hash as ravel_hash_vec
from gatherops.compat._shared.strided_sites import floored_int32

__all__ = [
    "SparseCollation",
    "batch_sparse_collate",
    "batched_coordinates",
    "fnv_hash_vec",
    "kaiming_normal_",
    "ravel_hash_vec",
    "sparse_collate",
    "sparse_quantize",
    "summary",
    "unique_coordinate_map",
]


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: Any = "leaky_relu"
) -> Tensor:
    """As torch's, for a kernel `[K, Cin, Cout]`. A matrix counts as `[Cout, Cin]`."""
    if mode not in ("fan_in", "fan_out") or tensor.dim() not in (2, 3):
        raise ValueError(
            "kaiming_normal_: mode must be 'fan_in' or 'fan_out', and tensor have 2 or 3 axes, "
            f"got {mode!r} and {tensor.dim()}"
        )
    fan = tensor.shape[1 if mode == "fan_in" else 2 if tensor.dim() == 3 else 0]
    taps = tensor.shape[0] if tensor.dim() == 3 else 1
    gain = torch.nn.init.calculate_gain(nonlinearity, a)
    return torch.nn.init.normal_(tensor, 0, gain / math.sqrt(fan * taps))


def fnv_hash_vec(arr: Any) -> Any:
    """The 64-bit FNV-1 hash of each row of a NumPy matrix."""
    import numpy as np

    hashes = np.full(len(arr), 0xCBF29CE484222325, np.uint64)
    for column in arr.astype(np.uint64).T:
        hashes = hashes * np.uint64(0x100000001B3) ^ column
    return hashes


def unique_coordinate_map(coordinates: Tensor, tensor_stride: Any = 1) -> tuple[Tensor, Tensor]:
    """The first row of each distinct coordinate, and each row's place among those."""
    return sparse.unique(coordinates)


def sparse_quantize(
    coordinates: Any,
    features: Any = None,
    labels: Any = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: Any = None,
    device: Any = "cpu",
) -> Any:
    """Keep each cell's first point. A cell whose points' labels differ gets `ignore_label`."""
    name, points = "sparse_quantize", as_tensor(coordinates)
    if points.dim() != 2 or any(
        x is not None and len(x) != len(points) for x in (features, labels)
    ):
        raise ValueError(
            f"{name}: coordinates must have shape [N, D], and features and labels N rows, "
            f"got {list(points.shape)}"
        )
    is_numpy = not isinstance(coordinates, Tensor)
    if quantization_size is not None:
        # As in the original, NumPy divides by a sequence in float64.
        size = torch.as_tensor(quantization_size, dtype=torch.float64, device=points.device)
        if not (size > 0).all():
            raise ValueError(f"{name}: quantization_size must be positive, got {quantization_size}")
        wide = is_numpy and (size.dim() or not points.is_floating_point())
        points = (
            points.double() / size
            if wide
            else points / (size.float() if size.dim() else size.item())
        )
    cells = floored_int32(name, points)
    first_rows, inverse = sparse.unique(torch.nn.functional.pad(cells.to(device), (1, 0)))

    as_numpy = is_numpy and labels is not None
    maps = [x.cpu().numpy() if as_numpy else x for x in (first_rows, inverse)]
    if return_maps_only:
        return tuple(maps) if return_inverse else maps[0]
    kept = cells[first_rows.to(cells.device)]
    results = [kept.numpy() if as_numpy else kept]
    if features is not None:
        is_tensor = isinstance(features, Tensor)
        results.append(
            features[first_rows.to(features.device) if is_tensor else first_rows.cpu().numpy()]
        )
    if labels is not None:
        given = as_tensor(labels).to(device, torch.int32).reshape(len(points))
        agreed = given[first_rows]
        agreed[inverse[agreed[inverse] != given]] = ignore_label
        results.append(agreed.cpu().numpy() if as_numpy else agreed)
    results += [maps[0]] * bool(return_index) + [maps[1]] * bool(return_inverse)
    return tuple(results) if len(results) > 1 else results[0]


def batched_coordinates(
    coords: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None
) -> Tensor:
    """Stack the samples' `[N, D]` behind their batch indices. For int32 they are rounded down."""
    name = "batched_coordinates"
    if dtype not in (torch.int32, torch.float32):
        raise TypeError(f"{name}: dtype must be int32 or float32, got {dtype}")
    samples = (
        floored_int32(name, x) if dtype == torch.int32 else x.float()
        for x in map(as_tensor, coords)
    )
    rows = [torch.nn.functional.pad(x, (1, 0), value=b) for b, x in enumerate(samples)]
    return torch.cat(rows).to(device)


def sparse_collate(
    coords: Sequence[Any],
    feats: Sequence[Any],
    labels: Sequence[Any] | None = None,
    dtype: torch.dtype = torch.int32,
    device: Any = None,
) -> tuple[Any, ...]:
    """The samples' coordinates, features and labels as one batch."""
    if [len(x) for x in coords] != [len(x) for x in feats]:
        raise ValueError("sparse_collate: each sample must have as many features as coordinates")
    batch: list[Any] = [
        batched_coordinates(coords, dtype, device),
        torch.cat(list(map(as_tensor, feats))),
    ]
    if labels is not None:
        of_rows = all(getattr(x, "ndim", 0) for x in labels)
        batch.append(torch.cat(list(map(as_tensor, labels))) if of_rows else list(labels))
    return tuple(batch)


def batch_sparse_collate(
    data: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None
) -> tuple[Any, ...]:
    """`sparse_collate` of samples that are each (coordinates, features) or (..., labels)."""
    coords, feats, *labels = zip(*data, strict=True)
    return sparse_collate(coords, feats, labels[0] if labels else None, dtype, device)


class SparseCollation:
    """A `collate_fn` that leaves out the samples past a limit on the batch's points."""

    def __init__(
        self, limit_numpoints: int = -1, dtype: torch.dtype = torch.int32, device: Any = None
    ) -> None:
        self.limit_numpoints, self.dtype, self.device = limit_numpoints, dtype, device

    def __call__(self, list_data: Sequence[Any]) -> tuple[Any, ...]:
        """Collate the samples that fit."""
        ends = torch.tensor([len(sample[0]) for sample in list_data]).cumsum(0)
        count = int((ends <= self.limit_numpoints).sum()) if self.limit_numpoints > 0 else len(ends)
        return batch_sparse_collate(list_data[:count], self.dtype, self.device)
