"""Chooses where an example runs, and times work there."""

import argparse
import sys
import time

import torch

from gatherops import _C


def add_option(parser: argparse.ArgumentParser) -> None:
    """Add `--device`."""
    parser.add_argument(
        "--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if one is usable)"
    )


def _why_not(index: int) -> str | None:
    if torch.version.cuda is None:
        return "this torch has no CUDA; install one that has"
    if reason := _C.cuda_refusal(index):
        return reason
    return None if torch.cuda.is_available() else "torch finds no GPU that it can use"


def choose(name: str) -> torch.device:
    """The device that `--device` names, announced. Exits if it cannot be used."""
    try:
        device = torch.device("cuda" if name == "auto" else name)
    except RuntimeError:
        device = torch.device("meta")
    if device.type not in ("cpu", "cuda"):
        sys.exit(f"--device must be auto, cpu, cuda or cuda:N, got {name!r}")
    if device.type == "cuda":
        reason = _why_not(device.index or 0)
        if reason is None:
            print(f"Running on {device}: {torch.cuda.get_device_name(device)}.")
            return device
        if name != "auto":
            sys.exit(f"Cannot run on {name}: {reason}.")
        print(f"No GPU is usable: {reason}.")
    print(f"Running on the CPU: {_C.current_backend()}, {torch.get_num_threads()} threads.")
    return torch.device("cpu")


def clock(device: torch.device) -> float:
    """The time in seconds, once the device has done all the work that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
