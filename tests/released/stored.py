"""What users store. Released state_dicts load into these networks, so only ever add to them."""

import contextlib
import copy
import inspect
import json
import pickle

import torch
from torch.utils._pytree import tree_leaves

import gatherops
import interface
import samples
import tiny_detectors
import tiny_language_models
import upstream_layers
from gatherops import sparse
from gatherops.compat import _minkowski as ME
from gatherops.compat import _mx_driving as mx_driving
from gatherops.compat import _torchsparse as torchsparse
from gatherops.compat._flash_attn.rotary_layer import RotaryEmbedding
from gatherops.compat._minkowski import resnet_block
from gatherops.compat._spconv import pytorch as spconv
from gatherops.compat._torchsparse import nn as spnn
from helpers import counted_ops
from sparse_oracle import random_coords
from test_patch import ENTRY_POINTS, first_layer, record_first_layer

GRID = (6, 8, 8)


def native():
    return sparse.nn.Sequential(
        sparse.nn.SubMConv3d(2, 3, 3),
        torch.nn.BatchNorm1d(3),
        sparse.nn.Conv3d(3, 3, 3, stride=2, padding=1),
        sparse.nn.MaxPool3d(2, padding=1),
        sparse.nn.InverseConv3d(3, 2, 2),
        sparse.nn.ConvTranspose3d(2, 2, 2, stride=2, bias=False),
        sparse.nn.AvgPool3d(2),
    )


def as_spconv():
    return spconv.SparseSequential(
        spconv.SubMConv3d(2, 3, 3, indice_key="subm"),
        spconv.SparseBatchNorm(3),
        spconv.SparseConv3d(3, 3, 3, 2, 1, indice_key="down"),
        spconv.SubMConv3d(3, 4, 1),
        spconv.SparseInverseConv3d(4, 2, 3, "down"),
        spconv.SparseConvTranspose3d(2, 2, 2, 2),
        spconv.SparseMaxPool3d(2),
    )


def as_mx_driving():
    return mx_driving.SparseSequential(
        mx_driving.SubMConv3d(2, 3, 3),
        mx_driving.SparseConv3d(3, 3, 3, 2, 1, indice_key="down"),
        mx_driving.SparseInverseConv3d(3, 2, 3, indice_key="down"),
    )


def as_minkowski():
    cross = ME.KernelGenerator(3, region_type=ME.RegionType.HYPER_CROSS, dimension=3)
    return torch.nn.Sequential(
        ME.MinkowskiConvolution(2, 3, kernel_generator=cross, bias=True, dimension=3),
        ME.MinkowskiBatchNorm(3),
        ME.MinkowskiPReLU(),
        ME.MinkowskiConvolution(3, 3, 2, 2, dimension=3),
        resnet_block.BasicBlock(3, 3, dimension=3),
        ME.MinkowskiMaxPooling(2, 2, dimension=3),
        ME.MinkowskiPoolingTranspose(2, 2, dimension=3),
        ME.MinkowskiChannelwiseConvolution(3, 3, dimension=3),
        ME.MinkowskiConvolutionTranspose(3, 2, 2, 2, dimension=3),
        ME.MinkowskiInstanceNorm(2),
        ME.MinkowskiLinear(2, 2),
    )


def as_torchsparse():
    return torch.nn.Sequential(
        spnn.Conv3d(2, 4, 3, bias=True),
        spnn.BatchNorm(4),
        spnn.LeakyReLU(),
        spnn.Conv3d(4, 4, 2, 2),
        spnn.GroupNorm(2, 4),
        spnn.Conv3d(4, 3, 1),
        spnn.Conv3d(3, 2, 2, 2, transposed=True),
    )


NETWORKS = {
    "native": (native, sparse.SparseTensor),
    "spconv": (as_spconv, spconv.SparseConvTensor),
    "mx_driving": (as_mx_driving, mx_driving.SparseConvTensor),
    "minkowski": (as_minkowski, lambda features, coords, *_: ME.SparseTensor(features, coords)),
    "torchsparse": (
        as_torchsparse,
        lambda features, coords, *_: torchsparse.SparseTensor(features, coords.roll(-1, 1)),
    ),
}


class HoldsFunctions(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rotary = RotaryEmbedding(8, scale_base=64)
        self.attend, self.pool = gatherops.attention, sparse.global_pool

    def forward(self, qkv):
        rows = self.attend(*self.rotary(qkv.clone()).unbind(2), causal=True)[0].flatten(1)
        return self.pool(rows, torch.arange(len(rows)) % 2, 2)


class EveryOp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(3, 3, 3, 4, 2))
        self.table = torch.nn.Buffer(gatherops.rope_table(6, 8))

    def forward(self, x, points):
        positions = torch.arange(6)
        q, k = gatherops.rope(x, x.flip(1), positions, self.table)
        q, _ = gatherops.apply_rope(q, None, *self.table.chunk(2, -1), interleaved=True)
        gatherops.rope_(q, None, positions, self.table)
        k_cache, v_cache, out = torch.zeros_like(x), torch.zeros_like(x), torch.empty_like(x[0])
        gatherops.write_kv_cache(k[0], x[0], k_cache, v_cache, positions.flip(0))
        pages = torch.zeros(6, 1).int(), positions + 1
        paged = gatherops.paged_attention(
            q[0], k_cache, v_cache, *pages, causal=True, return_lse=True, out=out
        )
        dense, lse = gatherops.attention(q, k, x, causal=True, window=(3, None), return_lse=True)
        merged, _ = gatherops.merge_attention(*paged, dense[0], lse[0])
        locations = points[:4].view(1, 1, 2, 1, 4, 2)
        sampled = gatherops.deform_attn(x, [(2, 3)], locations, locations[..., 0])

        voxels = sparse.voxelize(points, 0.25, (0, 0, 0, 1, 1, 1))
        coords = torch.nn.functional.pad(voxels.coords, (1, 0))
        kmap = sparse.kernel_map(coords, (4, 4, 4), 3, stride=2, padding=1)
        listed = sparse.KernelMap.from_pairs(
            positions, positions // 2, positions % 2, num_in=6, num_out=3, kernel_size=2
        )
        convolved = sparse.conv(voxels.features, self.weight, kmap)
        return merged, sampled, convolved, sparse.max_pool(points[:6], listed)


class EveryNode(EveryOp):
    def forward(self, x, points):
        locations = points[:4].view(1, 1, 2, 1, 4, 2)
        sampled = gatherops.deform_attn(x, [(2, 3)], locations, locations[..., 0])
        boxes = points[:1].view(1, 1, 1, 4)
        fused = gatherops.fused_deform_attn(x, [(2, 3)], boxes, locations, locations[..., 1])
        voxels = sparse.voxelize(points, 0.25, (0, 0, 0, 1, 1, 1))
        coords = torch.nn.functional.pad(voxels.coords, (1, 0))
        kmap = sparse.kernel_map(coords, (4, 4, 4), 3, stride=2, padding=1)
        rows = (points[:, 3] * 6).long()
        listed = sparse.KernelMap.from_pairs(
            rows, rows // 2, rows % 2, num_in=6, num_out=3, kernel_size=2
        )
        convolved = sparse.conv(voxels.features, self.weight, kmap, activation="relu")
        return sampled, fused, convolved, sparse.max_pool(points[:6], listed)


def features_of(output):
    return getattr(output, "features", getattr(output, "F", output))


def run(model, arguments, keywords):
    """The model's main results, and the names of our ops that ran."""
    with torch.no_grad(), counted_ops() as counts:
        output = model(*arguments, **keywords)
    output = features_of(getattr(output, "logits", output))
    results = [leaf for leaf in tree_leaves(output) if torch.is_tensor(leaf)]
    return results, sorted(name for name in counts if name.startswith("gatherops::"))


def _call(model, *arguments, **keywords):
    results, ops = run(model, arguments, keywords)
    return {"arguments": arguments, "keywords": keywords, "results": results, "ops": ops}


def public_objects():
    members = {
        f"{prefix}.{name}": getattr(module, name)
        for prefix, module in interface.public_modules().items()
        for name in module.__all__
    }
    return {name: x for name, x in members.items() if inspect.isclass(x) or inspect.isfunction(x)}


def _cloud():
    return torch.randn(30, 2), random_coords(30, GRID), GRID, 2


def _save_program(model, inputs, path):
    with torch.no_grad():
        program = torch.export.export(model, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It names this machine's folders.
    torch.export.save(program, path)
    torch.save(_call(program.module(), *inputs), path.with_name(f"{path.stem}_call.pt"))


def write(folder):
    for part in (networks, patched_models, graphs, other_models, sparse_tensors, references, ops):
        torch.manual_seed(0)
        part(folder)


def ops(folder):
    calls = samples.op_calls()
    torch.save(
        {name: (x, samples.outcome(name, x)) for name, x in calls.items()}, folder / "ops.pt"
    )


def networks(folder):
    cloud = _cloud()
    for name, (build, tensor_class) in NETWORKS.items():
        model = build()
        model(tensor_class(*cloud))  # Moves BatchNorm's statistics.
        # The input is stored with the maps that this call leaves on it.
        call = _call(model.eval(), tensor_class(*cloud))
        torch.save({"model": model, **call}, folder / f"pickled_{name}.pt")
        state = {"state": model.state_dict(), "cloud": cloud, "results": call["results"]}
        torch.save(state, folder / f"state_{name}.pt")


def patched_models(folder):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    language_model = tiny_language_models.build("llama", "sdpa", **sizes)
    patched = {"llama": (language_model, (), tiny_language_models.prompts("none"))}
    for family in ENTRY_POINTS:
        detector, inputs, _ = tiny_detectors.build(family)
        inputs["pixel_values"] = inputs["pixel_values"][:1]
        patched[family] = first_layer(detector), *record_first_layer(detector, inputs)[:2]
    for family, (model, arguments, keywords) in patched.items():
        stock = copy.deepcopy(model)
        gatherops.patch(model)
        call = _call(copy.deepcopy(model), *arguments, **keywords)
        torch.save({"model": model, **call}, folder / f"patched_{family}.pt")
        torch.save((stock, arguments, keywords), folder / f"stock_{family}.pt")


def graphs(folder):
    inputs = torch.randn(1, 6, 2, 8), torch.rand(20, 4)
    _save_program(EveryOp(), inputs, folder / "exported.pt2")

    model = EveryNode().eval()
    graph = gatherops.onnx.export(model, inputs)
    for node in graph.graph.node:
        node.ClearField("metadata_props")  # Likewise.
    (folder / "exported.onnx").write_bytes(graph.SerializeToString())
    torch.save(_call(model, *inputs), folder / "onnx_call.pt")


def other_models(folder):
    sampled = torch.rand(2, 19, 2, 8), torch.rand(2, 5, 2, 2, 2, 2), torch.rand(2, 5, 2, 2, 2)
    detectors = {
        "d_fine": upstream_layers.ByAttribute(upstream_layers.core_of_levels, "default"),
        "mmcv": upstream_layers.LikeMmcv(),
        "rf_detr": upstream_layers.LikeRfDetr(),
    }
    for layer in detectors.values():
        gatherops.patch(layer)
    models = {name: (layer, *sampled, [(3, 5), (2, 2)]) for name, layer in detectors.items()}
    models["functions"] = HoldsFunctions(), torch.randn(1, 6, 3, 2, 8)
    models["sdpa"] = torch.nn.TransformerEncoderLayer(16, 2, 16).eval(), torch.randn(512, 1, 16)
    gatherops.patch(models["sdpa"][0])
    models["fused"] = sparse.fuse(native().eval()), sparse.SparseTensor(*_cloud())
    for name, (model, *arguments) in models.items():
        call = _call(model, *arguments)
        torch.save({"model": model, **call}, folder / f"model_{name}.pt")


def sparse_tensors(folder):
    """Each is stored halfway through its network, with the maps that lead back."""
    for name, (build, tensor_class) in NETWORKS.items():
        model = build().eval()
        layers, x = list(model.children()), tensor_class(*_cloud())
        cut = {"mx_driving": 2, "minkowski": 5}.get(name, 4)
        with torch.no_grad():
            x = type(model)(*layers[:cut])(x)
        rest = type(model)(*layers[cut:]).eval()
        torch.save({"model": rest, **_call(rest, x)}, folder / f"model_after_{name}_tensor.pt")
        if name in ("native", "spconv"):
            fresh = tensor_class(*_cloud())
            _save_program(model, (fresh,), folder / f"exported_{name}.pt2")


def references(folder):
    """A pickle names the file that defines a function or a class."""
    names = {member: name for name, member in reversed(public_objects().items())}
    pickles = {}
    for member, name in names.items():
        # No file can name a function that is made inside another.
        with contextlib.suppress(AttributeError, pickle.PicklingError):
            pickles[name] = pickle.dumps(member, protocol=0).decode()
    (folder / "references.json").write_text(json.dumps(pickles, indent=0) + "\n")
