"""The options and the loop of the examples that train on scenes that they generate."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import devices


def parse_options(description: str | None, steps: int, picture: str) -> argparse.Namespace:
    """Read `--steps`, `--picture` and `--device`, given the defaults of the first two."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--picture", type=Path, default=Path(picture))
    devices.add_option(parser)
    options = parser.parse_args()
    if options.steps < 1 or not options.picture.parent.is_dir():
        parser.error("--steps must be at least 1, and --picture in a folder that exists")
    return options


def train(
    model: torch.nn.Module,
    loss_at: Callable[[int], Tensor],
    *,
    steps: int,
    peak_rate: float,
    report_every: int,
) -> None:
    """AdamW on one cycle of the learning rate. Steps count from 1."""
    device = next(model.parameters()).device
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, peak_rate, total_steps=steps)
    start = devices.clock(device)
    for step in range(1, steps + 1):
        loss = loss_at(step)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % report_every == 0 or step == steps:
            print(f"step {step}: loss {loss.item():.3f}, {devices.clock(device) - start:.0f} s")
