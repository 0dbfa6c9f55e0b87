"""Boxes by shapely's polygons, and points by brute force, in float64."""

import torch


def _parts(boxes):
    """(x, y, length, width, angle), and the bottom and the top."""
    boxes = boxes.double()
    if boxes.shape[1] == 5:
        return boxes, boxes.new_zeros(len(boxes)), boxes.new_ones(len(boxes))
    z, half = boxes[:, 2], boxes[:, 5] / 2
    return boxes[:, [0, 1, 3, 4, 6]], z - half, z + half


def _polygons(flat):
    import shapely

    flat = flat.nan_to_num(0, 0, 0)
    signs = flat.new_tensor([[1, 1], [-1, 1], [-1, -1], [1, -1]])
    corners = torch.view_as_complex((signs * flat[:, None, 2:4].clamp(min=0) / 2).contiguous())
    turned = torch.view_as_real(corners * (1j * flat[:, 4:]).exp())
    return shapely.polygons((turned + flat[:, None, :2]).numpy())


def _volumes(boxes):
    flat, bottom, top = _parts(boxes)
    return flat[:, 2:4].clamp(min=0).prod(1) * (top - bottom).clamp(min=0)


def intersection(a, b, aligned=False):
    import shapely

    (first, a_low, a_high), (second, b_low, b_high) = _parts(a), _parts(b)
    # Without a grid to snap to, shapely fails on some edges that almost coincide.
    shared = shapely.intersection(_polygons(first)[:, None], _polygons(second), grid_size=1e-10)
    heights = torch.minimum(a_high[:, None], b_high) - torch.maximum(a_low[:, None], b_low)
    volumes = torch.as_tensor(shapely.area(shared)) * heights.clamp(min=0)
    volumes[~(a.isfinite().all(1)[:, None] & b.isfinite().all(1))] = torch.nan
    return volumes.diagonal() if aligned else volumes


def iou(a, b, aligned=False):
    shared = intersection(a, b)
    ratios = torch.where(shared > 0, shared / (_volumes(a)[:, None] + _volumes(b) - shared), shared)
    return ratios.diagonal() if aligned else ratios


def nms(boxes, scores, threshold, labels=None, max_boxes=None):
    flat = _parts(boxes)[0]
    suppresses = iou(flat, flat) > float(threshold)
    if labels is not None:
        suppresses &= labels[:, None] == labels
    kept = []
    for row in scores.double().argsort(descending=True, stable=True).tolist():
        if not suppresses[kept, row].any():
            kept.append(row)
    return torch.tensor(kept[:max_boxes], dtype=torch.int64)


def contains(boxes, points, margin=0.0):
    (flat, bottom, top), points = _parts(boxes), points.double()
    moved = torch.complex(*(points[:, None, :2] - flat[:, :2]).unbind(-1))
    local = torch.view_as_real(moved * (-1j * flat[:, 4]).exp())
    inside = ((local.abs() < flat[:, 2:4] / 2 + float(margin)) & (flat[:, 2:4] >= 0)).all(2)
    if boxes.shape[1] == 7:
        inside &= (points[:, 2:] >= bottom) & (points[:, 2:] <= top)
    return inside


def first_containing(boxes, points, margin=0.0):
    rows = [row.nonzero()[:1, 0].tolist() or [-1] for row in contains(boxes, points, margin)]
    return torch.tensor(rows, dtype=torch.int64).view(-1)


def _clouds(count, offsets):
    rows = torch.arange(count)
    return rows * 0 if offsets is None else torch.bucketize(rows, offsets.contiguous(), right=True)


def _distances(points, queries, point_offsets=None, query_offsets=None):
    """Squared, and NaN between those that cannot be neighbours."""
    squared = (points.double() - queries.double()[:, None]).square().sum(2)
    together = _clouds(len(queries), query_offsets)[:, None] == _clouds(len(points), point_offsets)
    return squared.where(together & squared.isfinite(), torch.nan)


def _lowest(keys, k):
    keys, rows = torch.nn.functional.pad(keys, (0, k), value=torch.nan).sort(dim=1, stable=True)
    return rows.masked_fill(keys.isnan(), -1)[:, :k], keys.nan_to_num(torch.inf)[:, :k]


def knn(points, queries, k, **offsets):
    return _lowest(_distances(points, queries, **offsets), k)


def ball_query(points, queries, radius, k, min_radius=0.0, **offsets):
    squared = _distances(points, queries, **offsets)
    inside = (squared >= float(min_radius) ** 2) & (squared < float(radius) ** 2)
    return _lowest(torch.where(inside, 0.0, torch.nan), k)[0]


def farthest_points(points, count, point_offsets=None):
    ends = [0, len(points)] if point_offsets is None else point_offsets.tolist()
    chosen = torch.full((len(ends) - 1, count), -1)
    for cloud, begin in enumerate(ends[:-1]):
        own = points[begin : ends[cloud + 1]].double()
        is_finite = own.isfinite().all(1)
        gaps = torch.where(is_finite, torch.inf, -1.0).double()
        for slot in range(min(count, int(is_finite.sum()))):
            row = int(gaps.argmax())
            chosen[cloud, slot] = begin + row
            gaps = gaps.fmin((own - own[row]).square().sum(1))
            gaps[row] = -1
    return chosen[0] if point_offsets is None else chosen
