"""MinkowskiEngine's enums, and its description of a kernel."""

import enum
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gatherops._ops.sparse.kernel_map import MAX_AXES, PerAxis, kernel_sizes, per_axis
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
    ["LOCAL_SUM_POOLING", "LOCAL_AVG_POOLING", "LOCAL_MAX_POOLING"]
    + [
        f"GLOBAL_{reduction}_POOLING_{way}"
        for way in ("DEFAULT", "KERNEL", "PYTORCH_INDEX")
        for reduction in ("SUM", "AVG", "MAX")
    ],
    start=0,
)
# So it is spelt.
BroadcastMode = enum.Enum(
    "BroadcastMode", "ELEMENTWISE_ADDITON ELEMENTWISE_MULTIPLICATION", start=0
)


def convert_to_int_list(arg: PerAxis, dimension: int) -> list[int]:
    """One integer for each axis."""
    return list(per_axis("convert_to_int_list", "arg", arg, dimension))


def convert_to_int_tensor(arg: PerAxis, dimension: int) -> Tensor:
    """The same, as int32."""
    return torch.tensor(convert_to_int_list(arg, dimension), dtype=torch.int32)


def positive_per_axis(owner: str, name: str, value: PerAxis, axes: int) -> Ints:
    """One positive integer for each axis."""
    values = per_axis(owner, name, value, axes)
    if min(values) < 1:
        raise ValueError(f"{owner}: {name} must be positive, got {value!r}")
    return values


def _common_steps(offsets: tuple[Ints, ...], tensor_stride: Ints) -> Ints:
    return tuple(map(math.gcd, tensor_stride, *offsets))


def _hybrid_offsets(size: Ints, step: Ints, axis_types: Any) -> tuple[Ints, ...]:
    """The centre. Each cube's axis then extends all offsets so far, and each cross's the centre."""
    offsets = [(0,) * len(size)]
    for shape in (RegionType.HYPER_CUBE, RegionType.HYPER_CROSS):
        for axis in (axis for axis, kind in enumerate(axis_types) if kind is shape):
            moves = [(i - (size[axis] - 1) // 2) * step[axis] for i in range(size[axis])]
            starts = offsets if shape is RegionType.HYPER_CUBE else offsets[:1]
            offsets += [(*x[:axis], move, *x[axis + 1 :]) for x in starts for move in moves if move]
    return tuple(offsets)


class KernelRegion(NamedTuple):
    """A kernel's settings."""

    kernel_size: Any
    kernel_stride: Any
    kernel_dilation: Any
    region_type: RegionType
    offset: Any
    D: int


class KernelGenerator:
    """A kernel's size, stride, dilation and shape.

    `region_offsets` of a custom region are in the coordinates' units, whatever the tensor stride.
    `axis_types` make it a cube along some axes, with a cross along the others.
    """

    _offsets: tuple[Ints, ...] = ()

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
        if dimension is None or not 1 <= dimension <= MAX_AXES:
            raise ValueError(f"{name}: dimension must be from 1 to {MAX_AXES}, got {dimension}")
        if not isinstance(region_type, RegionType):
            raise TypeError(f"{name}: region_type must be a RegionType, got {region_type!r}")
        is_custom = region_type is RegionType.CUSTOM and axis_types is None
        if is_custom != (region_offsets is not None and len(region_offsets) > 0):
            raise ValueError(f"{name}: region_offsets must be given just for RegionType.CUSTOM")
        if region_offsets is not None and is_custom:
            rows = torch.as_tensor(region_offsets)
            self._offsets = tuple(per_axis(name, "an offset", x, dimension) for x in rows.tolist())
            kernel_size = 1 if isinstance(kernel_size, int) and kernel_size == -1 else kernel_size
        shapes = {RegionType.HYPER_CUBE, RegionType.HYPER_CROSS}
        if axis_types is not None and (
            len(axis_types) != dimension or not shapes.issuperset(axis_types)
        ):
            raise ValueError(
                f"{name}: axis_types must name a cube or a cross for each axis, got {axis_types}"
            )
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
        if is_custom or axis_types is not None:
            self.kernel_volume = len(self._window((1,) * dimension).listed)
        elif region_type is RegionType.HYPER_CROSS:
            if not all(size % 2 for size in sizes):
                raise ValueError(
                    f"{name}: kernel_size must be odd for a cross, got {self.kernel_size}"
                )
            self.kernel_volume = 1 + sum(sizes) - dimension

    def _window(self, tensor_stride: Ints, pooling: bool = False) -> Window:
        size = tuple(self.kernel_size)
        if self._offsets:
            return Window(
                size, (0,) * len(size), _common_steps(self._offsets, tensor_stride), self._offsets
            )
        if pooling and self.kernel_size == self.kernel_stride:
            return Window(size, (0,) * len(size), tensor_stride)
        step = tuple(d * t for d, t in zip(self.kernel_dilation, tensor_stride, strict=True))
        first = tuple(-(k // 2) * d if k % 2 else 0 for k, d in zip(size, step, strict=True))
        if self.axis_types is not None:
            return Window(size, first, step, _hybrid_offsets(size, step, self.axis_types))
        if self.region_type is RegionType.HYPER_CUBE:
            return Window(size, first, step)
        arms = (
            tuple(i * step[axis] * (other == axis) for other in range(len(size)))
            for axis, k in enumerate(size)
            for i in (*range(1, k // 2 + 1), *range(-(k // 2), 0))
        )
        return Window(size, first, step, ((0,) * len(size), *arms))

    @property
    def requires_strided_coordinates(self) -> bool:
        """Despite its name, MinkowskiEngine's is true for a kernel with no stride."""
        return max(self.kernel_stride) == 1

    def get_kernel(
        self, tensor_stride: PerAxis, is_transpose: bool
    ) -> tuple[RegionType, Tensor, int]:
        """The region's type, its offsets if it is neither a cube nor a cross, and its volume."""
        stride = per_axis("get_kernel", "tensor_stride", tensor_stride, self.dimension)
        if not self._offsets and self.axis_types is None:
            return self.region_type, torch.empty(0, dtype=torch.int32), self.kernel_volume
        if is_transpose:
            stride = tuple(t // s for t, s in zip(stride, self.kernel_stride, strict=True))
        offsets = torch.tensor(self._window(stride).listed, dtype=torch.int32)
        return RegionType.CUSTOM, offsets, self.kernel_volume

    def __repr__(self) -> str:
        return (
            f"KernelGenerator(kernel_size={self.kernel_size}, kernel_stride={self.kernel_stride}, "
            f"kernel_dilation={self.kernel_dilation}, region_type={self.region_type})"
        )


def convert_region_type(
    region_type: RegionType,
    tensor_stride: PerAxis,
    kernel_size: PerAxis,
    up_stride: PerAxis,
    dilation: PerAxis,
    region_offset: Tensor | None,
    axis_types: Any,
    dimension: int,
    center: bool = True,
) -> tuple[RegionType, Tensor, int]:
    """`KernelGenerator.get_kernel`, from its settings."""
    if not center:
        raise NotImplementedError("convert_region_type: center=False is not supported")
    window = kernel_size, up_stride, dilation
    generator = KernelGenerator(
        *window, True, region_type, region_offset, False, axis_types, dimension
    )
    return generator.get_kernel(tensor_stride, True)


def get_kernel_volume(
    region_type: RegionType,
    kernel_size: PerAxis,
    region_offset: Tensor | None,
    axis_types: Any,
    dimension: int,
) -> int:
    """The number of taps."""
    return convert_region_type(
        region_type, 1, kernel_size, 1, 1, region_offset, axis_types, dimension
    )[2]
