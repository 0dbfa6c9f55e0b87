"""What users store. Released state_dicts load into these networks, so only ever add to them."""

import copy

import torch
from torch.utils._pytree import tree_leaves

import gatherops
import tiny_detectors
import tiny_language_models
from gatherops import sparse
from gatherops.compat import _mx_driving as mx_driving
from gatherops.compat._spconv import pytorch as spconv
from sparse_oracle import random_coords
from support import counted_ops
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


NETWORKS = {
    "native": (native, sparse.SparseTensor),
    "spconv": (as_spconv, spconv.SparseConvTensor),
    "mx_driving": (as_mx_driving, mx_driving.SparseConvTensor),
}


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


def run(model, arguments, keywords):
    """The model's main results, and the names of our ops that ran."""
    with torch.no_grad(), counted_ops() as counts:
        output = model(*arguments, **keywords)
    output = getattr(output, "features", getattr(output, "logits", output))
    results = [leaf for leaf in tree_leaves(output) if torch.is_tensor(leaf)]
    return results, sorted(name for name in counts if name.startswith("gatherops::"))


def _call(model, *arguments, **keywords):
    results, ops = run(model, arguments, keywords)
    return {"arguments": arguments, "keywords": keywords, "results": results, "ops": ops}


def write(folder):
    torch.manual_seed(0)
    cloud = torch.randn(30, 2), random_coords(30, GRID), GRID, 2
    for name, (build, tensor_class) in NETWORKS.items():
        model = build()
        model(tensor_class(*cloud))  # Moves BatchNorm's statistics.
        # The input is stored with the maps that this call leaves on it.
        call = _call(model.eval(), tensor_class(*cloud))
        torch.save({"model": model, **call}, folder / f"pickled_{name}.pt")
        state = {"state": model.state_dict(), "cloud": cloud, "results": call["results"]}
        torch.save(state, folder / f"state_{name}.pt")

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

    inputs = torch.randn(1, 6, 2, 8), torch.rand(20, 4)
    with torch.no_grad():
        program = torch.export.export(EveryOp(), inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It names this machine's folders.
    torch.export.save(program, folder / "exported.pt2")
    torch.save(_call(program.module(), *inputs), folder / "exported_call.pt")

    model = EveryNode().eval()
    graph = gatherops.onnx.export(model, inputs)
    for node in graph.graph.node:
        node.ClearField("metadata_props")  # Likewise.
    (folder / "exported.onnx").write_bytes(graph.SerializeToString())
    torch.save(_call(model, *inputs), folder / "onnx_call.pt")
