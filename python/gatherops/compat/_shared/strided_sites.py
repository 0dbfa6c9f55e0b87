"""What the MinkowskiEngine and TorchSparse drop-ins share: sites that keep their input's units.

There a strided layer leaves coordinates that are multiples of a tensor stride, and the first axis
runs fastest through a kernel's taps. Maps are built on *cells*: the coordinates divided by that
stride, with the axes reversed. They then take the usual kernels, and the weights as stored.
"""

import copy
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gatherops import sparse
from gatherops._ops.sparse.kernel_map import can_be_cached
from gatherops._ops.sparse.same_indices import has_memory
from gatherops._torch import versions
from gatherops._torch.containers import register_node

Ints = tuple[int, ...]
# Up to this many cells in a coarser one, a kernel map finds the coarser sites fastest.
_MOST_TAPS = 64


class Window(NamedTuple):
    """A kernel's offsets in the coordinates' units: `first + i * step`, or else those `listed`."""

    size: Ints
    first: Ints
    step: Ints
    listed: tuple[Ints, ...] = ()

    @property
    def last(self) -> Ints:
        return tuple(
            a + (k - 1) * d for k, a, d in zip(self.size, self.first, self.step, strict=True)
        )


def _reversed(rows: Tensor, change: Callable[[Tensor, int], Tensor], by: Sequence[int]) -> Tensor:
    """Reverses the spatial axes, and changes each. Making a tensor of `by` would wait for a GPU."""
    batch, *axes = rows.unbind(1)
    changed = (x if n == 1 else change(x, n) for x, n in zip(axes[::-1], by, strict=True))
    return torch.stack([batch, *changed], 1)


def _divided(values: Sequence[int], unit: Sequence[int]) -> Ints:
    """In cells, and so with the axes reversed."""
    return tuple(value // size for value, size in zip(values, unit, strict=True))[::-1]


def _common(*values: Sequence[int]) -> Ints:
    return tuple(map(math.gcd, *values))


class StridedSites:
    """Distinct coordinates that are multiples of `unit`, with the maps that lead from them."""

    def __init__(self, cells: Tensor, unit: Ints) -> None:
        self._cells = cells
        self._unit = unit
        # A key of None stands for these sites, as a cycle would delay freeing them.
        self._maps: dict[tuple[StridedSites | None, Window], sparse.KernelMap] = {}

    @staticmethod
    def of(coords: Tensor, stride: Ints, *, on_grid: bool = False) -> "StridedSites":
        """From `[N, 1 + D]`, batch first. `on_grid` vouches that they are multiples of `stride`."""
        unit = tuple(max(size, 1) for size in stride)
        sites = StridedSites(_reversed(coords, torch.floor_divide, unit[::-1]), unit)
        # A graph cannot tell, and a unit of 1 is always right.
        if not (
            on_grid or max(unit) == 1 or (has_memory(coords) and torch.equal(sites.coords, coords))
        ):
            return StridedSites.of(coords, (1,) * len(unit))
        sites.coords = coords
        return sites

    @cached_property
    def coords(self) -> Tensor:
        """`[N, 1 + D]`, batch first."""
        return _reversed(self._cells, torch.mul, self._unit)

    @property
    def count(self) -> int:
        """The number of sites, which a tracer may not know."""
        return self._cells.shape[0]

    def rows(self, picks: Tensor) -> "StridedSites":
        """Some of the sites."""
        return StridedSites(self._cells[picks], self._unit)

    def _cells_of(self, unit: Ints) -> Tensor:
        if unit == self._unit:
            return self._cells
        return _reversed(self.coords, torch.floor_divide, unit[::-1])

    def floored(self, stride: Ints) -> "StridedSites":
        """Each coordinate, rounded down to a multiple of `stride`, in the cells' order."""
        factors = _divided(stride, self._unit)
        if _common(stride, self._unit) != self._unit or math.prod(factors) > _MOST_TAPS:
            kmap = sparse.kernel_map(self._cells_of(stride), None, 1)
            return StridedSites(kmap._out_coords, stride)
        kmap = sparse.kernel_map(self._cells, None, factors, stride=factors)
        coarse = StridedSites(kmap._out_coords, stride)
        if can_be_cached(kmap, self._cells):
            self._maps[coarse, Window(factors[::-1], (0,) * len(stride), self._unit)] = kmap
        return coarse

    def reached(self, window: Window, stride: Ints) -> "StridedSites":
        """Each coordinate plus each offset, where that is a multiple of `stride`."""
        unit = _common(self._unit, window.first, window.step, stride)
        cells, factors = self._cells_of(unit), _divided(stride, unit)
        if window.listed:
            offsets = cells.new_tensor([(0, *_divided(x, unit)) for x in window.listed])
            cells = (cells[:, None] + offsets).flatten(0, 1)
            kmap = sparse.kernel_map(cells, None, 1, stride=factors)
        else:
            padding, dilation = _divided(window.last, unit), _divided(window.step, unit)
            kmap = sparse.kernel_map(
                cells, None, window.size[::-1], stride=factors, padding=padding, dilation=dilation
            )
        return StridedSites(kmap._out_coords, stride)

    def map_onto(self, outputs: "StridedSites", window: Window) -> sparse.KernelMap:
        """The map in which an output reads these sites at its coordinate plus each offset."""
        key = None if outputs is self else outputs, window
        if key in self._maps:
            return self._maps[key]
        kmap = self._build_map(outputs, window)
        if can_be_cached(kmap, self._cells):
            self._maps[key] = kmap
        return kmap

    def _build_map(self, outputs: "StridedSites", window: Window) -> sparse.KernelMap:
        unit = _common(self._unit, outputs._unit, window.first, window.step)
        cells = self._cells_of(unit)
        onto: dict[str, Any] = {
            "out_coords": outputs._cells,
            "stride": _divided(outputs._unit, unit),
        }
        if window.listed:
            offsets = cells.new_tensor([_divided(x, unit) for x in window.listed])
            return sparse.kernel_map(cells, None, offsets=offsets, **onto)
        padding = tuple(-first for first in window.first)
        if outputs is self and padding == window.last and all(k % 2 for k in window.size):
            onto = {"submanifold": True}
        return sparse.kernel_map(
            cells,
            None,
            window.size[::-1],
            padding=_divided(padding, unit),
            dilation=_divided(window.step, unit),
            **onto,
        )


def floored_int32(name: str, coords: Tensor) -> Tensor:
    """Integer coordinates, as both libraries hold them."""
    if coords.dtype == torch.int32:
        return coords
    whole = coords.detach().floor() if coords.is_floating_point() else coords.long()
    if (
        whole.is_cpu
        and has_memory(whole)
        and not (fits := (whole >= -(2**31)) & (whole < 2**31)).all()
    ):
        raise ValueError(
            f"{name}: coordinates must be finite and fit int32, got {coords[~fits][0]}"
        )
    return whole.int()


def register_features(kind: type, attribute: str) -> None:
    """Make a class a pytree node whose one leaf is its features, for DDP and FSDP to find."""

    def settings_of(_: Any) -> None:
        if versions.is_exporting():
            raise ValueError(
                f"{kind.__name__}: it cannot enter or leave an exported program; "
                "pass its tensors instead"
            )

    def rebuild(source: Any, _: None, features: Tensor) -> Any:
        tensor = copy.copy(source)
        setattr(tensor, attribute, features)
        return tensor

    register_node(
        kind, f"{kind.__module__}.{kind.__qualname__}", (attribute,), settings_of, rebuild
    )
