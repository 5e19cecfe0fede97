"""Makes `pip install` work, though the interpreter and its packages are read-only.

pip is pointed at a virtual environment in the sandbox's own files. That environment also sees the
read-only packages, so pip reuses them, and it comes first on the import path, so a version that pip
installs wins. Its fixed files are links to read-only ones, which take none of the disk quota.
"""

from __future__ import annotations

import glob
import os
import shlex

from safefetch.sandbox.python_environment import PythonEnvironment

_WRITABLE = "/tmp/sandbox.packages"
_READ_ONLY = "/etc/sandbox"
# pip refuses --user in a virtual environment, and this one is the user's own already.
_PIP_COMMAND = """\
#!/bin/sh
for word; do shift; [ "$word" = --user ] || set -- "$@" "$word"; done
exec {python} -m pip "$@"
"""
# Python ships pip as a wheel even where an environment, such as one of uv's, has none installed.
_PIP_FROM_WHEEL = """\
import runpy, sys
sys.path.insert(0, {wheel!r})
del sys.modules[__name__]
if __name__ == "__main__":
    sys.modules[__name__] = type(sys)(__name__)
    runpy.run_module("pip", run_name="__main__", alter_sys=True)
import pip
"""


def _library(python: PythonEnvironment) -> str:
    return "lib/python{}.{}".format(*python.version)


def folder(python: PythonEnvironment) -> str:
    """Where installed packages go."""
    return f"{_WRITABLE}/{_library(python)}/site-packages"


def links(python: PythonEnvironment) -> dict[str, str]:
    """The links that make the virtual environment, each with its target."""
    return {
        f"{_WRITABLE}/pyvenv.cfg": f"{_READ_ONLY}/pyvenv.cfg",
        f"{_WRITABLE}/bin/python": os.path.realpath(python.executable),
        f"{folder(python)}/read-only.pth": f"{_READ_ONLY}/read-only.pth",
    }


def files(python: PythonEnvironment) -> dict[str, str]:
    home = os.path.dirname(os.path.realpath(python.executable))
    pip = _PIP_COMMAND.format(python=shlex.quote(python.executable))
    made = {
        f"{_READ_ONLY}/pyvenv.cfg": f"home = {home}\ninclude-system-site-packages = false\n",
        f"{_READ_ONLY}/read-only.pth": "".join(
            f"import site; site.addsitedir({path!a})\n" for path in python.package_folders
        ),
        f"{_READ_ONLY}/bin/pip": pip,
        f"{_READ_ONLY}/bin/pip3": pip,
    }
    if wheel := _pip_wheel(python):
        made[f"{_READ_ONLY}/lib/pip.py"] = _PIP_FROM_WHEEL.format(wheel=wheel)
    return made


def variables(python: PythonEnvironment, path: str, import_path: str | None) -> dict[str, str]:
    """pip's settings, and the two search paths with this environment added to them."""
    imports = [folder(python), import_path, _pip_wheel(python) and f"{_READ_ONLY}/lib"]
    return {
        "PATH": f"{_READ_ONLY}/bin:{path}:{_WRITABLE}/bin",
        "PYTHONPATH": os.pathsep.join(filter(None, imports)),
        "PIP_PYTHON": f"{_WRITABLE}/bin/python",
        "PIP_COMPILE": "false",  # this and the cache would double what the disk quota must hold
        "PIP_NO_CACHE_DIR": "true",
        "PIP_DISABLE_PIP_VERSION_CHECK": "true",
        "PIP_PROGRESS_BAR": "off",
        "PIP_RETRIES": "2",  # the usual five wait eight seconds for a host that is refused
    }


def _pip_wheel(python: PythonEnvironment) -> str | None:
    """The wheel to run pip from, if pip is not installed."""
    if any(os.path.isdir(f"{path}/pip") for path in python.package_folders):
        return None
    places = [f"{prefix}/{_library(python)}/ensurepip/_bundled" for prefix in python.prefixes]
    for place in (*places, "/usr/share/python-wheels"):
        if wheels := glob.glob(f"{glob.escape(place)}/pip-*.whl"):
            return max(wheels)
    return None
