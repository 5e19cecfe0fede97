import contextlib
import os

import pytest

from tests.sandbox.conftest import why_unavailable
from tests.server.support import Service


@pytest.fixture(scope="session")
def can_sandbox():
    """Skip with the reason. In CI, which must skip none of this, fail with it."""
    if reason := why_unavailable():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="package")
def service(can_sandbox, tmp_path_factory):
    """One service with default quotas, for the tests that leave it as they found it."""
    started = Service(tmp_path_factory.mktemp("service"), "--warm=1")
    try:
        yield started.wait_until_listening()
    finally:
        started.stop()


@pytest.fixture
def serve(can_sandbox, tmp_path_factory):
    """Starts services with the given flags."""
    with contextlib.ExitStack() as stack:

        def serve(*flags, **options):
            started = Service(tmp_path_factory.mktemp("service"), *flags, **options)
            stack.callback(started.stop)
            return started.wait_until_listening()

        yield serve


@pytest.fixture
def box(service):
    with service.sandbox() as started:
        yield started
