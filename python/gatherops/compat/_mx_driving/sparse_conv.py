"""The sparse convolutions of `mx_driving`."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from gatherops._ops.sparse.conv import reset_uniform
from gatherops._ops.sparse.kernel_map import PerAxis
from gatherops.compat._shared.keyed_layers import KeyedConvolution, SparseModule, SparseSequential
from gatherops.compat._shared.keyed_tensor import SparseConvTensor

__all__ = [
    "SparseConv3d",
    "SparseConvTensor",
    "SparseConvolution",
    "SparseInverseConv3d",
    "SparseModule",
    "SparseSequential",
    "SubMConv3d",
]


class SparseConvolution(KeyedConvolution):
    """The base of every convolution. Its weight is `[*kernel_size, Cin, Cout]`, in either mode."""

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: PerAxis = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: Any = None,
        fused_bn: bool = False,
        mode: str = "mmcv",
    ) -> None:
        if mode not in ("mmcv", "spconv"):
            raise ValueError(
                f"{type(self).__name__}: mode must be 'mmcv' or 'spconv', got {mode!r}"
            )
        kind: dict[str, Any] = {"subm": subm, "transposed": transposed, "inverse": inverse}
        super().__init__(
            ndim,
            kernel_size,
            stride,
            padding,
            dilation,
            indice_key,
            output_padding=output_padding,
            **kind,
        )
        self.mode = mode
        self._spreads_taps = False  # The SDK never hands the dilation to its kernels.
        self._add_parameters((in_channels, out_channels), groups, bias)

    def reset_parameters(self) -> None:
        """In its default mode, the SDK takes the weight's fan from all axes but the first."""
        taps_and_inputs = math.prod(self.weight.shape[:-1])
        fan = taps_and_inputs if self.mode == "spconv" else math.prod(self.weight.shape[1:])
        reset_uniform(fan, self.weight)
        reset_uniform(taps_and_inputs, self.bias)

    def _conv_parameters(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        """As in the SDK, they take the features' dtype."""
        autocasting = not features.is_meta and torch.is_autocast_enabled(features.device.type)
        if autocasting or not features.is_floating_point():
            return self.weight, self.bias
        dtype = features.dtype
        return self.weight.to(dtype), None if self.bias is None else self.bias.to(dtype)


class _Convolution(SparseConvolution):
    _kind: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Any = None,
        mode: str = "mmcv",
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation
        super().__init__(3, *sizes, groups, bias, indice_key=indice_key, mode=mode, **self._kind)


class SparseConv3d(_Convolution):
    """A convolution with an output wherever an input lies in the window."""


class SubMConv3d(_Convolution):
    """A convolution whose outputs lie on its inputs' sites."""

    _kind: ClassVar = {"subm": True}


class SparseInverseConv3d(_Convolution):
    """Goes back to the input rows of the layer with the same `indice_key`."""

    _kind: ClassVar = {"inverse": True}
