"""Clocks for a GPU."""

import time
from collections.abc import Callable, Mapping
from functools import partial

import torch

from gatherops._cli.bench import measure
from gatherops._cli.bench.sizes import sized

_GRAPH_SECONDS = 0.002
_MOST_REPEATS = 200


def use_a_side_stream() -> None:
    """The default stream cannot be captured, and autograd would tie a capture to it."""
    torch.cuda.set_stream(torch.cuda.Stream())


def _to_completion(call: Callable[[], object]) -> None:
    call()
    torch.cuda.synchronize()


def _captured(call: Callable[[], object]) -> tuple[Callable[[], object], int]:
    """A graph of enough repeats that launching it costs little, and their number."""
    _to_completion(call)
    start = time.perf_counter()
    _to_completion(call)
    repeats = min(
        int(10 * _GRAPH_SECONDS / (time.perf_counter() - start)) + 1, sized(_MOST_REPEATS, 2)
    )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(repeats):
            call()
    return graph.replay, repeats


def median_seconds(
    calls: Mapping[str, Callable[[], object]], rounds: int, in_graphs: bool
) -> dict[str, float]:
    """In graphs, Python and launches cost nobody anything, which favours a peer of many kernels."""
    runs = {name: _captured(call) if in_graphs else (call, 1) for name, call in calls.items()}
    waited = {name: partial(_to_completion, run) for name, (run, _) in runs.items()}
    seconds = measure.median_seconds(waited, rounds)
    return {name: seconds[name] / repeats for name, (_, repeats) in runs.items()}


def peak_extra_bytes(call: Callable[[], object]) -> int:
    """How far torch's allocations rise during a call, results included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    _to_completion(call)
    return torch.cuda.max_memory_allocated() - before


def measure_limits(rounds: int) -> measure.Limits:
    """Time cuBLAS on large bfloat16 matrices, and a read of more memory than any cache holds."""
    side = sized(8192, 64)
    a, b = torch.randn(2, side, side, dtype=torch.bfloat16, device="cuda")
    data = torch.ones(sized(2**28, 2**10), device="cuda")
    seconds = median_seconds({"mm": lambda: a @ b, "read": data.sum}, rounds, in_graphs=True)
    return measure.Limits(2 * side**3 / seconds["mm"], data.nbytes / seconds["read"])
