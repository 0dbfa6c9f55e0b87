"""The manual's Python, commands and links. The installed-package test builds its C++."""

import multiprocessing
import re
import shlex
import subprocess

import pytest
import torch
from benchmarks import __main__ as benchmarks

import support_table
from gatherops.__main__ import main
from helpers import ROOT, snippets

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("page", [p for p in PAGES if snippets(p, "python")], ids=lambda p: p.name)
def test_its_python_runs(page):
    if page.name == "export.md" and torch.__version__ < "2.7":
        pytest.skip("gatherops.onnx.export needs torch 2.7")
    # Each page gets a process of its own, and all share one import of torch.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["torch"])
    strict = "import warnings; warnings.filterwarnings('error', 'patch')"
    program = "\n".join([strict, *snippets(page, "python")])
    process = processes.Process(target=exec, args=(program, {"__name__": "__main__"}))
    process.start()
    process.join(600)
    assert process.exitcode == 0


def test_its_commands_name_what_exists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").mkdir()
    torch.randn(99, 4).numpy().tofile("scan.bin")
    text = "".join(block for page in PAGES for block in snippets(page, "sh")).replace("\\\n", "")
    commands = [shlex.split(line, comments=True) for line in text.splitlines()]
    assert len(commands) > 10
    for words in commands:
        if words[:1] == ["make"]:
            subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
        elif words[:4] == ["python", "-m", "gatherops", "bench"]:
            assert main([*words[3:], "--list"]) == 0, words
        elif words[:3] == ["python", "-m", "benchmarks"]:
            assert benchmarks.main([*words[3:], "--list"]) == 0, words
        assert all((ROOT / word).exists() for word in words if word.startswith("examples/"))


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_its_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_messages_that_it_explains_exist():
    files = [
        x
        for folder in ("python", "src", "plugins")
        for x in (ROOT / folder).rglob("*")
        if x.suffix in (".py", ".cc")
    ]
    source = "".join(x.read_text() for x in files)
    for row in (ROOT / "docs" / "troubleshooting.md").read_text().splitlines():
        for words in re.findall("`(.*?)`", row.split("|")[1]) if row.startswith("|") else ():
            assert words in source


def test_its_table_of_calls_comes_from_the_code():
    rows = support_table.markdown().splitlines()
    (paged,) = (row for row in rows if "`paged_attention`" in row)
    assert paged.endswith(
        "| float16, bfloat16, float32, float64 | CPU, CUDA | none | torch.export |"
    )
    assert any("`sparse.conv`" in row and "`weight`" in row and "ONNX" in row for row in rows)
