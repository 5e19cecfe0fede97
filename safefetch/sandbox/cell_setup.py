"""What a sandbox for cells needs beyond isolation: its program, its variables and its files."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from safefetch.sandbox import capacity, command, packages
from safefetch.sandbox.python_environment import PythonEnvironment
from safefetch.sandbox.quotas import Quotas

_INSIDE = Path(__file__).with_name("inside")
_MODULES = (
    "interpreter",
    "replies",
    "streams",
    "magics",
    "display",
    "library_patches",
    "ipython_display",
)
_VARIABLES = {
    "PYTHONUNBUFFERED": "1",  # so that the output of a cell that is killed has left it
    "PYTHONDONTWRITEBYTECODE": "1",
    "MPLBACKEND": "agg",
    "COLUMNS": "200",  # at the usual 80, pandas leaves out the middle columns of most tables
}
# A first plot loads fonts and a dozen more modules, which takes longer than drawing does.
_PRELOAD = """
import sys
for name in modules:
    __import__(name)
if "matplotlib.pyplot" in sys.modules:
    if "pandas" in sys.modules:
        sys.modules["pandas"].DataFrame({"a": [1, 2]}).plot()
    sys.modules["matplotlib.pyplot"].title("a")
    sys.modules["matplotlib.pyplot"].show()
    sys.modules["matplotlib.pyplot"].figure()  # or a first `savefig` would save that plot
"""


class CellSetup(NamedTuple):
    program: tuple[bytes, tuple[object, ...]]
    env: dict[str, str]
    files: dict[str, str]


def cell_setup(python: PythonEnvironment, quotas: Quotas, env: Mapping[str, str]) -> CellSetup:
    """`env` is the caller's. It wins, except that its two search paths are added to."""
    cores = capacity.choose_cores(quotas)
    modules = {name: python.compiled(_INSIDE / f"{name}.py") for name in _MODULES}
    arguments = (modules, cores, packages.folder(python), packages.links(python))
    chosen = dict(env)
    path = chosen.pop("PATH", f"{os.path.dirname(python.executable)}:{command.SYSTEM_PATH}")
    import_path = chosen.pop("PYTHONPATH", python.variables.get("PYTHONPATH"))
    for_pip = packages.variables(python, path, import_path)
    return CellSetup(
        program=(python.compiled(_INSIDE / "importer.py"), arguments),
        env={**_VARIABLES, **capacity.variables(), **for_pip, **chosen},
        files={**capacity.files(quotas, len(cores)), **packages.files(python)},
    )


def preload_source(modules: Sequence[str]) -> bytes:
    """A cell that imports `modules` and leaves no name behind."""
    return f"exec({_PRELOAD!r}, {{'modules': {list(modules)!r}}})".encode()
