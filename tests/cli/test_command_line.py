import contextlib
import importlib.metadata
import json
import re
import sys

import pytest
import torch
from benchmarks import __main__ as benchmarks

import gatherops
from gatherops import _C
from gatherops.__main__ import main
from gatherops._cli.bench import command, measure
from gatherops._cli.bench.case import Case, Contender, Work
from helpers import ROOT, assert_same_bits, counted_ops, run_python


def test_import_brings_no_optional_package():
    program = """
        import sys, torch
        before = set(sys.modules)
        import gatherops
        print(*(set(sys.modules) - before))
    """
    added = run_python(code=program).stdout.split()
    packages = {name.partition(".")[0] for name in added} - sys.stdlib_module_names
    assert packages <= {"gatherops", "torch", "wrapt"}
    assert "torch._dynamo" not in added


def test_info_shows_the_fastest_back_end():
    output = run_python("-m", "gatherops", "info", GATHEROPS_SIMD="").stdout
    assert f"back end   {_C.available_backends()[0]}\n" in output


@pytest.mark.slow
def test_gatherops_simd_forces_a_back_end():
    baseline = _C.available_backends()[-2]
    output = run_python("-m", "gatherops", "info", GATHEROPS_SIMD=baseline.upper()).stdout
    assert f"back end   {baseline}\n" in output


@pytest.mark.slow
def test_an_unknown_gatherops_simd_lists_the_choices():
    process = run_python("-m", "gatherops", "info", status=2, GATHEROPS_SIMD="mmx")
    assert "GATHEROPS_SIMD must name a back end" in process.stderr
    assert "reference), got 'mmx'" in process.stderr


def test_check_covers_every_back_end_and_kernel(capsys):
    # The C++ tests run all the cases.
    assert main(["check", "--every", "7"]) == 0
    output = capsys.readouterr().out
    assert "no case reached" not in output
    lines = [line.split()[:2] for line in output.splitlines()]
    for suite, _, _, only_for_gpus in _C.conformance_suites():
        assert all(([suite, x] in lines) != only_for_gpus for x in _C.available_backends())


@pytest.mark.slow
def test_a_case_that_never_ends_fails_the_check():
    program = (
        "import threading; from gatherops import __main__; from gatherops._cli import check;"
        "check._run_case = lambda *_: threading.Event().wait();"
        "__main__.main(['check', '--operator', 'rope', '--time-limit', '0.1'])"
    )
    process = run_python("-c", program, status=1)
    assert "Timeout (0:00:00.1" in process.stderr


def test_check_takes_one_operator(capsys):
    assert main(["check", "--operator", "rope"]) == 0
    first_words = {line.split()[0] for line in capsys.readouterr().out.splitlines()[:-1]}
    assert {"rope", "rope_table", "rope_simd"} <= first_words
    assert all(word.startswith("rope") for word in first_words)


def test_a_benchmark_that_is_cut_short_keeps_its_results(monkeypatch, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    cases = [
        Case("first", lambda: Work(lambda: [torch.ones(3)], [], 1, 1)),
        Case("next", interrupt),
    ]
    monkeypatch.setattr(command, "all_cases", lambda *_: cases)
    monkeypatch.setattr(measure, "keep_freed_memory", lambda: True)
    monkeypatch.setattr(measure, "measure_limits", lambda _: measure.Limits(1e9, 1e9))
    with contextlib.suppress(KeyboardInterrupt):
        main(["bench", "--rounds", "1", "--json", str(tmp_path / "out.json")])
    assert [x["name"] for x in json.loads((tmp_path / "out.json").read_text())["cases"]] == [
        "first"
    ]


def test_check_fails_when_a_case_does(monkeypatch, capsys):
    monkeypatch.setattr(_C, "run_conformance_case", lambda *_: [("avx2", 0.0, "planted", set())])
    assert main(["check"]) == 1
    assert "deform_attn: planted" in capsys.readouterr().out


@pytest.mark.slow
def test_bench_prints_a_table_and_writes_json(tmp_path):
    options = ["--rounds", "1", "--memory", "--json", tmp_path / "out.json"]
    peers = ["bfloat16", "transformers", "grid_sample"]
    process = run_python(
        "-m", "gatherops", "bench", "d-fine", "rf-detr-24", *options, "--peers", *peers
    )
    assert "[4/4] deform_attn/rf-detr-24/training: timing" in process.stderr
    assert "| deform_attn/d-fine/forward " in process.stdout
    figures = json.loads((tmp_path / "out.json").read_text())
    assert figures["machine"]["flops_per_second"] > 0
    assert [list(case["seconds"]) for case in figures["cases"]] == [["gatherops", *peers]] * 4


def test_bench_leaves_out_missing_broken_and_wrong_peers(monkeypatch, capsys):
    def right():
        return [torch.ones(3)]

    contenders = [
        Contender("absent", lambda: right, requires=("no_such_package",)),
        Contender("broken", lambda: 1 / 0),
        Contender("wrong", lambda: lambda: [torch.tensor([1.0, 1.0, torch.nan])]),
        Contender("right", lambda: right),
    ]
    monkeypatch.setattr(
        command, "all_cases", lambda *_: [Case("toy", lambda: Work(right, contenders, 1, 1))]
    )
    monkeypatch.setattr(measure, "keep_freed_memory", lambda: True)
    monkeypatch.setattr(measure, "measure_limits", lambda _: measure.Limits(1e9, 1e9))
    assert main(["bench", "--rounds", "1"]) == 1
    output = capsys.readouterr().out
    assert "skipped absent: no_such_package not installed" in output
    assert "skipped broken: ZeroDivisionError" in output
    assert "wrong DISAGREES on toy" in output
    assert "| roofline | right |\n" in output


def test_bench_charts_the_fastest_true_peer(monkeypatch, tmp_path):
    def ones():
        return [torch.ones(3)]

    contenders = [
        Contender("slow", lambda: ones),
        Contender("quick", lambda: ones, by_default=False),
        Contender("variant", lambda: ones, ours=True),
        Contender("yardstick", lambda: ones, tolerance=None),
    ]
    seconds = {"gatherops": 2, "slow": 9, "quick": 5, "variant": 1, "yardstick": 1, "1 thread": 3}
    case = Case("toy", lambda: Work(ones, contenders, 1, 1), by_default=False)
    monkeypatch.setattr(command, "all_cases", lambda *_: [case])
    monkeypatch.setattr(measure, "keep_freed_memory", lambda: True)
    monkeypatch.setattr(measure, "measure_limits", lambda _: measure.Limits(1e9, 1e9))
    monkeypatch.setattr(measure, "median_seconds", lambda calls, _: {n: seconds[n] for n in calls})
    assert main(["bench"]) == 2
    assert main(["bench", "--all", "--peers", "all", "--chart", str(tmp_path / "chart.svg")]) == 0
    assert "2.5\N{MULTIPLICATION SIGN} quick" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize("name", ["prompt-4/float32", "decode-1x4/float32"])
def test_a_patched_models_benchmark_agrees_with_stock_call_after_call(name):
    (case,) = (case for case in benchmarks.all_cases() if case.name == f"model/smollm2/{name}")
    work = case.build()
    with counted_ops() as counts:
        first = work.ours()
    assert counts["gatherops::attention"] == 30
    assert_same_bits(work.ours(), first)
    torch.testing.assert_close(work.contenders[0].prepare()(), first, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "arguments", [["--rounds", "0"], ["--threads", "two"], ["--json", "/no/such/folder/out.json"]]
)
def test_bench_refuses_bad_options_before_it_starts(arguments, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *arguments])
    assert f"argument {arguments[0]}: must be" in capsys.readouterr().err


def test_bench_says_when_nothing_matches(capsys):
    assert main(["bench", "nonsense"]) == 2
    assert "no case matches nonsense" in capsys.readouterr().err


def test_the_read_probe_reads_everything(backend):
    assert _C.probe_read(torch.ones(100_003)) == 100_003


def test_cmake_pip_info_and_the_changelog_share_one_version(capsys):
    version = gatherops.__version__
    assert main(["info"]) == 0
    assert f"gatherops  {version}\n" in capsys.readouterr().out
    assert importlib.metadata.version("gatherops") == version
    assert f'"{version}"' in (ROOT / "include" / "gatherops" / "version.h").read_text()
    assert re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == version


def test_run_imports_no_other_command():
    program = """
        import contextlib, sys
        from gatherops.__main__ import main
        with contextlib.suppress(SystemExit):
            main(["run", "--help"])
        print(*(name for name in sys.modules if name.startswith("gatherops._cli.")))
    """
    assert run_python(code=program).stdout.splitlines()[-1] == "gatherops._cli.run"


def test_a_checkouts_benchmarks_add_other_runtimes():
    def peers(cases):
        (case,) = (case for case in cases if case.name == "rope/1-tokens/float32")
        return {contender.name for contender in case.build().contenders}

    assert peers(benchmarks.all_cases()) - peers(command.all_cases()) == {"onnxruntime", "openvino"}
