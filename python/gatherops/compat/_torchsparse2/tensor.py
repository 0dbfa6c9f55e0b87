"""gatherops in place of `torchsparse.tensor`, `.operators` and `.utils.tensor_cache`."""

import enum
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from gatherops import sparse
from gatherops._torch.checkpoints import guarded
from gatherops._torch.containers import declare_fields
from gatherops.compat._shared.strided_sites import Ints, register_features
from gatherops.compat._torchsparse.tensor import PointTensor, StridedTensor, cat, make_ntuple
from gatherops.sparse import _tensor

__all__ = [
    "PointTensor",
    "SparseTensor",
    "TensorCache",
    "TensorCacheMode",
    "cat",
    "clear_global_tensor_cache",
    "generative_add",
    "get_allow_negative_coordinates",
    "get_global_tensor_cache",
    "get_tensor_cache_mode",
    "set_allow_negative_coordinates",
    "set_global_tensor_cache",
    "set_tensor_cache_mode",
]

TensorCacheMode = enum.Enum("TensorCacheMode", "SEPARATE_TENSOR_CACHE GLOBAL_TENSOR_CACHE", start=0)


class TensorCache:
    """By tensor stride, `cmaps` has coordinates and their range. What `kmaps` holds is private."""

    def __init__(self) -> None:
        self.cmaps: dict[Ints, tuple[Tensor, Ints | None]] = {}
        self.kmaps: dict[Any, Any] = {}
        self.hashmaps: dict[Any, Any] = {}


class _Global:
    allows_negative = False
    cache_mode = TensorCacheMode.SEPARATE_TENSOR_CACHE
    cache: TensorCache | None = None


def get_allow_negative_coordinates() -> bool:
    """Whether a strided layer may give negative coordinates."""
    return _Global.allows_negative


def set_allow_negative_coordinates(allow_negative_coordinates: bool) -> None:
    """By default it drops them."""
    _Global.allows_negative = allow_negative_coordinates


def get_tensor_cache_mode() -> TensorCacheMode:
    """Whether new tensors share one cache."""
    return _Global.cache_mode


def set_tensor_cache_mode(mode: TensorCacheMode) -> None:
    """By default they do not."""
    _Global.cache_mode = TensorCacheMode(mode)


def get_global_tensor_cache() -> TensorCache | None:
    """The shared cache, once there is one."""
    return _Global.cache


def set_global_tensor_cache(tensor_cache: TensorCache | None) -> None:
    """Replace the shared cache."""
    _Global.cache = tensor_cache


def clear_global_tensor_cache() -> None:
    """Drop the shared cache."""
    _Global.cache = None


def to_dense(feats: Tensor, coords: Tensor, spatial_range: Sequence[int]) -> Tensor:
    """`[*spatial_range, C]`, where the range starts with the number of samples."""
    batch_size, *grid = spatial_range
    return _tensor.to_dense(feats, coords, grid, batch_size).movedim(1, -1).contiguous()


class SparseTensor(StridedTensor):
    """Features `[N, C]` at coordinates `[N, 4]` of (batch, x, y, z), in units of the stride."""

    _batch_column = 0

    def __init__(
        self,
        feats: Any,
        coords: Any,
        stride: Any = 1,
        spatial_range: Any = None,
        *,
        _caches: TensorCache | None = None,
    ) -> None:
        self.feats, self.coords, self.stride = guarded(feats), coords, make_ntuple(stride, 3)
        self.spatial_range = (
            None if spatial_range is None else make_ntuple(spatial_range, len(spatial_range))
        )
        if _caches is None and _Global.cache_mode is TensorCacheMode.GLOBAL_TENSOR_CACHE:
            _caches = _Global.cache = _Global.cache or TensorCache()
        self._caches = TensorCache() if _caches is None else _caches

    def _like(self, feats: Tensor) -> "SparseTensor":
        settings = self.coords, self.stride, self.spatial_range
        return SparseTensor(feats, *settings, _caches=self._caches)

    def _rows(self, rows: Tensor) -> "SparseTensor":
        return SparseTensor(self.feats[rows], self.coords[rows], self.stride)

    def half(self) -> Self:
        """Narrow this tensor's features."""
        self.feats = self.feats.half()
        return self

    def dense(self) -> Tensor:
        """`[*spatial_range, C]`."""
        if self.spatial_range is None:
            raise ValueError("SparseTensor.dense: the tensor must have a spatial_range")
        return to_dense(self.feats, self.coords, self.spatial_range)


def generative_add(a: SparseTensor, b: SparseTensor) -> SparseTensor:
    """The sum on the sites of both, sorted. The one with more rows gives the settings."""
    coords = torch.cat([a.coords, b.coords])
    sites = sparse.kernel_map(coords, None, 1)._out_coords
    rows = sparse.find(sites, coords)
    feats = sparse.scatter(torch.cat([a.feats, b.feats]), rows, num_rows=sites.shape[0])
    larger = a if a.feats.shape[0] >= b.feats.shape[0] else b
    return SparseTensor(feats, sites, larger.stride, larger.spatial_range, _caches=larger._caches)


register_features(SparseTensor, "feats")
declare_fields(SparseTensor, "feats", "coords", "stride", "spatial_range", "_caches")
