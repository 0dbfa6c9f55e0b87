"""gatherops in place of `torchsparse.tensor` and `torchsparse.operators`."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import Self

from gatherops._ops.sparse import same_indices
from gatherops._ops.sparse.kernel_map import per_axis
from gatherops._torch import checks
from gatherops._torch.checkpoints import guarded
from gatherops._torch.containers import declare_fields
from gatherops.compat._shared.arrays import as_tensor
from gatherops.compat._shared.strided_sites import Ints, register_features

__all__ = ["PointTensor", "SparseTensor", "cat"]

NOT_2_1 = "this stands in for TorchSparse 1.4, and code for 2.1 must name that version"


def make_ntuple(x: Any, ndim: int) -> Ints:
    """One integer for each axis."""
    return per_axis("make_ntuple", "x", x, ndim)


def _alias(name: str) -> Any:
    return property(
        lambda self: getattr(self, name), lambda self, value: setattr(self, name, value)
    )


class _Movable:
    """As in TorchSparse, these methods change the tensor itself."""

    F: Any
    C: Any

    def to(self, device: Any, non_blocking: bool = True) -> Self:
        """Move the features and the coordinates."""
        # A copy to the host that did not block could be read before it arrives.
        blocking = not non_blocking or torch.device(device).type == "cpu"
        self.F, self.C = (x.to(device, non_blocking=not blocking) for x in (self.F, self.C))
        return self

    def cpu(self) -> Self:
        """Move both to the CPU."""
        return self.to("cpu")

    def cuda(self) -> Self:
        """Move both to the current GPU."""
        return self.to("cuda")

    def detach(self) -> Self:
        """Cut both off from autograd."""
        self.F, self.C = self.F.detach(), self.C.detach()
        return self


class StridedTensor(_Movable):
    """What the sparse tensors of both versions share."""

    _batch_column: ClassVar[int]
    feats: Any
    coords: Any
    stride: Ints
    F, C = _alias("feats"), _alias("coords")

    @property
    def s(self) -> Ints:
        """The spacing of the sites on each axis."""
        return self.stride

    @s.setter
    def s(self, stride: Any) -> None:
        self.stride = make_ntuple(stride, 3)

    def _like(self, feats: Tensor) -> Any:
        """Other features on the same rows."""
        raise NotImplementedError

    def _rows(self, rows: Tensor) -> Any:
        """Some of the rows, with caches of their own."""
        raise NotImplementedError

    def __add__(self, other: "StridedTensor") -> Any:
        return self._like(self.feats + _feats_beside("SparseTensor", other, self))


class SparseTensor(StridedTensor):
    """Features `[N, C]` at coordinates `[N, 4]` of (x, y, z, batch); until collated, arrays."""

    _batch_column = -1

    def __init__(
        self,
        feats: Any,
        coords: Any,
        stride: Any = 1,
        spatial_range: None = None,
        *,
        cmaps: dict[Any, Any] | None = None,
        kmaps: dict[Any, Any] | None = None,
    ) -> None:
        if spatial_range is not None:
            raise TypeError(f"SparseTensor: there is no spatial_range; {NOT_2_1}")
        self.feats, self.coords, self.stride = guarded(feats), coords, make_ntuple(stride, 3)
        self.cmaps = {} if cmaps is None else cmaps
        self.kmaps = {} if kmaps is None else kmaps

    def __getattr__(self, name: str) -> Any:
        advice = f"; {NOT_2_1}" if name in ("_caches", "spatial_range", "dense") else ""
        raise AttributeError(f"SparseTensor has no attribute {name!r}{advice}")

    def _like(self, feats: Tensor) -> "SparseTensor":
        return SparseTensor(feats, self.coords, self.stride, cmaps=self.cmaps, kmaps=self.kmaps)

    def _rows(self, rows: Tensor) -> "SparseTensor":
        return SparseTensor(self.feats[rows], self.coords[rows], self.stride)


class PointTensor(_Movable):
    """Features at points, with the caches that point-voxel networks fill."""

    def __init__(
        self,
        feats: Any,
        coords: Any,
        idx_query: dict[Any, Any] | None = None,
        weights: dict[Any, Any] | None = None,
        *,
        additional_features: dict[str, Any] | None = None,
    ) -> None:
        self.F, self.C = guarded(feats), coords
        self.idx_query = {} if idx_query is None else idx_query
        self.weights = {} if weights is None else weights
        self.additional_features = additional_features or {"idx_query": {}, "counts": {}}

    feats, coords = _alias("F"), _alias("C")

    def __add__(self, other: "PointTensor") -> "PointTensor":
        caches = self.idx_query, self.weights
        return PointTensor(
            self.F + other.F, self.C, *caches, additional_features=self.additional_features
        )


def cat(inputs: Sequence[StridedTensor]) -> Any:
    """Join the channels of tensors on the same rows."""
    return inputs[0]._like(torch.cat([_feats_beside("cat", x, inputs[0]) for x in inputs], 1))


def _feats_beside(name: str, tensor: StridedTensor, first: StridedTensor) -> Any:
    if tensor.coords is first.coords:
        return tensor.feats
    message = f"{name}: the tensors must have the same coordinates, in the same order"
    coords = as_tensor(tensor.coords), as_tensor(first.coords)
    return same_indices.if_equal(tensor.feats, *coords, message)


def require_coords(name: str, coords: Tensor) -> None:
    """Raise unless these are whole coordinates of three axes and a batch index."""
    checks.require_tensors(name, coords=coords)
    checks.require_indices(name, coords=coords)
    if coords.shape[1:] != (4,):
        raise ValueError(f"{name}: coords must have shape [N, 4], got {list(coords.shape)}")


register_features(SparseTensor, "feats")
register_features(PointTensor, "F")
declare_fields(SparseTensor, "feats", "coords", "stride", "cmaps", "kmaps")
declare_fields(PointTensor, "feats", "coords", "idx_query", "weights", "additional_features")
