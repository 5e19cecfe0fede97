"""Plain HTTP and WebSockets inside a tunnel, and connections whose destination is known."""

import socket
import time

import pytest

from safefetch.proxy import Access, Client, Proxy
from safefetch.proxy.local import ProxyThread
from safefetch.proxy.tunnel import ACCESS_DENIED
from tests.proxy.rig import (
    Endpoint,
    RawServer,
    credentials,
    is_cut,
    read_all,
    read_exactly,
    request,
)
from tests.rules.hellos import client_hello
from tests.support.origin import BODY, CHUNKED, chunk, head, reply

UPGRADE = ("Connection: Upgrade", "Upgrade: websocket")
REFUSED = (403, "tunnel_server_name")


@pytest.fixture
def policy(origins):
    return origins.policy(allow_hosts=["*.site.test"])


def test_every_host_is_judged(start, policy, site):
    proxy = start(Access(clients=[Client("a", "secret", policy)]))
    sock = proxy.tunnel(site, credentials("a", "secret"))
    smuggled = request("/", "Host: other.test")
    upload = {"method": "PUT", "body": chunk(smuggled) + chunk(b"")}
    assert sock.ask("/", f"Host: {site.name}:{site.port}").body == BODY
    assert sock.ask("/", "Host: Twin.site.test", CHUNKED, **upload).body == BODY
    assert sock.ask("/", "Host: other.test").fault == REFUSED
    hosts = [seen.headers["host"] for seen in site.requests]
    assert (hosts, site.connections) == ([f"{site.name}:{site.port}", "twin.site.test"], 1)
    assert [(d.allowed, d.host) for d in proxy.decisions] == [
        (True, site.name),
        (False, "other.test"),
    ]


@pytest.mark.parametrize(
    ("first", "status"),
    [
        (request("http://other.test/", "Host: www.site.test"), 403),
        (request("/", "Host: www.site.test", "Host: other.test"), 400),
        (request("/", version="1.0"), 400),
        (request("www.site.test:80", "Host: www.site.test", method="CONNECT"), 400),
    ],
)
def test_no_other_spelling_gets_past(start, policy, raw, first, status):
    sock, server = start(policy).tunnel(raw), raw.accept()
    sock.sendall(first[:2])
    time.sleep(0.02)
    sock.sendall(first[2:])
    assert sock.reply().status == status
    assert read_all(server) == b""


@pytest.fixture
def port_80(origins):
    try:
        return RawServer(origins, port=80)
    except OSError:
        pytest.skip("port 80 is taken, or needs a privilege")


@pytest.mark.parametrize(
    ("start_line", "status"),
    [
        (b"GET /", 403),
        (b"\r\n" * 9 + b"GET /", 403),
        (b"\r\n" * 500 + b"GET /", 403),
        (b"get /", 403),
        (b"RPC_IN_DATA /", 403),
        (b"x1 http://other.test/", 403),
        (b"PRI /", 403),
        (b" GET /", 400),
        (b"GET\t/", 400),
        (b"A" * 40 + b" /", 400),
    ],
    ids=lambda value: repr(value)[-20:],
)
def test_no_odd_first_line_hides_a_denied_host(start, origins, port_80, start_line, status):
    sock = start(origins.policy(deny_hosts=["other.test"])).tunnel(port_80)
    sock.settimeout(5)
    sock.sendall(start_line[:2])
    time.sleep(0.02)
    sock.sendall(start_line[2:] + b" HTTP/1.1\r\nHost: other.test\r\n\r\n")
    assert sock.reply().status == status
    assert read_all(port_80.accept()) == b""


@pytest.mark.parametrize(
    "first", [b"SSH-2.0-OpenSSH_9.2p1 Debian-2\r\n", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\0\1"]
)
def test_port_80_may_carry_another_protocol_under_deny_hosts(start, origins, port_80, first):
    start(origins.policy(deny_hosts=["other.test"])).tunnel(port_80).sendall(first)
    assert read_exactly(port_80.accept(), len(first)) == first


@pytest.mark.parametrize("first", [b"G", request("/", "Host: a.test"), b"\0\1"])
def test_a_reload_that_adds_host_rules_closes_http_that_was_not_read(
    proxy, origins, port_80, first
):
    sock, server = proxy.tunnel(port_80), port_80.accept()
    sock.sendall(first)
    assert read_exactly(server, len(first)) == first
    proxy.reload(origins.policy(deny_hosts=["other.test"]))
    assert proxy.connections == (first == b"\0\1")


def test_report_mode_reports_a_host(start, policy, site):
    proxy = start(Access(policy, report_only=True))
    assert proxy.tunnel(site).ask("/", "Host: other.test").body == BODY
    assert [entry["decision"] for entry in proxy.log] == ["allow", "report"]


@pytest.mark.parametrize("is_tunnel", [False, True])
def test_a_websocket(start, origins, policy, raw, is_tunnel):
    proxy = start(policy)
    sock = proxy.tunnel(raw) if is_tunnel else proxy.connect()
    sock.sendall(request("/" if is_tunnel else raw.url, f"Host: {raw.name}", *UPGRADE))
    server = raw.accept_request()
    server.sendall(head(*UPGRADE, status=101) + b"\x81first")
    assert sock.reply().headers["Upgrade"] == "websocket"
    assert read_exactly(sock, 6) == b"\x81first"
    proxy.reload(origins.policy(allow_hosts=[raw.name]))
    sock.sendall(b"\x81second")
    assert read_exactly(server, 7) == b"\x81second"
    proxy.reload(origins.policy(allow_hosts=[]))
    assert is_cut(sock) and is_cut(server)


def test_an_upgrade_that_is_declined_does_not_end_the_checks(start, policy, site):
    sock = start(policy).tunnel(site)
    sock.sendall(request("/", f"Host: {site.name}", *UPGRADE) + request("/", "Host: other.test"))
    assert [sock.reply().status, sock.reply().fault] == [200, REFUSED]
    assert len(site.requests) == 1


def test_a_request_goes_on_if_the_server_has_closed_meanwhile(start, policy, site):
    sock = start(policy).tunnel(site)
    path = site.serve(reply(BODY, "Connection: close")).removeprefix(site.url)
    assert [sock.ask(path, f"Host: {site.name}").body for _ in range(2)] == [BODY, BODY]


def listen_for(proxy, server, host):
    """A listener on another address, at the server's port, whose connections are for `host`."""
    listener = socket.create_server(("127.0.0.9", server.port))
    asked = []
    return listener, asked, proxy.start(listener, lambda *local: asked.append(local) or host)


@pytest.fixture
def known(start):
    def connect(policy, server, host):
        proxy = start(policy)
        _, asked, starting = listen_for(proxy.proxy, server, host)
        proxy.submit(starting).result()
        sock = Endpoint(server.port, proxy.cleanup, "127.0.0.9").connect()
        return proxy, sock, asked

    return connect


def test_a_known_destination_has_its_hosts_judged(known, policy, site):
    _, sock, asked = known(policy, site, site.name)
    assert sock.ask("/", f"Host: {site.name}").body == BODY
    assert sock.ask("/", "Host: other.test").fault == REFUSED
    assert asked == [("127.0.0.9", site.port)]


@pytest.mark.parametrize("name", ["raw.site.test", "other.test"])
def test_a_known_destination_has_its_server_name_judged(known, policy, raw, name):
    proxy, sock, _ = known(policy, raw, raw.name)
    sock.sendall(hello := client_hello(name))
    if name == raw.name:
        assert read_exactly(raw.accept(), len(hello)) == hello
    else:
        assert read_all(raw.accept()) == b""
        assert read_exactly(sock, 7) == ACCESS_DENIED
        assert proxy.decisions[-1].host == name


def test_a_known_destination_may_speak_first_if_its_port_is_listed(known, origins, raw):
    _, sock, _ = known(origins.policy(allow_hosts=[f"{raw.name}:{raw.port}"]), raw, raw.name)
    raw.accept().sendall(b"banner")
    assert sock.recv(100) == b"banner"


@pytest.mark.parametrize("host", [None, "internal", "other.test"])
def test_a_known_destination_that_is_refused_is_reset(known, origins, policy, host):
    internal = origins.internal()
    with pytest.raises(ConnectionResetError):
        known(policy, internal, internal.name if host == "internal" else host)[1].recv(1)
    assert internal.connections == 0
    assert origins.lookups == ([internal.name] if host == "internal" else [])


def test_what_a_client_wrote_before_it_left_arrives_and_no_reply_is_awaited(origins, raw):
    thread = ProxyThread(Proxy(origins.policy(), origins.resolve))
    thread.start()
    listener, _, starting = listen_for(thread.proxy, raw, raw.name)

    async def connect_and_leave():  # the proxy has no turn, so it is still in the backlog
        await starting
        with socket.create_connection(listener.getsockname()) as sock:
            sock.sendall(b"last words")
        await thread.proxy.aclose(100, clients_have_gone=True)

    started = time.monotonic()
    thread.call(connect_and_leave())
    thread.close()
    assert time.monotonic() - started < 10
    assert read_all(raw.accept()) == b"last words"
