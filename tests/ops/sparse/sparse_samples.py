"""The samples of the sparse operators and of their drop-ins."""

import math

import torch

import sparse_oracle
from gatherops import sparse
from gatherops.compat import _mx_driving
from gatherops.compat._mx_driving import extension as _mx_driving_c
from gatherops.compat._spconv import pytorch as spconv
from gatherops.compat._spconv import utils as spconv_utils
from samples import Sample


def listed(coords, shape, kernel_size, **options):
    """The output coordinates, and the input rows, output rows and taps of the pairs."""
    bounded = shape is not None
    shape = [int(size) for size in shape] if bounded else [0] * (coords.shape[1] - 1)

    def each(setting):
        sizes = torch.as_tensor(setting).flatten().tolist()
        return tuple(map(int, sizes * len(shape) if len(sizes) == 1 else sizes))

    options = {name: x if name == "submanifold" else each(x) for name, x in options.items()}
    geometry = sparse_oracle.Geometry(coords, shape, each(kernel_size), options)
    window = geometry.kernel_size, geometry.setting("stride", 1), geometry.padding
    out_shape = [(n + 2 * p - k) // s + 1 for n, k, s, p in zip(shape, *window, strict=True)]
    outputs, pairs = sparse_oracle.listed_pairs(geometry, out_shape if bounded else None)
    return torch.tensor(outputs).view(-1, 1 + len(shape)), torch.tensor(pairs).long().view(-1, 3).T


def convolved(features, weight, coords, shape, kernel_size, bias=None, **options):
    outputs, pairs = listed(coords, shape, kernel_size, **options)
    sums = sparse_oracle.pair_conv(features, weight, pairs, len(outputs))
    return sums if bias is None else sums + bias


def densified(features, coords, shape, batch_size):
    batch_size = int(coords[:, 0].max() + 1 if batch_size is None else batch_size)
    grid = features.new_zeros(batch_size, *shape, features.shape[1])
    for row in reversed(range(len(coords))):
        grid[tuple(coords[row])] = features[row]
    return grid.movedim(-1, 1)


def convolved_with_repeats(features, weight, coords, shape, **options):
    """As in spconv's strided layers, the rows of a repeated coordinate add up."""
    distinct, places = coords.unique(dim=0, return_inverse=True)
    sums = features.new_zeros(len(distinct), features.shape[1]).index_add(0, places, features)
    return convolved(sums, weight, distinct, shape, **options)


def grouped(points, size, bounds, max_points, max_voxels):
    """Each voxel's first points, and its cell."""
    low, high = torch.as_tensor(bounds).double().view(2, 3)
    size = torch.as_tensor(size).double()
    cells = ((points[:, :3] - low) / size).floor()
    inside = (cells >= 0) & (cells < ((high - low) / size + 0.5).floor()) & (points[:, :3] < high)
    members = {}
    for row in inside.all(1).nonzero().flatten().tolist():
        members.setdefault(tuple(cells[row].tolist()), []).append(row)
    kept = list(members.items())[:max_voxels]
    held = [points[rows[:max_points]] for _, rows in kept]
    if max_points is None:
        features = [rows.mean(0) for rows in held]
    else:
        features = [torch.nn.functional.pad(x, (0, 0, 0, max_points - len(x))) for x in held]
    return torch.stack(features), torch.tensor([cell for cell, _ in kept])


def mx_gradients(entries, offsets, features, weight, grad):
    taps = math.prod(weight.shape[:3])
    entries = entries[offsets[0] : offsets[-1]].long()
    pairs = entries // taps, torch.repeat_interleave(offsets.diff()), entries % taps
    function = lambda x, w: sparse_oracle.pair_conv(x, w, pairs, len(grad))  # noqa: E731
    return sparse_oracle.with_gradients(function, (features, weight), grad)[1:]


def samples():
    coords = sparse_oracle.random_coords(9, (3, 4, 4))
    x, weight = torch.randn(9, 2), torch.randn(3, 3, 3, 2, 4)
    sites = {"coords": coords, "shape": [3, 4, 4]}
    window = {"kernel_size": (3, 3, 3), "stride": 2, "padding": 1}
    kmap = sparse.kernel_map(coords, (3, 4, 4), **window)
    fixed = coords, (3, 4, 4)
    ins, outs, _ = listed(*fixed, **window)[1]
    lists = {name: torch.tensor([2, 0, 2, 1]) for name in ("in_rows", "out_rows", "taps")}
    cloud = {"points": torch.rand(30, 4), "size": [0.5, 0.25, 1.0], "bounds": [0, 0, 0, 1, 1, 1.0]}
    cloud |= {"max_points": 2, "max_voxels": 5}

    def sorted_pairs(pairs):
        return torch.tensor(sorted(zip(*(x.tolist() for x in pairs), strict=True))).view(-1, 3).T

    def mapped(coords, shape, **window):
        kmap = sparse.kernel_map(coords, shape, **window)
        return kmap.out_coords, sorted_pairs(kmap.pairs())

    def same_sites(coords, out_coords):
        if out_coords is None:
            out_coords = coords.unique(dim=0)
        is_same = (coords[:, None] == out_coords).all(2)
        ins, outs = (is_same & (is_same.cumsum(0) == 1)).nonzero().T
        return sorted_pairs((ins, outs, ins * 0))

    def pool(function, reduction):
        def oracle(features, kmap):
            rows = [reduction(features[ins[outs == out]], 0) for out in range(int(outs.max()) + 1)]
            return torch.stack(rows)

        return Sample(function, oracle, {"features": x, "kmap": kmap}, ("features",))

    def layer(module, tensor_class, layout=weight, oracle=convolved, **options):
        module.requires_grad_(False).weight.copy_(layout)
        return Sample(
            lambda features, coords, shape: (
                module(tensor_class(features, coords, shape, 2)).features
            ),
            lambda features, coords, shape: oracle(
                features, weight.double(), coords, shape, **options
            ),
            {"features": x} | sites,
            differentiable=("features",),
        )

    def to_dense(tensor_class, oracle=densified):
        return Sample(
            lambda **given: tensor_class(*given.values()).dense(),
            oracle,
            {"features": x} | sites | {"batch_size": 2},
        )

    def as_spconv(points, size, bounds, max_points, max_voxels):
        voxels, cells, _ = spconv_utils.PointToVoxel(size, bounds, 4, max_voxels, max_points)(
            points
        )
        return voxels, cells.flip(1)

    return {
        "kernel_map": Sample(mapped, listed, sites | window),
        "from_pairs": Sample(
            lambda **given: sorted_pairs(sparse.KernelMap.from_pairs(**given).pairs()),
            lambda in_rows, out_rows, taps, **_: sorted_pairs((in_rows, out_rows, taps)),
            lists | {"num_in": 3, "num_out": 4, "kernel_size": 3},
        ),
        "conv": Sample(
            sparse.conv,
            lambda features, weight, kmap, bias: convolved(
                features, weight, *fixed, bias=bias, **window
            ),
            {"features": x, "weight": weight, "kmap": kmap, "bias": torch.randn(4)},
            differentiable=("features", "weight", "bias"),
        ),
        "conv with a residual": Sample(
            lambda **given: sparse.conv(**given, kmap=kmap),
            lambda features, weight, residual, activation: (
                convolved(features, weight, *fixed, bias=None, **window)
                + (0 if residual is None else residual)
            ).clamp(min=0 if activation else -math.inf),
            {
                "features": x,
                "weight": weight,
                "residual": torch.randn(kmap.num_out, 4),
                "activation": "relu",
            },
            differentiable=("features", "weight", "residual"),
        ),
        "max_pool": pool(sparse.max_pool, torch.amax),
        "avg_pool": pool(sparse.avg_pool, torch.mean),
        "sum_pool": pool(sparse.sum_pool, torch.sum),
        "kernel_map onto given outputs": Sample(
            lambda coords, out_coords: sorted_pairs(
                sparse.kernel_map(coords, None, 1, out_coords=out_coords).pairs()
            ),
            same_sites,
            {"coords": coords, "out_coords": coords.flip(0)[:5] // 2},
        ),
        "voxelize": Sample(
            lambda points, size, bounds, **limits: sparse.voxelize(points, size, bounds, **limits)[
                :2
            ],
            grouped,
            cloud,
            differentiable=("points",),
        ),
        "SparseTensor.dense": to_dense(sparse.SparseTensor),
        "nn.Conv3d": layer(
            sparse.nn.Conv3d(2, 4, **window, bias=False), sparse.SparseTensor, **window
        ),
        "SparseConvTensor.dense": to_dense(
            spconv.SparseConvTensor,
            lambda features, coords, **grid: densified(features.flip(0), coords.flip(0), **grid),
        ),
        "spconv.SparseConv3d": layer(
            spconv.SparseConv3d(2, 4, **window, bias=False),
            spconv.SparseConvTensor,
            weight.movedim(-1, 0),
            convolved_with_repeats,
            **window,
        ),
        "PointToVoxel": Sample(as_spconv, grouped, cloud),
        "gather_features_by_pc_voxel_id": Sample(
            lambda rows, ids: spconv_utils.gather_features_by_pc_voxel_id(rows, ids),
            lambda rows, ids: rows[ids] * (ids >= 0).view(*ids.shape, *[1] * (rows.dim() - 1)),
            {"rows": x, "ids": torch.tensor([8, -1, 0])},
        ),
        "mx_driving.SubMConv3d": layer(
            _mx_driving.SubMConv3d(2, 4, 3, bias=False),
            _mx_driving.SparseConvTensor,
            kernel_size=3,
            submanifold=True,
        ),
        "npu_sparse_conv3d_grad": Sample(
            lambda **given: _mx_driving_c.npu_sparse_conv3d_grad(*given.values()),
            mx_gradients,
            {"entries": torch.tensor([5, 100, 242, 30]), "offsets": torch.tensor([0, 1, 4])}
            | {"features": x, "weight": weight, "grad": torch.randn(2, 4)},
        ),
    }
