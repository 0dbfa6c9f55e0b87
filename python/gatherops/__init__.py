"""Fast gather-bound operators for PyTorch."""

from gatherops import _C, boxes, compat, lidar, onnx, points, sparse
from gatherops._devices import cpu_backend, cuda_refusal, synchronize
from gatherops._ops import append_plan  # noqa: F401 (exported programs name its op)
from gatherops._ops.attention.functions import attention, paged_attention, varlen_attention
from gatherops._ops.attention.merge import merge_attention
from gatherops._ops.deform_attn.fused import fused_deform_attn
from gatherops._ops.deform_attn.plain import deform_attn
from gatherops._ops.kv_cache import write_kv_cache
from gatherops._ops.rope.rotation import apply_rope, rope, rope_
from gatherops._ops.rope.table import rope_table
from gatherops._patching import transformers_attention as _transformers_attention
from gatherops._patching.patch import Patch, patch
from gatherops._public import name_publicly
from gatherops._stored import module_paths, op_names
from gatherops._torch import flops

__version__ = _C.version
__all__ = [
    "Patch",
    "apply_rope",
    "attention",
    "boxes",
    "compat",
    "cpu_backend",
    "cuda_refusal",
    "deform_attn",
    "fused_deform_attn",
    "lidar",
    "merge_attention",
    "onnx",
    "paged_attention",
    "patch",
    "points",
    "rope",
    "rope_",
    "rope_table",
    "sparse",
    "synchronize",
    "varlen_attention",
    "write_kv_cache",
]

name_publicly(__name__)
module_paths.register()
op_names.register()
flops.register()
_transformers_attention.register()
