"""What a sparse tensor and a tensor field share: features on rows that a manager holds."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor
from typing_extensions import Self

from gatherops import sparse
from gatherops._ops.sparse import same_indices
from gatherops._ops.sparse.kernel_map import spatial_axes
from gatherops._torch import checks, private, versions
from gatherops.compat._minkowski.errors import UsageError
from gatherops.compat._minkowski.kernels import (
    SparseTensorOperationMode,
    SparseTensorQuantizationMode,
)
from gatherops.compat._minkowski.manager import CoordinateManager, CoordinateMapKey

Operation = Callable[[Any, Any], Tensor]
_Modes = SparseTensorQuantizationMode
_REDUCTIONS = {
    _Modes.UNWEIGHTED_SUM: "sum",
    _Modes.UNWEIGHTED_AVERAGE: "mean",
    _Modes.MAX_POOL: "max",
}


class _Shared:
    mode = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
    manager: CoordinateManager | None = None


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    """Choose whether tensors that are given no manager share one."""
    _Shared.mode = SparseTensorOperationMode(operation_mode)


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    """Whether tensors that are given no manager share one."""
    return _Shared.mode


def global_coordinate_manager() -> CoordinateManager | None:
    """The shared manager, once there is one."""
    return _Shared.manager


def set_global_coordinate_manager(coordinate_manager: CoordinateManager | None) -> None:
    """Replace the shared manager."""
    _Shared.manager = coordinate_manager


def clear_global_coordinate_manager() -> None:
    """Drop the shared manager, with all its sites."""
    _Shared.manager = None


def prepare(
    name: str,
    features: Tensor,
    coordinates: Tensor | None,
    key: CoordinateMapKey | None,
    manager: CoordinateManager | None,
    device: Any,
) -> tuple[Tensor, Tensor | None, CoordinateManager]:
    """Check a constructor's arguments, and move them to `device`."""
    checks.require_tensors(name, features=features, **checks.present(coordinates=coordinates))
    if features.dim() != 2:
        raise UsageError(f"{name}: features must have shape [N, C], got {list(features.shape)}")
    features = features if device is None else features.to(device)
    if coordinates is None:
        if key is None or manager is None:
            raise UsageError(f"{name}: coordinates must be given, or else a key and its manager")
        return features, None, manager
    if key is not None:
        raise UsageError(f"{name}: coordinates must not be given together with a key")
    axes = spatial_axes(name, coordinates)
    require_rows(name, features, coordinates.shape[0])
    if manager is None and _Shared.mode is SparseTensorOperationMode.SHARE_COORDINATE_MANAGER:
        manager = _Shared.manager = _Shared.manager or CoordinateManager(axes)
    return features, coordinates.to(features.device), manager or CoordinateManager(axes)


def require_rows(name: str, features: Tensor, count: int) -> None:
    """Raise unless there is a row of features for each coordinate."""
    if versions.may_hold(features.shape[0] == count):
        private.check(features.shape[0] == count)
    else:
        raise UsageError(
            f"{name}: features must have a row for each of the {count} coordinates, "
            f"got {features.shape[0]}"
        )


def merged(
    features: Tensor, first_rows: Tensor, inverse: Tensor, mode: SparseTensorQuantizationMode
) -> Tensor:
    """One row for each distinct coordinate."""
    count = first_rows.shape[0]
    if mode is _Modes.RANDOM_SUBSAMPLE or (
        mode in _REDUCTIONS and same_indices.has_memory(inverse) and count == features.shape[0]
    ):
        return features[first_rows]
    return merged_onto(features, inverse, count, mode)


def merged_onto(
    features: Tensor, rows: Tensor, count: int, mode: SparseTensorQuantizationMode
) -> Tensor:
    """The same onto given sites, of which one with no row is zeros."""
    if mode in _REDUCTIONS:
        return sparse.scatter(features, rows, num_rows=count, reduce=_REDUCTIONS[mode])
    if mode not in (_Modes.RANDOM_SUBSAMPLE, _Modes.NO_QUANTIZATION):
        raise UsageError(f"quantization_mode must be a mode that merges rows, got {mode!r}")
    first_rows, _ = sparse.unique(rows[:, None])
    if mode is _Modes.NO_QUANTIZATION and first_rows.shape[0] != features.shape[0]:
        raise UsageError("coordinates must not repeat under NO_QUANTIZATION")
    zeros = features.new_zeros((count, features.shape[1]))
    return zeros.index_copy(0, rows[first_rows], features[first_rows])


class FeatureRows:
    """A subclass gives `_held`, `_key` and `_like`."""

    _F: Tensor
    coordinate_manager: CoordinateManager
    quantization_mode: SparseTensorQuantizationMode

    _C: Tensor | None = None

    @property
    def C(self) -> Tensor:
        """`[N, 1 + D]`: this tensor's own copy, so that an edit reaches no other."""
        if self._C is None:
            self._C = self._held.clone()
        return self._C

    @property
    def _held(self) -> Tensor:
        """The coordinates that the manager holds."""
        raise NotImplementedError

    @property
    def _key(self) -> CoordinateMapKey:
        raise NotImplementedError

    def _like(self, features: Tensor) -> Self:
        """Other features on the same rows."""
        raise NotImplementedError

    @property
    def features(self) -> Tensor:
        """`[N, C]`."""
        return self._F

    @features.setter
    def features(self, value: Tensor) -> None:
        self._F = value

    F = features
    coordinates = property(lambda self: self.C)
    _manager = property(lambda self: self.coordinate_manager)
    D = dimension = property(lambda self: self.coordinate_manager.D)
    shape = property(lambda self: self._F.shape)
    dtype = property(lambda self: self._F.dtype)
    device = property(lambda self: self._F.device)
    requires_grad = property(lambda self: self._F.requires_grad)

    @property
    def tensor_stride(self) -> list[int]:
        """The spacing of the sites on each axis."""
        return self._key.get_tensor_stride()

    def __len__(self) -> int:
        return self._F.shape[0]

    def size(self, *axis: int) -> Any:
        """Of the features."""
        return self._F.size(*axis)

    def get_device(self) -> int:
        """Of the features."""
        return self._F.get_device()

    def _change(self, features: Tensor) -> Self:
        """As in MinkowskiEngine, the methods below change the tensor itself."""
        self._F = features
        return self

    def float(self, *arguments: Any) -> Self:
        """Of the features."""
        return self._change(self._F.float(*arguments))

    def double(self, *arguments: Any) -> Self:
        """Of the features."""
        return self._change(self._F.double(*arguments))

    def detach(self, *arguments: Any) -> Self:
        """Of the features."""
        return self._change(self._F.detach(*arguments))

    def requires_grad_(self, *arguments: Any, **keywords: Any) -> Self:
        """Of the features."""
        return self._change(self._F.requires_grad_(*arguments, **keywords))

    @property
    def decomposition_permutations(self) -> list[Tensor]:
        """The rows of each batch index, up to the manager's highest."""
        return self.coordinate_manager._rows_by_sample(self._held)[1]

    _batchwise_row_indices = decomposition_permutations

    @property
    def decomposed_coordinates(self) -> list[Tensor]:
        """Each sample's coordinates, without the batch index."""
        return [self.C[rows, 1:] for rows in self.decomposition_permutations]

    @property
    def decomposed_features(self) -> list[Tensor]:
        """Each sample's features."""
        return [self._F[rows] for rows in self.decomposition_permutations]

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[Tensor], list[Tensor]]:
        """Both lists."""
        each = self.decomposition_permutations
        return [self.C[rows, 1:] for rows in each], [self._F[rows] for rows in each]

    def _rows_of_sample(self, batch_index: int) -> Tensor:
        each = self.decomposition_permutations
        return each[batch_index] if batch_index < len(each) else self._held[:0, 0].long()

    def coordinates_at(self, batch_index: int) -> Tensor:
        """One sample's coordinates, without the batch index."""
        return self.C[self._rows_of_sample(batch_index), 1:]

    def features_at(self, batch_index: int) -> Tensor:
        """One sample's features."""
        return self._F[self._rows_of_sample(batch_index)]

    def coordinates_and_features_at(self, batch_index: int) -> tuple[Tensor, Tensor]:
        """Both of one sample."""
        return self.coordinates_at(batch_index), self.features_at(batch_index)

    def _has_rows_of(self, name: str, other: Any) -> bool:
        if not isinstance(other, FeatureRows):
            raise TypeError(
                f"{name}: the arguments must be sparse tensors, got {type(other).__name__}"
            )
        if other.coordinate_manager is not self.coordinate_manager:
            raise UsageError(f"{name}: the tensors must share a coordinate manager")
        return type(other)._key is type(self)._key and other._key == self._key

    def _require_rows_of(self, name: str, other: Any) -> None:
        if not self._has_rows_of(name, other):
            raise UsageError(
                f"{name}: the tensors must have one coordinate map key, "
                f"got {self._key} and {other._key}"
            )

    def _on_union(self, operation: Operation, other: Any) -> Any:
        return self._require_rows_of(operation.__name__, other)

    def _binary(self, operation: Operation, other: Any) -> Any:
        if not isinstance(other, FeatureRows):
            return self._like(operation(self._F, other))
        if self._has_rows_of(operation.__name__, other):
            return self._like(operation(self._F, other._F))
        return self._on_union(operation, other)

    def _in_place(self, operation: Operation, other: Any) -> Self:
        self._require_rows_of(operation.__name__, other)
        self._F = operation(self._F, other._F)
        return self

    # Plain methods, as the compiler of torch 2.14 fails on a `partialmethod`.
    def __add__(self, other: Any) -> Any:
        return self._binary(operator.add, other)

    def __sub__(self, other: Any) -> Any:
        return self._binary(operator.sub, other)

    def __mul__(self, other: Any) -> Any:
        return self._binary(operator.mul, other)

    def __truediv__(self, other: Any) -> Any:
        return self._binary(operator.truediv, other)

    def __pow__(self, other: Any) -> Any:
        return self._binary(operator.pow, other)

    def __iadd__(self, other: Any) -> Self:
        return self._in_place(operator.iadd, other)

    def __isub__(self, other: Any) -> Self:
        return self._in_place(operator.isub, other)

    def __imul__(self, other: Any) -> Self:
        return self._in_place(operator.imul, other)

    def __neg__(self) -> Self:
        return self._like(-self._F)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(\n  coordinates={self.C}\n  features={self._F}\n  {self._key})"
        )
