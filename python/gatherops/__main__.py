"""`python -m gatherops info | check | bench | run`."""

import argparse
import signal
import sys
from collections.abc import Sequence

from gatherops import _C
from gatherops._cli import check, info, run
from gatherops._cli.bench import command as bench


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    parser = argparse.ArgumentParser(prog="python -m gatherops")
    commands = parser.add_subparsers(required=True, dest="command")
    describing = commands.add_parser(
        "info", help="show what is built and chosen, and list the kernels"
    )
    describing.set_defaults(run=lambda _: info.run())
    check.configure(commands.add_parser("check", help="test every kernel against the reference"))
    bench.configure(commands.add_parser("bench", help="time gatherops beside installed peers"))
    run.configure(commands.add_parser("run", help="run a program on the drop-ins, unedited"))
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
