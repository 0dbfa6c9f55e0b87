"""A user's program, which runs on the real spconv or on the drop-in and saves what it computes.

Usage: spconv_program.py real|ours OUTPUT [FILE_WITH_STATE]
"""

import sys
from pathlib import Path

import torch
from torch import nn

sys.path.append(str(Path(__file__).parents[2]))
if sys.argv[1] == "ours":
    import gatherops

    gatherops.compat.install("spconv")

import cumm.tensorview as tv
import spconv.pytorch as spconv
from benchmarks.sparse_networks import MinkUNet, second, sorted_features
from spconv.pytorch.utils import PointToVoxel, gather_features_by_pc_voxel_id
from spconv.utils import Point2VoxelCPU3d

torch.set_num_threads(1)  # spconv's threads race.
torch.manual_seed(0)
# Some of a deep network's ReLUs are within rounding of 0, where the gradient jumps.
torch.Tensor.relu_ = nn.functional.relu = nn.functional.silu
if sys.argv[1] == "real":
    spconv.ops.get_current_stream = lambda: 0


def chain(*layers):
    return spconv.SparseSequential(*layers)


class Misaligned(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = spconv.SparseConv3d(4, 4, 3, 2, 1, indice_key="a", algo=spconv.ConvAlgo.Native)

    def forward(self, x):
        y = self.down(x)
        # Adds each output to the inputs that it read, through the record, as SphereFormer does.
        ins, outs = y.indice_dict["a"].indice_pairs.long()
        x = x.replace_feature(x.features.index_add(0, ins[ins >= 0], y.features[outs[ins >= 0]]))
        other = spconv.SparseConvTensor(y.features, y.indices, x.spatial_shape, x.batch_size)
        return spconv.functional.sparse_add(x, other)


MODELS = {
    "second": (second(spconv), (41, 24, 24)),
    "minkunet": (MinkUNet(spconv), (32, 32, 32)),
    "single taps": (
        chain(
            spconv.SubMConv3d(4, 6, 1, indice_key="a"),
            spconv.SparseConv3d(6, 5, 1),
            spconv.SparseConv3d(5, 7, 1, stride=2),
        ),
        (9, 9, 9),
    ),
    "careless submanifold": (
        chain(
            spconv.SubMConv3d(4, 5, 3, stride=2, padding=7, indice_key="a"),
            spconv.SubMConv3d(5, 5, (1, 3, 5), dilation=2),
        ),
        (9, 9, 9),
    ),
    "inverse": (
        chain(
            spconv.SparseConv3d(4, 5, (3, 2, 3), (2, 2, 1), (1, 0, 1), indice_key="a"),
            nn.ReLU(),
            spconv.SparseInverseConv3d(5, 3, (3, 2, 3), "a"),
        ),
        (9, 9, 9),
    ),
    "transposed": (chain(spconv.SparseConvTranspose3d(4, 3, 3, 2, 1)), (9, 9, 9)),
    "dilated transposed": (chain(spconv.SparseConvTranspose3d(4, 3, 3, 2, 1, 2)), (9, 9, 9)),
    "misaligned": (Misaligned(), (9, 9, 9)),
    "dilated": (chain(spconv.SparseConv3d(4, 3, 3, padding=1, dilation=2)), (9, 9, 9)),
    # spconv's maximum starts from zero.
    "pooled": (
        chain(spconv.SubMConv3d(4, 4, 3), nn.Softplus(), spconv.SparseMaxPool3d(3, 2, 1)),
        (9, 9, 9),
    ),
    "1d": (chain(spconv.SubMConv1d(4, 3, 5), spconv.SparseConv1d(3, 3, 2, 2)), (400,)),
    "2d": (chain(spconv.SubMConv2d(4, 3, 3), spconv.SparseConv2d(3, 3, 3, 2, 1)), (20, 21)),
    "4d": (chain(spconv.SubMConv4d(4, 3, 3), spconv.SparseConv4d(3, 3, 2, 2)), (4, 5, 6, 7)),
}


# These also get repeated coordinates, as mixing two scenes leaves them.
MIXED = ("careless submanifold", "inverse", "transposed", "dilated transposed", "dilated", "pooled")
MODELS |= {f"mixed {name}": MODELS[name] for name in MIXED}


def run(model, shape, repeats):
    torch.manual_seed(1)
    sizes = torch.Size((2, *shape))
    cells = torch.randperm(sizes.numel())[:500]
    if repeats:
        cells = cells[torch.randint(300, (500,))]
    model.zero_grad()
    indices = torch.stack(torch.unravel_index(cells, sizes), 1).int()
    for module in model.modules():  # Batch statistics of a few rows would magnify rounding.
        module.training = not isinstance(module, nn.BatchNorm1d)
    output = model(spconv.SparseConvTensor(torch.randn(500, 4), indices, shape, 2))
    output.features.square().sum().backward()
    return {
        "features": sorted_features(output).detach(),
        "indices": sorted_features(output.replace_feature(output.indices)),
        "dense": output.dense().detach()[:, :2],
        "gradient": next(model.parameters()).grad,
    }


def voxelize():
    torch.manual_seed(2)
    points = (torch.randn(3000, 4) * 40).round() / 20
    settings = {
        "vsize_xyz": [0.35, 0.1, 0.45],
        "coors_range_xyz": [-2, -1.5, -1, 2, 1.5, 1],
        "num_point_features": 4,
        "max_num_points_per_voxel": 2,
        "max_num_voxels": 300,
    }
    arrays = Point2VoxelCPU3d(**settings).point_to_voxel(tv.from_numpy(points.numpy()))
    *tensors, ids = PointToVoxel(**settings).generate_voxel_with_id(points)
    spread = gather_features_by_pc_voxel_id(tensors[1], ids, -7)
    for axes in (2, 4):
        box = {"vsize_xyz": [0.7] * axes, "coors_range_xyz": [-2] * axes + [1.5] * axes}
        tensors += PointToVoxel(**settings | box).generate_voxel_with_id(points)
    return [*(torch.from_numpy(array.numpy()) for array in arrays), *tensors, ids, spread]


if len(sys.argv) > 3:
    for name, state in torch.load(sys.argv[3])["states"].items():
        MODELS[name][0].load_state_dict(state)
torch.save(
    {
        "states": {name: model.state_dict() for name, (model, _) in MODELS.items()},
        "results": {name: run(*model, name.startswith("mixed")) for name, model in MODELS.items()},
        "voxels": voxelize(),
    },
    sys.argv[2],
)
