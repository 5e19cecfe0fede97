"""Every bound, and that passing one costs only the connection that did."""

import contextlib
import errno
import http.client
import socket
import time

import pytest

from safefetch import PolicyError
from safefetch.proxy import Access, Client, Limits, connection, idle_servers
from tests.proxy.rig import credentials, eventually, fill, is_cut, read_all, request
from tests.support.origin import BODY, Repeat, head, reply


@pytest.mark.parametrize(
    "limits",
    [
        {"max_connections": 0},
        {"max_connections": None},
        {"max_header_bytes": 1.5},
        {"idle_seconds": "5"},
        {"idle_seconds": float("nan")},
        {"max_total_bytes": True},
        {"max_total_bytes": -1},
    ],
)
def test_a_bad_limit_is_named(limits):
    with pytest.raises(PolicyError, match=next(iter(limits))):
        Limits(**limits)


def test_the_header_size_is_exact(start, site):
    size = len(request(site.url, "A: 1"))
    proxy = start(max_header_bytes=size)
    assert proxy.ask(site.url, "A: 1").status == 200
    assert proxy.ask(site.url, "A: 12").fault == (431, "http_request_error")


def test_a_dripped_head_runs_out_of_time(start, site):
    proxy = start(header_seconds=0.4)
    silent, slow = proxy.connect(), proxy.connect()
    assert slow.ask(site.url).status == 200
    time.sleep(0.6)  # between requests, the longer idle time applies
    slow.sendall(b"GET ")
    while proxy.log[-1]["decision"] != "error":
        slow.sendall(b"x")
        time.sleep(0.05)
    assert slow.reply().fault == (408, "http_request_error")
    assert is_cut(silent)


def test_idle_time(start, site, raw):
    proxy = start(idle_seconds=0.5)
    tunnel, kept, uploading = proxy.tunnel(raw), proxy.connect(), proxy.connect()
    kept.ask(site.url)
    uploading.sendall(request(site.url, "Content-Length: 1", method="PUT"))
    assert proxy.ask(site.serve(60)).fault == (504, "connection_read_timeout")
    assert uploading.reply().status == 408
    assert is_cut(tunnel) and is_cut(kept)
    assert proxy.ask(site.serve(head("Content-Length: 9"), *[0.1, b"x"] * 9)).body == b"x" * 9


@pytest.mark.parametrize("method", ["GET", "CONNECT"])
def test_a_client_that_gives_up_on_a_silent_server_is_soon_forgotten(start, raw, method):
    proxy = start(half_closed_seconds=0.2)
    with proxy.tunnel(raw) if method == "CONNECT" else proxy.connect() as sock:
        sock.sendall(request(raw.url))
        server = raw.accept_request()
    eventually(lambda: proxy.connections == 0)
    assert is_cut(server)


def test_a_half_closed_client_is_served_while_bytes_move(start, site):
    sock = start(half_closed_seconds=1).connect()
    sock.sendall(request(site.serve(head("Content-Length: 15"), *[0.1, b"x"] * 15)))
    sock.shutdown(socket.SHUT_WR)
    assert sock.reply().body == b"x" * 15


@pytest.mark.parametrize("limit", ["max_connections", "max_connections_per_client"])
def test_a_half_closed_client_gives_way_unless_it_is_being_served(
    start, site, raw, limit, monkeypatch
):
    monkeypatch.setattr(connection, "QUIET_SECONDS", 60)
    proxy = start(header_seconds=60, half_closed_seconds=60, **{limit: 2})
    (served, server), (gone, silent) = [(proxy.tunnel(raw), raw.accept()) for _ in range(2)]
    served.shutdown(socket.SHUT_WR)
    assert is_cut(server)
    server.sendall(b"a")
    assert served.recv(1) == b"a"
    gone.close()
    assert is_cut(silent)
    assert proxy.ask(site.url).body == BODY
    server.sendall(b"b")
    assert served.recv(1) == b"b"


def test_clients_that_never_read_or_never_close_are_dropped(start, raw, monkeypatch):
    monkeypatch.setattr(connection, "LINGER_SECONDS", 0.2)
    proxy = start(idle_seconds=1)
    proxy.tunnel(raw)
    with contextlib.suppress(ConnectionError):
        fill(raw.accept())
    assert proxy.connect().ask("nonsense").status == 400
    eventually(lambda: proxy.connections == 0)


def test_a_kept_server_connection_expires(start, site, monkeypatch):
    monkeypatch.setattr(idle_servers, "KEPT_SECONDS", 0.1)
    sock = start(header_seconds=2).connect()
    sock.ask(site.url)
    eventually(lambda: not site.open)
    assert sock.ask(site.url).body == BODY


def test_connections_that_say_nothing_give_way(start, site, raw):
    proxy = start(max_connections=2)
    silent = [proxy.connect() for _ in range(5)]
    tunnels = [proxy.tunnel(raw) for _ in range(2)]
    assert {sock.reply().status for sock in silent} == {503}
    assert proxy.ask(site.url).fault == (503, "connection_limit_reached")
    tunnels[0].close()
    raw.accept().close()
    eventually(lambda: proxy.connections == 1)
    assert proxy.ask(site.url).body == BODY


def test_one_client_cannot_take_every_connection(start, origins, site):
    clients = [Client(name, "secret", origins.policy()) for name in "ab"]
    proxy = start(Access(clients=clients), max_connections_per_client=2)
    a, b = credentials("a", "secret"), credentials("b", "secret")
    tunnels = [proxy.tunnel(site, a) for _ in range(2)]
    assert proxy.ask(site.url, a).fault == (429, "connection_limit_reached")
    assert proxy.ask(site.url, b).body == BODY
    tunnels[0].close()
    eventually(lambda: proxy.ask(site.url, a).status == 200)


@pytest.mark.parametrize("direction", [1, -1])
def test_bytes_of_a_tunnel(start, raw, direction):
    proxy = start(max_connection_bytes=1_000_000)
    sender, receiver = [proxy.tunnel(raw), raw.accept()][::direction]
    with contextlib.suppress(ConnectionError):
        fill(sender, 3_000_000)
    received = 0
    with contextlib.suppress(ConnectionError):
        while data := receiver.recv(1 << 20):
            received += len(data)
    assert received <= 1_000_000
    assert proxy.decisions[-1][:2] == (False, "too_many_bytes")
    proxy.tunnel(raw).sendall(b"a new one starts afresh")
    assert raw.accept().recv(1) == b"a"


def test_total_bytes(start, site):
    proxy, url = start(max_total_bytes=250_000), site.serve(reply(bytes(100_000)))
    assert [len(proxy.ask(url).body) for _ in range(2)] == [100_000] * 2
    assert 200_000 < proxy.proxy.bytes_relayed < 201_000
    with contextlib.suppress(http.client.IncompleteRead):
        assert proxy.ask(url).status == 403
    assert proxy.ask(site.url).fault == (403, "too_many_bytes")
    assert proxy.ask(f"{site.name}:{site.port}", method="CONNECT").status == 403
    assert site.connections == 3


def test_lifetime(start, site):
    proxy = start(max_connection_seconds=1)
    idle = proxy.connect()
    with pytest.raises(http.client.IncompleteRead):
        proxy.ask(site.serve(head(), Repeat(b"x", 0.02)))
    assert proxy.decisions[-1][:2] == (False, "deadline")
    assert is_cut(idle)


def test_running_out_of_descriptors_only_delays_a_client(proxy, site, monkeypatch):
    real, failures = socket.socket._accept, [OSError(errno.EMFILE, "Too many open files")]

    def accept(sock):
        if failures and sock.getsockname()[1] == proxy.port:
            raise failures.pop()
        return real(sock)

    monkeypatch.setattr(socket.socket, "_accept", accept)
    assert proxy.ask(site.url).body == BODY
    assert not failures


def test_a_drain_lets_work_finish(proxy, site, raw):
    kept, busy = proxy.connect(), proxy.connect()
    kept.ask(site.url)
    busy.sendall(request(raw.url))
    server = raw.accept_request()
    closing = proxy.submit(proxy.proxy.aclose(grace_seconds=60))
    assert is_cut(kept)
    server.sendall(reply())
    assert read_all(busy).endswith(b"Connection: close\r\n\r\n" + BODY)
    busy.close()
    closing.result(20)
    with pytest.raises(RuntimeError, match="closed"):
        proxy.submit(proxy.proxy.start(socket.socket())).result()


def test_a_drain_ends(proxy, raw):
    tunnel = proxy.tunnel(raw)
    proxy.submit(proxy.proxy.aclose(grace_seconds=0.1)).result(20)
    assert is_cut(tunnel)
