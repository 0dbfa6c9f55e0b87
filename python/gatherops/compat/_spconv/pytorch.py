"""gatherops in place of `spconv.pytorch`."""

from collections.abc import Sequence
from typing import Any, Self

import torch

from gatherops.compat._keyed_layers import SparseModule, SparseSequential, is_spconv_module
from gatherops.compat._keyed_tensor import SparseConvTensor
from gatherops.compat._spconv import ConvAlgo
from gatherops.compat._spconv.layers import LAYERS, SparseConvolution

globals().update(LAYERS)
__all__ = [
    "AddTable",
    "ConcatTable",
    "ConvAlgo",
    "Identity",
    "JoinTable",
    "SparseBatchNorm",
    "SparseConvTensor",
    "SparseConvolution",
    "SparseIdentity",
    "SparseModule",
    "SparseReLU",
    "SparseSequential",
    "ToDense",
    "is_spconv_module",
]
__all__ += LAYERS


class Identity(torch.nn.Identity):
    """Returns its input."""


class SparseIdentity(torch.nn.Identity):
    """Returns its input."""


class _OnFeatures(torch.nn.Module):
    def forward(self, input: Any) -> Any:
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(super().forward(input.features))
        return super().forward(input)


class SparseBatchNorm(_OnFeatures, torch.nn.BatchNorm1d):
    """`BatchNorm1d` that also takes a `SparseConvTensor`."""


class SparseReLU(_OnFeatures, torch.nn.ReLU):
    """`ReLU` that also takes a `SparseConvTensor`."""


class ToDense(SparseModule):
    """Gives `[B, C, *spatial_shape]`."""

    def forward(self, x: SparseConvTensor) -> torch.Tensor:
        """Scatter the rows."""
        return x.dense()


def _aligned_features(module: SparseModule, tensors: Sequence[SparseConvTensor]) -> list[Any]:
    if not all(torch.equal(tensor.indices, tensors[0].indices) for tensor in tensors[1:]):
        raise ValueError(f"{type(module).__name__}: the inputs must have the same indices")
    return [tensor.features for tensor in tensors]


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


class ConcatTable(SparseModule):
    """Gives one input to each of its modules."""

    def add(self, module: torch.nn.Module) -> Self:
        """Append a branch."""
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        """List the branches' results."""
        return [branch(input) for branch in self._modules.values() if branch is not None]
