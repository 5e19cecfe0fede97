"""Keeps a command from changing the code that confines it.

The supervisor runs unconfined and loads the proxy while the command is running. If the command
could write where modules are found, as in a project's own virtual environment, it would get out.
"""

from __future__ import annotations

import os
import site
import sys
from collections.abc import Iterator, Sequence

import httpx

import safefetch
from safefetch.sandbox.view import is_within


def paths(writable: Sequence[str]) -> Iterator[str]:
    """The real paths from which safefetch, its dependencies and Python's own modules are loaded."""
    found = [*safefetch.__path__, os.path.dirname(httpx.__path__[0]), os.path.dirname(os.__file__)]
    found += site.getsitepackages()
    if site.ENABLE_USER_SITE:
        found.append(site.getusersitepackages())
    if sys.prefix != sys.base_prefix:
        found += [f"{sys.prefix}/bin", f"{sys.prefix}/pyvenv.cfg"]
    # Not every prefix as a whole: it may be /usr, or the project's own folder.
    for prefix in map(os.path.realpath, (sys.prefix, sys.base_prefix)):
        if is_within(prefix, writable) and not any(is_within(each, [prefix]) for each in writable):
            found.append(prefix)
    return map(os.path.realpath, filter(os.path.exists, found))


def stop_importing_from(writable: Sequence[str], protected: Sequence[str]) -> None:
    """Import nothing more from a path that the command can change, or through a link that it can.

    `python -m safefetch` and an editable install both put a project's folder on `sys.path`.
    """
    if not writable:
        return
    sys.path[:] = [
        path
        for path in map(os.path.realpath, sys.path)
        if is_within(path, protected)
        or not (is_within(path, writable) or any(is_within(each, [path]) for each in writable))
    ]
    for module in list(sys.modules.values()):
        if isinstance(folders := getattr(module, "__dict__", {}).get("__path__"), list):
            folders[:] = map(os.path.realpath, folders)
