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

# What a library raises when its compiled part is absent, or was built for something else.
_BROKEN = (ImportError, OSError)


class DropIn(MetaPathFinder, Loader):
    """One library's modules.

    Attributes:
        sources: Whose `__all__` each module has. None is an empty package.
        yields: Whether an installed copy comes first, provided that it imports.
        report: Hears of each module that is imported, and whether it is ours.
    """

    def __init__(self, sources: dict[str, str | None], *, yields: bool = False) -> None:
        self.sources = sources
        self.yields = yields
        self.report: Callable[[str, bool], None] = lambda *_: None

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in self.sources:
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
        if source_name := self.sources[module.__name__]:
            source = importlib.import_module(f"gatherops.compat.{source_name}")
            module.__doc__ = source.__doc__
            vars(module).update({name: getattr(source, name) for name in source.__all__})
        assert module.__spec__ is not None
        if (theirs := module.__spec__.loader_state) is not None and theirs.origin is not None:
            vars(module)["__getattr__"] = _InstalledMembers(theirs)
        self.report(module.__name__, True)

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
            drop_in.report(name, False)


class _InstalledMembers:
    """The `__getattr__` of one of our modules. It runs the installed one when first asked."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._module: ModuleType | None = None
        self._failure: Exception | None = None

    def __call__(self, name: str) -> Any:
        absent = f"module {self._spec.name!r} has no attribute {name!r}"
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(absent)
        if self._module is None and self._failure is None:
            self._load()
        if self._failure is not None:
            raise AttributeError(
                f"{absent} in gatherops, and the installed copy fails: {self._failure}"
            ) from self._failure
        return getattr(self._module, name)

    def _load(self) -> None:
        assert self._spec.loader is not None
        try:
            self._module = importlib.util.module_from_spec(self._spec)
            self._spec.loader.exec_module(self._module)
        except _BROKEN as failure:
            self._failure = failure
