"""`python -m gatherops info | check | bench | run`."""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence

from gatherops import _C

# Each command's module in `_cli`, and what it does.
_COMMANDS = {
    "info": ("info", "show what is built and chosen, and list the kernels"),
    "check": ("check", "test every kernel against the reference"),
    "bench": ("bench.command", "time the operators beside installed peers"),
    "run": ("run", "run a program on the drop-ins, unedited"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    parser = argparse.ArgumentParser(prog="python -m gatherops")
    commands = parser.add_subparsers(required=True, dest="command")
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        if arguments[:1] == [name]:  # The others are not imported.
            importlib.import_module(f"gatherops._cli.{module}").configure(command)
    options = parser.parse_args(arguments)
    try:
        _C.current_backend()
        _C.preferred_kernels()
    except ValueError as error:
        parser.error(str(error))
    return int(options.run(options))


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Ends quietly under `| head`.
    sys.exit(main())
