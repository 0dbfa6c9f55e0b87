"""Changes what one module runs, in ways that survive `deepcopy`, pickling and compilation.

A `forward` bound to the instance would silently revert on pickling, and editing a class or a
module's globals would reach every model in the process. So the instance gets a subclass.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import nn

Undo = Callable[[], object]
# How many layers were switched, and the steps that switch them back.
Switched = tuple[int, list[Undo]]
# Takes a model, and a list to which it adds the layers that it had to leave.
Switch = Callable[[nn.Module, list[str]], Switched]
# Given a stock class, returns the `forward` of its subclass. Pickles refer to a recipe by its
# module and name, so neither may change.
Recipe = Callable[[type[nn.Module]], Callable[..., Any]]


class CannotRewireError(Exception):
    """A layer is one of ours, but something else has already taken it over."""


@functools.cache
def _subclass(stock: type, recipe: Recipe) -> type[nn.Module]:
    def reduce(self: nn.Module, _protocol: int) -> tuple[Any, ...]:
        return restore, (stock, recipe), self.__getstate__()

    # The name stays, as transformers finds layers by it.
    members = {"forward": recipe(stock), "__reduce_ex__": reduce, "_gatherops_recipe": recipe}
    return type(stock.__name__, (stock,), {"__module__": __name__, **members})


def restore(stock: type, recipe: Recipe) -> nn.Module:
    """Make an empty rewired module. Pickles refer to this function by name."""
    return object.__new__(_subclass(stock, recipe))


def replace_forward(module: nn.Module, recipe: Recipe) -> Undo | None:
    """Give one module the `forward` that `recipe` makes. Returns None if it has it already."""
    if hasattr(type(module), "_gatherops_recipe"):
        return None
    if "forward" in vars(module):
        raise CannotRewireError("another library has wrapped its forward; patch before that")
    stock: type = type(module)
    module.__class__ = _subclass(stock, recipe)
    return functools.partial(setattr, module, "__class__", stock)


def replace_attribute(module: nn.Module, name: str, replacement: object) -> Undo:
    """Set an attribute to something picklable."""
    undo = functools.partial(setattr, module, name, getattr(module, name))
    setattr(module, name, replacement)
    return undo


def each_module(switch: Callable[[nn.Module], Undo | None]) -> Switch:
    """Apply to a whole model a function that switches one module, or returns None."""

    def switch_all(model: nn.Module, problems: list[str]) -> Switched:
        undos = []
        for path, module in model.named_modules():
            try:
                if (undo := switch(module)) is not None:
                    undos.append(undo)
            except CannotRewireError as error:
                problems.append(f"{path or 'the model'} ({error})")
        return len(undos), undos

    return switch_all


def _cell_of_wrapped(function: Any) -> int | None:
    """Where a decorator's wrapper keeps the function that it wraps."""
    wrapped = getattr(function, "__wrapped__", None)
    cells = enumerate(function.__closure__ or ()) if wrapped is not None else ()
    return next((i for i, cell in cells if cell.cell_contents is wrapped), None)


def global_used_by(function: Any, name: str) -> Any:
    """The global `name`, if `function` uses it, under any plain decorators; otherwise None."""
    if not inspect.isfunction(function):
        return None
    if _cell_of_wrapped(function) is not None:
        return global_used_by(vars(function)["__wrapped__"], name)
    return function.__globals__.get(name) if name in function.__code__.co_names else None


def with_global(function: Any, name: str, replacement: object) -> Callable[..., Any]:
    """A copy of `function`, decorators included, that sees `replacement` as the global `name`."""
    scope, cells, members = (
        function.__globals__,
        list(function.__closure__ or ()),
        dict(vars(function)),
    )
    if (index := _cell_of_wrapped(function)) is not None:
        members["__wrapped__"] = with_global(function.__wrapped__, name, replacement)
        cells[index] = types.CellType(members["__wrapped__"])
    else:
        scope = {**scope, name: replacement}
        # With a module's name, torch.compile would look the globals up in that module.
        del scope["__name__"]
    # torch.compile also caches by code object, so the copy gets its own.
    copy = types.FunctionType(
        function.__code__.replace(), scope, function.__name__, function.__defaults__, tuple(cells)
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__module__ = function.__module__
    vars(copy).update(members)
    return copy
