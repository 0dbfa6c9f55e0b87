"""Rotated boxes, against shapely."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import geometry_oracle as oracle
from gatherops import boxes
from helpers import LAYOUTS, laid_out

every_backend = pytest.mark.usefixtures("backend")
DTYPES = st.sampled_from([torch.float32, torch.float32, torch.float64, torch.half, torch.bfloat16])
COLUMNS = st.sampled_from([5, 7])
QUARTER = math.pi / 2


def crowd(count, columns, side=4.0):
    axes = columns // 2
    centres = torch.rand(count, axes) * torch.tensor([side, side, 1])[:axes]
    return torch.cat([centres, torch.rand(count, axes) * 3 + 0.1, torch.randn(count, 1) * 4], 1)


@every_backend
@settings(max_examples=20)
@given(st.integers(0, 99), COLUMNS, DTYPES, st.sampled_from(LAYOUTS), st.sampled_from([0, 1e4]))
def test_overlaps_are_exact_to_rounding(seed, columns, dtype, layout, away):
    torch.manual_seed(seed)
    a, b = crowd(seed % 13, columns), crowd(12, columns)
    b[: len(a) // 2] = a[: len(a) // 2]
    for each in (a, b):
        each[:, :2] += away
    a, b = (laid_out(x.to(dtype), layout) for x in (a, b))
    for name in ("intersection", "iou"):
        result = getattr(boxes, name)(a, b)
        assert result.dtype == torch.promote_types(dtype, torch.float32)
        rounding = torch.finfo(result.dtype).eps
        assert_close(result.double(), getattr(oracle, name)(a, b), rtol=rounding, atol=1e-8)
        assert getattr(boxes, name)(a, b[: len(a)], aligned=True).equal(result.diagonal())
    assert (result <= 1).all()


@every_backend
@pytest.mark.parametrize("away", [0, 1e4])
@pytest.mark.parametrize(
    ("a", "b", "area"),
    [
        ((0, 0, 4, 2, 0.3), (0, 0, 4, 2, 0.3), 8),
        ((0, 0, 4, 2, 0.3), (0, 0, 4, 2, 0.3 + math.pi), 8),
        ((0, 0, 4, 2, 0.3), (0, 0, 2, 4, 0.3 + QUARTER), 8),
        ((0, 0, 4, 2, 0), (0, 0, 4, 2, QUARTER), 4),
        ((0, 0, 4, 2, 0), (4, 0, 4, 2, 0), 0),
        ((0, 0, 4, 2, 0), (4, 2, 4, 2, 0), 0),
        ((0, 0, 4, 2, 0), (3, 0, 4, 2, QUARTER), 0),
        ((0, 0, 4, 2, 0), (1, 0, 4, 2, 0), 6),
        ((0, 0, 4, 2, 0), (1, 0.5, 2, 1, 0), 2),
        ((0, 0, 2, 2, 0), (0, 0, 2, 2, QUARTER / 2), 8 * (math.sqrt(2) - 1)),
        ((0, 0, 1e6, 1e6, 1), (3, 3, 1e-3, 1e-3, 2), 1e-6),
        ((0, 0, 4, 2, 0), (0, 0, 0, 1, 1), 0),
        ((0, 0, 0, 0, 0), (0, 0, 0, 0, 0), 0),
        ((0, 0, 4, 2, 0), (0, 0, -1, 1, 0), 0),
        ((0, 0, 4, 2, 0), (0, 0, -1, -1, 0), 0),
        ((0, 0, 4, 2, 0), (99, 0, math.nan, 1, 0), math.nan),
        ((0, 0, 0, 0, 0), (99, 0, 1, 1, math.inf), math.nan),
    ],
)
def test_edge_cases(a, b, area, away):
    both = torch.tensor([a, b], dtype=torch.float64)
    both[:, :2] += away
    shared = boxes.intersection(both, both)[[0, 1], [1, 0]].tolist()
    assert shared == pytest.approx([area] * 2, rel=1e-13, abs=1e-14, nan_ok=True)
    assert_close(boxes.iou(both, both), oracle.iou(both, both), equal_nan=True, atol=1e-6, rtol=0)


@every_backend
def test_a_box_has_an_iou_of_exactly_one_with_itself():
    many = crowd(100, 7).double()
    assert (boxes.iou(many, many, aligned=True) == 1).all()


@every_backend
@settings(max_examples=12)
@given(st.integers(0, 99), COLUMNS, DTYPES, st.sampled_from([0, 0.01, 0.3, 0.7]), st.booleans())
def test_nms(seed, columns, dtype, threshold, labelled):
    torch.manual_seed(seed)
    count = seed % 50
    given = crowd(count, columns, side=6).to(dtype), (torch.randn(count) * 3).round().to(dtype)
    options = {"labels": torch.randint(2, (count,)) if labelled else None}
    expected = oracle.nms(*given, threshold, **options)
    assert boxes.nms(*given, threshold, **options).equal(expected)
    assert boxes.nms(*given, threshold, **options, max_boxes=seed % 7).equal(expected[: seed % 7])


@every_backend
def test_nms_drops_only_above_the_threshold_and_ranks_nan_first():
    row = torch.tensor([[0, 0, 3, 1, 0], [1, 0, 3, 1, 0], [4, 0, 3, 1, 0], [0, 0, math.nan, 1, 0]])
    scores = torch.tensor([-0.0, 0.0, math.nan, math.inf])
    assert boxes.nms(row, scores, 0.5).tolist() == [2, 3, 0, 1]
    assert (
        boxes.nms(row, scores, 0.4999).tolist() == boxes.nms(row, scores, 0).tolist() == [2, 3, 0]
    )


def test_nms_of_many_boxes_agrees_with_their_iou():
    many, scores = crowd(3000, 5, side=40), torch.rand(3000)
    kept = boxes.nms(many, scores, 0.3)
    beats = (boxes.iou(many[kept].double(), many) > 0.3) & (scores[kept, None] > scores)
    assert (~beats.any(0)).nonzero()[:, 0].equal(kept.sort().values)


@every_backend
@settings(max_examples=20)
@given(
    st.integers(0, 99), COLUMNS, DTYPES, st.sampled_from(LAYOUTS), st.sampled_from([0, 0.2, -0.2])
)
def test_points_in_boxes(seed, columns, dtype, layout, margin):
    torch.manual_seed(seed)
    points = torch.rand(50, 3) * torch.tensor([4, 4, 2])
    points[0, 0] = torch.nan
    given = [laid_out(x.to(dtype), layout) for x in (crowd(seed % 20, columns), points)]
    for name in ("contains", "first_containing"):
        assert getattr(boxes, name)(*given, margin=margin).equal(
            getattr(oracle, name)(*given, margin)
        )


@every_backend
def test_the_top_belongs_to_a_box_and_its_sides_do_not():
    box = torch.tensor([[0, 0, 0, 4, 2, 2, 0.0]])
    points = torch.tensor([[0, 0, 1], [2, 0, 0], [0, -1, 0], [0, 0, 1.001]])
    assert boxes.first_containing(box, points).tolist() == [0, -1, -1, -1]
    assert boxes.first_containing(box, points, margin=0.01).tolist() == [0, 0, 0, -1]


def test_a_gradient_is_refused_and_not_dropped():
    a = crowd(3, 5).requires_grad_()
    with pytest.raises(RuntimeError, match=r"boxes\.iou: the result has no gradient"):
        boxes.iou(a, a).sum().backward()
    assert not boxes.nms(a, a[:, 0], 0.5).requires_grad


FIVE, SEVEN = torch.ones(2, 5), torch.ones(2, 7)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: boxes.iou(FIVE[:, :4], FIVE), ValueError, r"a must have shape \[N, 5\] or"),
        (lambda: boxes.iou(FIVE, SEVEN), ValueError, "b must have shape"),
        (lambda: boxes.iou(FIVE, FIVE[:1], aligned=True), ValueError, "b must have shape"),
        (lambda: boxes.iou(FIVE.long(), FIVE), TypeError, "a must be float32"),
        (lambda: boxes.nms(FIVE, FIVE[0], 0.5), ValueError, "scores must have shape"),
        (lambda: boxes.nms(FIVE, FIVE[:, 0], math.nan), ValueError, "threshold must be at least"),
        (lambda: boxes.nms(FIVE, FIVE[:, 0], 0.5, max_boxes=-1), ValueError, "max_boxes must not"),
        (lambda: boxes.nms(FIVE, FIVE[:, 0], 0.5, labels=FIVE[:, 0]), TypeError, "labels must be"),
        (
            lambda: boxes.contains(SEVEN, FIVE[:, :2]),
            ValueError,
            r"points must have shape \[M, 3\]",
        ),
        (lambda: boxes.contains(FIVE, FIVE[:, :2], margin=math.inf), ValueError, "margin must be"),
        (
            lambda: boxes.nms(FIVE[:1].expand(2**31, 5), FIVE[0, :1].expand(2**31), 0.5),
            ValueError,
            r"boxes must count 0 to 2\^31 - 1",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
