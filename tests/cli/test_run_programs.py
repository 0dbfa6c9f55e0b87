"""What `run` does for a whole program: launchers, CUDA on the CPU, patching and the last line."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest
import torch

from helpers import ROOT, run_python

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA means CUDA here")
SUPERVISOR = ROOT / "python" / "gatherops" / "_cli" / "supervise.py"


def run(folder, code, *command, status=0):
    (folder / "train.py").write_text(textwrap.dedent(code))
    support = str(ROOT / "tests" / "support")
    command = "-m", "gatherops", "run", *command
    process = run_python(*command, status=status, cwd=folder, PYTHONPATH=support)
    return [line[11:] for line in process.stderr.splitlines() if line.startswith("gatherops: ")]


@without_gpu
def test_a_launcher_that_replaces_pythonpath_trains_on_the_cpu(tmp_path):
    (tmp_path / "train.sh").write_text(
        '#!/usr/bin/env sh\nexport PYTHONPATH=.\npython train.py "$1"'
    )
    (tmp_path / "pcdet" / "ops" / "iou3d_nms").mkdir(parents=True)
    code = """
        import io, os, sys, torch
        ones = torch.ones(2, device="cuda:1")
        from pcdet.version import __version__
        from pcdet.ops.iou3d_nms import iou3d_nms_cuda
        from pcdet.ops.iou3d_nms.iou3d_nms_cuda import a_forks_own_function

        gpu = torch.device("cuda", torch.cuda.current_device())
        with torch.cuda.device(gpu), torch.cuda.stream(stream := torch.cuda.Stream()):
            made = [ones.cuda(), ones.to(gpu), ones.to(0), ones.to(device="cuda")]
            made += [ones.pin_memory(), ones.new_ones(2, device=gpu)]
            made += [torch.cuda.FloatTensor(2).fill_(1)]
            made += [ones.int().type(torch.cuda.FloatTensor), torch.tensor([1.0, 1], device=gpu)]
        with gpu:
            made.append(torch.ones(2))
        torch.save(ones, file := io.BytesIO())
        made.append(torch.load(io.BytesIO(file.getvalue()), map_location="cuda"))
        assert all(x.is_cpu and x.dtype == ones.dtype and x.equal(ones) for x in made)
        assert torch.nn.Linear(2, 1).cuda().to(0, torch.float64)(ones.double()).is_cpu
        assert not torch.cuda.is_available() and not isinstance(ones, torch.cuda.FloatTensor)
        assert ones.to("meta").is_meta and torch.zeros is torch._C._VariableFunctions.zeros
        assert torch.histc(torch.tensor([0, 2, 2]), 3, 0, 2).tolist() == [1, 0, 2]
        ones.record_stream(stream)
        torch.cuda.current_stream().wait_stream(stream)
        torch.cuda.synchronize()
        assert stream.record_event().elapsed_time(torch.cuda.Event(enable_timing=True)) >= 0

        def suppress():
            assert iou3d_nms_cuda.nms_gpu(torch.ones(2, 7), ones.long(), 0.5) == 1

        suppress()
        if not os.fork():
            suppress(), suppress(), os._exit(0)
        os.wait()
        sys.exit(int(sys.argv[1]))
    """
    assert run(tmp_path, code, "train.sh", "3", status=3) == [
        "there is no GPU, so CUDA means the CPU",
        "standing in for the extensions of pcdet",
        "calls served: box_nms 3",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--no-patch"]])
def test_models_are_patched_as_they_are_made(tmp_path, flags):
    code = """
        import copy, torch, tiny_detectors, upstream_layers
        layer = copy.deepcopy(upstream_layers.LikeMmcv())
        shapes = (1, 5, 2, 8), (1, 3, 2, 2, 4, 2), (1, 3, 2, 2, 4)
        layer(*map(torch.rand, shapes), [(2, 2), (1, 1)])
        model, inputs, _ = tiny_detectors.build("deformable_detr")
        model.save_pretrained("saved")
        for each in (model, type(model).from_pretrained("saved")):
            kinds = {type(module).__mro__[1].__name__ for module in each.modules()}
            assert any("Deformable" in kind and "Attention" in kind for kind in kinds) == PATCHED
            each(**inputs)
    """
    said = run(tmp_path, code.replace("PATCHED", str(not flags)), *flags, "train.py")
    assert [name in said[-1] for name in (" deform_attn", "fused_deform_attn")] == [not flags] * 2


@pytest.mark.slow
@without_gpu
def test_two_ranks_that_name_nccl_share_their_gradients(tmp_path):
    code = """
        import os, torch, torch.distributed as dist
        rank = int(os.environ["LOCAL_RANK"])
        torch.cuda.set_device(rank % torch.cuda.device_count())
        dist.init_process_group("nccl")
        model = torch.nn.Linear(1, 1).cuda()
        wrapped = torch.nn.parallel.DistributedDataParallel(model, [rank], output_device=rank)
        wrapped(torch.full([1], 2.0 * rank, device=rank)).backward()
        assert model.weight.grad.item() == 1
        dist.barrier(dist.new_group(backend="nccl"))
        dist.destroy_process_group()
    """
    assert run(tmp_path, code, "torchrun", "--standalone", "--nproc-per-node=2", "train.py") == [
        "there is no GPU, so CUDA means the CPU",
        "none of our operators was called",
    ]


@pytest.mark.slow
@without_gpu
def test_compiled_code_may_ask_for_cuda_too(tmp_path):
    code = """
        import torch

        @torch.compile(backend="aot_eager", fullgraph=True)
        def step(x):
            return x.to("cuda") + torch.ones(2, device="cuda") + x.cuda()

        assert step(torch.ones(2)).tolist() == [3, 3]
    """
    run(tmp_path, code, "train.py")
    run(tmp_path, code, "--no-cuda-on-cpu", "train.py", status=1)


@pytest.mark.slow
def test_a_compiled_copy_serves_the_rest(tmp_path):
    (tmp_path / "mmcv").mkdir()
    (tmp_path / "mmcv" / "_ext.py").write_text("nms = softnms = knn_forward = 'theirs'")
    (tmp_path / "torch_scatter").mkdir()
    (tmp_path / "torch_scatter" / "__init__.py").write_text("scatter = 'theirs'")
    (tmp_path / "pointcept").mkdir()
    code = """
        import importlib.util, torch, torch_scatter
        from mmcv._ext import knn_forward, nms, softnms
        assert nms == softnms == torch_scatter.scatter == "theirs"
        assert (knn_forward == "theirs") == torch.cuda.is_available()
        assert importlib.util.find_spec("torch_cluster") is None
        import pointcept, torch_cluster
    """
    run(tmp_path, code, "train.py")


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_reaches_the_program_and_ends_both(tmp_path, sent):
    command = [
        sys.executable,
        "-S",
        SUPERVISOR,
        tmp_path,
        "sh",
        "-c",
        "echo started; exec sleep 600",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.readline() == b"started\n"
        os.kill(process.pid, sent)
        assert process.wait(60) == -sent
        assert process.stdout.read() == b""  # The program held this pipe too.
    assert tmp_path.exists() == (sent == signal.SIGKILL)


def test_layers_that_call_sdpa_are_patched_as_they_are_made(tmp_path):
    code = """
        import copy, torch
        from torch import nn

        class Attention(nn.Module):
            def forward(self, x):
                return nn.functional.scaled_dot_product_attention(x, x, x)

        class Scaled(Attention):
            def __init__(self, factor):
                super().__init__()
                self.factor = factor

            def forward(self, x):
                return self.factor * super().forward(x)

        x = torch.randn(1, 2, 512, 16)
        with torch.no_grad():
            expected = 2 * nn.functional.scaled_dot_product_attention(x, x, x)
            torch.testing.assert_close(copy.deepcopy(Scaled(2))(x), expected)
            nn.TransformerEncoderLayer(16, 2, batch_first=True).eval()(x[0])
    """
    assert "attention 2" in run(tmp_path, code, "train.py")[-1]
