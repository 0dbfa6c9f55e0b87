"""Changes what one module runs, in ways that survive `deepcopy`, pickling and compilation.

A `forward` bound to the instance would silently revert on pickling, and editing a class or
replacing a global would reach every model in the process. So the instance gets a subclass.
"""

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

Undo = Callable[[], object]
# Switches a model's layers, notes by path why it left any, and returns one undo for each layer.
Switch = Callable[[nn.Module, dict[str, str]], list[Undo]]
# Given a stock class, returns the `forward` of its subclass. Pickles refer to a recipe by its
# module and name, so neither may change.
Recipe = Callable[[type[nn.Module]], Callable[..., Any]]


_ALIASES = itertools.count()
# Where accelerate's hooks keep the method that they wrap.
_HOOKED_FORWARD = "_old_forward"


class CannotRewireError(RuntimeError):
    """A layer is of a kind that we switch, but has to stay as it is."""


def _subclass(stock: Any, *recipes: Recipe) -> Any:
    if not recipes:
        return stock
    # Other libraries replace these, and a recipe must then see them anew.
    names = getattr(getattr(inspect.unwrap(stock.forward), "__code__", None), "co_names", ())
    used = (global_used_by(stock.forward, name) for name in names)
    return _make_subclass(stock, recipes, (stock.forward, *filter(inspect.isfunction, used)))


@functools.cache
def _make_subclass(stock: Any, recipes: tuple[Recipe, ...], _functions: object) -> type:
    def reduce(self: nn.Module, _protocol: int) -> tuple[Any, ...]:
        return restore, (stock, *recipes), self.__getstate__()

    def as_stock(self: Any) -> Any:
        """TorchScript compiles source, so it gets a stock module with the same parameters."""
        twin = object.__new__(stock)
        vars(twin).update(vars(self))
        return twin.__prepare_scriptable__() if hasattr(twin, "__prepare_scriptable__") else twin

    seen, ours = stock.forward, recipes[-1](_subclass(stock, *recipes[:-1]))

    def forward(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        # A program may give the stock class another `forward` later.
        return (ours if stock.forward is seen else stock.forward)(self, *arguments, **keywords)

    forward.__code__ = forward.__code__.replace()  # torch.compile caches by code object.
    members = {
        "forward": functools.wraps(ours)(forward),
        "__reduce_ex__": reduce,
        "__prepare_scriptable__": as_stock,
        "_gatherops": (stock, *recipes),
        "_gatherops_saw": staticmethod(seen),
    }
    # The name stays, as transformers finds layers by it.
    # torch.fx knows its leaves by their module.
    home = stock.__module__ if stock.__module__.startswith("torch.") else __name__
    return type(stock.__name__, (stock,), {"__module__": home, **members})


def restore(stock: type, *recipes: Recipe) -> nn.Module:
    """Make an empty rewired module. Pickles refer to this function by name."""
    return object.__new__(_subclass(stock, *recipes))  # type: ignore[no-any-return]


def stock_class(module: nn.Module) -> Any:
    """A module's class before we switched it."""
    return getattr(type(module), "_gatherops", [type(module)])[0]


def recipes_of(module: nn.Module) -> tuple[Recipe, ...]:
    """The recipes that made a module's `forward`."""
    return getattr(type(module), "_gatherops", ())[1:]


def runs_its_recipes(module: Any) -> bool:
    """For a switched module: not once its stock class has been given another `forward`."""
    return module._gatherops[0].forward is module._gatherops_saw


def _set_recipes(module: nn.Module, recipes: Sequence[Recipe]) -> None:
    if recipes_of(module) and "_gatherops" not in vars(type(module)):
        raise CannotRewireError("another library has replaced its class since it was patched")
    is_hooked = _is_hooked(module)
    module.__class__ = _subclass(stock_class(module), *recipes)
    if is_hooked:
        vars(module)[_HOOKED_FORWARD] = types.MethodType(type(module).forward, module)


def _is_hooked(module: nn.Module) -> bool:
    return getattr(vars(module).get(_HOOKED_FORWARD), "__func__", None) is type(module).forward


def replace_forward(module: nn.Module, recipe: Recipe) -> Undo | None:
    """Give one module the `forward` that `recipe` makes. Returns None if it has it already."""
    if recipe in recipes_of(module):
        return None
    if "forward" in vars(module) and not _is_hooked(module):
        raise CannotRewireError("another library has wrapped its forward; patch before that")
    _set_recipes(module, [*recipes_of(module), recipe])
    return functools.partial(_remove_recipe, module, recipe)


def _remove_recipe(module: nn.Module, recipe: Recipe) -> None:
    _set_recipes(module, [other for other in recipes_of(module) if other is not recipe])


def replace_attribute(module: nn.Module, name: str, replacement: object) -> Undo:
    """Set an attribute to something picklable."""
    undo = functools.partial(setattr, module, name, getattr(module, name))
    setattr(module, name, replacement)
    return undo


def each_module(switch: Callable[[nn.Module], Undo | None]) -> Switch:
    """Apply to a whole model a function that switches one module, or returns None."""

    def switch_all(model: nn.Module, left: dict[str, str]) -> list[Undo]:
        undos = []
        for path, module in model.named_modules():
            try:
                if (undo := switch(module)) is not None:
                    undos.append(undo)
            except CannotRewireError as error:
                left.setdefault(path, str(error))
        return undos

    return switch_all


def _cell_of_wrapped(function: Any) -> int | None:
    """Where a decorator's wrapper keeps the function that it wraps."""
    wrapped = getattr(function, "__wrapped__", None)
    cells = enumerate(function.__closure__ or ()) if wrapped is not None else ()
    return next((i for i, cell in cells if cell.cell_contents is wrapped), None)


@functools.cache
def _is_only_a_global(code: types.CodeType, name: str) -> bool:
    """`with_global` renames every use, and must not reach an attribute of the same name."""
    return {x.opname for x in dis.get_instructions(code) if x.argval == name} == {"LOAD_GLOBAL"}


def global_used_by(function: Any, name: str) -> Any:
    """The global `name`, if `function` uses it, under any plain decorators; otherwise None."""
    if not inspect.isfunction(function):
        return None
    if _cell_of_wrapped(function) is not None:
        return global_used_by(vars(function)["__wrapped__"], name)
    code = function.__code__
    is_used = name in code.co_names and name in function.__globals__
    return function.__globals__[name] if is_used and _is_only_a_global(code, name) else None


def _read_one_global() -> Any:
    return types


def with_global(
    function: Any, name: str, make: Callable[[Callable[[], Any]], object]
) -> Callable[..., Any]:
    """A copy of `function`, decorators included, that sees `make(real)` as the global `name`.

    `real()` gives that global as it is at the time. The copy shares its module's globals, as others
    may replace them later, and finds its replacement there under a private name.
    """
    code, scope = function.__code__, function.__globals__
    cells, members = list(function.__closure__ or ()), dict(vars(function))
    if (index := _cell_of_wrapped(function)) is not None:
        members["__wrapped__"] = with_global(function.__wrapped__, name, make)
        cells[index] = types.CellType(members["__wrapped__"])
    else:
        alias = f"_gatherops_{next(_ALIASES)}"
        scope[alias] = make(
            types.FunctionType(_read_one_global.__code__.replace(co_names=(name,)), scope)
        )
        code = code.replace(co_names=tuple(alias if n == name else n for n in code.co_names))
    # torch.compile also caches by code object, so the copy gets its own.
    copy = types.FunctionType(
        code.replace(), scope, function.__name__, function.__defaults__, tuple(cells)
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__module__ = function.__module__
    vars(copy).update(members)
    return copy
