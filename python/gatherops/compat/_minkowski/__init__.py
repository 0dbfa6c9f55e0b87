"""gatherops in place of MinkowskiEngine 0.5.4."""

# ruff: noqa: F401
from gatherops import _C
from gatherops.compat._minkowski.base import (
    clear_global_coordinate_manager,
    global_coordinate_manager,
    set_global_coordinate_manager,
    set_sparse_tensor_operation_mode,
    sparse_tensor_operation_mode,
)
from gatherops.compat._minkowski.kernels import (
    ConvolutionMode,
    CoordinateMapType,
    GPUMemoryAllocatorType,
    KernelGenerator,
    MinkowskiAlgorithm,
    PoolingMode,
    RegionType,
    SparseTensorOperationMode,
    SparseTensorQuantizationMode,
)
from gatherops.compat._minkowski.manager import CoordinateManager, CoordinateMapKey
from gatherops.compat._minkowski.ops import (
    MinkowskiInterpolation,
    MinkowskiNetwork,
    MinkowskiPruning,
    MinkowskiStackCat,
    MinkowskiStackSum,
    MinkowskiToDenseTensor,
    MinkowskiToFeature,
    MinkowskiToSparseTensor,
    MinkowskiUnion,
    cat,
    dense_coordinates,
    mean,
    sum,
    to_sparse,
    to_sparse_all,
)
from gatherops.compat._minkowski.rowwise import (
    NONLINEARITIES,
    MinkowskiBatchNorm,
    MinkowskiLinear,
    MinkowskiNonlinearityBase,
    MinkowskiSyncBatchNorm,
)
from gatherops.compat._minkowski.samples import (
    MinkowskiBroadcast,
    MinkowskiBroadcastAddition,
    MinkowskiBroadcastConcatenation,
    MinkowskiBroadcastMultiplication,
    MinkowskiGlobalAvgPooling,
    MinkowskiGlobalMaxPooling,
    MinkowskiGlobalPooling,
    MinkowskiGlobalSumPooling,
    MinkowskiInstanceNorm,
)
from gatherops.compat._minkowski.tensors import SparseTensor, TensorField
from gatherops.compat._minkowski.windowed import (
    MinkowskiAvgPooling,
    MinkowskiChannelwiseConvolution,
    MinkowskiConvolution,
    MinkowskiConvolutionBase,
    MinkowskiConvolutionTranspose,
    MinkowskiGenerativeConvolutionTranspose,
    MinkowskiMaxPooling,
    MinkowskiModuleBase,
    MinkowskiPoolingTranspose,
    MinkowskiSumPooling,
)

__version__ = "0.5.4"


def is_cuda_available() -> bool:
    """Whether tensors may be on a GPU."""
    return not _C.cuda_refusal()


globals().update(NONLINEARITIES)
__all__ = ["__version__"]
__all__ += [name for name, member in globals().items() if name[0] != "_" and callable(member)]
