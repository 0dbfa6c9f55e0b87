"""Neighbours and samples, against brute force."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import cKDTree
from torch.testing import assert_close

import geometry_oracle as oracle
from gatherops import _kernels, lidar, points
from helpers import LAYOUTS, assert_same_bits, laid_out

DTYPES = st.sampled_from([torch.float32, torch.float32, torch.float64, torch.half, torch.bfloat16])


def lattice(count):
    """Distances are exact and often tie. Some points coincide, and a few are not finite."""
    cloud = torch.randint(-40, 40, (count, 3)) * torch.randint(3, (count, 1)) / 8
    return cloud.masked_fill(torch.rand(count, 3) < 0.01, math.nan if count % 2 else math.inf)


def offsets(rows, clouds):
    return torch.tensor([0, *sorted(torch.randint(rows + 1, (clouds - 1,)).tolist()), rows])


@pytest.mark.usefixtures("backend")
@settings(max_examples=15)
@given(
    st.integers(0, 99),
    st.sampled_from([0, 3, 200, 3000]),
    st.sampled_from([0, 1, 16, 150]),
    DTYPES,
    st.sampled_from(LAYOUTS),
    st.sampled_from([0, 1, 4]),
)
def test_all_three_are_exact(seed, count, k, dtype, layout, clouds):
    torch.manual_seed(seed)
    cloud, queries = (laid_out(lattice(n).to(dtype), layout) for n in (count, seed * 3))
    own = {"point_offsets": offsets(count, clouds).int()} if clouds else {}
    both = own | {"query_offsets": offsets(len(queries), clouds)} if clouds else {}
    rows, distances = points.knn(cloud, queries, k, **both)
    assert distances.dtype == torch.promote_types(dtype, torch.float32)
    assert_same_bits([rows, distances.double()], oracle.knn(cloud, queries, k, **both))
    ball = {"radius": 1 + seed % 5, "k": k, "min_radius": seed % 2} | both
    assert points.ball_query(cloud, queries, **ball).equal(
        oracle.ball_query(cloud, queries, **ball)
    )
    assert points.farthest_points(cloud, k, **own).equal(oracle.farthest_points(cloud, k, **own))


def awkward_clouds():
    scan = lidar.simulated_scan()[::24, :3]
    yield scan
    yield torch.cat([scan, torch.zeros(3000, 3), torch.full((1, 3), 3e38), -scan[:1] * 1e30])
    yield torch.rand(4000, 3) * 2.0 ** torch.randint(-140, 120, (4000, 1))
    yield torch.rand(4000, 3).double() * 2.0 ** torch.randint(-1060, 1023, (4000, 1)).double()
    yield (torch.rand(4000, 3).double() * 2 - 1) * 1.7e308
    yield scan.masked_fill(torch.rand(len(scan), 1) < 0.9, math.nan)


@pytest.mark.parametrize("number", range(6))
def test_the_index_changes_no_bit(number):
    cloud = list(awkward_clouds())[number]
    queries = cloud[torch.randperm(len(cloud))[:600]]

    def search():
        return [*points.knn(cloud, queries, 9), points.ball_query(cloud, queries, 1.5, 9)]

    def sample():
        return [points.farthest_points(cloud, 200)]

    tree = _kernels.preferring("neighbours_tree", search)
    assert_same_bits(tree, _kernels.preferring("neighbours_brute_force", search))
    assert_same_bits(sample(), _kernels.preferring("farthest_reference", sample))


def test_a_whole_scan_has_scipys_distances():
    scan = lidar.simulated_scan()[:, :3]
    expected = torch.from_numpy(cKDTree(scan.numpy()).query(scan[::16].numpy(), 8)[0] ** 2)
    assert_close(points.knn(scan, scan, 8)[1][::16].double(), expected, rtol=4e-7, atol=0)


def test_distances_have_gradients_and_spare_slots_have_none():
    both = [torch.randn(n, 3, dtype=torch.float64, requires_grad=True) for n in (3, 5)]
    assert torch.autograd.gradcheck(lambda *x: points.knn(*x, 5)[1][:, :3], both)
    (spare,) = torch.autograd.grad(points.knn(*both, 5)[1][:, 3:].square().sum(), both[1])
    assert not spare.any()


CLOUD, ENDS = torch.ones(4, 3), torch.tensor([0, 1, 4])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: points.knn(torch.ones(4, 4), CLOUD, 1), ValueError, r"points must have shape"),
        (lambda: points.knn(CLOUD, CLOUD.long(), 1), TypeError, "queries must be float32"),
        (lambda: points.knn(CLOUD, CLOUD, -1), ValueError, "k must be at least 0"),
        (lambda: points.knn(CLOUD, CLOUD, 2**31), ValueError, r"below 2\^31"),
        (lambda: points.knn(CLOUD, CLOUD, 1, point_offsets=ENDS), ValueError, "given together"),
        (
            lambda: points.knn(CLOUD, CLOUD, 1, point_offsets=ENDS, query_offsets=ENDS[::2]),
            ValueError,
            "query_offsets must have shape",
        ),
        (lambda: points.ball_query(CLOUD, CLOUD, math.nan, 1), ValueError, "radius must be"),
        (lambda: points.ball_query(CLOUD, CLOUD, 1, 1, min_radius=2), ValueError, "min_radius"),
        (
            lambda: points.farthest_points(CLOUD, 1, point_offsets=ENDS[1:]),
            ValueError,
            "must run from 0 to the 4 rows of points, got 1 to 4",
        ),
        (
            lambda: points.farthest_points(CLOUD, 1, point_offsets=torch.tensor([0, 5, 4])),
            ValueError,
            "must not decrease, got 5 before 4",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
