"""Counts each operator's calls in a mapped file, so that they survive however a process ends."""

import functools
import mmap
import os
import tempfile
from collections.abc import Callable
from typing import Any

from gatherops._ops.attention import functions as attention
from gatherops._running import session
from gatherops._torch.op import ALL_OPS

_BYTES = 8


@functools.cache
def _counter(name: str) -> memoryview:
    folder = session.settings()["folder"]
    try:
        descriptor, _ = tempfile.mkstemp(".calls", f"{name}.", folder)
    except FileNotFoundError:  # This is another node, or the run is over.
        return memoryview(bytearray(_BYTES)).cast("q")
    with os.fdopen(descriptor, "r+b", buffering=0) as file:
        file.write(bytes(_BYTES))
        return memoryview(mmap.mmap(descriptor, _BYTES)).cast("q")


def _counted(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        result = kernel(*arguments)
        _counter(name)[0] += 1
        return result

    return run


def count_calls() -> None:
    """From here on, in this process and in those that it forks."""
    os.register_at_fork(after_in_child=_counter.cache_clear)
    for op in ALL_OPS:
        op._kernel = _counted(op.name, op._kernel)
    attention.stock_layout_kernel = _counted("attention", attention.stock_layout_kernel)
