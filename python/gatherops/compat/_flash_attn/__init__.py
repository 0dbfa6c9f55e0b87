"""gatherops in place of FlashAttention 2. Results always repeat, whatever `deterministic` says."""

from gatherops.compat._flash_attn.functions import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from gatherops.compat._flash_attn.kv_cache import flash_attn_with_kvcache

__all__ = [
    "__version__",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

# The version whose interface this is; callers compare it.
__version__ = "2.8.3"
