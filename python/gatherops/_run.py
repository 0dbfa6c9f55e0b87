"""`python -m gatherops run`: starts a program whose every Python process has the drop-ins."""

import argparse
import importlib.metadata
import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

from gatherops.compat._install import NAMES


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument(
        "--without",
        action="append",
        default=[],
        choices=NAMES,
        metavar="NAME",
        help="leave this extension as it is installed; may be repeated",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        help="a script, or a command such as torchrun, and its arguments",
    )
    parser.set_defaults(run=lambda options: _run(parser, options))


def _has_newer_torchsparse() -> bool:
    installed = importlib.metadata.distributions(name="torchsparse")
    return any(x.version.split(".")[:2] >= ["2", "1"] for x in installed)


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

    names = [name for name in NAMES if name not in options.without]
    if "torchsparse" in names and _has_newer_torchsparse():
        names.remove("torchsparse")
        print(
            "gatherops: leaving torchsparse, as 2.1 is installed and ours is 1.4",
            file=sys.stderr,
            flush=True,
        )
    paths = [str(Path(__file__).with_name("_startup")), os.environ.get("PYTHONPATH")]
    settings = {
        "_GATHEROPS_DROP_INS": " ".join(names),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    # The program takes this process's place, and with it its signals and its exit status.
    os.execve(command[0], command, os.environ | settings)
