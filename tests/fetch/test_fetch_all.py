import contextlib
import itertools
import threading
import time
from collections import Counter
from functools import partial

import anyio
import pytest

from safefetch import AsyncFetcher, Fetcher
from tests.support.origin import BODY, reply
from tests.support.refusals import wait_until


def take_blocking(settings, urls, count=None, **options):
    with Fetcher(**settings) as fetcher:
        return list(itertools.islice(fetcher.fetch_all(urls, **options), count))


def take_async(backend, settings, urls, count=None, **options):
    async def take():
        taken = []
        async with (
            AsyncFetcher(**settings) as fetcher,
            contextlib.aclosing(fetcher.fetch_all(urls, **options)) as results,
        ):
            async for result in results:
                taken.append(result)
                if len(taken) == count:
                    break
        return taken

    return anyio.run(take, backend=backend)


@pytest.fixture(params=["threads", "asyncio", "trio"])
def take(request, origins):
    run = take_blocking if request.param == "threads" else partial(take_async, request.param)
    return partial(run, origins.settings())


def test_a_failure_is_a_result(take, origins):
    www, internal = origins.start(), origins.internal()
    results = take([internal.url, "nonsense", "http://nowhere.test", www.url])
    assert {
        r.url: r.response.content if r.response else type(r.error).__name__ for r in results
    } == {
        internal.url: "Blocked",
        "nonsense": "Blocked",
        "http://nowhere.test": "ConnectError",
        www.url: BODY,
    }
    assert internal.connections == 0


def test_concurrency_is_bounded_overall_and_for_each_host(take, origins):
    lock, now, most = threading.Lock(), Counter(), Counter()

    def count(seen):
        keys = [seen.headers["host"], "all"]
        with lock:
            now.update(keys)
            most.update(now - most)
        time.sleep(0.03)
        with lock:
            now.subtract(keys)
        return reply()

    urls = [url for n in range(3) for url in [origins.start(f"h{n}").serve(count)] * 8]
    assert Counter(r.url for r in take(urls, concurrency=5, per_host=2)) == Counter(urls)
    assert 3 <= most.pop("all") <= 5
    assert max(most.values()) == 2


def test_an_endless_iterable_is_read_lazily(take, origins):
    www, drawn = origins.start(), itertools.count()
    assert len(take((www.url for _ in drawn), 5, concurrency=2, per_host=1)) == 5
    assert next(drawn) < 20


def test_mistakes_are_raised(take):
    with pytest.raises(TypeError, match="not one URL"):
        take("http://a.test")
    assert [result.error.reason for result in take([None, b"x", 3])] == ["invalid_url"] * 3
    with pytest.raises(ValueError, match="1 or more"):
        take([], concurrency=0)
    with pytest.raises(TypeError, match="budget_seconds"):
        take([], timeout=1)
    with pytest.raises(AttributeError):
        take(["http://a.test"], method=1)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_closing_the_batch_cancels_its_fetches(origins, anyio_backend):
    slow, quick = origins.start("slow"), origins.start("quick")

    async def urls():
        yield slow.serve(
            lambda _: next(iter(slow.open)).recv(1)
        )  # answers nothing until the client leaves
        yield quick.serve(lambda _: wait_until(lambda: slow.requests) or reply())

    async with AsyncFetcher(**origins.settings()) as fetcher:
        async with contextlib.aclosing(fetcher.fetch_all(urls())) as results:
            assert (await anext(results)).response.content == BODY
        await anyio.to_thread.run_sync(wait_until, lambda: not slow.open)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_crawler_feeds_its_source_from_its_results(origins, anyio_backend):
    www, seen = origins.start(), []
    send, receive = anyio.create_memory_object_stream(1)

    async def then_fail():
        async for url in receive:
            yield url
        raise LookupError

    send.send_nowait(f"{www.url}/0")
    with anyio.fail_after(10), receive, pytest.raises(LookupError):
        async with AsyncFetcher(**origins.settings()) as fetcher:
            async for result in fetcher.fetch_all(then_fail()):
                seen.append(result.response.url.path)
                send.send_nowait(f"{www.url}/{len(seen)}") if len(seen) < 3 else send.close()
    assert seen == ["/0", "/1", "/2"]
