"""MinkowskiEngine's layers that run one of torch's on the features."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn

from gatherops.compat._minkowski.base import FeatureRows
from gatherops.compat._minkowski.windowed import MinkowskiModuleBase
from gatherops.sparse._foldable import RowWise
from gatherops.sparse._tensor import apply_to_rows


class MinkowskiNonlinearityBase(MinkowskiModuleBase, RowWise):
    """Holds a `MODULE` as its child `module`."""

    MODULE: ClassVar[Any] = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = self.MODULE(*args, **kwargs)

    def forward(self, input: FeatureRows) -> FeatureRows:
        """Apply it to the features."""
        return input._like(self.module(input.F))

    def _plain_layer(self) -> tuple[Any, Callable[..., Any]]:
        return self.module, type(self.module).forward


_WRAPPED = """
    AdaptiveLogSoftmaxWithLoss AlphaDropout CELU Dropout ELU GELU Hardshrink Hardsigmoid
    Hardswish Hardtanh LeakyReLU
    LogSigmoid LogSoftmax PReLU RReLU ReLU ReLU6 SELU SiLU Sigmoid Softmax Softmin Softplus
    Softshrink Softsign Tanh Tanhshrink Threshold
"""
NONLINEARITIES = {
    f"Minkowski{name}": type(
        f"Minkowski{name}",
        (MinkowskiNonlinearityBase,),
        {"MODULE": getattr(nn, name), "__module__": __name__},
    )
    for name in _WRAPPED.split()
}
globals().update(NONLINEARITIES)  # Where pickle looks for them.


class MinkowskiSinusoidal(MinkowskiModuleBase):
    """`coef * sin(features @ kernel + bias)`."""

    def __init__(self, in_channel: int, out_channel: int) -> None:
        super().__init__()
        self.in_channel, self.out_channel = in_channel, out_channel
        self.kernel, self.bias, self.coef = (
            nn.Parameter(torch.rand(rows, out_channel)) for rows in (in_channel, 1, 1)
        )

    def forward(self, input: FeatureRows) -> FeatureRows:
        """Apply it to the features."""
        return input._like(self.coef * torch.addmm(self.bias, input.F, self.kernel).sin())


class MinkowskiLinear(nn.Module):
    """Holds an `nn.Linear` as its child `linear`."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)

    def forward(self, input: FeatureRows) -> FeatureRows:
        """Apply it to the features."""
        return input._like(self.linear(input.F))


class MinkowskiBatchNorm(nn.Module, RowWise):
    """Holds an `nn.BatchNorm1d` as its child `bn`."""

    bn: Any

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        self.bn = nn.BatchNorm1d(num_features, eps, momentum, affine, track_running_stats)

    def forward(self, input: FeatureRows) -> FeatureRows:
        """Apply it to the features."""
        return input._like(apply_to_rows(self.bn, input.F))

    def _plain_layer(self) -> tuple[Any, Callable[..., Any]]:
        return self.bn, type(self.bn).forward


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    """Holds an `nn.SyncBatchNorm` as its child `bn`."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
    ) -> None:
        nn.Module.__init__(self)
        self.bn = nn.SyncBatchNorm(
            num_features, eps, momentum, affine, track_running_stats, process_group
        )

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Replace each `MinkowskiBatchNorm`, keeping its parameters and statistics."""
        if isinstance(module, MinkowskiBatchNorm):
            synced = cls(module.bn.num_features).train(module.training)
            synced.bn = torch.nn.SyncBatchNorm.convert_sync_batchnorm(module.bn, process_group)
            return synced
        for name, child in module.named_children():
            module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return module
