"""`python -m gatherops run`: starts a program whose every Python process has the drop-ins."""

import argparse
import importlib.util
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

import torch

from gatherops import _C
from gatherops._running import session
from gatherops.compat import _install

# The first and the last release whose calls mean what the drop-in's do.
_SAME_INTERFACE = {
    "MinkowskiEngine": ((0, 5), (0, 5)),
    "flash_attn": ((2, 7), (2, 8)),
    "spconv": ((2, 2), (2, 3)),
}


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument(
        "--without",
        action="append",
        default=[],
        choices=_install.NAMES,
        metavar="NAME",
        help="leave this extension as it is installed; may be repeated",
    )
    parser.add_argument(
        "--torchsparse",
        choices=_install.TORCHSPARSE_VERSIONS,
        metavar="VERSION",
        help="the TorchSparse that the program is written for: %(choices)s; "
        "by default, the installed one",
    )
    parser.add_argument(
        "--no-patch",
        dest="patch",
        action="store_false",
        help="do not patch the layers of the models that the program makes",
    )
    parser.add_argument(
        "--no-cuda-on-cpu",
        dest="cuda_on_cpu",
        action="store_false",
        help="where there is no GPU, let a request for CUDA fail",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        help="a script, a shell launcher or a command such as torchrun, and its arguments",
    )
    parser.set_defaults(run=lambda options: _run(parser, options))


def _reasons_to_yield(names: list[str]) -> dict[str, str]:
    """Why an installed library that imports must stay in place, for each that must."""
    if torch.cuda.is_available() and (refusal := _C.cuda_refusal()):
        return dict.fromkeys(names, f"gatherops cannot use this GPU ({refusal})")
    reasons = {}
    for name, (first, last) in _SAME_INTERFACE.items():
        if (version := _install.installed_version(name)) and not first <= version <= last:
            reasons[name] = f"its version {'.'.join(map(str, version))} has another interface"
    return reasons


def _interpreter_of(file: Path) -> list[str]:
    """What starts a file: this Python, what its first line names, or nothing for a binary."""
    if file.suffix == ".py" or not file.is_file():
        return [sys.executable]
    with file.open("rb") as opened:
        first_line = opened.readline(256)
    if first_line.startswith(b"#!") and b"python" not in first_line:
        return os.fsdecode(first_line[2:]).strip().split(maxsplit=1)
    if first_line.startswith(b"\x7fELF"):
        return []
    return ["bash"] if file.suffix == ".sh" else [sys.executable]


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> NoReturn:
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        parser.error("name a script, or a module after -m")
    # A launcher's `python` and `torchrun` must be those that have gatherops.
    search_path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if options.is_module:
        command = [sys.executable, "-m", *program]
    elif Path(program[0]).exists():
        start = _interpreter_of(Path(program[0]))
        command = [*start, *program] if start else [str(Path(program[0]).absolute()), *program[1:]]
    elif found := shutil.which(program[0], path=search_path):
        command = [found, *program[1:]]
    else:
        parser.error(f"there is no script or command {program[0]!r}")

    names = [name for name in _install.NAMES if name not in options.without]
    torchsparse = _install.torchsparse_version(options.torchsparse)
    torchsparse = torchsparse if torchsparse in _install.TORCHSPARSE_VERSIONS else None
    settings = session.Settings(
        drop_ins=names,
        yields=_reasons_to_yield(names),
        torchsparse=torchsparse,
        patch=options.patch,
        cuda_on_cpu=options.cuda_on_cpu,
        folder=tempfile.mkdtemp(prefix="gatherops-run-"),
    )
    hooks = importlib.util.find_spec("_gatherops_run")
    assert hooks is not None
    paths = [str(Path(str(hooks.origin)).with_name("site")), os.environ.get("PYTHONPATH")]
    variables = {
        session.VARIABLE: json.dumps(settings),
        _install.TORCHSPARSE_SETTING: torchsparse or "",
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    if command[0] != sys.executable:
        variables["PATH"] = search_path
    # The supervisor takes this process's place, which gives back torch's memory.
    supervisor = [sys.executable, "-S", str(Path(__file__).with_name("supervise.py"))]
    os.execve(sys.executable, [*supervisor, settings["folder"], *command], os.environ | variables)
