"""MinkowskiEngine's enums, and its description of a kernel."""

import enum
import math
from typing import Any

from torch import Tensor

from gatherops._ops.sparse.kernel_map import PerAxis, kernel_sizes, per_axis
from gatherops.compat._shared.strided_sites import Ints, Window


class RegionType(enum.Enum):
    """The shape of a kernel."""

    HYPER_CUBE = 0
    HYPER_CROSS = 1
    CUSTOM = 2


class SparseTensorQuantizationMode(enum.Enum):
    """How the features of repeated coordinates are merged."""

    RANDOM_SUBSAMPLE = 0
    UNWEIGHTED_AVERAGE = 1
    UNWEIGHTED_SUM = 2
    NO_QUANTIZATION = 3
    MAX_POOL = 4
    SPLAT_LINEAR_INTERPOLATION = 5


class SparseTensorOperationMode(enum.Enum):
    """Whether tensors that are given no coordinate manager share one."""

    SEPARATE_COORDINATE_MANAGER = 0
    SHARE_COORDINATE_MANAGER = 1


# These choose among MinkowskiEngine's kernels and allocators, and change nothing here.
MinkowskiAlgorithm = enum.Enum(
    "MinkowskiAlgorithm", "DEFAULT MEMORY_EFFICIENT SPEED_OPTIMIZED", start=0
)
ConvolutionMode = enum.Enum("ConvolutionMode", "DEFAULT DIRECT_GEMM COPY_GEMM", start=0)
CoordinateMapType = enum.Enum("CoordinateMapType", "CPU CUDA", start=0)
GPUMemoryAllocatorType = enum.Enum("GPUMemoryAllocatorType", "PYTORCH CUDA", start=0)


PoolingMode = enum.Enum(  # type: ignore[misc]
    "PoolingMode",
    [
        f"GLOBAL_{reduction}_POOLING_{way}"
        for way in ("DEFAULT", "KERNEL", "PYTORCH_INDEX")
        for reduction in ("SUM", "AVG", "MAX")
    ],
    start=3,
)


def positive_per_axis(owner: str, name: str, value: PerAxis, axes: int) -> Ints:
    """One positive integer for each axis."""
    values = per_axis(owner, name, value, axes)
    if min(values) < 1:
        raise ValueError(f"{owner}: {name} must be positive, got {value!r}")
    return values


class KernelGenerator:
    """A kernel's size, stride, dilation and shape."""

    def __init__(
        self,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        is_transpose: bool = False,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offsets: Tensor | None = None,
        expand_coordinates: bool = False,
        axis_types: Any = None,
        dimension: int | None = -1,
    ) -> None:
        name = "KernelGenerator"
        if dimension is None or not 1 <= dimension <= 4:
            raise ValueError(f"{name}: dimension must be from 1 to 4, got {dimension}")
        if not isinstance(region_type, RegionType):
            raise TypeError(f"{name}: region_type must be a RegionType, got {region_type!r}")
        if region_type is RegionType.CUSTOM:
            raise NotImplementedError(f"{name}: RegionType.CUSTOM is not supported")
        if region_offsets is not None and len(region_offsets):
            raise NotImplementedError(f"{name}: region_offsets are not supported")
        if axis_types is not None:
            raise NotImplementedError(f"{name}: axis_types are not supported")
        sizes = positive_per_axis(name, "kernel_size", kernel_size, dimension)
        self.kernel_size = list(kernel_sizes(name, sizes, dimension))
        self.kernel_stride = list(positive_per_axis(name, "stride", stride, dimension))
        self.kernel_dilation = list(positive_per_axis(name, "dilation", dilation, dimension))
        self.region_type, self.region_offsets, self.axis_types = (
            region_type,
            region_offsets,
            axis_types,
        )
        self.expand_coordinates, self.dimension = expand_coordinates, dimension
        self.kernel_volume = math.prod(sizes)
        if region_type is RegionType.HYPER_CROSS:
            if not all(size % 2 for size in sizes):
                raise ValueError(
                    f"{name}: kernel_size must be odd for a cross, got {self.kernel_size}"
                )
            self.kernel_volume = 1 + sum(sizes) - dimension

    def _window(self, tensor_stride: Ints, pooling: bool = False) -> Window:
        size = tuple(self.kernel_size)
        if pooling and self.kernel_size == self.kernel_stride:
            return Window(size, (0,) * len(size), tensor_stride)
        step = tuple(d * t for d, t in zip(self.kernel_dilation, tensor_stride, strict=True))
        first = tuple(-(k // 2) * d if k % 2 else 0 for k, d in zip(size, step, strict=True))
        if self.region_type is RegionType.HYPER_CUBE:
            return Window(size, first, step)
        arms = (
            tuple(i * step[axis] * (other == axis) for other in range(len(size)))
            for axis, k in enumerate(size)
            for i in (*range(1, k // 2 + 1), *range(-(k // 2), 0))
        )
        return Window(size, first, step, ((0,) * len(size), *arms))

    def __repr__(self) -> str:
        return (
            f"KernelGenerator(kernel_size={self.kernel_size}, kernel_stride={self.kernel_stride}, "
            f"kernel_dilation={self.kernel_dilation}, region_type={self.region_type})"
        )
