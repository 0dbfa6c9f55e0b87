"""Deformable attention in operators that ONNX has, for its exporter and second derivatives."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gatherops._ops.deform_attn.args import DeformArgs, FusedArgs, Levels
from gatherops._torch import onnx_target


def formula(args: DeformArgs) -> Tensor:
    """It gathers: `grid_sample` would need the tables as constants."""
    value, locations, weights, tables, discrete = args
    shapes, starts, shape_list, start_list, points_per_level = tables
    batch, pixels, heads, channels = value.shape
    device = value.device
    if shapes is None:
        shapes = torch.tensor(shape_list, device=device).view(-1, 2)
    if start_list is not None:
        starts = torch.tensor(start_list, device=device)
    heights, widths = shapes.to(device, torch.int64).unbind(1)
    areas, must_fill = heights * widths, starts is None
    starts = areas.cumsum(0) - areas if starts is None else starts.to(device)
    fits = ((heights >= 0) & (widths >= 0) & (starts >= 0) & (starts + areas <= pixels)).all()
    fits = fits & (areas.sum() == pixels) if must_fill else fits
    starts = onnx_target.checked(starts, fits, "deform_attn: the levels must fit the value")
    if points_per_level is None:
        points_per_level = [locations.shape[4]] * locations.shape[3]
        locations, weights = locations.flatten(3, 4), weights.flatten(3, 4)
    levels = [level for level, count in enumerate(points_per_level) for _ in range(count)]
    height, width, start = (table.to(device)[levels] for table in (heights, widths, starts))

    wide = torch.promote_types(value.dtype, torch.float32)
    x, y = locations.to(wide).unbind(-1)
    finite = x.isfinite() & y.isfinite()
    # Row 0 is zeros, for whatever reads nothing: a zero weight would let a NaN pixel through.
    rows = torch.nn.functional.pad(value.to(wide).reshape(-1, channels), (0, 0, 1, 0))
    samples = torch.arange(batch, device=device)[:, None, None, None]
    first_rows = (
        1 + (samples * pixels + start) * heads + torch.arange(heads, device=device)[:, None]
    )

    total = value.new_zeros((), dtype=wide)
    for column, x_share in _neighbours(x, finite, width, discrete):
        for row, y_share in _neighbours(y, finite, height, discrete):
            inside = finite & (column >= 0) & (column < width) & (row >= 0) & (row < height)
            index = torch.where(inside, first_rows + (row * width + column) * heads, 0)
            shares = torch.where(inside, weights.to(wide) * x_share * y_share, 0)
            total = total + shares.unsqueeze(-2) @ torch.nn.functional.embedding(index, rows)
    return total.flatten(2).to(value.dtype)


def fused_formula(args: FusedArgs) -> Tensor:
    """The same for the fused op."""
    return formula(unfused(args))


def unfused(args: FusedArgs) -> DeformArgs:
    """The plain op's arguments, from the fused op's."""
    value, references, offsets, logits, tables, box_scale = args
    shapes, starts, shape_list, start_list, counts = tables
    if counts is None:
        counts = [offsets.shape[4]] * offsets.shape[3]
        offsets, logits = offsets.flatten(3, 4), logits.flatten(3, 4)
    sides = torch.tensor(shape_list, device=value.device).view(-1, 2) if shapes is None else shapes
    wide = torch.promote_types(value.dtype, torch.float32)
    locations = locations_of(references.to(wide), offsets.to(wide), sides, counts, box_scale)
    weights = logits.to(wide).softmax(-1)
    tables = Levels(shapes, starts, shape_list, start_list, counts)
    return DeformArgs(value, locations, weights, tables, False)


def locations_of(
    references: Tensor, offsets: Tensor, sides: Tensor, counts: Sequence[int], box_scale: float
) -> Tensor:
    """`[B, Q, M, K, 2]`, from offsets of that shape and each level's (H, W)."""
    levels = [level for level, count in enumerate(counts) for _ in range(count)]
    each = references.expand(-1, -1, len(counts), -1)[:, :, None, levels]
    if references.shape[3] == 2:
        return each + offsets / sides.to(offsets.device)[levels].flip(1)
    own_counts = [counts[level] for level in levels]
    shares: Tensor = (box_scale / torch.tensor(own_counts, dtype=torch.float64)).to(offsets)
    return each[..., :2] + offsets * shares[:, None] * each[..., 2:]


def _neighbours(
    location: Tensor, finite: Tensor, size: Tensor, discrete: bool
) -> list[tuple[Tensor, Tensor | float]]:
    """The pixels that a point reads along one axis, each with its share."""
    position = torch.where(finite, location, 0).clamp(-2, 2) * size - 0.5
    before = position.floor()
    if discrete:
        return [(torch.minimum((before.long() + 1).clamp(min=0), size - 1), 1.0)]
    return [(before.long(), before + 1 - position), (before.long() + 1, position - before)]
