"""Helpers that every operator's tests share."""

import contextlib
import os
import re
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
# older_torch.py lists what the others cannot do.
NEW_TORCH = torch.__version__ >= "2.10"
LAYOUTS = ("contiguous", "sliced", "reversed axes")


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def assert_accurate(actual, exact, plain, times=8):
    """The accuracy guarantee: one output ulp, plus 8 times the float32 formula's largest error."""
    info = torch.finfo(actual.dtype)
    ulp = info.eps * exact.abs().clamp(min=info.smallest_normal).log2().floor().exp2()
    allowed = ulp + times * (plain.double() - exact).abs().max()
    excess = ((actual.double() - exact).abs() / allowed).max()
    assert actual.shape == exact.shape
    assert excess <= 1, f"the error is {excess:.2f} times what is allowed"


def assert_same_bits(first, second):
    for a, b in zip(first, second, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def laid_out(tensor, layout):
    """The same values with other strides, and NaN in any gaps."""
    if layout == "sliced":
        wide = tensor.new_full([size + 2 for size in tensor.shape], torch.nan)
        return wide[(slice(1, -1),) * tensor.dim()].copy_(tensor)
    if layout == "reversed axes":
        axes = list(reversed(range(tensor.dim())))
        return tensor.permute(axes).contiguous().permute(axes)
    return tensor


@contextlib.contextmanager
def counted_ops():
    """Yields a Counter that, after the block, holds how often each torch op ran."""
    counts = Counter()
    with torch.autograd.profiler.profile() as profile:
        yield counts
    # The raw events, as `function_events` takes longer than most models do.
    ends = Counter()
    for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
        # Autograd and autocast dispatch an op again from inside itself.
        key = event.name(), event.start_thread_id()
        if event.start_ns() >= ends[key]:
            counts[event.name()] += 1
            ends[key] = event.end_ns()


def sweep(values, quick):
    """Parameters of which `make test` runs the quick ones, and `make test-slow` the others."""
    return [x if x in quick else pytest.param(x, marks=pytest.mark.slow) for x in values]


def needs_torch(version, why):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"before torch {version}, {why}")


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), flags=re.DOTALL)


def run_python(*arguments, code=None, status=0, cwd=None, **environment):
    """Runs a fresh interpreter and returns it, finished with the given exit status."""
    program = ["-c", textwrap.dedent(code)] if code else []
    process = subprocess.run(
        [sys.executable, *program, *map(str, arguments)],
        env=os.environ | environment,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert process.returncode == status, process.stdout + process.stderr
    return process
