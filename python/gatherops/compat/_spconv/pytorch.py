"""gatherops in place of `spconv.pytorch`."""

from collections.abc import Sequence
from typing import Any

import torch
from typing_extensions import Self

from gatherops import sparse
from gatherops._ops.sparse import same_indices
from gatherops._ops.sparse.kernel_map import PerAxis, per_axis
from gatherops.compat._shared.keyed_layers import SparseModule, SparseSequential, is_spconv_module
from gatherops.compat._shared.keyed_tensor import SparseConvTensor
from gatherops.compat._spconv import ConvAlgo, functional
from gatherops.compat._spconv.layers import LAYERS, SparseConvolution
from gatherops.sparse._foldable import RowWise
from gatherops.sparse._tensor import rows_for

globals().update(LAYERS)
__all__ = [
    "AddTable",
    "AddTableMisaligned",
    "ConcatTable",
    "ConvAlgo",
    "Identity",
    "JoinTable",
    "RemoveGrid",
    "SparseBatchNorm",
    "SparseConvTensor",
    "SparseConvolution",
    "SparseGlobalAvgPool",
    "SparseGlobalMaxPool",
    "SparseIdentity",
    "SparseModule",
    "SparseReLU",
    "SparseSequential",
    "SparseSyncBatchNorm",
    "ToDense",
    "assign_name_for_sparse_modules",
    "expand_nd",
    "is_sparse_conv",
    "is_spconv_module",
]
__all__.extend(LAYERS)


def expand_nd(ndim: int, val: PerAxis) -> list[int]:
    """One integer for each axis."""
    return list(per_axis("expand_nd", "val", val, ndim))


def is_sparse_conv(module: Any) -> bool:
    """Whether a module is a convolution."""
    return isinstance(module, SparseConvolution)


def assign_name_for_sparse_modules(module: torch.nn.Module) -> None:
    """Name the layers as spconv does for its timings, of which there are none here."""
    for name, layer in module.named_modules():
        if isinstance(layer, SparseModule):
            vars(layer)["_sparse_unique_name"] = name


class Identity(torch.nn.Identity):
    """Returns its input."""


class SparseIdentity(torch.nn.Identity):
    """Returns its input."""


class _OnFeatures(torch.nn.Module, RowWise):
    def forward(self, input: Any) -> Any:
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(super().forward(rows_for(self, input.features)))
        return super().forward(input)


class SparseBatchNorm(_OnFeatures, torch.nn.BatchNorm1d):
    """`BatchNorm1d` that also takes a `SparseConvTensor`."""

    _counts_as_sparse = True


class SparseSyncBatchNorm(_OnFeatures, torch.nn.SyncBatchNorm):
    """`SyncBatchNorm` that also takes a `SparseConvTensor`."""


class SparseReLU(_OnFeatures, torch.nn.ReLU):
    """`ReLU` that also takes a `SparseConvTensor`."""

    _counts_as_sparse = True


class RemoveGrid(SparseModule):
    """Drops a tensor's `grid`, which spconv 1 used to build maps."""

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        """Return the same tensor."""
        x.grid = None  # type: ignore[assignment]
        return x


class ToDense(SparseModule):
    """Gives `[B, C, *spatial_shape]`."""

    def forward(self, x: SparseConvTensor) -> torch.Tensor:
        """Scatter the rows."""
        return x.dense()


class SparseGlobalAvgPool(SparseModule):
    """Each sample's mean."""

    def forward(self, input: SparseConvTensor) -> torch.Tensor:
        """`[batch_size, C]`."""
        return sparse.global_pool(input.features, input.indices[:, 0], input.batch_size, "avg")


class SparseGlobalMaxPool(SparseModule):
    """Each sample's maximum."""

    def forward(self, input: SparseConvTensor) -> torch.Tensor:
        """`[batch_size, C]`."""
        return sparse.global_pool(input.features, input.indices[:, 0], input.batch_size, "max")


def _aligned_features(module: SparseModule, tensors: Sequence[SparseConvTensor]) -> list[Any]:
    message = f"{type(module).__name__}: the inputs must have the same indices"
    first = tensors[0].indices
    return [same_indices.if_equal(x.features, x.indices, first, message) for x in tensors]


class JoinTable(SparseModule):
    """Joins the channels of tensors on the same sites."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        """Concatenate the features."""
        return input[0]._combined(torch.cat(_aligned_features(self, input), dim=1), input[1:])


class AddTable(SparseModule):
    """Sums tensors on the same sites."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        """Add the features."""
        first, *others = _aligned_features(self, input)
        return input[0]._combined(sum(others, first), input[1:])


class AddTableMisaligned(SparseModule):
    """Sums tensors whose sites may differ."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        """Add them on all their sites."""
        return functional.sparse_add_hash_based(*input)


class ConcatTable(SparseModule):
    """Gives one input to each of its modules."""

    def add(self, module: torch.nn.Module) -> Self:
        """Append a branch."""
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        """List the branches' results."""
        return [branch(input) for branch in self._modules.values() if branch is not None]
