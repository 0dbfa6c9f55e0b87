"""The named kernels, for the commands that list, check and time them."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from gatherops import _C

_T = TypeVar("_T")


class Kernel(NamedTuple):
    """One line of a chooser."""

    name: str
    operator: str
    call: str
    device: str
    on_by_default: bool
    can_run: bool


def listed(backend: str) -> list[Kernel]:
    """All kernels, and whether each can run on a CPU back end or on the first GPU."""
    return [Kernel(*fields) for fields in _C.kernels(backend, not _C.cuda_refusal())]


def chosen_and_applicable(call: Callable[[], object]) -> tuple[set[str], set[str]]:
    """Make a call, and return the kernels that ran and those that could have."""
    # The log is this thread's, and a GPU's backward pass would run on another.
    with torch.autograd.set_multithreading_enabled(False):
        return _C.kernels_of(call)


def preferring(name: str, call: Callable[[], _T]) -> _T:
    """Make a call with one kernel preferred, ahead of those in GATHEROPS_KERNELS."""
    _C.force_kernels(",".join([name, *_C.preferred_kernels()]))
    try:
        return call()
    finally:
        _C.force_kernels("")
