"""Which runtime an ONNX export is for, and so which of our ops may stay in its graph."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from gatherops._torch import private, versions

# A global, as is torch's own flag. None under `torch.onnx.export` itself.
_target: str | None = None


@contextmanager
def exporting_for(target: str) -> Iterator[None]:
    """Keep the ops that `target` can run in the graphs that are traced meanwhile."""
    global _target
    previous, _target = _target, target
    try:
        yield
    finally:
        _target = previous


def current() -> str | None:
    """The runtime that a graph is being traced for: "standard", one of ours, or None."""
    # This test comes first, as the last would import torch's ONNX package.
    if not (versions.is_exporting() or torch.jit.is_tracing()):  # type: ignore[attr-defined,no-untyped-call]
        return None
    return _target or ("standard" if torch.onnx.is_in_onnx_export() else None)


def takes_deform_attn(value: Tensor, counts: Sequence[int] | None, discrete: bool) -> bool:
    """Whether the op may be called. TensorRT's plugin is the only one that lacks anything."""
    target = current()
    if target != "tensorrt":
        return target != "standard"
    lacks = {
        f"values of {value.dtype}": value.dtype not in (torch.float32, torch.float16),
        "discrete sampling": discrete,
        "unequal numbers of points for each level": counts is not None and len(set(counts)) > 1,
    }
    missing = " or ".join(feature for feature, is_used in lacks.items() if is_used)
    if missing:
        warnings.warn(
            f"gatherops.onnx.export: TensorRT's plugin does not take {missing}, so this deformable "
            "attention is exported as standard operators, which are slower",
            stacklevel=1,
        )
    return not missing


def checked(tensor: Tensor, holds: Tensor, message: str) -> Tensor:
    """`tensor`, in a graph that fails unless `holds`.

    ONNX has no assertions. There the tensor depends on a Gather, whose index is then out of range.
    """
    if current() is None:
        private.assert_async(holds, message)
        return tensor
    return tensor + tensor.new_zeros(1).index_select(0, (~holds).long().reshape(1))
