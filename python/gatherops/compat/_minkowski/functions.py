"""MinkowskiEngine's autograd functions, on bare features and keys.

Each is only called like one: our operators bring their own gradients. An output key may be unset,
and is then set.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gatherops import sparse
from gatherops._torch import checks
from gatherops.compat._minkowski.kernels import BroadcastMode, KernelGenerator, PoolingMode
from gatherops.compat._minkowski.manager import CoordinateManager, CoordinateMapKey
from gatherops.compat._minkowski.ops import MinkowskiInterpolation, MinkowskiPruning
from gatherops.compat._minkowski.samples import MinkowskiBroadcast, MinkowskiGlobalPooling
from gatherops.compat._minkowski.tensors import SparseTensor, TensorField
from gatherops.compat._shared.sample_norm import normalised
from gatherops.compat._shared.tap_conv import convolve

Key = CoordinateMapKey
_POOLS = {"SUM": sparse.sum_pool, "AVG": sparse.avg_pool, "MAX": sparse.max_pool}


def _tensor(features: Tensor, key: Key, manager: CoordinateManager) -> SparseTensor:
    return SparseTensor(features, coordinate_map_key=key, coordinate_manager=manager)


def _features_under(key: Key | None, result: SparseTensor) -> Tensor:
    if key is not None:
        key._become(result.coordinate_map_key)
    return result.F


def _map(
    generator: KernelGenerator,
    in_key: Key,
    out_key: Key | None,
    manager: CoordinateManager,
    transposed: bool,
    pooling: bool,
) -> sparse.KernelMap:
    out_key = Key(in_key.get_coordinate_size()) if out_key is None else out_key
    if not out_key.is_key_set():
        out_key._become(manager._output_key(in_key, generator, transposed))
    return manager._map(in_key, out_key, generator, transposed, pooling)


def _convolution(transposed: bool) -> Callable[..., Tensor]:
    def apply(
        features: Tensor,
        kernel: Tensor,
        generator: KernelGenerator,
        convolution_mode: Any,
        *keys_and_manager: Any,
    ) -> Tensor:
        in_key, out_key, manager = keys_and_manager
        kmap = _map(generator, in_key, out_key, manager, transposed, pooling=False)
        return convolve(features, kernel, kmap, None)

    return apply


def _local_pooling(transposed: bool) -> Callable[..., Tensor]:
    def apply(
        features: Tensor, mode: PoolingMode, generator: KernelGenerator, *keys_and_manager: Any
    ) -> Tensor:
        in_key, out_key, manager = keys_and_manager
        kmap = _map(generator, in_key, out_key, manager, transposed, pooling=True)
        return _POOLS["SUM" if transposed else mode.name.split("_")[1]](features, kmap)

    return apply


def _global_pooling(
    features: Tensor, mode: PoolingMode, key: Key, out_key: Key | None, manager: CoordinateManager
) -> Tensor:
    # A field and its sites may have equal keys, so only the object tells them apart.
    is_field = key not in manager._sites or any(key is own for own in manager._fields)
    rows = (TensorField if is_field else SparseTensor)(features, None, 1, key, manager)
    return _features_under(out_key, MinkowskiGlobalPooling(mode)(rows))


def _direct_max_pooling(
    in_map: Tensor, out_map: Tensor, in_feat: Tensor, out_nrows: int, is_sorted: bool = False
) -> Tensor:
    return sparse.scatter(sparse.gather(in_feat, in_map), out_map, num_rows=out_nrows, reduce="max")


def _broadcast(
    features: Tensor,
    pooled: Tensor,
    mode: BroadcastMode,
    key: Key,
    pooled_key: Key,
    manager: CoordinateManager,
) -> Tensor:
    both = _tensor(features, key, manager), _tensor(pooled, pooled_key, manager)
    combine = torch.add if mode is BroadcastMode.ELEMENTWISE_ADDITON else torch.mul
    return combine(features, MinkowskiBroadcast()(*both).F)


def _instance_norm(
    features: Tensor, key: Key, pooled_key: Key | None, manager: CoordinateManager, mode: Any = None
) -> Tensor:
    if pooled_key is not None:
        pooled_key._become(manager.origin())
    samples = manager._samples_of(manager._get(key).coords), manager.size(manager.origin())
    return normalised(features, *samples, groups=features.shape[1], eps=1e-8).to(features.dtype)


def _pruning(
    features: Tensor, mask: Tensor, key: Key, out_key: Key | None, manager: CoordinateManager
) -> Tensor:
    return _features_under(out_key, MinkowskiPruning()(_tensor(features, key, manager), mask))


def _union(keys: Sequence[Key], out_key: Key, manager: CoordinateManager, *features: Tensor) -> Any:
    rows = torch.cat([pairs[1] for pairs in manager.union_map(keys, out_key)])
    return sparse.scatter(torch.cat(features), rows, num_rows=manager.size(out_key))


def _interpolation(features: Tensor, points: Tensor, key: Key, manager: CoordinateManager) -> Any:
    layer = MinkowskiInterpolation(return_kernel_map=True, return_weights=True)
    samples, pairs, weights = layer(_tensor(features, key, manager), points)
    return samples, *pairs, weights


def _terms(name: str, cols: Tensor, size: Sequence[int], mat: Tensor) -> Tensor:
    checks.require_tensors(name, mat=mat)
    if mat.dim() != 2 or mat.shape[0] != size[1]:
        raise ValueError(f"{name}: mat must have shape [{size[1]}, C], got {list(mat.shape)}")
    return sparse.gather(mat, cols.long())


def spmm(
    rows: Tensor,
    cols: Tensor,
    vals: Tensor,
    size: Sequence[int],
    mat: Tensor,
    is_sorted: bool = False,
    cuda_spmm_alg: int = 1,
) -> Tensor:
    """A sparse matrix of that size, with `vals` at (rows, cols), times `mat`."""
    return sparse.scatter(
        _terms("spmm", cols, size, mat), rows.long(), vals.flatten(), num_rows=size[0]
    )


def _spmm(rows: Tensor, cols: Tensor, vals: Tensor, size: Any, mat: Tensor, *_: int) -> Tensor:
    return spmm(rows, cols, vals.detach(), size, mat)


def _spmm_average(rows: Tensor, cols: Tensor, size: Any, mat: Tensor, *_: int) -> Tensor:
    return sparse.scatter(
        _terms("spmm", cols, size, mat), rows.long(), num_rows=size[0], reduce="mean"
    )


def _as_function(name: str, apply: Any) -> type:
    return type(name, (), {"apply": staticmethod(apply), "__module__": __name__})


FUNCTIONS = {
    f"Minkowski{name}Function": _as_function(f"Minkowski{name}Function", apply)
    for name, apply in {
        "Broadcast": _broadcast,
        "Convolution": _convolution(transposed=False),
        "ConvolutionTranspose": _convolution(transposed=True),
        "DirectMaxPooling": _direct_max_pooling,
        "GlobalPooling": _global_pooling,
        "InstanceNorm": _instance_norm,
        "Interpolation": _interpolation,
        "LocalPooling": _local_pooling(transposed=False),
        "LocalPoolingTranspose": _local_pooling(transposed=True),
        "Pruning": _pruning,
        "SPMM": _spmm,
        "SPMMAverage": _spmm_average,
        "Union": _union,
    }.items()
}
globals().update(FUNCTIONS)  # Where pickle looks for them.
