"""The toolboxes' voxelizers, their pooling by cell, and mmcv's own sparse convolution."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from gatherops.compat import _bevfusion as bevfusion
from gatherops.compat import _mx_driving as mx_driving
from gatherops.compat._mmcv import extension as mmcv
from gatherops.compat._shared import bev_pool
from gatherops.compat._spconv import ops
from helpers import counted_ops
from sparse_oracle import random_coords

# The last cell along x reaches past the range.
SIZE, RANGE, CELLS = [1.0, 0.5, 2.0], [0, 0, 0, 2.7, 2, 4], torch.tensor([3, 4, 2])
SHAPE, ONES = [5, 6, 7], [1, 1, 1]


def test_voxels_in_each_axis_order():
    points = torch.rand(200, 4) * 4 - 0.5
    cells = (points[:, :3] / torch.tensor(SIZE)).floor().int()
    cells[((cells < 0) | (cells >= CELLS)).any(1)] = -1
    members = {}
    for row, cell in enumerate(map(tuple, cells.tolist())):
        members.setdefault(cell, []).append(row)
    del members[-1, -1, -1]
    rows = [(x + [-1] * 3)[:3] for x in list(members.values())[:20]]
    expected = functional.pad(points, (0, 0, 0, 1))[torch.tensor(rows)]
    sites, counts = torch.tensor(list(members)[:20]).int(), (torch.tensor(rows) >= 0).sum(1).int()

    buffers = [torch.zeros_like(x) for x in (expected, sites, counts)]
    grid, found = (torch.tensor(SIZE), torch.tensor(RANGE)), torch.tensor(0)
    mmcv.hard_voxelize_forward(points, *grid, *buffers, found, max_points=3, max_voxels=20)
    assert_close([found.item(), *buffers], [20, expected, sites.flip(1), counts])
    assert bevfusion.hard_voxelize(points, *buffers, SIZE, RANGE, 3, 20, 3, True) == 20
    assert_close(buffers, [expected, sites, counts])
    assert_close(mx_driving.Voxelization(SIZE, RANGE, 3, (9, 20)).eval()(points), (20, *buffers))

    mmcv.dynamic_voxelize_forward(points, *grid, each := torch.zeros_like(cells), NDim=3)
    assert each.equal(cells.flip(1))
    assert mx_driving.voxelization(points, SIZE, RANGE).equal(each)
    bevfusion.dynamic_voxelize(points, each, SIZE, RANGE, 3)
    assert each.equal(cells)


@pytest.mark.parametrize("reduce", ["max", "mean", "sum"])
def test_dynamic_scatter_sorts_its_cells_and_drops_negative_ones(reduce):
    coords, features = torch.randint(-1, 3, (90, 3)).int(), torch.randn(90, 5, requires_grad=True)
    cells = coords[(coords >= 0).all(1)].unique(dim=0)
    is_member = (coords == cells[:, None]).all(2)
    expected = torch.stack(
        [getattr(torch, reduce.replace("max", "amax"))(features[x], 0) for x in is_member]
    )
    places = torch.where(is_member.any(0), is_member.int().argmax(0), -1).int()
    found = mmcv.dynamic_point_to_voxel_forward(features, coords, reduce)
    assert_close(found, [expected.detach(), cells, places, is_member.sum(1).int()])
    grad, gradient = torch.randn_like(expected), torch.ones(90, 5)
    mmcv.dynamic_point_to_voxel_backward(gradient, grad, features, found[0], *found[2:], reduce)
    assert_close(gradient, *torch.autograd.grad(expected, features, grad))
    assert_close(mx_driving.dynamic_scatter(features, coords, reduce), (expected, cells))
    nothing = mmcv.dynamic_point_to_voxel_forward(features[:0], coords[:0], reduce)
    assert [len(x) for x in nothing] == [0] * 4


def test_bev_pooling():
    sizes = 2, 3, 4, 5
    coords = random_coords(80, sizes[1:], repeats=True).long()
    coords = torch.tensor(sorted(coords.tolist()))
    lengths = coords.unique_consecutive(dim=0, return_counts=True)[1].int()
    x, geometry = torch.randn(len(coords), 6), coords[:, [2, 3, 1, 0]].int()
    expected = torch.zeros(*sizes, 6).index_put(tuple(coords.T), x, accumulate=True)
    runs = geometry, lengths, lengths.cumsum(0) - lengths, *map(torch.tensor, sizes)
    assert_close(bev_pool.bev_pool_forward(x, *runs), expected)
    assert bev_pool.bev_pool_backward(expected, *runs).equal(expected[tuple(coords.T)])
    assert_close(mx_driving.bev_pool(x.flip(0), geometry.flip(0), *sizes), expected.movedim(4, 1))
    with pytest.raises(ValueError, match="rows"):
        mx_driving.bev_pool(x, geometry, 2, 3, 5, 4)


def dense(features, coords, shape):
    grid = features.new_zeros(2, *shape, features.shape[1])
    return grid.index_put(tuple(coords.long().T), features).movedim(4, 1)


def rows_of(grid, coords):
    return grid.movedim(1, 4)[tuple(coords.long().T)]


@pytest.mark.parametrize("edits_pairs", [False, True])
@pytest.mark.parametrize(
    ("kind", "kernel"),
    [("subm", [1, 3, 3]), ("subm", [2, 2, 3]), ("strided", [3, 2, 3]), ("transposed", [3, 3, 2])],
)
def test_mmcvs_sparse_convolution(kind, kernel, edits_pairs):
    coords = random_coords(60, SHAPE)
    leaves = [
        torch.randn(shape, requires_grad=True) for shape in ((len(coords), 4), (*kernel, 4, 5))
    ]
    grid, weight = dense(leaves[0], coords, SHAPE), leaves[1].permute(4, 3, 0, 1, 2)
    window = [2, 1, 2], ONES, ONES
    if kind == "subm":
        shape, full = SHAPE, functional.conv3d(grid, weight, padding=[k // 2 for k in kernel])
    elif kind == "strided":
        shape, full = (
            ops.get_conv_output_size(SHAPE, kernel, *window),
            functional.conv3d(grid, weight, None, *window),
        )
    else:
        shape = ops.get_deconv_output_size(SHAPE, kernel, *window, [0] * 3)
        full = functional.conv_transpose3d(grid, weight.transpose(0, 1), None, *window[:2])
    flags = int(kind == "subm"), int(kind == "transposed")
    sites, pairs, counts = mmcv.get_indice_pairs_3d_forward(
        coords, 2, shape, SHAPE, kernel, *window, [0] * 3, *flags
    )
    if kind != "subm":
        assert list(full.shape[2:]) == shape
        assert sites.equal(full.any(1).nonzero().int())
    if edits_pairs:
        pairs.copy_(pairs.flip(0))
        counts.copy_(counts.flip(0))
    filters = leaves[1].flip(0, 1, 2) if edits_pairs else leaves[1]
    expected = rows_of(full, sites)
    grad = torch.randn_like(expected)
    with counted_ops() as calls:
        output = mmcv.indice_conv_forward(
            leaves[0], filters, pairs, counts, len(sites), 0, flags[0]
        )
    assert calls["gatherops::sparse_map_from_pairs"] == edits_pairs
    gradients = mmcv.indice_conv_backward(leaves[0], filters, grad, pairs, counts, 0, flags[0])
    gradients[1] = gradients[1].flip(0, 1, 2) if edits_pairs else gradients[1]
    exact = [expected.detach(), *torch.autograd.grad(expected, leaves, grad)]
    assert_close([output, *gradients], exact, atol=1e-4, rtol=1e-4)
    # The inverse layer is the transpose.
    back = mmcv.indice_conv_forward(grad, filters.mT, pairs, counts, len(coords), 1, 0)
    assert_close(back, exact[1], atol=1e-4, rtol=1e-4)


def test_a_larger_kernel_on_a_shared_map_uses_its_first_taps():
    coords, filters = random_coords(60, SHAPE), torch.randn(3, 3, 3, 2, 2)
    with torch.inference_mode():
        _, *kmap = mmcv.get_indice_pairs_3d_forward(
            coords, 2, SHAPE, SHAPE, [1, 3, 3], *[ONES] * 4, 1, 0
        )
    x = torch.randn(len(coords), 2)
    outputs = [mmcv.indice_conv_forward(x, w, *kmap, len(x), 0, 1) for w in (filters, filters[:1])]
    assert outputs[0].equal(outputs[1])
    _, gradient = mmcv.indice_conv_backward(x, filters, x, *kmap, 0, 1)
    assert gradient.flatten(1).any(1).tolist() == [True, False, False]
    with pytest.raises(NotImplementedError, match="dilated submanifold"):
        mmcv.get_indice_pairs_3d_forward(
            coords, 2, SHAPE, SHAPE, [3] * 3, ONES, ONES, [2] * 3, ONES, 1, 0
        )


def test_mmcvs_sparse_pooling_starts_from_zero():
    coords, twos, zeros = random_coords(90, [4, 4, 4]), [2] * 3, [0] * 3
    x = torch.randn(len(coords), 3, requires_grad=True)
    sites, *kmap = mmcv.get_indice_pairs_3d_forward(
        coords, 2, twos, [4] * 3, twos, twos, zeros, ONES, zeros, 0, 0
    )
    expected = rows_of(functional.max_pool3d(dense(x, coords, [4] * 3), 2), sites).relu()
    output, grad = mmcv.indice_maxpool_forward(x, *kmap, len(sites)), torch.randn_like(expected)
    gradient = mmcv.indice_maxpool_backward(x, output, grad, *kmap)
    assert_close([output, gradient], [expected.detach(), *torch.autograd.grad(expected, x, grad)])
