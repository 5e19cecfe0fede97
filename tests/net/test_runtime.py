import asyncio
import gzip
import socket
import threading
import time

import pytest

from safefetch import AsyncFetcher, DeadlineExceeded, safe_fetch_async
from safefetch.net.connect import MAX_ATTEMPTS, connect, in_dialling_order
from safefetch.net.runtimes import BLOCKING, current_async_runtime, on_asyncio, run_blocking
from safefetch.rules.addresses import parse_address
from tests.support.origin import BODY, CHUNKED, GZIP, Repeat, chunk, head, reply
from tests.support.refusals import refused


class AsOnWindows(asyncio.SelectorEventLoop):
    def add_reader(self, *_):
        raise NotImplementedError

    add_writer = add_reader


@pytest.mark.parametrize("threads", [0, 8])
def test_a_loop_that_cannot_watch_sockets_works_too(origins, monkeypatch, threads):
    monkeypatch.setattr(on_asyncio, "_MAX_WATCHING_THREADS", threads)
    www = origins.start(tls=True)
    with asyncio.Runner(loop_factory=AsOnWindows) as runner:
        fetch = safe_fetch_async(www.serve(0.02, reply()), **origins.settings())
        assert runner.run(fetch).content == BODY
        with refused("deadline"):
            runner.run(safe_fetch_async(www.serve(9), **origins.settings(budget_seconds=0.05)))


def test_sockets_that_close_under_such_a_loop_spoil_no_later_wait(origins):
    url = origins.start().serve(0.01, reply())

    async def main():
        async with AsyncFetcher(**origins.settings()) as fetcher:
            for _ in range(20):
                brief = [fetcher.fetch(url, budget_seconds=n / 600) for n in range(1, 21)]
                for result in await asyncio.gather(*brief, return_exceptions=True):
                    assert isinstance(result, DeadlineExceeded) or result.content == BODY
            return await fetcher.fetch(url)

    with asyncio.Runner(loop_factory=AsOnWindows) as runner:
        assert runner.run(main()).content == BODY
    assert not on_asyncio._watched


@pytest.mark.anyio
@pytest.mark.parametrize(
    "script",
    [
        [head(CHUNKED), Repeat(chunk(b"x") * 20_000)],
        [head(GZIP), Repeat(gzip.compress(bytes(50_000_000)))],
    ],
    ids=["tiny chunks", "bombs"],
)
async def test_a_flood_leaves_the_event_loop_its_turns(origins, script):
    turns = 0

    async def count_turns():
        nonlocal turns
        while True:
            await asyncio.sleep(0)
            turns += 1

    settings = origins.settings(budget_bytes=None)
    async with AsyncFetcher(**settings) as f, f.stream(origins.start().serve(*script)) as response:
        counter, pieces = asyncio.create_task(count_turns()), aiter(response.stream)
        await anext(pieces)
        turns = 0
        for _ in range(160):
            await anext(pieces)
        counter.cancel()
    assert turns >= 9


def test_families_alternate_and_attempts_are_capped():
    answers = [f"2600::{n}" for n in range(1, 99)] + ["8.8.8.8"]
    order = [address.text for address in in_dialling_order(tuple(map(parse_address, answers)))]
    assert (order[:3], len(order)) == (["2600::1", "8.8.8.8", "2600::2"], MAX_ATTEMPTS)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_slow_address_is_still_waited_for_beside_later_ones(origins, anyio_backend):
    # A listener with a full backlog drops SYNs, and takes the resent one once it has room.
    slow = origins.enter_context(socket.create_server(("127.0.0.3", 0), backlog=0))
    port = slow.getsockname()[1]
    dead = origins.enter_context(socket.create_server(("127.0.0.4", port), backlog=0))
    for listener in (slow, dead):
        origins.enter_context(socket.create_connection(listener.getsockname()))
    threading.Timer(0.5, lambda: slow.accept()[0].close()).start()
    addresses = tuple(map(parse_address, ["127.0.0.3", "127.0.0.4"]))
    sock, address = await connect(addresses, port, current_async_runtime(), time.monotonic() + 20)
    sock.close()
    assert address.text == "127.0.0.3"


def test_an_address_that_fails_at_once_gives_way_to_the_next(origins):
    www = origins.start()
    addresses = tuple(map(parse_address, ["::1", www.address]))
    dialling = connect(addresses, www.port, BLOCKING, time.monotonic() + 5, "127.0.0.1")
    sock, address = run_blocking(dialling)
    sock.close()
    assert address.text == www.address
