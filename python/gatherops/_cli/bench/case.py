"""What an operator gives the harness to be benchmarked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], Sequence[Tensor]]

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2, "float16": 3e-3}
EXACT = 1e-12  # For rows, which may not differ at all.


@dataclass(frozen=True)
class Contender:
    """One way to do a case's work.

    Attributes:
        name: Its column in the table.
        prepare: Does all untimed set-up, and returns the call to time.
        requires: Modules without which it is skipped.
        tolerance: How far a result may be from ours, as a fraction of our largest element.
            None for a yardstick, which computes something else.
        by_default: False for one that runs only when named, being slow to prepare.
        ours: Whether it is gatherops in another setting, and so no peer.
    """

    name: str
    prepare: Callable[[], Call]
    requires: tuple[str, ...] = ()
    tolerance: float | None = TOLERANCES["float32"]
    by_default: bool = True
    ours: bool = False


@dataclass(frozen=True)
class Formula:
    """A problem in plain PyTorch, which can be exported."""

    function: Callable[..., Any]
    inputs: Sequence[Tensor]


@dataclass(frozen=True)
class Work:
    """A case's inputs, bound into calls.

    Attributes:
        ours: What every contender is compared with.
        contenders: Peers, and ours in other dtypes.
        flops: The fewest floating-point operations that do the work.
        bytes: The fewest bytes read and written.
        capturable: Whether the calls can run in a CUDA graph.
        problem: The work in a form from which a checkout's benchmarks can add other runtimes.
    """

    ours: Call
    contenders: Sequence[Contender]
    flops: float
    bytes: float
    capturable: bool = True
    problem: object = None


@dataclass(frozen=True)
class Case:
    """A row of the table. `build` makes the inputs, so that only one case is in memory at once.

    One that is not `by_default` takes minutes, and runs only when named in full or with `--all`.
    """

    name: str
    build: Callable[[], Work]
    by_default: bool = True


def on_one_thread(call: Call) -> Sequence[Tensor]:
    """Make a call with torch's thread count at 1."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return call()
    finally:
        torch.set_num_threads(threads)
