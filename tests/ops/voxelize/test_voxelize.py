import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from gatherops import sparse
from helpers import LAYOUTS, assert_same_bits, laid_out

SIZE, RANGE = (0.3, 0.5, 1.0), (-1.5, -1.0, 0.0, 1.5, 1.0, 2.0)


def members_by_cell(points, max_voxels):
    xyz = points[:, :3].to(torch.promote_types(points.dtype, torch.float32))
    low, high = xyz.new_tensor(RANGE).view(2, 3)
    cells = ((xyz - low) / xyz.new_tensor(SIZE)).floor()
    inside = ((xyz >= low) & (xyz < high) & (cells < torch.tensor([10, 4, 2]))).all(1)
    members = {}
    for point in inside.nonzero().flatten().tolist():
        members.setdefault(tuple(cells[point].int().tolist()), []).append(point)
    return dict(list(members.items())[:max_voxels])


@settings(max_examples=40)
@given(
    st.sampled_from([0, 1, 30, 400]),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16]),
    st.sampled_from([None, 1, 3]),
    st.sampled_from([None, 0, 7]),
    st.sampled_from(LAYOUTS),
)
def test_voxels_come_in_first_seen_order(backend, count, dtype, max_points, max_voxels, layout):
    torch.manual_seed(count)
    points = (torch.randn(count, 5) * 10).round() / 10  # Many on a boundary.
    points[3::17, 1], points[5::19, 2] = torch.nan, torch.inf
    points = laid_out(points.to(dtype), layout)
    voxels = sparse.voxelize(points, SIZE, RANGE, max_points=max_points, max_voxels=max_voxels)

    members = members_by_cell(points, max_voxels)
    assert voxels.coords.tolist() == list(map(list, members))
    assert voxels.counts.tolist() == [len(rows[:max_points]) for rows in members.values()]
    owners = torch.full((count,), -1)
    expected = torch.zeros(len(members), *[max_points] * bool(max_points), 5, dtype=dtype)
    for voxel, rows in enumerate(members.values()):
        owners[rows] = voxel
        held = points[rows[:max_points]]
        if max_points:
            expected[voxel, : len(held)] = held
        else:
            expected[voxel] = held.double().mean(0)
    assert torch.equal(voxels.point_to_voxel, owners)
    assert_close(voxels.features, expected, rtol=torch.finfo(dtype).eps, atol=1e-15)


def test_the_upper_bound_is_excluded_and_the_lower_included():
    points = torch.tensor([[54.0, 0, 0], [-54.0, 0, 0], [53.99, 0, 2.99]])
    voxels = sparse.voxelize(points, (0.075, 0.075, 0.2), (-54, -54, -5, 54, 54, 3))
    assert voxels.point_to_voxel.tolist() == [-1, 0, 1]
    assert voxels.coords[:, 0].tolist() == [0, 1439]


def test_the_bits_are_the_same_at_any_thread_count():
    points = torch.randn(60_000, 4)
    runs = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        runs.append(sparse.voxelize(points, 0.1, RANGE))
    assert_same_bits(*runs)


@pytest.mark.parametrize("max_points", [None, 2])
def test_gradcheck_and_opcheck(max_points):
    points = torch.randn(40, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda p: sparse.voxelize(p, 1, RANGE, max_points=max_points).features, points
    )
    torch.library.opcheck(
        torch.ops.gatherops.voxelize.default, (points, SIZE, RANGE, max_points, 9)
    )


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"points": torch.zeros(4, 2)}, ValueError, r"\[N, 3 or more\], got \[4, 2\]"),
        ({"points": torch.zeros(4, 3).int()}, TypeError, "points must be float32"),
        ({"voxel_size": (1, 0, 1)}, ValueError, "voxel_size must be positive.* got 0 for y"),
        ({"voxel_size": torch.nan}, ValueError, "voxel_size must be positive"),
        ({"voxel_size": (1, 1)}, ValueError, "voxel_size must hold 3 numbers"),
        ({"voxel_size": None}, TypeError, "voxel_size must hold numbers"),
        ({"voxel_size": 1e-12}, ValueError, "must span 1 to 2"),
        ({"voxel_size": 1e-8}, ValueError, "at most 62 bits"),
        ({"point_range": (0, 0, 1, 1, 1, 1)}, ValueError, "ascending, got 1 to 1 for z"),
        ({"max_points": 0}, ValueError, "max_points must be from 1"),
        ({"max_voxels": -1}, ValueError, "max_voxels must not be negative"),
    ],
)
def test_bad_arguments_are_named(change, error, text):
    arguments = {"points": torch.zeros(4, 3), "voxel_size": SIZE, "point_range": RANGE}
    with pytest.raises(error, match=f"voxelize: .*{text}"):
        sparse.voxelize(**arguments | change)
