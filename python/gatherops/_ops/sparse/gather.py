"""A weighted gather of rows, and its adjoint. Sums have a fixed order, and nothing waits."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from gatherops._ops.sparse.pool import require_rows
from gatherops._torch import checks, onnx_target
from gatherops._torch.tensors import widened


def gather(features: Tensor, rows: Tensor, weights: Tensor | None = None) -> Tensor:
    """`output[m] = sum over k of weights[m, k] * features[rows[m, k]]`, as `[M, C]`.

    Differentiable in the features and the weights.

    Args:
        features: `[N, C]`.
        rows: `[M, K]` or `[M]`, int32 or int64. An entry of -1 adds nothing.
        weights: Shaped as `rows`; by default ones.
    """
    require_rows("sparse.gather", features=features)
    count = features.shape[0]
    rows, weights = _checked("sparse.gather", features, rows, weights, count)
    # Two more rows: zeros for -1, and NaN for what a GPU could not refuse.
    table = pad(pad(widened(features).contiguous(), (0, 0, 0, 1)), (0, 0, 0, 1), value=torch.nan)
    picks = torch.where(
        rows == -1, count, rows.masked_fill((rows < 0) | (rows >= count), count + 1)
    )
    ends = torch.arange(rows.shape[0] + 1, device=rows.device) * rows.shape[1]
    weights = None if weights is None else weights.flatten()
    return _sum_bags(table, picks.flatten(), ends, weights).to(features.dtype)


def scatter(
    values: Tensor, rows: Tensor, weights: Tensor | None = None, *, num_rows: int
) -> Tensor:
    """The adjoint of `gather`: adds `weights[m, k] * values[m]` to row `rows[m, k]` of zeros.

    It gives `[num_rows, C]` for `values` of `[M, C]`, and is differentiable likewise.
    """
    name = "sparse.scatter"
    require_rows(name, values=values)
    (num_rows,) = checks.int_list(name, "num_rows", [num_rows])
    rows, weights = _checked(name, values, rows, weights, num_rows)
    if rows.shape[0] != values.shape[0]:
        raise ValueError(
            f"{name}: rows must have an entry for each of the {values.shape[0]} values, "
            f"got shape {list(rows.shape)}"
        )
    # One more bag takes what adds to no row.
    targets, order = (
        rows.masked_fill(rows < 0, num_rows).clamp(max=num_rows).flatten().sort(stable=True)
    )
    ends = torch.searchsorted(targets, torch.arange(num_rows + 2, device=rows.device))
    weights = None if weights is None else weights.flatten()[order]
    table = widened(values).contiguous()
    sums = _sum_bags(table, order // max(rows.shape[1], 1), ends, weights)
    return sums[:num_rows].to(values.dtype)


def _sum_bags(table: Tensor, picks: Tensor, ends: Tensor, weights: Tensor | None) -> Tensor:
    if table.shape[1] == 0:
        return table.sum(0).expand(ends.shape[0] - 1, 0)
    weights = None if weights is None else weights.to(table.dtype)
    return embedding_bag(picks, table, ends[:-1], mode="sum", per_sample_weights=weights)


def _checked(
    name: str, data: Tensor, rows: Tensor, weights: Tensor | None, count: int
) -> tuple[Tensor, Tensor | None]:
    """`rows` as an int64 matrix, and the weights likewise, with zeros at -1."""
    given = {"rows": rows} | checks.present(weights=weights)
    checks.require_tensors(name, **given)
    checks.require_indices(name, rows=rows)
    for argument, tensor in given.items():
        if tensor.device != data.device:
            raise ValueError(f"{name}: {argument} must be on {data.device}, got {tensor.device}")
    if rows.dim() not in (1, 2):
        raise ValueError(f"{name}: rows must have shape [M, K] or [M], got {list(rows.shape)}")
    if weights is not None and not weights.is_floating_point():
        raise TypeError(f"{name}: weights must be floating-point, got {weights.dtype}")
    if weights is not None and weights.shape != rows.shape:
        raise ValueError(
            f"{name}: weights must have the shape of rows, {list(rows.shape)}, "
            f"got {list(weights.shape)}"
        )
    outside = (rows < -1) | (rows >= count)
    if torch.compiler.is_compiling():
        rows = onnx_target.checked(rows, ~outside.any(), f"{name}: rows must be -1 or a row")
    elif count < 0:
        raise ValueError(f"{name}: num_rows must be at least 0, got {count}")
    elif rows.is_cpu and outside.any():
        raise ValueError(
            f"{name}: rows must be -1 or one of the {count} rows, got {int(rows[outside][0])}"
        )
    if rows.dim() == 1:
        rows, weights = rows[:, None], None if weights is None else weights[:, None]
    return rows.long(), None if weights is None else weights.masked_fill(rows == -1, 0)
