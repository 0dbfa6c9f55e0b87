"""Older pickles find these two functions in one module."""

from gatherops._ops.attention.merge import merge_attention
from gatherops._ops.kv_cache import write_kv_cache

__all__ = ["merge_attention", "write_kv_cache"]
