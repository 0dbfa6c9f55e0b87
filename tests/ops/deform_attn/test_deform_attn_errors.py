import numpy as np
import pytest
import torch

import gatherops
from deform_attn_oracle import make_problem

VALUE, SHAPES, LOCATIONS, WEIGHTS = make_problem().arguments()
GOOD = {
    "value": VALUE,
    "spatial_shapes": SHAPES,
    "sampling_locations": LOCATIONS,
    "attention_weights": WEIGHTS,
}
FLAT = {"sampling_locations": LOCATIONS.flatten(3, 4), "attention_weights": WEIGHTS.flatten(3)}

BAD_TYPES = [
    ({"value": VALUE.numpy()}, "value must be a tensor, got ndarray"),
    ({"value": VALUE.int()}, "value must be float32.*got int32"),
    ({"value": VALUE.bool()}, "value must.*got bool"),
    ({"value": VALUE.cfloat()}, "value must.*got torch.complex64"),
    ({"value": VALUE.to(torch.float8_e4m3fn)}, "value must.*got float8"),
    ({"attention_weights": None}, "attention_weights must be a tensor, got NoneType"),
    ({"sampling_locations": LOCATIONS.double()}, "sampling_locations must.*float32, got float64"),
    ({"attention_weights": WEIGHTS.half()}, "attention_weights must.*float32, got float16"),
    ({"value": VALUE.half(), "attention_weights": WEIGHTS.bfloat16()}, "weights.*got bfloat16"),
    ({"spatial_shapes": torch.tensor(SHAPES).float()}, "spatial_shapes must be int32 or int64"),
    ({"spatial_shapes": [(6.0, 7), (3, 4)]}, "spatial_shapes must hold integers"),
    ({"level_start_index": torch.zeros(2)}, "level_start_index must be int32 or int64"),
    ({**FLAT, "points_per_level": 4}, "points_per_level must hold integers, got 4"),
]

BAD_VALUES = [
    ({"value": VALUE[0]}, r"value must have shape \[B, S, M, D\].*got \[54, 3, 8\]"),
    ({"value": VALUE[:1]}, r"sampling_locations must.*= \[1, 11, 3, 2, 4, 2\], got \[2, 11,"),
    ({"value": VALUE[:, :, :2]}, "sampling_locations must have shape"),
    ({"value": VALUE[:, :53]}, r"within the S = 53 pixels.*\(3, 4\) from pixel 42 for level 1"),
    ({"value": VALUE.to_sparse()}, "value must be a plain strided tensor"),
    ({"sampling_locations": LOCATIONS[..., :1]}, "sampling_locations must have shape"),
    ({"sampling_locations": LOCATIONS[None, None, None]}, "at most 8 axes, got 9"),
    ({"sampling_locations": LOCATIONS.to("meta")}, "must be on the device of value, cpu, got meta"),
    ({"spatial_shapes": torch.tensor(SHAPES, device="meta")}, "spatial_shapes must be on the"),
    ({"attention_weights": WEIGHTS[:, :5]}, r"attention_weights must.*got \[2, 5, 3, 2, 4\]"),
    ({"spatial_shapes": [(6, 7), (3, 3)]}, "must cover the S = 54 pixels of value, got 51"),
    ({"spatial_shapes": [(6, 9)]}, r"= \[2, 11, 3, 1, 4, 2\]"),
    ({"spatial_shapes": [(-6, -7), (3, 4)]}, r"not be negative, got \(-6, -7\) for level 0"),
    ({"spatial_shapes": [(2**32, 2**32), (6, 9)]}, "must keep each level within"),
    ({"spatial_shapes": [(2**70, 1), (3, 4)]}, r"below 2\^62"),
    ({"spatial_shapes": [6, 7, 3, 4]}, r"must be \(H, W\) pairs"),
    ({"spatial_shapes": torch.tensor([6, 7])}, r"must have shape \[L, 2\], got \[2\]"),
    ({"level_start_index": [0]}, r"level_start_index must have shape \[L\] = \[2\], got \[1\]"),
    ({"level_start_index": [0, 43]}, "from pixel 43 for level 1"),
    ({"level_start_index": torch.tensor([-1, 42])}, "from pixel -1 for level 0"),
    ({"level_start_index": torch.tensor([0, 2**63 - 1])}, "must keep each level within"),
    (FLAT, "unless points_per_level is given"),
    ({"points_per_level": [4, 4]}, r"sum\(points_per_level\)"),
    ({**FLAT, "points_per_level": [8]}, "each of the L = 2 levels, got 1"),
    ({**FLAT, "points_per_level": [4, 3]}, "add up to the 8 points of sampling_locations, got 7"),
    ({**FLAT, "points_per_level": [-1, 9]}, "got -1 for level 0"),
    ({"mode": "nearest"}, "mode must be 'bilinear' or 'discrete', got 'nearest'"),
]


@pytest.mark.parametrize(
    ("error", "change", "message"),
    [(TypeError, *case) for case in BAD_TYPES] + [(ValueError, *case) for case in BAD_VALUES],
)
def test_bad_input_is_named(error, change, message):
    with pytest.raises(error, match=f"^deform_attn: .*{message}"):
        gatherops.deform_attn(**GOOD | change)


@pytest.mark.parametrize(
    "shapes",
    [
        np.array(SHAPES),
        [torch.Size(pair) for pair in SHAPES],
        [tuple(pair) for pair in torch.tensor(SHAPES)],
        torch.tensor(SHAPES).T.contiguous().T,
    ],
    ids=["numpy", "sizes", "scalar tensors", "strided"],
)
def test_level_tables_as_callers_make_them(shapes):
    output = gatherops.deform_attn(**GOOD | {"spatial_shapes": shapes})
    assert torch.equal(output, gatherops.deform_attn(**GOOD))
