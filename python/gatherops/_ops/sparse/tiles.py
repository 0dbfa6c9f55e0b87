"""Keeps the tiles of a GPU's maps between layers. src/ops/sparse/tiles.h explains them.

They are no part of a map: a kernel that is given none lays out its own, and gives the same bits.
Only eager calls add any, as memory that outlived a CUDA graph's warm-up would break its pool.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gatherops import _C
from gatherops._torch import private

_OWN_POSITIONS = (2, 5)  # Of the inputs and the outputs, among a map's tensors.


class _Entry(NamedTuple):
    state: list[tuple[int, int]]
    # Tiles are ordered with the stream that made them. All stay, as a graph may have captured any.
    by_stream: dict[int, Tensor | None]


# By a side's own positions, which stay the same tensor in a map's inverse.
_ENTRIES: Any = WeakIdKeyDictionary()


def _stream(tensor: Tensor) -> int | None:
    """The current one, or None while a CUDA graph captures it."""
    if torch.cuda.is_current_stream_capturing():
        return None
    return int(private.current_raw_stream(tensor.get_device()))


def _state(kmap: Sequence[Tensor]) -> list[tuple[int, int]]:
    return sorted((tensor.data_ptr(), private.version_of(tensor)) for tensor in kmap)


def _entry(kmap: Sequence[Tensor], side: int) -> _Entry | None:
    entry: _Entry | None = _ENTRIES.get(kmap[_OWN_POSITIONS[side]])
    return entry if entry is not None and entry.state == _state(kmap) else None


def are_of_use(features: Tensor, weight: Tensor) -> bool:
    """Whether this is an eager call that a GPU's tensor cores can take."""
    return (
        features.is_cuda
        and not torch.compiler.is_compiling()
        and (features.dtype.itemsize == 2 or torch.is_autocast_enabled("cuda"))
        and all(channels % 8 == 0 for channels in weight.shape[-2:])
    )


def prepare(kmap: Sequence[Tensor], kernel_size: Sequence[int], for_backward: bool) -> None:
    """Lay out the sides that a convolution will need, unless that has been done."""
    if (
        private.count_dispatch_modes()
        or private.are_functorch_transforms_active()
        or any(type(tensor) is not Tensor or tensor.is_inference() for tensor in kmap)
        or (stream := _stream(kmap[0])) is None
    ):
        return
    for side in (0, 1) if for_backward else (1,):
        if (entry := _entry(kmap, side)) is None:
            entry = _ENTRIES[kmap[_OWN_POSITIONS[side]]] = _Entry(_state(kmap), {})
        if stream not in entry.by_stream:
            tiles: Any = _C.sparse_tiles(tuple(kmap), kernel_size, side == 1)
            entry.by_stream.setdefault(stream, tiles)


def known(kmap: Sequence[Tensor], side: int) -> Tensor | None:
    """The tiles of a map's inputs (0) or outputs (1), if they are at hand."""
    if not _ENTRIES or kmap[_OWN_POSITIONS[side]] not in _ENTRIES:
        return None
    if (entry := _entry(kmap, side)) is None:
        return None
    if (stream := _stream(kmap[0])) is None:  # A capture begins by waiting for all streams.
        return next(iter(entry.by_stream.values()), None)
    return entry.by_stream.get(stream)
