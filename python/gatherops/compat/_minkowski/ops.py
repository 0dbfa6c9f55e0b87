"""MinkowskiEngine's operations that join, select or convert tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gatherops import sparse
from gatherops._torch import checks
from gatherops.compat._minkowski.base import FeatureRows
from gatherops.compat._minkowski.tensors import SparseTensor, TensorField, union_of
from gatherops.compat._minkowski.windowed import MinkowskiModuleBase, require_sparse


def _aligned(name: str, given: Sequence[Any]) -> tuple[FeatureRows, list[Tensor]]:
    tensors = given[0] if len(given) == 1 and isinstance(given[0], (list, tuple)) else given
    if not tensors or not isinstance(tensors[0], FeatureRows):
        raise TypeError(f"{name}: the arguments must be sparse tensors, or one list of them")
    for other in tensors:
        tensors[0]._require_rows_of(name, other)
    return tensors[0], [x.F for x in tensors]


def cat(*sparse_tensors: Any) -> Any:
    """Join the channels of tensors with one key."""
    first, features = _aligned("cat", sparse_tensors)
    return first._like(torch.cat(features, 1))


def sum(*sparse_tensors: Any) -> Any:
    """Add tensors with one key."""
    first, features = _aligned("sum", sparse_tensors)
    return first._like(torch.stack(features).sum(0))


def mean(*sparse_tensors: Any) -> Any:
    """Average tensors with one key."""
    first, features = _aligned("mean", sparse_tensors)
    return first._like(torch.stack(features).mean(0))


def var(*sparse_tensors: Any) -> Any:
    """The biased variance across tensors with one key."""
    first, features = _aligned("var", sparse_tensors)
    return first._like(torch.stack(features).var(0, correction=0))


def to_sparse(
    x: Tensor, format: str | None = None, coordinates: None = None, device: Any = None
) -> SparseTensor:
    """The cells in which some channel is not zero. `format` places the channels, as in "BXXC"."""
    if coordinates is not None:
        raise NotImplementedError("to_sparse: coordinates is not supported")
    if format is not None and (len(format) != x.dim() or format[0] != "B" or "C" not in format):
        raise ValueError(
            f"to_sparse: format must start with B, have a C, and name each axis, got {format!r}"
        )
    found = sparse.SparseTensor.from_dense(x.movedim(format.index("C") if format else 1, 1))
    return SparseTensor(found.features, found.coords, device=device)


def dense_coordinates(shape: Sequence[int]) -> Tensor:
    """Every cell of `[B, C, *grid]`, in row-major order."""
    return torch.ones(shape[0], *shape[2:], dtype=torch.bool).nonzero().int()


def to_sparse_all(dense_tensor: Tensor, coordinates: Tensor | None = None) -> SparseTensor:
    """Every cell of `[B, C, *grid]`, zeros too."""
    coordinates = dense_coordinates(dense_tensor.shape) if coordinates is None else coordinates
    return SparseTensor(dense_tensor.movedim(1, -1).flatten(0, -2), coordinates)


class MinkowskiToSparseTensor(MinkowskiModuleBase):
    """Makes a sparse tensor of a field or a dense tensor."""

    def __init__(self, remove_zeros: bool = True, coordinates: Tensor | None = None) -> None:
        super().__init__()
        self.remove_zeros, self.coordinates = remove_zeros, coordinates

    def forward(self, input: TensorField | Tensor) -> SparseTensor:
        """Convert it."""
        if isinstance(input, TensorField):
            return input.sparse()
        # As in MinkowskiEngine, where zeros are dropped only if coordinates are given, and unused.
        if self.remove_zeros and self.coordinates is not None:
            return to_sparse(input)
        return to_sparse_all(input, self.coordinates)


class MinkowskiToDenseTensor(MinkowskiModuleBase):
    """Gives `[B, C, *grid]`."""

    def __init__(self, shape: Sequence[int] | None = None) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, input: SparseTensor) -> Tensor:
        """Scatter the rows."""
        return input.dense(self.shape)[0]


class MinkowskiToFeature(MinkowskiModuleBase):
    """Gives the features."""

    def forward(self, x: FeatureRows) -> Tensor:
        """`[N, C]`."""
        return x.F


class MinkowskiStackCat(nn.Sequential):
    """Gives its input to each child, and joins their results' channels."""

    def forward(self, x: Any) -> Any:
        """Run the branches."""
        return cat([branch(x) for branch in self])


class MinkowskiStackSum(nn.Sequential):
    """Gives its input to each child, and adds their results."""

    def forward(self, x: Any) -> Any:
        """Run the branches."""
        return sum([branch(x) for branch in self])


class MinkowskiStackMean(nn.Sequential):
    """Gives its input to each child, and averages their results."""

    def forward(self, x: Any) -> Any:
        """Run the branches."""
        return mean([branch(x) for branch in self])


class MinkowskiStackVar(nn.Sequential):
    """Gives its input to each child, and takes the variance of their results."""

    def forward(self, x: Any) -> Any:
        """Run the branches."""
        return var([branch(x) for branch in self])


class MinkowskiPruning(nn.Module):
    """Keeps some rows, under a new key."""

    def forward(self, input: SparseTensor, mask: Tensor) -> SparseTensor:
        """`mask` is bool `[N]`, and True keeps."""
        name = type(self).__name__
        require_sparse(self, input)
        checks.require_tensors(name, mask=mask)
        if mask.dtype not in (torch.bool, torch.uint8):
            raise TypeError(f"{name}: mask must be bool, got {mask.dtype}")
        if mask.shape != input.shape[:1]:
            raise ValueError(f"{name}: mask must have shape [{len(input)}], got {list(mask.shape)}")
        manager, rows = input.coordinate_manager, mask.nonzero()[:, 0].to(input.device)
        key = manager._add(manager._get(input._key).rows(rows), input._key._stride, "pruned")
        return input._on(key, input.F[rows])


class MinkowskiUnion(nn.Module):
    """Sums tensors of one manager, on all their sites."""

    def forward(self, *inputs: SparseTensor) -> SparseTensor:
        """Add them."""
        for tensor in inputs or (None,):
            require_sparse(self, tensor)
        key, rows = union_of(type(self).__name__, inputs)
        count = inputs[0].coordinate_manager.size(key)
        sums = sparse.scatter(
            torch.cat([x.F for x in inputs]), torch.cat(list(rows)), num_rows=count
        )
        return inputs[0]._on(key, sums)


class MinkowskiInterpolation(MinkowskiModuleBase):
    """Multilinear samples at points."""

    def __init__(self, return_kernel_map: bool = False, return_weights: bool = False) -> None:
        super().__init__()
        self.return_kernel_map, self.return_weights = return_kernel_map, return_weights

    def forward(self, input: SparseTensor, tfield: Tensor) -> Any:
        """The samples, and if asked the pairs (site, point) and their weights."""
        require_sparse(self, input)
        samples = input.features_at_coordinates(tfield)
        if not (self.return_kernel_map or self.return_weights):
            return samples
        *pairs, weights = input.coordinate_manager.interpolation_map_weight(input._key, tfield)
        return samples, *[tuple(pairs)] * self.return_kernel_map, *[weights] * self.return_weights


class MinkowskiNetwork(nn.Module):
    """A network on `D` spatial axes."""

    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D
