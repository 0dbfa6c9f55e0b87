"""Predicts how the CPU kernels scale to many cores, on a machine that has few."""

import ctypes
import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import cast

import torch

from gatherops import _C
from gatherops._cli.bench.case import Call

# Assumed: what starting a loop costs, for each doubling of torch's team, which wakes as a whole.
_START_SECONDS = 1.5e-6


@dataclass
class Loop:
    """The regions of one loop in the source, added up. `before` is the serial time before them."""

    regions: int = 0
    tasks: int = 0
    before: float = 0
    work: float = 0
    makespan: float = 0


@dataclass(frozen=True)
class Prediction:
    """One call on a number of threads. Time outside the library is left out."""

    threads: int
    loops: dict[str, Loop]
    serial_after: float
    scratch_bytes: int
    checksum: int

    @property
    def serial(self) -> float:
        """The time on the calling thread alone."""
        return self.serial_after + sum(loop.before for loop in self.loops.values())

    @property
    def work(self) -> float:
        """The time of all threads."""
        return self.serial + sum(loop.work for loop in self.loops.values())

    @property
    def regions(self) -> int:
        """How often the threads are started."""
        return sum(loop.regions for loop in self.loops.values())

    @property
    def seconds(self) -> float:
        """From start to end."""
        starting = self.regions * _START_SECONDS * math.log2(self.threads)
        return self.serial + starting + sum(loop.makespan for loop in self.loops.values())


def _checksum(results: Sequence[torch.Tensor]) -> int:
    checksum = 0
    for tensor in results:
        dense = tensor.contiguous()
        checksum = zlib.crc32(ctypes.string_at(dense.data_ptr(), dense.nbytes), checksum)
    return checksum


def predict(call: Call, threads: int, rounds: int) -> Prediction:
    """Take each region's least times over the rounds, which removes most of the noise."""
    checksum = _checksum(cast("Sequence[torch.Tensor]", _C.simulate(call, threads)[0]))
    traces = [_C.simulate(call, threads)[1:] for _ in range(rounds)]
    all_regions, serial_times, peaks = zip(*traces, strict=True)
    loops: dict[str, Loop] = defaultdict(Loop)
    for repeats in zip(*all_regions, strict=True):
        files, lines, tasks, before, work, makespan = zip(*repeats, strict=True)
        loop = loops[f"{PurePath(files[0]).name}:{lines[0]}"]
        loop.regions += 1
        loop.tasks += tasks[0]
        loop.before += min(before)
        loop.work += min(work)
        loop.makespan += min(makespan)
    return Prediction(threads, dict(loops), min(serial_times), max(peaks), checksum)
