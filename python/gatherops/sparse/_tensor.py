"""Features together with their coordinates."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatherops import _C
from gatherops._ops.sparse import same_indices
from gatherops._ops.sparse.kernel_map import layer_map
from gatherops._ops.sparse.pool import avg_pool
from gatherops._torch import checks, private, versions
from gatherops._torch.checkpoints import guarded
from gatherops._torch.containers import declare_fields, register_node
from gatherops.sparse._sites import Sites  # Pickles of format version 1 look for it here.

_NAME = "SparseTensor"


class SparseTensor:
    """Rows of features at integer coordinates: what the `sparse.nn` modules take and give.

    Tensors on the same sites share `coords`, and their kernel maps until those are edited.

    Args:
        features: `[N, C]`.
        coords: `[N, 1 + ndim]`, int32 or int64, batch first, in any row order.
        spatial_shape: The grid's 1 to 7 sizes.
        batch_size: By default one more than the largest batch index.
    """

    def __init__(
        self,
        features: Tensor,
        coords: Tensor,
        spatial_shape: Sequence[int],
        batch_size: int | None = None,
        *,
        _sites: Sites | None = None,
    ) -> None:
        checks.require_tensors(_NAME, features=features, coords=coords)
        shape = tuple(checks.int_list(_NAME, "spatial_shape", spatial_shape))
        checks.require_indices(_NAME, coords=coords)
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
            batch_size = checks.int_list(_NAME, "batch_size", [batch_size])[0]
        self._features = guarded(features)
        # `dataclasses.replace` hands the sites back, with their maps and origins.
        if _sites is None:
            _sites = Sites(coords, shape, batch_size)
        elif not (coords is _sites.coords and shape == _sites.shape and batch_size is None):
            _sites = Sites(coords, shape, _sites.batch_size if batch_size is None else batch_size)
        self._sites = _sites

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _register(cls, f"{cls.__module__}.{cls.__qualname__}")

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
        # The padding serves no rows without a branch, and `item` stays symbolic in a graph.
        samples = torch.nn.functional.pad(self.coords[:, 0].long() + 1, (0, 1)).max().item()
        private.check(samples >= 0)
        return samples  # type: ignore[return-value]

    def with_features(self, features: Tensor) -> "SparseTensor":
        """Other features on the same sites."""
        checks.require_tensors(_NAME, features=features)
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
        message = f"{_NAME}: a sum must be of tensors with the same coordinates"
        if self.spatial_shape != other.spatial_shape:
            raise ValueError(message)
        added = same_indices.if_equal(other._features, other.coords, self.coords, message)
        return on_sites(self._features + added, self._sites.join(other._sites))

    def __repr__(self) -> str:
        return (
            f"{_NAME}(features={list(self._features.shape)}, dtype={self._features.dtype}, "
            f"spatial_shape={self.spatial_shape})"
        )


def on_sites(features: Tensor, sites: Sites) -> SparseTensor:
    """A tensor from parts that are known to fit."""
    tensor = SparseTensor.__new__(SparseTensor)
    tensor._features = guarded(features)
    tensor._sites = sites
    return tensor


def _register(kind: type[SparseTensor], name: str) -> None:
    def rebuild(source: SparseTensor | None, _: None, features: Tensor, sites: Sites) -> Any:
        tensor = kind.__new__(kind) if source is None else copy.copy(source)
        tensor._features, tensor._sites = features, sites
        return tensor

    register_node(kind, name, ("_features", "_sites"), lambda _: None, rebuild)


_register(SparseTensor, "gatherops.sparse.SparseTensor")
torch.serialization.add_safe_globals([SparseTensor])
declare_fields(SparseTensor, "features", "coords", "spatial_shape", "_sites")


def apply_to_rows(module: torch.nn.Module, features: Tensor) -> Any:
    """Run a plain module on features."""
    return module(rows_for(module, features))


def rows_for(module: torch.nn.Module, features: Tensor) -> Tensor:
    """The features, of which a graph now knows what the module asks."""
    is_norm = isinstance(module, private.BatchNorm)
    # BatchNorm branches on having fewer than two rows, which a whole graph cannot know.
    if is_norm and torch.compiler.is_compiling() and versions.may_hold(features.shape[0] > 1):
        private.check(features.shape[0] > 1)
    return features


def to_dense(
    features: Tensor, coords: Tensor, shape: Sequence[int], batch_size: int, last_wins: bool = False
) -> Tensor:
    """`[B, C, *shape]`, contiguous. The first row stands for a repeated site, or else the last."""
    is_sorted = same_indices.are_known_sorted(coords, shape)
    if last_wins and not is_sorted:
        features, coords = features.flip(0), coords.flip(0)
    # A one-tap map checks the coordinates, and pooling over it keeps one row of each site.
    kmap = layer_map(coords, shape, 1, submanifold=is_sorted)
    batch, *cell = kmap._out_coords.long().unbind(1)
    if not torch.compiler.is_compiling() and batch.shape[0] and batch[-1] >= batch_size:
        raise ValueError(
            f"dense: batch indices must be below batch_size, {batch_size}, got {int(batch[-1])}"
        )
    if is_sorted:  # The line above has waited for the map's check.
        _C.throw_recorded_fault(coords.get_device())
    dense = features.new_zeros((batch_size, features.shape[1], *shape))
    if features.is_floating_point():
        rows = avg_pool(features, kmap)
    elif features.shape[0] == coords.shape[0]:
        rows = features[kmap.pairs()[0]]
    else:
        raise ValueError(
            f"dense: features must have {coords.shape[0]} rows, got {features.shape[0]}"
        )
    dense.movedim(1, -1)[(batch, *cell)] = rows
    return dense
