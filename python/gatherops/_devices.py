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


def cpu_backend() -> str:
    """The instruction set that the CPU kernels use, such as "avx2"."""
    return _C.current_backend()
