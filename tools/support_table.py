"""The manual's table of what each call supports, found by making the calls."""

from typing import Any

import torch

import gatherops
from gatherops import _kernels
from gatherops._torch.op import ALL_OPS
from gatherops.onnx._onnxruntime import TRANSLATIONS
from samples import Recorder, all_samples

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _public_name(name: str) -> str | None:
    if name.startswith(("boxes.", "points.")) or name in gatherops.__all__:
        return name
    return f"sparse.{name}" if name in gatherops.sparse.__all__ else None


def _takes(sample: Any, dtype: torch.dtype) -> bool:
    """Whether the call takes its data in this dtype, with any side tensors left as they must be."""
    arguments = sample.fresh_arguments()
    floats = [k for k, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()]
    for kept in ("", "lse_a lse_b k_scale v_scale"):
        try:
            cast = {k: arguments[k].to(dtype) for k in floats if k not in kept.split()}
            sample.call(**arguments | cast)
        except TypeError:
            continue
        return bool(floats)
    return False


def _row(name: str, sample: Any) -> list[str]:
    def call() -> None:
        sample.call(**sample.fresh_arguments())

    kernels = _kernels.listed(gatherops.cpu_backend())
    chosen, _ = _kernels.chosen_and_applicable(call)
    calls = {x.call for x in kernels if x.name in chosen}
    on_cuda = calls <= {x.call for x in kernels if x.device == "cuda"}
    with Recorder() as recorder:
        call()
    ops = [op for op in ALL_OPS if op.name in recorder.calls]
    variants = [
        x for key, x in all_samples().items() if key.split()[0] == name.removeprefix("sparse.")
    ]
    gradients = dict.fromkeys(x for variant in variants for x in variant.differentiable)
    has_nodes = all(op.overload in TRANSLATIONS for op in ops)
    return [
        f"`{name}`",
        ", ".join(str(x).removeprefix("torch.") for x in _DTYPES if _takes(sample, x))
        or "takes no floats",
        "CPU, CUDA" if on_cuda else "CPU",
        ", ".join(f"`{x}`" for x in gradients) or "none",
        ("torch.export, ONNX" if has_nodes else "torch.export") if ops else "none",
    ]


def markdown() -> str:
    """A row for each public call that the tests have a sample of."""
    rows = [["call", "dtypes", "devices", "gradients", "export"], ["---"] * 5]
    rows += sorted(_row(name, x) for key, x in all_samples().items() if (name := _public_name(key)))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
