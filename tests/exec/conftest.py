import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.exec.support import Exec

if sys.platform == "linux":
    from tests.sandbox.support import ORDINARY_USER, ordinary_user
else:
    collect_ignore_glob = ["test_*.py"]


@functools.cache
def why_unavailable():
    command = [sys.executable, "-m", "safefetch", "exec", "true"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return done.stderr if done.returncode else None


@pytest.fixture
def folder():
    """Skip with the reason where nothing can be confined. In CI, fail with it."""
    if reason := why_unavailable():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with tempfile.TemporaryDirectory(prefix="exec-") as name:
        yield Path(name).resolve()


@pytest.fixture
def run(folder, origins):
    return Exec(folder, origins)


@pytest.fixture(params=["caller", "ordinary user", "root in that user's folder"])
def run_as_either(request, folder, origins):
    if request.param == "caller":
        yield Exec(folder, origins)
        return
    if os.geteuid() != 0:
        pytest.skip("the caller is an ordinary user")
    with ordinary_user(delegated=False) as prefix:
        run = Exec(folder, origins, prefix if request.param == "ordinary user" else ())
        for path in (folder, *folder.rglob("*")):
            os.chown(path, ORDINARY_USER, ORDINARY_USER)
        yield run
