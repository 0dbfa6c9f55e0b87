"""Waits for the program of `run`, and then prints how many calls each operator served.

`run` becomes this script, which imports no torch: `supervise.py FOLDER COMMAND...`.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

_PASSED_ON = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
}
_PR_SET_PDEATHSIG = 1


def _wait_for(command: list[str]) -> int:
    awaited = {signal.SIGCHLD, *_PASSED_ON}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    def in_child() -> None:
        # SIGKILL cannot be passed on, and must not leave the program running.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    program = subprocess.Popen(command, close_fds=False, preexec_fn=in_child)
    while program.poll() is None:
        received = signal.sigwaitinfo(awaited)
        # A terminal's signal has no sender, and has reached the program already.
        if received.si_signo in _PASSED_ON and received.si_pid:
            program.send_signal(received.si_signo)
    return program.returncode


def _summary(folder: Path) -> str:
    calls = Counter[str]()
    for file in folder.glob("*.calls"):
        calls[file.name.partition(".")[0]] += int.from_bytes(file.read_bytes(), sys.byteorder)
    if not calls:
        return "none of our operators was called"
    return "calls served: " + ", ".join(f"{name} {count}" for name, count in calls.most_common())


def main(folder: Path, command: list[str]) -> int:
    """Ends as the program did, by the same signal or with the same status."""
    try:
        status = _wait_for(command)
        print(f"gatherops: {_summary(folder)}", file=sys.stderr, flush=True)
    except OSError as error:
        print(f"gatherops: cannot start {command[0]}: {error}", file=sys.stderr)
        return 126
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
    return status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
