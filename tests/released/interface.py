"""Describes the public interface as plain data, and says what a later one has broken."""

import enum
import functools
import inspect
import re
import subprocess
import sys
from importlib import import_module

import cxxheaderparser.simple
import torch

import gatherops
from gatherops.compat import _install, _tables
from helpers import ROOT

MODULES = [
    "",
    ".sparse",
    ".sparse.nn",
    ".lidar",
    ".onnx",
    ".compat",
    ".compat.mmcv",
    ".compat.vllm",
]
C_HEADER = ROOT / "include" / "gatherops" / "c_api.h"
OPERATORS = {"__init__", "__call__", "__add__", "__radd__", "__len__", "__getitem__"}
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
INHERITED = "as in torch, whichever version that is"
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def describe(repeats=False):
    return {"python": _python(repeats), "ops": _ops(), "c++": _cpp(), "c": _c(), "flags": _flags()}


def breaks(released, current):
    """What a program written against `released` could no longer do."""
    rules = {
        "python": _binds_alike,
        "ops": _op_extends,
        "c++": _extends,
        "c": _c_extends,
        "flags": _contains,
    }
    return [
        f"{part}: {name} was {old}, and is {current[part].get(name, 'gone')}"
        for part, keeps in rules.items()
        for name, old in released.get(part, {}).items()
        if name not in current[part] or not keeps(old, current[part][name])
    ]


def public_modules():
    modules = {f"gatherops{name}": import_module(f"gatherops{name}") for name in MODULES}
    # The drop-ins' own modules, so that the real packages stay importable in this process.
    parts = [("", part) for parts in _tables.DROP_INS.values() for part in parts]
    parts += [("", _tables.TORCHSPARSE["1.4"]), ("2.1:", _tables.TORCHSPARSE["2.1"])]
    for version, part in parts:
        modules |= {
            version + name: import_module(f"gatherops.compat.{source}")
            for name, source in part.sources.items()
            if source
        }
    return modules


def _python(repeats):
    """A class's members are listed under its first name, or with `repeats` under each."""
    found, listed = {}, set()
    for prefix, module in public_modules().items():
        found[prefix] = None
        if getattr(module, "SERVES_ANY_NAME", False):
            found[f"{prefix}.__getattr__"] = _parameters(lambda name: None)
        for name in module.__all__:
            member = getattr(module, name)
            found[f"{prefix}.{name}"] = _parameters(member)
            if inspect.isclass(member) and (repeats or member not in listed):
                listed.add(member)
                found |= {f"{prefix}.{name}.{key}": x for key, x in _members(member).items()}
    found |= {f"compat.install({name!r})": None for name in _install.NAMES}
    return found | {f"gatherops.Patch.{name}": None for name in _public(vars(gatherops.Patch()))}


def _public(names):
    return [name for name in names if not name.startswith("_") or name in OPERATORS]


@functools.cache
def _members(kind):
    if issubclass(kind, enum.Enum):
        return dict.fromkeys(kind.__members__)
    ours = [base for base in kind.__mro__ if base.__module__.startswith("gatherops")]
    names = sorted({name for base in ours for name in _public(vars(base))} - {"__init__"})
    return {name: _parameters(getattr(kind, name)) for name in names}


def _parameters(member):
    if inspect.isclass(member) and getattr(member.__init__, "__module__", "").startswith("torch."):
        return INHERITED
    is_enum = inspect.isclass(member) and issubclass(member, enum.Enum)
    if is_enum or not (
        inspect.isfunction(member) or inspect.isclass(member) or inspect.ismethod(member)
    ):
        return None
    return [
        f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(member).parameters.values()
    ]


def _binds_alike(old, new):
    if INHERITED in (old, new):
        return True
    if old is None or new is None:
        return old is None
    # A required parameter may gain a default.
    new = [p.partition("=")[0] if p.partition("=")[0] in old else p for p in new]
    positional = [p for p in old if p.startswith(BY_POSITION)]
    added = [p for p in new if p not in old]
    return (
        _contains(old, new)
        and new[: len(positional)] == positional
        and all("=" in p or p.startswith(VARIADIC) for p in added)
    )


def _ops():
    names = (name for name in torch._C._dispatch_get_all_op_names() if "gatherops::" in name)
    return {name: str(torch._C._get_schema(name, "")) for name in sorted(names)}


def _op_extends(old, new):
    old, new = torch._C.parse_schema(old), torch._C.parse_schema(new)
    return new.is_backward_compatible_with(old)


def _declarations(header):
    text = re.sub(r"^#.*", "", header.read_text(), flags=re.MULTILINE)
    return cxxheaderparser.simple.parse_string(text).namespace


def _cpp():
    """Each declaration's parts, in order: parameters, fields or enumerators."""
    found = {}
    for header in sorted((ROOT / "include").rglob("*.h")):
        found[f"#include <{header.relative_to(ROOT / 'include')}>"] = []
        if header != C_HEADER:
            _namespace(found, "", _declarations(header))
    return found


def _c():
    """The binary interface: compiled programs keep their structs' layouts and their calls."""
    scope = _declarations(C_HEADER)
    found = {typedef.name: [typedef.type.format()] for typedef in scope.typedefs}
    for function in scope.functions:
        _function(found, "", function)
    _types(found, "", scope)
    return {name: parts for name, parts in found.items() if not name.endswith("must override")}


def _c_extends(old, new):
    """Only an enum, or a struct that holds its own size, may grow."""
    may_grow = old[0] == "size_t struct_size" or " = " in old[0]
    return new[: len(old)] == old and (may_grow or new == old)


def _namespace(found, prefix, scope):
    for function in scope.functions:
        _function(found, prefix, function)
    for variable in scope.variables:
        found[prefix + variable.name.format()] = [variable.type.format()]
    _types(found, prefix, scope)
    for name, inner in scope.namespaces.items():
        if name != "detail":
            _namespace(found, f"{prefix}{name}::", inner)


def _types(found, prefix, scope):
    def public(declarations):
        return [x for x in declarations if x.access in (None, "public")]

    for alias in public(scope.using_alias):
        found[prefix + alias.alias] = [alias.type.format()]
    for kind in public(scope.enums):
        found[prefix + kind.typename.segments[-1].format()] = [
            f"{value.name} = {value.value.format() if value.value else index}"
            for index, value in enumerate(kind.values)
        ]
    for kind in scope.classes:
        if kind.class_decl.access not in (None, "public"):
            continue
        name = prefix + kind.class_decl.typename.segments[-1].format()
        found[name] = [_declared(field, field.value) for field in public(kind.fields)]
        methods = public(kind.methods)
        # An implementer's class would turn abstract.
        found[f"{name} must override"] = [str([m.name.format() for m in methods if m.pure_virtual])]
        for method in methods:
            _function(found, f"{name}::", method)
        _types(found, f"{name}::", kind)


def _function(found, prefix, function):
    required = ", ".join(p.type.format() for p in function.parameters if p.default is None)
    result = function.return_type.format() if function.return_type else ""
    found[f"{prefix}{function.name.format()}({required})"] = [
        result,
        *(f"{p.type.format()} = {p.default.format()}" for p in function.parameters if p.default),
    ]


def _declared(field, value):
    return f"{field.type.format()} {field.name}" + (f" = {value.format()}" if value else "")


def _extends(old, new):
    """Additions go at the end, and have a default."""
    return new[: len(old)] == old and all(" = " in part for part in new[len(old) :])


def _flags():
    program = """if True:
        import contextlib
        from gatherops.__main__ import main
        for command in ("info", "check", "bench", "run"):
            with contextlib.suppress(SystemExit):
                main([command, "--help"])
    """
    text = subprocess.check_output([sys.executable, "-c", program], text=True)
    return {
        usage.split()[0]: sorted(set(re.findall(r"^  (--[\w-]+|-m)", usage, flags=re.MULTILINE)))
        for usage in text.split("usage: python -m gatherops ")[1:]
    }


def _contains(old, new):
    return set(old) <= set(new)
