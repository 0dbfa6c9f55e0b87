"""What is built, and what this machine chose."""

import argparse
import platform
from pathlib import Path

import torch

import gatherops
from gatherops import _C, _kernels
from gatherops._torch.versions import TESTED


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    name = fields.get("model name") or platform.processor() or platform.machine()
    # Virtual machines often hide the model's name, but not its numbers.
    if "cpu family" in fields and "model" in fields:
        return f"{name} (family {fields['cpu family']}, model {fields['model']})"
    return name


def _cuda() -> str:
    if not _C.cuda_architectures:
        return str(_C.cuda_refusal())
    card = _C.cuda_refusal() or (
        torch.cuda.get_device_name() if torch.cuda.is_available() else "torch has no CUDA"
    )
    return f"built for {_C.cuda_architectures}; {card}"


def describe() -> dict[str, str]:
    """The facts that a bug report or a benchmark needs."""
    return {
        "gatherops": gatherops.__version__,
        "compiler": _C.compiler,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "tested": ", ".join(f"{name} {a} to {b}" for name, (a, b) in TESTED.items()),
        "processor": _processor(),
        "threads": str(torch.get_num_threads()),
        "back end": _C.current_backend(),
        "available": ", ".join(_C.available_backends()),
        "cuda": _cuda(),
        "preferred": ", ".join(_C.preferred_kernels()) or "none",
    }


def _remarks(kernel: _kernels.Kernel) -> str:
    remarks = {
        "preferred": kernel.name in _C.preferred_kernels(),
        "off by default": not kernel.on_by_default,
        "cannot run here": not kernel.can_run,
    }
    return ", ".join(remark for remark, holds in remarks.items() if holds)


def configure(parser: argparse.ArgumentParser) -> None:
    """It has no options."""
    parser.set_defaults(run=lambda _: run())


def run() -> int:
    """Print the description, and each call's kernels in the order in which they are tried."""
    for name, value in describe().items():
        print(f"{name:<10} {value}")
    print(f"\n{'kernel':<28} {'call':<21} device")
    for kernel in _kernels.listed(_C.current_backend()):
        print(f"{kernel.name:<28} {kernel.call:<21} {kernel.device:<6} {_remarks(kernel)}".rstrip())
    return 0
