"""Benchmark cases and peers for deformable attention."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

import gatherops
from gatherops._cli.bench import case
from gatherops._cli.bench.case import DTYPES, TOLERANCES, Call, Case, Contender, Work
from gatherops._cli.bench.deform_attn_workloads import WORKLOADS, Workload, make_inputs

# Takes value, locations [B, Q, M, K, 2] and weights [B, Q, M, K].
Formula = Callable[[Tensor, Tensor, Tensor], Tensor]


def _by_level(workload: Workload, tensor: Tensor) -> Tensor:
    return torch.unflatten(tensor, 3, (len(workload.levels), -1))


def _ours(workload: Workload) -> Formula:
    levels, counts = workload.levels, workload.points_per_level
    return lambda value, locations, weights: gatherops.deform_attn(
        value, levels, locations, weights, points_per_level=counts
    )


def _transformers(workload: Workload) -> Formula:
    levels = list(workload.levels)
    if not isinstance(workload.points, int):
        from transformers.models.d_fine.modeling_d_fine import multi_scale_deformable_attention_v2

        return lambda value, locations, weights: multi_scale_deformable_attention_v2(
            value, levels, locations, weights, workload.points_per_level
        )
    from transformers.models.deformable_detr import modeling_deformable_detr

    forward = modeling_deformable_detr.MultiScaleDeformableAttention().forward
    return lambda value, locations, weights: forward(
        value, None, levels, None, _by_level(workload, locations), _by_level(workload, weights), 64
    )


def _lean_grid_sample(workload: Workload) -> Formula:
    """Sums level by level, where transformers first stacks the samples of all levels."""
    areas = [height * width for height, width in workload.levels]
    counts = workload.points_per_level

    def formula(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        maps = value.permute(0, 2, 3, 1).flatten(0, 1).split(areas, dim=-1)
        grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1).split(counts, dim=2)
        shares = weights.transpose(1, 2).flatten(0, 1)[:, None].split(counts, dim=-1)
        first, *rest = (
            (grid_sample(image.unflatten(-1, size), grid, align_corners=False) * share).sum(-1)
            for image, size, grid, share in zip(maps, workload.levels, grids, shares, strict=True)
        )
        total: Tensor = sum(rest, first).reshape(workload.batch, -1, locations.shape[1])
        return total.transpose(1, 2).contiguous()

    return formula


def _compiled(workload: Workload) -> Formula:
    torch.compiler.reset()
    return torch.compile(_lean_grid_sample(workload), dynamic=False)


def _torch_ms_deform_attn(workload: Workload) -> Formula:
    from torch_ms_deform_attn import ms_deform_attn

    shapes = torch.tensor(workload.levels)
    starts = shapes.prod(1).cumsum(0) - shapes.prod(1)
    return lambda value, locations, weights: ms_deform_attn(
        value, shapes, starts, _by_level(workload, locations), _by_level(workload, weights)
    )


def bind(
    formula: Callable[..., Tensor], inputs: Sequence[Tensor], grad_output: Tensor | None
) -> Call:
    """The call to time: the forward pass, and with an incoming gradient the backward too."""
    if grad_output is None:
        return lambda: [formula(*inputs)]
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]

    def forward_and_backward() -> list[Tensor]:
        output = formula(*leaves)
        return [output.detach(), *torch.autograd.grad(output, leaves, grad_output)]

    return forward_and_backward


def build(workload: Workload, backward: bool) -> Work:
    """One case's inputs and peers."""
    workload = workload.as_run()
    with torch.device("cpu"):
        inputs = make_inputs(workload)
    value, locations, weights, grad_output = (x.to(torch.get_default_device()) for x in inputs)

    def prepare(make: Callable[[Workload], Formula], dtype: torch.dtype = torch.float32) -> Call:
        incoming = grad_output.to(dtype) if backward else None
        return bind(make(workload), (value.to(dtype), locations, weights), incoming)

    contenders = [
        *(
            Contender(name, partial(prepare, _ours, DTYPES[name]), (), TOLERANCES[name], ours=True)
            for name in ("bfloat16", "float16")
        ),
        Contender("transformers", partial(prepare, _transformers), ("transformers",)),
        Contender("grid_sample", partial(prepare, _lean_grid_sample)),
        Contender("compiled", partial(prepare, _compiled), by_default=False),
    ]
    if isinstance(workload.points, int):  # It has no per-level point counts.
        extension = partial(prepare, _torch_ms_deform_attn)
        contenders.append(Contender("torch-ms-deform-attn", extension, ("torch_ms_deform_attn",)))
    exportable = case.Formula(_lean_grid_sample(workload), (value, locations, weights))

    corner_elements = 4 * weights.numel() * workload.channels
    per_query = locations.nbytes + weights.nbytes + grad_output.nbytes
    forward_bytes = per_query + min(value.nbytes, corner_elements * value.itemsize)
    # The backward pass reads as much again, and writes a gradient for each input.
    backward_bytes = forward_bytes + value.nbytes + locations.nbytes + weights.nbytes
    return Work(
        ours=prepare(_ours),
        contenders=contenders,
        flops=2 * corner_elements * (3 if backward else 1),
        bytes=forward_bytes + (backward_bytes if backward else 0),
        problem=None if backward else exportable,
    )


def cases() -> Iterator[Case]:
    """Each workload forward, and forward with backward."""
    for backward, passes in ((False, "forward"), (True, "training")):
        for workload in WORKLOADS:
            yield Case(f"deform_attn/{workload.name}/{passes}", partial(build, workload, backward))
