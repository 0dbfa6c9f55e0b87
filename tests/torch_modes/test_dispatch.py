"""Plain calls skip torch's dispatcher. Anything that needs it must still get it."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

import gatherops

TABLE = gatherops.rope_table(3, 8)
POSITIONS = torch.arange(3)


def rotate(q):
    return gatherops.rope(q, None, POSITIONS, TABLE)[0]


def rotate_in_place(q):
    return gatherops.rope_(q.clone(), None, POSITIONS, TABLE)[0]


@pytest.mark.parametrize("function", [rotate, rotate_in_place])
def test_tracers_and_transforms_see_the_op(function):
    first, second = both = torch.randn(2, 3, 2, 8)
    expected = rotate(second)
    assert torch.equal(make_fx(function)(first)(second), expected)
    assert torch.equal(make_fx(function, pre_dispatch=True)(first)(second), expected)
    assert torch.equal(function(torch._neg_view(-both)[1]), expected)


def test_functional_transforms():
    q = torch.randn(3, 2, 8)
    assert torch.equal(torch.func.functionalize(rotate)(q), rotate(q))


def test_subclasses_and_function_modes_see_the_op():
    seen = []

    class Subclass(torch.Tensor):
        pass

    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    q = torch.randn(3, 2, 8)
    assert type(rotate(q.as_subclass(Subclass))) is Subclass
    with Mode():
        rotate(q)
    assert torch.ops.gatherops.rope.default in seen
