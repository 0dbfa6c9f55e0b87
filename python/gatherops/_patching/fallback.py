"""When a patched layer runs its stock code, and how the user hears of it."""

import functools
import warnings

from torch import Tensor

from gatherops import _C
from gatherops._torch import onnx_target, private

# The runtimes that have a node for deformable attention.
SAMPLING_TARGETS = ("onnxruntime", "tensorrt")


def runs_on(tensor: Tensor, onnx_targets: tuple[str, ...] = ()) -> bool:
    """Whether our kernels should take a call on this tensor.

    In an ONNX export, only `onnx_targets` have them. Stock code has every derivative and `vmap`
    rule that a transform may ask.
    """
    return (
        (tensor.is_cpu or serves(tensor.device.type, tensor.device.index))
        and not private.are_functorch_transforms_active()
        and not private.is_in_forward_ad()
        and onnx_target.current() in (None, *onnx_targets)
    )


@functools.cache
def refusal(device_type: str, index: int | None) -> str | None:
    """Why our kernels cannot run on a device, and what to do about it."""
    if device_type == "cuda":
        return _C.cuda_refusal(index or 0)
    return None if device_type == "cpu" else "there are no kernels for it; use the CPU or CUDA"


@private.constant_when_compiled
def serves(device_type: str, index: int | None) -> bool:
    """Whether our kernels run on a device. Warns if not, unless nothing is computed there."""
    reason = refusal(device_type, index)
    if reason is not None and device_type != "meta":
        tell(f"on {device_type}{'' if index is None else f':{index}'}, {reason}")
    return reason is None


@private.constant_when_compiled
def tell(reason: str) -> bool:
    """Warn that stock code runs. Python shows each warning once."""
    warnings.warn(f"gatherops: layers run their stock code: {reason}", stacklevel=1)
    return True
