"""Client CPU for each fetch through the adapters, beside the stock client and other guards.

Arguments pick rows by number.
"""

import contextlib
import itertools
import os
import sys

import requests
import ssrfguard
import ssrfguard.requests

import safefetch
import safefetch.requests
from benchmarks.rig import beside, nginx, print_head, print_row

ROUNDS = 9
POLICY = safefetch.Policy(allow_networks=["127.0.0.1"])


class Sessions:
    """Each method makes a session of requests."""

    def __init__(self, site):
        self.their_policy = ssrfguard.Policy(
            allowed_networks=("127.0.0.0/8",), allowed_ports=frozenset({site.port})
        )

    def session(self):
        return safefetch.requests.Session(policy=POLICY)

    def adapter(self):
        session = requests.Session()
        session.mount("https://", safefetch.requests.SafeAdapter(policy=POLICY))
        return session

    def stock(self):
        return requests.Session()

    def stock_without_environment(self):
        """Much of requests' time goes on reading the proxy variables, which ours never does."""
        session = requests.Session()
        session.trust_env = False
        return session

    def ssrfguard(self):
        return ssrfguard.requests.Session(policy=self.their_policy)


NAMES = {
    "stock": "unguarded requests",
    "stock_without_environment": "unguarded requests, `trust_env=False`",
    "ssrfguard": "ssrfguard's session",
}
EVERY_PEER = " ".join(NAMES)
# Title, our contender, its peers, page, its size, fetches in a round, whether each has a new host
ROWS = [
    ("`Session`, 1 kB, keep-alive", "session", EVERY_PEER, "small", 1000, 300, False),
    ("`SafeAdapter`, 1 kB, keep-alive", "adapter", "stock", "small", 1000, 300, False),
    ("`Session`, 100 kB", "session", EVERY_PEER, "medium", 100_000, 200, False),
    ("`Session`, 5 MB", "session", EVERY_PEER, "large", 5_000_000, 10, False),
    ("`Session`, 1 MB of gzip", "session", EVERY_PEER, "gzip", 1_000_000, 20, False),
    ("`Session`, 100 kB, a new host each time", "session", EVERY_PEER, "medium", 100_000, 10, True),
]


def workload(session, urls, size, count):
    def fetch():
        for url in itertools.islice(urls, count):
            assert len(session.get(url).content) == size
        return count

    session.verify = os.environ["SSL_CERT_FILE"]
    return fetch


def measure(site, title, ours, peers, page, size, count, has_new_hosts):
    url = site.add(page, size)
    fresh = (site.url(page, f"host{number}") for number in itertools.count())
    urls = fresh if has_new_hosts else itertools.repeat(url)
    with contextlib.ExitStack() as stack:
        sessions = [getattr(Sessions(site), name)() for name in [ours, *peers.split()]]
        work = [workload(stack.enter_context(each), urls, size, count) for each in sessions]
        our_cost, costs = beside(work, ROUNDS)
    for peer, (cost, ratio) in zip(peers.split(), costs, strict=True):
        figures = [f"{each.cpu * 1e6:,.0f} ({each.wall * 1e6:,.0f})" for each in (our_cost, cost)]
        print_row(title, NAMES[peer], *figures, f"{ratio:.2f}")


def main(chosen):
    for variable in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):  # they would win over `verify`
        os.environ.pop(variable, None)
    with nginx() as site:
        print_head("Work", "Peer", "Our CPU (wall), µs", "Its CPU (wall), µs", "Times less CPU")
        for number, row in enumerate(ROWS, 1):
            if not chosen or str(number) in chosen:
                measure(site, *row)


if __name__ == "__main__":
    main(sys.argv[1:])
