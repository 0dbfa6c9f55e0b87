"""Whatever is done to its arguments, a call gives the right answer or a clear error."""

import math
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from helpers import laid_out, run_python
from samples import all_samples

SAMPLES = all_samples()
every_sample = pytest.mark.parametrize("name", SAMPLES)
INTEGERS = (0, -1, 2, 2**40, 2**62 - 1, -(2**62) + 1, 2**63, 2**70)
STRANGERS = (None, "text", 1.5, math.nan, math.inf, -0.5, (), [[1]])


def with_element(tensor, place, value):
    limits = torch.iinfo(tensor.dtype)
    changed = tensor.contiguous().clone()
    changed.view(-1)[place] = min(max(value, limits.min), limits.max)
    return changed


def corrupt_tensors(x):
    yield from (None, 3, [1.0], x.numpy(), x.to("meta"), x.to_sparse(), x[None], x[..., None], x[0])
    yield from (x.flatten()[0], x.flatten(), x[(None,) * 8], x.transpose(0, -1))
    for axis in range(x.dim()):
        first = x.narrow(axis, 0, 1)
        yield from (x.narrow(axis, 0, 0), first, first.expand_as(x), torch.cat([x, first], axis))
    yield x.new_empty((0, *x.shape[1:-1], 2**50))
    kinds = (torch.float64, torch.float16, torch.bfloat16, torch.float32, torch.complex64)
    yield from map(x.to, (*kinds, torch.int64, torch.int32, torch.uint8, torch.bool))
    yield laid_out(x, "reversed axes")
    yield torch.stack([x, x], dim=-1)[..., 0]
    if x.dtype in (torch.int32, torch.int64):
        for value in (-1, -2, 0, 99, 2**31, 2**32 + 1, 2**63, -(2**63)):
            yield from (with_element(x, place, value) for place in (0, 1, -1))
    elif x.is_floating_point():
        yield torch._neg_view(-x)


def corrupt_values(value):
    if torch.is_tensor(value):
        yield from corrupt_tensors(value)
        return
    yield from (*INTEGERS, *STRANGERS)
    if isinstance(value, (list, tuple)):
        yield from (value[1:], [*value, value[0]])
        yield from ([first, *value[1:]] for first in corrupt_values(value[0]))


def changes_to(arguments):
    """Each is (argument, number of its corrupt value), or (argument, the one that it aliases)."""
    tensors = [key for key, value in arguments.items() if torch.is_tensor(value)]
    aliases = [(key, other) for key in tensors for other in tensors if key != other]
    corrupt = [(key, n) for key, x in arguments.items() for n, _ in enumerate(corrupt_values(x))]
    return aliases + corrupt


def apply(changes, arguments):
    fresh = {key: x.clone() if torch.is_tensor(x) else x for key, x in arguments.items()}
    return fresh | {
        key: fresh[how] if isinstance(how, str) else list(corrupt_values(fresh[key]))[how]
        for key, how in changes
    }


def has_values(x):
    return torch.is_tensor(x) and x.is_cpu and x.layout == torch.strided


def exact_copy(x):
    if not has_values(x):
        return x
    return (x.double() if x.is_floating_point() else x).clone(memory_format=torch.contiguous_format)


def as_list(results):
    return [x for x in ([results] if torch.is_tensor(results) else results) if x is not None]


def is_clear(error):
    """torch itself explains a request that is too large, and a meta tensor's lack of data."""
    if isinstance(error, MemoryError) or re.search("allocate|overflow|meta", str(error)):
        return True
    return type(error) is not RuntimeError and re.match(r"[\w.]+: \S+ \w+", str(error))


def check(name, changes):
    """Returns whether the call was accepted."""
    call, oracle, sound, _ = SAMPLES[name]
    arguments = apply(changes, sound)
    before = {key: exact_copy(x) for key, x in arguments.items()}
    try:
        results = as_list(call(**arguments))
    except (TypeError, ValueError, NotImplementedError, MemoryError, RuntimeError) as error:
        if not is_clear(error):
            raise
        for key, x in arguments.items():
            assert not has_values(x) or torch.equal(exact_copy(x), before[key]), f"wrote to {key}"
        return False

    tensors = [x for x in arguments.values() if torch.is_tensor(x)]
    # With nothing to compute or nothing to compute from, the formulas' reshapes are ambiguous.
    if any(x.is_meta or x.numel() == 0 for x in (*results, *tensors)):
        return True
    narrow = any(x.dtype in (torch.float16, torch.bfloat16) for x in tensors)
    tolerance = 0.03 if narrow else 1e-4
    for actual, expected in zip(results, as_list(oracle(**before)), strict=True):
        assert_close(actual.double(), expected.double(), rtol=tolerance, atol=tolerance)
    return True


@every_sample
def test_one_corrupt_argument(name):
    assert check(name, [])
    accepted, failures = [], []
    for change in changes_to(SAMPLES[name].arguments):
        try:
            accepted.append(check(name, [change]))
        except Exception as error:
            corrupt = apply([change], SAMPLES[name].arguments)[change[0]]
            shown = (corrupt.dtype, corrupt.shape) if hasattr(corrupt, "shape") else corrupt
            failures.append(f"{change} = {shown}: {error!r:.150}")
    assert not failures, "\n".join(failures)
    assert 0 < sum(accepted) < len(accepted)


@every_sample
def test_several_corrupt_arguments(name):
    change = st.sampled_from(changes_to(SAMPLES[name].arguments))

    @settings(max_examples=40)
    @given(st.lists(change, min_size=2, max_size=3))
    def run(changes):
        check(name, changes)

    run()


def test_an_empty_tensor_with_a_huge_axis_costs_nothing():
    program = """
        import signal, torch, gatherops
        from gatherops import sparse

        signal.alarm(60)
        huge, empty, slot = 2**50, torch.empty, torch.tensor([0])
        key = torch.ones(1, 1, 1, 1, dtype=torch.float64)
        assert gatherops.attention(key.new_empty(1, 0, huge, 1), key, key).shape == (1, 0, huge, 1)
        assert len(gatherops.attention(*[empty(huge, 0, 1, 1)] * 3, return_lse=True)[1]) == huge
        gatherops.write_kv_cache(*[empty(1, huge, 0)] * 2, *[empty(1, 1, huge, 0)] * 2, slot)
        assert len(gatherops.rope(empty(huge, 0, 2), None, slot, empty(1, 2))[0]) == huge
        kmap = sparse.kernel_map(empty(0, 2).int(), (4,), 1)
        x, weight = empty(0, huge).requires_grad_(), empty(1, huge, 0).requires_grad_()
        for y in (sparse.max_pool(x, kmap), sparse.avg_pool(x, kmap), sparse.conv(x, weight, kmap)):
            y.backward(y)
        assert (x.grad.shape, weight.grad.shape) == (x.shape, weight.shape)
    """
    run_python(code=program)
