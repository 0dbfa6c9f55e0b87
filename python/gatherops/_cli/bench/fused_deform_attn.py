"""Benchmark cases for the fused call, beside torch's arithmetic followed by `deform_attn`."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import gatherops
from gatherops._cli.bench.case import Call, Case, Contender, Work
from gatherops._cli.bench.deform_attn import bind
from gatherops._cli.bench.deform_attn_workloads import (
    WORKLOADS,
    Workload,
    make_inputs,
    pixel_centres,
)

_NAMES = ("detr-encoder", "detr-decoder-300", "rf-detr-training")


def _build(workload: Workload, backward: bool) -> Work:
    workload = workload.as_run()
    levels = workload.levels
    sides = torch.tensor(levels).flip(-1)[:, None]
    with torch.device("cpu"):
        inputs = [*make_inputs(workload), pixel_centres(levels)]
    value, locations, weights, grad_output, centres = (x.to(sides.device) for x in inputs)
    locations, logits = (x.unflatten(3, (len(levels), -1)) for x in (locations, weights.log()))
    points = locations.shape[4]
    if workload.queries is None:
        references = centres[None, :, None].repeat(1, 1, len(levels), 1)
        offsets = (locations - references[:, :, None, :, None]) * sides
    else:
        centres = locations.mean((2, 3, 4))[:, :, None].repeat(1, 1, len(levels), 1)
        references = torch.cat([centres, torch.full_like(centres, 0.25)], -1)
        offsets = (locations - centres[:, :, None, :, None]) * points * 8

    def fused(value: Tensor, offsets: Tensor, logits: Tensor) -> Tensor:
        return gatherops.fused_deform_attn(value, levels, references, offsets, logits)

    def unfused(value: Tensor, offsets: Tensor, logits: Tensor) -> Tensor:
        each = references[:, :, None, :, None]
        step = offsets / sides if each.shape[-1] == 2 else offsets * (each[..., 2:] * 0.5 / points)
        weights = logits.flatten(3).softmax(-1).view_as(logits)
        return gatherops.deform_attn(value, levels, each[..., :2] + step, weights)

    def prepare(formula: Callable[..., Tensor]) -> Call:
        return bind(formula, (value, offsets, logits), grad_output if backward else None)

    def compiled() -> Call:
        torch.compiler.reset()
        return prepare(torch.compile(unfused, dynamic=False))

    moved = value.nbytes + offsets.nbytes + logits.nbytes + grad_output.nbytes
    return Work(
        ours=prepare(fused),
        contenders=[
            Contender("unfused", partial(prepare, unfused)),
            Contender("compiled", compiled, by_default=False),
        ],
        flops=8 * logits.numel() * workload.channels * (3 if backward else 1),
        bytes=moved * (3 if backward else 1) if workload.queries is None else 0,
    )


def cases() -> Iterator[Case]:
    """An encoder with points, and two decoders with boxes."""
    for backward, passes in ((False, "forward"), (True, "training")):
        for workload in (workload for workload in WORKLOADS if workload.name in _NAMES):
            name = f"fused_deform_attn/{workload.name}/{passes}"
            yield Case(name, partial(_build, workload, backward))
