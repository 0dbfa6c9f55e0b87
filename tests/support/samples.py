"""One sample of each call drives the shared tests. `tests/ops/*/*_samples.py` hold them."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gatherops._torch.op import ALL_OPS
from helpers import ROOT

OPS = {op.overload: op for op in ALL_OPS}


class Sample(NamedTuple):
    """A call with sound arguments, and its meaning in plain PyTorch.

    Both functions take the same arguments, and return tensors. Work in place is returned too.
    """

    call: Callable
    oracle: Callable
    arguments: dict
    # The names of the arguments that have gradients.
    differentiable: tuple = ()

    def fresh_arguments(self):
        return {k: x.clone() if torch.is_tensor(x) else x for k, x in self.arguments.items()}

    def as_function(self):
        """One tensor from the differentiable arguments, and their values."""
        others = {k: x for k, x in self.arguments.items() if k != "out"}

        def function(*inputs):
            results = self.call(**others | dict(zip(self.differentiable, inputs, strict=True)))
            floats = [x for x in tree_leaves(results) if x is not None and x.is_floating_point()]
            return torch.cat([x.flatten() for x in floats])

        return function, tuple(self.arguments[name].clone() for name in self.differentiable)


def _imported(path):
    """Some versions of Dynamo import the module of each function that they trace."""
    spec = importlib.util.spec_from_file_location(f"_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def all_samples():
    found = {}
    with torch.random.fork_rng(devices=[]):
        for path in sorted(ROOT.glob("tests/ops/*/*_samples.py")):
            torch.manual_seed(0)
            found |= _imported(path).samples()
    return found


def copied(inputs):
    return tree_map_only(torch.Tensor, lambda x: x.detach().clone(), tuple(inputs))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, overload, types, inputs=(), keywords=None):
        if overload in OPS:
            self.calls.setdefault(OPS[overload].name, copied(inputs))
        return overload(*inputs, **keywords or {})


@functools.cache
def op_calls():
    """The first call of each op that the samples lead to, as its flat inputs."""
    with Recorder() as recorder:
        for sample in all_samples().values():
            sample.call(**sample.fresh_arguments())
            if sample.differentiable:
                function, inputs = sample.as_function()
                function(*(x.requires_grad_() for x in inputs)).sin().sum().backward()
        for op in ALL_OPS:
            if op.signature.written and op.name in recorder.calls:
                op.with_torch_writes(op.signature.unflatten(copied(recorder.calls[op.name])))
    return recorder.calls


def outcome(name, inputs):
    """An op's results, and its tensors afterwards."""
    inputs = copied(inputs)
    results = getattr(torch.ops.gatherops, name).default(*inputs)
    return [x for x in tree_leaves((results, inputs)) if torch.is_tensor(x)]
