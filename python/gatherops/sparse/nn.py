"""Modules that take and give a `SparseTensor`.

Arguments follow `torch.nn`. A convolution's state is `weight [*kernel_size, Cin / groups, Cout]`
and `bias`. Layers on the same sites share their kernel maps by themselves.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from gatherops._ops.sparse.conv import inputs_of_group, reset_uniform
from gatherops._ops.sparse.kernel_map import KernelMap, PerAxis, kernel_sizes, per_axis
from gatherops._ops.sparse.pool import avg_pool, max_pool
from gatherops.sparse._foldable import Chain, Foldable
from gatherops.sparse._sites import Sites
from gatherops.sparse._tensor import SparseTensor, apply_to_rows, on_sites

__all__ = [
    "AvgPool2d",
    "AvgPool3d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "InverseConv2d",
    "InverseConv3d",
    "MaxPool2d",
    "MaxPool3d",
    "Module",
    "Sequential",
    "SubMConv2d",
    "SubMConv3d",
]


class Module(torch.nn.Module):
    """Derive from this to make `Sequential` hand a module the whole `SparseTensor`."""


class Sequential(torch.nn.Sequential, Module, Chain):
    """Runs modules in turn. A plain one, such as `BatchNorm1d`, gets just the features."""

    def forward(self, input: Any) -> Any:
        """Apply each module."""
        for module in self:
            if isinstance(input, SparseTensor) and not isinstance(module, Module):
                input = on_sites(apply_to_rows(module, input.features), input._sites)
            else:
                input = module(input)
        return input


class _Windowed(Module):
    """A layer that has a kernel map."""

    _axes: ClassVar[int]

    def __init__(self, **window: PerAxis) -> None:
        super().__init__()
        self._window_names = tuple(window)
        kind = type(self).__name__
        self.kernel_size = kernel_sizes(kind, window.pop("kernel_size"), self._axes)
        for name, value in window.items():
            setattr(self, name, per_axis(kind, name, value, self._axes))

    def _window(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._window_names}

    def _step(self, sites: Sites) -> tuple[KernelMap, Sites]:
        """The map, and the sites that it leads to."""
        kmap = sites.map(**self._window())
        return kmap, sites.after(kmap)

    def _compute(self, features: Tensor, kmap: KernelMap) -> Tensor:
        raise NotImplementedError

    def forward(self, input: SparseTensor) -> SparseTensor:
        """Apply the layer."""
        name = type(self).__name__
        if not isinstance(input, SparseTensor):
            raise TypeError(f"{name}: input must be a SparseTensor, got {type(input).__name__}")
        if len(input.spatial_shape) != self._axes:
            raise ValueError(
                f"{name}: input must have {self._axes} spatial axes, got {input.spatial_shape}"
            )
        kmap, sites = self._step(input._sites)
        return on_sites(self._compute(input.features, kmap), sites)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._window().items())


class _Weighted(Foldable, _Windowed):
    groups = 1  # For pickles of format version 1.

    def __init__(
        self, channels: tuple[int, int, int], bias: bool, device: Any, dtype: Any, **window: PerAxis
    ) -> None:
        super().__init__(**window)
        self.in_channels, self.out_channels, self.groups = channels
        shape = (
            *self.kernel_size,
            inputs_of_group(type(self).__name__, *channels),
            self.out_channels,
        )
        weight = torch.empty(shape, device=device, dtype=dtype)
        self.weight = torch.nn.Parameter(weight)
        self.register_parameter(
            "bias", torch.nn.Parameter(weight.new_empty(self.out_channels)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the parameters as `torch.nn.Conv3d` does."""
        reset_uniform(math.prod(self.weight.shape[:-1]), self.weight, self.bias)

    def extra_repr(self) -> str:
        no_bias = ", bias=False" if self.bias is None else ""
        relu = ", with ReLU" if self._activation else ""
        groups = f", groups={self.groups}" if self.groups != 1 else ""
        channels = f"{self.in_channels}, {self.out_channels}"
        return f"{channels}, {super().extra_repr()}{groups}{no_bias}{relu}"


class _SubMConv(_Weighted):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        *,
        dilation: PerAxis = 1,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        groups: int = 1,
    ) -> None:
        window = {"kernel_size": kernel_size, "dilation": dilation}
        super().__init__((in_channels, out_channels, groups), bias, device, dtype, **window)

    def _step(self, sites: Sites) -> tuple[KernelMap, Sites]:
        return sites.map(**self._window(), submanifold=True), sites


class _Conv(_Weighted):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        *,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        groups: int = 1,
    ) -> None:
        window = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
        super().__init__(
            (in_channels, out_channels, groups), bias, device, dtype, **window, dilation=dilation
        )


class _ConvTranspose(_Weighted):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        *,
        dilation: PerAxis = 1,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        groups: int = 1,
    ) -> None:
        window = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
        window |= {"output_padding": output_padding, "dilation": dilation}
        super().__init__((in_channels, out_channels, groups), bias, device, dtype, **window)

    def _step(self, sites: Sites) -> tuple[KernelMap, Sites]:
        kmap = sites.map(**self._window(), transposed=True)
        return kmap, sites.after(kmap)


class _InverseConv(_Weighted):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        *,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        groups: int = 1,
    ) -> None:
        super().__init__(
            (in_channels, out_channels, groups), bias, device, dtype, kernel_size=kernel_size
        )

    def _step(self, sites: Sites) -> tuple[KernelMap, Sites]:
        earlier, kmap = sites.before(type(self).__name__, self.kernel_size)
        return kmap.inverse(), earlier


class _Pool(_Windowed):
    _function: ClassVar[Callable[[Tensor, KernelMap], Tensor]]

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
    ) -> None:
        stride = kernel_size if stride is None else stride
        super().__init__(kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation)

    def _compute(self, features: Tensor, kmap: KernelMap) -> Tensor:
        return type(self)._function(features, kmap)


class SubMConv2d(_SubMConv):
    """A submanifold convolution: its outputs lie on its inputs' sites. The kernel is odd."""

    _axes = 2


class SubMConv3d(_SubMConv):
    """A submanifold convolution: its outputs lie on its inputs' sites. The kernel is odd."""

    _axes = 3


class Conv2d(_Conv):
    """A convolution with an output wherever an input lies in the window."""

    _axes = 2


class Conv3d(_Conv):
    """A convolution with an output wherever an input lies in the window."""

    _axes = 3


class ConvTranspose2d(_ConvTranspose):
    """A transposed convolution with an output at every site that an input reaches."""

    _axes = 2


class ConvTranspose3d(_ConvTranspose):
    """A transposed convolution with an output at every site that an input reaches."""

    _axes = 3


class InverseConv2d(_InverseConv):
    """Restores the sites from before the matching strided layer."""

    _axes = 2


class InverseConv3d(_InverseConv):
    """Restores the sites from before the matching strided layer."""

    _axes = 3


class MaxPool2d(_Pool):
    """The largest of the inputs present in each window."""

    _axes = 2
    _function = max_pool


class MaxPool3d(_Pool):
    """The largest of the inputs present in each window."""

    _axes = 3
    _function = max_pool


class AvgPool2d(_Pool):
    """The mean of the inputs present in each window."""

    _axes = 2
    _function = avg_pool


class AvgPool3d(_Pool):
    """The mean of the inputs present in each window."""

    _axes = 3
    _function = avg_pool
