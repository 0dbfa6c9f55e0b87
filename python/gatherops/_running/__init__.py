"""What `python -m gatherops run` does inside each of a program's processes that uses torch."""

import torch

from gatherops._running import auto_patch, cuda_on_cpu, session, tally


def start() -> None:
    """Called once, as soon as torch is imported."""
    tally.count_calls()
    if session.settings()["patch"]:
        auto_patch.watch_new_classes()
    # Unlike `is_available`, this leaves the driver alone, so the program can still choose its GPUs.
    if session.settings()["cuda_on_cpu"] and not torch.cuda.device_count():
        cuda_on_cpu.start()
