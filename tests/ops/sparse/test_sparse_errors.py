import pytest
import torch

from gatherops import sparse
from gatherops._ops.sparse.kernel_map import map_tensors

COORDS = torch.tensor([[0, 1, 2], [0, 3, 4], [1, 0, 0]], dtype=torch.int32)


def edited(row, column, value):
    coords = COORDS.long()
    coords[row, column] = value
    return coords


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        (
            {"coords": edited(1, 2, 5)},
            ValueError,
            "got 5 in row 1 on spatial axis 1, whose size is 5",
        ),
        ({"coords": edited(2, 1, -1)}, ValueError, "got -1 in row 2 on spatial axis 0"),
        ({"coords": edited(0, 0, -(2**63))}, ValueError, "batch indices .* in row 0"),
        ({"coords": COORDS.float()}, TypeError, "coords must be int32 or int64"),
        ({"coords": COORDS.tolist()}, TypeError, "coords must be a tensor"),
        ({"coords": COORDS[:, 1:]}, ValueError, r"\[N, 1 \+ ndim\] = \[3, 3\], got \[3, 2\]"),
        ({"spatial_shape": (4,) * 8}, ValueError, "1 to 7 axes"),
        ({"spatial_shape": (4, 0)}, ValueError, "spatial_shape must hold sizes from 1"),
        ({"spatial_shape": (4.0, 5)}, TypeError, "spatial_shape must hold integers"),
        ({"kernel_size": (5, 3)}, ValueError, "spatial axis 0 .* got no output from size 4"),
        ({"kernel_size": (3, 3, 3)}, ValueError, "kernel_size must be one integer or 2"),
        ({"kernel_size": 0}, ValueError, "kernel_size must be from 1"),
        ({"kernel_size": 2**20}, ValueError, "at most 2.24 taps"),
        ({"stride": 0}, ValueError, "stride must be from 1"),
        ({"padding": -1}, ValueError, "padding must be from 0"),
        ({"dilation": 1.5}, TypeError, "dilation must hold integers"),
        ({"output_padding": 1}, ValueError, "output_padding must be 0 unless transposed"),
        ({"transposed": True, "output_padding": 1}, ValueError, "below the stride"),
        ({"transposed": True, "padding": 3}, ValueError, "got no output"),
        ({"submanifold": True, "kernel_size": 2}, ValueError, "must be odd"),
        ({"submanifold": True, "stride": 2}, ValueError, "stride must be 1"),
        ({"submanifold": True, "padding": 2}, ValueError, "centre the kernel"),
        ({"submanifold": True, "transposed": True}, ValueError, "transposed must be false"),
        ({"transposed": True, "stride": 2**29}, TypeError, "coords must be int64"),
    ],
)
def test_kernel_map_names_what_is_wrong(change, error, text):
    arguments = {"coords": COORDS, "spatial_shape": (4, 5), "kernel_size": 3}
    with pytest.raises(error, match=f"kernel_map: .*{text}"):
        sparse.kernel_map(**arguments | change)


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"in_rows": torch.tensor([0, 2])}, ValueError, "in_rows .* below 2, got 2 for pair 1"),
        ({"out_rows": torch.tensor([-1, 0])}, ValueError, "out_rows .* got -1 for pair 0"),
        ({"taps": torch.tensor([0, 3])}, ValueError, "taps .* below 3"),
        ({"taps": torch.tensor([0])}, ValueError, r"taps must have shape \[P\]"),
        ({"taps": torch.zeros(2)}, TypeError, "taps must be int32 or int64"),
        ({"num_in": -1}, ValueError, "num_in must count"),
        ({"num_out": 2**31}, ValueError, "num_out must count"),
        ({"kernel_size": ()}, ValueError, "kernel_size must hold 1 to 7"),
    ],
)
def test_from_pairs_names_what_is_wrong(change, error, text):
    arguments = dict.fromkeys(("in_rows", "out_rows", "taps"), torch.tensor([0, 1]))
    arguments |= {"num_in": 2, "num_out": 2, "kernel_size": 3}
    with pytest.raises(error, match=f"from_pairs: {text}"):
        sparse.KernelMap.from_pairs(**arguments | change)


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"features": torch.ones(4, 2)}, ValueError, r"\[num_in, C\] = \[3, 2\], got \[4, 2\]"),
        ({"features": torch.ones(3)}, ValueError, "features must have shape"),
        ({"features": torch.ones(3, 2).long()}, TypeError, "features must be float32"),
        ({"weight": torch.ones(3, 1, 2, 5)}, ValueError, r"kernel size \[1, 3\]"),
        ({"weight": torch.ones(1, 3, 4, 5)}, ValueError, r"= \[1, 3, 2, 5\], got \[1, 3, 4, 5\]"),
        ({"weight": torch.ones(1, 3, 2, 5).half()}, TypeError, "weight must have the dtype"),
        ({"bias": torch.ones(4)}, ValueError, r"bias must have shape \[Cout\]"),
        ({"bias": 1.0}, TypeError, "bias must be a tensor"),
        ({"kmap": None}, TypeError, "kmap must be a KernelMap"),
    ],
)
def test_conv_names_what_is_wrong(change, error, text):
    kmap = sparse.kernel_map(COORDS, (4, 5), (1, 3))
    arguments = {"features": torch.ones(3, 2), "weight": torch.ones(1, 3, 2, 5), "kmap": kmap}
    with pytest.raises(error, match=f"sparse.conv: .*{text}"):
        sparse.conv(**arguments | change)


@pytest.mark.parametrize("pool", [sparse.max_pool, sparse.avg_pool])
@pytest.mark.parametrize("shape", [(4, 2), (3,), ()])
def test_pooling_names_a_wrong_shape(pool, shape):
    with pytest.raises(ValueError, match=f"{pool.__name__}: features must have shape"):
        pool(torch.ones(shape), sparse.kernel_map(COORDS, (4, 5), 2))


@pytest.mark.parametrize("which", range(7))
@pytest.mark.parametrize("value", [-1, 1000])
def test_a_damaged_map_raises_in_place_of_reading_outside(which, value):
    tensors = [t.clone() for t in map_tensors("", sparse.kernel_map(COORDS, (4, 5), 2))]
    tensors[which][1] = value
    with pytest.raises(ValueError, match="kmap must be as it was built"):
        torch.ops.gatherops.sparse_conv(torch.ones(3, 1), torch.ones(2, 2, 1, 1), None, *tensors)
