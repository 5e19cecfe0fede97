"""Client CPU for each fetch through the guarded aiohttp session, beside a stock one.

Arguments pick rows by number.
"""

import asyncio
import contextlib
import itertools
import multiprocessing
import socket
import sys
import threading

import aiohttp

import safefetch
import safefetch.aiohttp
from benchmarks.peers import workload
from benchmarks.rig import beside, chunked_page, nginx, print_head, print_row, trust

ROUNDS = 41
POLICY = safefetch.Policy(allow_networks=["127.0.0.1"])
NEW_HOSTS, NO_KEEP_ALIVE, PLAIN, CHUNKED = "new hosts", "no keep-alive", "plain", "chunked"
# Title, page, its size, at once, fetches in a round, mode
ROWS = [
    ("1 kB, one at a time", "small", 1000, 1, 200, None),
    ("1 kB, 50 at once", "small", 1000, 50, 500, None),
    ("100 kB, 50 at once", "medium", 100_000, 50, 200, None),
    ("100 kB of gzip, 50 at once", "gzip", 100_000, 50, 200, None),
    ("5 MB, one at a time", "large", 5_000_000, 1, 10, None),
    ("1 kB, a new connection each time, 20 at once", "small", 1000, 20, 60, NO_KEEP_ALIVE),
    ("100 kB, a new host each time, 20 at once", "medium", 100_000, 20, 60, NEW_HOSTS),
    ("1 kB, plain HTTP, one at a time", None, 1000, 1, 200, PLAIN),
    ("1 kB, plain HTTP, a new connection each time", None, 1000, 1, 200, CHUNKED),
    ("1 MB in 100-byte chunks, plain HTTP", None, 1_000_000, 1, 10, CHUNKED),
]


@contextlib.contextmanager
def plain_page(size):
    """The URL of a page with keep-alive and no TLS, where the guard's own cost shows most."""
    reply = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size + bytes(size)

    def answer(client):
        while client.recv(65536):
            client.sendall(reply)

    def serve():
        while True:
            threading.Thread(target=answer, args=listener.accept()[:1]).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (server := multiprocessing.get_context("fork").Process(target=serve, daemon=True)).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        server.kill()


async def sessions(force_close):
    connector = aiohttp.TCPConnector(ssl=trust(), force_close=force_close)
    guarded = safefetch.aiohttp.ClientSession(policy=POLICY, force_close=force_close)
    return guarded, aiohttp.ClientSession(connector=connector)


def getter(session):
    async def get(url):
        async with session.get(url) as response:
            return await response.read()

    return get


def compare(title, urls, size, at_once, count, mode):
    with asyncio.Runner() as runner:
        both = runner.run(sessions(force_close=mode in (NO_KEEP_ALIVE, NEW_HOSTS)))
        work = [workload(getter(each), runner, urls, size, at_once, count) for each in both]
        ours, [(stock, ratio)] = beside(work, ROUNDS)
        for session in both:
            runner.run(session.close())
    figures = [f"{each.cpu * 1e6:,.0f}" for each in (ours, stock)]
    print_row(title, *figures, f"{1 / ratio:.2f}")


def measure(site, title, page, size, at_once, count, mode):
    if mode in (PLAIN, CHUNKED):
        with plain_page(size) if mode == PLAIN else chunked_page(size // 100) as url:
            return compare(title, itertools.repeat(url), size, at_once, count, mode)
    urls = itertools.repeat(site.add(page, size))
    if mode == NEW_HOSTS:
        urls = (site.url(page, f"host{number}") for number in itertools.count())
    return compare(title, urls, size, at_once, count, mode)


def main(chosen):
    with nginx() as site:
        print_head("Work", "Guarded CPU, µs", "Stock CPU, µs", "Guarded / stock")
        for number, row in enumerate(ROWS, 1):
            if not chosen or str(number) in chosen:
                measure(site, *row)


if __name__ == "__main__":
    main(sys.argv[1:])
