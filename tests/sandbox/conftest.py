import contextlib
import functools
import os

import pytest

from safefetch.errors import MissingExtra
from safefetch.sandbox import Quotas, Sandbox, SandboxUnavailable


@functools.cache
def why_unavailable():
    try:
        with Sandbox():
            return None
    except (SandboxUnavailable, MissingExtra) as error:
        return str(error)


@pytest.fixture
def can_sandbox():
    """Skip with the reason. In CI, which must skip none of this, fail with it."""
    if reason := why_unavailable():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture
def start(can_sandbox):
    """Starts sandboxes. It takes quotas and the other options alike as keywords."""
    with contextlib.ExitStack() as stack:

        def start(**options):
            quotas = {name: options.pop(name) for name in Quotas.__slots__ if name in options}
            return stack.enter_context(Sandbox(quotas=Quotas(**quotas), **options))

        yield start


@pytest.fixture
def box(start):
    return start()
