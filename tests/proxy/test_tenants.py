"""Several clients on one proxy: authentication across reloads, and each one's share."""

import asyncio
import logging
import resource
import select
import socket
import sys

import pytest

from safefetch import PolicyError
from safefetch.net import dial
from safefetch.proxy import Access, Client, Limits, Proxy, server
from safefetch.proxy.poller import Poller
from tests.proxy.rig import Caller, RawServer, credentials, eventually, is_cut, read_exactly
from tests.support.origin import BODY


@pytest.fixture
def access(origins):
    return Access(clients=[Client(name, "secret", origins.policy()) for name in "abc"])


def as_client(name):
    return credentials(name, "secret")


def test_removing_the_last_client_serves_nobody(start, origins, access, site):
    proxy = start(access)
    tunnel = proxy.tunnel(site, as_client("a"))
    for _ in range(2):
        proxy.reload(Access(origins.policy(), open_relay=True))
        assert [proxy.ask(site.url).status, proxy.ask(site.url, as_client("a")).status] == [407] * 2
    assert is_cut(tunnel) and not site.requests
    proxy.reload(access)
    assert proxy.ask(site.url, as_client("a")).body == BODY


def test_a_bare_policy_cannot_replace_named_clients(start, origins, access, site):
    proxy = start(access)
    with pytest.raises(PolicyError, match="with an Access"):
        proxy.reload(origins.policy())
    assert proxy.ask(site.url).status == 407


def test_the_upstream_stays_until_it_is_removed_in_so_many_words(start, origins, site):
    parent = start()
    child = start(Access(origins.policy(), proxy=parent.url))
    child.reload(origins.policy(deny_hosts=["other.test"]))
    with pytest.raises(PolicyError, match='proxy = ""'):
        child.reload(Access(origins.policy()))
    assert child.ask(site.url).body == BODY
    child.reload(Access(origins.policy(), proxy=""))
    assert child.ask(site.url).body == BODY
    assert len(parent.log) == 1


def test_on_decision_may_reload(start, origins, raw):
    proxy = start(on_decision=lambda _: proxy.proxy.reload(origins.policy(allow_hosts=[])))
    assert is_cut(proxy.tunnel(raw))


def test_a_407_is_reported_and_only_wrong_credentials_are_a_denial(start, access, site, caplog):
    proxy = start(access)
    proxy.ask(site.url)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    proxy.ask(site.url, credentials("a", "wrong"))
    assert [entry["decision"] for entry in proxy.log] == ["challenge", "deny"]
    assert [decision[:3] for decision in proxy.decisions] == [
        (False, "credentials_required", site.url),
        (False, "unknown_client", site.url),
    ]


def test_clients_that_take_all_they_can_leave_room(start, access, site):
    proxy = start(access, max_connections=30)

    def take_all(name):
        target = f"{site.name}:{site.port}"
        answers = (
            proxy.connect().ask(target, as_client(name), method="CONNECT") for _ in range(31)
        )
        return next((held, a.status) for held, a in enumerate(answers) if a.status != 200)

    assert [take_all("a"), take_all("b")] == [(24, 429), (4, 429)]
    assert proxy.ask(site.url, as_client("c")).body == BODY


@pytest.mark.parametrize(("platform", "descriptors"), [("linux", 1024), ("win32", 512)])
def test_the_limits_fit_the_descriptors(monkeypatch, platform, descriptors):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 1024))
    monkeypatch.setattr(sys, "platform", platform)
    limits = Limits().fitted()
    assert descriptors / 4 < limits.max_connections < descriptors / 2
    assert limits.max_connections_per_client == limits.max_connections * 4 // 5
    assert Limits(max_connections=5).fitted() == Limits(max_connections=5)


def test_a_loop_that_cannot_watch_sockets_is_named(monkeypatch, raw):
    async def main():
        with monkeypatch.context() as patch:
            patch.setattr(server, "BestPoller", Poller)
            loop = asyncio.get_running_loop()
            patch.setattr(loop, "add_reader", asyncio.AbstractEventLoop().add_reader)
            await Proxy().start(raw.listener)

    with pytest.raises(RuntimeError, match="SelectorEventLoop"):
        asyncio.run(main())


@pytest.mark.parametrize(("open_relay", "count"), [(False, 1), (True, 2)])
def test_lookups_count_against_one_asker_across_reloads(
    start, origins, site, monkeypatch, open_relay, count
):
    askers, resolve = set(), dial.resolve
    monkeypatch.setattr(dial, "resolve", lambda *args: askers.add(args[-1]) or resolve(*args))
    access = Access(origins.policy(), open_relay=open_relay)
    proxy = start(access)
    for source in ["127.0.0.1", "127.0.0.5"] * 2:
        with Caller() as sock:
            sock.bind((source, 0))
            sock.connect(("127.0.0.1", proxy.port))
            assert sock.ask(site.url).body == BODY
        proxy.reload(access)
    assert len(askers) == count


def test_a_stranger_cannot_spend_the_total_of_bytes(start, origins, site):
    proxy = start(Access(clients=[Client("a", "a", origins.policy())]), max_total_bytes=50_000)
    for _ in range(3):
        with proxy.connect() as sock:
            assert sock.ask(site.url, "Padding: " + "x" * 30_000).status == 407
            sock.sendall(bytes(60_000))
    eventually(lambda: proxy.connections == 0)
    assert proxy.proxy.bytes_relayed == 0
    assert proxy.ask(site.url, credentials("a", "a"), "Padding: " + "x" * 30_000).status == 200
    assert proxy.proxy.bytes_relayed > 30_000


def test_the_rest_of_a_cut_upload_never_reaches_the_next_connection(start, origins, raw):
    other = RawServer(origins, "other")
    proxy = start()
    uploader, server = proxy.tunnel(raw), raw.accept()
    server.shutdown(socket.SHUT_WR)  # so that only the upload is left to cut
    assert uploader.recv(1) == b""
    for _ in range(5):  # reads this large are spliced
        proxy.call(uploader.sendall, bytes(60_000))
        assert len(read_exactly(server, 60_000)) == 60_000
    proxy.reload(origins.policy(deny_hosts=[raw.name]))
    # Enough of them that one takes the descriptor of the server that was closed.
    ends = [end for _ in range(4) for end in (proxy.tunnel(other), other.accept())]
    uploader.sendall(b"secret")
    eventually(lambda: uploader.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))  # it is told
    eventually(lambda: proxy.connections == 4)
    assert select.select(ends, [], [], 0.1)[0] == []
