"""Clocks and scales."""

import ctypes
import re
import resource
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from gatherops import _C

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_TURN_SECONDS = 0.03
_TRIES = 4
_FEW_FAULTS = 500


def keep_freed_memory() -> bool:
    """Stop glibc from returning memory: page faults would slow the peers most, and flatter us."""
    if not hasattr(_LIBC, "mallopt"):
        return False
    return bool(_LIBC.mallopt(_M_MMAP_MAX, 0) and _LIBC.mallopt(_M_TRIM_THRESHOLD, -1))


def _turn(call: Callable[[], object]) -> float:
    """A quick call is repeated, and the turn counts as the median of the repeats."""
    repeats: list[float] = []
    deadline = time.perf_counter() + _TURN_SECONDS
    while (start := time.perf_counter()) < deadline or not repeats:
        call()
        repeats.append(time.perf_counter() - start)
    return statistics.median(repeats)


def _turn_without_page_faults(call: Callable[[], object]) -> float:
    """The heap takes a few calls to grow to its final size, so such turns are taken again."""
    for _ in range(_TRIES):
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        seconds = _turn(call)
        if resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < _FEW_FAULTS:
            break
    return seconds


def median_seconds(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Time the calls in turn, so that a drifting machine touches all alike."""
    turns: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            turns[name].append(_turn_without_page_faults(call))
    return {name: statistics.median(seconds) for name, seconds in turns.items()}


def peak_extra_bytes(call: Callable[[], object]) -> int | None:
    """How far resident memory rises during a call, results included; None if Linux won't say."""

    def status(field: str) -> int:
        return 1024 * int(
            re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        )

    try:
        _LIBC.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        before = status("VmRSS")
    except (AttributeError, OSError):
        return None
    call()
    return status("VmHWM") - before


@dataclass(frozen=True)
class Limits:
    """What the machine can do, on torch's threads and the chosen back end."""

    flops_per_second: float
    bytes_per_second: float

    def floor_seconds(self, flops: float, size: float) -> float:
        """The time that the tighter of the two limits allows."""
        return max(flops / self.flops_per_second, size / self.bytes_per_second)


def measure_limits(rounds: int) -> Limits:
    """Time float32 multiply-adds in registers, and a read of more memory than any cache holds."""
    steps = 2_000_000
    flops = _C.probe_multiply_add(steps)
    data = torch.ones(2**28)
    probes = {"fma": lambda: _C.probe_multiply_add(steps), "read": lambda: _C.probe_read(data)}
    seconds = median_seconds(probes, rounds)
    return Limits(flops / seconds["fma"], data.nbytes / seconds["read"])
