"""The torch ops that build kernel maps."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gatherops import _C
from gatherops._torch.op import Op

# How the ops take a map. src/ops/sparse/map_data.h explains the tensors.
MAP_SCHEMA = (
    "Tensor tap_starts, Tensor in_order, Tensor in_own, Tensor in_other, "
    "Tensor out_order, Tensor out_own, Tensor out_other"
)


class MapTensors(NamedTuple):
    tap_starts: Tensor
    in_order: Tensor
    in_own: Tensor
    in_other: Tensor
    out_order: Tensor
    out_own: Tensor
    out_other: Tensor


class Window(NamedTuple):
    coords: Tensor
    spatial_shape: Sequence[int]
    kernel_size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    output_padding: Sequence[int]
    submanifold: bool
    transposed: bool


class MapArgs(NamedTuple):
    window: Window
    keep_repeats: bool = False


class OntoArgs(NamedTuple):
    window: Window
    out_coords: Tensor | None
    offsets: Tensor | None


class PairArgs(NamedTuple):
    in_rows: Tensor
    out_rows: Tensor
    taps: Tensor
    num_in: int
    num_out: int
    kernel_size: Sequence[int]


def _build(kernel: Callable[..., Any], *inputs: Any) -> tuple[Tensor, ...]:
    """Maps are cached and reused, and training could not save one made of inference tensors."""
    if not torch.is_inference_mode_enabled():
        return tuple(kernel(*inputs))
    with torch.inference_mode(False):
        return tuple(kernel(*inputs))


def map_sorted_sites(args: MapArgs) -> tuple[Tensor, ...]:
    """`map_op` for sites that are known to be sorted. A submanifold map then does not wait."""
    kernel = functools.partial(_C.sparse_kernel_map, is_sorted=True)
    return _build(kernel, *args.window, args.keep_repeats)


def _find_pairs_onto(args: OntoArgs) -> tuple[Tensor, ...]:
    """An op cannot return one tensor twice."""
    keep_repeats = False
    *others, in_coords, out_order, out_coords = _C.sparse_kernel_map(
        *args.window, keep_repeats, args.out_coords, args.offsets
    )
    out_coords = out_coords.clone() if out_coords is in_coords else out_coords
    return (*others, in_coords, out_order, out_coords)


def _new_map(coords: Tensor, taps: Any, pairs: Any, outputs: Any) -> tuple[Tensor, ...]:
    return (
        coords.new_empty(taps + 1, dtype=torch.int64),
        *(coords.new_empty(size, dtype=torch.int32) for size in (coords.shape[0], pairs, pairs)),
        coords.new_empty(coords.shape),
        coords.new_empty(outputs, dtype=torch.int32),
        coords.new_empty((outputs, coords.shape[1])),
    )


def _onto_fake(args: OntoArgs) -> tuple[Tensor, ...]:
    if args.out_coords is None:
        raise ValueError("kernel_map: offsets must come with out_coords")
    pairs = torch.library.get_ctx().new_dynamic_size()
    taps = math.prod(args.window.kernel_size) if args.offsets is None else args.offsets.shape[0]
    return _new_map(args.window.coords, taps, pairs, args.out_coords.shape[0])


def _map_fake(args: MapArgs) -> tuple[Tensor, ...]:
    """A submanifold map leaves the last two empty: an op cannot return one tensor twice."""
    context, window = torch.library.get_ctx(), args.window
    pairs = context.new_dynamic_size()
    outputs = 0 if window.submanifold else context.new_dynamic_size()
    return _new_map(window.coords, math.prod(window.kernel_size), pairs, outputs)


def _pairs_fake(args: PairArgs) -> tuple[Tensor, ...]:
    pairs = args.in_rows.shape[0]
    sizes = (args.num_in, pairs, pairs, args.num_out, pairs, pairs)
    return (
        args.in_rows.new_empty(math.prod(args.kernel_size) + 1, dtype=torch.int64),
        *(args.in_rows.new_empty(size, dtype=torch.int32) for size in sizes),
    )


_SEVEN_TENSORS = f"({', '.join(['Tensor'] * 7)})"
_WINDOW_SCHEMA = (
    "Tensor coords, SymInt[] spatial_shape, int[] kernel_size, int[] stride, int[] padding, "
    "int[] dilation, int[] output_padding, bool submanifold, bool transposed"
)
map_op = Op(
    f"sparse_kernel_map({_WINDOW_SCHEMA}, bool keep_repeats=False) -> {_SEVEN_TENSORS}",
    MapArgs,
    _map_fake,
    kernel=lambda args: _build(_C.sparse_kernel_map, *args.window, args.keep_repeats),
    tags=("dynamic_output_shape", "cudagraph_unsafe"),
)
onto_op = Op(
    f"sparse_kernel_map_onto({_WINDOW_SCHEMA}, Tensor? out_coords, Tensor? offsets) -> "
    f"{_SEVEN_TENSORS}",
    OntoArgs,
    _onto_fake,
    kernel=lambda args: _build(_find_pairs_onto, args),
    tags=("dynamic_output_shape", "cudagraph_unsafe"),
)
pairs_op = Op(
    "sparse_map_from_pairs(Tensor in_rows, Tensor out_rows, Tensor taps, SymInt num_in, "
    f"SymInt num_out, int[] kernel_size) -> {_SEVEN_TENSORS}",
    PairArgs,
    _pairs_fake,
    kernel=lambda args: _build(_C.sparse_map_from_pairs, *args),
    tags=("cudagraph_unsafe",),
)
