"""MinkowskiEngine's convolutions and local pools."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from gatherops import sparse
from gatherops._ops.sparse.conv import reset_uniform
from gatherops._ops.sparse.kernel_map import PerAxis
from gatherops.compat._minkowski.kernels import KernelGenerator, PoolingMode
from gatherops.compat._minkowski.manager import CoordinateMapKey
from gatherops.compat._minkowski.tensors import SparseTensor
from gatherops.compat._shared.tap_conv import TapConvolution, convolve

Target = Tensor | CoordinateMapKey | SparseTensor | None


class MinkowskiModuleBase(torch.nn.Module):
    """The base of the layers that work on coordinates."""


def require_sparse(layer: object, input: Any) -> None:
    """Raise unless a layer's input is a `SparseTensor`."""
    if not isinstance(input, SparseTensor):
        raise TypeError(
            f"{type(layer).__name__}: input must be a SparseTensor, got {type(input).__name__}"
        )


class _Windowed(MinkowskiModuleBase):
    is_transpose = False
    _pooling: ClassVar[bool] = False

    def __init__(
        self,
        generator: KernelGenerator | None,
        window: tuple[PerAxis, PerAxis, PerAxis],
        dimension: int | None,
        expand_coordinates: bool = False,
    ) -> None:
        super().__init__()
        self.kernel_generator = generator or KernelGenerator(
            *window, expand_coordinates=expand_coordinates, dimension=dimension
        )
        self.dimension = self.kernel_generator.dimension

    def _compute(self, features: Tensor, kmap: sparse.KernelMap) -> Tensor:
        raise NotImplementedError

    def forward(self, input: SparseTensor, coordinates: Target = None) -> SparseTensor:
        """Apply the layer; with `coordinates`, at those sites."""
        require_sparse(self, input)
        if self.dimension != input.D:
            raise ValueError(
                f"{type(self).__name__}: input must have {self.dimension} spatial axes, "
                f"got {input.D}"
            )
        manager = input.coordinate_manager
        if isinstance(coordinates, SparseTensor):
            input._has_rows_of(type(self).__name__, coordinates)
            key = coordinates.coordinate_map_key
        elif isinstance(coordinates, CoordinateMapKey):
            key = coordinates
        elif coordinates is not None:
            key = manager.insert_and_map(coordinates.to(input.device))[0]
        else:
            key = manager._output_key(input._key, self.kernel_generator, self.is_transpose)
        kmap = manager._map(
            input._key, key, self.kernel_generator, self.is_transpose, self._pooling
        )
        return input._on(key, self._compute(input.F, kmap))

    def extra_repr(self) -> str:
        window = self.kernel_generator
        return (
            f"kernel_size={window.kernel_size}, stride={window.kernel_stride}, "
            f"dilation={window.kernel_dilation}"
        )


class _Weighted(TapConvolution, _Windowed):
    in_channels: int

    def _add_parameters(self, shape: tuple[int, ...], bias: bool) -> None:
        self.kernel = torch.nn.Parameter(torch.empty(shape))
        self.register_parameter(
            "bias", torch.nn.Parameter(torch.empty(1, shape[-1])) if bias else None
        )
        self.reset_parameters(self.is_transpose)

    def reset_parameters(self, is_transpose: bool = False) -> None:
        """Draw the parameters uniformly, by the fan of the inputs or of the outputs."""
        channels = self.out_channels if is_transpose else self.in_channels
        reset_uniform(channels * self.kernel_generator.kernel_volume, self.kernel, self.bias)

    def _compute(self, features: Tensor, kmap: sparse.KernelMap) -> Tensor:
        groups = self.in_channels // (self.kernel.shape[1] if self.kernel.dim() == 3 else 1)
        return convolve(features, self.kernel, kmap, self.bias, self._activation, groups=groups)

    def _scale_and_shift(self, scale: Tensor, shift: Tensor) -> None:
        super()._scale_and_shift(scale, shift[None])

    def extra_repr(self) -> str:
        return f"in={self.in_channels}, out={self.out_channels}, {super().extra_repr()}"


class MinkowskiConvolutionBase(_Weighted):
    """Its kernel is `[K, Cin, Cout]`, or `[Cin, Cout]` for one tap at stride 1."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: Any = None,
        dimension: int | None = None,
    ) -> None:
        super().__init__(
            kernel_generator, (kernel_size, stride, dilation), dimension, expand_coordinates
        )
        generator = self.kernel_generator
        generator.expand_coordinates = expand_coordinates
        self.in_channels, self.out_channels = in_channels, out_channels
        self.convolution_mode = convolution_mode
        self.use_mm = generator.kernel_volume == 1 and max(generator.kernel_stride) == 1
        taps = () if self.use_mm else (generator.kernel_volume,)
        self._add_parameters((*taps, in_channels, out_channels), bias)

    def forward(self, input: SparseTensor, coordinates: Target = None) -> SparseTensor:
        """Apply the layer. A matrix product keeps the input's sites, whatever `coordinates` are."""
        if not self.use_mm:
            return super().forward(input, coordinates)
        require_sparse(self, input)
        return input._on(
            input._key, convolve(input.F, self.kernel, None, self.bias, self._activation)
        )


class MinkowskiConvolution(MinkowskiConvolutionBase):
    """A convolution. Its sites are its input's, rounded down to the new tensor stride."""


class MinkowskiConvolutionTranspose(MinkowskiConvolutionBase):
    """Goes back to the finer sites that the manager holds, or else to all that it reaches."""

    is_transpose = True


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolutionBase):
    """A transposed convolution to all the sites that it reaches."""

    is_transpose = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: Any = None,
        dimension: int | None = None,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, dilation
        super().__init__(*sizes, bias, kernel_generator, True, convolution_mode, dimension)


class MinkowskiChannelwiseConvolution(_Weighted):
    """A depthwise convolution. Its kernel is `[K, C]`."""

    def __init__(
        self,
        in_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: int = -1,
    ) -> None:
        super().__init__(kernel_generator, (kernel_size, stride, dilation), dimension)
        self.in_channels = self.out_channels = in_channels
        self._add_parameters((self.kernel_generator.kernel_volume, in_channels), bias)


class _Pool(_Windowed):
    _pooling = True
    pooling_mode: ClassVar[PoolingMode]
    _function: ClassVar[Callable[[Tensor, sparse.KernelMap], Tensor]]

    def __init__(
        self,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
    ) -> None:
        super().__init__(kernel_generator, (kernel_size, stride, dilation), dimension)

    def _compute(self, features: Tensor, kmap: sparse.KernelMap) -> Tensor:
        return type(self)._function(features, kmap)


class MinkowskiMaxPooling(_Pool):
    """The largest of the inputs present in each window."""

    _function, pooling_mode = sparse.max_pool, PoolingMode["LOCAL_MAX_POOLING"]


class MinkowskiAvgPooling(_Pool):
    """The mean of the inputs present in each window."""

    _function, pooling_mode = sparse.avg_pool, PoolingMode["LOCAL_AVG_POOLING"]


class MinkowskiSumPooling(_Pool):
    """The sum of the inputs present in each window."""

    _function, pooling_mode = sparse.sum_pool, PoolingMode["LOCAL_SUM_POOLING"]


class MinkowskiPoolingTranspose(_Pool):
    """Gives each finer site the sum of the inputs whose windows hold it."""

    is_transpose = True
    _function, pooling_mode = sparse.sum_pool, PoolingMode["LOCAL_AVG_POOLING"]

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis,
        dilation: PerAxis = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: int | None = None,
    ) -> None:
        window = kernel_size, stride, dilation
        _Windowed.__init__(self, kernel_generator, window, dimension, expand_coordinates)
