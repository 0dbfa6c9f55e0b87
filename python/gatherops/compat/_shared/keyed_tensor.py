"""The `SparseConvTensor` of the spconv and mx_driving drop-ins, and the maps that it carries."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from gatherops import sparse
from gatherops._ops.sparse import same_indices
from gatherops._torch import checks
from gatherops._torch.checkpoints import guarded
from gatherops._torch.containers import declare_fields, register_node
from gatherops.sparse._tensor import to_dense

_FIELDS = ("_features", "indices", "spatial_shape", "batch_size")


class Record(NamedTuple):
    """A map, and what it was built from. Models edit `indices` in place, so it holds a copy."""

    settings: tuple[Any, ...]
    kmap: sparse.KernelMap
    subm: bool

    # What spconv's own record offers, for models that read it.
    @property
    def indices(self) -> Tensor:
        return same_indices.copy_of(self.kmap._in_coords)

    @property
    def out_indices(self) -> Tensor | None:
        return self.kmap.out_coords

    @property
    def is_subm(self) -> bool:
        return self.subm

    @property
    def ksize(self) -> list[int]:
        return list(self.kmap.kernel_size)

    @property
    def spatial_shape(self) -> list[int]:
        return list(self.settings[0])

    @property
    def out_spatial_shape(self) -> list[int]:
        return list(self.kmap.out_shape or ())

    @property
    def stride(self) -> list[int]:
        return self._setting("stride", 1)

    @property
    def padding(self) -> list[int]:
        return self._setting("padding", 0)

    @property
    def dilation(self) -> list[int]:
        return self._setting("dilation", 1)

    def _setting(self, name: str, default: int) -> list[int]:
        return list(dict(self.settings[2:]).get(name, [default] * len(self.ksize)))

    @property
    def indice_pair_num(self) -> Tensor:
        """Each tap's number of pairs."""
        return self.kmap._tap_starts.diff().int()

    @property
    def indice_pairs(self) -> Tensor:
        """`[2, taps, N]`, int32: each tap's input rows and output rows, and then -1."""
        in_rows, out_rows, taps = self.kmap.pairs()
        places = torch.arange(len(taps), device=taps.device) - self.kmap._tap_starts[taps]
        pairs = taps.new_full((2, math.prod(self.ksize), self.kmap.num_in), -1, dtype=torch.int32)
        pairs[:, taps, places] = torch.stack([in_rows, out_rows]).int()
        return pairs

    def serves(self, settings: tuple[Any, ...], indices: Tensor) -> bool:
        built_from = self.kmap._in_coords
        return (
            settings == self.settings
            and (indices.dtype, indices.device) == (built_from.dtype, built_from.device)
            and same_indices.are_equal(indices, built_from)
        )


class SparseConvTensor:
    """Features `[N, C]` at `indices [N, 1 + ndim]`, batch first.

    The arguments after `indice_dict` tune spconv's own kernels; they are only carried along.
    """

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Sequence[int],
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Any, Any] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: Any = None,
        *,
        _others: dict[str, Any] | None = None,
    ) -> None:
        if _others is not None:  # From `dataclasses.replace`.
            given = features, indices, spatial_shape, batch_size
            vars(self).update(_others, **dict(zip(_FIELDS, given, strict=True)))
            return
        name = "SparseConvTensor"
        checks.require_tensors(name, features=features)
        if not hasattr(indices, "shape"):  # An array may stand in until the indices are used.
            checks.require_tensors(name, indices=indices)
        self.spatial_shape = checks.converted(
            name,
            "spatial_shape",
            "hold integers",
            lambda sizes: [int(n) for n in sizes],
            spatial_shape,
        )
        if features.dim() != 2 or indices.shape[1:] != (1 + len(self.spatial_shape),):
            raise ValueError(
                f"{name}: features must have shape [N, C] and indices "
                f"[N, {1 + len(self.spatial_shape)}], got {list(features.shape)} and "
                f"{list(indices.shape)}"
            )
        self._features = guarded(features)
        self.indices = indices
        self.batch_size = batch_size
        self.grid = torch.empty(0) if grid is None else grid
        self.voxel_num = voxel_num
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.benchmark = benchmark
        self.benchmark_record: dict[str, Any] = {}
        self.force_algo = force_algo
        self.thrust_allocator = self._timer = self.int8_scale = None
        # By settings, so that layers share maps even if their model gave them no key.
        self._recent_maps: dict[tuple[Any, ...], Record] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _register(cls, f"{cls.__module__}.{cls.__qualname__}")

    @property
    def _others(self) -> dict[str, Any]:
        """The members that are no field, among them any that a model has added."""
        return {name: member for name, member in vars(self).items() if name not in _FIELDS}

    @_others.setter
    def _others(self, members: dict[str, Any]) -> None:
        vars(self).update(members)

    def _records(self) -> list[tuple[Any, Record]]:
        return [(key, x) for key, x in self.indice_dict.items() if isinstance(x, Record)]

    @property
    def _keyed_maps(self) -> list[sparse.KernelMap]:
        return [record.kmap for _, record in self._records()]

    @classmethod
    def from_dense(cls, x: Tensor) -> Self:
        """The cells of `[B, *spatial_shape, C]` in which some channel is not zero."""
        found = sparse.SparseTensor.from_dense(x.movedim(-1, 1))
        return cls(found.features, found.coords.contiguous(), found.spatial_shape, x.shape[0])

    @property
    def features(self) -> Tensor:
        """`[N, C]`."""
        return self._features

    @features.setter
    def features(self, value: Tensor) -> None:
        self._features = value

    @property
    def spatial_size(self) -> int:
        """The number of cells in one sample's grid."""
        return math.prod(self.spatial_shape)

    def shadow_copy(self) -> Self:
        """A new object that shares every member."""
        return copy.copy(self)

    def replace_feature(self, feature: Tensor) -> Self:
        """A copy with other features."""
        other = self.shadow_copy()
        other._features = guarded(feature)
        return other

    def select_by_index(self, valid_indices: Tensor) -> Self:
        """A copy with some of the rows, and no maps."""
        return self._on_rows(self.features[valid_indices], self.indices[valid_indices])

    def minus(self) -> Self:
        """A copy with negated features."""
        return self.replace_feature(-self.features)

    def _on_rows(self, features: Tensor, indices: Tensor) -> Self:
        other = self.replace_feature(features)
        other.indices, other.indice_dict, other._recent_maps = indices, {}, {}
        return other

    def _combined(self, features: Tensor, others: "Sequence[SparseConvTensor]") -> Self:
        """A copy with the keys of the others too, so that their order does not matter."""
        combined = self.replace_feature(features)
        for other in others:
            if any(key not in combined.indice_dict for key in other.indice_dict):
                combined.indice_dict = other.indice_dict | combined.indice_dict
        return combined

    def find_indice_pair(self, key: Any) -> Any:
        """What a layer stored under an `indice_key`, or None."""
        return self.indice_dict.get(key)

    def dense(self, channels_first: bool = True) -> Tensor:
        """`[B, C, *spatial_shape]`, or `[B, *spatial_shape, C]`."""
        checks.require_tensors("dense", indices=self.indices)
        indices = self.indices.to(self.features.device)
        batch_size = self.batch_size
        if not isinstance(batch_size, torch.SymInt):
            batch_size = checks.converted("dense", "batch_size", "be an integer", int, batch_size)
        (batch_size,) = checks.int_list("dense", "batch_size", [batch_size])
        # As in spconv, the last row of a repeated coordinate wins.
        dense = to_dense(self.features, indices, self.spatial_shape, batch_size, last_wins=True)
        return dense if channels_first else dense.movedim(1, -1).contiguous()

    def __add__(self, other: "SparseConvTensor | Tensor") -> Self:
        if not isinstance(other, SparseConvTensor):
            return self.replace_feature(self.features + other)
        message = "SparseConvTensor: a sum must be of tensors with the same indices"
        added = same_indices.if_equal(other.features, other.indices, self.indices, message)
        return self._combined(self.features + added, [other])

    __radd__ = __add__

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self.features.shape}]"


def _register(kind: type[SparseConvTensor], name: str) -> None:
    def settings_of(x: SparseConvTensor) -> tuple[Any, ...]:
        records = tuple((key, record.settings, record.subm) for key, record in x._records())
        sizes = (x.batch_size, *x.spatial_shape)
        return tuple(n if isinstance(n, torch.SymInt) else int(n) for n in sizes), records

    def rebuild(source: Any, settings: Any, features: Tensor, indices: Tensor, maps: Any) -> Any:
        (batch_size, *shape), records = settings
        if source is None:
            source = kind.__new__(kind)
            blank = torch.empty(0, 0), torch.empty(0, 1 + len(shape))
            SparseConvTensor.__init__(source, *blank, shape, batch_size)
        tensor = source.replace_feature(features)
        if indices is not source.indices:
            tensor.indices, tensor._recent_maps = indices, {}
        tensor.indice_dict = source.indice_dict | {
            key: Record(window, kmap, subm)
            for (key, window, subm), kmap in zip(records, maps, strict=True)
        }
        return tensor

    register_node(kind, name, ("features", "indices", "_keyed_maps"), settings_of, rebuild)


_register(SparseConvTensor, "gatherops.compat.SparseConvTensor")
declare_fields(SparseConvTensor, "features", "indices", "spatial_shape", "batch_size", "_others")
torch.serialization.add_safe_globals([SparseConvTensor, Record])
