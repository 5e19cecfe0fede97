import asyncio
import errno
import linecache
import signal
import socket
import subprocess
import sys
import threading
import time
from math import inf

import anyio
import httpx
import pytest

from safefetch import Fetcher, check_host, check_url, check_url_async
from safefetch.net import resolver, workers
from safefetch.net.resolver import NoAddress, resolve, system_resolver
from safefetch.net.runtimes import BLOCKING, current_async_runtime, run_blocking
from tests.rules.judging import PUBLIC
from tests.support.refusals import ends_within, refused, wait_until


class Stuck:
    """A resolver that hangs on every name with "silent" in it."""

    def __init__(self):
        self.released, self.asked = threading.Event(), []

    def __call__(self, host):
        self.asked.append(host)
        if "silent" in host:
            self.released.wait(60)
        return [PUBLIC]


@pytest.fixture
def stuck(monkeypatch):
    """Also the system's resolver. Afterwards, nothing may be left counted or queued."""

    def getaddrinfo(host, *_, **__):
        return [(0, 0, 0, "", (address, 0)) for address in made(host.decode())]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(resolver, "_lookups", lookups := resolver._Lookups())
    monkeypatch.setattr(resolver, "MAX_LOOKUPS", 64)
    monkeypatch.setattr(resolver, "RESERVED_LOOKUPS", 16)
    yield (made := Stuck())
    made.released.set()
    wait_until(lambda: not (lookups._running or lookups._queued or lookups._joinable))


def look_up(host, asker=None, seconds=10, using=system_resolver):
    return run_blocking(resolve(using, host, BLOCKING, time.monotonic() + seconds, asker))


def ask(host, asker=None):
    return asyncio.create_task(resolve(system_resolver, host, current_async_runtime(), inf, asker))


async def ask_and_give_up(questions):
    tasks = [ask(host, asker) for host, asker in questions]
    await asyncio.sleep(0)
    wait_until(lambda: all(one.has_begun for one in resolver._lookups._running["everyone"]))
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("greedy", "most", "others"),
    [
        (lambda n: (f"{n}.silent.test", "a"), 4, [("ok.test", "a"), ("ok.x.test", "b")]),
        (lambda n: (f"silent{n}.one.test", "a"), 4, [("ok.one.test", "b")]),
        (lambda n: (f"silent{n}.one.co.uk", "a"), 4, [("bank.co.uk", "a")]),
        (lambda n: (f"silent{n}.test", "a"), 24, [("ok.test", "b")]),
        (lambda n: (f"{n}.silent.test", n), 24, [("ok.test", 1), ("ok.test", "b")]),
        (lambda n: (f"silent{n}.test", n // 30), 58, [("ok.test", "b")]),
    ],
    ids=["one site", "a shared site", "co.uk", "one asker", "many askers", "ten greedy askers"],
)
async def test_abandoned_lookups_count_until_they_end_and_starve_nobody(
    stuck, greedy, most, others
):
    await ask_and_give_up(map(greedy, range(300)))
    await ask_and_give_up(map(greedy, range(300)))
    assert 0 < len(resolver._lookups._running["everyone"]) <= most
    for host, asker in others:
        assert look_up(host, asker) == [PUBLIC]
    stuck.released.set()
    assert look_up(*greedy(0)) == [PUBLIC]
    assert len(stuck.asked) <= most + len(others) + 1  # those that gave up in the queue never ran


@pytest.mark.anyio
@pytest.mark.parametrize("askers", [1, 7, 500])
async def test_queued_lookups_run_when_there_is_room(stuck, askers):
    tasks = [ask(f"silent{n}.{n % 90}.test", n % askers) for n in range(500)]
    await asyncio.sleep(0.05)
    assert len(stuck.asked) <= resolver.MAX_LOOKUPS
    stuck.released.set()
    assert await asyncio.gather(*tasks) == [[PUBLIC]] * 500


@pytest.mark.anyio
async def test_a_name_in_a_greedy_askers_queue_still_resolves_for_others(stuck):
    await ask_and_give_up((f"silent{n}.test", "greedy") for n in range(100))
    queued = ask("bank.test", "greedy")
    await asyncio.sleep(0)
    assert look_up("bank.test", "other") == [PUBLIC]
    assert not queued.done()
    stuck.released.set()
    assert await queued == [PUBLIC]


@pytest.mark.anyio
async def test_simultaneous_system_lookups_of_a_name_are_one(stuck, monkeypatch):
    monkeypatch.setattr(resolver, "_JOIN_SECONDS", 60)
    first, *others = [ask("silent.test", asker) for asker in range(9)]
    await asyncio.sleep(0)
    first.cancel()
    await asyncio.wait([first])
    stuck.released.set()
    assert await asyncio.gather(*others) == [[PUBLIC]] * 8
    assert stuck.asked == ["silent.test"]


def test_a_final_dot_reaches_the_system_but_not_a_callers_resolver(stuck):
    look_up("a.test.")
    look_up("b.test.", using=stuck)
    assert look_up("app.localhost.") == ["127.0.0.1", "::1"]
    assert stuck.asked == ["a.test.", "b.test"]


def test_a_fetch_keeps_the_final_dot(stuck):
    check_url("http://a.test./")
    check_host("b.test.", 25)
    assert stuck.asked == ["a.test.", "b.test."]


def test_each_fetcher_has_a_share_of_its_own(stuck, origins):
    server = origins.start()

    def answer(host):
        if "silent" in host:
            stuck(host)
        return origins.resolve(host)

    settings = origins.settings(resolver=answer)
    with Fetcher(**settings) as greedy, Fetcher(**settings) as other:
        for number in range(100):
            with refused("deadline"):
                greedy.fetch(f"http://silent{number}.test/", budget_seconds=0.005)
        assert len(stuck.asked) <= 24
        assert other.fetch(server.url).status_code == 200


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
    assert subprocess.check_output([sys.executable, "-c", program], timeout=30).split() == [
        b"ended"
    ]


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_async_resolvers(anyio_backend):
    async def answer(host):
        await anyio.sleep(30 if host == "silent.test" else 0)
        if host == "failing.test":
            raise TimeoutError
        return [PUBLIC]

    for given in (answer, lambda host: answer(host)):
        assert (await check_url_async("http://a.test", resolver=given)).addresses == (PUBLIC,)
        with ends_within(2), refused("deadline"):
            await check_url_async("http://silent.test", resolver=given, budget_seconds=0.1)
        with pytest.raises(httpx.ConnectError):
            await check_url_async("http://failing.test", resolver=given)
    with pytest.raises(TypeError, match="async interfaces"):
        check_url("http://a.test", resolver=answer)


@pytest.mark.parametrize("seconds", [None, 5])
@pytest.mark.parametrize("failing", [{}.__getitem__, {}.get, lambda _: []])
def test_any_failure_of_a_resolver_is_a_connect_error(failing, seconds):
    with pytest.raises(httpx.ConnectError, match="no address"):
        check_url("http://a.test", resolver=failing, budget_seconds=seconds)


def test_no_address_is_chained_to_the_resolvers_error():
    with pytest.raises(NoAddress) as caught:
        look_up("a.test", using={}.__getitem__)
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.fixture(params=[ValueError, TimeoutError, RuntimeError, KeyboardInterrupt])
def time_limit(request):
    """What SIGUSR1 raises, as a task queue's soft time limit would."""

    def handler(*_):
        raise request.param("the task's own limit")

    previous = signal.signal(signal.SIGUSR1, handler)
    yield request.param
    signal.signal(signal.SIGUSR1, previous)


@pytest.mark.unix
@pytest.mark.parametrize("seconds", [20, inf])
def test_a_signal_handlers_error_is_not_taken_for_the_resolvers(stuck, time_limit, seconds):
    def signalling(host):
        time.sleep(0.02)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return stuck(host)

    with pytest.raises(time_limit, match="own limit"):
        look_up("silent.test", using=signalling, seconds=seconds)


@pytest.mark.unix
def test_nor_when_it_lands_inside_an_async_resolver(time_limit):
    async def signalling(_host):
        signal.raise_signal(signal.SIGUSR1)

    async def main():
        with pytest.raises(time_limit, match="own limit"):
            await resolve(signalling, "a.test", current_async_runtime(), inf)

    asyncio.run(main())


def test_an_interrupt_at_any_line_leaks_no_share_and_no_thread(stuck, monkeypatch):
    monkeypatch.setattr(workers, "_IDLE_SECONDS", 0.05)
    monkeypatch.setattr(workers, "start_on_thread", workers._Workers().start)
    before, tracer = set(threading.enumerate()), sys.gettrace()
    lines = {name: linecache.getlines(name) for name in (resolver.__file__, workers.__file__)}

    def interrupt(frame, event, _argument):
        nonlocal countdown
        if (source := lines.get(frame.f_code.co_filename)) is None:
            return None
        # Python delivers no signal between a block's end and its lock's release.
        if event == "line" and "with self._lock" not in source[frame.f_lineno - 1]:
            countdown -= 1
            if countdown == 0:
                raise KeyboardInterrupt
        return interrupt

    for line in range(1, 120):
        countdown = line
        sys.settrace(interrupt)
        try:
            look_up(f"{line}.test", using=stuck)
        except KeyboardInterrupt:
            assert countdown == 0
        finally:
            sys.settrace(tracer)
        wait_until(lambda: not resolver._lookups._running)
    assert countdown > 0  # the last went through, so every line had its turn
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_with_no_thread_to_be_had_the_error_says_so(monkeypatch, stuck):
    def refuse(_thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(workers, "start_on_thread", workers._Workers().start)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    for _ in range(100):
        with pytest.raises(OSError, match="cannot start another thread") as caught:
            look_up("a.test")
    assert caught.value.errno == errno.EAGAIN


def test_idle_threads_are_reused_and_then_end(monkeypatch):
    monkeypatch.setattr(workers, "_IDLE_SECONDS", 1)
    pool, ran_on = workers._Workers(), []
    for count in (1, 2):
        pool.start(lambda: ran_on.append(threading.current_thread()))
        wait_until(lambda count=count: len(ran_on) == count and pool._idle)
    assert ran_on[0] is ran_on[1]
    wait_until(lambda: not ran_on[0].is_alive())
