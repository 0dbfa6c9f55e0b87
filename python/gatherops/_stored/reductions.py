"""Older pickles find these two functions in one module."""

from gatherops.sparse import add, global_pool

__all__ = ["add", "global_pool"]
