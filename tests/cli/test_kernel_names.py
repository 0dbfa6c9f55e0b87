"""Listing, preferring and tracing the named kernels."""

import json
import re

import pytest
import torch

import gatherops
from gatherops import _C, _kernels
from gatherops.__main__ import main
from gatherops._cli.bench import command, measure, rope
from gatherops._cli.bench.case import Case
from helpers import run_python

KERNELS = _kernels.listed(_C.available_backends()[0])
PROGRAM = """
    import torch, gatherops
    from gatherops import sparse
    q = torch.randn(1, 1, 2, 8)
    gatherops.attention(q, q, q)
    gatherops.attention(q.double(), q.double(), q.double())
    gatherops.attention(q[:0], q[:0], q[:0])
    kmap = sparse.kernel_map(torch.zeros(1, 2, dtype=torch.int32), (3,), 1)
    x, w = torch.ones(1, 1, requires_grad=True), torch.ones(1, 1, 1, requires_grad=True)
    sparse.conv(x, w, kmap).backward()
"""


def test_the_trace_has_a_line_for_each_call_and_follows_the_preference():
    settings = {"GATHEROPS_KERNELS": "flash_sm80, Attention_Prefill", "GATHEROPS_SIMD": "baseline"}
    trace = run_python(code=PROGRAM, GATHEROPS_TRACE="1", **settings).stderr
    conv = "conv_simd threads=1 block_rows=1 block_columns=1"
    assert re.findall(r"^gatherops: (\S+) on (?:sse2|neon): (.*)", trace, re.MULTILINE) == [
        ("attention", "attention_prefill threads=1"),
        ("attention", "attention_reference"),
        ("attention", "no kernel"),
        ("kernel_map", "map_merge"),
        ("sparse.conv", conv),
        ("sparse.conv_backward", f"{conv}; weight_gradient_simd threads=1 block_rows=4096"),
    ]
    assert "gatherops" not in run_python(code=PROGRAM, GATHEROPS_TRACE="0").stderr


@pytest.mark.slow
def test_an_unknown_name_is_repeated_with_the_known_ones():
    message = f"known kernels ({', '.join(kernel.name for kernel in KERNELS)}), got 'flash'"
    for arguments, status in [(["-c", "if 1:" + PROGRAM], 1), (["-m", "gatherops", "info"], 2)]:
        process = run_python(*arguments, status=status, GATHEROPS_KERNELS="rope_simd,flash")
        assert f"GATHEROPS_KERNELS must name {message}" in process.stderr


def test_info_lists_every_kernel(capsys):
    assert main(["info"]) == 0
    lines = [line.split()[:3] for line in capsys.readouterr().out.splitlines()]
    assert all([kernel.name, kernel.call, kernel.device] in lines for kernel in KERNELS)


def test_a_preferred_kernel_runs_even_where_it_is_not_the_default():
    q = torch.randn(1, 1, 2, 8)

    def attend():
        return gatherops.attention(q, q, q)

    def chosen(name):
        return _kernels.chosen_and_applicable(lambda: _kernels.preferring(name, attend))[0]

    assert chosen("attention_reference") == {"attention_reference"}
    assert chosen("flash_sm80") == _kernels.chosen_and_applicable(attend)[0]


def test_check_fails_if_a_kernel_is_never_reached(monkeypatch, capsys):
    reached = {kernel.name for kernel in KERNELS} - {"attention_mixed"}
    monkeypatch.setattr(_C, "run_conformance_case", lambda *_: [("avx2", 0.0, "", reached)])
    assert main(["check", "--device", "cpu"]) == 1
    assert "no case reached attention_mixed\n" in capsys.readouterr().out


def test_bench_times_kernels_side_by_side(monkeypatch, tmp_path, capsys):
    ran = {}

    def median_seconds(calls, _):
        ran.update({name: _kernels.chosen_and_applicable(call)[0] for name, call in calls.items()})
        return dict.fromkeys(calls, 1.0)

    case = Case("in place", lambda: rope.build(3, "float32"))
    monkeypatch.setattr(command, "all_cases", lambda *_: [case])
    monkeypatch.setattr(measure, "keep_freed_memory", lambda: True)
    monkeypatch.setattr(measure, "measure_limits", lambda _: measure.Limits(1e9, 1e9))
    monkeypatch.setattr(measure, "median_seconds", median_seconds)
    options = ["--peers", "--json", str(tmp_path / "out.json")]
    assert main(["bench", *options, "--kernels", "all", "rope_reference", "flash_sm80"]) == 0
    assert ran == {
        "gatherops": {"rope_simd"},
        "rope_simd": {"rope_simd"},
        "rope_reference": {"rope_reference"},
    }
    assert json.loads((tmp_path / "out.json").read_text())["cases"][0]["peers"] == []
    assert "flash_sm80 applies to no chosen case" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["bench", "--kernels", "flash"])
    assert "argument --kernels: must name known kernels" in capsys.readouterr().err
