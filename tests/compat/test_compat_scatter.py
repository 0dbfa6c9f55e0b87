"""The torch_scatter drop-in, against a loop over its elements."""

import functools
import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from gatherops.compat import _mx_driving as mx_driving
from gatherops.compat import _torch_scatter as torch_scatter
from helpers import counted_ops

REDUCTIONS = {
    "sum": sum,
    "mul": math.prod,
    "min": min,
    "max": max,
    "mean": lambda x: sum(x) / len(x),
}


def by_loop(src, index, dim, size, how):
    """`min` and `max` give the first of a tie, so that alone gets the gradient."""
    shape = [size if axis == dim else n for axis, n in enumerate(src.shape)]
    out, places = src.new_full(shape, float(how == "mul")), torch.full(shape, src.shape[dim])
    members = {}
    for place in itertools.product(*map(range, src.shape)):
        members.setdefault((*place[:dim], int(index[place]), *place[dim + 1 :]), []).append(place)
    for target, group in members.items():
        out[target] = REDUCTIONS[how]([src[place] for place in group])
        places[target] = next((p[dim] for p in group if src[p] == out[target]), -1)
    return out, places


@given(st.data(), st.sampled_from(list(REDUCTIONS)), st.booleans())
def test_any_axis_and_any_index(data, how, is_vector):
    shape = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    dim = data.draw(st.integers(0, len(shape) - 1))
    torch.manual_seed(data.draw(st.integers(0, 99)))
    src = torch.randint(1, 4, shape).double().neg().requires_grad_()
    index = torch.randint(3, shape[dim : dim + 1] if is_vector else shape)
    full = index.view(-1, *[1] * (len(shape) - dim - 1)).expand(shape) if is_vector else index
    expected, places = by_loop(src, full, dim, 4, how)
    with counted_ops() as calls:
        found = torch_scatter.scatter(src, index, dim - len(shape), None, 4, how)
    assert calls["gatherops::sparse_scatter"] >= (is_vector and how != "mul")
    grad = torch.randn_like(expected)
    assert_close(*([x, *torch.autograd.grad(x, src, grad)] for x in (found, expected)))
    integers = torch_scatter.scatter(src.long(), index, dim, None, 4, how)
    assert integers.equal(expected.floor().long())
    if how in ("min", "max"):
        assert getattr(torch_scatter, f"scatter_{how}")(src, index, dim, None, 4)[1].equal(places)


@pytest.mark.parametrize("how", ["sum", "mean", "min", "max"])
def test_segments_leave_out_what_lies_beyond_their_offsets(how):
    src, indptr, index = (
        torch.randn(7, 3),
        torch.tensor([1, 3, 3, 6]),
        torch.tensor([0, 0, 2, 2, 2]),
    )
    expected, _ = by_loop(src[1:6], index[:, None].expand(5, 3), 0, 3, how)
    assert_close(torch_scatter.segment_csr(src, indptr, torch.ones(3, 3), how), expected)
    assert_close(torch_scatter.segment_coo(src[1:6], index, reduce=how), expected)
    assert torch_scatter.gather_coo(expected, index).equal(expected[index])
    spread = torch_scatter.gather_csr(expected, indptr, src.clone())
    assert spread.equal(torch.cat([src[:1], expected[index], src[6:]]))
    assert torch_scatter.segment_csr(src[:0], indptr[:0], reduce=how).shape == (0, 3)


def test_out_takes_part_and_is_returned():
    src, index = torch.tensor([1.0, 5, 2]), torch.tensor([0, 0, 1])
    for how, expected in {
        "sum": [9, 5, 3],
        "mean": [4.5, 5, 3],
        "mul": [15, 6, 3],
        "min": [1, 2, 3],
    }.items():
        out = torch.full([3], 3.0)
        assert torch_scatter.scatter(src, index, 0, out, reduce=how) is out
        assert out.tolist() == expected
    values, places = mx_driving.scatter_max(src, index.int(), torch.full([3], 3.0))
    assert (values.tolist(), places.tolist()) == ([5, 3, 3], [1, 3, 3])


@pytest.mark.parametrize("index", [-1, 2])
def test_an_index_outside_the_result_is_refused(index):
    with pytest.raises(ValueError, match="rows"):
        torch_scatter.scatter_sum(torch.ones(1, 2), torch.tensor([index]), 0, dim_size=2)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp", "std"])
def test_composites(name):
    src, index = (torch.randn(6, 3).double() + 900).requires_grad_(), torch.arange(6) // 3
    found = getattr(torch_scatter, f"scatter_{name}")(src, index, 0)
    expected = getattr(torch, name)(src.view(2, 3, 3), 1).view(-1, 3)
    grad = torch.randn_like(expected)
    assert_close(
        *([x, *torch.autograd.grad(x, src, grad)] for x in (found, expected)), atol=1e-5, rtol=1e-5
    )


def test_it_compiles_and_scripts():
    src, index = torch.randn(6, 3, requires_grad=True), torch.arange(6) // 2
    call = functools.partial(torch_scatter.scatter_max, dim=0, dim_size=4)
    assert_close(
        torch.compile(call, backend="aot_eager", fullgraph=True)(src, index), call(src, index)
    )
    if torch.__version__ < "2.9":  # Later versions deprecate TorchScript.
        assert_close(
            torch.jit.script(torch_scatter.scatter_max)(src, index, 0, None, 4), call(src, index)
        )
