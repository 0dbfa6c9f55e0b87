"""The toolboxes' point operators: their batches, their spare slots and their gradients."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from gatherops.compat import _mx_driving as mx_driving
from gatherops.compat import _pointops as pointops
from gatherops.compat import _torch_cluster as torch_cluster
from gatherops.compat._mmcv import extension as mmcv
from gatherops.compat._openpcdet import ingroup_inds
from gatherops.compat._openpcdet import pointnet2_batch as batch
from gatherops.compat._openpcdet import pointnet2_stack as stack

COUNTS, QUERY_COUNTS = torch.tensor([30, 2, 20]).int(), torch.tensor([5, 3, 4]).int()
STARTS = torch.tensor([0, 30, 32]).repeat_interleave(QUERY_COUNTS)[:, None]


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def squares(points, queries):
    return (points[None].double() - queries[:, None]).square().sum(2)


def stacked_squares(points, queries):
    samples = zip(points.split(COUNTS.tolist()), queries.split(QUERY_COUNTS.tolist()), strict=True)
    return [row for sample in samples for row in squares(*sample)]


def padded(hits, k, if_empty):
    rows = hits.nonzero()[:, 0].tolist()
    return (rows + rows[:1] * k)[:k] if rows else [if_empty] + [0] * (k - 1)


def farthest(points, count):
    rows = [0]
    while len(rows) < count:
        rows.append(int(squares(points, points[rows]).amin(0).argmax()))
    return rows


@pytest.mark.parametrize("min_radius", [0.0, 0.5])
def test_dense_balls_hold_their_centre(min_radius):
    points = torch.randn(2, 40, 3)
    queries = torch.cat([points[:, 30:34], torch.full((2, 1, 3), 9.0)], 1)
    mmcv.ball_query_forward(queries, points, idx := ints(2, 5, 6), 2, 40, 5, min_radius, 1.1, 6)
    rows = [row for sample in map(squares, points, queries) for row in sample]
    expected = [padded((d == 0) | ((d >= min_radius**2) & (d < 1.1**2)), 6, 0) for d in rows]
    assert idx.flatten(0, 1).tolist() == expected
    batch.ball_query_wrapper(2, 40, 5, 1.1, 6, queries, points, idx)
    assert idx.flatten(0, 1).tolist() == [padded(d < 1.1**2, 6, 0) for d in rows]


def test_stacked_balls_and_neighbours():
    points, queries = torch.randn(52, 3), torch.randn(12, 3)
    queries[0] = 9
    rows, both = stacked_squares(points, queries), (queries, QUERY_COUNTS, points, COUNTS)
    stack.ball_query_wrapper(3, 12, 1.0, 4, *both, idx := ints(12, 4))
    assert idx.tolist() == [padded(d < 1, 4, -1) for d in rows]

    nearest = [torch.cat([d, torch.tensor([torch.inf])]).topk(3, largest=False) for d in rows]
    distances, local = map(torch.stack, zip(*nearest, strict=True))
    is_spare = distances.isinf()
    stack.three_nn_wrapper(*both, found := torch.zeros(12, 3), idx := ints(12, 3))
    assert_close([found, idx.long()], [distances.float(), local.masked_fill(is_spare, 0) + STARTS])
    idx, found = pointops.knn_query(3, points, COUNTS.cumsum(0), queries, QUERY_COUNTS.cumsum(0))
    assert idx.equal((local + STARTS).masked_fill(is_spare, -1).int())
    assert_close(found, distances.sqrt().float().clamp(max=1e5))
    samples = map(torch.repeat_interleave, (COUNTS.long(), QUERY_COUNTS.long()))
    pairs = torch_cluster.knn(points, queries, 3, *samples)
    assert pairs.equal(torch.stack([(~is_spare).nonzero()[:, 0], (local + STARTS)[~is_spare]]))


def test_dense_neighbours():
    points, queries = torch.randn(2, 4, 3), torch.randn(2, 7, 3)
    distances, rows = torch.stack(list(map(squares, points, queries))).float().sort()
    found, idx = torch.zeros(2, 7, 5), ints(2, 7, 5)
    mmcv.knn_forward(points, queries, idx, found, b=2, n=4, m=7, nsample=5)
    assert_close([found[..., :4], idx[..., :4]], [distances, rows.int()])
    assert (idx[..., 4] == 0).all()
    assert (found[..., 4] == 1e10).all()
    batch.three_nn_wrapper(
        2, 7, 4, queries, points, found := torch.zeros(2, 7, 3), idx := ints(2, 7, 3)
    )
    assert_close([found, idx], [distances[..., :3], rows[..., :3].int()])
    assert_close(mx_driving.three_nn(queries, points), (found.sqrt(), idx))
    assert mx_driving.knn(3, points.mT, queries.mT, True).equal(idx.mT)


def test_sampling_returns_to_the_first_row_once_no_point_is_new():
    points = torch.randn(2, 5, 3).repeat(1, 2, 1)
    expected = [farthest(sample, 12) for sample in points]
    assert expected[0][5:] == [0] * 7
    batch.farthest_point_sampling_wrapper(2, 10, 12, points, None, idx := ints(2, 12))
    table = torch.stack([squares(sample, sample) for sample in points]).float()
    assert (
        idx.tolist() == mx_driving.furthest_point_sample_with_dist(table, 12).tolist() == expected
    )

    points = torch.randn(52, 3)
    each = map(farthest, points.split(COUNTS.tolist()), QUERY_COUNTS.tolist())
    expected = (torch.tensor(list(itertools.chain(*each))) + STARTS[:, 0]).int()
    stack.stack_farthest_point_sampling_wrapper(points, None, COUNTS, idx := ints(12), QUERY_COUNTS)
    assert idx.equal(expected)
    assert pointops.farthest_point_sampling(points, COUNTS.cumsum(0), QUERY_COUNTS.cumsum(0)).equal(
        expected
    )


def assert_pair(forward, backward, formula, features):
    """Gradient buffers are added to."""
    expected = formula(features.requires_grad_())
    grad, out, gradient = (
        torch.randn_like(expected),
        torch.zeros(expected.shape),
        torch.ones(features.shape),
    )
    forward(features, out)
    backward(grad, gradient)
    assert_close(
        [out, gradient - 1], [expected.detach(), *torch.autograd.grad(expected, features, grad)]
    )


def test_dense_grouping_and_interpolation():
    idx, weight = torch.randint(6, (2, 5, 3)).int(), torch.rand(2, 5, 3)

    def grouped(features):
        return torch.stack([sample[:, rows] for sample, rows in zip(features, idx, strict=True)])

    assert_pair(
        lambda x, out: batch.group_points_wrapper(2, 4, 6, 5, 3, x, idx, out),
        lambda x, out: batch.group_points_grad_wrapper(2, 4, 6, 5, 3, x, idx, out),
        grouped,
        torch.randn(2, 4, 6),
    )
    assert_pair(
        lambda x, out: batch.gather_points_wrapper(2, 4, 6, 5, x, idx[..., 0], out),
        lambda x, out: mmcv.gather_points_backward(x, idx[..., 0], out, b=2, c=4, n=6, npoints=5),
        lambda x: grouped(x)[..., 0],
        torch.randn(2, 4, 6),
    )
    assert_pair(
        lambda x, out: batch.three_interpolate_wrapper(2, 4, 6, 5, x, idx, weight, out),
        lambda x, out: batch.three_interpolate_grad_wrapper(2, 4, 5, 6, x, idx, weight, out),
        lambda x: (grouped(x) * weight[:, None]).sum(3),
        torch.randn(2, 4, 6),
    )


def test_stacked_grouping_reads_no_other_sample():
    idx, weight = torch.randint(4, (12, 3)).int(), torch.rand(12, 3)
    is_own = idx < COUNTS.repeat_interleave(QUERY_COUNTS)[:, None]
    assert not is_own.all()
    assert_pair(
        lambda x, out: stack.group_points_wrapper(3, 12, 4, 3, x, COUNTS, idx, QUERY_COUNTS, out),
        lambda x, out: stack.group_points_grad_wrapper(
            3, 12, 4, 52, 3, x, idx, QUERY_COUNTS, COUNTS, out
        ),
        lambda x: (x[idx + STARTS] * is_own[..., None]).mT,
        torch.randn(52, 4),
    )
    assert_pair(
        lambda x, out: stack.three_interpolate_wrapper(x, idx, weight, out),
        lambda x, out: stack.three_interpolate_grad_wrapper(x, idx, weight, out),
        lambda x: (x[idx] * weight[..., None]).sum(1),
        torch.randn(52, 4),
    )


def test_a_voxel_query_walks_its_window_in_order(monkeypatch):
    monkeypatch.setattr(stack, "_CELLS_AT_ONCE", 200)
    is_full = torch.rand(2, 3, 4, 5) < 0.4
    cells = is_full.nonzero()[torch.randperm(int(is_full.sum()))]
    table = torch.full(is_full.shape, -1, dtype=torch.int32)
    table[tuple(cells.T)] = torch.arange(len(cells)).int()
    centres = torch.cartesian_prod(*map(torch.arange, is_full.shape))[::7]
    expected = []
    for sample, *centre in centres.tolist():
        window = [slice(max(x - r, 0), x + r + 1) for x, r in zip(centre, (1, 0, 2), strict=True)]
        rows = [r for r in table[(sample, *window)].flatten().tolist() if r >= 0]
        rows = [r for r in rows if (cells[r, 1:] - torch.tensor(centre)).square().sum() <= 4]
        expected.append((rows + rows[:1] * 3)[:3] if rows else [-1, 0, 0])
    arguments = centres[:, 1:].float(), cells[:, 1:].float(), centres.int(), table
    stack.voxel_query_wrapper(18, 3, 4, 5, 3, 2.0, 1, 0, 2, *arguments, idx := ints(18, 3))
    assert idx.tolist() == expected


def test_ranks_in_groups_and_numbers_of_cells():
    ingroup_inds.forward(torch.tensor([4, 1, 4, 4, 1]), ranks := torch.zeros(5, dtype=torch.int64))
    assert ranks.tolist() == [0, 0, 1, 2, 1]
    places = torch.tensor([[0.0, 0], [11, 9], [2, 8]])
    assert torch_cluster.grid_cluster(places, torch.tensor([5.0, 5])).tolist() == [0, 5, 3]


def test_pointops_groups_and_interpolates():
    xyz, new_xyz, feat = torch.randn(52, 3), torch.randn(12, 3), torch.randn(52, 4)
    ends, new_ends = COUNTS.cumsum(0), QUERY_COUNTS.cumsum(0)
    assert pointops.batch2offset(pointops.offset2batch(ends)).equal(ends.int())
    idx, distances = pointops.knn_query(3, xyz, ends, new_xyz, new_ends)
    is_found = idx[..., None] >= 0
    grouped, _ = pointops.knn_query_and_group(feat, xyz, ends, new_xyz, new_ends, None, 3, True)
    assert_close(grouped, torch.cat([xyz[idx] - new_xyz[:, None], feat[idx]], 2) * is_found)
    weights = torch.nn.functional.normalize(1 / distances, p=1)[..., None] * is_found
    assert_close(
        pointops.interpolation(xyz, new_xyz, feat, ends, new_ends), (feat[idx] * weights).sum(1)
    )
    dilated = pointops.query_and_group(2, xyz, new_xyz, feat, None, ends, new_ends, 1, False)
    assert dilated.equal(
        torch.stack([idx[:, 0], torch.where(is_found[:, 2, 0], idx[:, 2], idx[:, 1])], 1)
    )

    rows, found = pointops.random_ball_query(40, 1.5, 0.5, xyz, ends, new_xyz, new_ends)
    for row, start, d in zip(rows, STARTS, stacked_squares(xyz, new_xyz), strict=True):
        assert (
            (row[row >= 0] - start).sort().values.equal(((d >= 0.25) & (d < 2.25)).nonzero()[:, 0])
        )
    assert_close(found, torch.where(rows < 0, 1e5, (xyz[rows] - new_xyz[:, None]).norm(dim=2)))


def test_pointops_attention_steps():
    x, idx = torch.randn(6, 4), torch.randint(6, (6, 3)).int()
    position, weight = torch.randn(6, 3, 4), torch.randn(6, 3, 2)
    assert_close(pointops.subtraction(-x, x, idx), -x[:, None] - x[idx])
    assert_close(
        pointops.aggregation(x, position, weight, idx),
        ((x[idx] + position) * weight.repeat(1, 1, 2)).sum(1),
    )
    query, key, (target, refer) = torch.randn(6, 2, 4), torch.randn(6, 2, 4), idx.T[:2]
    scores = pointops.attention_relation_step(query, key, x[0], target, refer)
    assert_close(scores, torch.einsum("mgc,mgc,c->mg", query[target], key[refer], x[0]))
    expected = torch.zeros_like(key).index_add(0, target, scores[..., None] * key[refer])
    assert_close(pointops.attention_fusion_step(scores, key, target, refer), expected)
