"""Trains on this rank's share of each batch under DDP, and on all of it alone, and compares."""

import copy
import functools

import torch
import torch.distributed as dist
from torch.distributed._composable.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import gatherops
import tiny_detectors
from gatherops import sparse
from gatherops.compat import _minkowski as ME
from gatherops.compat import _torchsparse
from gatherops.compat._spconv import pytorch as spconv
from gatherops.compat._torchsparse import nn as spnn
from helpers import NEW_TORCH, counted_ops
from sparse_oracle import random_coords

GRID = (9, 12, 12)


def sharded(model, each_layer=False):
    # A policy makes FSDP rebuild every input and output, to cast them.
    policy = MixedPrecisionPolicy(param_dtype=torch.float32, output_dtype=torch.float32)
    options = {"mesh": init_device_mesh("cpu", (dist.get_world_size(),))}
    for layer in model.children() if each_layer else ():
        fully_shard(layer, mp_policy=policy, **options)
    return fully_shard(model, **options)


WRAPPERS = {
    "DDP": DistributedDataParallel,
    "static_graph": functools.partial(DistributedDataParallel, static_graph=True),
    "find_unused": functools.partial(DistributedDataParallel, find_unused_parameters=True),
}
if NEW_TORCH:  # Before that, FSDP needs a GPU.
    WRAPPERS["fully_shard"] = sharded
    WRAPPERS["fully_shard by layer"] = functools.partial(sharded, each_layer=True)


def assert_trains_alike(name, model, loss_of, batches, kernel, wrap=DistributedDataParallel):
    """`loss_of(model, samples)` sums over samples. A batch has a sample for each rank."""
    alone = copy.deepcopy(model)
    shared = wrap(model)
    optimizers = [torch.optim.SGD(m.parameters(), lr=1e-3) for m in (shared, alone)]
    for batch in batches:
        with counted_ops() as counts:
            loss_of(shared, [batch[dist.get_rank()]]).backward()
        assert counts[f"gatherops::{kernel}"] > 0
        (loss_of(alone, batch) / len(batch)).backward()
        expected = {key: p.grad for key, p in alone.named_parameters() if p.requires_grad}
        noise = 1e-5 * max(float(g.abs().max()) for g in expected.values())
        for key, gradient in expected.items():
            actual = model.get_parameter(key).grad
            actual = actual.full_tensor() if hasattr(actual, "full_tensor") else actual
            assert_close(actual, gradient, rtol=1e-3, atol=noise, msg=key)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    print(f"{name} trains alike on rank {dist.get_rank()}\n", end="", flush=True)


def detector():
    model, inputs, _ = tiny_detectors.build("deformable_detr")
    gatherops.patch(model)

    def loss_of(candidate, images):
        output = candidate(pixel_values=torch.stack(list(images)))
        return output.pred_boxes.square().sum() + output.logits.square().sum()

    batches = [torch.randn_like(inputs["pixel_values"]) for _ in range(2)]
    assert_trains_alike("detector", model, loss_of, batches, "fused_deform_attn_backward")


def sparse_network(name, model, make_input, attribute="features"):
    def loss_of(candidate, clouds):
        features = torch.cat([rows for rows, _ in clouds])
        coords = torch.cat(
            [at + torch.tensor([b, 0, 0, 0]).int() for b, (_, at) in enumerate(clouds)]
        )
        output = candidate(make_input(features, coords, GRID, len(clouds)))
        return getattr(output, attribute).square().sum()

    batches = [
        [(torch.randn(rows, 4), random_coords(rows, GRID, batch=1)) for rows in sizes]
        for sizes in ((200, 120), (150, 0), (0, 90), (0, 0), (60, 60))
    ]
    for wrapper, wrap in WRAPPERS.items():
        fresh = copy.deepcopy(model)
        assert_trains_alike(
            f"{name} under {wrapper}", fresh, loss_of, batches, "sparse_conv_backward", wrap
        )


dist.init_process_group("gloo")
detector()
# Batch statistics would differ between one process and two.
norm = functools.partial(torch.nn.LayerNorm, 8)
layers = sparse.nn
sparse_network(
    "sparse.nn",
    layers.Sequential(
        layers.SubMConv3d(4, 8, 3),
        norm(),
        layers.Conv3d(8, 8, 3, stride=2, padding=1),
        torch.nn.BatchNorm1d(8).eval(),
        layers.MaxPool3d(2, padding=1),
        layers.InverseConv3d(8, 5, 2),
    ),
    sparse.SparseTensor,
)
sparse_network(
    "spconv",
    spconv.SparseSequential(
        spconv.SubMConv3d(4, 8, 3),
        norm(),
        spconv.SparseConv3d(8, 8, 3, 2, 1, indice_key="down"),
        spconv.SubMConv3d(8, 8, 1),
        spconv.SparseInverseConv3d(8, 5, 3, "down"),
    ),
    spconv.SparseConvTensor,
)
sparse_network(
    "MinkowskiEngine",
    torch.nn.Sequential(
        ME.MinkowskiConvolution(4, 8, 2, 2, dimension=3),
        ME.MinkowskiConvolutionTranspose(8, 5, 2, 2, dimension=3),
    ),
    lambda features, coords, *_: ME.SparseTensor(features, coords),
)
sparse_network(
    "torchsparse",
    torch.nn.Sequential(spnn.Conv3d(4, 8, 2, 2), spnn.Conv3d(8, 5, 2, 2, transposed=True)),
    lambda features, coords, *_: _torchsparse.SparseTensor(features, coords.roll(-1, 1)),
    "F",
)
handle = dist.barrier(async_op=True)  # See leave_group in examples/sharded_attention.py.
handle.wait()
dist.destroy_process_group()
