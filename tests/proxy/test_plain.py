"""Plain HTTP through the proxy: what is passed on, and what is not."""

import http.client
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.proxy.rig import eventually, is_cut, read_all, read_exactly, request, reset
from tests.support.origin import BODY, CHUNKED, HANG_UP, chunk, head, reply


def test_the_request_is_rebuilt(proxy, site):
    dropped = [
        "Connection: keep-alive, X-Hop", "X-Hop: 1", "Keep-Alive: 5", "TE: trailers",
        "Upgrade: h2c", "Proxy-Authorization: Basic eDp5", "Proxy-Connection: keep-alive",
        "Proxy-Status-Token: t", "X-Forwarded-For: 10.0.0.1", "X_Forwarded_For: 10.0.0.1",
        "Metadata-Flavor: Google", "traceparent: 00", "Via: 1.1 x", "Transfer_Encoding: chunked",
    ]  # fmt: skip
    target = f"HTTP://user:pw@{site.name.upper()}:{site.port}/a/../%2e?q=|#part"
    kept = ["Authorization: Bearer x", "x-Mine: é"]
    assert proxy.ask(target, "Host: other.test", *dropped, *kept).body == BODY
    assert site.requests[0].target == "/a/../%2e?q=|"
    assert site.requests[0].raw_headers == [
        (b"Host", f"{site.name}:{site.port}".encode()),
        (b"Authorization", b"Bearer x"),
        (b"x-Mine", "é".encode()),
    ]


@pytest.mark.parametrize(("rest", "target"), [("", "/"), ("?q", "/?q"), ("//a", "//a")])
def test_the_target_begins_with_a_slash(proxy, site, rest, target):
    proxy.ask(site.url + rest, method="FROBNICATE")
    assert (site.requests[0].method, site.requests[0].target) == ("FROBNICATE", target)


@pytest.mark.parametrize(("rest", "target"), [("", "*"), ("/", "/"), ("?q", "/?q")])
def test_options_for_the_whole_server(proxy, site, rest, target):
    proxy.ask(site.url + rest, method="OPTIONS")
    assert site.requests[0].target == target


def test_connection_cannot_take_the_framing_away(proxy, site):
    headers = ["Connection: Content-Length, Host", "Content-Length: 3"]
    proxy.ask(site.url, *headers, method="POST", body=b"abc")
    assert site.requests[0].body == b"abc"


def test_an_origin_cannot_speak_for_the_proxy(proxy, site):
    forged = 'Proxy-Status: safefetch; error=http_request_denied; reason="host_denied"'
    url = site.serve(reply(b"no", forged, forged, "Connection: X-Hop", "X-Hop: 1", status=403))
    answer = proxy.ask(url)
    assert (answer.status, answer.headers.items()) == (403, [("Content-Length", "2")])
    url = site.serve(reply(b"", "Proxy-Authenticate: Basic", status=407))
    assert proxy.ask(url).fault == (502, "http_protocol_error")


def test_keep_alive_reuses_a_server_connection_for_one_client_only(proxy, site):
    first, second = proxy.connect(), proxy.connect()
    for sock in (first, first, second, first):
        assert sock.ask(site.url).body == BODY
    assert [seen.connection for seen in site.requests] == [1, 1, 2, 1]
    assert len(proxy.decisions) == 4


@pytest.mark.parametrize(("max_connections", "kept"), [(1000, 4), (2, 1)])
def test_a_client_keeps_only_a_few_server_connections(start, origins, max_connections, kept):
    proxy = start(max_connections=max_connections)
    sites, sock = [origins.start(f"s{number}") for number in range(6)], proxy.connect()
    for site in sites:
        sock.ask(site.url)
    eventually(lambda: [len(site.open) for site in sites] == [0] * (6 - kept) + [1] * kept)
    sock.close()
    eventually(lambda: not any(site.open for site in sites))


def test_pipelined_requests_are_answered_in_order(proxy, site):
    url = site.serve(lambda seen: reply(seen.method.encode() + seen.body))
    sock = proxy.connect()
    sock.sendall(
        request(url, CHUNKED, method="POST") + b"1;x=y\r\na\r\n0\r\nTrailer: 1\r\n\r\n"
        + request(url, "Content-Length: 1", method="PUT") + b"b\r\n"
        + request(url) * 50
    )  # fmt: skip
    sock.shutdown(socket.SHUT_WR)
    assert [sock.reply().body for _ in range(52)] == [b"POSTa", b"PUTb"] + [b"GET"] * 50
    assert is_cut(sock)


@pytest.mark.parametrize(
    "steps",
    [
        [b"HTTP/1.1 200 OK\nContent-Length: 2\n\nok"],
        [b"HTTP/1.1 200\r\nContent-Length:2 \r\n\r\nok"],
        [b"HTTP/1.0 200 OK\r\n\r\no", 0.02, b"k", HANG_UP],
        [b"HTTP/1.1 200 OK\nTransfer-Encoding: Chunked\n\n2 ;x\nok\n0\nTrailer: 1\n\n"],
        [head("A: folded", " line", "Content-Length : 2", "content-length: 2") + b"ok"],
        [head("no colon", "Content-Length: 9", CHUNKED, CHUNKED) + b"2\r\nok\r\n0\r\n\r\n"],
        [b"HTTP/1.1  200  OK\r\nTransfer-Encoding: identity\r\nContent-Length: 2\r\n\r\nok"],
        [head(status=100), b"HTTP/1.1 2", 0.02, b"00 OK\r\nContent-Length: 2\r\n\r\nok"],
    ],
)
def test_old_servers_are_understood(proxy, site, steps):
    sock = proxy.connect()
    assert sock.ask(site.serve(*steps)).body == b"ok"
    assert sock.ask(site.url).body == BODY


@pytest.mark.parametrize(
    ("method", "response"),
    [
        ("HEAD", head("Content-Length: 5")),
        ("HEAD", head(CHUNKED)),
        ("HEAD", reply(b"a body that must not be there")),
        ("GET", head("Content-Length: 5", status=304)),
        ("GET", head("Content-Length: 5", status=204)),
        ("GET", reply(b"") + reply(b"a second response")),
    ],
)
def test_what_follows_a_response_is_never_the_next_answer(proxy, site, method, response):
    sock = proxy.connect()
    assert sock.ask(site.serve(response), method=method).body == b""
    assert sock.ask(site.url).body == BODY


@pytest.mark.parametrize(
    "response",
    [
        b"SSH-2.0-OpenSSH\r\n",
        head("Upgrade: websocket", status=101),
        head("Content-Length: 1", "Content-Length: 2"),
        head(f"Content-Length: {2**64 + 1}"),
        head("Content-Length: -1", "Content-Length: 1"),
        head("Transfer-Encoding: gzip, chunked"),
        head("A: \0"),
        head("A: " + "x" * 300_000),
        head(status=100) * 100,
        head(*["A: 1"] * 1001),
        b"HTTP/1.1 200 OK\n" + b"A:\n" * 1001,
        head(CHUNKED) + b"zz\r\n",
    ],
    ids=range(12),
)
def test_a_malformed_response_is_a_502(proxy, site, response):
    assert proxy.ask(site.serve(response)).fault == (502, "http_protocol_error")


@pytest.mark.parametrize("begun", [head("Content-Length: 9") + b"abc", head(CHUNKED) + chunk(b"a")])
def test_a_cut_body_does_not_look_whole(proxy, site, begun):
    with pytest.raises(http.client.IncompleteRead):
        proxy.ask(site.serve(begun, HANG_UP))


def test_the_server_is_told_when_its_connection_will_not_be_used_again(proxy, site):
    assert proxy.ask(site.url, "Connection: close").headers["Connection"] == "close"
    assert site.requests[0].headers["connection"] == "close"


def test_http_10_clients(proxy, site):
    sock = proxy.connect()
    answer = sock.ask(site.url, "Proxy-Connection: Keep-Alive", version="1.0")
    assert answer.headers["Connection"] == "keep-alive"
    url = site.serve(head(status=103), head(CHUNKED), chunk(b"ok"), chunk(b""))
    sock.sendall(request(url, "Connection: keep-alive", version="1.0"))
    assert read_all(sock) == b"HTTP/1.1 200 Test\r\nConnection: close\r\n\r\nok"


def test_a_cut_body_resets_an_http_10_client(proxy, raw):
    sock = proxy.connect()
    sock.sendall(request(raw.url, version="1.0"))
    server = raw.accept_request()
    server.sendall(head(CHUNKED) + chunk(b"ok"))
    assert sock.recv(1000).endswith(b"ok")
    server.close()
    with pytest.raises(ConnectionResetError):
        read_all(sock)


def test_expect_continue_and_streaming_both_ways(proxy, raw):
    sock = proxy.connect()
    sock.sendall(request(raw.url, CHUNKED, "Expect: 100-continue", method="POST"))
    server = raw.accept_request()
    server.sendall(head(status=100))
    assert sock.recv(100) == head(status=100)
    sock.sendall(chunk(b"up"))
    assert read_exactly(server, 7) == chunk(b"up")
    server.sendall(head(CHUNKED) + chunk(b"down"))
    assert sock.recv(1000).endswith(chunk(b"down"))


def test_an_early_answer_reaches_a_client_that_is_still_sending(proxy, raw):
    sock = proxy.connect()
    sock.sendall(request(raw.url, "Content-Length: 9000000", method="POST") + b"x" * 1000)
    with raw.accept_request() as server:
        server.sendall(reply(b"too large", status=413))
    sock.sendall(bytes(8_999_000))
    answer = sock.reply()
    assert (answer.status, answer.headers["Connection"]) == (413, "close")


@pytest.mark.parametrize("size", [10, 20_000_000])
@pytest.mark.parametrize("is_chunked", [False, True])
def test_an_upload_that_was_accepted_early_still_arrives_whole(proxy, site, raw, size, is_chunked):
    sock = proxy.connect()
    framing = CHUNKED if is_chunked else f"Content-Length: {size}"
    sock.sendall(request(raw.url, framing, method="POST"))
    server = raw.accept_request()
    server.sendall(reply(b"accepted", status=202))
    assert "Connection" not in sock.reply().headers
    with ThreadPoolExecutor() as pool:
        body = b"x" * size
        pool.submit(sock.sendall, chunk(body) + chunk(b"") if is_chunked else body)
        assert read_all(server).count(b"x") == size
    assert sock.ask(site.url).body == BODY


@pytest.mark.parametrize(("interim", "option"), [(100, None), (103, "close")])
def test_a_body_that_was_never_asked_for_is_not_awaited_on_a_kept_connection(
    proxy, raw, interim, option
):
    sock = proxy.connect()
    sock.sendall(request(raw.url, "Content-Length: 9", "Expect: 100-Continue", method="POST"))
    raw.accept_request().sendall(head(status=interim) + reply())
    assert read_exactly(sock, len(head(status=interim))) == head(status=interim)
    assert sock.reply().headers["Connection"] == option


@pytest.mark.parametrize("leave", [socket.socket.close, reset, lambda sock: sock.send(b"x")])
def test_a_server_may_leave_after_accepting_early(proxy, raw, leave):
    sock = proxy.connect()
    sock.sendall(request(raw.url, "Content-Length: 9", method="POST"))
    server = raw.accept_request()
    server.sendall(reply())
    assert sock.reply().body == BODY
    leave(server)
    assert read_all(sock) == b""
    assert [line["decision"] for line in proxy.log] == ["allow"]


def test_half_a_head_is_an_incomplete_response(proxy, site):
    assert proxy.ask(site.serve(b"HTTP/1.1 2", HANG_UP)).fault == (502, "http_response_incomplete")
    assert proxy.ask(site.serve(HANG_UP)).fault == (502, "connection_terminated")


@pytest.mark.parametrize(("method", "status"), [("GET", 200), ("POST", 502)])
def test_only_a_safe_request_is_resent_when_a_kept_connection_dies(proxy, site, method, status):
    url = site.serve(lambda seen: HANG_UP if seen.connection == 1 else reply())
    sock = proxy.connect()
    sock.ask(site.url)
    assert sock.ask(url, method=method).status == status
    assert len(site.requests) == (3 if method == "GET" else 2)


@pytest.mark.parametrize("last_words", [b"", reply(b"timed out", status=408)])
def test_a_kept_connection_that_the_server_gave_up_is_dropped(proxy, raw, last_words):
    sock = proxy.connect()
    for _ in range(2):
        sock.sendall(request(raw.url, method="POST"))
        server = raw.accept_request()
        server.sendall(reply())
        assert sock.reply().body == BODY
        server.sendall(last_words) if last_words else server.shutdown(socket.SHUT_WR)
        assert is_cut(server)


@pytest.mark.parametrize(
    "text",
    [
        "POST {url} HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
        "POST {url} HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 1\r\n\r\n",
        "POST {url} HTTP/1.1\r\nContent-Length: +1\r\n\r\n",
        "POST {url} HTTP/1.1\r\nContent-Length : 1\r\n\r\n",
        "POST {url} HTTP/1.1\r\nTransfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n\r\n",
        "POST {url} HTTP/1.1\r\nTransfer-Encoding: \x0bchunked\r\n\r\n",
        "POST {url} HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n",
        "GET {url} HTTP/1.1\r\nA: 1\nContent-Length: 1\r\n\r\n",
        "GET {url} HTTP/1.1\r\nA: 1\rB: 2\r\n\r\n",
        "GET {url} HTTP/1.1\r\nA: 1\r\r\n\r\n",
        "GET {url} HTTP/1.1\r\nA: 1\r\n folded\r\n\r\n",
        "GET {url} HTTP/1.1\r\nA: \0\r\n\r\n",
        "GET {url} HTTP/1.1\r\nHost: a\r\nHost: b\r\n\r\n",
        "GET {url} HTTP/1.1\n\n",
        "GET {url} HTTP/2.0\r\n\r\n",
        "GET {url}/a b HTTP/1.1\r\n\r\n",
        "GET {url}\\@other.test/ HTTP/1.1\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: {host}\r\n\r\n",
        "GET https://{host}/ HTTP/1.1\r\n\r\n",
        "CONNECT {host} HTTP/1.1\r\nContent-Length: 1\r\n\r\n",
        "CONNECT user@{host} HTTP/1.1\r\n\r\n",
        "CONNECT www.site.test HTTP/1.1\r\n\r\n",
        "\x16\x03\x01",
    ],
)
def test_a_malformed_request_is_a_400(proxy, site, text):
    sock = proxy.connect()
    sock.sendall(text.format(url=site.url, host=f"{site.name}:{site.port}").encode())
    assert sock.reply().fault == (400, "http_request_error")
    assert is_cut(sock)
    assert site.connections == 0


@pytest.mark.parametrize("body", [b"1\na\r\n", b"1\r\nab\r\n", b"0x1\r\n"])
def test_a_malformed_chunk_ends_the_request(proxy, site, body):
    assert proxy.ask(site.url, CHUNKED, method="POST", body=body).status == 400
    assert not site.requests


def test_a_malformed_request_waits_for_the_answer_before_it(proxy, site):
    sock = proxy.connect()
    sock.sendall(request(site.url) + b"\0\r\n\r\n")
    assert [sock.reply().status, sock.reply().status] == [200, 400]


def test_an_upload_that_stops_short_is_not_completed(proxy, site):
    sock = proxy.connect()
    sock.sendall(request(site.url, CHUNKED, method="POST") + chunk(b"a"))
    sock.shutdown(socket.SHUT_WR)
    assert is_cut(sock)
    assert not site.requests
