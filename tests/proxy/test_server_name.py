"""The TLS server name inside a tunnel."""

import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safefetch.proxy.tunnel import ACCESS_DENIED
from safefetch.rules.client_hello import MALFORMED, NOT_TLS, Hello, read_hello
from tests.proxy.rig import client_hello, is_cut, read_all, read_exactly

HELLO = client_hello("raw.site.test")
PLAIN = b"GET / HTTP/1.1\r\nHost: other.test\r\n\r\n"


def sized(width, data):
    return len(data).to_bytes(width) + data


def records(message, size=16384):
    pieces = [message[at : at + size] for at in range(0, len(message), size)]
    return b"".join(b"\x16\x03\x01" + sized(2, piece) for piece in pieces)


def names(*hosts):
    return b"\0\0" + sized(2, sized(2, b"".join(b"\0" + sized(2, host) for host in hosts)))


def hello_with(extensions, after=b""):
    body = bytes(34) + sized(1, b"") + sized(2, b"\x13\x01") + sized(1, b"\0")
    body += b"" if extensions is None else sized(2, extensions)
    return records(b"\x01" + sized(3, body) + after)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (HELLO, Hello(True, "raw.site.test")),
        (HELLO + b"\x17early data", Hello(True, "raw.site.test")),
        (records(HELLO[5:], 50), Hello(True, "raw.site.test")),
        (hello_with(names(b"A.Test")), Hello(True, "a.test")),
        (client_hello(None), Hello(True)),
        (hello_with(None), Hello(True)),
        (PLAIN, NOT_TLS),
        (hello_with(names(b"a.test") + names(b"b.test")), MALFORMED),
        (hello_with(names(b"a.test", b"b.test")), MALFORMED),
        (hello_with(names(b"b.test\0.a.test")), MALFORMED),
        (hello_with(names(b"b.test@a.test")), MALFORMED),
        (hello_with(names(b"a.test"), after=b"\x01"), MALFORMED),
        (hello_with(names(b"a.test")[:-1]), MALFORMED),
        (records(HELLO[5:50]) + b"\x15\x03\x01\0\0" + records(HELLO[50:]), MALFORMED),
        (b"\x16\x03\x01\0\0" * 100, MALFORMED),
        (b"\x16\x03\x01\xff\xff", MALFORMED),
        (b"\x15\x03\x01\0\x02\x01\x5a" + HELLO, MALFORMED),
        (b"\x15", None),
        (b"\x15 is no record", NOT_TLS),
        # Some servers ignore a record's version, and would read a name here.
        (b"\x16\x04" + HELLO[2:], Hello(True, "raw.site.test")),
    ],
    ids=range(20),
)
def test_reading_a_hello(data, expected):
    assert read_hello(data) == expected


@pytest.mark.parametrize("data", [HELLO, records(HELLO[5:], 50)], ids=["whole", "split"])
def test_part_of_a_hello_is_no_verdict(data):
    assert {read_hello(data[:size]) for size in range(len(data))} == {None}


@given(st.dictionaries(st.integers(0, len(HELLO) - 1), st.integers(0, 255), max_size=5))
def test_a_damaged_hello_yields_no_name_that_is_not_in_it(changes):
    data = bytes(changes.get(at, byte) for at, byte in enumerate(HELLO))
    hello = read_hello(data)
    assert hello is None or (hello.server_name or "").encode() in data.lower()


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
