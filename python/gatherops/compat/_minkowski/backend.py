"""gatherops in place of `MinkowskiEngineBackend._C`: its enums, its key and its quantizers."""

from typing import Any

from gatherops.compat._minkowski.environment import is_cuda_available
from gatherops.compat._minkowski.kernels import (
    BroadcastMode,
    ConvolutionMode,
    CoordinateMapType,
    GPUMemoryAllocatorType,
    MinkowskiAlgorithm,
    PoolingMode,
    RegionType,
)
from gatherops.compat._minkowski.manager import CoordinateMapKey
from gatherops.compat._minkowski.utils import sparse_quantize

__all__ = [
    "BroadcastMode",
    "ConvolutionMode",
    "CoordinateMapKey",
    "CoordinateMapType",
    "GPUMemoryAllocatorType",
    "MinkowskiAlgorithm",
    "PoolingMode",
    "RegionType",
    "is_cuda_available",
    "quantize_label_np",
    "quantize_label_th",
    "quantize_np",
    "quantize_th",
]
SERVES_ANY_NAME = True


def quantize_th(coords: Any) -> Any:
    """The first row of each distinct coordinate, and each row's place among those."""
    return sparse_quantize(coords, return_inverse=True, return_maps_only=True)


def quantize_np(coords: Any) -> list[Any]:
    """The same for NumPy."""
    return [rows.numpy() for rows in quantize_th(coords)]


def quantize_label_th(coords: Any, labels: Any, ignore_label: int) -> tuple[Any, Any, Any]:
    """The same, and each cell's label."""
    _, agreed, first_rows, inverse = sparse_quantize(coords, None, labels, ignore_label, True, True)
    return first_rows, inverse, agreed


quantize_label_np = quantize_label_th
