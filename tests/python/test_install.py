"""Installs the committed tree in each way that a user might, into clean environments."""

import re
import subprocess
import sys

import pytest

from support import ROOT, snippets

pytestmark = pytest.mark.install
OLDEST_TORCH = "torch==2.10.*"


def run(*command, cwd):
    process = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def new_environment(folder, *requirements):
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    python = folder / "venv" / "bin" / "python"
    run(python, "-m", "pip", "install", "--quiet", *requirements, cwd=folder)
    return python


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The sdist, and a wheel with the default settings that was built from it."""
    folder = tmp_path_factory.mktemp("release")
    run("git", "clone", "--quiet", ROOT, "source", cwd=folder)
    run(new_environment(folder, "build"), "-m", "build", "source", "--outdir", "dist", cwd=folder)
    return folder / "dist"


@pytest.mark.parametrize("how", ["wheel", "wheel with the oldest torch", "sdist", "git"])
def test_it_installs_and_works(how, request, tmp_path):
    if how == "git":
        requirements = [f"git+{ROOT.as_uri()}"]
    else:
        requirements = [
            *request.getfixturevalue("dist").glob("*.gz" if how == "sdist" else "*.whl")
        ]
    if "oldest" in how:
        requirements.append(OLDEST_TORCH)
    # The wheel has shown that CUDA builds. These show that it is not needed.
    options = [] if "wheel" in how else ["-Ccmake.define.GATHEROPS_CUDA=OFF"]
    python = new_environment(tmp_path, *options, *requirements)

    assert str(tmp_path) in run(python, "-c", "import gatherops; print(gatherops)", cwd=tmp_path)
    info = run(python, "-m", "gatherops", "info", cwd=tmp_path)
    assert ("torch      2.10." in info) == ("oldest" in how)
    assert re.search(
        r"\n\d+ passed, 0 failed", run(python, "-m", "gatherops", "check", cwd=tmp_path)
    )
    for page in (
        "README.md",
        *(f"docs/{n}.md" for n in ("deform_attn", "sparse", "attention", "rope")),
    ):
        program = "\n".join(snippets(ROOT / page, "python"))
        assert program
        run(python, "-c", program, cwd=tmp_path)
    run("rm", "-r", "venv", cwd=tmp_path)  # Each is several GB.
