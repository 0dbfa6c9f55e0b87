"""Where there is no GPU, a request for CUDA gets the CPU. `is_available()` stays false."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import wrapt
from torch import Tensor

from gatherops import _C
from gatherops._running import gloo, session
from gatherops._torch import private

_FACTORIES = """
    arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_permuted
    empty_strided eye full full_like hamming_window hann_window kaiser_window linspace logspace
    normal ones ones_like rand rand_like randint randint_like randn randn_like randperm range
    scalar_tensor sparse_coo_tensor sparse_csr_tensor tensor tril_indices triu_indices zeros
    zeros_like
"""
_METHODS = "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros"
_TENSOR_TYPES = "BFloat16 Bool Byte Char Double Float Half Int Long Short"
_NOTHING_TO_DO = """
    init reset_max_memory_allocated reset_max_memory_cached reset_peak_memory_stats set_device
    set_stream synchronize
"""
_CPU = torch.device("cpu")


class _Event:
    """Work on the CPU is done when its call returns, so an event is a reading of the clock."""

    def __init__(self) -> None:
        self._seconds = time.perf_counter()

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: "_Event") -> float:
        return (end_event._seconds - self._seconds) * 1000

    def query(self) -> bool:
        return True

    def wait(self, other: Any = None) -> None:
        pass

    synchronize = wait


class _Stream(contextlib.nullcontext[None]):
    device = _CPU
    query = _Event.query
    synchronize = wait_event = wait_stream = _Event.wait

    def record_event(self, event: _Event | None = None) -> _Event:
        (event := event or _Event()).record()
        return event


def _histc_of_integers_too(histc: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def counts(input: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        if input.is_floating_point():
            return histc(input, *arguments, **keywords)
        return histc(input.double(), *arguments, **keywords).to(input.dtype)

    return counts


@private.constant_when_compiled
def _asked() -> bool:
    _begin()
    return True


@functools.cache
def _begin() -> None:
    session.say_once("cuda", "there is no GPU, so CUDA means the CPU")
    # These are replaced only now, so a program that never asks for CUDA keeps the originals.
    Tensor.record_stream = _Event.wait  # type: ignore[method-assign,assignment]
    Tensor.histc = torch.histc = _histc_of_integers_too(torch.histc)  # type: ignore[method-assign]


def _on_cpu(device: str | int | torch.device) -> Any:
    """A number is a GPU's."""
    kind = "cuda" if isinstance(device, int) else str(device).partition(":")[0]
    return _CPU if kind == "cuda" and _asked() else device


def _is_torch_asking() -> bool:
    """Torch's own modules, and ours, must go on seeing that there is no GPU."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith(("torch.", "gatherops."))


def _answer(owner: Any, name: str, answer: Callable[[], Any]) -> None:
    real = getattr(owner, name)

    @functools.wraps(real)
    def answered(*arguments: Any, **keywords: Any) -> Any:
        return real(*arguments, **keywords) if _is_torch_asking() else _asked() and answer()

    setattr(owner, name, answered)


def _construct_as(kind: Any, make: Callable[[], Any]) -> None:
    """The class itself stays, as torch's compiler knows it by identity."""
    real = kind.__new__

    def __new__(cls: Any, *arguments: Any, **keywords: Any) -> Any:
        if not _is_torch_asking():
            return _asked() and make()
        return real(cls) if real is object.__new__ else real(cls, *arguments, **keywords)

    kind.__new__ = __new__


def _tensor_type(name: str) -> type:
    """`Tensor.type` reads its name. No tensor is an instance of it, just as none `is_cuda`."""
    on_cpu = getattr(torch, name)

    def __new__(cls: Any, *arguments: Any, **keywords: Any) -> Any:
        _asked()
        return on_cpu(*arguments, **keywords)

    return type(f"torch.{name}", (), {"__new__": __new__, "dtype": on_cpu.dtype})


def _cuda(
    self: Tensor,
    device: Any = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> Tensor:
    _asked()
    return self.to(_CPU, memory_format=memory_format)


def _pin_memory(self: Tensor, device: Any = None) -> Tensor:
    _asked()
    return self.clone()


def _count_ranks_as_gpus(ranks: int) -> None:
    """Launchers divide a rank by the count, to choose its GPU."""
    real = torch.cuda.device_count

    @functools.wraps(real)
    def device_count() -> int:
        return real() if _is_torch_asking() else ranks

    torch.cuda.device_count = device_count


def _accept_negative_labels(focal_loss: Any) -> None:
    """On a GPU, mmdetection takes them for background, as FCAF3D needs. On a CPU it raises."""
    forward = focal_loss.FocalLoss.forward

    @functools.wraps(forward)
    def lenient(self: Any, pred: Tensor, target: Tensor, *others: Any, **keywords: Any) -> Any:
        if pred.dim() == 2 and target.dim() == 1:
            target = target.masked_fill(target < 0, pred.shape[1])
        return forward(self, pred, target, *others, **keywords)

    focal_loss.FocalLoss.forward = lenient


def start() -> None:
    """A program that never asks for CUDA pays one comparison in each call that takes a device."""
    functions = [getattr(torch, name) for name in _FACTORIES.split()]
    for function in functions + [getattr(Tensor, name) for name in _METHODS.split()]:
        _C.translate_devices(function, _on_cpu, _CPU, False)
    for function in (Tensor.to, private.parse_to):
        _C.translate_devices(function, _on_cpu, _CPU, True)
    Tensor.cuda, Tensor.pin_memory = _cuda, _pin_memory  # type: ignore[method-assign,assignment]
    torch.serialization.register_package(
        0,
        lambda _: None,
        lambda storage, place: storage if place.startswith("cuda") and _asked() else None,
    )

    for name in _TENSOR_TYPES.split():
        setattr(torch.cuda, f"{name}Tensor", _tensor_type(f"{name}Tensor"))
    for name in _NOTHING_TO_DO.split():
        _answer(torch.cuda, name, lambda: None)
    _answer(torch.cuda, "current_device", lambda: 0)
    _answer(torch.cuda, "get_device_name", lambda: "CPU")
    for name in ("current_stream", "default_stream", "stream"):
        _answer(torch.cuda, name, _Stream)
    _construct_as(torch.cuda.Stream, _Stream)
    _construct_as(torch.cuda.Event, _Event)
    _construct_as(torch.cuda.device, contextlib.nullcontext)

    wrapt.register_post_import_hook(_accept_negative_labels, "mmdet.models.losses.focal_loss")
    if "LOCAL_WORLD_SIZE" in os.environ:
        _count_ranks_as_gpus(int(os.environ["LOCAL_WORLD_SIZE"]))
    if torch.distributed.is_available():
        gloo.stand_in_for_nccl(_asked)
