"""Reads what a function of transformers does with its arguments, from its source."""

import ast
import functools
import inspect
import operator
import re
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

_POSITIONAL = 5  # The module, query, key, value and mask.
_UNKNOWN = object()
_RELATIONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


@functools.cache
def _tree(function: Callable[..., Any]) -> ast.FunctionDef | None:
    try:
        (node,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, TypeError, SyntaxError):
        return None
    return node if isinstance(node, ast.FunctionDef) and _fits(node, function) else None


def _fits(tree: ast.FunctionDef, function: Callable[..., Any]) -> bool:
    """Whether the text has the loaded code's names: its file may have changed since the import."""
    code, words = inspect.unwrap(function).__code__, set(re.findall(r"\w+", ast.unparse(tree)))
    names = (*code.co_names, *code.co_varnames)
    # Python makes up other names, and adds the class's to private ones.
    return all(name in words for name in names if name.isidentifier() and "__" not in name)


def _names(node: ast.AST, name: str) -> list[ast.Name]:
    return [x for x in ast.walk(node) if isinstance(x, ast.Name) and x.id == name]


def _method_calls(node: ast.AST, method: str) -> Iterator[tuple[ast.expr, ast.Call]]:
    """Each call of a method of this name, with the object that it is called on."""
    for x in ast.walk(node):
        if isinstance(x, ast.Call) and isinstance(x.func, ast.Attribute) and x.func.attr == method:
            yield x.func.value, x


def keywords_read(function: Callable[..., Any]) -> frozenset[str] | None:
    """The only keywords that can change an attention function's result; None if we cannot tell."""
    tree = None if hasattr(function, "__wrapped__") else _tree(function)
    # Without **kwargs, it would refuse the keywords that we would ignore.
    if tree is None or tree.args.vararg is not None or tree.args.kwarg is None:
        return None
    parameters = [*tree.args.posonlyargs, *tree.args.args, *tree.args.kwonlyargs][_POSITIONAL:]
    read = {parameter.arg for parameter in parameters if _names(tree, parameter.arg)}
    uses = _names(tree, tree.args.kwarg.arg)
    keys = [call.args[0] for owner, call in _method_calls(tree, "get") if owner in uses]
    constants = [str(key.value) for key in keys if isinstance(key, ast.Constant)]
    return frozenset((*read, *constants)) if len(constants) == len(uses) else None


def only_calls(function: Callable[..., Any], name: str, method: str) -> bool:
    """Whether all that a function does with the global `name` is to call one method of it."""
    if (tree := _tree(function)) is None:
        return False
    return set(_names(tree, name)) <= {owner for owner, _ in _method_calls(tree, method)}


def passes_on(function: Callable[..., Any], keyword: str, callee: str) -> bool:
    """Whether each call of `callee` is given this keyword by name."""
    return all(keyword in [k.arg for k in call.keywords] for call in _calls(function, callee))


def _calls(function: Callable[..., Any], callee: str) -> list[ast.Call]:
    nodes = ast.walk(tree) if (tree := _tree(function)) else ()
    return [x for x in nodes if isinstance(x, ast.Call) and ast.unparse(x.func) == callee]


def calls_made_by(layer: Any, forward: Callable[..., Any], callee: str) -> list[ast.Call] | None:
    """The calls of `callee`, but for those that the layer's settings rule out. None if unknown."""

    def reachable(node: ast.AST) -> Iterator[ast.AST]:
        yield node
        children: Any = ast.iter_child_nodes(node)
        if isinstance(node, ast.If) and (holds := _setting(layer, node.test)) is not _UNKNOWN:
            children = node.body if holds else node.orelse
        for child in children:
            yield from reachable(child)

    if (tree := _tree(forward)) is None:
        return None
    calls = _calls(forward, callee)
    return [x for x in reachable(tree) if isinstance(x, ast.Call) and x in calls]


def _setting(layer: Any, test: ast.expr) -> Any:
    """The value of a test that only looks at the layer's attributes and at constants."""
    match test:
        case ast.Constant(value):
            return value
        case ast.Name("self"):
            return layer
        case ast.Attribute(owner, name):
            return getattr(_setting(layer, owner), name, _UNKNOWN)
        case ast.UnaryOp(ast.Not(), operand):
            value = _setting(layer, operand)
            return value if value is _UNKNOWN else not value
        case ast.Compare(left, [relation], [right]) if type(relation) in _RELATIONS:
            sides = _setting(layer, left), _setting(layer, right)
            known = all(side is not _UNKNOWN for side in sides)
            return _RELATIONS[type(relation)](*sides) if known else _UNKNOWN
        case ast.BoolOp(junction, operands):
            values = [_setting(layer, operand) for operand in operands]
            decisive = isinstance(junction, ast.Or)
            if any(value is not _UNKNOWN and bool(value) == decisive for value in values):
                return decisive
            return _UNKNOWN if any(value is _UNKNOWN for value in values) else not decisive
    return _UNKNOWN


def attends_to_what_it_caches(forward: Callable[..., Any], callee: str) -> bool:
    """Whether the results of a cache's `update` go to `callee` as they are, with the given mask."""
    tree, calls = _tree(forward), _calls(forward, callee)
    if tree is None or len(calls) != 1 or len(calls[0].args) < 4:
        return False
    cached = ", ".join(map(ast.unparse, calls[0].args[2:4]))
    updates = [
        branch.body[-1]
        for branch in tree.body
        if isinstance(branch, ast.If) and isinstance(branch.test, ast.Compare)
        # Python 3.10 writes the tuple in brackets.
        if ast.unparse(branch.body[-1]).startswith((f"{cached} = ", f"({cached}) = "))
        if any(_method_calls(branch.body[-1], "update"))
    ]
    if len(updates) != 1:
        return False
    stores = [x for x in ast.walk(tree) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
    return not any(
        x.id == "attention_mask" or (x.id in cached.split(", ") and x.lineno > updates[0].lineno)
        for x in stores
    )


@functools.cache
def compares_attention_name(kind: type) -> bool:
    """Whether a module's class may take another branch under another attention's name."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("transformers.models.")]
    methods = [x for base in ours or [kind] for x in vars(base).values() if inspect.isfunction(x)]
    return any(
        isinstance(node, ast.Compare) and "attn_implementation" in ast.unparse(node)
        for method in methods
        if (tree := _tree(method)) is not None
        for node in ast.walk(tree)
    )
