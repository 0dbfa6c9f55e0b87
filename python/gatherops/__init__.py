"""Fast gather-bound operators for PyTorch."""

from gatherops import _C, _flops, compat, onnx, sparse
from gatherops._attention import attention, paged_attention, varlen_attention
from gatherops._deform_attn import deform_attn
from gatherops._fused_deform_attn import fused_deform_attn
from gatherops._integrations import transformers_attention as _transformers_attention
from gatherops._kv_cache import merge_attention, write_kv_cache
from gatherops._patch import Patch, patch
from gatherops._rope import apply_rope, rope, rope_
from gatherops._rope_table import rope_table

__version__ = _C.version
__all__ = [
    "Patch",
    "apply_rope",
    "attention",
    "compat",
    "deform_attn",
    "fused_deform_attn",
    "merge_attention",
    "onnx",
    "paged_attention",
    "patch",
    "rope",
    "rope_",
    "rope_table",
    "sparse",
    "varlen_attention",
    "write_kv_cache",
]

_flops.register()
_transformers_attention.register()
