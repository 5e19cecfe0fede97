"""Client CPU for each fetch over HTTPS, beside the peers. Arguments pick rows by number."""

import asyncio
import contextlib
import inspect
import itertools
import sys

import aiohttp
import httpx
import httpx2
import safehttpx
import ssrfguard
import ssrfguard.httpx

import safefetch
import safefetch.httpx2
from benchmarks.rig import DOMAIN, beside, nginx, print_head, print_row, trust

ROUNDS = 15
NEW_HOSTS = "a new host for each fetch"
POLICY = safefetch.Policy(allow_networks=["127.0.0.1"])


class Contenders:
    """Each method makes a client, and gives a function from a URL to the body."""

    def __init__(self, site, stack, runner):
        self.stack, self.runner = stack, runner
        self.their_policy = ssrfguard.Policy(
            allowed_networks=("127.0.0.0/8",), allowed_ports=frozenset({site.port})
        )

    def _sync(self, client, method="get"):
        get = getattr(self.stack.enter_context(client), method)
        return lambda url: get(url).content

    def _async(self, client, method="get"):
        self.stack.callback(lambda: self.runner.run(client.aclose()))

        async def get(url):
            return (await getattr(client, method)(url)).content

        return get

    def fetcher(self):
        return self._sync(safefetch.Fetcher(policy=POLICY), "fetch")

    def async_fetcher(self):
        return self._async(safefetch.AsyncFetcher(policy=POLICY), "fetch")

    def async_fetcher_text(self):
        fetcher = safefetch.AsyncFetcher(policy=POLICY)
        self.stack.callback(lambda: self.runner.run(fetcher.aclose()))

        async def get(url):
            response = await fetcher.fetch(url)
            return response.headers["ETag"] and response.text

        return get

    def transport(self):
        return self._sync(httpx.Client(transport=safefetch.SafeTransport(policy=POLICY)))

    def client(self):
        return self._sync(safefetch.Client(policy=POLICY))

    def async_transport(self):
        return self._async(httpx.AsyncClient(transport=safefetch.AsyncSafeTransport(policy=POLICY)))

    def async_transport2(self):
        return self._async(safefetch.httpx2.AsyncClient(policy=POLICY))

    def safe_fetch(self):
        return lambda url: safefetch.safe_fetch(url, policy=POLICY).content

    def ssrfguard(self):
        return self._sync(ssrfguard.httpx.Client(policy=self.their_policy))

    def async_ssrfguard(self):
        return self._async(ssrfguard.httpx.AsyncClient(policy=self.their_policy))

    def no_io(self):
        """What httpx's client costs above any transport."""
        answer = httpx.MockTransport(lambda _: httpx.Response(200, content=bytes(1000)))
        return self._async(httpx.AsyncClient(transport=answer))

    def httpx(self):
        return self._sync(httpx.Client())

    def httpx2(self):
        return self._async(httpx2.AsyncClient())

    def safehttpx(self):
        async def get(url):
            return (await safehttpx.get(url, domain_whitelist=[f"*.{DOMAIN}"])).content

        return get

    def aiohttp_text(self):
        return self.aiohttp(as_text=True)

    def aiohttp(self, as_text=False):
        async def start():
            return aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=trust()))

        session = self.runner.run(start())
        self.stack.callback(lambda: self.runner.run(session.close()))

        async def get(url):
            async with session.get(url) as response:
                if as_text:
                    return response.headers["ETag"] and await response.text()
                return await response.read()

        return get


NAMES = {
    "ssrfguard": "ssrfguard",
    "async_ssrfguard": "ssrfguard",
    "no_io": "httpx's client with no I/O at all",
    "safehttpx": "safehttpx",
    "httpx": "unguarded httpx",
    "httpx2": "unguarded httpx2",
    "aiohttp": "unguarded aiohttp",
    "aiohttp_text": "unguarded aiohttp",
}
# Title, our contender, its peers, page size, at once, fetches in a round, mode
ROWS = [
    ("`Fetcher`, 1 kB, keep-alive", "fetcher", "ssrfguard httpx", 1000, 1, 500, None),
    ("`AsyncFetcher`, 1 kB, one at a time", "async_fetcher", "aiohttp async_ssrfguard", 1000, 1, 400, None),
    ("`AsyncFetcher`, 1 kB, 50 at once", "async_fetcher", "aiohttp httpx2 async_ssrfguard", 1000, 50, 500, None),
    ("the same, reading a header and the text", "async_fetcher_text", "aiohttp_text", 1000, 50, 1000, None),
    ("`AsyncFetcher`, 100 kB, 50 at once", "async_fetcher", "aiohttp httpx2", 100_000, 50, 500, None),
    ("`AsyncFetcher`, 100 kB, a new host each time, 20 at once", "async_fetcher", "aiohttp async_ssrfguard", 100_000, 20, 200, NEW_HOSTS),
    ("`Fetcher`, 100 kB, a new host each time", "fetcher", "ssrfguard httpx", 100_000, 1, 100, NEW_HOSTS),
    ("`safe_fetch(url)` called repeatedly, 1 kB", "safe_fetch", "httpx safehttpx", 1000, 1, 300, None),
    ("`SafeTransport`, 1 kB, keep-alive", "transport", "httpx ssrfguard", 1000, 1, 500, None),
    ("`Client`, 1 kB, keep-alive", "client", "httpx", 1000, 1, 500, None),
    ("`AsyncSafeTransport`, 1 kB, 50 at once", "async_transport", "httpx2 async_ssrfguard no_io", 1000, 50, 500, None),
    ("httpx2 `AsyncClient`, 1 kB, 50 at once", "async_transport2", "httpx2", 1000, 50, 500, None),
]  # fmt: skip


def workload(get, runner, urls, size, at_once, count):
    def blocking():
        for url in itertools.islice(urls, count):
            assert len(get(url)) == size
        return count

    async def worker(batch):
        for url in batch:
            assert len(await get(url)) == size

    async def concurrent():
        batch = itertools.islice(urls, count)
        await asyncio.gather(*(worker(batch) for _ in range(at_once)))
        return count

    return (lambda: runner.run(concurrent())) if inspect.iscoroutinefunction(get) else blocking


def measure(site, title, ours, peers, size, at_once, count, mode):
    url = site.add(f"page{size}", size)
    fresh = (site.url(f"page{size}", f"host{number}") for number in itertools.count())
    urls = fresh if mode == NEW_HOSTS else itertools.repeat(url)

    with asyncio.Runner() as runner, contextlib.ExitStack() as stack:
        contenders = Contenders(site, stack, runner)
        work = [
            workload(getattr(contenders, name)(), runner, urls, size, at_once, fetches)
            for name in [ours, *peers.split()]
            for fetches in [10 if name == "safehttpx" else count]
        ]
        our_cost, costs = beside(work, ROUNDS)
    for peer, (cost, ratio) in zip(peers.split(), costs, strict=True):
        figures = [f"{each.cpu * 1e6:,.0f} ({each.wall * 1e6:,.0f})" for each in (our_cost, cost)]
        print_row(title, NAMES[peer], *figures, f"{ratio:.2f}")


def main(chosen):
    with nginx() as site:
        print_head("Work", "Peer", "Our CPU (wall), µs", "Its CPU (wall), µs", "Times less CPU")
        for number, row in enumerate(ROWS, 1):
            if not chosen or str(number) in chosen:
                measure(site, *row)


if __name__ == "__main__":
    main(sys.argv[1:])
