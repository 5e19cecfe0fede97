"""Heads and targets as the egress proxy reads and rebuilds them."""

from itertools import count

import pytest

from safefetch import Blocked
from safefetch.rules.forwarding import (
    BadMessage,
    Fields,
    Request,
    Response,
    as_chunk,
    plain_destination,
    read_request,
    read_response,
    tunnel_destination,
)

GET, OK, CHUNKED = b"GET / HTTP/1.1", b"HTTP/1.1 200 OK", b"Transfer-Encoding: chunked"
LINE_ENDS = "its lines must end in CRLF, and hold no other CR, LF or NUL"
CODING = "Transfer-Encoding must be 'chunked' alone, with no Content-Length"
LENGTH = "its Content-Length is not one number"
NAME = "a header's name is malformed or too long"
HOST = "its host is too long, or holds a backslash"


def head(*lines):
    return b"\r\n".join(lines)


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
    fields = Fields(source, True, True, lines, 7, b"X Basic X", b"t" * 128)
    assert read_request(b"PUT http://a/ HTTP/" + source) == Request(b"PUT", b"http://a/", fields)


def test_a_bare_request():
    fields = read_request(b"CONNECT a:1 HTTP/1.0").fields
    assert fields == Fields(b"1.0", False, False, b"", 0, b"", b"")


def test_a_chunked_request():
    fields = read_request(head(GET, b"A: 1", b"transfer-encoding:Chunked")).fields
    assert (fields.lines, fields.length) == (head(b"", b"A: 1", CHUNKED), None)


def test_only_identical_fields_are_reused():
    first = read_request(head(GET, b"A: 1")).fields
    assert read_request(head(b"PUT /b HTTP/1.1", b"A: 1"), first).fields is first
    assert read_request(head(GET, b"A: 2"), first).fields.lines == b"\r\nA: 2"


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
        ([GET, b"Content-Length: 1", b"Content-Length: 1"], LENGTH),
        ([GET, b"Content-Length: +1"], LENGTH),
        ([GET, b"Content-Length: " + b"1" * 19], LENGTH),
        ([GET, b"Content-Length: 1", CHUNKED], CODING),
        ([GET, CHUNKED, CHUNKED], CODING),
        ([b"GET / HTTP/1.0", CHUNKED], CODING),
    ],
    ids=count(),
)
def test_a_malformed_request(lines, why):
    assert fault(read_request, head(*lines)) == (400, why)


def test_the_most_lines():
    lines, too_many = [b"A: 1"] * 998, (431, "its head has more than 1000 lines")
    assert read_request(head(GET, *lines, b"Content-Length: " + b"9" * 18)).fields.length
    assert read_response(head(OK, *lines, b" folded"), b"GET").head.endswith(b"1 folded")
    assert fault(read_request, head(GET, *lines, b"B: 1", b"C: 1")) == too_many
    assert fault(read_response, head(OK, *lines, b"B: 1", b" folded"), b"GET") == too_many


def test_a_response_is_rebuilt():
    lines = [b"Proxy-Status: a", b"Via: b", b"Proxy-Status: c", b"Proxy-Authenticate: d"]
    response = read_response(head(b"HTTP/1.0  404", *lines, b"content-length: 02\r"), b"GET")
    rebuilt = head(b"HTTP/1.1 404 ", b"Via: b", b"Content-Length: 2")
    assert response == Response(404, rebuilt, 2, False, False, b"a, c")
    assert read_response(OK, b"GET") == Response(200, OK, None, False, True, b"")


@pytest.mark.parametrize(
    ("lines", "mended"),
    [
        (b"A: 1\nB: 2", b"A: 1\r\nB: 2"),
        (b"A: 1\r\n\t2\r\nB \t: 3", b"A: 1 2\r\nB: 3"),
        (b"A: 1\rSet-Cookie: a=b", b"A: 1 Set-Cookie: a=b"),
        (b"A: 1\r\r\nB: 2\r", b"A: 1 \r\nB: 2"),
        (b"Content-Length: 2\r\nContent-Length : 2", b"Content-Length: 2"),
        (b"Content-Length: 2 ,\t2", b"Content-Length: 2"),
        (b"Host: a\r\nHost: b", b"Host: a\r\nHost: b"),
    ],
    ids=count(),
)
def test_the_faults_of_old_servers_are_mended(lines, mended):
    response = read_response(head(OK, lines), b"GET")
    assert (response.head, response.keeps_alive) == (head(OK, mended), True)


@pytest.mark.parametrize(
    ("method", "status", "line", "length", "is_chunked"),
    [
        (b"GET", 200, CHUNKED, None, True),
        (b"GET", 199, CHUNKED, 0, False),
        (b"GET", 204, CHUNKED, 0, False),
        (b"GET", 304, CHUNKED, 0, False),
        (b"HEAD", 200, CHUNKED, 0, False),
        (b"HEAD", 200, b"Content-Length: 5", 0, False),
    ],
    ids=count(),
)
def test_where_a_response_ends(method, status, line, length, is_chunked):
    response = read_response(head(b"HTTP/1.1 %d" % status, line), method)
    assert (response.length, response.is_chunked) == (length, is_chunked)


@pytest.mark.parametrize(
    ("lines", "why"),
    [
        ([], "its head is empty or holds a NUL"),
        ([OK, b"A: \0"], "its head is empty or holds a NUL"),
        ([b"HTTP/2 200"], "it does not begin with an HTTP/1 status line"),
        ([b"HTTP/1.1 101 Go"], "it switches protocols, which nothing asked for"),
        ([OK, b"A B: 1"], NAME),
        ([OK, b"Content-Length: 1", b"Content-Length: 2"], LENGTH),
        ([OK, b"Content-Length: 1\x0b"], LENGTH),
        ([OK, b"Content-Length: 1", CHUNKED], CODING),
        ([b"HTTP/1.0 200 OK", CHUNKED], CODING),
    ],
    ids=count(),
)
def test_a_malformed_response(lines, why):
    assert fault(read_response, head(*lines), b"GET")[1] == why


def test_no_data_is_not_the_last_chunk():
    assert [as_chunk(b""), as_chunk(b"x" * 10)] == [b"", b"a\r\nxxxxxxxxxx\r\n"]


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
