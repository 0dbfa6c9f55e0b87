"""Builds manylinux wheels with the CUDA kernels inside, with no container and no CUDA toolkit.

The compilers come from conda-forge, with the C library of manylinux_2_28.
"""

import argparse
import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DIST = ROOT / "dist"
WORK = ROOT / "build" / "wheel"
PLATFORM = "manylinux_2_28_x86_64"
# CUDA 12.8 is the first with sm_120, and like every 12.x it runs on drivers from 525 on.
CUDA = ["cuda-nvcc-impl=12.8", "cuda-version=12.8"]
TOOLS = ["gxx_linux-64=12", "sysroot_linux-64=2.28", "ccache", *CUDA]


async def _install_tools(prefix: Path) -> None:
    import rattler

    found = await rattler.solve(
        ["conda-forge"], TOOLS, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(found, prefix, show_progress=False)


def _environment(tools: Path) -> dict[str, str]:
    compiler = str(tools / "bin" / "x86_64-conda-linux-gnu-g++")
    ccache = str(tools / "bin" / "ccache")
    return os.environ | {
        # For each further version of Python, only the bindings compile again.
        "CMAKE_CXX_COMPILER_LAUNCHER": ccache,
        "CMAKE_CUDA_COMPILER_LAUNCHER": ccache,
        "CCACHE_DIR": str(WORK / "ccache"),
        "CUDAARCHS": "portable",
        "CXX": compiler,
        "CUDAHOSTCXX": compiler,
        "CUDACXX": str(tools / "bin" / "nvcc"),
        "CUDAToolkit_ROOT": str(tools / "targets" / "x86_64-linux"),
        "CUDAFLAGS": "-Xfatbin=-compress-all",
        # Older systems lack the C++ library that C++20 needs.
        "LDFLAGS": "-static-libstdc++ -static-libgcc",
    }


def _build(python: str, tools: Path, folder: str) -> None:
    defines = {
        "GATHEROPS_CUDA": "ON",
        "GATHEROPS_DOWNLOAD_DIR": ROOT / "build" / "downloads",
        "GATHEROPS_ONNXRUNTIME": "ON",
    }
    options = [f"-Ccmake.define.{name}={value}" for name, value in defines.items()]
    options += ["--no-deps", f"-Cbuild-dir={WORK / 'tree'}"]
    pip = [sys.executable, "-m", "pip", "--python", shutil.which(python) or python]
    subprocess.run(
        [*pip, "wheel", *options, "--wheel-dir", folder, str(ROOT)],
        check=True,
        env=_environment(tools),
    )


def main() -> None:
    """Write a wheel for each Python into dist/."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+", help="the interpreters, such as python3.10")
    pythons = parser.parse_args().pythons
    tools = WORK / "tools"
    if not (tools / ".installed").exists():
        asyncio.run(_install_tools(tools))
        (tools / ".installed").touch()
    with tempfile.TemporaryDirectory() as folder:
        for python in pythons:
            _build(python, tools, folder)
        repair = ["auditwheel", "repair", "--only-plat", "--plat", PLATFORM, "-w", str(DIST)]
        subprocess.run([sys.executable, "-m", *repair, *Path(folder).glob("*.whl")], check=True)


if __name__ == "__main__":
    main()
