"""Makes every kernel call run on the GPU, so that tests written with CPU tensors test it too."""

import os

import torch
from torch.utils._pytree import tree_map_only

import gatherops
from gatherops import _C

# `run` takes every call that has an OpDef.
_CALLS = (
    "run",
    "attention",
    "attention_backward",
    "sparse_conv",
    "sparse_conv_backward",
    "sparse_kernel_map",
    "sparse_map_from_pairs",
)

AVAILABLE = torch.cuda.is_available() and _C.cuda_refusal() is None
IS_SOFTWARE = "SOFTGPU_OUT" in os.environ
active = False


def _mirrored(call):
    def run(*arguments, **keywords):
        storages, views = {}, {}

        def on_gpu(tensor):
            """Whole storages travel, which keeps strides, alignment and aliasing."""
            host = tensor.untyped_storage()
            if host.data_ptr() not in storages:
                storages[host.data_ptr()] = (host, host.cuda())
            view = torch.empty(0, dtype=tensor.dtype, device="cuda")
            view.set_(
                storages[host.data_ptr()][1], tensor.storage_offset(), tensor.shape, tensor.stride()
            )
            return views.setdefault(id(tensor), view)

        result = call(*tree_map_only(torch.Tensor, on_gpu, arguments), **keywords)
        gatherops.synchronize()
        for host, copy in storages.values():
            host.copy_(copy)
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, result)

    return run


def install(monkeypatch):
    monkeypatch.setattr(f"{__name__}.active", True)
    for name in _CALLS:
        monkeypatch.setattr(_C, name, _mirrored(getattr(_C, name)))
