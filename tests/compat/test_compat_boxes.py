"""The toolboxes' box operators: their layouts, margins and buffers."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import geometry_oracle as oracle
from gatherops.compat import _mx_driving as mx_driving
from gatherops.compat._mmcv import extension as mmcv
from gatherops.compat._mx_driving.extension import npu_boxes_overlap_bev
from gatherops.compat._openpcdet import iou3d_nms, roiaware_pool3d, roipoint_pool3d
from gatherops.compat._shared.kitti_iou import rotate_iou_gpu_eval

GROUND = [0, 1, 3, 4, 6]
MIRROR = torch.tensor([1, 1, 1, 1, -1])


def draw(count):
    return torch.cat(
        [torch.randn(count, 3), 1 + 2 * torch.rand(count, 3), torch.randn(count, 1)], 1
    )


def at_bottom(boxes):
    lowered = boxes.clone()
    lowered[..., 2] -= boxes[..., 5] / 2
    return lowered


def filled(call, shape, dtype=torch.float32, start=0):
    buffer = torch.full(shape, start, dtype=dtype)
    call(buffer)
    return buffer


def close(actual, exact):
    assert_close(torch.as_tensor(actual).double(), exact.double(), atol=1e-5, rtol=1e-5)


def test_overlaps_in_each_layout():
    a, b = draw(6).requires_grad_(), draw(6)
    flat_a, flat_b = a.detach()[:, GROUND], b[:, GROUND]
    areas, ious = oracle.intersection(flat_a, flat_b), oracle.iou(flat_a, flat_b)
    shares = areas / flat_a[:, 2:4].prod(1, keepdim=True)
    for function, exact in {
        iou3d_nms.boxes_overlap_bev_gpu: areas,
        iou3d_nms.boxes_iou_bev_cpu: ious,
        iou3d_nms.boxes_aligned_overlap_bev_gpu: areas.diag()[:, None],
        iou3d_nms.boxes_aligned_iou_bev_cpu: ious.diag()[:, None],
        mmcv.iou3d_boxes_overlap_bev_forward: areas,
    }.items():
        function(a, b, out := torch.zeros(exact.shape))
        assert not out.requires_grad
        close(out, exact)
    close(filled(lambda x: mmcv.box_iou_rotated(flat_a, flat_b, x, 0, False), [36]), ious.flatten())
    close(filled(lambda x: mmcv.box_iou_rotated(flat_a, flat_b, x, 1, True), [6]), shares.diag())

    close(mx_driving.boxes_iou_bev(a, b), ious)
    close(mx_driving.box_iou_rotated(flat_a * MIRROR, flat_b * MIRROR, "iof", False, False), shares)
    corners = [
        torch.cat([x[:, :2] - x[:, 2:4] / 2, x[:, :2] + x[:, 2:4] / 2, -x[:, 4:]], 1)
        for x in (flat_a, flat_b)
    ]
    close(mx_driving.boxes_overlap_bev(*corners), areas)
    in_degrees = [torch.cat([x[:, :6], x[:, 6:].rad2deg()], 1) for x in (a, b)]
    close(npu_boxes_overlap_bev(*in_degrees, 3, 1, True, 1, False, 1e-5), ious)

    arrays = [(x * MIRROR).double().numpy() for x in (flat_a, flat_b)]
    for criterion, exact in {
        -1: ious,
        0: areas / flat_b[:, 2:4].prod(1),
        1: shares,
        2: areas,
    }.items():
        found = rotate_iou_gpu_eval(*arrays, criterion)
        assert found.dtype == np.float32
        close(found, exact)


@pytest.mark.parametrize("count", [0, 40])
def test_nms_in_each_layout(count):
    boxes, scores = draw(count), torch.rand(count)
    order = scores.argsort(descending=True)
    flat, upright = boxes[:, GROUND], boxes[:, GROUND] * torch.tensor([1, 1, 1, 1, 0])
    for seen, openpcdet, in_mmcv, in_sdk in (
        (flat, iou3d_nms.nms_gpu, mmcv.iou3d_nms3d_forward, mx_driving.nms3d),
        (
            upright,
            iou3d_nms.nms_normal_gpu,
            mmcv.iou3d_nms3d_normal_forward,
            mx_driving.nms3d_normal,
        ),
    ):
        expected = oracle.nms(seen, scores, 0.3).tolist()
        keep, found = torch.zeros(count, dtype=torch.int64), torch.tensor(0)
        assert order[keep[: openpcdet(boxes[order], keep, 0.3)]].tolist() == expected
        in_mmcv(boxes[order], keep.zero_(), found, nms_overlap_thresh=0.3)
        assert order[keep[:found]].tolist() == in_sdk(boxes, scores, 0.3).tolist() == expected

    labels = torch.arange(count)
    labelled = torch.cat([flat, labels[:, None]], 1)
    for rest in ((labels, 0.3, True), (0.3, True)):
        kept = mmcv.nms_rotated(labelled, scores, order, labelled[order], *rest)
        assert kept.tolist() == oracle.nms(flat, scores, 0.3).tolist()


def test_a_buffer_of_the_wrong_size_is_refused_and_left_alone():
    out = torch.ones(3, 3)
    with pytest.raises(ValueError, match=r"room for exactly \[3, 2\]"):
        iou3d_nms.boxes_iou_bev_gpu(draw(3), draw(2), out)
    with pytest.raises(ValueError, match="keep must have room"):
        iou3d_nms.nms_gpu(draw(3), out[0, :0], 0.5)
    with pytest.raises(ValueError, match=r"\[N, 7\], got \[3, 9\]"):
        iou3d_nms.boxes_iou_bev_gpu(torch.ones(3, 9), draw(3), out)
    assert out.all()


def test_points_in_boxes_with_each_origin_and_margin():
    boxes, points = draw(10).view(2, 5, 7), torch.randn(2, 300, 3)
    inside = torch.stack(list(map(oracle.contains, boxes, points))).int()
    first = torch.stack(list(map(oracle.first_containing, boxes, points))).int()
    low = at_bottom(boxes)
    for function, arguments, expected in (
        (mmcv.points_in_boxes_all_forward, (low, points), inside),
        (mmcv.points_in_boxes_part_forward, (low, points), first),
        (mmcv.points_in_boxes_cpu_forward, (low[0], points[0]), inside[0].T),
        (roiaware_pool3d.points_in_boxes_gpu, (boxes, points), first),
    ):
        function(*arguments, out := torch.zeros(expected.shape, dtype=torch.int32))
        assert out.equal(expected)
    assert mx_driving.points_in_box(boxes, points).equal(first)
    assert mx_driving.points_in_boxes_all(low, points).equal(inside)

    cube, near = (
        torch.tensor([[0.0, 0, 0, 2, 2, 2, 0]]),
        torch.tensor([[1.005, 0, 0], [0, 0, 1.005]]),
    )
    out = filled(lambda x: roiaware_pool3d.points_in_boxes_cpu(cube, near, x), [1, 2])
    assert out.tolist() == [[1, 0]]


def test_point_pooling_repeats_a_boxs_first_points():
    boxes, points, features = draw(4), torch.randn(30, 3), torch.randn(30, 2)
    boxes[3, 0] = 50
    expected, table = torch.zeros(4, 9, 5), torch.cat([points, features], 1)
    for box, inside in enumerate(oracle.contains(boxes, points).T):
        if inside.any():
            expected[box] = table[inside].repeat(9, 1)[:9]
    for pool, given in (
        (roipoint_pool3d.forward, boxes),
        (mmcv.roipoint_pool3d_forward, at_bottom(boxes)),
    ):
        pooled, is_empty = torch.zeros(1, 4, 9, 5), torch.zeros(1, 4, dtype=torch.int32)
        pool(points[None], given[None], features[None], pooled, is_empty)
        assert pooled[0].equal(expected)
        assert is_empty[0].bool().equal(~expected.flatten(1).any(1))


@pytest.mark.parametrize("method", [0, 1])
def test_cell_pooling_and_its_gradient(method):
    boxes, points, grid, room = draw(3), torch.randn(400, 3), (2, 3, 2), 4
    features = torch.randn(400, 5, requires_grad=True)
    members = {}
    for row, box in oracle.contains(boxes, points).nonzero().tolist():
        gap, size = (points[row] - boxes[box, :3]).tolist(), boxes[box, 3:6].tolist()
        turned = complex(*gap[:2]) * np.exp(-1j * boxes[box, 6].item())
        axes = zip((turned.real, turned.imag, gap[2]), size, grid, strict=True)
        members.setdefault((box, *(int((x / s + 0.5) * n) for x, s, n in axes)), []).append(row)
    expected = torch.zeros(3, *grid, 5)
    for cell, rows in members.items():
        expected[cell] = (torch.amax, torch.mean)[method](features[rows[: room - 1]], 0)
    assert max(map(len, members.values())) > room
    grad = torch.randn_like(expected)
    (gradient,) = torch.autograd.grad(expected, features, grad)

    for forward, given in (
        (roiaware_pool3d.forward, boxes),
        (mmcv.roiaware_pool3d_forward, at_bottom(boxes)),
    ):
        pooled, lists = torch.zeros_like(grad), torch.zeros(3, *grid, room, dtype=torch.int32)
        forward(given, points, features, argmax := pooled.int(), lists, pooled, method)
        mmcv.roiaware_pool3d_backward(lists, argmax, grad, found := torch.zeros(400, 5), method)
        assert_close([pooled, found], [expected.detach(), gradient])
    pooled = mx_driving.roiaware_pool3d(at_bottom(boxes), points, features, grid, room, method)
    assert_close([pooled, *torch.autograd.grad(pooled, features, grad)], [expected, gradient])


@pytest.mark.parametrize(("corners", "copies"), [(2, 1), (3, 1), (8, 1), (4, 2), (4, 3)])
def test_sorted_vertices_make_one_loop(corners, copies):
    angles = (torch.arange(corners) * math.tau / corners + 0.1).repeat(copies)
    vertices, slots = torch.zeros(24, 2), torch.randperm(20)[: len(angles)]
    vertices[slots] = torch.stack([angles.cos(), angles.sin()], 1)
    mask = vertices.any(1)[None, None]
    order = mmcv.diff_iou_rotated_sort_vertices_forward(vertices[None, None], mask, mask.sum(2))
    expected = torch.zeros(9, 2)
    if corners > 2:
        expected[: corners + 1] = vertices[slots[torch.arange(corners + 1) % corners]]
    assert vertices[order[0, 0]].equal(expected)
