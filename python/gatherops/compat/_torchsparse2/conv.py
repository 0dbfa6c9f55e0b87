"""TorchSparse 2.1's convolution, and what it keeps in a tensor's `_caches`."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from gatherops import sparse
from gatherops._ops.sparse import same_indices
from gatherops._ops.sparse.conv import reset_uniform
from gatherops._ops.sparse.kernel_map import can_be_cached, if_it_leads_to, kernel_sizes
from gatherops.compat._shared.strided_sites import Ints
from gatherops.compat._shared.tap_conv import TapConvolution, convolve
from gatherops.compat._torchsparse.tensor import make_ntuple, require_coords
from gatherops.compat._torchsparse2 import maps
from gatherops.compat._torchsparse2.config import mode_in
from gatherops.compat._torchsparse2.tensor import SparseTensor


class _Step:
    """A map, and the ranges on its two sides. Not a dataclass, which FSDP would take apart."""

    def __init__(
        self, kmap: sparse.KernelMap, in_range: Ints | None, out_range: Ints | None
    ) -> None:
        self.kmap, self.in_range, self.out_range = kmap, in_range, out_range

    def starts_from(self, coords: Tensor) -> bool:
        own = self.kmap._inputs.coords
        assert own is not None
        is_alike = (coords.dtype, coords.device) == (own.dtype, own.device)
        return is_alike and same_indices.are_equal(coords, own)


def _step_down(input: SparseTensor, window: maps.Window, dilation: Ints, config: Any) -> _Step:
    # As in TorchSparse, the key has neither the padding nor the mode.
    key = input.stride, window.size, window.stride, dilation
    step: _Step | None = input._caches.kmaps.get(key)
    if step is None or not step.starts_from(input.coords):
        out_range, on_the_fly = (
            window.range_after(input.spatial_range),
            mode_in(config, "kmap_mode"),
        )
        if max(window.stride) == 1:
            kmap = maps.same_sites_map(input.coords, window, out_range, on_the_fly)
        else:
            floors = mode_in(config, "downsample_mode")
            kmap = maps.strided_map(input.coords, window, out_range, on_the_fly, floors)
        step = _Step(kmap, input.spatial_range, out_range)
        if can_be_cached(kmap, input.coords):
            input._caches.kmaps[key] = step
    return step


def _step_up(input: SparseTensor, key: tuple[Ints, ...]) -> _Step:
    message = (
        "conv3d: a transposed layer's input must be on the rows that an earlier layer gave, "
        f"with kernel_size {key[1]} and stride {key[2]}"
    )
    step: _Step | None = input._caches.kmaps.get(key)
    if step is None:
        raise ValueError(message)
    kmap = if_it_leads_to(step.kmap, input.coords, message).inverse()
    return _Step(kmap, step.out_range, step.in_range)


def conv3d(
    input: SparseTensor,
    weight: Tensor,
    kernel_size: Any,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    config: Any = None,
    transposed: bool = False,
    generative: bool = False,
    training: bool = False,
    *,
    _activation: str | None = None,
) -> SparseTensor:
    """Convolve with `weight [K, Cin, Cout]`, or `[Cin, Cout]` for one tap and no stride.

    TorchSparse ignores the dilation, and checkpoints were trained so.
    """
    window, dilation = maps.window_of(kernel_size, stride, padding), make_ntuple(dilation, 3)
    if min(*window.size, *window.stride, *dilation) < 1:
        raise ValueError(
            f"conv3d: kernel_size, stride and dilation must be positive, "
            f"got {window.size}, {window.stride} and {dilation}"
        )
    feats, caches = input.feats, input._caches
    if max(*window.size, *window.stride) == 1:
        output = input._like(convolve(feats, weight, None, bias, _activation))
        caches.cmaps.setdefault(output.stride, (output.coords, output.spatial_range))
        return output

    require_coords("conv3d", input.coords)
    axes = zip(input.stride, window.stride, strict=True)
    out_stride = tuple(t // s if transposed else t * s for t, s in axes)
    if not transposed:
        step = _step_down(input, window, dilation, config)
    elif generative:
        out_range = window.range_after(input.spatial_range)
        step = _Step(maps.generative_map(input.coords, window, out_range), None, out_range)
        caches.kmaps = {}
        caches.cmaps.pop(out_stride, None)
    else:
        step = _step_up(input, (out_stride, window.size, window.stride, dilation))

    if torch.float16 in (feats.dtype, weight.dtype):
        feats, weight, bias = feats.half(), weight.half(), None if bias is None else bias.half()
    # In a weight, x runs fastest through an odd number of taps, and z through an even one.
    is_reversed = math.prod(window.size) % 2 == 1
    feats = convolve(feats, weight, step.kmap, bias, _activation, is_reversed=is_reversed)
    keeps_sites = max(window.stride) == 1 and not generative
    coords = input.coords if keeps_sites else same_indices.copy_of(step.kmap._out_coords)
    caches.cmaps.setdefault(out_stride, (coords, step.out_range))
    return SparseTensor(feats, coords, out_stride, step.out_range, _caches=caches)


class Conv3d(TapConvolution):
    """Its kernel is `[K, Cin, Cout]`, or `[Cin, Cout]` for one tap and no stride."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        bias: bool = False,
        transposed: bool = False,
        generative: bool = False,
        config: Any = None,
    ) -> None:
        super().__init__()
        if generative and not transposed:
            raise ValueError("Conv3d: a generative layer must be transposed")
        window = maps.window_of(kernel_sizes("Conv3d", kernel_size, 3), stride, padding)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride, self.dilation = window.size, window.stride, dilation
        axes = zip(*window, strict=True)
        self.padding = tuple(k // 2 if k % 2 and s == 1 else p for k, s, p in axes)
        self.transposed, self.generative, self._config = transposed, generative, config
        self.kernel_volume = math.prod(self.kernel_size)
        taps = (self.kernel_volume,) if max(*window.size, *window.stride) > 1 else ()
        self.kernel = nn.Parameter(torch.empty(*taps, in_channels, out_channels))
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the parameters uniformly, by the fan of the inputs or of the outputs."""
        channels = self.out_channels if self.transposed else self.in_channels
        reset_uniform(channels * self.kernel_volume, self.kernel, self.bias)

    def forward(self, input: SparseTensor) -> SparseTensor:
        """Apply the layer."""
        window = self.kernel_size, self.bias, self.stride, self.padding, self.dilation
        kind = self.transposed, self.generative
        return conv3d(
            input, self.kernel, *window, self._config, *kind, _activation=self._activation
        )

    def extra_repr(self) -> str:
        """The layer's settings."""
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding}, transposed={self.transposed}"
        )
