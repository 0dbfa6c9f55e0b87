"""Our nodes on ONNX Runtime's CUDA provider. The graphs have no node that needs cuBLAS."""

import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import gatherops
import gpu_mirror
from gatherops import sparse
from sparse_oracle import random_coords
from test_onnx import GRID, LEVELS, export, perceive, sampling_inputs, scene

PROVIDER = "CUDAExecutionProvider"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not gpu_mirror.AVAILABLE or PROVIDER not in onnxruntime.get_available_providers(),
        reason="needs a GPU and onnxruntime-gpu",
    ),
]


def on_the_gpu(function, inputs):
    """Runs the function's graph, and checks that each node ran on the GPU."""
    model = export(function, inputs, [()] * len(inputs))
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.register_custom_ops_library(gatherops.onnx.library_path())
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, [(PROVIDER, {"enable_cudnn": "0"})]
    )
    session.disable_fallback()

    def run(*tensors):
        feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), tensors, strict=True)}
        return [torch.from_numpy(x) for x in session.run(None, feed)]

    return run


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_deformable_attention_on_cuda(dtype):
    def sample(value, locations, weights):
        return gatherops.deform_attn(value, LEVELS, locations, weights)

    inputs = [x.contiguous() for x in sampling_inputs(dtype)]
    assert_close(on_the_gpu(sample, inputs)(*inputs), [sample(*inputs)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_sparse_layers_on_cuda(dtype):
    def network(features, coords, weight):
        down = sparse.kernel_map(coords, GRID, 3, stride=2, padding=1)
        rows = sparse.conv(features, weight, down, activation="relu")
        return sparse.conv(rows, weight, down.inverse()), sparse.max_pool(features, down)

    features, weight = torch.randn(90, 8).to(dtype), (torch.randn(3, 3, 3, 8, 8) / 8).to(dtype)
    inputs = features, random_coords(90, GRID), weight
    run = on_the_gpu(network, inputs)
    for _ in range(2):  # The second run takes the arena's used memory.
        assert_close(run(*inputs), list(network(*inputs)), atol=4e-3, rtol=0)
    with pytest.raises(Exception, match="kernel_map: coords must"):
        run(features, inputs[1] + 99, weight)


def test_voxels_on_cuda():
    def voxelize(points):
        return list(sparse.voxelize(points, 0.25, (0, 0, 0, 1, 1, 1)))

    points = torch.rand(100, 4)
    assert_close(on_the_gpu(voxelize, [points])(points), voxelize(points))


def test_boxes_points_and_lookups_on_cuda():
    inputs = scene(30, torch.float32, torch.int32)
    assert_close(on_the_gpu(perceive, inputs)(*inputs), perceive(*inputs))
