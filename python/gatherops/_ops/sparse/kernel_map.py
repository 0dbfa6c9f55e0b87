"""Kernel maps: which input row each output row reads through each tap."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gatherops._ops.sparse import same_indices
from gatherops._ops.sparse.map_ops import (
    MapArgs,
    MapTensors,
    OntoArgs,
    PairArgs,
    Window,
    map_op,
    map_sorted_sites,
    onto_op,
    pairs_op,
)
from gatherops._torch import checks, private
from gatherops._torch.containers import register_node, same_objects

PerAxis = int | Sequence[int]

MAX_AXES = 7
_MAX_TAPS = 2**24
_MAX_SPARE_TAPS = 27


class _Side(NamedTuple):
    order: Tensor
    own: Tensor
    other: Tensor
    coords: Tensor | None = None
    shape: tuple[int, ...] | None = None

    def lists(self) -> tuple[Tensor, Tensor, Tensor]:
        # By name, because torch 2.6's compiler cannot slice a named tuple.
        return self.order, self.own, self.other


class KernelMap:
    """The pairs (input row, output row) of each tap. One map serves any number of layers.

    Make one with `kernel_map` or `KernelMap.from_pairs`.
    """

    def __init__(
        self, kernel_size: tuple[int, ...], tap_starts: Tensor, inputs: _Side, outputs: _Side
    ) -> None:
        self._kernel_size = kernel_size
        self._tap_starts = tap_starts
        self._inputs = inputs
        self._outputs = outputs

    @staticmethod
    def from_pairs(
        in_rows: Tensor,
        out_rows: Tensor,
        taps: Tensor,
        *,
        num_in: int,
        num_out: int,
        kernel_size: PerAxis,
    ) -> "KernelMap":
        """Make a map in which `out_rows[i]` reads `in_rows[i]` through `taps[i]`.

        Args:
            in_rows: `[P]`, int32 or int64, like the next two. Pairs may come in any order, and a
                repeated pair counts each time.
            out_rows: `[P]`.
            taps: `[P]`: positions in the kernel, in row-major order.
            num_in: The number of input rows.
            num_out: The number of output rows.
            kernel_size: The weight's leading axes. A single number means one axis.
        """
        name = "KernelMap.from_pairs"
        checks.require_tensors(name, in_rows=in_rows, out_rows=out_rows, taps=taps)
        sizes = checks.int_list(name, "kernel_size", _as_sequence(kernel_size, 1))
        num_in, num_out = checks.int_list(name, "num_in and num_out", (num_in, num_out))
        starts, *sides = pairs_op(PairArgs(in_rows, out_rows, taps, num_in, num_out, sizes))
        inputs, outputs = (_Side(sides[i], sides[i + 1], sides[i + 2]) for i in (0, 3))
        return KernelMap(tuple(sizes), starts, inputs, outputs)

    @property
    def out_coords(self) -> Tensor | None:
        """A new `[num_out, 1 + ndim]`, of the input's dtype. None for a map from pairs."""
        return None if self._outputs.coords is None else same_indices.copy_of(self._out_coords)

    @property
    def _out_coords(self) -> Tensor:
        """The map's own, which no program may get hold of."""
        assert self._outputs.coords is not None
        return self._outputs.coords

    @property
    def _in_coords(self) -> Tensor:
        assert self._inputs.coords is not None
        return self._inputs.coords

    @property
    def out_shape(self) -> tuple[int, ...] | None:
        """The output grid. None for a map from pairs, or on an unbounded grid."""
        return self._outputs.shape

    @property
    def kernel_size(self) -> tuple[int, ...]:
        """The leading axes of a weight that goes with this map."""
        return self._kernel_size

    @property
    def num_in(self) -> int:
        """The number of input rows."""
        return self._inputs.order.shape[0]

    @property
    def num_out(self) -> int:
        """The number of output rows."""
        return self._outputs.order.shape[0]

    @property
    def num_pairs(self) -> int:
        """The number of pairs. A convolution costs `Cin * Cout` multiply-adds for each."""
        room = self._outputs.own.shape[0]
        # Only a `layer_map` has spare room.
        if same_indices.has_memory(self._tap_starts) and room == self.num_out * (
            len(self._tap_starts) - 1
        ):
            return int(self._tap_starts[-1])
        return room

    def inverse(self) -> "KernelMap":
        """The same pairs and taps the other way around: back to the input rows, in their order."""
        return KernelMap(self._kernel_size, self._tap_starts, self._outputs, self._inputs)

    def pairs(self) -> tuple[Tensor, Tensor, Tensor]:
        """`(in_rows, out_rows, taps)` as int64 vectors, sorted by tap."""
        count = self.num_pairs
        taps = torch.repeat_interleave(self._tap_starts.diff(), output_size=count)
        in_rows = self._inputs.order[self._outputs.other.narrow(0, 0, count)]
        return (
            in_rows.long(),
            self._outputs.order[self._outputs.own.narrow(0, 0, count)].long(),
            taps,
        )

    def _slots(self) -> list[Tensor | None]:
        inputs, outputs = self._inputs, self._outputs
        return [self._tap_starts, *inputs.lists(), inputs.coords, *outputs.lists(), outputs.coords]

    @property
    def _tensors(self) -> list[Tensor]:
        """Each once: export would merge two inputs that are one tensor, for every later map."""
        distinct: list[Tensor] = []
        for tensor in self._slots():
            if tensor is not None and not any(tensor is other for other in distinct):
                distinct.append(tensor)
        return distinct

    def __repr__(self) -> str:
        return (
            f"KernelMap(num_in={self.num_in}, num_out={self.num_out}, "
            f"num_pairs={self.num_pairs}, kernel_size={self.kernel_size})"
        )


def _settings(kmap: KernelMap) -> tuple[Any, ...]:
    tensors = kmap._tensors
    places = tuple(
        next((i for i, tensor in enumerate(tensors) if tensor is slot), None)
        for slot in kmap._slots()
    )
    return kmap.kernel_size, kmap._inputs.shape, kmap._outputs.shape, places


def _rebuild(source: KernelMap | None, settings: Any, tensors: list[Tensor]) -> KernelMap:
    if source is not None and same_objects(tensors, source._tensors):
        return source
    kernel_size, in_shape, out_shape, places = settings
    slots: list[Any] = [None if place is None else tensors[place] for place in places]
    sides = _Side._make([*slots[1:5], in_shape]), _Side._make([*slots[5:], out_shape])
    return KernelMap(kernel_size, slots[0], *sides)


register_node(KernelMap, "gatherops.sparse.KernelMap", ("_tensors",), _settings, _rebuild)
torch.serialization.add_safe_globals([KernelMap, _Side])


def kernel_map(
    coords: Tensor,
    spatial_shape: Sequence[int] | None,
    kernel_size: PerAxis | None = None,
    *,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    submanifold: bool = False,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    out_coords: Tensor | None = None,
    offsets: Tensor | None = None,
    keep_repeats: bool = False,
) -> KernelMap:
    """Find the output sites of a sparse convolution, and the inputs that each one reads.

    There is an output wherever an input lies in the window, and outputs are sorted by coordinate.
    Where coordinates repeat, the lowest-numbered row stands for the site, unless `keep_repeats`.

    Args:
        coords: `[N, 1 + ndim]`, int32 or int64, batch first, in any row order.
        spatial_shape: The grid's 1 to 7 sizes. Nothing is allocated for each cell. None is an
            unbounded grid, on which coordinates may be negative.
        kernel_size: One number or one for each axis, like the next three and `output_padding`.
        stride: As in `torch.nn.Conv3d`.
        padding: As in `torch.nn.Conv3d`.
        dilation: As in `torch.nn.Conv3d`.
        submanifold: Keep the input rows and their order, and centre an odd kernel on each. The
            centre tap reads the row itself.
        transposed: As in `torch.nn.ConvTranspose3d`.
        output_padding: As in `torch.nn.ConvTranspose3d`.
        out_coords: `[Nout, 1 + ndim]`, of the dtype of `coords`: the output rows, in their order.
        offsets: `[K, ndim]`, in place of `kernel_size`, `padding` and `dilation`; it needs
            `out_coords`. Through tap k, the output at c reads the input at
            `c * stride + offsets[k]`. If `transposed`, the two change places.
        keep_repeats: Every row of a repeated coordinate has pairs, as in spconv. It excludes
            `out_coords`.

    Raises:
        TypeError: For a wrong type or dtype.
        ValueError: For a coordinate outside the grid, or any other bad argument.
    """
    name = "kernel_map"
    given = checks.present(out_coords=out_coords, offsets=offsets)
    checks.require_tensors(name, coords=coords, **given)
    shape = [] if spatial_shape is None else checks.int_list(name, "spatial_shape", spatial_shape)
    if spatial_shape is not None and not shape:
        raise ValueError(f"{name}: spatial_shape must have 1 to 7 axes or be None, got {shape}")
    axes = len(shape) or spatial_axes(name, coords)
    if (kernel_size is None) == (offsets is None):
        raise TypeError(f"{name}: kernel_size must be given, unless offsets are, got {kernel_size}")
    window = Window(
        coords,
        shape,
        kernel_size=kernel_sizes(name, 1 if kernel_size is None else kernel_size, axes),
        stride=per_axis(name, "stride", stride, axes),
        padding=per_axis(name, "padding", padding, axes),
        dilation=per_axis(name, "dilation", dilation, axes),
        output_padding=per_axis(name, "output_padding", output_padding, axes),
        submanifold=bool(submanifold),
        transposed=bool(transposed),
    )
    if keep_repeats and given:
        raise ValueError(f"{name}: keep_repeats must not come with out_coords or offsets")
    if given:
        sizes = tuple(window.kernel_size) if offsets is None else (offsets.shape[0],)
        return _assembled(window, sizes, onto_op(OntoArgs(window, out_coords, offsets)))
    tensors = map_op(MapArgs(window, bool(keep_repeats)))
    kmap = _assembled(window, tuple(window.kernel_size), tensors)
    if not submanifold:
        same_indices.note_sorted(kmap._out_coords, kmap.out_shape)
    return kmap


def layer_map(
    coords: Tensor, shape: Sequence[int], kernel_size: PerAxis, **settings: Any
) -> KernelMap:
    """`kernel_map` for a layer. On a GPU, a submanifold map on another's outputs does not wait.

    Its lists then have room for every row and tap, so large kernels still wait.
    """
    name = "kernel_map"
    if settings.get("submanifold") and same_indices.are_known_sorted(coords, shape):
        axes = len(shape)
        sizes = kernel_sizes(name, kernel_size, axes)
        if math.prod(sizes) <= _MAX_SPARE_TAPS:
            window = Window(
                coords,
                shape,
                sizes,
                stride=per_axis(name, "stride", settings.get("stride", 1), axes),
                padding=per_axis(name, "padding", settings.get("padding", 0), axes),
                dilation=per_axis(name, "dilation", settings.get("dilation", 1), axes),
                output_padding=(0,) * axes,
                submanifold=True,
                transposed=False,
            )
            args = MapArgs(window, settings.get("keep_repeats", False))
            return _assembled(window, sizes, map_sorted_sites(args))
    return kernel_map(coords, shape, kernel_size, **settings)


def _assembled(window: Window, sizes: tuple[int, ...], tensors: tuple[Tensor, ...]) -> KernelMap:
    starts, in_order, ins, outs, in_coords, out_order, out_coords = tensors
    shape = window.spatial_shape
    same_indices.note_equal(in_coords, window.coords)
    inputs = _Side(in_order, ins, outs, in_coords, tuple(shape) or None)
    if window.submanifold:
        outputs = _Side(in_order, outs, ins, in_coords, inputs.shape)
    else:
        out_shape = [_out_size(window, axis) for axis in range(len(shape))]
        outputs = _Side(out_order, outs, ins, out_coords, tuple(out_shape) or None)
    return KernelMap(sizes, starts, inputs, outputs)


def spatial_axes(op_name: str, coords: Tensor) -> int:
    """The number of columns after the batch index."""
    if coords.dim() != 2 or not 1 <= coords.shape[1] - 1 <= MAX_AXES:
        raise ValueError(
            f"{op_name}: coords must have shape [N, 1 + ndim] with 1 to {MAX_AXES} axes, "
            f"got {list(coords.shape)}"
        )
    return int(coords.shape[1]) - 1


def on_grids(kmap: KernelMap, in_shape: Sequence[int], out_shape: Sequence[int]) -> KernelMap:
    """The same map on other grids, which must hold its rows."""
    inputs = kmap._inputs._replace(shape=tuple(in_shape))
    outputs = kmap._outputs._replace(shape=tuple(out_shape))
    return KernelMap(kmap.kernel_size, kmap._tap_starts, inputs, outputs)


def if_it_leads_to(kmap: KernelMap, coords: Tensor, message: str) -> KernelMap:
    """Return the map, or raise if its outputs are not `coords`."""
    starts = same_indices.if_equal(kmap._tap_starts, coords, kmap._out_coords, message)
    return KernelMap(kmap.kernel_size, starts, kmap._inputs, kmap._outputs)


def per_axis(op_name: str, name: str, value: PerAxis, axes: int) -> tuple[int, ...]:
    """One integer for each axis."""
    values = checks.int_list(op_name, name, _as_sequence(value, axes))
    if len(values) != axes:
        raise ValueError(f"{op_name}: {name} must be one integer or {axes}, got {value!r}")
    return tuple(values)


def kernel_sizes(op_name: str, kernel_size: PerAxis, axes: int) -> tuple[int, ...]:
    """`per_axis` for a layer, which must refuse too many taps before it allocates their weights."""
    sizes = per_axis(op_name, "kernel_size", kernel_size, axes)
    if math.prod(sizes) > _MAX_TAPS:
        raise ValueError(f"{op_name}: kernel_size must have at most 2^24 taps, got {list(sizes)}")
    return sizes


def map_tensors(op_name: str, kmap: KernelMap) -> MapTensors:
    """A map as the ops take it."""
    if not isinstance(kmap, KernelMap):
        raise TypeError(f"{op_name}: kmap must be a KernelMap, got {type(kmap).__name__}")
    return MapTensors(kmap._tap_starts, *kmap._inputs.lists(), *kmap._outputs.lists())


def same_pairs(a: KernelMap, b: KernelMap) -> bool:
    """Whether two maps of coordinates join the same rows through the same taps."""
    return a is b or all(map(torch.equal, a.pairs(), b.pairs()))


def can_be_cached(kmap: KernelMap, coords: Tensor) -> bool:
    """A map that a tracer made of real coordinates has no data."""
    return torch.compiler.is_dynamo_compiling() or private.is_fake(
        kmap._tap_starts
    ) == private.is_fake(coords)


def _as_sequence(value: Any, axes: int) -> Iterable[Any]:
    if isinstance(value, (int, torch.SymInt)):
        return [value] * axes
    is_sequence = isinstance(value, (tuple, list)) or getattr(value, "ndim", 0) > 0
    return value if is_sequence else [value] * axes


def _out_size(window: Window, axis: int) -> int:
    size, stride, padding = window.spatial_shape[axis], window.stride[axis], window.padding[axis]
    reach = window.dilation[axis] * (window.kernel_size[axis] - 1)
    if window.transposed:
        return (size - 1) * stride - 2 * padding + reach + window.output_padding[axis] + 1
    return (size + 2 * padding - reach - 1) // stride + 1
