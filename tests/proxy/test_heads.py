"""Heads and targets as the egress proxy reads and rebuilds them."""

from itertools import count

import pytest

from safefetch import Blocked
from safefetch.http1.framing import BadMessage
from safefetch.http1.requests import (
    RequestParser,
    plain_destination,
    site_inside_tunnel,
    tunnel_destination,
)
from safefetch.rules.forwarding import passed_to_client

GET, CHUNKED = b"GET / HTTP/1.1", b"Transfer-Encoding: chunked"
LINE_ENDS = "its lines must end in CRLF, and hold no other CR, LF or NUL"
CODING = "Transfer-Encoding must be 'chunked' alone, with no Content-Length"
LENGTH = "its Content-Length is not one number"
NAME = "a header's name is malformed or too long"
HOST = "its host is too long, or holds a backslash"


def head(*lines):
    return b"\r\n".join(lines)


def read_request(data, parser=None):
    parser = parser or RequestParser(65536)
    parser.buffer = data + b"\r\n\r\n"
    return parser.next_request()


def fault(function, *args):
    with pytest.raises(BadMessage) as caught:
        function(*args)
    return caught.value.status, str(caught.value)


def test_a_request_is_sorted_into_what_leaves_and_what_is_for_the_proxy():
    source = head(
        b"1.1", b"Host: a", b"A:  1 ", b"Proxy-Authorization: \tX Basic X\t ", b"Keep-Alive: 1",
        b"Keep-Alive: 2", b"Via: x", b"Content_Length: 9", b"Proxy_Anything: 1", b"b_c: d:e",
        b"Proxy-Status-Token: " + b"t" * 200, b"content-length: 007",
    )  # fmt: skip
    lines = b"\r\nA:  1 \r\nb_c: d:e\r\nContent-Length: 7"
    fields = read_request(b"PUT http://a/ HTTP/" + source).fields
    assert (fields.lines, fields.length, fields.host) == (lines, 7, b"a")
    assert (fields.credentials, fields.token) == (b"X Basic X", b"t" * 128)


def test_a_bare_request():
    fields = read_request(b"CONNECT a:1 HTTP/1.0").fields
    assert (fields.is_http11, fields.keeps_alive, fields.lines) == (False, False, b"")


def test_a_chunked_request():
    fields = read_request(head(GET, b"A: 1", b"transfer-encoding:Chunked")).fields
    assert (fields.lines, fields.length) == (head(b"", b"A: 1", CHUNKED), None)


def test_only_identical_fields_are_reused():
    parser = RequestParser(65536)
    first = read_request(head(GET, b"A: 1"), parser).fields
    assert read_request(head(b"PUT /b HTTP/1.1", b"A: 1"), parser).fields is first
    assert read_request(head(GET, b"A: 2"), parser).fields.lines == b"\r\nA: 2"


@pytest.mark.parametrize(
    ("lines", "keeps_alive"),
    [
        ([GET], True),
        ([GET, b"Connection: other"], True),
        ([GET, b"Connection: a ,\tClose"], False),
        ([GET, b"Connection: close", b"Connection: a"], False),
        ([GET, b"Connection: a", b"Connection: close"], False),
        ([GET, b"Proxy-Connection: close"], False),
        ([b"GET / HTTP/1.0", b"Connection: keep-alive"], True),
        ([b"GET / HTTP/1.0", b"Connection: Keep-Alive"], True),
        ([b"GET / HTTP/1.0", b"Connection: other"], False),
    ],
    ids=count(),
)
def test_whether_a_connection_stays_open(lines, keeps_alive):
    assert read_request(head(*lines)).fields.keeps_alive is keeps_alive


def test_connection_takes_away_what_it_names_but_never_the_framing():
    lines = [b"B: 2", b"X-A: 1:2", b"Connection: x-a, Content-Length", b"Content-Length: 1"]
    assert read_request(head(GET, *lines)).fields.lines == b"\r\nB: 2\r\nContent-Length: 1"


@pytest.mark.parametrize(
    ("lines", "why"),
    [
        ([b"GET /a b HTTP/1.1"], "its first line is not a method, a target and a version"),
        ([b"GET / HTTP/2.0"], "only HTTP/1.1 and HTTP/1.0 are spoken here"),
        ([b"CONNECT a:1 HTTP/1.1", b"Content-Length: 1"], "a CONNECT request has no body"),
        ([b"CONNECT a:1 HTTP/1.1", CHUNKED], "a CONNECT request has no body"),
        ([GET, b"A: 1\nB: 2"], LINE_ENDS),
        ([GET, b"A: 1\rB: 2"], LINE_ENDS),
        ([GET, b"A: \0"], LINE_ENDS),
        ([GET, b"A"], "a header has no colon"),
        ([GET, b"A : 1"], NAME),
        ([GET, b"Host: a", b"host: a"], "it has more than one host header"),
        ([GET, *[b"Content-Length: 1"] * 2], "it has more than one content-length header"),
        ([GET, b"Content-Length: +1"], LENGTH),
        ([GET, b"Content-Length: " + b"9" * 19], "its Content-Length is too large"),
        ([GET, b"Content-Length: 1", CHUNKED], CODING),
        ([GET, CHUNKED, CHUNKED], "it has more than one transfer-encoding header"),
        ([b"GET / HTTP/1.0", CHUNKED], CODING),
    ],
    ids=count(),
)
def test_a_malformed_request(lines, why):
    assert fault(read_request, head(*lines)) == (400, why)


def test_the_most_lines():
    lines = [b"A: 1"] * 999
    assert read_request(head(GET, *lines))
    assert fault(read_request, head(GET, *lines, b"B: 1"))[0] == 431


def test_what_a_response_loses():
    kept = [b"", b"Via: b", b"Content-Length: 2", b"Tea: 1", b"A: TE: 1"]
    dropped = [
        b"Proxy-Status: a", b"proxy_x: 1", b"TE: x", b"Content_Length: 9", b"X-Hop: 1", CHUNKED,
        b"Connection: keep-alive", b"Connection: X-hop, content-length", b"Upgrade: h2",
    ]  # fmt: skip
    lines = head(*kept, *dropped)
    assert passed_to_client(lines, lines.lower()) == head(*kept)


@pytest.mark.parametrize(
    ("lines", "is_wanted"),
    [
        ([b"Connection: keep-alive, Upgrade", b"Upgrade: WebSocket"], True),
        ([b"Upgrade: websocket"], False),
        ([b"Connection: Upgrade", b"Upgrade: websocket", b"Upgrade: h2c"], False),
    ],
)
def test_only_a_websocket_upgrade_counts(lines, is_wanted):
    assert read_request(head(GET, *lines)).fields.wants_websocket is is_wanted


def test_inside_a_tunnel_a_whole_url_wins_over_host():
    assert site_inside_tunnel(read_request(head(GET, b"Host: A.test")))[0].host == "a.test"
    whole = read_request(head(b"GET http://b.test/x HTTP/1.1", b"Host: a.test"))
    assert site_inside_tunnel(whole)[0].host == "b.test"
    for lines in ([], [b"Host: b.test@a.test"], [b"Host: a.test/b"]):
        assert fault(site_inside_tunnel, read_request(head(GET, *lines)))[0] == 400


@pytest.mark.parametrize(
    ("target", "origin", "path"),
    [
        (b"HTTP://A.test", "http://a.test", b"/"),
        (b"http://a.test:81?q#f", "http://a.test:81", b"/?q"),
        (b"http://u:p@b@a.test//x/../%2e", "http://a.test", b"//x/../%2e"),
        (b"http://" + b"u" * 400 + b"@a.test/", "http://a.test", b"/"),
        (b"http://a.test:" + b"0" * 291 + b"81", "http://a.test:81", b"/"),
    ],
    ids=count(),
)
def test_a_plain_destination(target, origin, path):
    url, rest = plain_destination(target)
    assert (url.origin, url.userinfo, rest) == (origin, "", path)


@pytest.mark.parametrize(
    ("target", "origin"),
    [
        (b"a.test:443", "https://a.test"),
        (b"a.test:80", "http://a.test"),
        (b"[2001:db8::1]:22", "https://[2001:db8::1]:22"),
        (b"2001:db8::1:443", "https://[2001:db8::1]"),
    ],
    ids=count(),
)
def test_a_tunnels_destination(target, origin):
    assert tunnel_destination(target).origin == origin


@pytest.mark.parametrize(
    ("read", "target", "why"),
    [
        (plain_destination, b"/", "this is a proxy, so a request must name a whole URL"),
        (plain_destination, b"http://a.test\\@b.test/", HOST),
        (plain_destination, b"http://" + b"a" * 301, HOST),
        (tunnel_destination, b"a.test", "CONNECT takes a host and a port, as in example.com:443"),
    ],
    ids=count(),
)
def test_a_malformed_target(read, target, why):
    assert fault(read, target) == (400, why)


def test_a_host_that_is_not_utf8_is_refused():
    with pytest.raises(Blocked):
        plain_destination(b"http://a\xff.test/")
