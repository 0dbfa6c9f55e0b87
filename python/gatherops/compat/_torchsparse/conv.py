"""TorchSparse's convolution, and what it keeps in a tensor's `kmaps`."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from gatherops import sparse
from gatherops._ops.sparse import same_indices
from gatherops.compat._shared.strided_sites import Ints, StridedSites, Window
from gatherops.compat._shared.tap_conv import convolve
from gatherops.compat._torchsparse.tensor import SparseTensor, make_ntuple, require_coords


class _Level:
    """Sites, and the coordinates that the model holds of them and may edit."""

    def __init__(self, coords: Tensor, stride: Ints, *, on_grid: bool = False) -> None:
        self._own, self._given = same_indices.copy_of(coords), coords
        batch_first = torch.cat([self._own[:, 3:], self._own[:, :3]], 1)
        self.sites = StridedSites.of(batch_first, stride, on_grid=on_grid)

    @cached_property
    def mirrored(self) -> StridedSites:
        """The sites with their axes reversed, so that z runs fastest through taps and new rows."""
        return StridedSites.of(self._own.flip(1), self.sites._unit[::-1], on_grid=True)

    def holds(self, coords: Tensor) -> bool:
        own = self._own
        return (coords.dtype, coords.device) == (own.dtype, own.device) and same_indices.are_equal(
            coords, own
        )

    @property
    def coords(self) -> Tensor:
        if not self.holds(self._given):
            self._given = same_indices.copy_of(self._own)
        return self._given


class _Step:
    """A map, with the levels on its two sides. Not a dataclass, which FSDP would take apart.

    If it is mirrored, z runs fastest through the map's taps, and not x.
    """

    def __init__(
        self, fine: _Level, coarse: _Level, kmap: sparse.KernelMap, is_mirrored: bool
    ) -> None:
        self.fine, self.coarse, self.kmap, self.is_mirrored = fine, coarse, kmap, is_mirrored

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"is_mirrored": False} | state)  # Format version 2 has no such steps.


def window_of(size: Ints, step: Ints) -> Window:
    """An even axis has one offset more above 0 than below."""
    return Window(size, tuple(-((k - 1) // 2) * d for k, d in zip(size, step, strict=True)), step)


def _is_stored_mirrored(size: Ints) -> bool:
    """In a weight, x runs fastest through an odd number of taps, and z through an even one."""
    return math.prod(size) % 2 == 0


def _level_of(input: SparseTensor) -> _Level:
    known: _Level | None = input.kmaps.get(input.stride)
    if known is None or not known.holds(input.coords):
        known = _Level(input.coords, input.stride)
        input.kmaps[input.stride] = known
    return known


def downsampled(sites: StridedSites, stride: Ints, size: Ints, tensor_stride: Ints) -> StridedSites:
    """The sites after a stride."""
    coarse = tuple(map(math.prod, zip(tensor_stride, stride, strict=True)))
    if all(s in (1, k) for s, k in zip(stride, size, strict=True)):
        return sites.floored(coarse)
    # The extra row lets there be no sites.
    lowest = pad(sites.coords[:, 1:], (0, 0, 0, 1), value=2**31 - 1).amin(0)
    reached = sites.reached(window_of(size, tensor_stride), coarse)
    return reached.rows((reached.coords[:, 1:] >= lowest).all(1))


def _step_down(input: SparseTensor, size: Ints, stride: Ints, dilation: Ints) -> _Step:
    fine, key = _level_of(input), (input.stride, size, stride, dilation)
    step: _Step | None = input.kmaps.get(key)
    if step is None or step.fine is not fine:
        coarse = fine
        if max(stride) > 1:
            mirrored = downsampled(fine.mirrored, stride[::-1], size[::-1], input.stride[::-1])
            coarse = _Level(mirrored.coords.flip(1), mirrored._unit[::-1], on_grid=True)
            coarse.mirrored = mirrored
        # TorchSparse 1.4 ignores the dilation, and checkpoints were trained so.
        if _is_stored_mirrored(size):
            window = window_of(size[::-1], input.stride[::-1])
            kmap = fine.mirrored.map_onto(coarse.mirrored, window)
        else:
            kmap = fine.sites.map_onto(coarse.sites, window_of(size, input.stride))
        step = input.kmaps[key] = _Step(fine, coarse, kmap, _is_stored_mirrored(size))
    return step


def _step_up(input: SparseTensor, key: tuple[Ints, ...]) -> _Step:
    step: _Step | None = input.kmaps.get(key)
    if step is None or not step.coarse.holds(input.coords):
        raise ValueError(
            "conv3d: a transposed layer's input must be on the rows that an earlier layer gave, "
            f"with kernel_size {key[1]} and stride {key[2]}"
        )
    return step


def conv3d(
    input: SparseTensor,
    weight: Tensor,
    kernel_size: Any,
    bias: Tensor | None = None,
    stride: Any = 1,
    dilation: Any = 1,
    transposed: bool = False,
    *,
    _activation: str | None = None,
) -> SparseTensor:
    """Convolve with `weight [K, Cin, Cout]`, or `[Cin, Cout]` for one tap."""
    size, stride, dilation = (make_ntuple(x, 3) for x in (kernel_size, stride, dilation))
    if min(*size, *stride, *dilation) < 1:
        raise ValueError(
            f"conv3d: kernel_size, stride and dilation must be positive, "
            f"got {size}, {stride} and {dilation}"
        )
    if max(*size, *stride) == 1:
        output = input._like(convolve(input.feats, weight, None, bias, _activation))
        output.cmaps.setdefault(output.stride, output.coords)
        return output

    require_coords("conv3d", input.coords)
    axes = list(zip(input.stride, stride, strict=True))
    if transposed:
        out_stride = tuple(t // s for t, s in axes)
        step = _step_up(input, (out_stride, size, stride, dilation))
        level, kmap = step.fine, step.kmap.inverse()
    else:
        out_stride = tuple(map(math.prod, axes))
        step = _step_down(input, size, stride, dilation)
        level, kmap = step.coarse, step.kmap
    # Only a step in a pickle of format version 2 can differ from its weight.
    is_reversed = _is_stored_mirrored(size) and not step.is_mirrored
    feats = convolve(input.feats, weight, kmap, bias, _activation, is_reversed=is_reversed)
    coords = input.coords if step.fine is step.coarse else level.coords
    output = SparseTensor(feats, coords, out_stride, cmaps=input.cmaps, kmaps=input.kmaps)
    # Last, as the compilers of torch 2.6 to 2.9 drop the older items of an edited dict passed on.
    output.kmaps[out_stride] = level
    output.cmaps.setdefault(out_stride, coords)
    return output
