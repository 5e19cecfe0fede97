import asyncio
import contextlib
import gc
import os
import socket
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import httpx
import pytest
import trio

from safefetch import AsyncFetcher, Client, Fetcher, Policy, safe_fetch, safe_fetch_async
from safefetch.client.pool import Lease, Pool
from safefetch.net.runtimes import BLOCKING, run_blocking
from tests.support.origin import (
    BODY,
    CHUNKED,
    HANG_UP,
    chunk,
    client_context,
    head,
    redirect,
    reply,
)
from tests.support.refusals import ends_within, refused, wait_until

ONE = httpx.Limits(max_connections=1)
RESPONSES = {
    "sized": [reply()],
    "ending in a blank line": [reply(b"a\r\n\r\n")],
    "empty": [head(status=204)],
    "chunked": [head(CHUNKED) + chunk(BODY) + chunk(b"")],
    "in pieces": [reply()[:-8], 0.01, reply()[-8:]],
    "chunked in pieces": [head(CHUNKED), chunk(BODY), b"0\r\n", 0.01, b"\r\n"],
}


def echo_target(seen):
    return reply(seen.target.encode())


@pytest.fixture(params=[False, True], ids=["http", "https"])
def www(request, origins):
    return origins.start(tls=request.param)


@pytest.mark.parametrize("name", RESPONSES)
def test_connections_are_reused(origins, www, name):
    url = www.serve(redirect(www.serve(*RESPONSES[name])))
    for _ in range(3):
        assert safe_fetch(url, **origins.settings()).is_success
    assert (www.connections, origins.lookups) == (1, [www.name])


@pytest.mark.parametrize("surplus", [reply(b"wrong"), b"HTTP/1.1 500 ", head(status=204), b"\n"])
@pytest.mark.parametrize("name", RESPONSES)
def test_bytes_after_a_response_never_answer_the_next(origins, www, name, surplus):
    *steps, last = RESPONSES[name]
    with Fetcher(**origins.settings()) as fetcher:
        fetcher.fetch(www.serve(*steps, last + surplus))
        assert fetcher.fetch(www.url, method="POST").content == BODY
    assert www.accepted == 2


def test_bytes_that_arrive_while_idle_never_answer_the_next(origins, www):
    sent = threading.Event()
    with Fetcher(**origins.settings()) as fetcher:
        fetcher.fetch(www.serve(reply(), 0.02, reply(b"wrong"), lambda _: sent.set() or b""))
        sent.wait(5)
        assert fetcher.fetch(www.url).content == BODY


def test_connections_are_never_shared_across_settings(origins):
    www = origins.start(tls=True)
    safe_fetch(www.url, **origins.settings())
    with refused("private_address"):
        safe_fetch(www.url, **origins.settings(policy=Policy()))
    with pytest.raises(httpx.ConnectError, match="no address"):
        safe_fetch(www.url, **origins.settings(resolver=lambda _: []))
    with pytest.raises(httpx.ConnectError, match="certificate"):
        safe_fetch(www.url, **origins.settings(verify=True))
    safe_fetch(www.url, **origins.settings(verify=client_context()))
    assert [seen.connection for seen in www.requests] == [1, 3]


def test_an_unhashable_resolver_will_do(origins, www):
    class Table(dict):
        __call__ = dict.get

    settings = origins.settings(resolver=Table(origins.dns))
    assert [safe_fetch(www.url, **settings).content for _ in range(2)] == [BODY] * 2
    assert www.connections == 1


def test_a_connection_that_the_server_closed_fails_nothing(origins, www):
    with Fetcher(**origins.settings()) as fetcher:
        fetcher.fetch(www.url)
        www.hang_up()
        assert fetcher.fetch(www.url, method="POST").content == BODY


def test_only_an_idempotent_request_is_repeated_after_a_close_in_flight(origins, www):
    url = www.serve(lambda seen: HANG_UP if seen.connection < 3 else reply())
    with Fetcher(**origins.settings()) as fetcher:
        fetcher.fetch(www.url)
        with pytest.raises(httpx.RemoteProtocolError):
            fetcher.fetch(url, method="POST")
        fetcher.fetch(www.url)
        assert fetcher.fetch(url, method="PUT", content=b"x").content == BODY
    assert [seen.method for seen in www.requests] == ["GET", "POST", "GET", "PUT", "PUT"]


def test_threads_get_their_own_responses(origins, www):
    url = www.serve(echo_target, path="/")
    with (
        Fetcher(**origins.settings(limits=httpx.Limits(max_connections=3))) as fetcher,
        ThreadPoolExecutor(16) as threads,
    ):
        bodies = list(threads.map(lambda n: fetcher.fetch(f"{url}?{n}").text, range(300)))
    assert bodies == [f"/?{n}" for n in range(300)]
    assert www.connections <= 3


def test_asyncio_and_trio_take_turns_on_one_pool(origins, www):
    fetch = partial(safe_fetch_async, www.url, **origins.settings())
    responses = [asyncio.run(fetch()), trio.run(fetch), asyncio.run(fetch()), trio.run(fetch)]
    assert [response.content for response in responses] == [BODY] * 4
    assert www.connections == 2


@pytest.mark.unix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_makes_its_own_connections(origins, www):
    settings = origins.settings()
    safe_fetch(www.url, **settings)
    if (child := os.fork()) == 0:
        try:
            os._exit(safe_fetch(www.url, **settings, budget_seconds=5).status_code)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 200
    safe_fetch(www.url, **settings)
    assert [seen.connection for seen in www.requests] == [1, 2, 1]


def test_idle_connections_are_bounded_and_expire(origins):
    hosts = [origins.start(f"h{number}") for number in range(4)]
    with Fetcher(**origins.settings(limits=httpx.Limits(max_keepalive_connections=2))) as fetcher:
        for host in hosts:
            fetcher.fetch(host.url)
        wait_until(lambda: [len(host.open) for host in hosts] == [0, 0, 1, 1])
    wait_until(lambda: not any(host.open for host in hosts))
    with pytest.raises(RuntimeError, match="close"):
        fetcher.fetch(hosts[0].url)
    with Fetcher(**origins.settings(limits=httpx.Limits(keepalive_expiry=0))) as fetcher:
        fetcher.fetch(hosts[0].url)
        fetcher.fetch(hosts[0].url)
    assert hosts[0].connections == 3


def in_waves_of(size, www):
    together = threading.Barrier(size)
    return www.serve(lambda _: together.wait(20) * b"", reply())


def test_one_origin_cannot_fill_the_idle_pool(origins):
    www = origins.start()
    with Fetcher(**origins.settings()) as fetcher, ThreadPoolExecutor(70) as threads:
        assert all(threads.map(fetcher.fetch, [in_waves_of(70, www)] * 70))
        wait_until(lambda: len(www.open) == 64)


def test_a_wide_batch_keeps_its_connections_until_it_ends(origins):
    www = origins.start()
    with Fetcher(**origins.settings()) as fetcher:
        for result in fetcher.fetch_all(
            [in_waves_of(120, www)] * 360, concurrency=120, per_host=None
        ):
            assert result.response
        assert www.connections == 120
        wait_until(lambda: len(www.open) == 100)


def test_a_batch_over_many_hosts_does_not_double_its_sockets(origins):
    www, held = origins.start(), []

    def count_open():
        with contextlib.suppress(AssertionError):  # the server notices a close a moment later
            wait_until(lambda: len(www.open) <= 160, 2)
        held.append(len(www.open))

    together = threading.Barrier(60, action=count_open)
    url = www.serve(lambda _: together.wait(20) * b"", reply())
    urls = [url.replace("www", f"h{number}") for number in range(240)]
    with Fetcher(**origins.settings(resolver=lambda _: [www.address])) as fetcher:
        assert all(result.response for result in fetcher.fetch_all(urls, concurrency=60))
    assert max(held) == 160


def test_the_wait_for_a_slot_is_under_the_deadline(origins, www):
    with Fetcher(**origins.settings(limits=ONE)) as fetcher:
        with fetcher.stream(www.url), refused("deadline"):
            fetcher.fetch(www.url, budget_seconds=0.05)
        assert fetcher.fetch(www.url, budget_seconds=5).content == BODY


def test_an_abandoned_response_gives_its_slot_back(origins, www):
    with Client(**origins.settings(limits=ONE)) as client:
        client.send(client.build_request("GET", www.url), stream=True)
        gc.collect()
        assert client.get(www.url).content == BODY


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_cancellation_at_any_point_leaks_nothing(origins, www, anyio_backend):
    url = www.serve(
        0.002, head(CHUNKED), 0.002, lambda seen: chunk(seen.target.encode()), chunk(b"")
    )
    async with AsyncFetcher(**origins.settings(limits=ONE, budget_seconds=10)) as fetcher:

        async def fetch_for(seconds):
            with anyio.move_on_after(seconds):
                assert (await fetcher.fetch(f"{url}?{seconds}")).text.endswith(f"?{seconds}")

        for step in range(30):
            async with anyio.create_task_group() as group:
                group.start_soon(fetch_for, step / 3000)
                group.start_soon(fetch_for, step / 2000)
        assert (await fetcher.fetch(www.url)).content == BODY
    wait_until(lambda: not www.open)


def test_a_cancelled_handshake_closes_its_socket(origins):
    origins.dns["mute.site.test"] = [origins.PUBLIC]
    with socket.create_server((origins.PUBLIC, 0)) as mute:
        url = f"https://mute.site.test:{mute.getsockname()[1]}/"
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(safe_fetch_async(url, **origins.settings()), 0.5))
        with mute.accept()[0] as accepted:
            accepted.settimeout(5)
            assert accepted.recv(65536)
            assert accepted.recv(1) == b""


@pytest.mark.anyio
async def test_closing_a_response_under_its_reader_is_an_error_not_an_end(origins, www):
    url = www.serve(head("Connection: close"), BODY, 20)
    async with AsyncFetcher(**origins.settings()) as fetcher, fetcher.stream(url) as response:
        reader = asyncio.create_task(response.aread())
        await asyncio.sleep(0.05)
        await response.aclose()
        with ends_within(10), pytest.raises(httpx.ReadError):
            await reader


def test_a_slot_freed_by_the_collector_wakes_the_next_waiter():
    pool = Pool(ONE)
    first, second = [Lease(pool, "a")], Lease(pool, "a")
    assert pool.admit(first[0], BLOCKING) is None
    collecting = types.SimpleNamespace(signal=lambda: first.clear() or BLOCKING.signal())
    run_blocking(pool.admit(second, collecting).wait(time.monotonic() + 1))
    assert list(pool.busy) == [second.key]


@pytest.mark.unix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_closes_an_inherited_response_leaves_the_parents_alone(origins, www):
    forked = threading.Event()
    url = www.serve(head("Connection: close"), lambda _: forked.wait(10) * BODY)
    with (
        Fetcher(**origins.settings()) as fetcher,
        fetcher.stream(url) as response,
        ThreadPoolExecutor() as threads,
    ):
        body = threads.submit(response.read)
        time.sleep(0.05)
        if (child := os.fork()) == 0:
            try:
                response.close()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        forked.set()
        assert body.result() == BODY


def test_a_fetch_works_at_exit(origins):
    program = """if True:
        import atexit, sys
        def fetch():
            print(safe_fetch(sys.argv[1], policy=Policy(allow_networks=["127.0.0.1"])).status_code)
        atexit.register(fetch)
        from safefetch import Policy, safe_fetch
        fetch()
    """
    url = f"http://127.0.0.1:{origins.start().port}"
    assert subprocess.check_output([sys.executable, "-c", program, url]).split() == [b"200"] * 2
