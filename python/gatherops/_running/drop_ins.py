"""Installs a drop-in for `run`, which leaves a working program's libraries as they are."""

import torch

from gatherops._running import session
from gatherops.compat import _install

# Other compiled libraries call the ops that these register.
_OTHERS_BUILD_ON = ("torch_cluster", "torch_scatter")
_TIMED_ONLY_ON_CPUS = ("mmcv._ext", "mmdet3d", "pcdet", "pointops")


def _reason_to_yield(name: str, is_the_programs: bool) -> str | None:
    if is_the_programs:
        return "the program has its own"
    if name in _OTHERS_BUILD_ON:
        return "it is installed"
    if name in _TIMED_ONLY_ON_CPUS and torch.cuda.device_count():
        return "it is compiled, and there is a GPU"
    return session.settings()["yields"].get(name)


def install(name: str, is_the_programs: bool) -> None:
    """Say which copy the program gets, once it imports one."""
    reason = _reason_to_yield(name, is_the_programs)
    subject = f"the extensions of {name}" if name in _install.TOOLBOXES else name

    def report(is_ours: bool) -> None:
        message = f"standing in for {subject}" if is_ours else f"leaving {subject}, as {reason}"
        session.say_once(f"{name}.{is_ours}", message)

    _install.install_for_run(name, reason is not None, report)
