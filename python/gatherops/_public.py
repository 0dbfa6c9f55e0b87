"""Keeps private paths out of pickles, reprs and tracebacks."""

import inspect
import sys


def name_publicly(module_name: str) -> None:
    """Give the functions and classes that a module exports its name as their `__module__`."""
    module = sys.modules[module_name]
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.isfunction(member) or inspect.isclass(member):
            member.__module__ = module_name
