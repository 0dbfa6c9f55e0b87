"""Serves a library's module names from our modules, and what we lack from the installed one."""

import copy
import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gatherops.compat._shared import lacking

# What a library raises when its compiled part is absent, or was built for something else.
_BROKEN = (ImportError, OSError)


class DropIn(MetaPathFinder, Loader):
    """One library's modules.

    Attributes:
        sources: Whose `__all__` each module has. None is an empty package.
        yields: Whether an installed copy comes first, provided that it imports.
        report: Hears whether the copy that is imported is ours.

    A source may set `SERVES_ANY_NAME`, so that what it lacks imports and raises when called. It may
    list in `THEIRS_FIRST` the members that an installed copy serves better.
    """

    def __init__(self, sources: dict[str, str | None], *, yields: bool = False) -> None:
        self.sources = sources
        self.yields = yields
        self.report: Callable[[bool], None] = lambda _: None

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in self.sources or self._has_a_stranger_as_parent(fullname):
            return None
        theirs = self._installed(fullname, path)
        if self.yields and theirs is not None and theirs.origin is not None:
            spec = copy.copy(theirs)
            spec.loader = _TheirsIfItImports(self)
            return spec
        is_package = self.sources[fullname] is None or bool(self._children(fullname))
        spec = ModuleSpec(fullname, self, loader_state=theirs, is_package=is_package)
        if theirs is not None and theirs.submodule_search_locations is not None:
            spec.submodule_search_locations = list(theirs.submodule_search_locations)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        self.yields = False  # The two are never mixed by chance.
        # Code reaches them as attributes, such as `spconv.constants`. A member of the same name
        # wins.
        for child in self._children(module.__name__):
            importlib.import_module(child)
        assert module.__spec__ is not None
        theirs, source = module.__spec__.loader_state, None
        if source_name := self.sources[module.__name__]:
            source = importlib.import_module(f"gatherops.compat.{source_name}")
            module.__doc__ = source.__doc__
        others = _OtherMembers(
            module.__name__, theirs if theirs and theirs.origin else None, source
        )
        for name in getattr(source, "__all__", ()):
            if others.spec is None or name not in getattr(source, "THEIRS_FIRST", ()):
                setattr(module, name, getattr(source, name))
        vars(module)["__getattr__"] = others
        self.report(True)

    def _has_a_stranger_as_parent(self, name: str) -> bool:
        parent = name.rpartition(".")[0]
        loader = getattr(sys.modules.get(parent), "__loader__", self)
        return parent in self.sources and not self.yields and not isinstance(loader, DropIn)

    def _children(self, parent: str) -> list[str]:
        return [name for name in self.sources if name.rpartition(".")[0] == parent]

    def _installed(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if not isinstance(finder, DropIn))
        return next(filter(None, (finder.find_spec(name, path) for finder in others)), None)


class _TheirsIfItImports(Loader):
    """An import gives whatever its loader leaves in `sys.modules`."""

    def __init__(self, drop_in: DropIn) -> None:
        self._drop_in = drop_in

    def exec_module(self, module: ModuleType) -> None:
        drop_in, name = self._drop_in, module.__name__
        sources, drop_in.sources = drop_in.sources, {}
        del sys.modules[name]
        try:
            importlib.import_module(name)
        except _BROKEN:
            for part in [part for part in sys.modules if part.startswith(f"{name}.")]:
                del sys.modules[part]
            drop_in.sources, drop_in.yields = sources, False
            importlib.import_module(name)
        else:
            drop_in.report(False)


class _OtherMembers:
    """The `__getattr__` of one of our modules. It runs the installed one when first asked."""

    def __init__(self, name: str, spec: ModuleSpec | None, source: ModuleType | None) -> None:
        self._name, self.spec, self._source = name, spec, source
        self._module: ModuleType | None = None
        self._failure: Exception | None = None

    def __call__(self, name: str) -> Any:
        absent = f"module {self._name!r} has no attribute {name!r}"
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(absent)
        if self.spec is not None and self._module is None and self._failure is None:
            self._load(self.spec)
        if self._failure is None and hasattr(self._module, name):
            return getattr(self._module, name)
        if name in getattr(self._source, "__all__", ()):
            return getattr(self._source, name)
        remark = f", and the installed copy fails: {self._failure}" if self._failure else ""
        if getattr(self._source, "SERVES_ANY_NAME", False) and not name.startswith("_"):
            return lacking.stand_in(self._name, name, remark)
        raise AttributeError(f"{absent} in gatherops{remark}") from self._failure

    def _load(self, spec: ModuleSpec) -> None:
        assert spec.loader is not None
        ours = sys.modules.get(self._name)
        try:
            self._module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(self._module)
        except _BROKEN as failure:
            self._failure = failure
        if ours is not None:  # A compiled module puts itself there as it loads.
            sys.modules[self._name] = ours
