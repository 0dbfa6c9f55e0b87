"""Real callers get the fast CUDA kernels, and few launches, fills and waits."""

import contextlib
import copy
import functools
import importlib
from collections import Counter

import pytest
import torch
from benchmarks.sparse_networks import second
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import gatherops
import gpu_mirror
import tiny_detectors
from gatherops import _kernels, sparse
from gatherops.compat import _flash_attn as flash_attn
from gatherops.compat import _minkowski as minkowski
from gatherops.compat._mmcv import extension as mmcv_ext
from gatherops.compat._openpcdet import iou3d_nms
from gatherops.compat._spconv import pytorch as spconv
from gatherops.compat._torchsparse import nn as torchsparse_nn
from gatherops.compat._torchsparse.tensor import SparseTensor as TorchSparseTensor
from sparse_oracle import random_coords

pytestmark = pytest.mark.skipif(not gpu_mirror.AVAILABLE, reason="no GPU")
counts_calls = pytest.mark.skipif(not gpu_mirror.IS_SOFTWARE, reason="the software GPU counts")


def kernels_of(call):
    with torch.autograd.set_multithreading_enabled(False):  # The log is this thread's.
        return _kernels.chosen_and_applicable(call)[0]


@contextlib.contextmanager
def counted():
    softgpu, operators = map(importlib.import_module, ("softgpu", "softgpu_torch"))
    counts, before, torch_ops = Counter(), softgpu.totals(), operators.calls.total()
    yield counts
    for name, earlier, later in zip(before._fields, before, softgpu.totals(), strict=True):
        counts[name] = later - earlier
    counts["torch ops"] = operators.calls.total() - torch_ops


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_mmcv_gets_the_dense_kernels(dtype):
    shapes, starts = torch.tensor([(4, 6), (2, 3)]).cuda(), torch.tensor([0, 24]).cuda()
    sizes = (1, 30, 8, 32), (1, 30, 8, 2, 4, 2), (1, 30, 8, 2, 4)
    value, *points = inputs = [torch.rand(size).to("cuda", dtype) for size in sizes]

    def step():
        output = mmcv_ext.ms_deform_attn_forward(value, shapes, starts, *points, 64)
        gradients = map(torch.zeros_like, inputs)
        mmcv_ext.ms_deform_attn_backward(value, shapes, starts, *points, output, *gradients, 64)

    assert kernels_of(step) == {"deform_rows", "deform_backward_rows"}


def test_the_toolboxes_extensions_give_the_cpus_results():
    boxes, points = torch.rand(9, 7) + 0.5, torch.rand(1, 40, 3) * 2
    logits, target = torch.randn(6, 3), torch.tensor([0, 2, 3, -1, 1, 1])

    def results(device):
        def zeros(*shape, dtype=torch.float32):
            outputs.append(torch.zeros(shape, dtype=dtype).to(device))
            return outputs[-1]

        outputs, cloud, rois = [], points.to(device), boxes.to(device)
        loss_inputs = logits.to(device), target.to(device), torch.empty(0).to(device)
        mmcv_ext.sigmoid_focal_loss_forward(*loss_inputs, zeros(6, 3), gamma=2.0, alpha=0.25)
        mmcv_ext.sigmoid_focal_loss_backward(*loss_inputs, zeros(6, 3), gamma=2.0, alpha=0.25)
        rows = functools.partial(zeros, dtype=torch.int64)
        mmcv_ext.iou3d_nms3d_forward(rois, rows(9), rows(), 0.3)
        iou3d_nms.nms_gpu(rois, keep := torch.zeros(9, dtype=torch.int64), 0.3)
        mmcv_ext.ball_query_forward(cloud, cloud, rows(40, 4), 1, 40, 40, 0.2, 0.8, 4)
        mmcv_ext.furthest_point_sampling_forward(cloud, None, rows(8), 1, 40, 8)
        mmcv_ext.three_nn_forward(cloud, cloud, zeros(40, 3), rows(40, 3), 1, 40, 40)
        mmcv_ext.roipoint_pool3d_forward(cloud, rois[None], cloud, zeros(1, 9, 4, 6), rows(9))
        pools = rows(9, 2, 2, 2, 3), rows(9, 2, 2, 2, 4), zeros(9, 2, 2, 2, 3)
        mmcv_ext.roiaware_pool3d_forward(rois, cloud[0], cloud[0], *pools, 0)
        grid = torch.ones(3), torch.tensor([0.0, 0, 0, 2, 2, 2])
        voxels = zeros(8, 2, 3), rows(8, 3), rows(8), torch.tensor(0)
        mmcv_ext.hard_voxelize_forward(cloud[0], *grid, *voxels, 2, 8)
        return (
            *outputs,
            keep,
            *mmcv_ext.dynamic_point_to_voxel_forward(cloud[0], cloud[0].int(), "max"),
        )

    assert_close(results("cuda"), results("cpu"), check_device=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_patched_detector_trains_on_the_dense_kernels(dtype):
    detector, inputs, _ = tiny_detectors.build(
        "deformable_detr", d_model=64, encoder_attention_heads=2, decoder_attention_heads=2
    )
    gatherops.patch(detector.to("cuda", dtype))
    given = {k: x.to("cuda", dtype if x.is_floating_point() else None) for k, x in inputs.items()}
    kernels = kernels_of(lambda: detector(**given).logits.float().sum().backward())
    assert "deform_rows" in kernels
    assert kernels <= {"deform_rows", "deform_backward_rows", "deform_backward_strips"}


def minkowski_network(features, coords):
    layers = torch.nn.Sequential(
        minkowski.MinkowskiConvolution(8, 8, 3, dimension=3),
        minkowski.MinkowskiConvolution(8, 8, 2, stride=2, dimension=3),
        minkowski.MinkowskiConvolutionTranspose(8, 8, 2, stride=2, dimension=3),
    )
    return layers.to(features)(minkowski.SparseTensor(features, coords)).F


def torchsparse_network(features, coords):
    layers = torch.nn.Sequential(
        torchsparse_nn.Conv3d(8, 8, 3),
        torchsparse_nn.Conv3d(8, 8, 2, stride=2),
        torchsparse_nn.Conv3d(8, 8, 2, stride=2, transposed=True),
    )
    return layers.to(features)(TorchSparseTensor(features, coords.roll(-1, 1))).F


@pytest.mark.parametrize("network", [minkowski_network, torchsparse_network])
def test_unbounded_grids_get_hashed_maps_and_tiles(network):
    coords = random_coords(100, (8, 8, 8)).int() - torch.tensor([0, 4, 4, 400]).int()
    features, results = torch.randn(100, 8), []

    def run(place):
        torch.manual_seed(0)
        results.append(network(place(features), coords.to(place(features).device)).float().cpu())

    kernels = kernels_of(lambda: run(lambda x: x.half().cuda()))
    assert {"map_hash", "conv_tiled"} <= kernels
    assert not kernels & {"map_cuda", "conv_implicit_gemm"}
    run(lambda x: x)
    assert_close(*results, atol=5e-3, rtol=0)


@pytest.mark.parametrize("channels", [36, 64])
def test_flash_attn_trains_on_tensor_cores(channels):
    inputs, results = torch.randn(3, 1, 40, 2, channels).half(), []

    def step(place):
        leaves = place(inputs).requires_grad_()
        out = flash_attn.flash_attn_func(*leaves, causal=True)
        results.append(
            [out.detach().cpu().double(), torch.autograd.grad(out.sum(), leaves)[0].cpu().double()]
        )

    assert kernels_of(lambda: step(torch.Tensor.cuda)) == {"flash_sm80", "flash_backward_sm80"}
    step(torch.Tensor.double)
    assert_close(*results, atol=1e-2, rtol=0)


@counts_calls
@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize(("tokens", "causal"), [(1, False), (20, True)])
def test_appending_with_rotary_takes_few_launches(paged, tokens, causal):
    def arguments(device):
        torch.manual_seed(0)
        sizes = [
            (2, tokens, 4, 64),
            *[(2, 512, 2, 64)] * 2,
            *[(2, tokens, 2, 64)] * 2,
            *[(512, 16)] * 2,
        ]
        tensors = [torch.rand(size).half().to(device) for size in sizes]
        table = torch.tensor([[1], [0]]).to(device) if paged else None
        return *tensors, torch.tensor([300, 7]).int().to(device), None, None, table

    on_cpu, on_gpu = arguments("cpu"), arguments("cuda")
    with counted() as counts:
        out = flash_attn.flash_attn_with_kvcache(*on_gpu, causal=causal)
    assert counts["launches"] + counts["torch ops"] + counts["copies_and_fills"] <= 6
    assert counts["waits"] == 0
    expected = flash_attn.flash_attn_with_kvcache(*on_cpu, causal=causal)
    assert_close(
        [out, *on_gpu[1:3]], [expected, *on_cpu[1:3]], check_device=False, atol=2e-3, rtol=0
    )


@counts_calls
def test_second_takes_few_launches_fills_and_waits():
    model, shape = second(spconv).eval(), (41, 24, 24)
    features, coords = torch.randn(200, 4), random_coords(200, shape).int()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.momentum = 1.0
    model.train()(spconv.SparseConvTensor(features, coords, shape, 2))
    halved = copy.deepcopy(model.eval()).half().cuda()
    x = spconv.SparseConvTensor(features.half().cuda(), coords.cuda(), shape, 2)
    with torch.no_grad(), counted() as counts:
        dense = halved(x).dense()
    assert counts["launches"] <= 70, counts
    assert counts["copies_and_fills"] <= 25, counts
    assert counts["waits"] <= 6, counts
    expected = model(spconv.SparseConvTensor(features, coords, shape, 2)).dense()
    assert_close(dense.float().cpu(), expected, atol=0.1, rtol=0)


@pytest.mark.parametrize("rows", [1, 300, 5000])
@pytest.mark.parametrize("dilation", [1, 2])
def test_a_map_that_did_not_wait_has_the_same_pairs_and_gradients(rows, dilation):
    layers = sparse.nn.Sequential(
        sparse.nn.Conv3d(8, 8, 2, 2), sparse.nn.SubMConv3d(8, 8, 3, dilation=dilation)
    )
    features, coords, results = torch.randn(rows, 8), random_coords(rows, (40, 40, 20)), []
    for place in ({"device": "cuda", "dtype": torch.float16}, {"device": "cpu"}):
        placed = copy.deepcopy(layers).to(**place)
        x = placed(
            sparse.SparseTensor(features.to(**place), coords.to(place["device"]), (40, 40, 20))
        )
        x.features.float().square().mean().backward()
        (kmap,) = x._sites._maps.values()
        results.append(
            [x.features.float(), *(p.grad.float() for p in placed.parameters()), *kmap.pairs()]
        )
        if kmap._tap_starts.is_cuda:
            assert kmap.num_pairs < len(kmap._outputs.own)
            moved = tree_map(torch.Tensor.cpu, kmap)
    assert_close(*results, atol=3e-3, rtol=0, check_device=False)
    assert torch.equal(sparse.avg_pool(x.features, moved), sparse.avg_pool(x.features, kmap))
