"""Sparse convolution by way of PyTorch's dense one, and problems to try it on."""

import itertools
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from gatherops import sparse


@dataclass
class Geometry:
    coords: torch.Tensor
    shape: tuple
    kernel_size: tuple
    options: dict = field(default_factory=dict)

    def map(self):
        return sparse.kernel_map(self.coords, self.shape, self.kernel_size, **self.options)

    def setting(self, name, default):
        return self.options.get(name, (default,) * len(self.shape))

    @property
    def padding(self):
        if self.options.get("submanifold"):
            dilation = self.setting("dilation", 1)
            return tuple(d * (k // 2) for k, d in zip(self.kernel_size, dilation, strict=True))
        return self.setting("padding", 0)


def random_coords(rows, shape, batch=2, repeats=False, dtype=torch.int32):
    sizes = torch.Size((batch, *shape))
    cells = (
        torch.randint(sizes.numel(), (rows,)) if repeats else torch.randperm(sizes.numel())[:rows]
    )
    return torch.stack(torch.unravel_index(cells, sizes), dim=1).to(dtype)


@st.composite
def geometries(draw, axes=(1, 2, 3), repeats=False):
    torch.manual_seed(draw(st.integers(0, 2**31)))
    count = draw(st.sampled_from(axes))

    def each(*choices):
        return draw(st.tuples(*[st.sampled_from(choices)] * count))

    kind = draw(st.sampled_from(["submanifold", "strided", "transposed"]))
    kernel = each(1, 3, 3) if kind == "submanifold" else each(1, 2, 3)
    options = {"dilation": each(1, 1, 2)}
    if kind == "submanifold":
        options["submanifold"] = True
    else:
        options |= {"stride": each(1, 2, 3), "padding": each(0, 1, 2)}
    if kind == "transposed":
        extra = tuple(draw(st.integers(0, stride - 1)) for stride in options["stride"])
        options |= {"transposed": True, "output_padding": extra}
    shape = each(5, 6, 9) if count < 4 else (5,) * 4
    rows = draw(st.sampled_from([0, 1, 9, 40, 120]))
    dtype = draw(st.sampled_from([torch.int32, torch.int64]))
    return Geometry(random_coords(rows, shape, 2, repeats, dtype), shape, kernel, options)


def dense_conv(geometry, features, weight, bias=None):
    """`[2, *out_shape, Cout]`, for coordinates that do not repeat."""
    axes = len(geometry.shape)
    grid = features.new_zeros(2, *geometry.shape, features.shape[1])
    grid = grid.index_put(tuple(geometry.coords.long().T), features).movedim(-1, 1)
    window = {
        "stride": geometry.setting("stride", 1),
        "padding": geometry.padding,
        "dilation": geometry.setting("dilation", 1),
    }
    if geometry.options.get("transposed"):
        window["output_padding"] = geometry.setting("output_padding", 0)
        convolve = getattr(F, f"conv_transpose{axes}d")
        result = convolve(grid, weight.movedim((-2, -1), (0, 1)).contiguous(), bias, **window)
    else:
        convolve = getattr(F, f"conv{axes}d")
        result = convolve(grid, weight.movedim((-1, -2), (0, 1)).contiguous(), bias, **window)
    return result.movedim(1, -1)


def listed_pairs(geometry, out_shape):
    """The output coordinates, and each (input row, output row, tap), one site at a time."""
    sites = list(map(tuple, geometry.coords.tolist()))
    first = {site: row for row, site in reversed(list(enumerate(sites)))}
    taps = list(itertools.product(*map(range, geometry.kernel_size)))
    window = (geometry.setting("stride", 1), geometry.padding, geometry.setting("dilation", 1))
    found = []
    for (batch, *cell), row in first.items():
        for number, tap in enumerate(taps):
            axes = list(zip(cell, tap, *window, strict=True))
            if geometry.options.get("transposed"):
                output = [x * s - p + k * d for x, k, s, p, d in axes]
            else:
                output = [(x + p - k * d) / s for x, k, s, p, d in axes]
            inside = out_shape is None or all(
                0 <= x < n for x, n in zip(output, out_shape, strict=True)
            )
            if inside and all(x % 1 == 0 for x in output):
                found.append((row, (batch, *map(int, output)), number))
    submanifold = geometry.options.get("submanifold")
    outputs = sites if submanifold else sorted({site for _, site, _ in found})
    rows_at = {}
    for row, site in enumerate(outputs):
        rows_at.setdefault(site, []).append(row)
    pairs = [
        (out if submanifold and tap == len(taps) // 2 else row, out, tap)
        for row, site, tap in found
        for out in rows_at.get(site, ())
    ]
    return [list(site) for site in outputs], sorted(pairs)


def pair_conv(features, weight, pairs, num_out):
    ins, outs, taps = pairs
    products = (features[ins, None] @ weight.flatten(0, -3)[taps]).squeeze(1)
    return features.new_zeros(num_out, weight.shape[-1]).index_add(0, outs, products)


def with_gradients(function, inputs, grad_output, dtype=None):
    """The result, then each input's gradient."""
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    output = function(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, grad_output.to(output.dtype))]


def _entries(rows, weights):
    rows = rows if rows.dim() == 2 else rows[:, None]
    return rows.long(), torch.ones(rows.shape) if weights is None else weights.reshape(rows.shape)


def gather(features, rows, weights=None):
    rows, weights = _entries(rows, weights)
    terms = features[rows] * weights.to(features.dtype)[..., None]
    return terms.where(rows[..., None] >= 0, 0).sum(1)


def scatter(values, rows, weights=None, *, num_rows, reduce="sum"):
    """`max` and `min` along an axis give the first of a tie the gradient, as we do."""
    rows, weights = _entries(rows, weights)
    terms = (values[:, None] * weights.to(values.dtype)[..., None]).flatten(0, 1)
    result = terms[:0].sum(0).repeat(int(num_rows), 1)
    for row in rows[rows >= 0].unique():
        reduced = getattr(terms[rows.flatten() == row], reduce)(0)
        result[row] = reduced[0] if reduce in ("max", "min") else reduced
    return result
