"""What gatherops can run on."""

import torch

from gatherops import _C


def cuda_refusal(device: int = 0) -> str | None:
    """Why gatherops cannot run on a GPU and what to do about it, or None if it can.

    Args:
        device: The GPU's index.
    """
    if torch.version.cuda is None:
        return "this torch has no CUDA; install one that has"
    if reason := _C.cuda_refusal(device):
        return reason
    return None if torch.cuda.is_available() else "torch finds no GPU that it can use"


def synchronize(device: torch.device | str | int | None = None) -> None:
    """Wait for a GPU, and raise if one of our kernels has met a bad index on it.

    Args:
        device: As for `torch.cuda.synchronize`. On the CPU, where each call raises its own errors,
            this does nothing.

    Raises:
        ValueError: Names the operator and the rule that was broken. Later calls still work.
    """
    chosen = torch.device("cuda" if device is None else device)
    if chosen.type == "cpu" or not torch.cuda.is_initialized():  # type: ignore[no-untyped-call, unused-ignore]
        return
    torch.cuda.synchronize(chosen)
    _C.throw_recorded_fault(torch.cuda.current_device() if chosen.index is None else chosen.index)


def cpu_backend() -> str:
    """The instruction set that the CPU kernels use, such as "avx2"."""
    return _C.current_backend()
