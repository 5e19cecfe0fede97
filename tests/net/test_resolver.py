import asyncio
import socket
import subprocess
import sys
import threading

import anyio
import httpx
import pytest

from safefetch import check_url, check_url_async
from safefetch.net import resolver, workers
from tests.rules.judging import PUBLIC
from tests.support.refusals import ends_within, refused, wait_until


class Stuck:
    """A resolver that hangs on the names under silent.test."""

    def __init__(self):
        self.released, self.asked = threading.Event(), []

    def __call__(self, host):
        if host.endswith(".silent.test"):
            self.asked.append(host)
            self.released.wait(20)
        return [PUBLIC]


@pytest.fixture
def stuck(monkeypatch):
    monkeypatch.setattr(resolver, "_lookups", resolver._Lookups())
    monkeypatch.setattr(resolver, "MAX_LOOKUPS", 6)
    monkeypatch.setattr(resolver, "MAX_LOOKUPS_PER_SITE", 4)
    yield (made := Stuck())
    made.released.set()


def test_stuck_lookups_neither_pile_up_nor_starve_other_sites(stuck):
    for number in range(20):
        with refused("deadline"):
            check_url(f"http://{number}a.silent.test", resolver=stuck, budget_seconds=0.005)
    assert check_url("http://a.test", resolver=stuck, budget_seconds=5).addresses == (PUBLIC,)
    stuck.released.set()
    assert check_url("http://b.silent.test", resolver=stuck, budget_seconds=5)
    assert len(stuck.asked) == 5  # those that gave up in the queue never ran


@pytest.mark.anyio
async def test_queued_lookups_run_when_there_is_room(stuck):
    checks = [check_url_async(f"http://{n}a.silent.test", resolver=stuck) for n in range(10)]
    asyncio.get_running_loop().call_later(0.05, stuck.released.set)
    assert len(await asyncio.gather(*checks)) == 10


@pytest.mark.anyio
async def test_simultaneous_system_lookups_of_a_name_are_one(monkeypatch, stuck):
    def getaddrinfo(host, *_, **__):
        return [(0, 0, 0, "", (address, 0)) for address in stuck(host.decode())]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    asyncio.get_running_loop().call_later(0.05, stuck.released.set)
    targets = await asyncio.gather(*(check_url_async("http://faß.silent.test.") for _ in range(9)))
    assert {target.addresses for target in targets} == {(PUBLIC,)}
    assert stuck.asked == ["xn--fa-hia.silent.test"]


def test_a_stuck_lookup_does_not_delay_exit():
    program = """if True:
        import asyncio, time, safefetch
        check = safefetch.check_url_async(
            "http://a.test", resolver=lambda _: time.sleep(60), budget_seconds=0.05)
        try:
            asyncio.run(check)
        except safefetch.BudgetExceeded:
            print("ended")
    """
    assert subprocess.check_output([sys.executable, "-c", program], timeout=30) == b"ended\n"


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_async_resolvers(anyio_backend):
    async def resolve(host):
        await anyio.sleep(30 if host == "silent.test" else 0)
        if host == "failing.test":
            raise TimeoutError
        return [PUBLIC]

    for given in (resolve, lambda host: resolve(host)):
        assert (await check_url_async("http://a.test", resolver=given)).addresses == (PUBLIC,)
        with ends_within(2), refused("deadline"):
            await check_url_async("http://silent.test", resolver=given, budget_seconds=0.1)
        with pytest.raises(httpx.ConnectError):
            await check_url_async("http://failing.test", resolver=given)
    with pytest.raises(TypeError, match="async interfaces"):
        check_url("http://a.test", resolver=resolve)


@pytest.mark.parametrize("seconds", [None, 5])
@pytest.mark.parametrize("failing", [{}.__getitem__, {}.get, lambda _: []])
def test_any_failure_of_a_resolver_is_a_connect_error(failing, seconds):
    with pytest.raises(httpx.ConnectError, match="no address"):
        check_url("http://a.test", resolver=failing, budget_seconds=seconds)


def test_a_process_with_no_threads_left_gets_an_error(monkeypatch, stuck):
    def refuse(_job):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(resolver, "start_on_thread", refuse)
    for _ in range(10):
        with pytest.raises(httpx.ConnectError):
            check_url("http://a.test", resolver=stuck)


def test_idle_threads_end(monkeypatch):
    monkeypatch.setattr(workers, "_IDLE_SECONDS", 0.01)
    ran_on = []
    workers._Workers().start(lambda: ran_on.append(threading.current_thread()))
    wait_until(lambda: ran_on and not ran_on[0].is_alive())
