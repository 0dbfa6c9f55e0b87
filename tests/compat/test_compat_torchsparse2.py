"""The TorchSparse 2.1 drop-in, against its rules on dicts of sites."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from gatherops.compat import _torchsparse2 as ts
from gatherops.compat._torchsparse2 import backbones, backend, config, nn, tensor, utils
from gatherops.compat._torchsparse2 import functional as spf
from helpers import counted_ops, run_python
from sparse_oracle import random_coords

triples = st.tuples(*[st.integers(1, 3)] * 3)


def taps(size, before):
    """x runs fastest through an odd number of taps, and z through an even one."""
    order = -1 if math.prod(size) % 2 else 1
    every = itertools.product(
        *(range(-b, k - b) for k, b in list(zip(size, before, strict=True))[::order])
    )
    return [tap[::order] for tap in every]


def site(sample, place, scale=(1, 1, 1), offset=(0, 0, 0)):
    return sample, *(c * s + o for c, s, o in zip(place, scale, offset, strict=True))


def convolved(rows, sites, kernel, offsets, stride):
    zero = kernel.new_zeros(kernel.shape[1])
    sums = [
        sum(rows.get(site(b, c, stride, o), zero) @ w for o, w in zip(offsets, kernel, strict=True))
        for b, *c in sites
    ]
    return torch.stack(sums) if sums else kernel.new_zeros(0, kernel.shape[2])


def rows_of(x):
    return dict(zip(map(tuple, x.C.tolist()), x.F, strict=True))


def draw(spatial_range=None, shift=0):
    coords = random_coords(25, (6, 6, 6)) + torch.tensor([0, shift, shift, shift]).int()
    return ts.SparseTensor(torch.randn(25, 2).double(), coords, 2, spatial_range)


@given(triples, triples, st.integers(0, 1), st.data())
def test_a_layer_follows_the_rules_of_its_mode(size, stride, padding, data):
    on_the_fly, floors, has_range, negative = (data.draw(st.booleans()) for _ in range(4))
    torch.manual_seed(data.draw(st.integers(0, 99)))
    stride = data.draw(st.sampled_from([stride, (1, 1, 1)]))
    size = (2, 1, 1) if max(*size, *stride) == 1 else size
    settings = config.get_default_conv_config().copy()
    settings.kmap_mode = "hashmap_on_the_fly" if on_the_fly else "hashmap"
    settings.downsample_mode = "minkowski" if floors else "spconv"
    layer = nn.Conv3d(2, 3, size, stride, padding, config=settings).double()
    x = draw((2, 6, 6, 6) if has_range else None, -2 * (negative and max(stride) > 1))
    rows, centre = rows_of(x), [(k - 1) // 2 for k in size]
    axes = list(zip(size, stride, layer.padding, strict=True))
    ends = [6] * 3 if has_range else (x.C[:, 1:].amax(0) + 1).tolist()
    ends = [(n + 2 * p - k) // s + 1 for n, (k, s, p) in zip(ends, axes, strict=True)]
    lows = x.C[:, 1:].amin(0).tolist()
    lows = [
        int((n - 2 * p + k - 1) / s) * negative for n, (k, s, p) in zip(lows, axes, strict=True)
    ]

    before = layer.padding if on_the_fly else centre
    if max(stride) == 1:
        sites, is_even = list(rows), math.prod(size) % 2 == 0
        before = (0, 0, 0) if on_the_fly and is_even else centre
        if on_the_fly and is_even and has_range:
            rows = {c: row for c, row in rows.items() if all(np.less(c[1:], ends))}
    elif not on_the_fly and (floors or all(s in (1, k) for k, s, _ in axes)):
        sites = sorted({(b, *np.floor_divide(c, stride).tolist()) for b, *c in rows})
    else:
        grid, window = (
            itertools.product(range(2), *map(range, lows, ends)),
            taps(size, layer.padding),
        )
        sites = [(b, *c) for b, *c in grid if any(site(b, c, stride, o) in rows for o in window)]

    tensor.set_allow_negative_coordinates(negative)
    try:
        y = layer(x)
    finally:
        tensor.set_allow_negative_coordinates(False)
    assert list(map(tuple, y.C.tolist())) == sites
    assert_close(y.F, convolved(rows, sites, layer.kernel, taps(size, before), stride))
    assert y.s == tuple(2 * s for s in stride)
    assert y.spatial_range == ((2, *ends) if has_range else None)

    # The transposed layer is the adjoint.
    up = nn.Conv3d(3, 2, size, stride, transposed=True).double()
    up.kernel.data = layer.kernel.data.mT
    back = up(y)
    assert (back.s, back.spatial_range) == (x.s, x.spatial_range)
    assert back.C.equal(x.C)
    assert_close((back.F * x.F).sum(), y.F.square().sum())


@pytest.mark.parametrize("spatial_range", [None, (2, 19, 19, 19)])
@pytest.mark.parametrize("size", [2, 3])
def test_a_generative_layer_reads_around_each_new_site(size, spatial_range):
    layer, x = (
        nn.Conv3d(2, 3, size, 2, transposed=True, generative=True).double(),
        draw(spatial_range),
    )
    offsets = taps([size] * 3, [(size - 1) // 2] * 3)
    rows = {site(b, c, [2] * 3): row for (b, *c), row in rows_of(x).items()}
    sites = {site(b, c, offset=o) for b, *c in rows for o in offsets}
    sites = sorted({tuple(np.clip(c, 0, 8).tolist()) for c in sites} if spatial_range else sites)
    y = layer(x)
    assert (list(map(tuple, y.C.tolist())), y.s) == (sites, (1, 1, 1))
    assert_close(y.F, convolved(rows, sites, layer.kernel, offsets, [1] * 3))


def test_a_cached_map_serves_only_its_own_coordinates():
    layer, x = nn.Conv3d(2, 2).double(), draw()
    with counted_ops() as counts:
        y = layer(layer(x))
    assert counts["gatherops::sparse_kernel_map"] == 1
    y.C[:, 1] *= 2
    assert layer(y).F.equal(layer(ts.SparseTensor(y.F, y.C)).F)
    down = nn.Conv3d(2, 2, 2, 2).double()(y)
    down.C = down.C.flip(0)
    with pytest.raises(ValueError, match="rows that an earlier layer gave"):
        nn.Conv3d(2, 2, 2, 2, transposed=True).double()(down)


def test_tensors_put_the_batch_first():
    a, b = draw((2, 6, 6, 6)), draw((2, 6, 6, 6))
    assert a.dense()[tuple(a.C.T)].equal(a.F)
    both = ts.generative_add(a, b)
    assert both.C.equal(torch.cat([a.C, b.C]).unique(dim=0))
    assert_close(both.dense(), a.dense() + b.dense())
    assert_close(nn.GlobalMaxPool()(a), torch.stack([a.F[a.C[:, 0] == i].amax(0) for i in (0, 1)]))
    cells = utils.sparse_quantize(np.array([[0.5, -1.5, 2], [0.6, -1.1, 2], [-3, 0, 0]]))
    samples = [{"x": ts.SparseTensor(np.ones((2, 1)), cells)} for _ in range(2)]
    assert utils.sparse_collate_fn(samples)["x"].C[2:].tolist() == [[1, -3, 0, 0], [1, 0, -2, 2]]


def test_points_find_and_weigh_their_corners():
    x, points = draw(), torch.rand(40, 3) * 5
    cells = torch.nn.functional.pad(points.int(), (1, 0))
    table = backend.GPUHashTable(torch.zeros(50), torch.zeros(50))
    table.insert_coords(x.C.roll(-1, 1))
    rows = table.lookup_coords(cells.roll(-1, 1), torch.tensor([2] * 3), torch.ones(3).int(), 8) - 1
    corners = torch.tensor(taps([2] * 3, [0] * 3)).int()
    assert spf.sphashquery(spf.sphash(cells, corners), spf.sphash(x.C)).T.equal(rows.long())
    expected = (1 - (points[:, None] - cells[:, None, 1:] - corners).abs()).prod(2) * (rows >= 0)
    assert expected.any()
    assert_close(spf.calc_ti_weights(points, rows), expected / (expected.sum(1, True) + 1e-8))


def test_the_backbones_have_their_checkpoints_keys_and_train():
    unet, resnet = backbones.SparseResUNet42(width_multiplier=0.125), backbones.SparseResNet21D()
    shapes = {name: list(x.shape) for name, x in (unet.state_dict() | resnet.state_dict()).items()}
    assert shapes["decoders.3.fuse.0.shortcut.0.kernel"] == [16, 12]
    assert shapes["encoders.1.0.0.kernel"] == [8, 4, 4]
    assert shapes["4.0.0.kernel"] == [3, 128, 128]
    x = ts.SparseTensor(torch.randn(900, 4), random_coords(900, (64, 64, 64)))
    levels = unet(x)
    assert [level.s[0] for level in levels] == [1, 2, 4, 8, 16, 8, 4, 2, 1]
    assert levels[-1].C.equal(x.C)
    levels[-1].F.sum().backward()
    assert all(parameter.grad is not None for parameter in unet.parameters())
    assert resnet(x)[-1].s == (8, 16, 8)


@pytest.mark.slow
def test_it_installs_under_its_own_module_names():
    code = """
        import gatherops, pytest
        gatherops.compat.install("torchsparse", version="2.1")
        import torchsparse.backbones, torchsparse.nn.functional as F
        from torchsparse.nn.functional.devoxelize import calc_ti_weights
        from torchsparse.utils.tensor_cache import TensorCache
        F.conv_config.set_global_conv_config(F.conv_config.get_default_conv_config())
        assert callable(torchsparse.utils.to_dense) and F.Dataflow.GatherScatter
        gatherops.compat.install("torchsparse")
        pytest.raises(RuntimeError, gatherops.compat.install, "torchsparse", version="1.4")
    """
    run_python(code=code)
