"""Lets torch see the tensors inside our objects.

DDP and FSDP skip what they cannot open, and then lose gradients. Some of torch's wrappers
open pytrees and others dataclasses, so a sparse tensor is both.
"""

import ast
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from gatherops._torch import private, versions


@dataclasses.dataclass(frozen=True)
class _Context:
    # Literals, which are compared and saved.
    settings: Any
    # The object that was flattened, for its caches.
    source: Any = dataclasses.field(default=None, compare=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Context, (self.settings,)


def register_node(
    kind: type,
    name: str,
    children: Sequence[str],
    settings_of: Callable[[Any], Any],
    rebuild: Callable[..., Any],
) -> None:
    """Make a class a pytree node, whose attributes `children` hold its tensors.

    Exported programs store `name`. `rebuild` takes the source or None, its settings and children.
    """

    def flatten(source: Any) -> tuple[list[Any], _Context]:
        settings = settings_of(source)
        if versions.is_exporting() and any(
            isinstance(x, (torch.SymInt, torch.Tensor)) for x in private.tree_leaves(settings)
        ):
            raise ValueError(
                f"{kind.__name__}: its sizes must be constants to enter or leave an exported "
                f"program, got {settings}; pass its tensors instead"
            )
        return [getattr(source, child) for child in children], _Context(settings, source)

    def flatten_with_keys(source: Any) -> tuple[list[tuple[Any, Any]], _Context]:
        values, context = flatten(source)
        return list(zip(map(private.GetAttrKey, children), values, strict=True)), context

    def unflatten(values: Iterable[Any], context: _Context) -> Any:
        return rebuild(context.source, context.settings, *values)

    if private.is_missing(private.register_pytree_node):
        kind.__init__ = private.register_pytree_node  # type: ignore[misc]  # DDP would lose gradients.
        return
    private.register_pytree_node(
        kind,
        flatten,
        unflatten,
        flatten_with_keys_fn=flatten_with_keys,
        serialized_type_name=name,
        to_dumpable_context=lambda context: repr(context.settings),
        from_dumpable_context=lambda text: _Context(ast.literal_eval(text)),
    )


def declare_fields(kind: Any, *names: str) -> None:
    """Make a class a dataclass with these attributes, which its `__init__` takes by name."""
    declared: Any = dataclasses.make_dataclass(kind.__name__, names)
    kind.__dataclass_fields__ = declared.__dataclass_fields__
    kind.__dataclass_params__ = declared.__dataclass_params__


def same_objects(these: Sequence[Any], those: Sequence[Any]) -> bool:
    """Whether two lists hold the very same objects."""
    return len(these) == len(those) and all(a is b for a, b in zip(these, those, strict=True))
