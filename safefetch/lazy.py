"""Lets a package load each of its public names when it is first used.

A command then pays only for the parts that it needs: `safefetch exec` starts its command sooner
than the clients would load.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from importlib import import_module


def lazy_names(
    package: str, names_by_module: Mapping[str, str]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, given the names, spaced, in each of its modules."""
    modules = {name: module for module, names in names_by_module.items() for name in names.split()}
    loaded = vars(sys.modules[package])

    def load(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return loaded.setdefault(name, getattr(import_module(f"{package}.{modules[name]}"), name))

    return load, lambda: sorted({*loaded, *modules})
