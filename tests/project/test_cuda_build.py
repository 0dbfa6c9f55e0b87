"""What the build makes of a machine's CUDA toolkit and cards, and what it says."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import ROOT

CMAKE = shutil.which("cmake", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
NVCC = shutil.which("nvcc")
CUDA_12, CUDA_13 = "50;75;80;86;89;90", "75;80;86;90;100;103;120"


def cmake(*arguments, environment=None):
    process = subprocess.run([CMAKE, *arguments], capture_output=True, text=True, env=environment)
    return process.returncode, " ".join((process.stdout + process.stderr).split())


@pytest.mark.parametrize(
    ("asked", "known", "native", "chosen", "message"),
    [
        ("", CUDA_12, "", "80-real;90", None),
        ("", CUDA_13, "", "80-real;90;100-real;120-real", None),
        ("", CUDA_12, "89-real", "89-real", None),
        ("portable", CUDA_12, "89-real", "80-real;90", None),
        ("70;75-real;86;90a", CUDA_12, "", "86;90a", "75-real, as the kernels need sm_80"),
        ("90;120", CUDA_12, "", "90", "120, which this nvcc does not know"),
        ("native", CUDA_13, "75-real;86-real", "86-real", "need sm_80"),
        ("native", CUDA_13, "75-real", "", "need sm_80"),
        ("native", CUDA_12, "No CUDA devices found.-real", "80-real;90", "no card is in sight"),
        ("all", CUDA_13, "", "80;86;90;100;103;120", None),
        ("all-major", CUDA_13, "", "80;90;100;120", None),
    ],
)
def test_architectures(asked, known, native, chosen, message, tmp_path):
    (tmp_path / "choose.cmake").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        include("{ROOT}/cmake/CudaArchitectures.cmake")
        gatherops_choose_architectures(chosen "{asked}" "{known}" "{native}")
        message("[${{chosen}}]")
    """)
    _, output = cmake("-P", tmp_path / "choose.cmake")
    assert f"[{chosen}]" in output
    assert message in output if message else "Warning" not in output


def configure(folder, *options, **variables):
    """With no nvcc on PATH."""
    (folder / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        project(trial LANGUAGES CXX)
        include("{ROOT}/cmake/Cuda.cmake")
        message("CUDA ${{gatherops_has_cuda}}")
    """)
    environment = {"PATH": "/usr/bin:/bin", **variables}
    return cmake("-S", folder, "-B", folder / "build", *options, environment=environment)


@pytest.mark.slow
@pytest.mark.skipif(NVCC is None, reason="needs nvcc")
@pytest.mark.parametrize(
    ("variables", "outcome"),
    [
        ({}, "CUDA TRUE"),
        ({"CUDAARCHS": "native"}, "CUDA TRUE"),
        ({"CUDAARCHS": "60;80"}, "for 80 "),
        ({"CUDAARCHS": "75"}, "FOR THE CPU ONLY, because no architecture in CUDAARCHS (75)"),
    ],
)
def test_a_toolkit_under_cuda_home_is_used(variables, outcome, tmp_path):
    home = Path(NVCC).resolve().parents[1]
    status, output = configure(tmp_path, CUDA_HOME=str(home), **variables)
    assert (status, outcome in output) == (0, True), output


@pytest.mark.parametrize(("choice", "status"), [("AUTO", 0), ("ON", 1)])
def test_a_toolkit_that_does_not_work_is_named(choice, status, tmp_path):
    nvcc = tmp_path / "toolkit" / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.symlink_to("/bin/false")
    result = configure(tmp_path, f"-DGATHEROPS_CUDA={choice}", CUDA_HOME=str(nvcc.parents[1]))
    assert result[0] == status
    assert f"because {nvcc} could not compile a test program" in result[1]
