"""Ties an op's named arguments to the flat list that torch's dispatcher passes."""

import ast
import copy
import re
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar, get_type_hints

Args = TypeVar("Args", bound=tuple[Any, ...])
# For each field of a named tuple: None, or the layout of the named tuple that it holds.
_Layout = tuple[Any, tuple[Any, ...]]


def _layout_of(kind: Any) -> _Layout:
    fields = get_type_hints(kind).values()
    return kind, tuple(_layout_of(x) if hasattr(x, "_fields") else None for x in fields)


def _leaves(layout: _Layout, prefix: str = "") -> Iterator[tuple[Any, str, str]]:
    """Each argument's named tuple, name and dotted path."""
    kind, groups = layout
    for name, group in zip(kind._fields, groups, strict=True):
        yield from (
            [(kind, name, prefix + name)] if group is None else _leaves(group, f"{prefix}{name}.")
        )


def _flatten(layout: _Layout, args: Sequence[Any]) -> list[Any]:
    inputs: list[Any] = []
    for group, value in zip(layout[1], args, strict=True):
        inputs += [value] if group is None else _flatten(group, value)
    return inputs


def _unflatten(layout: _Layout, inputs: Iterator[Any]) -> Any:
    kind, groups = layout
    return kind(*[next(inputs) if x is None else _unflatten(x, inputs) for x in groups])


class Signature(Generic[Args]):
    """A torch schema, and the named tuple with the same arguments. That may hold others as groups.

    Raises:
        TypeError: If the two differ in a name, in their order or in a default of the schema.
    """

    def __init__(self, schema: str, kind: type[Args]) -> None:
        name, _, rest = schema.partition("(")
        listed, results = rest.rsplit(") -> ", 1)
        parameters = [re.split("[ =]", parameter) for parameter in listed.split(", ")]
        self.schema, self.name = schema, name
        self.names = tuple(words[1] for words in parameters)
        self.num_results = results.count("Tensor")
        self.written = tuple(index for index, words in enumerate(parameters) if "!" in words[0])
        self._defaults = [ast.literal_eval(words[2]) if words[2:] else ... for words in parameters]
        self._layout = _layout_of(kind)
        self._has_groups = any(self._layout[1])

        fields = list(_leaves(self._layout))
        if tuple(name for _, name, _ in fields) != self.names or any(
            default not in (..., owner._field_defaults.get(name, ...))
            for (owner, name, _), default in zip(fields, self._defaults, strict=True)
        ):
            raise TypeError(f"{kind.__name__} must have the arguments of {schema}")
        self.paths = tuple(path for *_, path in fields)

    def with_leading(self, schema: str, name: str) -> "Signature[Any]":
        """For an op whose `schema` has one more argument, in front. It takes only flat lists."""
        other = copy.copy(self)
        other.schema, other.name = schema, schema.partition("(")[0]
        other.names, other._defaults = (name, *self.names), [..., *self._defaults]
        other.written = tuple(index + 1 for index in self.written)
        return other

    def flatten(self, args: Args) -> Sequence[Any]:
        """In the order of the schema."""
        return _flatten(self._layout, args) if self._has_groups else args

    def completed(self, inputs: Sequence[Any]) -> list[Any]:
        """The dispatcher leaves off trailing arguments that have their defaults."""
        return [*inputs, *self._defaults[len(inputs) :]]

    def unflatten(self, inputs: Sequence[Any]) -> Args:
        """From what the dispatcher passes."""
        return _unflatten(self._layout, iter(self.completed(inputs)))  # type: ignore[no-any-return]
