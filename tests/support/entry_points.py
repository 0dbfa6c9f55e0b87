"""Every public call and drop-in, with sound arguments and its meaning in plain PyTorch.

A call and its oracle take the same arguments, and return tensors. Work in place is returned too.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

import attention_oracle
import deform_attn_oracle
import gatherops
import sparse_oracle
from gatherops import sparse
from gatherops.compat import _flash_attn, _mx_driving, mmcv, vllm
from gatherops.compat._mmcv import ms_deform_attn
from gatherops.compat._mx_driving import extension as _mx_driving_c
from gatherops.compat._spconv import pytorch as spconv
from gatherops.compat._spconv import utils as spconv_utils


class EntryPoint(NamedTuple):
    call: Callable
    oracle: Callable
    arguments: dict


def sample(value, shapes, locations, weights, starts=None, points=None, mode="bilinear"):
    shapes = [tuple(map(int, shape)) for shape in shapes]
    if starts is not None:
        levels = zip(map(int, starts), shapes, strict=True)
        value = torch.cat([value[:, start : start + h * w] for start, (h, w) in levels], dim=1)
    if points is None:
        points = [locations.shape[4]] * len(shapes)
        locations, weights = locations.flatten(3, 4), weights.flatten(3, 4)
    # An empty map reads as one pixel of zeros.
    maps = value.split([h * w for h, w in shapes], dim=1)
    value = torch.cat([x if x.shape[1] else x.sum(1, keepdim=True) for x in maps], dim=1)
    shapes = [(h, w) if h * w else (1, 1) for h, w in shapes]
    return deform_attn_oracle.formula(
        value, shapes, locations, weights, points_per_level=list(map(int, points)), mode=mode
    )


def sample_gradients(value, shapes, starts, locations, weights, grad):
    inputs = value, locations, weights
    function = lambda v, *points: sample(v, shapes, *points, starts)  # noqa: E731
    return sparse_oracle.with_gradients(function, inputs, grad)[1:]


def deformable():
    problem = deform_attn_oracle.make_problem(queries=3, points=(2, 2))
    value, shapes, locations, weights = problem.arguments()
    five = {
        "value": value,
        "shapes": torch.tensor(shapes),
        "starts": torch.tensor([0, 42]),
        "locations": locations,
        "weights": weights,
    }
    four = {name: x for name, x in five.items() if name != "starts"}

    def drop_in(function, *last):
        return lambda **arguments: function(*arguments.values(), *last)

    def direct(value, shapes, starts, locations, weights, points, mode):
        options = {"level_start_index": starts, "points_per_level": points, "mode": mode}
        return gatherops.deform_attn(value, shapes, locations, weights, **options)

    def fused(value, shapes, references, offsets, logits, points, box_scale):
        options = {"points_per_level": points, "box_scale": box_scale}
        return gatherops.fused_deform_attn(value, shapes, references, offsets, logits, **options)

    def unfused(value, shapes, references, offsets, logits, points, box_scale):
        options = {"points_per_level": list(map(int, points)), "box_scale": float(box_scale)}
        shapes = [tuple(map(int, shape)) for shape in shapes]
        return deform_attn_oracle.fused_formula(
            value, shapes, references, offsets, logits, **options
        )

    raw = {"references": torch.rand(2, 3, 2, 4), "offsets": problem.locations}
    raw |= {"logits": problem.weights, "points": [1, 3], "box_scale": 0.5}
    flat = {"locations": problem.locations, "weights": problem.weights, "points": [1, 3]}
    lists = {"shapes": shapes, "starts": [12, 0]}
    return {
        "deform_attn": EntryPoint(direct, sample, five | flat | {"mode": "bilinear"}),
        "deform_attn lists": EntryPoint(direct, sample, five | flat | lists | {"mode": "discrete"}),
        "fused_deform_attn": EntryPoint(fused, unfused, {"value": value, "shapes": shapes} | raw),
        "ms_deform_attn_forward": EntryPoint(
            drop_in(ms_deform_attn.ms_deform_attn_forward, 64), sample, five
        ),
        "ms_deform_attn_backward": EntryPoint(
            drop_in(ms_deform_attn.ms_deform_attn_backward, 64),
            sample_gradients,
            five | {"grad": problem.grad_output},
        ),
        "mmcv function": EntryPoint(
            drop_in(mmcv.MultiScaleDeformableAttnFunction.apply, 64), sample, five
        ),
        "mmcv pytorch": EntryPoint(drop_in(mmcv.multi_scale_deformable_attn_pytorch), sample, four),
        "mx_driving attention": EntryPoint(
            drop_in(_mx_driving.multi_scale_deformable_attn), sample, five
        ),
    }


def attend(q, k, v, out=None, **options):
    """Lists of sequences."""
    options["causal"] = bool(options.get("causal"))
    options |= {name: float(options[name]) for name in ("scale", "softcap") if options.get(name)}
    if torch.is_tensor(offsets := options.get("q_offset")):
        options["q_offset"] = offsets.long().expand(len(q))
    if options.get("mask") is not None:
        keys = max([*map(len, k), *options["mask"].shape[-1:]])
        options["mask"] = options["mask"].expand(sum(map(len, q)), q[0].shape[1], keys)
    return attention_oracle.Batch(
        q, k, v, {n: x for n, x in options.items() if x is not None}
    ).expected()[0]


def dense(q, k, v, mask=None, **options):
    if mask is not None:
        mask = mask.expand(len(q), q.shape[2], q.shape[1], k.shape[1]).transpose(1, 2).flatten(0, 1)
    return attend(list(q), list(k), list(v), mask=mask, **options).unflatten(0, q.shape[:2])


def cut(tokens, ends):
    return [tokens[begin:end] for begin, end in itertools.pairwise(ends.tolist())]


def packed(q, k, v, cu_seqlens_q, cu_seqlens_k, **options):
    return attend(cut(q, cu_seqlens_q), cut(k, cu_seqlens_k), cut(v, cu_seqlens_k), **options)


def by_head(scale):
    return torch.as_tensor(1 if scale is None else scale, dtype=torch.float64).reshape(-1, 1)


def paged(q, k_cache, v_cache, block_table, kv_lens, cu_seqlens_q=None, **options):
    k_cache = k_cache * by_head(options.pop("k_scale", None))
    v_cache = v_cache * by_head(options.pop("v_scale", None))

    def read(cache):
        # An entry that is never read may be anything.
        rows = zip(block_table.clamp(0, len(cache) - 1), kv_lens, strict=True)
        return [cache[blocks].flatten(0, 1)[:length] for blocks, length in rows]

    ends = torch.arange(len(q) + 1) if cu_seqlens_q is None else cu_seqlens_q
    return attend(cut(q, ends), read(k_cache), read(v_cache), **options)


def written(k, v, k_cache, v_cache, slots, k_scale=None, v_scale=None):
    k, v = k / by_head(k_scale), v / by_head(v_scale)
    for token, slot in enumerate(slots.tolist()):
        for tokens, cache in ((k, k_cache), (v, v_cache)) if slot >= 0 else ():
            cache[divmod(slot, cache.shape[1])] = tokens[token]
    return k_cache, v_cache


def merged(out_a, lse_a, out_b, lse_b):
    lse = lse_a.logaddexp(lse_b)
    return (lse_a - lse).exp()[..., None] * out_a + (lse_b - lse).exp()[..., None] * out_b, lse


def from_flash(window_size=(-1, -1), softmax_scale=None, softcap=0, **rest):
    window = [None if side < 0 else side for side in window_size]
    cap = None if softcap is None or softcap <= 0 else softcap
    return rest | {"window": window, "scale": softmax_scale, "softcap": cap}


def flash_packed(q, **given):
    """Rows past the last offset give zeros."""
    output = packed(q=q, **from_flash(**given))
    return torch.cat([output, output.new_zeros(len(q) - len(output), *output.shape[1:])])


def appended(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, block_table):
    table = torch.arange(len(q))[:, None] if block_table is None else block_table
    page = k_cache.shape[1]
    starts = torch.as_tensor(cache_seqlens).long().expand(len(q))[:, None]
    at = starts + torch.arange(k.shape[1])
    q, k = (
        attention_oracle.rope_formula(x, rotary_cos[positions], rotary_sin[positions], True)
        for x, positions in ((q, starts), (k, at))
    )
    slots = table.long().gather(1, at // page) * page + at % page
    written(k.flatten(0, 1), v.flatten(0, 1), k_cache, v_cache, slots.flatten())
    ends = torch.arange(len(q) + 1) * q.shape[1]
    out = paged(q.flatten(0, 1), k_cache, v_cache, table, starts[:, 0] + k.shape[1], ends)
    return out.unflatten(0, q.shape[:2]), k_cache, v_cache


def attending():
    def draw(**shapes):
        return {name: torch.randn(shape) for name, shape in shapes.items()}

    batch = draw(q=(2, 3, 4, 8), k=(2, 5, 2, 8), v=(2, 5, 2, 8))
    ends = {"cu_seqlens_q": torch.tensor([0, 1, 6]), "cu_seqlens_k": torch.tensor([0, 4, 10])}
    tokens = {name: x.flatten(0, 1) for name, x in batch.items()} | ends
    caches = draw(k_cache=(5, 4, 2, 8), v_cache=(5, 4, 2, 8))
    table = {"block_table": torch.tensor([[3, 0], [1, 4]])}
    pages = caches | table | {"kv_lens": torch.tensor([3, 7]), "cu_seqlens_q": ends["cu_seqlens_q"]}
    options = {"causal": True, "window": (3, None), "scale": 0.3, "softcap": 4.0}
    options |= {"q_offset": torch.tensor([1, 2])} | draw(alibi_slopes=(4,), sinks=(4,))
    scales = {"k_scale": 0.5, "v_scale": torch.tensor([0.25, 3.0])}
    packed_options = options | draw(mask=(6, 1, 8), out=(6, 4, 8))
    flash = {"causal": True, "window_size": (3, -1), "softmax_scale": 0.3, "softcap": 4.0}
    append = draw(q=(2, 2, 4, 8)) | caches | draw(k=(2, 2, 2, 8), v=(2, 2, 2, 8))
    append |= draw(rotary_cos=(9, 3), rotary_sin=(9, 3)) | {"cache_seqlens": torch.tensor([1, 5])}

    def with_caches(function):
        return lambda **given: (function(**given), given["k_cache"], given["v_cache"])

    return {
        "attention": EntryPoint(
            gatherops.attention,
            dense,
            batch
            | options
            | {"q_offset": 2, "mask": torch.rand(3, 5) > 0.2}
            | draw(out=(2, 3, 4, 8)),
        ),
        "varlen_attention": EntryPoint(gatherops.varlen_attention, packed, tokens | packed_options),
        "paged_attention": EntryPoint(
            gatherops.paged_attention, paged, {"q": tokens["q"]} | pages | packed_options | scales
        ),
        "write_kv_cache": EntryPoint(
            with_caches(gatherops.write_kv_cache),
            written,
            draw(k=(3, 2, 8), v=(3, 2, 8)) | caches | {"slots": torch.tensor([19, -1, 2])} | scales,
        ),
        "merge_attention": EntryPoint(
            gatherops.merge_attention,
            merged,
            draw(out_a=(3, 2, 5), lse_a=(3, 2), out_b=(3, 2, 5), lse_b=(3, 2)),
        ),
        "flash_attn_func": EntryPoint(
            _flash_attn.flash_attn_func, lambda **given: dense(**from_flash(**given)), batch | flash
        ),
        "flash_attn_varlen_func": EntryPoint(
            lambda **given: _flash_attn.flash_attn_varlen_func(
                **given, max_seqlen_q=5, max_seqlen_k=6
            ),
            flash_packed,
            tokens | flash,
        ),
        "flash_attn_with_kvcache": EntryPoint(
            with_caches(_flash_attn.flash_attn_with_kvcache), appended, append | table
        ),
    }


def turned(q, k, cos, sin, interleaved):
    return [
        attention_oracle.rope_formula(x, cos, sin, interleaved) for x in (q, k) if x is not None
    ]


def turned_by_rows(q, k, positions, table, interleaved):
    return turned(q, k, *table[positions.long()].tensor_split(2, dim=-1), interleaved)


def table_of(max_positions, rotary_dim, base, scale, inv_freq=None):
    pairs = torch.arange(0, rotary_dim, 2).double()
    frequencies = float(base) ** (-pairs / rotary_dim) if inv_freq is None else inv_freq
    angles = torch.arange(max_positions)[:, None] * torch.as_tensor(frequencies).double()
    return torch.cat([angles.cos(), angles.sin()], dim=1) * float(scale)


def rotating():
    heads = {"q": torch.randn(5, 3, 8), "k": torch.randn(5, 1, 8)}
    rows = {"positions": torch.tensor([0, 8, 3, 3, 1]), "table": torch.randn(9, 6)}
    angles = {"cos": torch.randn(5, 4), "sin": torch.randn(5, 4)}
    sizes = {"max_positions": 7, "rotary_dim": 6, "base": 100.0, "scale": 0.5}

    def as_vllm(q, k, positions, table, head_size):
        vllm.rotary_embedding(positions, q, k, head_size, table, True)
        return q, k

    def vllm_meaning(q, k, positions, table, head_size):
        given = [x for x in (q, k) if x is not None]
        q, k, *_ = *(x.reshape(*positions.shape, -1, head_size) for x in given), None
        results = turned_by_rows(q, k, positions, table, False)
        return [result.reshape(x.shape) for result, x in zip(results, given, strict=True)]

    return {
        "rope": EntryPoint(gatherops.rope, turned_by_rows, heads | rows | {"interleaved": False}),
        "rope_": EntryPoint(gatherops.rope_, turned_by_rows, heads | rows | {"interleaved": True}),
        "apply_rope": EntryPoint(
            gatherops.apply_rope, turned, heads | angles | {"interleaved": False}
        ),
        "rope_table": EntryPoint(gatherops.rope_table, table_of, sizes),
        "rope_table frequencies": EntryPoint(
            gatherops.rope_table, table_of, sizes | {"inv_freq": torch.rand(3)}
        ),
        "rotary_embedding": EntryPoint(
            as_vllm,
            vllm_meaning,
            {name: x.flatten(1) for name, x in heads.items()} | rows | {"head_size": 8},
        ),
    }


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


def convolving():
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

    def pool(function, reduction):
        def oracle(features, kmap):
            rows = [reduction(features[ins[outs == out]], 0) for out in range(int(outs.max()) + 1)]
            return torch.stack(rows)

        return EntryPoint(function, oracle, {"features": x, "kmap": kmap})

    def layer(module, tensor_class, layout=weight, oracle=convolved, **options):
        module.requires_grad_(False).weight.copy_(layout)
        return EntryPoint(
            lambda features, coords, shape: (
                module(tensor_class(features, coords, shape, 2)).features
            ),
            lambda features, coords, shape: oracle(
                features, weight.double(), coords, shape, **options
            ),
            {"features": x} | sites,
        )

    def to_dense(tensor_class, oracle=densified):
        return EntryPoint(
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
        "kernel_map": EntryPoint(mapped, listed, sites | window),
        "from_pairs": EntryPoint(
            lambda **given: sorted_pairs(sparse.KernelMap.from_pairs(**given).pairs()),
            lambda in_rows, out_rows, taps, **_: sorted_pairs((in_rows, out_rows, taps)),
            lists | {"num_in": 3, "num_out": 4, "kernel_size": 3},
        ),
        "conv": EntryPoint(
            sparse.conv,
            lambda features, weight, kmap, bias: convolved(
                features, weight, *fixed, bias=bias, **window
            ),
            {"features": x, "weight": weight, "kmap": kmap, "bias": torch.randn(4)},
        ),
        "conv with a residual": EntryPoint(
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
        ),
        "max_pool": pool(sparse.max_pool, torch.amax),
        "avg_pool": pool(sparse.avg_pool, torch.mean),
        "voxelize": EntryPoint(
            lambda points, size, bounds, **limits: sparse.voxelize(points, size, bounds, **limits)[
                :2
            ],
            grouped,
            cloud,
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
        "PointToVoxel": EntryPoint(as_spconv, grouped, cloud),
        "gather_features_by_pc_voxel_id": EntryPoint(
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
        "npu_sparse_conv3d_grad": EntryPoint(
            lambda **given: _mx_driving_c.npu_sparse_conv3d_grad(*given.values()),
            mx_gradients,
            {"entries": torch.tensor([5, 100, 242, 30]), "offsets": torch.tensor([0, 1, 4])}
            | {"features": x, "weight": weight, "grad": torch.randn(2, 4)},
        ),
    }


with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    ENTRY_POINTS = deformable() | attending() | rotating() | convolving()
