"""Features together with their coordinates."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatherops import _library
from gatherops.sparse._kernel_map import KernelMap, kernel_map
from gatherops.sparse._pool import avg_pool

_NAME = "SparseTensor"


class Sites:
    """What tensors on the same coordinates share: their kernel maps, and where they came from."""

    def __init__(
        self,
        coords: Tensor,
        shape: tuple[int, ...],
        batch_size: int | None,
        origin: "tuple[Sites, KernelMap] | None" = None,
    ) -> None:
        self.coords = coords
        self.shape = shape
        self.batch_size = batch_size
        self.origin = origin
        self._maps: dict[tuple[Any, ...], KernelMap] = {}

    def map(self, **settings: Any) -> KernelMap:
        """The kernel map for these settings, built once."""
        key = tuple(settings.items())
        if key not in self._maps:
            self._maps[key] = kernel_map(self.coords, self.shape, **settings)
        return self._maps[key]

    def after(self, kmap: KernelMap) -> "Sites":
        """The output sites of one of this object's maps."""
        assert kmap.out_coords is not None
        assert kmap.out_shape is not None
        return Sites(kmap.out_coords, kmap.out_shape, self.batch_size, (self, kmap))


class SparseTensor:
    """Rows of features at integer coordinates: what the `sparse.nn` modules take and give.

    Tensors on the same sites share their kernel maps, so never edit `coords` in place.

    Args:
        features: `[N, C]`.
        coords: `[N, 1 + ndim]`, int32 or int64, batch first, in any row order.
        spatial_shape: The grid's 1 to 4 sizes.
        batch_size: By default one more than the largest batch index.
    """

    def __init__(
        self,
        features: Tensor,
        coords: Tensor,
        spatial_shape: Sequence[int],
        batch_size: int | None = None,
    ) -> None:
        _library.require_tensors(_NAME, features=features, coords=coords)
        shape = tuple(_library.int_list(_NAME, "spatial_shape", spatial_shape))
        _library.require_indices(_NAME, coords=coords)
        if coords.dim() != 2 or coords.shape[1] != 1 + len(shape):
            raise ValueError(
                f"{_NAME}: coords must have shape [N, {1 + len(shape)}], got {list(coords.shape)}"
            )
        if features.dim() != 2 or features.shape[0] != coords.shape[0]:
            raise ValueError(
                f"{_NAME}: features must have shape [{coords.shape[0]}, C], one row for each "
                f"coordinate, got {list(features.shape)}"
            )
        if batch_size is not None:
            batch_size = _library.int_list(_NAME, "batch_size", [batch_size])[0]
        self._features = features
        self._sites = Sites(coords, shape, batch_size)

    @staticmethod
    def from_dense(dense: Tensor) -> "SparseTensor":
        """The cells of `[B, C, *spatial_shape]` in which some channel is not zero."""
        cells = dense.movedim(1, -1)
        coords = cells.ne(0).any(-1).nonzero()
        return SparseTensor(cells[coords.unbind(1)], coords.int(), dense.shape[2:], dense.shape[0])

    @property
    def features(self) -> Tensor:
        """`[N, C]`."""
        return self._features

    @property
    def coords(self) -> Tensor:
        """`[N, 1 + ndim]`."""
        return self._sites.coords

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        """The grid's sizes."""
        return self._sites.shape

    @property
    def batch_size(self) -> int:
        """The number of samples."""
        if self._sites.batch_size is not None:
            return self._sites.batch_size
        return int(self.coords[:, 0].max()) + 1 if self.coords.shape[0] else 0

    def with_features(self, features: Tensor) -> "SparseTensor":
        """Other features on the same sites."""
        _library.require_tensors(_NAME, features=features)
        if features.dim() != 2 or features.shape[0] != self._features.shape[0]:
            raise ValueError(
                f"{_NAME}: features must have shape [{self._features.shape[0]}, C], "
                f"got {list(features.shape)}"
            )
        return on_sites(features, self._sites)

    def to(self, *args: Any, **kwargs: Any) -> "SparseTensor":
        """As `Tensor.to`. The coordinates follow the features to another device."""
        features = self._features.to(*args, **kwargs)
        if features.device == self.coords.device:
            return self.with_features(features)
        coords = self.coords.to(features.device)
        return SparseTensor(features, coords, self.spatial_shape, self._sites.batch_size)

    def dense(self) -> Tensor:
        """`[B, C, *spatial_shape]`, zero where there is no row. Differentiable."""
        return to_dense(self._features, self.coords, self.spatial_shape, self.batch_size)

    def __add__(self, other: "SparseTensor") -> "SparseTensor":
        if not isinstance(other, SparseTensor):
            return NotImplemented
        if other._sites is not self._sites and not (
            other.spatial_shape == self.spatial_shape and torch.equal(other.coords, self.coords)
        ):
            raise ValueError(f"{_NAME}: a sum must be of tensors with the same coordinates")
        return on_sites(self._features + other._features, self._sites)

    def __repr__(self) -> str:
        return (
            f"{_NAME}(features={list(self._features.shape)}, dtype={self._features.dtype}, "
            f"spatial_shape={self.spatial_shape})"
        )


def on_sites(features: Tensor, sites: Sites) -> SparseTensor:
    """A tensor from parts that are known to fit."""
    tensor = SparseTensor.__new__(SparseTensor)
    tensor._features = features
    tensor._sites = sites
    return tensor


def apply_to_rows(module: torch.nn.Module, features: Tensor) -> Any:
    """Run a plain module on features."""
    if torch.compiler.is_compiling() and isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
        from torch.fx.experimental.symbolic_shapes import guard_or_true

        # BatchNorm branches on having fewer than two rows, which a whole graph cannot know.
        if guard_or_true(features.shape[0] > 1):
            torch._check(features.shape[0] > 1)
    return module(features)


def to_dense(features: Tensor, coords: Tensor, shape: Sequence[int], batch_size: int) -> Tensor:
    """`[B, C, *shape]`, contiguous. The lowest-numbered row stands for a repeated site."""
    # A one-tap map checks the coordinates, and pooling over it keeps one row of each site.
    kmap = kernel_map(coords, shape, 1)
    assert kmap.out_coords is not None
    batch, *cell = kmap.out_coords.long().unbind(1)
    if not torch.compiler.is_compiling() and batch.shape[0] and batch[-1] >= batch_size:
        raise ValueError(
            f"dense: batch indices must be below batch_size, {batch_size}, got {int(batch[-1])}"
        )
    dense = features.new_zeros((batch_size, features.shape[1], *shape))
    dense.movedim(1, -1)[(batch, *cell)] = avg_pool(features, kmap)
    return dense
