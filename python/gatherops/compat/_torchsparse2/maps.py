"""Where TorchSparse 2.1 puts a layer's outputs, and which inputs each reads, in each mode."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gatherops import sparse
from gatherops._ops.sparse import same_indices
from gatherops.compat._shared.strided_sites import Ints
from gatherops.compat._torchsparse.nn_utils import get_kernel_offsets
from gatherops.compat._torchsparse.tensor import make_ntuple, require_coords
from gatherops.compat._torchsparse2.config import meaning
from gatherops.compat._torchsparse2.tensor import get_allow_negative_coordinates


class Window(NamedTuple):
    """A layer's sizes on each axis."""

    size: Ints
    stride: Ints
    padding: Ints

    @property
    def centre(self) -> Ints:
        """The taps before the middle one."""
        return tuple((k - 1) // 2 for k in self.size)

    def range_after(self, spatial_range: Ints | None) -> Ints | None:
        """TorchSparse shrinks a range so, even in a generative layer."""
        if spatial_range is None:
            return None
        axes = zip(spatial_range[1:], *self, strict=True)
        return spatial_range[0], *((n + 2 * p - k) // s + 1 for n, k, s, p in axes)


def _onto(coords: Tensor, sites: Tensor, window: Window, padding: Ints) -> sparse.KernelMap:
    settings: dict[str, Any] = {"stride": window.stride, "padding": padding}
    return sparse.kernel_map(coords, None, window.size, out_coords=sites, **settings)


def _is_inside(sites: Tensor, coords: Tensor, window: Window, out_range: Ints | None) -> Tensor:
    """Without a range, the grid ends with the last input."""
    size, stride, padding = coords.new_tensor(window)
    places, given = sites[:, 1:], coords[:, 1:]
    # The extra row lets there be no inputs, and lies beyond no other.
    extremes = torch.iinfo(torch.int32)
    inside: Tensor
    if out_range is None:
        last = pad(given, (0, 0, 0, 1), value=extremes.min).amax(0).long()
        inside = places <= (last + 2 * padding - size + 1) // stride
    else:
        inside = places < coords.new_tensor(out_range[1:])
    if not get_allow_negative_coordinates():
        return (inside & (places >= 0)).all(1)
    first = pad(given, (0, 0, 0, 1), value=extremes.max).amin(0).long()
    lowest: Tensor = (first - 2 * padding + size - 1).div(stride, rounding_mode="trunc")
    return (inside & (places >= lowest)).all(1)


def _reached(coords: Tensor, window: Window, out_range: Ints | None) -> tuple[Tensor, Any]:
    """Every window that holds an input and lies on the grid, and their map if that is known."""
    kmap = sparse.kernel_map(
        coords, None, window.size, stride=window.stride, padding=window.padding
    )
    inside = _is_inside(kmap._out_coords, coords, window, out_range)
    if same_indices.has_memory(inside) and inside.all():
        return kmap._out_coords, kmap
    return kmap._out_coords[inside], None


def _sites_by_hashmap(
    coords: Tensor, window: Window, out_range: Ints | None, floors: bool
) -> tuple[Tensor, Any]:
    """The same in the mode "hashmap", whose map is centred whatever the padding."""
    if floors or all(s in (1, k) for s, k in zip(window.stride, window.size, strict=True)):
        kmap = sparse.kernel_map(coords, None, window.stride, stride=window.stride)
        is_final = window.size == window.stride and not any(window.centre)
        return kmap._out_coords, kmap if is_final else None
    sites, kmap = _reached(coords, window, out_range)
    return sites, kmap if window.padding == window.centre else None


def strided_map(
    coords: Tensor, window: Window, out_range: Ints | None, on_the_fly: bool, floors: bool
) -> sparse.KernelMap:
    """For a layer with some stride above 1."""
    if on_the_fly:
        sites, kmap = _reached(coords, window, out_range)
    else:
        sites, kmap = _sites_by_hashmap(coords, window, out_range, floors)
    if kmap is None:
        return _onto(coords, sites, window, window.padding if on_the_fly else window.centre)
    return kmap  # type: ignore[no-any-return]


def same_sites_map(
    coords: Tensor, window: Window, out_range: Ints | None, on_the_fly: bool
) -> sparse.KernelMap:
    """For a layer with no stride."""
    if all(k % 2 for k in window.size):
        return sparse.kernel_map(coords, None, window.size, submanifold=True)
    if not on_the_fly:
        return _onto(coords, coords, window, window.centre)
    # With an even number of taps, every axis starts at the site itself.
    inputs = coords
    if out_range is not None:  # It sees no input beyond its shrunken range.
        is_hidden = (coords[:, 1:] >= coords.new_tensor(out_range[1:])).any(1, keepdim=True)
        inputs = coords.masked_fill(is_hidden, -1)
    return _onto(inputs, coords, window, (0, 0, 0))


def _scaled(coords: Tensor, window: Window) -> Tensor:
    return coords * coords.new_tensor((1, *window.stride))


def _generated(coords: Tensor, window: Window, out_range: Ints | None) -> Tensor:
    offsets = pad(get_kernel_offsets(window.size, device=coords.device), (1, 0))
    sites = (_scaled(coords, window)[:, None] + offsets).flatten(0, 1)
    if out_range is not None:
        places = sites[:, 1:].clamp(min=0).minimum(sites.new_tensor(out_range[1:]) - 1)
        sites = torch.cat([sites[:, :1], places], 1)
    return sparse.kernel_map(sites, None, 1)._out_coords


def generative_map(coords: Tensor, window: Window, out_range: Ints | None) -> sparse.KernelMap:
    """Each new site reads the window around itself, among the inputs times the stride."""
    sites, unstrided = _generated(coords, window, out_range), window._replace(stride=(1, 1, 1))
    return _onto(_scaled(coords, window), sites, unstrided, window.centre)


def window_of(kernel_size: Any, stride: Any, padding: Any) -> Window:
    """From numbers, or a number for each axis."""
    return Window(*(make_ntuple(x, 3) for x in (kernel_size, stride, padding)))


def spdownsample(
    _coords: Tensor,
    stride: Any = 2,
    kernel_size: Any = 2,
    padding: Any = 0,
    spatial_range: Ints | None = None,
    downsample_mode: str = "spconv",
) -> Tensor:
    """The sorted coordinates after a strided layer in the mode "hashmap"."""
    require_coords("spdownsample", _coords)
    floors = meaning("downsample_mode", downsample_mode)
    window = window_of(kernel_size, stride, padding)
    return _sites_by_hashmap(_coords, window, spatial_range, floors)[0]


def spupsample_generative(
    _coords: Tensor,
    stride: Any = 2,
    kernel_size: Any = 2,
    padding: Any = 0,
    spatial_range: Ints | None = None,
) -> Tensor:
    """The sorted coordinates after a generative layer."""
    require_coords("spupsample_generative", _coords)
    return _generated(_coords, window_of(kernel_size, stride, padding), spatial_range)
