"""The TLS server name inside a tunnel."""

import select
import socket

import pytest

from safefetch.proxy import local_proxy
from safefetch.proxy.tunnel import ACCESS_DENIED
from tests.proxy.rig import is_cut, read_all, read_exactly
from tests.rules.hellos import client_hello, hello_with, names
from tests.support.refusals import wait_until

HELLO = client_hello("raw.site.test")
PLAIN = b"SSH-2.0-OpenSSH_9.2 Debian-2\r\n"


@pytest.mark.parametrize(
    ("fields", "opening", "reason"),
    [
        ({"allow_hosts": ["raw.site.test"]}, HELLO, None),
        ({"allow_hosts": ["*.site.test"]}, client_hello("Other.site.test."), None),
        ({"allow_hosts": ["raw.site.test"]}, client_hello("other.test"), "tunnel_server_name"),
        ({"allow_hosts": ["raw.site.test"]}, client_hello(None), "tunnel_server_name"),
        ({"allow_hosts": ["raw.site.test"]}, hello_with(names(b"a..b")), "tunnel_server_name"),
        ({"allow_hosts": ["raw.site.test"]}, PLAIN, "tunnel_server_name"),
        ({"allow_hosts": ["raw.site.test:{}"]}, PLAIN, None),
        ({"allow_hosts": ["raw.site.test:{}"]}, client_hello(None), None),
        ({"allow_hosts": ["raw.site.test:{}"]}, client_hello("other.test"), "tunnel_server_name"),
        ({"allow_hosts": ["raw.site.test:{}"]}, hello_with(b"\0"), "tunnel_server_name"),
        ({"allow_hosts": ["*.site.test"], "allow_private_hosts": ["*:{}"]}, PLAIN, None),
        ({"allow_hosts": ["*"]}, PLAIN, None),
        ({"deny_hosts": ["other.test"]}, PLAIN, None),
        ({"deny_hosts": ["other.test"]}, client_hello("other.test."), "tunnel_server_name"),
        ({"allow_schemes": ["https"]}, PLAIN, "scheme_not_allowed"),
        ({}, hello_with(b"\0"), None),
    ],
    ids=range(16),
)
def test_what_a_tunnel_may_begin_with(start, origins, raw, fields, opening, reason):
    fields = {key: [entry.format(raw.port) for entry in fields[key]] for key in fields}
    proxy = start(origins.policy(**fields))
    sock, server = proxy.tunnel(raw), raw.accept()
    sock.sendall(opening[:20])
    sock.sendall(opening[20:])
    if reason is None:
        assert read_exactly(server, len(opening)) == opening
    else:
        assert read_all(server) == b""
        assert read_all(sock) == (b"" if opening is PLAIN else ACCESS_DENIED)
        assert proxy.decisions[-1][:2] == (False, reason)


def test_a_listed_address_needs_no_name_and_its_server_may_speak_first(start, origins, raw):
    raw.name = origins.PUBLIC
    sock = start(origins.policy(allow_hosts=[origins.PUBLIC])).tunnel(raw)
    raw.accept().sendall(b"banner")
    assert sock.recv(6) == b"banner"


@pytest.mark.parametrize("event", ["silence", "half a hello", "banner", "end"])
def test_nothing_passes_before_the_hello(start, origins, raw, event):
    proxy = start(origins.policy(allow_hosts=[raw.name]), header_seconds=0.5)
    sock, server = proxy.tunnel(raw), raw.accept()
    if event == "banner":
        server.sendall(b"banner")
    elif event != "silence":
        sock.sendall(HELLO[:-1])
    if event == "end":
        sock.shutdown(socket.SHUT_WR)
    assert is_cut(sock) and is_cut(server)


def test_a_refusal_is_reported_before_the_client_hears_of_it(origins, raw):
    """Or under `exec` its line would land in the middle of the command's own message."""
    readable = []

    def on_decision(decision):
        if not decision.allowed:
            readable.append(select.select([sock], [], [], 0)[0])

    settings = {"resolver": lambda _: [origins.PUBLIC], "on_decision": on_decision}
    with (
        local_proxy(origins.policy(allow_hosts=[raw.name]), **settings) as proxy,
        socket.create_connection(("127.0.0.1", int(proxy.url.rpartition(":")[2]))) as sock,
    ):
        sock.sendall(f"CONNECT {raw.name}:{raw.port} HTTP/1.1\r\n\r\n".encode())
        assert b" 200 " in sock.recv(1000)
        sock.sendall(client_hello("other.test"))
        wait_until(lambda: readable)  # reading first could take the alert before it is looked for
        assert read_all(sock) == ACCESS_DENIED
    assert readable == [[]]
