"""What the processes of one `run` share: its settings, and a folder."""

import contextlib
import functools
import json
import os
import sys
from pathlib import Path
from typing import TypedDict

VARIABLE = "_GATHEROPS_RUN"


class Settings(TypedDict):
    """The command's choices. `yields` says why each library that must stay in place does."""

    drop_ins: list[str]
    yields: dict[str, str]
    torchsparse: str | None
    patch: bool
    cuda_on_cpu: bool
    folder: str


@functools.cache
def settings() -> Settings:
    """As they were when this process first asked."""
    found: Settings = json.loads(os.environ[VARIABLE])
    return found


@functools.cache
def say_once(topic: str, message: str) -> None:
    """Whichever process comes to a topic first says it."""
    try:
        with contextlib.suppress(FileNotFoundError):  # This is another node, or the run is over.
            Path(settings()["folder"], f"{topic}.said").touch(exist_ok=False)
    except FileExistsError:
        return
    print(f"gatherops: {message}", file=sys.stderr, flush=True)
