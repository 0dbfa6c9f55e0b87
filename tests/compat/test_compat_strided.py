"""The MinkowskiEngine and TorchSparse drop-ins, against their rules on dicts of sites."""

import copy
import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from gatherops.compat import _minkowski as ME
from gatherops.compat import _torchsparse as ts
from gatherops.compat._minkowski import resnet_block
from gatherops.compat._minkowski import utils as me_utils
from gatherops.compat._torchsparse import functional as spf
from gatherops.compat._torchsparse import nn as spnn
from gatherops.compat._torchsparse import nn_utils
from gatherops.compat._torchsparse import utils as ts_utils
from helpers import counted_ops
from sparse_oracle import random_coords


def draw(rows=60, step=1, channels=3, shift=0):
    coords = random_coords(rows, (6, 6, 6))
    coords[:, 1:] = (coords[:, 1:] - 3) * step + shift
    return torch.randn(rows, channels), coords


def as_dict(coords, features):
    return dict(zip(map(tuple, coords.tolist()), features.detach(), strict=True))


def moved(site, offset, sign=1):
    return (site[0], *(c + sign * o for c, o in zip(site[1:], offset, strict=True)))


def floored(sites, stride):
    return {(site[0], *(c // stride * stride for c in site[1:])) for site in sites}


def reached(sites, offsets, stride):
    every = (moved(site, offset) for site in sites for offset in offsets)
    return {site for site in every if all(c % stride == 0 for c in site[1:])}


def convolved(rows, sites, offsets, kernel, sign=1):
    zero = torch.zeros(kernel.shape[1])
    taps = list(zip(offsets, kernel.detach(), strict=True))
    return {site: sum(rows.get(moved(site, o, sign), zero) @ w for o, w in taps) for site in sites}


def first_fastest(axes):
    return [offset[::-1] for offset in itertools.product(*axes[::-1])]


def me_offsets(sizes, step):
    return first_fastest([[(i - k // 2 * (k % 2)) * step for i in range(k)] for k in sizes])


def me_tensor(step=1, manager=None, **options):
    return ME.SparseTensor(*draw(step=step, **options), step, coordinate_manager=manager)


@pytest.mark.parametrize("sizes", [(3, 3, 3), (2, 2, 2), (2, 3, 1), (1, 1, 1)], ids=str)
@pytest.mark.parametrize(
    ("stride", "dilation", "expand"), [(1, 2, False), (2, 1, False), (5, 1, False), (2, 2, True)]
)
@pytest.mark.parametrize(("step", "shift"), [(1, 0), (4, 0), (4, 1)])
def test_minkowski_convolution(sizes, stride, dilation, expand, step, shift):
    x = me_tensor(step, shift=shift)
    layer = ME.MinkowskiConvolution(
        3, 2, sizes, stride, dilation, expand_coordinates=expand, dimension=3
    )
    y, rows, offsets = layer(x), as_dict(x.C, x.F), me_offsets(sizes, dilation * step)
    coarse = step * stride
    sites = (
        reached(rows, offsets, coarse) if expand else floored(rows, coarse) if stride > 1 else rows
    )
    assert y.tensor_stride == [coarse] * 3
    assert_close(as_dict(y.C, y.F), convolved(rows, sites, offsets, layer.kernel.view(-1, 3, 2)))


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("generative", [False, True])
def test_minkowski_transposed_layers_go_to_the_held_sites_unless_generative(size, generative):
    x = me_tensor(2)
    y = ME.MinkowskiAvgPooling(2, 2, dimension=3)(x)
    y = ME.MinkowskiPruning()(y, y.C[:, 1] < 0)
    kind = (
        ME.MinkowskiGenerativeConvolutionTranspose
        if generative
        else ME.MinkowskiConvolutionTranspose
    )
    layer = kind(3, 2, size, 2, dimension=3)
    z, rows, offsets = layer(y), as_dict(y.C, y.F), me_offsets([size] * 3, 2)
    sites = reached(rows, offsets, 2) if generative else as_dict(x.C, x.F)
    assert (z.coordinate_map_key == x.coordinate_map_key) != generative
    assert_close(as_dict(z.C, z.F), convolved(rows, sites, offsets, layer.kernel, -1))


def test_minkowski_cross_and_channelwise_kernels():
    x = me_tensor(2)
    rows = as_dict(x.C, x.F)
    cross = ME.KernelGenerator((5, 3, 1), region_type=ME.RegionType(1), dimension=3)
    layer = ME.MinkowskiConvolution(3, 2, kernel_generator=cross, dimension=3)
    offsets = [(i, 0, 0) for i in (0, 2, 4, -4, -2)] + [(0, 2, 0), (0, -2, 0)]
    assert_close(as_dict(x.C, layer(x).F), convolved(rows, rows, offsets, layer.kernel))
    layer = ME.MinkowskiChannelwiseConvolution(3, 3, dimension=3)
    expected = convolved(rows, rows, me_offsets([3] * 3, 2), layer.kernel.diag_embed())
    assert_close(as_dict(x.C, layer(x).F), expected)


@pytest.mark.parametrize(
    ("kind", "reduce"), [("Max", torch.amax), ("Avg", torch.mean), ("Sum", torch.sum)]
)
def test_minkowski_pools_take_a_cell_if_the_kernel_is_the_stride(kind, reduce):
    x = me_tensor()
    y = getattr(ME, f"Minkowski{kind}Pooling")(3, 3, dimension=3)(x)
    cells = x.C // torch.tensor([1, 3, 3, 3]) * torch.tensor([1, 3, 3, 3])
    assert_close(y.F, torch.stack([reduce(x.F[(cells == c).all(1)], 0) for c in y.C]))
    whole = getattr(ME, f"MinkowskiGlobal{kind}Pooling")()(x)
    assert whole.C.tolist() == [[0, 0, 0, 0], [1, 0, 0, 0]]
    assert_close(whole.F, torch.stack([reduce(rows, 0) for rows in x.decomposed_features]))
    assert_close(ME.MinkowskiBroadcastMultiplication()(x, whole).F, x.F * whole.F[x.C[:, 0]])


def test_minkowski_arithmetic_keeps_a_row_that_only_the_first_has():
    a = me_tensor()
    b = me_tensor(manager=a.coordinate_manager)
    first, second = as_dict(a.C, a.F), as_dict(b.C, b.F)
    product, union = a * b, ME.MinkowskiUnion()(a, b)
    assert_close(
        as_dict(product.C, product.F), first | {c: first.get(c, 0) * x for c, x in second.items()}
    )
    assert_close(
        as_dict(union.C, union.F), first | {c: first.get(c, 0) + x for c, x in second.items()}
    )
    for refused in (lambda: ME.cat(a, b), lambda: a.__iadd__(b), lambda: a + me_tensor(), a.dense):
        with pytest.raises(ValueError, match="must"):
            refused()


def test_minkowski_fields_merge_slice_and_interpolate():
    points = torch.tensor([[0, -0.5, 0.5], [0, 2.5, 0.0], [0, -1.5, 1.0]])
    field = ME.TensorField(torch.tensor([[1.0], [4.0], [3.0]]), points)
    x = field.sparse(2)
    assert (x.C.tolist(), x.F.tolist()) == ([[0, -2, 0], [0, 2, 0]], [[2], [4]])
    assert x.slice(field).F.tolist() == [[2], [4], [2]]
    assert x.features_at_coordinates(torch.tensor([[0, 1.0, 0.5], [1, 2.0, 0]])).tolist() == [
        [1.5],
        [0],
    ]
    assert x.dense(min_coordinate=torch.IntTensor([-2, 0]))[0].flatten().tolist() == [2, 0, 4]
    assert_close(field.splat().F.sum(), field.F.sum())
    with pytest.raises(ValueError, match="every point"):
        ME.MinkowskiPruning()(x, torch.tensor([True, False])).slice(field)


def test_minkowski_quantize_gives_the_ignore_label_to_the_cell_whose_labels_differ():
    points = np.array([[0.1, 0.1], [-0.7, 0.1], [1.2, 0.1], [-0.9, 0.4], [0.2, 0.3]])
    cells, labels, inverse = me_utils.sparse_quantize(
        points, labels=np.array([5, 6, 7, 8, 5]), quantization_size=0.5, return_inverse=True
    )
    assert (cells.tolist(), labels.tolist()) == ([[0, 0], [-2, 0], [2, 0]], [5, -100, 7])
    assert inverse.tolist() == [0, 1, 2, 1, 0]


def test_norms_take_each_sample_alone():
    features, coords = draw(channels=4)
    instance = ME.MinkowskiInstanceNorm(4)(ME.SparseTensor(features, coords)).F
    group = spnn.GroupNorm(2, 4)(ts.SparseTensor(features, coords.roll(-1, 1))).F
    for rows in (coords[:, 0] == 0, coords[:, 0] == 1):
        sample = features[rows].T[None]
        assert_close(instance[rows], torch.nn.functional.instance_norm(sample, eps=1e-8)[0].T)
        assert_close(group[rows], torch.nn.functional.group_norm(sample, 2)[0].T)


def ts_offsets(sizes, step):
    axes = [[(i - (k - 1) // 2) * step for i in range(k)] for k in sizes]
    return first_fastest(axes) if math.prod(sizes) % 2 else list(itertools.product(*axes))


@pytest.mark.parametrize("sizes", [(3, 3, 3), (2, 2, 2), (4, 3, 1)], ids=str)
@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("step", [1, 2])
def test_torchsparse_convolution_and_its_transpose(sizes, stride, step):
    features, coords = draw(step=step)
    down, up = (
        spnn.Conv3d(3, 2, sizes, stride, 2),
        spnn.Conv3d(2, 4, sizes, stride, 2, transposed=True),
    )
    y = down(ts.SparseTensor(features, coords.roll(-1, 1), step))
    rows, offsets = as_dict(coords, features), ts_offsets(sizes, step)
    assert list(map(tuple, nn_utils.get_kernel_offsets(sizes, step).tolist())) == offsets
    sites = floored(rows, step * stride)
    if not all(stride in (1, k) for k in sizes):
        lowest = coords.amin(0).tolist()
        sites = {
            c for c in reached(rows, offsets, step * stride) if all(map(int.__ge__, c, lowest))
        }
    coarse = as_dict(y.C.roll(1, 1), y.F)
    assert_close(coarse, convolved(rows, sites, offsets, down.kernel))
    z = up(y)
    assert (z.s, z.C.tolist()) == ((step,) * 3, coords.roll(-1, 1).tolist())
    assert_close(as_dict(coords, z.F), convolved(coarse, rows, offsets, up.kernel, -1))


def test_torchsparse_hashes_and_moves_features_between_points_and_voxels():
    def fnv(row):
        value = 14695981039346656037
        for column in row:
            value = (value ^ column % 2**32) * 1099511628211 % 2**64
        return (value >> 60) ^ (value % 2**60)

    points = torch.tensor([[-0.25, 0, 0, 0], [0.5, 0, 0, 0], [-0.75, 0, 0, 0]])
    cells = points.floor().int()
    assert spf.sphash(cells).tolist() == list(map(fnv, cells.tolist()))
    known = spf.sphash(cells[:2])
    rows = spf.sphashquery(spf.sphash(cells), known)
    voxels = spf.spvoxelize(torch.tensor([[1.0], [8.0], [7.0]]), rows, spf.spcount(rows.int(), 2))
    assert voxels.tolist() == [[4], [8]]
    corners = spf.sphashquery(spf.sphash(cells, nn_utils.get_kernel_offsets(2)), known)
    weights = spf.calc_ti_weights(points, corners)
    assert_close(
        spf.spdevoxelize(voxels, corners.T, weights.T), torch.tensor([[7.0], [8.0], [5.0]])
    )


def test_torchsparse_loaders_put_the_batch_last():
    cells, index = ts_utils.sparse_quantize(
        np.array([[1.2, 0, 0], [-0.3, 0, 0], [1.4, 0, 0]]), 0.5, return_index=True
    )
    assert (cells.tolist(), index.tolist()) == ([[0, 0, 0], [3, 0, 0]], [1, 0])
    batch = ts_utils.sparse_collate_fn(
        [{"x": ts.SparseTensor(np.ones((2, 1)), cells), "name": "a"}] * 2
    )
    assert (batch["x"].C[:, 3].tolist(), batch["name"]) == ([0, 0, 1, 1], ["a", "a"])


@pytest.mark.parametrize(
    "for_2_1",
    [
        lambda: spnn.Conv3d(3, 3, padding=1),
        lambda: spnn.Conv3d(3, 3, 2, 2, 0),
        lambda: spnn.Conv3d(3, 3, generative=True),
        lambda: ts.SparseTensor(*draw(), spatial_range=(2, 6, 6, 6)),
        lambda: ts.SparseTensor(*draw())._caches,
    ],
)
def test_code_for_torchsparse_2_1_is_refused(for_2_1):
    with pytest.raises((TypeError, ValueError, AttributeError), match=r"code for 2\.1"):
        for_2_1()


def test_torchsparse_notices_coordinates_that_were_edited():
    features, coords = draw()
    layer, x = spnn.Conv3d(3, 3), ts.SparseTensor(features, coords.roll(-1, 1))
    layer(x)
    x.C[:, 0] *= 2
    assert_close(layer(x).F, layer(ts.SparseTensor(features, x.C.clone())).F)


def test_torchsparse_takes_many_small_samples_in_any_order():
    coords = random_coords(900, (3, 3, 3), batch=64).roll(-1, 1)
    features, layer = torch.randn(900, 3), spnn.Conv3d(3, 3)
    own = coords[:, 3] == 7
    whole = layer(ts.SparseTensor(features, coords)).F
    assert_close(whole[own], layer(ts.SparseTensor(features[own], coords[own])).F)


@pytest.mark.parametrize(("size", "stride"), [(2, 2), (3, 2), (3, 3), (5, 5), (2, (2, 1, 2))])
def test_torchsparse_sorts_new_rows_by_batch_x_y_and_z(size, stride):
    features, coords = draw(200)
    rows = spnn.Conv3d(3, 3, size, stride)(ts.SparseTensor(features, coords.roll(-1, 1))).C
    assert rows.roll(1, 1).tolist() == sorted(rows.roll(1, 1).tolist())


@pytest.mark.parametrize("join", [lambda a, b: a + b, lambda a, b: ts.cat([a, b])])
def test_torchsparse_joins_only_the_same_rows(join):
    features, coords = draw()
    x = ts.SparseTensor(features, coords)
    assert join(x, ts.SparseTensor(features, coords.clone())).C.equal(coords)
    with pytest.raises(ValueError, match="same coordinates"):
        join(x, ts.SparseTensor(features, coords.flip(0)))


def test_an_edit_of_minkowski_coordinates_reaches_nothing_else():
    features, coords = draw()
    points, layer = coords.float(), ME.MinkowskiConvolution(3, 3, 3, dimension=3)
    field = ME.TensorField(features, points)
    points.zero_()
    x = field.sparse()
    expected = layer(x).F
    manager, key = x.coordinate_manager, x.coordinate_map_key
    for held in (x.C, field.C, manager.get_coordinates(key), field.inverse_mapping(key)):
        held.zero_()
    assert not x.C.any()
    assert layer(x).C.equal(coords)
    assert_close(layer(x).F, expected)
    assert_close(x.slice(field).F, features)


def test_minkowski_detaches_in_place_and_keeps_the_zeros_of_a_dense_tensor():
    x = ME.MinkowskiLinear(3, 3)(ME.SparseTensor(*draw()))
    assert x.detach() is x
    assert not x.F.requires_grad
    assert len(ME.MinkowskiToSparseTensor()(torch.eye(4).expand(1, 2, 4, 4))) == 16


@pytest.mark.parametrize(
    "unsupported",
    [{"axis_types": [ME.RegionType.HYPER_CROSS] * 2}, {"region_offsets": torch.ones(2, 3).int()}],
    ids=str,
)
def test_minkowski_refuses_kernel_shapes_that_do_not_fit(unsupported):
    with pytest.raises(ValueError, match=next(iter(unsupported))):
        ME.KernelGenerator(3, dimension=3, **unsupported)


def networks():
    return {
        "MinkowskiEngine": (
            torch.nn.Sequential(
                ME.MinkowskiConvolution(3, 4, 3, dimension=3),
                ME.MinkowskiConvolution(4, 4, 2, 2, dimension=3),
                resnet_block.BasicBlock(4, 4, dimension=3),
                ME.MinkowskiConvolutionTranspose(4, 4, 2, 2, dimension=3),
                resnet_block.Bottleneck(4, 1, dimension=3),
            ),
            ME.SparseTensor,
        ),
        "torchsparse": (
            torch.nn.Sequential(
                spnn.Conv3d(3, 4),
                spnn.Conv3d(4, 4, 2, 2),
                spnn.BatchNorm(4),
                spnn.Conv3d(4, 4),
                spnn.ReLU(),
                spnn.Conv3d(4, 4),
                spnn.Conv3d(4, 4, 2, 2, transposed=True),
                spnn.Conv3d(4, 4),
            ),
            lambda features, coords: ts.SparseTensor(features, coords.roll(-1, 1)),
        ),
    }


@pytest.mark.parametrize("library", networks())
def test_a_network_shares_its_maps_and_works_in_each_mode(library):
    model, make = networks()[library]
    inputs = draw(200)
    with counted_ops() as counts:
        expected = model.eval()(make(*inputs)).F
    # One map on each level and one between them; MinkowskiEngine also merges repeated inputs.
    assert counts["gatherops::sparse_kernel_map"] == 3
    assert counts["gatherops::sparse_unique"] == (library == "MinkowskiEngine")
    for other in (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        torch.compile(model, backend="eager"),
    ):
        assert_close(other(make(*inputs)).F, expected)
    with_its_tensor = torch.compile(lambda *given: model(make(*given)).F, backend="eager")
    assert_close(with_its_tensor(*inputs), expected)
    with torch.inference_mode():
        assert_close(model(make(*inputs)).F, expected)
    assert model(make(*(x[:0] for x in inputs))).F.shape == (0, 4)
    with torch.autocast("cpu"):
        narrow = model(make(*inputs)).F
    assert_close(narrow.float(), expected, atol=0.03, rtol=0.03)
    narrow.sum().backward()
    assert all(parameter.grad.dtype == torch.float32 for parameter in model.parameters())
