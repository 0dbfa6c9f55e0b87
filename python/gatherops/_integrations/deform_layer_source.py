"""Finds the location arithmetic in a deformable layer's `forward`, and adds a way around it.

The layer's own statements stay, and run whenever the fused call declines.
"""

import ast
import copy
import functools
import inspect
import textwrap
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_LOGITS = "_gatherops_logits"
_FUSED = "_gatherops_fused"
_SHORTCUT = f"""
output = {_FUSED}(self, value, spatial_shapes_list, reference_points, sampling_offsets, {_LOGITS})
if output is None:
    pass
"""


@dataclass(frozen=True)
class Arithmetic:
    """Where a `forward` turns logits and offsets into the arguments of the sampling call."""

    forward: Any
    tree: ast.FunctionDef
    softmax: int  # Statements of the body.
    sampling: int
    callee: str

    def evaluate(self, /, **variables: Any) -> tuple[Any, Any]:
        """Run the statements on these variables, and return the locations and the weights."""
        module = ast.Module(self.tree.body[self.softmax : self.sampling], [])
        scope = self.forward.__globals__ | variables
        exec(compile(module, self.forward.__code__.co_filename, "exec"), scope)
        return scope["sampling_locations"], scope["attention_weights"]

    def with_shortcut(self, fused: Callable[..., Any]) -> Callable[..., Any]:
        """The `forward`, asking `fused` for the sampled output before it computes the locations."""
        tree = copy.deepcopy(self.tree)
        body, place = tree.body, tree.body[self.softmax]
        keep = ast.parse(f"{_LOGITS} = attention_weights").body
        ask, otherwise = ast.parse(_SHORTCUT).body
        for node in (x for statement in (*keep, ask, otherwise) for x in ast.walk(statement)):
            ast.copy_location(node, place)
        assert isinstance(otherwise, ast.If)
        otherwise.body = body[self.softmax + 1 : self.sampling + 1]
        tree.body = [
            *body[: self.softmax],
            *keep,
            place,
            ask,
            otherwise,
            *body[self.sampling + 1 :],
        ]

        # An outer function makes `fused` a closure variable. Only the inner code is used.
        (outer,) = ast.parse(f"def outer({_FUSED}): pass").body
        assert isinstance(outer, ast.FunctionDef)
        outer.body = [tree]
        stock = self.forward
        module = compile(ast.Module([outer], []), stock.__code__.co_filename, "exec")
        code = _inner_code(_inner_code(module))
        forward = types.FunctionType(
            code, stock.__globals__, stock.__name__, stock.__defaults__, (types.CellType(fused),)
        )
        forward.__kwdefaults__, forward.__annotations__ = (
            stock.__kwdefaults__,
            stock.__annotations__,
        )
        return forward


def _inner_code(code: types.CodeType) -> types.CodeType:
    return next(x for x in code.co_consts if isinstance(x, types.CodeType))


def _names(statements: list[ast.stmt], context: type[ast.expr_context]) -> set[str]:
    nodes = (x for statement in statements for x in ast.walk(statement))
    return {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, context)}


def _sampling_call(statement: ast.stmt) -> ast.Call | None:
    """Matches `output = callee(value, ..., sampling_locations, attention_weights, ...)`."""
    if not isinstance(statement, ast.Assign) or not isinstance(call := statement.value, ast.Call):
        return None
    arguments = ", ".join(map(ast.unparse, call.args))
    matches = (
        ast.unparse(statement).startswith("output = ")
        and arguments.startswith("value, ")
        and ", spatial_shapes_list, " in arguments
        and ", sampling_locations, attention_weights" in arguments
    )
    return call if matches else None


@functools.cache
def find(forward: Any) -> Arithmetic | None:
    """None unless the arithmetic is one run of statements whose other results nothing reads."""
    if not inspect.isfunction(forward) or forward.__closure__ or hasattr(forward, "__wrapped__"):
        return None
    try:
        lines, first_line = inspect.getsourcelines(forward)
        (tree,) = ast.parse(textwrap.dedent("".join(lines))).body
    except (OSError, SyntaxError):
        return None
    if not isinstance(tree, ast.FunctionDef) or tree.decorator_list:
        return None
    body = ast.increment_lineno(tree, first_line - 1).body
    softmaxes = [i for i, x in enumerate(body) if "softmax(attention_weights" in ast.unparse(x)]
    calls = [(i, call) for i, x in enumerate(body) if (call := _sampling_call(x))]
    if len(softmaxes) != 1 or len(calls) != 1 or softmaxes[0] >= calls[0][0]:
        return None
    (softmax,), ((sampling, call),) = softmaxes, calls
    skipped = _names(body[softmax + 1 : sampling], ast.Store)
    read_later = _names(body[sampling + 1 :], ast.Load) | {"value", "spatial_shapes_list"}
    if _names([body[softmax]], ast.Store) != {"attention_weights"} or skipped & read_later:
        return None
    return Arithmetic(forward, tree, softmax, sampling, ast.unparse(call.func))
