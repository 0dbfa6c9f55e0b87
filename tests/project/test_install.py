"""Installs the wheel of `make wheel` and the committed tree, each into a clean environment."""

import re
import subprocess
import sys

import pytest

from helpers import ROOT, snippets

pytestmark = pytest.mark.install
OLDEST_TORCH = "torch==2.5.*"


def run(*command, cwd):
    process = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def new_environment(folder, *requirements):
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    python = folder / "venv" / "bin" / "python"
    run(python, "-m", "pip", "install", "--quiet", *requirements, cwd=folder)
    return python


def sdist(folder):
    run("git", "clone", "--quiet", ROOT, "source", cwd=folder)
    run(sys.executable, "-m", "build", "source", "--sdist", "--outdir", "dist", cwd=folder)
    return next((folder / "dist").glob("*.gz"))


@pytest.mark.parametrize("how", ["wheel", "wheel with the oldest torch", "sdist", "git"])
def test_it_installs_and_works(how, tmp_path):
    if "wheel" in how:
        requirements = [next(ROOT.glob(f"dist/*-cp3{sys.version_info.minor}-manylinux*.whl"))]
    else:
        requirements = [sdist(tmp_path) if how == "sdist" else f"git+{ROOT.as_uri()}"]
    if "oldest" in how:
        requirements.append(OLDEST_TORCH)
    # The wheel has shown that CUDA builds. These show that it is not needed.
    options = [] if "wheel" in how else ["-Ccmake.define.GATHEROPS_CUDA=OFF"]
    python = new_environment(tmp_path, *options, *requirements)

    assert str(tmp_path) in run(python, "-c", "import gatherops; print(gatherops)", cwd=tmp_path)
    info = run(python, "-m", "gatherops", "info", cwd=tmp_path)
    assert ("torch      2.5." in info) == ("oldest" in how)
    assert ("built for sm_80, sm_90, sm_100, sm_120" in info) == ("wheel" in how)
    checked = run(python, "-m", "gatherops", "check", "--every", "5", cwd=tmp_path)
    assert re.search(r"\n\d+ passed, 0 failed", checked)
    run(python, "-c", "import gatherops; gatherops.onnx.library_path()", cwd=tmp_path)
    for page in (
        "README.md",
        *(f"docs/operators/{n}.md" for n in ("deform_attn", "sparse", "attention", "rope")),
    ):
        program = "\n".join(snippets(ROOT / page, "python"))
        assert program
        run(python, "-c", program, cwd=tmp_path)
    run("rm", "-r", "venv", cwd=tmp_path)  # Each is several GB.
