"""Our ops as the nodes of plugins/onnxruntime. Each function takes its op's arguments."""

from functools import partial
from typing import Any

import torch

from gatherops.onnx._nodes import float64s, int64s, level_tables, node

DOMAIN = "gatherops"
_node = partial(node, DOMAIN)
_WINDOW = (
    "kernel_size", "stride", "padding", "dilation", "output_padding", "submanifold", "transposed",
)  # fmt: skip


def _deform_attn(*inputs: Any) -> Any:
    *tensors, counts, discrete = inputs
    given = *tensors[:3], *level_tables(*tensors[3:])
    return _node("DeformAttn", given, points_per_level=counts, discrete=discrete)


def _fused_deform_attn(*inputs: Any) -> Any:
    *tensors, counts, box_scale = inputs
    given = *tensors[:4], float64s([box_scale]), *level_tables(*tensors[4:])
    return _node("FusedDeformAttn", given, points_per_level=counts)


def _kernel_map(coords: Any, shape: Any, *settings: Any) -> Any:
    window = dict(zip((*_WINDOW, "keep_repeats"), settings, strict=False))
    return _node("KernelMap", (coords, int64s(shape)), 7, **window)


def _kernel_map_onto(coords: Any, shape: Any, *settings: Any) -> Any:
    window = dict(zip(_WINDOW, settings, strict=False))
    return _node("KernelMap", (coords, int64s(shape), *settings[len(window) :]), 7, **window)


def _map_from_pairs(*inputs: Any) -> Any:
    *lists, num_in, num_out, kernel_size = inputs
    return _node("MapFromPairs", (*lists, int64s([num_in, num_out])), 7, kernel_size=kernel_size)


def _conv(features: Any, weight: Any, bias: Any, *kmap: Any) -> Any:
    return _fused_conv(features, weight, bias, None, False, *kmap)


def _fused_conv(features: Any, weight: Any, bias: Any, residual: Any, *rest: Any) -> Any:
    relu, *kmap = rest
    groups = max(features.shape[1] // max(weight.shape[-2], 1), 1)
    return _node("SparseConv", (features, weight, *kmap, bias, residual), relu=relu, groups=groups)


def _pool(features: Any, maximum: bool, *kmap: Any) -> Any:
    return _node("SparsePool", (features, *kmap), maximum=maximum)


def _voxelize(points: Any, sizes: Any, bounds: Any, max_points: Any, max_voxels: Any) -> Any:
    given = points, float64s(sizes), float64s(bounds)
    return _node("Voxelize", given, 4, max_points=max_points, max_voxels=max_voxels)


_OPS = torch.ops.gatherops
TRANSLATIONS = {
    _OPS.deform_attn.default: _deform_attn,
    _OPS.fused_deform_attn.default: _fused_deform_attn,
    _OPS.sparse_kernel_map.default: _kernel_map,
    _OPS.sparse_kernel_map_onto.default: _kernel_map_onto,
    _OPS.sparse_map_from_pairs.default: _map_from_pairs,
    _OPS.sparse_conv.default: _conv,
    _OPS.sparse_conv_fused.default: _fused_conv,
    _OPS.sparse_pool.default: _pool,
    _OPS.voxelize.default: _voxelize,
}
