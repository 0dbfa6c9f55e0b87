"""When a map's tiles are kept and reused. A stand-in makes them, so this needs no GPU."""

import gc

import pytest
import torch

from gatherops import _C, sparse
from gatherops._ops.sparse import tiles
from gatherops._ops.sparse.kernel_map import map_tensors
from sparse_oracle import random_coords


@pytest.fixture
def made(monkeypatch):
    sides = []

    def lay_out(kmap, kernel_size, of_outputs):
        sides.append(of_outputs)
        return torch.tensor(len(sides))

    monkeypatch.setattr(_C, "sparse_tiles", lay_out)
    monkeypatch.setattr(tiles, "_stream", lambda _: 1)
    monkeypatch.setattr(tiles, "_ENTRIES", type(tiles._ENTRIES)())
    return sides


def new_map():
    return sparse.kernel_map(random_coords(20, (6, 6)), (6, 6), 3, stride=2)


def test_each_side_is_laid_out_once_serves_the_inverse_and_dies_with_the_map(made):
    kmap = new_map()
    tensors, inverse = map_tensors("", kmap), map_tensors("", kmap.inverse())
    for for_backward in (False, False, True):
        tiles.prepare(tensors, (3, 3), for_backward)
    tiles.prepare(inverse, (3, 3), True)
    assert made == [True, False]
    assert tiles.known(tensors, 1) is tiles.known(inverse, 0)
    assert (tiles.known(tensors, 1), tiles.known(tensors, 0)) == (1, 2)
    del kmap, tensors, inverse
    gc.collect()
    assert not tiles._ENTRIES


def test_tiles_are_not_used_on_another_stream_or_after_a_write(made, monkeypatch):
    tensors = map_tensors("", new_map())
    tiles.prepare(tensors, (3, 3), False)
    with monkeypatch.context() as patch:
        patch.setattr(tiles, "_stream", lambda _: 2)
        assert tiles.known(tensors, 1) is None
    assert tiles.known(tensors, 1) == 1
    tensors[1].copy_(tensors[1].flip(0))
    assert tiles.known(tensors, 1) is None


def test_a_capture_reads_tiles_but_keeps_none(made, monkeypatch):
    tensors = map_tensors("", new_map())
    tiles.prepare(tensors, (3, 3), False)
    monkeypatch.setattr(tiles, "_stream", lambda _: None)
    tiles.prepare(tensors, (3, 3), True)
    assert made == [True]
    assert tiles.known(tensors, 1) == 1


def test_the_cpu_has_none():
    assert _C.sparse_tiles(map_tensors("", new_map()), (3, 3), True) is None
