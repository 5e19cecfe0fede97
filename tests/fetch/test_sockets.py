import asyncio
import errno
import pickle
import socket
import threading
from functools import partial

import httpx
import pytest
import trio

import safefetch
from safefetch import Policy, check_host, check_host_async, connect, connect_async, is_retryable
from tests.rules.judging import PUBLIC
from tests.support.origin import head
from tests.support.refusals import ends_within, refused

REQUEST = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"


def on_asyncio(function):
    return lambda *args, **settings: asyncio.run(function(*args, **settings))


def on_trio(function):
    return lambda *args, **settings: trio.run(partial(function, *args, **settings))


CONNECTS = [connect, on_asyncio(connect_async), on_trio(connect_async)]
CHECKS = [check_host, on_asyncio(check_host_async), on_trio(check_host_async)]
RUNTIMES = ["blocking", "asyncio", "trio"]
each_connect = pytest.mark.parametrize("call", CONNECTS, ids=RUNTIMES)
each_call = pytest.mark.parametrize("call", CONNECTS + CHECKS, ids=RUNTIMES * 2)


@pytest.fixture
def settings(origins):
    return {"policy": origins.policy(), "resolver": origins.resolve}


def public(_host):
    return [PUBLIC]


@each_connect
def test_the_socket_leads_to_the_judged_address(call, origins, settings):
    server, decisions = origins.start(), []
    with call(server.name, server.port, on_decision=decisions.append, **settings) as sock:
        assert type(sock) is socket.socket and sock.getblocking() == (call is connect)
        sock.settimeout(10)
        sock.sendall(REQUEST)
        assert sock.recv(12) == b"HTTP/1.1 200"
    assert origins.lookups == [server.name]
    assert [(d.allowed, d.port, d.address) for d in decisions] == [(True, server.port, "127.0.0.1")]


@each_call
def test_one_internal_address_refuses_the_name(call, origins, settings):
    allowed = origins.start()
    internal, decisions = origins.internal(port=allowed.port), []
    origins.dns[allowed.name].append(internal.address)
    for host in (allowed.name, internal.name, internal.address, "::ffff:127.0.0.2", "0x7f.2"):
        with refused("private_address"):
            call(host, internal.port, on_decision=decisions.append, **settings)
    assert (allowed.connections, internal.connections) == (0, 0)
    assert [(d.allowed, d.port) for d in decisions] == [(False, internal.port)] * 5


@pytest.mark.parametrize("call", CHECKS, ids=RUNTIMES)
def test_checking_returns_every_address_and_connects_to_none(call, origins, settings):
    server = origins.start()
    origins.dns[server.name].append("127.0.0.3")
    settings["policy"] = Policy(allow_networks=["127.0.0.1", "127.0.0.3"])
    target = call(f" {server.name.upper()}\n", server.port, **settings)
    assert (target.host, target.port) == (server.name, server.port)
    assert target.addresses == ("127.0.0.1", "127.0.0.3")
    assert server.connections == 0


@pytest.mark.parametrize(
    ("typed", "host"), [("::1", "::1"), ("[0::1]", "::1"), ("Faß.test", "xn--fa-hia.test")]
)
def test_hosts_as_people_type_them(typed, host):
    policy = Policy(allow_networks=["::1"])
    assert check_host(typed, 80, policy=policy, resolver=public).host == host


@pytest.mark.parametrize(
    "host",
    [
        "", " ", "/var/run/postgresql", "@socket", "a.test,b.test", "a.test:5432", "[::1]:5432",
        "redis://a.test", "user:secret@a.test", "a.test/x", "a.test\\x", "a.test?x", "a.test#x",
        "a.test x", "a.\ttest", "a.test\0", "fe80::1%lo", "a" * 100_000,
    ],
    ids=lambda host: ascii(host[:20]),
)  # fmt: skip
def test_anything_but_a_host_is_refused_before_a_lookup(host, origins, settings):
    with refused("invalid_url", "a name or an IP address alone") as caught:
        check_host(host, 5432, **settings)
    assert "secret" not in str(caught.value) and not origins.lookups


def test_only_allow_ports_limits_the_port():
    check = partial(check_host, "a.test", resolver=public)
    assert check(25).port == check(25, policy=Policy(allow_schemes=["https"])).port == 25
    assert check(25, policy=Policy(allow_ports=[587], allow_hosts=["a.test:25"]))
    with refused("port_not_allowed", "not in allow_ports"):
        check(25, policy=Policy(allow_ports=[587]))
    with refused("host_not_allowed", 'add "a.test:25"'):
        check(25, policy=Policy(allow_hosts=["a.test:80"]))
    for port in (0, -1, 65536 + 22):
        with refused("port_not_allowed", "from 1 to 65535"):
            check(port)
    for port in ("25", 25.0, None, True):
        with pytest.raises(TypeError, match="port"):
            check(port)


def test_no_url_passes_for_a_bare_host():
    with refused("scheme_not_allowed"):
        safefetch.check_url("tcp://a.test:25", resolver=public)


@each_connect
def test_a_failure_is_an_os_error_too(call, origins, settings):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(OSError, match="Could not connect") as caught:
            call("127.0.0.1", closed.getsockname()[1], **settings)
    assert isinstance(caught.value, httpx.ConnectError) and is_retryable(caught.value)
    assert caught.value.errno == errno.ECONNREFUSED
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(OSError, match="no address"):
        call("unknown.test", 25, **settings)


@each_call
def test_the_deadline_covers_the_lookup(call):
    released = threading.Event()
    with ends_within(10), refused("deadline"):
        call("a.test", 25, resolver=lambda _: released.wait(30) and [], budget_seconds=0.05)
    released.set()


@each_connect
def test_a_tunnel_keeps_a_greeting_that_came_with_the_proxys_reply(call, origins, settings):
    server, proxy = origins.start(), origins.start("proxy")
    proxy.default = [head() + b"220 hello\r\n"]
    with call(server.name, 25, proxy=proxy.url, **settings) as sock:
        sock.settimeout(10)
        assert sock.recv(100) == b"220 hello\r\n"
    assert [(seen.method, seen.target) for seen in proxy.requests] == [("CONNECT", "127.0.0.1:25")]


def test_settings_that_cannot_be_honoured_are_errors(origins, settings):
    proxy = origins.start("proxy", tls=True)
    with pytest.raises(ValueError, match="http://"):
        connect(proxy.name, 25, proxy=proxy.url, **settings)
    with pytest.raises(TypeError, match="proxy"):  # its caller would go round the proxy
        check_host(proxy.name, 25, proxy=proxy.url, **settings)
    with pytest.raises(TypeError, match="budget_seconds"):
        connect(proxy.name, 25, timeout=5, **settings)
    assert proxy.connections == 0
