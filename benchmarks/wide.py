"""The other client interfaces, at small and large sizes. Arguments pick sections by name."""

import asyncio
import contextlib
import itertools
import os
import resource
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from ipaddress import IPv4Address
from pathlib import Path
from statistics import median

import httpx
import trio

import safefetch
from benchmarks.rig import chunked_page, interleaved, nginx, print_head, print_row, timed, trust

POLICY = safefetch.Policy(allow_networks=["127.0.0.1"])
UNLIMITED = {"policy": POLICY, "budget_bytes": None, "budget_seconds": None}


def compare(title, ours, other_name, other, rounds=5, unit=("µs", 1e6)):
    mine, theirs = (cost.cpu for cost in interleaved([ours, other], rounds))
    name, scale = unit
    figures = (f"{mine * scale:,.0f} {name}", f"{other_name}: {theirs * scale:,.0f} {name}")
    print_row(title, *figures, f"{mine / theirs:.2f}")


def repeat(call, times):
    def work():
        for number in range(times):
            call(number)
        return times

    return work


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


@contextlib.contextmanager
def memory_growth(title):
    start, samples, done = resident_mb(), [], threading.Event()

    def sample():
        while not done.wait(0.02):
            samples.append(resident_mb())

    (sampler := threading.Thread(target=sample)).start()
    yield
    done.set()
    sampler.join()
    print_row(f"{title}: peak memory growth", f"{max(start, *samples) - start:.1f} MB", "", "")


def check_url(_site):
    urls = [f"https://www.host{number}.example.com/a/b?q=1" for number in range(5000)]
    for size in (10, 100_000):
        policy = safefetch.Policy(
            allow_hosts=["*.example.com", *(f"*.a{number}.test" for number in range(size))],
            deny_hosts=[f"d{number}.example.com" for number in range(size)],
            deny_networks=[str(IPv4Address("11.0.0.0") + 2 * number) for number in range(size)],
        )
        for how, options in [
            ("with no lookup", {"resolve": False}),
            ("with a stub resolver", {"resolver": lambda _: ["93.184.215.14"]}),
        ]:
            check = partial(safefetch.check_url, policy=policy, **options)
            compare(
                f"`check_url` {how}, {size:,} entries in each of three lists",
                repeat(lambda number, check=check: check(urls[number]), len(urls)),
                "`httpx.Request`",
                repeat(lambda number: httpx.Request("GET", urls[number]), len(urls)),
                rounds=9,
            )


def bare_download(site, path, target):
    request = f"GET /{path} HTTP/1.0\r\n\r\n".encode()
    buffer = memoryview(bytearray(1 << 20))
    with (
        socket.create_connection(("127.0.0.1", site.port)) as raw,
        trust().wrap_socket(raw, server_hostname="www.bench.test") as secured,
        open(target, "wb") as file,
    ):
        secured.sendall(request)
        while size := secured.recv_into(buffer):
            file.write(buffer[:size])
    return 1


def download(site):
    with (
        safefetch.Fetcher(**UNLIMITED) as fetcher,
        httpx.Client() as client,
        contextlib.ExitStack() as stack,
    ):

        def ours(url, target=os.devnull):
            return fetcher.download(url, target) and 1

        def stock(url):
            with client.stream("GET", url) as response, open(os.devnull, "wb") as file:
                file.writelines(response.iter_bytes())
            return 1

        large, in_ms = site.add("large", 10**9), {"unit": ("ms", 1e3)}
        with memory_growth("`download`, 1 GB"):
            ours(large)
        saved = site.root / "saved"
        for where, target in [("a new file", saved), ("/dev/null", os.devnull)]:

            def run(save, source, target=target):
                save(source, target)
                saved.unlink(missing_ok=True)
                return 1

            mine, bare = (
                partial(run, ours, large),
                partial(run, partial(bare_download, site), "large"),
            )
            compare(f"`download`, 1 GB to {where}", mine, "bare TLS socket", bare, **in_ms)
        for title, url in [
            ("100 MB of gzip", site.add("gzip", 10**8)),
            ("5,000 chunks of 100 bytes", stack.enter_context(chunked_page(5000))),
            ("50,000 chunks of 100 bytes", stack.enter_context(chunked_page(50_000))),
        ]:
            compare(
                f"`download`, {title}", partial(ours, url), "httpx", partial(stock, url), **in_ms
            )


def fetch_all(site):
    site.add("small", 1000)

    def urls(count):
        return (site.url("small", f"host{number % 10}") for number in range(count))

    async def in_a_loop(count, concurrency):
        async with safefetch.AsyncFetcher(policy=POLICY) as fetcher:
            batch = fetcher.fetch_all(urls(count), concurrency=concurrency, per_host=None)
            async for result in batch:
                assert result.response, result.error
        return count

    def on_threads(count):
        with safefetch.Fetcher(policy=POLICY) as fetcher:
            return sum(bool(result.response) for result in fetcher.fetch_all(urls(count)))

    def shared(count):
        with safefetch.Fetcher(policy=POLICY) as fetcher, ThreadPoolExecutor(32) as threads:
            same = itertools.repeat(site.url("small"), count)
            return sum(threads.map(lambda url: fetcher.fetch(url).is_success, same))

    for title, work in [
        ("asyncio, 10,000 URLs, 20 at once", lambda: asyncio.run(in_a_loop(10_000, 20))),
        ("asyncio, 100,000 URLs, 20 at once", lambda: asyncio.run(in_a_loop(100_000, 20))),
        ("asyncio, 100,000 URLs, 1,000 at once", lambda: asyncio.run(in_a_loop(100_000, 1000))),
        ("trio, 10,000 URLs, 20 at once", partial(trio.run, in_a_loop, 10_000, 20)),
        ("threads, 10,000 URLs, 20 at once", partial(on_threads, 10_000)),
    ]:
        with memory_growth(f"`fetch_all`, {title}"):
            print_row(f"`fetch_all`, {title}", f"{timed(work).cpu * 1e6:,.0f} µs", "", "")
    cost = timed(partial(shared, 10_000))
    print_row("One `Fetcher` under 32 threads", f"{cost.cpu * 1e6:,.0f} µs", "", "")


def start_up(site):
    """httpx loads its own command line if click and rich are installed; here it cannot."""

    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(site.root)}

    def seconds(program):
        start = time.perf_counter()
        code = f"import sys, time; sys.modules['httpx._main'] = None; {program}"
        output = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
        return time.perf_counter() - start, output

    def ready(name, client):
        program = f"import {name}; {name}.{client}()"
        program = f"t = time.perf_counter(); {program}; print(time.perf_counter() - t)"
        return float(seconds(program)[1])

    check = "from safefetch.cli import main; main(['check', 'https://93.184.215.14/'])"
    rounds = [
        (ready("httpx", "Client"), ready("safefetch", "Fetcher"), seconds("")[0], seconds(check)[0])
        for _ in range(41)
    ]
    stock, ours, bare, command = (median(times) * 1000 for times in zip(*rounds, strict=True))
    print_row(
        "Import, and make a client (wall)",
        f"{ours:.0f} ms",
        f"httpx: {stock:.0f} ms",
        f"{ours / stock:.2f}",
    )
    print_row(
        "`safefetch check`, start to end (wall)", f"{command:.0f} ms", f"Python: {bare:.0f} ms", ""
    )


def main(chosen):
    with nginx() as site:
        print_head("Work", "Our CPU", "Beside", "Ratio")
        for section in (check_url, download, fetch_all, start_up):
            if not chosen or section.__name__ in chosen:
                section(site)


if __name__ == "__main__":
    main(sys.argv[1:])
