"""MinkowskiEngine's layers on whole samples: global pools, broadcasts and instance norm."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from gatherops import sparse
from gatherops.compat._minkowski.base import FeatureRows
from gatherops.compat._minkowski.kernels import BroadcastMode, PoolingMode
from gatherops.compat._minkowski.tensors import SparseTensor
from gatherops.compat._minkowski.windowed import MinkowskiModuleBase, require_sparse
from gatherops.compat._shared.sample_norm import normalised


class MinkowskiGlobalPooling(MinkowskiModuleBase):
    """Each sample's mean, at the site (b, 0, ...). `mode` may name another reduction."""

    _reduction: ClassVar[str] = "avg"

    def __init__(self, mode: Any = None) -> None:
        super().__init__()
        self.pooling_mode = mode or PoolingMode[f"GLOBAL_{self._reduction.upper()}_POOLING_DEFAULT"]

    def forward(self, input: FeatureRows) -> SparseTensor:
        """Reduce the rows of a sparse tensor or a field."""
        if not isinstance(input, FeatureRows):
            require_sparse(self, input)
        manager, mode = input.coordinate_manager, self.pooling_mode
        reduction = self._reduction if mode is None else mode.name.split("_")[1].lower()
        key = manager.origin()
        pooled = sparse.global_pool(
            input.F, manager._samples_of(input._held), manager.size(key), reduction
        )
        return SparseTensor(pooled, coordinate_map_key=key, coordinate_manager=manager)


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    """Each sample's mean."""


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    """Each sample's sum."""

    _reduction = "sum"


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    """Each sample's maximum."""

    _reduction = "max"


class MinkowskiBroadcast(torch.nn.Module):
    """Gives each row its sample's row of a globally pooled tensor."""

    def _combine(self, own: Tensor, shared: Tensor) -> Tensor:
        return shared

    def forward(self, input: SparseTensor, input_glob: SparseTensor) -> SparseTensor:
        """On the sites of `input`."""
        require_sparse(self, input)
        require_sparse(self, input_glob)
        if any(input_glob.tensor_stride):
            raise ValueError(f"{type(self).__name__}: input_glob must come from a global pool")
        samples = input_glob._held[:, 0].contiguous()
        rows = torch.searchsorted(samples, input._held[:, 0].contiguous())
        # A sample that the pool did not see names no row, and is refused.
        seen = samples[rows.clamp(max=len(samples) - 1)] == input._held[:, 0]
        shared = sparse.gather(input_glob.F, rows.masked_fill(~seen, len(samples)))
        return input._on(input._key, self._combine(input.F, shared))


class MinkowskiBroadcastAddition(MinkowskiBroadcast):
    """Adds that row."""

    operation_type = BroadcastMode.ELEMENTWISE_ADDITON

    def _combine(self, own: Tensor, shared: Tensor) -> Tensor:
        return own + shared


class MinkowskiBroadcastMultiplication(MinkowskiBroadcast):
    """Multiplies by that row."""

    operation_type = BroadcastMode.ELEMENTWISE_MULTIPLICATION

    def _combine(self, own: Tensor, shared: Tensor) -> Tensor:
        return own * shared


class MinkowskiBroadcastConcatenation(MinkowskiBroadcast):
    """Appends that row's channels."""

    def _combine(self, own: Tensor, shared: Tensor) -> Tensor:
        return torch.cat([own, shared], 1)


class MinkowskiInstanceNorm(MinkowskiModuleBase):
    """Normalises each channel of each sample. `weight` and `bias` are `[1, C]`."""

    eps = 1e-8

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features
        self.weight = torch.nn.Parameter(torch.ones(1, num_features))
        self.bias = torch.nn.Parameter(torch.zeros(1, num_features))

    def reset_parameters(self) -> None:
        """Make the scale 1 and the shift 0."""
        torch.nn.init.ones_(self.weight)
        torch.nn.init.zeros_(self.bias)

    def forward(self, input: SparseTensor) -> SparseTensor:
        """Apply the layer."""
        require_sparse(self, input)
        manager = input.coordinate_manager
        samples = manager._samples_of(input._held), manager.number_of_unique_batch_indices()
        normal = normalised(input.F, *samples, groups=self.num_features, eps=self.eps)
        return input._on(input._key, (normal * self.weight + self.bias).to(input.dtype))


class MinkowskiStableInstanceNorm(MinkowskiInstanceNorm):
    """The same, with a larger `eps`."""

    eps = 1e-6
