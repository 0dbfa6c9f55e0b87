"""Runs clang-tidy on all the C++ and CUDA code, in the batches of a unity build.

Most of a file's time goes into its headers, so batches take a third of the time.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]
_FOLDERS = ("src", "bindings", "plugins", "tests", "examples")


def _as_cuda(words: list[str]) -> list[str]:
    """Clang's flags for the host's pass, which reads the kernels too, from nvcc's."""
    toolkit = Path(words[0]).resolve().parents[1]
    kept = [word for word in words if word.startswith(("-I", "-D"))]
    system = [words[i + 1] for i, word in enumerate(words) if word == "-isystem"]
    return [
        *("-xcuda", "-std=c++20", "--cuda-host-only", "-nocudalib", f"--cuda-path={toolkit}"),
        *("-Wno-unknown-cuda-version", "-U__CUDA_ARCH_LIST__", "-D__CUDA_ARCH_LIST__=900", *kept),
        *(f"-isystem{folder}" for folder in (*system, toolkit / "include/cccl")),
    ]


def _units(build: Path) -> dict[Path, list[str]]:
    """Each file to read, with its flags."""
    units = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source, words = Path(entry["file"]), shlex.split(entry["command"])
        flags = _as_cuda(words) if source.suffix == ".cu" else words[1 : words.index("-o")]
        if not _sources_in(source):
            continue
        if source.parent.name == "Unity":
            # By this name, the analyzer knows to follow the included files' functions.
            source = Path(shutil.copy(source, source.with_name(f"UnifiedSource_{source.name}")))
        units[source] = [*flags, "-DHWY_COMPILE_ONLY_STATIC"]
    return units


def _sources_in(unit: Path) -> list[Path]:
    """Those that are ours."""
    paths = [unit]
    if unit.parent.name == "Unity":
        lines = unit.read_text().splitlines()
        paths = [Path(x.split('"')[1]) for x in lines if x.startswith("#include")]
    return [x for x in paths if any(x.is_relative_to(_ROOT / folder) for folder in _FOLDERS)]


def _passes(unit: Path, flags: list[str]) -> bool:
    # A batch lies in the build folder, so it takes the settings of its first file.
    settings = next(x for x in _sources_in(unit)[0].parents if (x / ".clang-tidy").exists())
    command = ["clang-tidy", "--quiet", f"--config-file={settings}/.clang-tidy", unit, "--", *flags]
    outcome = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if outcome.returncode != 0:
        print(outcome.stdout + outcome.stderr, flush=True)
    return outcome.returncode == 0


def main() -> int:
    """Returns the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a unity build, with its compile_commands.json")
    parser.add_argument("patterns", nargs="*", help="only the batches with such a path")
    options = parser.parse_args()
    units = _units(options.build)
    read = {source for unit in units for source in _sources_in(unit)}
    has_cuda = any(source.suffix == ".cu" for source in read)
    others = {x for folder in _FOLDERS for x in (_ROOT / folder).rglob("*.c[cu]")} - read
    plain = ["-std=c++20", f"-I{_ROOT}/src", f"-I{_ROOT}/include", '-DGATHEROPS_WHY_NO_CUDA=""']
    if has_cuda:
        units |= dict.fromkeys(others, plain)
    else:
        print(f"Without the CUDA toolkit, clang-tidy leaves {len(others)} files out.")
    chosen = [
        (unit, flags)
        for unit, flags in units.items()
        if any(part in str(x) for x in _sources_in(unit) for part in options.patterns or [""])
    ]
    chosen.sort(key=lambda unit: -sum(x.stat().st_size for x in _sources_in(unit[0])))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return int(not all([*pool.map(lambda unit: _passes(*unit), chosen)]))


if __name__ == "__main__":
    sys.exit(main())
