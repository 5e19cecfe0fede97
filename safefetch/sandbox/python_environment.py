"""The Python that runs inside a sandbox: where its files are, and code compiled for it."""

from __future__ import annotations

import functools
import importlib.machinery
import json
import marshal
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from safefetch.rules.text import printable
from safefetch.sandbox.errors import SandboxUnavailable
from safefetch.sandbox.inside import describe

OLDEST_VERSION = (3, 10)
_ANSWER_SECONDS = 60
_COMPILE = """\
import marshal, sys
sys.stdout.buffer.write(marshal.dumps(compile(sys.stdin.buffer.read(), sys.argv[1], 'exec')))"""


class PythonEnvironment(NamedTuple):
    """What `inside.describe` reports of one interpreter."""

    executable: str  # not resolved, since a virtual environment is known by the path of its link
    version: list[int]
    prefixes: list[str]
    package_folders: list[str]  # of installed packages; editable ones lie elsewhere
    variables: dict[str, str]  # what it needs in order to find them with no other environment
    is_ours: bool = False

    def compiled(self, path: str | Path) -> bytes:
        """A source file as marshalled code, so that no sandbox spends its start compiling it."""
        if self.is_ours:
            return _compiled_here(str(path))
        return _compiled_by(self.executable, tuple(self.version), str(path))


def own_environment() -> PythonEnvironment:
    """The environment that this application runs in."""
    return PythonEnvironment(**describe.environment(), is_ours=True)


def find_environment(python: str | os.PathLike[str] | None) -> PythonEnvironment:
    """The environment of an interpreter, named by its path, its command or its folder.

    That interpreter is run outside any sandbox to ask where its files are.

    Raises:
        SandboxUnavailable: It is missing, is not Python, or is too old.
    """
    if python is None:
        return own_environment()
    given = os.path.expanduser(python)
    found = shutil.which(os.path.join(given, "bin/python") if os.path.isdir(given) else given)
    if found is None:
        raise SandboxUnavailable(f"python={given!r} names no interpreter or virtual environment")
    return _described(os.path.abspath(found), os.stat(found).st_mtime_ns)


@functools.cache
def _described(executable: str, _modified: int) -> PythonEnvironment:
    answer = _ask(executable, [Path(describe.__file__).read_text()])
    try:
        environment = PythonEnvironment(**json.loads(answer.splitlines()[-1]))
    except (IndexError, TypeError, ValueError):
        raise SandboxUnavailable(f"{executable} is not a Python interpreter") from None
    if tuple(environment.version) < OLDEST_VERSION:
        raise SandboxUnavailable(f"{executable} is too old: the sandbox needs Python 3.10 or later")
    return environment


@functools.cache
def _compiled_here(path: str) -> bytes:
    return marshal.dumps(importlib.machinery.SourceFileLoader("inside", path).get_code("inside"))


@functools.cache
def _compiled_by(executable: str, _version: tuple[int, ...], path: str) -> bytes:
    return _ask(executable, [_COMPILE, path], Path(path).read_bytes(), site=False)


def _ask(executable: str, command: list[str], source: bytes = b"", *, site: bool = True) -> bytes:
    arguments = [executable, "-I", *([] if site else ["-S"]), "-c", *command]
    try:
        done = subprocess.run(
            arguments, input=source, capture_output=True, env={}, timeout=_ANSWER_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise SandboxUnavailable(f"{executable} did not answer") from None
    if done.returncode:
        said = printable(done.stderr.decode(errors="replace").strip()[-300:])
        raise SandboxUnavailable(f"{executable} did not run as Python 3.10 or later does: {said}")
    return done.stdout
