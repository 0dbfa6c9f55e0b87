"""Chooses where an example runs, and times work there."""

import argparse
import sys
import time

import torch

import gatherops


def add_option(parser: argparse.ArgumentParser) -> None:
    """Add `--device`."""
    parser.add_argument(
        "--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if one is usable)"
    )


def choose(name: str) -> torch.device:
    """The device that `--device` names, announced. Exits if it cannot be used."""
    try:
        device = torch.device("cuda" if name == "auto" else name)
    except RuntimeError:
        device = torch.device("meta")
    if device.type not in ("cpu", "cuda"):
        sys.exit(f"--device must be auto, cpu, cuda or cuda:N, got {name!r}")
    if device.type == "cuda":
        reason = gatherops.cuda_refusal(device.index or 0)
        if reason is None:
            print(f"Running on {device}: {torch.cuda.get_device_name(device)}.")
            return device
        if name != "auto":
            sys.exit(f"Cannot run on {name}: {reason}.")
        print(f"No GPU is usable: {reason}.")
    print(f"Running on the CPU: {gatherops.cpu_backend()}, {torch.get_num_threads()} threads.")
    return torch.device("cpu")


def clock(device: torch.device) -> float:
    """The time in seconds, once the device has done all the work that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
