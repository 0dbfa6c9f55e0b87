"""MinkowskiEngine's regions, bare functions and maps, against its layers and plain torch."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from gatherops.compat import _minkowski as ME
from gatherops.compat._minkowski import utils
from sparse_oracle import random_coords

CUBE, CROSS, CUSTOM = ME.RegionType


def draw(shape=(6, 6, 6), rows=50, stride=1):
    coords = random_coords(rows, shape)
    coords[:, 1:] *= stride
    return ME.SparseTensor(torch.randn(rows, 3).double().requires_grad_(), coords, stride)


def assert_reads(layer, x, offsets):
    rows, y = dict(zip(map(tuple, x.C.tolist()), x.F, strict=True)), layer(x)
    for coordinate, output in zip(y.C, y.F, strict=True):
        around = map(tuple, (coordinate + torch.tensor([(0, *o) for o in offsets])).tolist())
        terms = zip(around, layer.kernel, strict=True)
        assert_close(output, sum((rows[c] @ w for c, w in terms if c in rows), 0 * output))


def convolution(axes, **settings):
    generator = ME.KernelGenerator(**settings, dimension=axes)
    return ME.MinkowskiConvolution(3, 2, kernel_generator=generator).double()


def test_a_custom_region_keeps_the_coordinates_units():
    offsets = [(0, 0, 0), (2, 0, -4), (1, 0, 0)]
    layer = convolution(3, region_type=CUSTOM, region_offsets=torch.tensor(offsets))
    assert_reads(layer, draw(stride=2), offsets)
    with pytest.raises(ValueError, match="region_offsets must be given just for"):
        convolution(3, kernel_size=3, region_type=CUSTOM)


def test_axis_types_make_a_cube_with_a_cross():
    kinds = [CUBE, CUBE, CROSS]
    plane = [(0, 0), (-2, 0), (2, 0), (0, -2), (0, 2), (-2, -2), (-2, 2), (2, -2), (2, 2)]
    offsets = [*((*xy, 0) for xy in plane), (0, 0, -2), (0, 0, 2)]
    assert_reads(convolution(3, kernel_size=3, axis_types=kinds), draw(stride=2), offsets)
    kind, listed, volume = ME.convert_region_type(CUBE, 2, 3, 1, 1, None, kinds, 3)
    assert (kind, list(map(tuple, listed.tolist())), volume) == (CUSTOM, offsets, 11)


@pytest.mark.parametrize("far", [0, 2**31 - 9])
@pytest.mark.parametrize("axes", [3, 7])
def test_any_coordinates_on_up_to_seven_axes(axes, far):
    coords = random_coords(12, [3] * axes)
    coords[::3, 1:] += far
    coords[1::3, 1:] -= far
    x = ME.SparseTensor(torch.randn(12, 3).double().requires_grad_(), coords)
    layer = convolution(axes, kernel_size=2, stride=2)
    assert_reads(layer, x, [offset[::-1] for offset in itertools.product((0, 1), repeat=axes)])
    arguments = layer.kernel_generator, None, x.coordinate_map_key, None, x.coordinate_manager
    assert torch.autograd.gradcheck(
        ME.MinkowskiConvolutionFunction.apply, (x.F, layer.kernel, *arguments), fast_mode=True
    )


def test_each_function_gives_its_layers_result_and_sets_its_key():
    x, mask = draw(), torch.rand(50) < 0.5
    pool, pooled = ME.MinkowskiMaxPooling(2, 2, dimension=3), ME.MinkowskiGlobalMaxPooling()
    conv = convolution(3, kernel_size=3, stride=2)
    for function, arguments, expected in (
        (ME.MinkowskiConvolutionFunction, (conv.kernel, conv.kernel_generator, None), conv(x)),
        (ME.MinkowskiLocalPoolingFunction, (pool.pooling_mode, pool.kernel_generator), pool(x)),
        (ME.MinkowskiGlobalPoolingFunction, (pooled.pooling_mode,), pooled(x)),
        (ME.MinkowskiPruningFunction, (mask,), ME.MinkowskiPruning()(x, mask)),
    ):
        key, manager = ME.CoordinateMapKey(4), x.coordinate_manager
        assert not key.is_key_set()
        assert function().apply(x.F, *arguments, x.coordinate_key, key, manager).equal(expected.F)
        assert manager.get_coordinates(key).equal(expected.C)

    scale, each = ME.MinkowskiBroadcastMultiplication(), pooled(x)
    keys = x.coordinate_key, each.coordinate_key, manager
    assert ME.MinkowskiBroadcastFunction.apply(x.F, each.F, scale.operation_type, *keys).equal(
        scale(x, each).F
    )
    assert_close(
        ME.MinkowskiInstanceNormFunction.apply(x.F, *keys), ME.MinkowskiInstanceNorm(3)(x).F
    )
    other = ME.SparseTensor(x.F, x.C + 1, coordinate_manager=manager)
    both = [x.coordinate_key, other.coordinate_key]
    assert ME.MinkowskiUnionFunction.apply(both, key, manager, x.F, x.F).equal((x + other).F)


def test_the_sparse_matrix_product():
    rows, cols, vals = torch.tensor([0, 0, 2, 2]), torch.tensor([1, 3, 0, 0]), torch.randn(4)
    mat, matrix = (
        torch.randn(4, 5),
        torch.zeros(3, 4).index_put((rows, cols), vals, accumulate=True),
    )
    assert_close(ME.spmm(rows, cols, vals, (3, 4), mat), matrix @ mat)
    groups = [mat[[1, 3]], torch.zeros(1, 5), mat[:1]]
    means = ME.MinkowskiSPMMAverageFunction.apply(rows, cols, (3, 4), mat)
    assert_close(means, torch.stack([group.mean(0) for group in groups]))
    peaks = ME.MinkowskiDirectMaxPoolingFunction.apply(cols, rows, mat, 3)
    assert_close(peaks, torch.stack([group.amax(0) for group in groups]))


def test_the_managers_maps():
    points = torch.cat([torch.randint(2, (60, 1)) * 2, torch.rand(60, 2) * 8 - 4], 1)
    field = ME.TensorField(torch.randn(60, 2), points)
    x, manager = field.sparse(), field.coordinate_manager
    sites, rows = manager.field_to_sparse_map(field.coordinate_key, x.coordinate_key)
    assert x.C[sites].equal(points[rows].floor().int())
    assert manager.field_to_sparse_keys(field.coordinate_key) == [x.coordinate_key]
    coarse = manager.stride(x.coordinate_key, 2)
    fine_rows, coarse_rows = manager.stride_map(x.coordinate_key, coarse)
    assert manager.get_coordinates(2)[coarse_rows].equal(x.C[fine_rows] // 2 * 2)
    onto, fresh = field.sparse(coordinate_map_key=coarse), field.sparse(2)
    assert_close(onto.slice(field).F, fresh.slice(field).F)
    samples, each = manager.origin_map(x.coordinate_key)
    assert samples.tolist() == [0, 2]
    assert [x.C[rows, 0].unique().tolist() for rows in each] == [[0], [], [2]]
    assert x.coordinates_at(7).shape == (0, 2)
    coo, lowest, _ = x.sparse()
    assert coo.to_dense().movedim(-1, 1).equal(x.dense(min_coordinate=lowest)[0])


def test_small_things(capsys):
    x = draw()
    with pytest.raises(AssertionError, match="share a coordinate manager"):
        x + draw()
    assert_close(ME.var(x, -x).F, x.F.square())
    labels = utils.sparse_quantize(
        torch.tensor([[0], [0], [1]]), labels=torch.tensor([[1], [2], [3]])
    )
    assert labels[1].tolist() == [-100, 3]
    assert utils.summary(ME.MinkowskiSinusoidal(3, 2).double(), x) == (10, 10)
    assert "[50, 2]" in capsys.readouterr().out


@pytest.mark.parametrize("compiled", [False, True])
def test_a_tensors_operators_and_conversions_act_on_its_features(compiled):
    def compute(x, like):
        y = (x + x) * x - x / 2
        y += x
        y -= x**2
        y *= x
        return like(y.detach().float().double().requires_grad_(requires_grad=False))

    x, run = draw(), torch.compile(compute, backend="eager") if compiled else compute
    assert_close(run(x, lambda y: y.F), compute(x.F, lambda y: y))
