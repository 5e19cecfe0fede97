"""Mixed fetches, with refusals, resets, stalls and cancellation, direct and through the proxy.

    python -m tests.soak [FETCHES]

Fails if a body is wrong, an internal server is reached, or descriptors, threads or memory grow.
"""

import asyncio
import contextlib
import gzip
import multiprocessing
import os
import random
import select
import socket
import struct
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

import safefetch
from tests.support.origin import (
    CHUNKED,
    CLOSE,
    GZIP,
    chunk,
    client_context,
    head,
    redirect,
    reply,
    server_context,
)
from tests.support.refusals import wait_until
from tests.support.squid import is_listening

ROUNDS, AT_ONCE, BUDGET = 10, 20, 200_000
GOOD = ["plain"] * 30 + ["chunked", "gzip", "redirect"] * 6 + ["close", "surplus"]
BAD = {
    "internal": "private_address",
    "bomb": "too_many_bytes",
    "stall": "deadline",
    "reset": "failure",
    "cut": "failure",
}
BOMB = gzip.compress(bytes(BUDGET * 10))


def body_of(number):
    return b"%d;" % number * (number % 7 * 300 + 1)


def response_to(kind, number, internal_port):
    body = body_of(number)
    match kind:
        case "plain":
            return reply(body)
        case "chunked":
            return head(CHUNKED) + chunk(body[:1]) + chunk(body[1:]) + chunk(b"")
        case "gzip":
            return reply(gzip.compress(body, 1), GZIP)
        case "redirect":
            return redirect(f"/plain/{number}")
        case "close":
            return head(CLOSE) + body
        case "surplus":
            return reply(body) + reply(b"wrong")
        case "internal":
            return redirect(f"http://127.0.0.2:{internal_port}/")
        case "bomb":
            return reply(BOMB, GZIP)
    return reply(body)[:-1]


def serve(plain, secure, context, internal_port):
    async def handle(reader, writer):
        with contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while True:
                _, kind, number = (
                    (await reader.readuntil(b"\r\n\r\n")).split()[1].decode().split("/")
                )
                if kind == "reset":
                    linger = (socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    writer.get_extra_info("socket").setsockopt(*linger)
                    return writer.transport.abort()
                writer.write(response_to(kind, int(number), internal_port))
                if kind in ("close", "cut"):
                    break
        return writer.close()

    async def main():
        await asyncio.start_server(handle, sock=plain, backlog=1024)
        await asyncio.start_server(handle, sock=secure, backlog=1024, ssl=context)
        await asyncio.Event().wait()

    asyncio.run(main())


def usage(pid):
    status = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    megabytes = round(int(status["VmRSS"].split()[0]) / 1000, 1)
    return len(os.listdir(f"/proc/{pid}/fd")), int(status["Threads"]), megabytes


class Soak:
    def __init__(self, origins, proxy_url):
        self.origins, self.random, self.outcomes = origins, random.Random(0), Counter()
        common = {"verify": client_context(), "budget_bytes": BUDGET}
        direct = {**common, "policy": safefetch.Policy(allow_networks=["127.0.0.1"])}
        # This client's own policy lets the internal server through, so the proxy must refuse it.
        lax = safefetch.Policy(allow_networks=["127.0.0.0/8"])
        self.blocking = safefetch.Fetcher(**direct)
        self.direct = safefetch.AsyncFetcher(**direct)
        self.proxied = safefetch.AsyncFetcher(
            **common, policy=lax, proxy=proxy_url, proxy_resolves=True
        )
        self.threads = ThreadPoolExecutor(4)

    async def fetch(self, number):
        kind = self.random.choice([*GOOD, *BAD])
        origin = self.origins[self.random.random() < 0.15]
        call = (f"{origin}/{kind}/{number}",)
        options = {"budget_seconds": 0.05 if kind == "stall" else 30}
        if number % 10 == 0:
            work = asyncio.wrap_future(self.threads.submit(self.blocking.fetch, *call, **options))
        else:
            work = (self.proxied if number % 2 else self.direct).fetch(*call, **options)
        cancels = number % 10 and self.random.random() < 0.05
        try:
            response = await asyncio.wait_for(work, self.random.random() / 50 if cancels else None)
        except TimeoutError:
            self.outcomes["cancelled"] += 1
            return
        except httpx.RequestError as error:
            outcome = getattr(error, "reason", "failure")
            assert outcome == BAD.get(kind), (call, error)
        else:
            outcome = "right body"
            assert kind in GOOD and response.content == body_of(number), call
        self.outcomes[outcome] += 1

    async def round(self, numbers):
        async def worker():
            for number in numbers:
                await self.fetch(number)

        await asyncio.gather(*(worker() for _ in range(AT_ONCE)))


def main(total):
    plain, secure, spare = (socket.create_server(("127.0.0.1", 0)) for _ in range(3))
    internal = socket.create_server(("127.0.0.2", 0))
    ports = [listener.getsockname()[1] for listener in (plain, secure, spare, internal)]
    spare.close()
    server = multiprocessing.get_context("fork").Process(
        target=serve, args=(plain, secure, server_context(), ports[3]), daemon=True
    )
    server.start()
    flags = ["--listen", f"127.0.0.1:{ports[2]}", "--policy", "/dev/stdin"]
    command = [sys.executable, "-m", "safefetch", "proxy", *flags]
    proxy = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    with proxy.stdin:  # so short that abandoned stalls do not hide a leak
        proxy.stdin.write(b'allow_networks = ["127.0.0.1"]\n[limits]\nhalf_closed_seconds = 1')
    try:
        wait_until(lambda: is_listening(ports[2]), 30)
        origins = [f"http://localhost:{ports[0]}", f"https://localhost:{ports[1]}"]
        soak, samples, size = Soak(origins, f"http://127.0.0.1:{ports[2]}"), [], total // ROUNDS
        print("fetches, then (descriptors, threads, MB) of the library and of the proxy")
        for start in range(0, total, size):
            asyncio.run(soak.round(iter(range(start, start + size))))
            samples.append((usage(os.getpid()), usage(proxy.pid)))
            print(start + size, *samples[-1], flush=True)
    finally:
        proxy.kill()
        server.kill()
    print(dict(soak.outcomes))
    assert not select.select([internal], [], [], 0)[0], "the internal server was reached"
    for early, late in zip(samples[1], samples[-1], strict=True):
        # Idle pools and threads come and go with the load; a leak would be in the thousands.
        assert all(b - a < slack for a, b, slack in zip(early, late, (60, 20, 10), strict=True))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200_000)
