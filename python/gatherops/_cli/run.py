"""`python -m gatherops run`: starts a program whose every Python process has the drop-ins."""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

import torch

from gatherops import _C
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
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        help="a script, or a command such as torchrun, and its arguments",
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


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> NoReturn:
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        parser.error("name a script, or a module after -m")
    if options.is_module or Path(program[0]).exists():
        command = [sys.executable, *["-m"] * options.is_module, *program]
    elif found := shutil.which(program[0], path=str(Path(sys.executable).parent)) or shutil.which(
        program[0]
    ):
        command = [found, *program[1:]]
    else:
        parser.error(f"there is no script or command {program[0]!r}")

    names = [name for name in _install.NAMES if name not in options.without]
    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    torchsparse = _install.torchsparse_version(options.torchsparse)
    settings = {
        "_GATHEROPS_DROP_INS": " ".join(names),
        "_GATHEROPS_YIELDS": json.dumps(_reasons_to_yield(names)),
        _install.TORCHSPARSE_SETTING: (
            torchsparse if torchsparse in _install.TORCHSPARSE_VERSIONS else ""
        ),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    # The program takes this process's place, and with it its signals and its exit status.
    os.execve(command[0], command, os.environ | settings)
