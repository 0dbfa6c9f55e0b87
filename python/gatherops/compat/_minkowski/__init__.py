"""gatherops in place of MinkowskiEngine 0.5.4."""

# ruff: noqa: F401
from gatherops.compat._minkowski.base import (
    clear_global_coordinate_manager,
    global_coordinate_manager,
    set_global_coordinate_manager,
    set_sparse_tensor_operation_mode,
    sparse_tensor_operation_mode,
)
from gatherops.compat._minkowski.environment import (
    CoordsManager,
    cuda_version,
    cudart_version,
    get_gpu_memory_info,
    is_cuda_available,
    print_diagnostics,
    set_gpu_allocator,
    set_memory_manager_backend,
)
from gatherops.compat._minkowski.functions import FUNCTIONS, spmm
from gatherops.compat._minkowski.kernels import (
    BroadcastMode,
    ConvolutionMode,
    CoordinateMapType,
    GPUMemoryAllocatorType,
    KernelGenerator,
    KernelRegion,
    MinkowskiAlgorithm,
    PoolingMode,
    RegionType,
    SparseTensorOperationMode,
    SparseTensorQuantizationMode,
    convert_region_type,
    convert_to_int_list,
    convert_to_int_tensor,
    get_kernel_volume,
)
from gatherops.compat._minkowski.manager import CoordinateManager, CoordinateMapKey
from gatherops.compat._minkowski.ops import (
    MinkowskiInterpolation,
    MinkowskiNetwork,
    MinkowskiPruning,
    MinkowskiStackCat,
    MinkowskiStackMean,
    MinkowskiStackSum,
    MinkowskiStackVar,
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
    var,
)
from gatherops.compat._minkowski.rowwise import (
    NONLINEARITIES,
    MinkowskiBatchNorm,
    MinkowskiLinear,
    MinkowskiNonlinearityBase,
    MinkowskiSinusoidal,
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
    MinkowskiStableInstanceNorm,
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

globals().update(FUNCTIONS | NONLINEARITIES)
_sum = sum
__all__ = ["__version__", "_sum"]
__all__ += [name for name, member in globals().items() if name[0] != "_" and callable(member)]
