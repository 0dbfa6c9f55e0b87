"""Switches a loaded model to our kernels."""

import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable

from torch import nn

from gatherops._patching import (
    fallback,
    rewire,
    sdpa_layers,
    transformers_batching,
    transformers_fused_deform,
    transformers_layers,
    transformers_rope,
    upstream_deform_attn,
)
from gatherops._patching.rewire import Switch, Undo, each_module
from gatherops._torch import versions

_SWITCHES: dict[str, Switch] = {
    "deform_attn": each_module(
        lambda module: (
            transformers_fused_deform.switch(module) or upstream_deform_attn.switch(module)
        )
    ),
    "attention": lambda model, left: (
        transformers_layers.switch(model, left) + each_module(sdpa_layers.switch)(model, left)
    ),
    "rope": each_module(transformers_rope.switch),
}


class Patch:
    """What `patch` did to a model.

    Attributes:
        replaced: How many layers were switched, by operator name; 0 for any other name.
        left: Why stock code stays in each layer that has any, by the layer's path in the model.
    """

    def __init__(self) -> None:
        self.replaced: Counter[str] = Counter()
        self.left: dict[str, str] = {}
        self._undos: list[Undo] = []

    def undo(self) -> None:
        """Switch the same layers back. Copies made of the patched model stay patched."""
        while self._undos:
            self._undos.pop()()

    def __repr__(self) -> str:
        return f"Patch(replaced={dict(self.replaced)})"


def patch(model: nn.Module, *, ops: Iterable[str] | None = None) -> Patch:
    """Switch a loaded model to gatherops, in place.

    It takes transformers models, any layer that calls `scaled_dot_product_attention`, and the
    deformable attention of RT-DETR, D-FINE, rf-detr, Grounding DINO, mmcv and BEVFormer.

    It changes speed, and nothing else beyond rounding. The patched model can be trained, compiled,
    saved, copied and pickled. A layer that cannot be shown to be served rightly stays stock, and so
    does any on a device that gatherops has no kernels for, and attention on a GPU. A warning says
    which and why.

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

    record = switch_layers(model, names)
    # In a detector, the backbone's attention is beside the point.
    is_detector = any("Deform" in type(module).__name__ for module in model.modules())
    if "attention" in names and not is_detector:
        for path in transformers_layers.own_attention_layers(model):
            if not sdpa_layers.is_switched(model.get_submodule(path)):
                record.left.setdefault(path, "it computes attention in code of its own")

    if record.left:
        warnings.warn(f"patch: {_summary(record.left)}", stacklevel=2)
    elif not record.replaced:
        kind = type(model).__name__
        message = f"patch: nothing in this {kind} matched {names}, or it is patched already"
        warnings.warn(message, stacklevel=2)
    if record.replaced:
        _warn_of_untested_versions(model)
        for device in {parameter.device for parameter in model.parameters()}:
            fallback.serves(device.type, device.index)
    return record


def switch_layers(model: nn.Module, names: list[str] | None) -> Patch:
    """What `patch` does, without its checks and warnings. None is every operator."""
    names = list(_SWITCHES) if names is None else names
    record = Patch()
    for name in names:
        undos = _SWITCHES[name](model, record.left)
        record._undos += undos
        record.replaced += Counter({name: len(undos)})
    if "attention" in names and any(map(transformers_layers.looks_up_attention, model.modules())):
        transformers_batching.register()
    return record


def _warn_of_untested_versions(model: nn.Module) -> None:
    kinds = {rewire.stock_class(module).__module__.partition(".")[0] for module in model.modules()}
    for name in sorted(({"torch"} | kinds) & versions.TESTED.keys()):
        if not versions.is_tested(name, version := sys.modules[name].__version__):
            oldest, newest = versions.TESTED[name]
            warnings.warn(
                f"gatherops: patch has been tested with {name} {oldest} to {newest}, "
                f"and not with {version}",
                stacklevel=3,
            )


def _summary(left: dict[str, str]) -> str:
    paths = defaultdict(list)
    for path, reason in left.items():
        paths[reason].append(path or "the model")
    return "; ".join(
        f"left stock code in {len(group)} layers, such as {group[0]} ({reason})"
        for reason, group in paths.items()
    )
