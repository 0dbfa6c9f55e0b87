"""MinkowskiEngine's sparse tensor, on whole coordinates, and its tensor field, on points."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatherops import sparse
from gatherops._ops.sparse.kernel_map import PerAxis
from gatherops._torch.checkpoints import guarded
from gatherops._torch.containers import declare_fields
from gatherops.compat._minkowski.base import (
    FeatureRows,
    Operation,
    merged,
    merged_onto,
    prepare,
    require_rows,
)
from gatherops.compat._minkowski.cells import cells_of, corners_of
from gatherops.compat._minkowski.errors import UsageError
from gatherops.compat._minkowski.kernels import SparseTensorQuantizationMode
from gatherops.compat._minkowski.manager import CoordinateManager, CoordinateMapKey
from gatherops.compat._shared.strided_sites import register_features
from gatherops.sparse._tensor import to_dense

_Modes = SparseTensorQuantizationMode


def union_of(
    name: str, tensors: Sequence["SparseTensor"]
) -> tuple[CoordinateMapKey, Sequence[Tensor]]:
    """A new key for the sites of all the tensors, and where each tensor's rows are among them."""
    for other in tensors:
        tensors[0]._has_rows_of(name, other)
    return tensors[0].coordinate_manager._union([x._key for x in tensors])


class SparseTensor(FeatureRows):
    """Features `[N, C]` at coordinates `[N, 1 + D]`, batch first, or on a key's sites."""

    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: PerAxis = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: SparseTensorQuantizationMode = _Modes.RANDOM_SUBSAMPLE,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        key = coordinate_map_key
        features, coordinates, manager = prepare(
            "SparseTensor", features, coordinates, key, coordinate_manager, device
        )
        if coordinates is not None:
            key, merge = manager.insert_and_map(coordinates, tensor_stride)
            features = merged(features, *merge, quantization_mode)
        assert key is not None
        require_rows("SparseTensor", features, manager.size(key))
        self._F = guarded(
            features if requires_grad is None else features.requires_grad_(requires_grad)
        )
        self.coordinate_map_key, self.coordinate_manager = key, manager
        self.quantization_mode = quantization_mode

    @property
    def _held(self) -> Tensor:
        return self.coordinate_manager._get(self.coordinate_map_key).coords

    @property
    def _key(self) -> CoordinateMapKey:
        return self.coordinate_map_key

    coordinate_key = _key

    def _like(self, features: Tensor) -> Any:
        return self._on(self.coordinate_map_key, features)

    def _on(self, key: CoordinateMapKey, features: Tensor) -> "SparseTensor":
        return SparseTensor(features, coordinate_map_key=key, coordinate_manager=self._manager)

    def _merge(self) -> tuple[Tensor, Tensor]:
        if self._key not in self._manager._merges:
            raise AttributeError("only a SparseTensor on sites that were given has this mapping")
        return self.coordinate_manager._merges[self._key]

    @property
    def unique_index(self) -> Tensor:
        """The given row that stands for each site."""
        return self._merge()[0].clone()

    @property
    def inverse_mapping(self) -> Tensor:
        """The site of each given row."""
        return self._merge()[1].clone()

    def _on_union(self, operation: Operation, other: Any) -> "SparseTensor":
        """A row that only this tensor has stays as it is. One of the other meets zeros."""
        if not isinstance(other, SparseTensor):
            raise TypeError(
                f"{operation.__name__}: a SparseTensor and a TensorField do not combine"
            )
        key, (own_rows, other_rows) = union_of(operation.__name__, (self, other))
        dtype = torch.result_type(self._F, other._F)
        features = self._F.new_zeros((self._manager.size(key), self._F.shape[1]), dtype=dtype)
        features[own_rows] = self._F.to(dtype)
        features[other_rows] = operation(features[other_rows], other._F)
        return self._on(key, features)

    def features_at_coordinates(self, query_coordinates: Tensor) -> Tensor:
        """Multilinear samples at `[N, 1 + D]`. An absent corner counts as zeros."""
        return sparse.gather(self._F, *self._manager._corners(self._key, query_coordinates))

    def interpolate(self, X: "TensorField") -> "TensorField":
        """The same, at a field's points."""
        return X._like(self.features_at_coordinates(X.C))  # type: ignore[no-any-return]

    def _rows_for(self, source: "TensorField | SparseTensor") -> Tensor:
        if isinstance(source, SparseTensor):
            self._require_rows_of("slice", source)
            return source.inverse_mapping
        self._has_rows_of("slice", source)
        known = self.coordinate_manager._point_rows
        if (source._key, self._key) not in known:
            rows = sparse.find(self._held, cells_of("slice", source._held, self._key._stride))
            if (rows < 0).any():
                raise ValueError("slice: every point of the field must lie in one of the sites")
            known[source._key, self._key] = rows
        return known[source._key, self._key]

    def slice(self, X: "TensorField | SparseTensor") -> "TensorField":
        """The features of each point's cell, in the points' order."""
        rows = self._rows_for(X)
        if isinstance(X, TensorField):
            return X._like(self._F[rows])  # type: ignore[no-any-return]
        return TensorField(self._F[rows], self.C[rows], coordinate_manager=self._manager)

    def cat_slice(self, X: "TensorField | SparseTensor") -> "TensorField":
        """`slice`, followed by the channels of `X`."""
        sliced = self.slice(X)
        own = X._F if isinstance(X, TensorField) else X._F[X.inverse_mapping]
        return sliced._like(torch.cat([sliced._F, own], 1))  # type: ignore[no-any-return]

    def sparse(
        self, min_coords: Any = None, max_coords: Any = None, contract_coords: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return a COO tensor `[B, *grid, C]`, the lowest coordinate and the tensor stride."""
        stride, (batch, places) = self.C.new_tensor(self.tensor_stride), self.C.tensor_split([1], 1)
        lowest, highest = (
            default if given is None else torch.as_tensor(given).to(places).view(1, self.D)
            for given, default in (
                (min_coords, places.amin(0, keepdim=True)),
                (max_coords, places.amax(0, keepdim=True)),
            )
        )
        if (
            (lowest % stride).any()
            or (highest % stride).any()
            or (places < lowest).any()
            or (places > highest).any()
        ):
            raise UsageError(
                "sparse: min_coords and max_coords must be multiples of the tensor stride, "
                "and enclose every coordinate"
            )
        unit = stride if contract_coords else 1
        grid = ((highest - lowest) // unit + 1)[0].tolist()
        indices = torch.cat([batch, (places - lowest) // unit], 1).T
        shape = len(self.decomposition_permutations), *grid, self._F.shape[1]
        return (
            torch.sparse_coo_tensor(indices, self._F, shape, check_invariants=True),
            lowest // unit,
            stride.cpu(),
        )

    def dense(
        self,
        shape: Sequence[int] | None = None,
        min_coordinate: Any = None,
        contract_stride: bool = True,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return `[B, C, *grid]`, the lowest coordinate `[1, D]`, and the tensor stride `[D]`."""
        stride = torch.tensor(self.tensor_stride, dtype=torch.int32)
        batch, places = self.C[:, :1], self.C[:, 1:]
        if min_coordinate is None:
            lowest = places.amin(0, keepdim=True) if len(self) else places.new_zeros(1, self.D)
        else:
            lowest = torch.as_tensor(min_coordinate, dtype=torch.int32).expand(1, self.D)
            places = places - lowest.to(self.device)
        if (places < 0).any():
            raise ValueError("dense: min_coordinate must be given, and be at most every coordinate")
        if min(self.tensor_stride) < 1 or (lowest.cpu() % stride).any():
            raise ValueError(
                f"dense: min_coordinate must be a multiple of a positive tensor stride, "
                f"{self.tensor_stride}, "
                f"got {lowest.tolist()}"
            )
        coords = torch.cat(
            [batch, places // stride.to(self.device) if contract_stride else places], 1
        )
        if shape is None and not len(self):
            raise ValueError("dense: shape must be given for a tensor with no rows")
        batch_size, *grid = (
            (coords.amax(0) + 1).tolist() if shape is None else (shape[0], *shape[2:])
        )
        return to_dense(self._F, coords, grid, batch_size), lowest, stride


class TensorField(FeatureRows):
    """Features `[N, C]` at points `[N, 1 + D]`, which may repeat and need not be whole."""

    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: PerAxis = 1,
        coordinate_field_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: SparseTensorQuantizationMode = _Modes.UNWEIGHTED_AVERAGE,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        key = coordinate_field_map_key
        features, coordinates, manager = prepare(
            "TensorField", features, coordinates, key, coordinate_manager, device
        )
        if coordinates is not None:
            key = manager.insert_field(coordinates, tensor_stride)
        assert key is not None
        require_rows("TensorField", features, manager._fields[key].shape[0])
        self._F = guarded(
            features if requires_grad is None else features.requires_grad_(requires_grad)
        )
        self.coordinate_field_map_key, self.coordinate_manager = key, manager
        self.quantization_mode = quantization_mode

    @property
    def _held(self) -> Tensor:
        return self.coordinate_manager._fields[self.coordinate_field_map_key]

    @property
    def _key(self) -> CoordinateMapKey:
        return self.coordinate_field_map_key

    coordinate_key = _key

    def _like(self, features: Tensor) -> Any:
        return TensorField(features, None, 1, self._key, self._manager, self.quantization_mode)

    def sparse(
        self,
        tensor_stride: PerAxis = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        quantization_mode: SparseTensorQuantizationMode | None = None,
    ) -> SparseTensor:
        """Merge the points of each cell."""
        manager, key = self.coordinate_manager, coordinate_map_key
        mode = quantization_mode or self.quantization_mode
        if key is None:
            key, merge = manager.field_to_sparse_insert_and_map(self._key, tensor_stride)
            features = merged(self._F, *merge, mode)
        else:
            rows, points = manager.field_to_sparse_map(self._key, key)
            features = merged_onto(self._F[points], rows, manager.size(key), mode)
        return SparseTensor(features, coordinate_map_key=key, coordinate_manager=manager)

    def splat(self) -> SparseTensor:
        """Spread each point's features over the sites around it, by multilinear weights."""
        manager, stride = self.coordinate_manager, (1,) * self.D
        corners, weights = corners_of("splat", self.C, stride)
        key = manager._insert(corners, stride, "", on_grid=True)
        rows = manager._merges.pop(key)[1].view_as(weights)
        features = sparse.scatter(self._F, rows, weights, num_rows=manager.size(key))
        return SparseTensor(features, coordinate_map_key=key, coordinate_manager=manager)

    def inverse_mapping(self, sparse_tensor_map_key: CoordinateMapKey) -> Tensor:
        """Each point's row among a key's sites."""
        blank = self._F.new_empty((self._manager.size(sparse_tensor_map_key), 0))
        sites = SparseTensor(blank, None, 1, sparse_tensor_map_key, self._manager)
        return sites._rows_for(self).clone()


for _kind, _key_name in (
    (SparseTensor, "coordinate_map_key"),
    (TensorField, "coordinate_field_map_key"),
):
    register_features(_kind, "_F")
    declare_fields(_kind, "features", _key_name, "coordinate_manager", "quantization_mode")
