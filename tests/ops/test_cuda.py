"""What is particular to CUDA tensors. The tests that take `backend` check the results."""

import copy
from functools import partial

import pytest
import torch
from benchmarks.sparse_networks import MinkUNet, second
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import gatherops
import gpu_mirror
import tiny_detectors
import tiny_language_models
from attention_oracle import make_batch
from deform_attn_oracle import make_problem
from gatherops import _kernels, sparse
from gatherops.compat._spconv import pytorch as spconv
from helpers import assert_same_bits, counted_ops
from sparse_oracle import random_coords

pytestmark = pytest.mark.skipif(not gpu_mirror.AVAILABLE, reason="no GPU")


def deform_step(problem, shapes, device):
    tensors = (problem.value, problem.locations, problem.weights)
    leaves = [tensor.to(device).requires_grad_() for tensor in tensors]
    incoming = problem.grad_output.to(device)

    def step():
        output = gatherops.deform_attn(
            leaves[0], shapes, *leaves[1:], points_per_level=problem.points
        )
        return [output.detach(), *torch.autograd.grad(output, leaves, incoming)]

    return leaves, step


def every_call():
    """Inputs that a test may change, and a function that runs each call that never waits."""
    problem = make_problem(points=(3, 2))
    leaves, deform = deform_step(problem, problem.shapes, "cuda")
    _, deform_by_table = deform_step(problem, torch.tensor(problem.shapes).cuda(), "cuda")
    batch = make_batch([(1, 700), (40, 90)], channels=64, dtype=torch.float16)
    q = torch.cat(batch.q).cuda()
    k_cache, v_cache, *tables = (x.cuda() for x in batch.pages(16))
    offsets, positions = torch.tensor([0, 1, 41]).cuda(), torch.arange(41).cuda()
    table, spare = gatherops.rope_table(64, 64, device="cuda"), torch.zeros_like(k_cache)
    kmap = sparse.kernel_map(random_coords(41, (4, 4, 4)).cuda(), (4, 4, 4), 3, stride=2, padding=1)
    weight = torch.randn(3, 3, 3, 64, 8, dtype=torch.float16, device="cuda", requires_grad=True)

    def run():
        turned, _ = gatherops.rope(q, None, positions, table)
        gatherops.write_kv_cache(turned[:, :2], q[:, :2], spare, torch.empty_like(spare), positions)
        part = gatherops.paged_attention(
            turned, k_cache, v_cache, *tables, causal=True, cu_seqlens_q=offsets, return_lse=True
        )
        merged, _ = gatherops.merge_attention(*part, *part)
        convolved = sparse.conv(merged[:, 0], weight, kmap) + sparse.max_pool(q[:, 0, :8], kmap)
        gradients = torch.autograd.grad(convolved.sum(), weight)
        return [*deform(), *deform_by_table(), spare.clone(), convolved.detach(), *gradients]

    return [q, leaves[0].detach()], run


def test_calls_run_on_the_current_stream_and_in_a_graph():
    with torch.cuda.stream(torch.cuda.Stream()):
        inputs, run = every_call()
        run()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            captured = run()
        torch.cuda._sleep(50_000_000)  # A kernel on another stream would overtake the change.
        for tensor in inputs:
            tensor.mul_(-0.5)
        eager = run()
        graph.replay()
        assert_close(captured, eager)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_deformable_backward_repeats_its_bits_on_request(dtype):
    problem = make_problem(points=(4, 4), queries=5000, dtype=dtype, point_dtype=torch.float32)
    _, step = deform_step(problem, problem.shapes, "cuda")
    with_atomics = step()
    torch.use_deterministic_algorithms(True)
    try:
        first, second = step(), step()
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same_bits(first, second)
    expected = deform_step(problem, problem.shapes, "cpu")[1]()
    for results in (first, with_atomics):
        assert_close(
            results, expected, rtol=4 * torch.finfo(dtype).eps, atol=2e-3, check_device=False
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("queries", "channels"), [(1500, 64), (1500, 128), (700, 256), (1, 128)])
def test_tensor_core_attention_is_within_twice_sdpas_error(dtype, queries, channels):
    if gpu_mirror.IS_SOFTWARE:
        queries = -(-queries // 5)
    keys = queries if queries > 1 else 9000
    q, k, v = (
        torch.randn(2, 4, n, channels, device="cuda").to(dtype) for n in (queries, keys, keys)
    )
    exact = scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=queries > 1)
    theirs = scaled_dot_product_attention(q, k, v, is_causal=queries > 1)
    ours = gatherops.attention(*(x.transpose(1, 2) for x in (q, k, v)), causal=True).transpose(1, 2)
    assert (ours - exact).abs().max() <= 2 * (theirs - exact).abs().max()


def test_tensors_on_two_devices_are_refused():
    with pytest.raises(ValueError, match="table must be on the device of q, cuda:0, got cpu"):
        gatherops.rope(
            torch.ones(1, 1, 2).cuda(), None, torch.zeros(1).long().cuda(), torch.ones(1, 2)
        )


@pytest.mark.parametrize("network", [second, MinkUNet])
def test_the_spconv_drop_in_trains_wholly_on_the_gpu(network):
    model = network(spconv).double().eval()
    points = torch.rand(3000, 4, dtype=torch.float64) * 48
    results = []
    for device in ("cpu", "cuda"):
        placed = copy.deepcopy(model).to(device)
        voxels = sparse.voxelize(points.to(device)[:300], 1, (0, 0, 0, 48, 48, 48))
        coords = torch.nn.functional.pad(voxels.coords, (1, 0))
        output = placed(spconv.SparseConvTensor(voxels.features, coords, (48, 48, 48), 1)).dense()
        output.square().sum().backward()
        results.append([output, next(placed.parameters()).grad])
    assert_close(*results, check_device=False)


def test_a_graph_keeps_the_tiles_that_it_captured():
    kmap = sparse.kernel_map(random_coords(150, (8, 8, 8)).cuda(), (8, 8, 8), 3, submanifold=True)
    features, weight = (
        torch.randn(150, 16).half().cuda(),
        torch.randn(3, 3, 3, 16, 16).half().cuda(),
    )
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        sparse.conv(features, weight, kmap)
    with torch.cuda.graph(graph):
        captured = sparse.conv(features, weight, kmap)
    expected = sparse.conv(features, weight, kmap)
    with torch.cuda.stream(side):  # These would take the memory of tiles that were freed.
        _ = [torch.zeros(2**n, dtype=torch.int32, device="cuda") for n in range(8, 15)]
    torch.cuda.synchronize()
    graph.replay()
    assert torch.equal(captured, expected)


@pytest.mark.parametrize("kernel", ["rows", "strips", "tiles", "atomic", "fixed_point"])
@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 4096), (torch.float16, 512)])
def test_an_offset_common_to_all_pixels_does_not_swamp_the_slopes(kernel, dtype, offset):
    value = (torch.randn(1, 64, 2, 32) + offset).to(dtype)
    locations, weights = 0.3 + 0.4 * torch.rand(1, 20, 2, 1, 4, 2), torch.rand(1, 20, 2, 1, 4)
    incoming = torch.randn(1, 20, 64).to(dtype)

    def slopes(place):
        inputs = [place(x).requires_grad_() for x in (value, locations)]
        output = gatherops.deform_attn(inputs[0], [(8, 8)], inputs[1], place(weights))
        return torch.autograd.grad(output, inputs, place(incoming))[1].cpu()

    exact = slopes(torch.Tensor.double)
    on_gpu = _kernels.preferring(f"deform_backward_{kernel}", lambda: slopes(torch.Tensor.cuda))
    assert (on_gpu - exact).abs().max() < 2e-6 * exact.abs().max()


@pytest.mark.parametrize("kernel", ["flash_sm80", "flash_sm90"])
def test_a_large_softcap_leaves_the_lse_accurate(kernel):
    q, k, v = torch.randn(3, 1, 64, 1, 64).half()
    call = partial(gatherops.attention, causal=True, softcap=256.0, return_lse=True)
    exact = call(q.double(), k.double(), v.double())[1]
    lse = _kernels.preferring(kernel, lambda: call(q.cuda(), k.cuda(), v.cuda())[1])
    assert (lse.cpu() - exact).abs().max() < 4e-6


def test_compile_and_autocast():
    layers = sparse.nn.Sequential(
        sparse.nn.Conv3d(4, 16, 3, 2), sparse.nn.SubMConv3d(16, 8, 3)
    ).cuda()
    table = gatherops.rope_table(1, 8, device="cuda")

    def model(features, coords):
        with torch.autocast("cuda", torch.float16):
            rows = layers(sparse.SparseTensor(features, coords, (9, 9, 9))).features
        return gatherops.rope(rows[:, None], None, coords[0, 0] * 0, table)[0]

    inputs = torch.randn(300, 4).cuda(), random_coords(300, (9, 9, 9)).cuda()
    assert model(*inputs).dtype == torch.float16
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(*inputs), model(*inputs))


def test_patched_models_run_our_kernels():
    torch.backends.cudnn.allow_tf32 = False
    detector, inputs, _ = tiny_detectors.build("deformable_detr")
    language_model = tiny_language_models.build("llama")
    for model, given, op in (
        (detector, inputs, "fused_deform_attn"),
        (language_model, {"input_ids": torch.randint(50, (2, 33))}, "attention"),
    ):
        given = {name: tensor.cuda() for name, tensor in given.items()}
        with torch.no_grad():
            expected = model.cuda()(**given).logits
            if op == "attention":  # On a GPU, `patch` leaves it stock.
                model.set_attn_implementation("gatherops")
            gatherops.patch(model)
            with counted_ops() as counts:
                assert_close(model(**given).logits, expected, rtol=1e-4, atol=1e-4)
        assert counts[f"gatherops::{op}"] > 0
