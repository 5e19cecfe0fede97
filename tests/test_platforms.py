"""What has gone wrong on other platforms. These run everywhere, and matter most on Windows."""

import asyncio
import socket
import subprocess
import sys

import httpx
import pytest

from safefetch import AsyncFetcher, DeadlineExceeded, safe_fetch
from safefetch.proxy import Proxy, local_proxy
from tests.support.origin import BODY, reply

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="only Windows lacks this")


def test_a_refused_connection_is_named(origins):
    (closed := origins.start()).stop()
    with pytest.raises(httpx.ConnectError, match=r"(?i)connection.* refused"):
        safe_fetch(closed.url, **origins.settings())


def test_more_waits_than_select_can_hold_leave_the_loop_working(origins):
    www, at_once = origins.start(), 700
    mute = origins.enter_context(socket.create_server((origins.PUBLIC, 0), backlog=at_once))

    async def main():
        async with AsyncFetcher(**origins.settings()) as fetcher:
            url = f"http://{origins.PUBLIC}:{mute.getsockname()[1]}/"
            waits = [fetcher.fetch(url, budget_seconds=5) for _ in range(at_once)]
            errors = await asyncio.gather(*waits, return_exceptions=True)
            assert any(isinstance(error, DeadlineExceeded) for error in errors)
            assert all(isinstance(error, httpx.TransportError) for error in errors)
            return await fetcher.fetch(www.serve(0.05, reply()))

    assert asyncio.run(main()).content == BODY


def test_a_local_proxy_works(origins):
    www = origins.start()
    with local_proxy(origins.policy(), resolver=origins.resolve) as proxy:
        assert httpx.get(www.url, proxy=proxy.url).content == BODY


@on_windows
def test_a_proxy_on_the_default_loop_says_what_it_needs():
    async def main():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            await Proxy().start(listener)

    with pytest.raises(Exception, match="cannot watch sockets"):
        asyncio.run(main())


@on_windows
def test_proxy_workers_say_what_they_need():
    command = [sys.executable, "-m", "safefetch", "proxy", "--workers", "2"]
    done = subprocess.run(command, capture_output=True, text=True, input="", timeout=60)
    assert done.returncode and "Windows" in done.stderr and "Traceback" not in done.stderr
