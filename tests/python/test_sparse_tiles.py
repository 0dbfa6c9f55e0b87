"""When a map's tiles are kept and reused. A stand-in makes them, so this needs no GPU."""

import gc

import pytest
import torch

from gatherops import _C, sparse
from gatherops.sparse import _tiles
from gatherops.sparse._kernel_map import map_tensors
from sparse_oracle import random_coords


@pytest.fixture
def made(monkeypatch):
    sides = []

    def lay_out(kmap, kernel_size, of_outputs):
        sides.append(of_outputs)
        return torch.tensor(len(sides))

    monkeypatch.setattr(_C, "sparse_tiles", lay_out)
    monkeypatch.setattr(_tiles, "_stream", lambda _: 1)
    monkeypatch.setattr(_tiles, "_ENTRIES", type(_tiles._ENTRIES)())
    return sides


def new_map():
    return sparse.kernel_map(random_coords(20, (6, 6)), (6, 6), 3, stride=2)


def test_each_side_is_laid_out_once_serves_the_inverse_and_dies_with_the_map(made):
    kmap = new_map()
    tensors, inverse = map_tensors("", kmap), map_tensors("", kmap.inverse())
    for for_backward in (False, False, True):
        _tiles.prepare(tensors, (3, 3), for_backward)
    _tiles.prepare(inverse, (3, 3), True)
    assert made == [True, False]
    assert _tiles.known(tensors, 1) is _tiles.known(inverse, 0)
    assert (_tiles.known(tensors, 1), _tiles.known(tensors, 0)) == (1, 2)
    del kmap, tensors, inverse
    gc.collect()
    assert not _tiles._ENTRIES


def test_tiles_are_not_used_on_another_stream_or_after_a_write(made, monkeypatch):
    tensors = map_tensors("", new_map())
    _tiles.prepare(tensors, (3, 3), False)
    with monkeypatch.context() as patch:
        patch.setattr(_tiles, "_stream", lambda _: 2)
        assert _tiles.known(tensors, 1) is None
    assert _tiles.known(tensors, 1) == 1
    tensors[1].copy_(tensors[1].flip(0))
    assert _tiles.known(tensors, 1) is None


def test_a_capture_reads_tiles_but_keeps_none(made, monkeypatch):
    tensors = map_tensors("", new_map())
    _tiles.prepare(tensors, (3, 3), False)
    monkeypatch.setattr(_tiles, "_stream", lambda _: None)
    _tiles.prepare(tensors, (3, 3), True)
    assert made == [True]
    assert _tiles.known(tensors, 1) == 1


def test_the_cpu_has_none():
    assert _C.sparse_tiles(map_tensors("", new_map()), (3, 3), True) is None
