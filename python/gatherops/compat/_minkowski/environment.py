"""What MinkowskiEngine says of the machine, and its settings for memory."""

from typing import Any, NoReturn

import torch

from gatherops import _C


def is_cuda_available() -> bool:
    """Whether tensors may be on a GPU."""
    return not _C.cuda_refusal()


def cuda_version() -> int:
    """Torch's, as in 12080, or -1."""
    if torch.version.cuda is None or not is_cuda_available():
        return -1
    major, minor = map(int, torch.version.cuda.split(".")[:2])
    return 1000 * major + 10 * minor


cudart_version = cuda_version


def get_gpu_memory_info() -> tuple[int, int]:
    """The free and the total bytes, or zeros."""
    return torch.cuda.mem_get_info() if is_cuda_available() else (0, 0)


def print_diagnostics() -> None:
    """Say who stands in."""
    print(f"gatherops {_C.version} on torch {torch.__version__}; see python -m gatherops info")


def set_gpu_allocator(backend: Any) -> None:
    """Our memory always comes from torch."""


set_memory_manager_backend = set_gpu_allocator


def CoordsManager(*_: Any, **__: Any) -> NoReturn:
    """Version 0.5 keeps this name only to refuse it."""
    raise DeprecationWarning("CoordsManager is gone; use CoordinateManager")
