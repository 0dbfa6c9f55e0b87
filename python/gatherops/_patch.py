"""Switches a loaded model to our kernels."""

import warnings
from collections import Counter
from collections.abc import Iterable

from torch import nn

from gatherops._integrations import (
    transformers_configs,
    transformers_deform_attn,
    transformers_rope,
)
from gatherops._integrations.rewire import Switch, Undo, each_module

_SWITCHES: dict[str, Switch] = {
    "deform_attn": each_module(transformers_deform_attn.switch),
    "attention": transformers_configs.switch,
    "rope": each_module(transformers_rope.switch),
}


class Patch:
    """What `patch` did to a model.

    Attributes:
        replaced: How many layers were switched, by operator name; 0 for any other name.
    """

    def __init__(self) -> None:
        self.replaced: Counter[str] = Counter()
        self._undos: list[Undo] = []

    def undo(self) -> None:
        """Switch the same layers back. Copies made of the patched model stay patched."""
        while self._undos:
            self._undos.pop()()

    def __repr__(self) -> str:
        return f"Patch(replaced={dict(self.replaced)})"


def patch(model: nn.Module, *, ops: Iterable[str] | None = None) -> Patch:
    """Switch a loaded transformers model to gatherops, in place.

    Parameters, checkpoint keys and other models in the process are untouched. The patched model can
    be trained, compiled, copied and pickled. On a device that gatherops has no kernels for, it runs
    the stock code. Warns if nothing was switched.

    Args:
        model: The model, or any module that contains one.
        ops: Which of "deform_attn", "attention" and "rope" to switch; by default all.

    Returns:
        A record of the change, which can undo it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch: model must be a torch.nn.Module, got {type(model).__name__}")
    names = list(_SWITCHES) if ops is None else [ops] if isinstance(ops, str) else list(ops)
    if unknown := [name for name in names if name not in _SWITCHES]:
        raise ValueError(f"patch: ops must be among {list(_SWITCHES)}, got {unknown}")

    record = Patch()
    problems: list[str] = []
    for name in names:
        layers, undos = _SWITCHES[name](model, problems)
        record._undos += undos
        record.replaced += Counter({name: layers})

    if problems:
        message = f"patch: left {len(problems)} layers as they were, such as {problems[0]}"
        warnings.warn(message, stacklevel=2)
    elif not record.replaced:
        kind = type(model).__name__
        message = f"patch: nothing in this {kind} matched {names}, or it is patched already"
        warnings.warn(message, stacklevel=2)
    return record
