"""Benchmark cases for our operators in ONNX Runtime, beside the same calls in PyTorch."""

import copy
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from examples.random_models import deformable_detr
from torch import Tensor

import gatherops
from benchmarks import runtimes, sparse_networks
from gatherops import sparse
from gatherops._cli.bench import lidar
from gatherops._cli.bench.case import Call, Case, Contender, Work
from gatherops._cli.bench.deform_attn_workloads import WORKLOADS, make_inputs
from gatherops._ops.sparse.kernel_map import map_tensors
from gatherops.compat._spconv import pytorch as spconv
from gatherops.lidar import simulated_scan


def _exported(model: torch.nn.Module, inputs: Sequence[Tensor]) -> Call:
    with runtimes.quietly():
        graph = gatherops.onnx.export(model, tuple(inputs)).SerializeToString()
    return runtimes.in_onnxruntime(graph, inputs, gatherops.onnx.library_path())


def _beside_pytorch(
    function: Callable[..., list[Tensor]],
    inputs: Sequence[Tensor],
    owner: torch.nn.Module | None = None,
    peers: Sequence[Contender] = (),
) -> Work:
    model = runtimes.Calling(function, owner).eval()
    eager = torch.inference_mode()(partial(function, *inputs))
    pytorch = Contender("pytorch", lambda: eager, tolerance=1e-3, ours=True)
    return Work(_exported(model, inputs), [pytorch, *peers], flops=0, bytes=0)


def _sampling(name: str, fused: bool) -> Work:
    (workload,) = (x for x in WORKLOADS if x.name == name)
    value, locations, weights, _ = make_inputs(workload)
    levels, counts = workload.levels, workload.points_per_level

    def plain(value: Tensor, *points: Tensor) -> list[Tensor]:
        return [gatherops.deform_attn(value, levels, *points, points_per_level=counts)]

    def with_softmax(value: Tensor, *points: Tensor) -> list[Tensor]:
        return [gatherops.fused_deform_attn(value, levels, *points, points_per_level=counts)]

    if not fused:
        return _beside_pytorch(plain, (value, locations, weights))
    references = locations.mean((2, 3))[:, :, None]
    return _beside_pytorch(
        with_softmax, (value, references, 3 * torch.randn_like(locations), weights)
    )


def _voxelize() -> Work:
    bounds = (-54, -54, -5, 54, 54, 3)
    return _beside_pytorch(
        lambda points: list(sparse.voxelize(points, (0.075, 0.075, 0.2), bounds)),
        [simulated_scan()],
    )


def _map(**window: Any) -> Work:
    def count_pairs(coords: Tensor) -> list[Tensor]:
        return [map_tensors("", sparse.kernel_map(coords, lidar.GRID, 3, **window))[0]]

    return _beside_pytorch(count_pairs, [lidar.voxels_of(simulated_scan())[1]])


def _on_a_map(pools: bool) -> Work:
    _, coords = lidar.voxels_of(simulated_scan())
    kmap = sparse.kernel_map(coords, lidar.GRID, 3, submanifold=True)
    weight = torch.randn(3, 3, 3, 32, 32) / 32

    def layer(x: Tensor) -> list[Tensor]:
        return [sparse.max_pool(x, kmap) if pools else sparse.conv(x, weight, kmap)]

    return _beside_pytorch(layer, [torch.randn(len(coords), 32)])


def _second() -> Work:
    torch.manual_seed(0)
    model = sparse.fuse(sparse_networks.second(spconv).eval())

    def backbone(features: Tensor, coords: Tensor) -> list[Tensor]:
        return [model(spconv.SparseConvTensor(features, coords, lidar.GRID, 1)).features]

    return _beside_pytorch(backbone, lidar.voxels_of(simulated_scan()), model)


def _detector() -> Work:
    stock, images = deformable_detr(), [torch.randn(1, 3, 800, 1200)]
    patched = copy.deepcopy(stock)
    gatherops.patch(patched)

    def stock_export() -> Call:
        return _exported(runtimes.Calling(lambda x: [stock(x).logits], stock).eval(), images)

    peer = Contender("stock export", stock_export, tolerance=1e-3)
    return _beside_pytorch(lambda x: [patched(x).logits], images, patched, [peer])


def cases() -> Iterator[Case]:
    """Each operator and two whole models, if the exporter and the runtime are installed."""
    if not all(map(importlib.util.find_spec, ("onnxruntime", "onnxscript"))):
        return
    builds: dict[str, Callable[[], Work]] = {
        "deform_attn-encoder": partial(_sampling, "detr-encoder", False),
        "deform_attn-decoder": partial(_sampling, "detr-decoder-300", False),
        "fused-encoder": partial(_sampling, "detr-encoder", True),
        "voxelize": _voxelize,
        "map-submanifold": partial(_map, submanifold=True),
        "map-strided": partial(_map, stride=2, padding=1),
        "conv-32": partial(_on_a_map, False),
        "max_pool-32": partial(_on_a_map, True),
        "second": _second,
        "deformable-detr": _detector,
    }
    for name, build in builds.items():
        yield Case(f"onnx/{name}", build, by_default=False)
