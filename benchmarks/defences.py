"""What each client does, on its default settings, with hostile and sloppy servers on loopback.

127.0.0.1 stands for the internet, and is the one address opened to the guards. 127.0.0.2 stands
for an internal network.
"""

import contextlib
import gzip
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import requests
import ssrfguard
import ssrfguard.httpx
import ssrfguard.requests

import safefetch
from benchmarks.rig import print_head, print_row
from tests.support.origin import BODY, GZIP, HANG_UP, Origins, head, redirect, reply

KEY = {"X-Api-Key": "secret"}
DRIP = [head("Content-Length: 40"), *[b"x", 1] * 40]  # for 40 seconds


def clients(ports):
    ours = safefetch.Policy(allow_networks=["127.0.0.1"])
    theirs = ssrfguard.Policy(allowed_networks=("127.0.0.1/32",), allowed_ports=frozenset(ports))
    return {
        "safefetch": partial(safefetch.safe_fetch, policy=ours, send_credentials=True),
        "ssrfguard on httpx": ssrfguard.httpx.Client(policy=theirs, follow_redirects=True).get,
        "ssrfguard on requests": ssrfguard.requests.Session(policy=theirs).get,
        "httpx": httpx.Client(follow_redirects=True).get,
        "requests": requests.Session().get,
    }


def outcomes(name):
    with Origins() as origins:
        www, other, internal = origins.start(), origins.start("other"), origins.internal()
        for origin in (www, other, internal):
            origin.url = f"http://{origin.address}:{origin.port}"
        get = clients([www.port, other.port, internal.port])[name]

        def body(*script, **options):
            with contextlib.suppress(Exception):
                return get(www.serve(*script), **options).content

        assert body(reply()) == BODY
        body(redirect(internal.url))
        assert body(redirect(other.url), headers=KEY) == BODY
        return {
            "Refuses a redirect to an internal address": not internal.connections,
            "Keeps an API key from following a redirect": "x-api-key"
            not in other.requests[0].headers,
            "Refuses 100 MB sent as 100 kB of gzip": not body(
                reply(gzip.compress(bytes(100_000_000)), GZIP)
            ),
            "Gives up on a byte a second within 40 s": not body(*DRIP),
            "Notices gzip that stops halfway": body(
                head(GZIP), gzip.compress(bytes(range(256)) * 99)[:200], HANG_UP
            )
            is None,
            "Reads a reply with `X-Frame-Options : DENY`": body(
                reply(BODY, "X-Frame-Options : DENY")
            )
            == BODY,
        }


def main():
    names = list(clients([80]))
    with ThreadPoolExecutor(len(names)) as threads:
        results = list(threads.map(outcomes, names))
    print_head("", *names)
    for check in results[0]:
        print_row(check, *("Yes" if each[check] else "No" for each in results))


if __name__ == "__main__":
    main()
