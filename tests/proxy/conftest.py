import asyncio
import contextlib

import pytest

from safefetch.proxy import server
from safefetch.proxy.poller import Poller
from tests.proxy.rig import RawServer, Running


@pytest.fixture
def new_loop():
    return asyncio.new_event_loop


@pytest.fixture(params=["asyncio", "uvloop", "without epoll"])
def each_loop(request, monkeypatch):
    """A module returns this from its own `new_loop` to run on every kind of loop."""
    if request.param == "uvloop":
        return pytest.importorskip("uvloop").new_event_loop
    if request.param == "without epoll":
        monkeypatch.setattr(server, "BestPoller", Poller)
    return asyncio.new_event_loop


@pytest.fixture
def start(origins, new_loop):
    """Starts a proxy that treats `origins.PUBLIC` as the internet."""
    with contextlib.ExitStack() as cleanup:

        def start(policy=None, resolver=origins.resolve, **options):
            return Running(policy or origins.policy(), resolver, new_loop, cleanup, **options)

        yield start


@pytest.fixture
def proxy(start):
    return start()


@pytest.fixture
def site(origins):
    return origins.start()


@pytest.fixture
def raw(origins):
    return RawServer(origins)
