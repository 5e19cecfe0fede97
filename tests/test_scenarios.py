"""One table of scenarios, on real sockets and real TLS, against every client interface."""

import gzip
import random
import socket
import ssl
import threading
import zlib

import brotli
import httpx
import pytest

from safefetch import BudgetExceeded, is_retryable
from tests.support.interfaces import FETCHES, OTHER_CLIENTS, TRANSPORTS, Interface
from tests.support.origin import (
    BODY,
    CHUNKED,
    CLOSE,
    GZIP,
    HANG_UP,
    Repeat,
    chunk,
    head,
    redirect,
    reply,
)
from tests.support.refusals import ends_within, refused
from tests.support.zstd import zstd

TEXT = random.Random(0).randbytes(20_000).hex().encode()
BUDGET = 100_000
OK = b"HTTP/1.1 200 OK\r\n"
BOMB = gzip.compress(bytes(20_000_000))
PACKED = gzip.compress(TEXT)


def encoded(coding, body):
    return [reply(body, f"Content-Encoding: {coding}")]


ORDINARY = {
    "plain": ([reply(TEXT)], TEXT),
    "chunked": ([head(CHUNKED), chunk(BODY), chunk(TEXT), chunk(b"")], BODY + TEXT),
    "tiny chunks": ([head(CHUNKED) + chunk(b"x") * 2000 + chunk(b"")], b"x" * 2000),
    "a body of blanks": ([head(CHUNKED) + chunk(b" " * 9000) + chunk(b"")], b" " * 9000),
    "trailers": ([head(CHUNKED), chunk(BODY), b"0\r\nX-Sum: 1\r\n\r\n"], BODY),
    "close-delimited": ([head(CLOSE), TEXT], TEXT),
    "gzip": (encoded("gzip", PACKED), TEXT),
    "x-gzip": (encoded("X-GZIP", PACKED), TEXT),
    "gzip members": (encoded("gzip", PACKED * 2), TEXT * 2),
    "gzip twice": (encoded("gzip, gzip", gzip.compress(PACKED)), TEXT),
    "gzip and a newline": (encoded("gzip", PACKED + b"\n"), TEXT),
    "empty gzip": (encoded("gzip", b""), b""),
    "zlib deflate": (encoded("deflate", zlib.compress(TEXT)), TEXT),
    "raw deflate": (encoded("deflate", zlib.compress(TEXT)[2:-4]), TEXT),
    "brotli": (encoded("br", brotli.compress(TEXT, quality=1)), TEXT),
    "zstd": (encoded("zstd", zstd.compress(TEXT) * 2), TEXT * 2),
    "a charset as the coding": (encoded("UTF-8", TEXT), TEXT),
    "early hints": ([head("Link: </a.css>", status=103), reply()], BODY),
    "bare line feeds": ([reply().replace(b"\r\n", b"\n")], BODY),
    "40 kB of headers": ([reply(BODY, *(f"X-{n}: {'x' * 1000}" for n in range(40)))], BODY),
    "exactly the budget": ([reply(bytes(BUDGET))], bytes(BUDGET)),
    "exactly the budget, decoded": (encoded("gzip", gzip.compress(bytes(BUDGET))), bytes(BUDGET)),
}

EMPTY_BLOCKS = b"\x00\x00\x00\xff\xff" * 100_000 + b"\x01\x00\x00\xff\xff"
OVER_BUDGET = {
    "endless body": ([head(CHUNKED), Repeat(chunk(bytes(65536)))], "too_many_bytes"),
    "declared too large": ([head(f"Content-Length: {10**12}"), 10], "too_many_bytes"),
    "one byte over": ([head(CLOSE), bytes(BUDGET + 1)], "too_many_bytes"),
    "gzip bomb": (encoded("gzip", BOMB), "too_many_bytes"),
    "stacked bomb": (encoded("gzip, gzip", gzip.compress(BOMB)), "too_many_bytes"),
    "huge inner layer": (encoded("deflate, gzip", gzip.compress(EMPTY_BLOCKS)), "too_many_bytes"),
    "brotli bomb": (encoded("br", brotli.compress(bytes(10**7), quality=1)), "too_many_bytes"),
    "zstd bomb": (encoded("zstd", zstd.compress(bytes(10**7))), "too_many_bytes"),
    "endless header": ([OK + b"X-Long: ", Repeat(b"x" * 65536)], "too_much_framing"),
    "flood of 1xx": ([Repeat(head(f"X: {'x' * 1000}", status=100) * 50)], "too_much_framing"),
    "chunk extensions": (
        [head(CHUNKED), Repeat(b"1;" + b"x" * 10_000 + b"\r\nx\r\n")],
        "too_much_framing",
    ),
    "endless trailers": (
        [head(CHUNKED), b"0\r\n", Repeat(b"X-More: 1\r\n" * 1000)],
        "too_much_framing",
    ),
}

TOO_SLOW = {
    "silence": [10],
    "dripped headers": [OK + b"X-Slow: ", Repeat(b"x", 0.02)],
    "dripped body": [head("Content-Length: 1000"), Repeat(b"x", 0.02)],
    "dripped 1xx": [Repeat(head(status=100), 0.02)],
    "costly tiny chunks": [head(CHUNKED), Repeat(chunk(b"x") * 10_000)],
}

BROKEN = {
    "cut body": ([reply(TEXT)[:-100], HANG_UP], "RemoteProtocolError"),
    "cut chunks": ([head(CHUNKED), chunk(TEXT), HANG_UP], "RemoteProtocolError"),
    "not HTTP": ([b"SSH-2.0-secret\r\n\r\n"], "RemoteProtocolError"),
    "no reply": ([HANG_UP], "RemoteProtocolError"),
    "unasked upgrade": ([head("Upgrade: websocket", status=101)], "RemoteProtocolError"),
    "blanks, then a NUL": ([OK + b"X:" + b" " * 60_000 + b"\0\r\n\r\n"], "RemoteProtocolError"),
    "cut gzip": (encoded("gzip", PACKED[:-12]), "DecodingError"),
    "cut second member": (encoded("gzip", PACKED + PACKED[:1]), "DecodingError"),
    "cut brotli": (encoded("br", brotli.compress(TEXT, quality=1)[:-9]), "DecodingError"),
    "cut zstd": (encoded("zstd", zstd.compress(TEXT)[:-9]), "DecodingError"),
    "not gzip": (encoded("gzip", TEXT), "DecodingError"),
    "unknown coding": (encoded("compress", TEXT), "DecodingError"),
    "three layers": (encoded("gzip, gzip, gzip", PACKED), "DecodingError"),
}


@pytest.fixture(params=[*FETCHES, *TRANSPORTS, *OTHER_CLIENTS])
def fetch(request, origins):
    return Interface(request.param, origins)


@pytest.fixture
def www(origins):
    return origins.start(tls=True)


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_responses(fetch, www, name):
    script, body = ORDINARY[name]
    assert fetch(www.serve(*script), budget_bytes=BUDGET).content == body


@pytest.mark.parametrize("name", OVER_BUDGET)
def test_size_budgets(fetch, www, name):
    script, reason = OVER_BUDGET[name]
    if (fetch.name, name) == ("aiohttp", "endless trailers"):  # its own max_headers comes first
        with ends_within(2), pytest.raises(fetch.family.RemoteProtocolError):
            fetch(www.serve(*script))
        return
    with refused(reason) as caught:
        fetch(www.serve(*script), budget_bytes=BUDGET)
    assert isinstance(caught.value, BudgetExceeded)
    assert isinstance(caught.value, fetch.family.TransportError)
    assert not is_retryable(caught.value)


@pytest.mark.parametrize("name", TOO_SLOW)
def test_the_deadline(fetch, www, name):
    with ends_within(2), refused("deadline") as caught:
        fetch(www.serve(*TOO_SLOW[name]), budget_seconds=0.1)
    assert isinstance(caught.value, fetch.family.TimeoutException)
    assert is_retryable(caught.value)


@pytest.mark.parametrize("name", BROKEN)
def test_broken_responses_are_errors(fetch, www, name):
    script, kind = BROKEN[name]
    with pytest.raises(getattr(fetch.family, kind)) as caught:
        fetch(www.serve(*script))
    assert "secret" not in str(caught.value)
    assert is_retryable(caught.value) == (name in ("cut body", "cut chunks", "no reply"))


def test_the_deadline_covers_dns_tls_uploads_and_all_hops(fetch, origins, www):
    answered = threading.Event()
    origins.callback(answered.set)
    origins.dns["silent.site.test"] = lambda: answered.wait(10) and []
    mute = origins.enter_context(socket.create_server((origins.PUBLIC, 0))).getsockname()[1]
    slow = www.serve(0.04, redirect("/slow"), path="/slow")
    for url, content in [
        ("http://silent.site.test/", None),
        (f"https://{www.name}:{mute}/", None),
        (f"http://{www.name}:{mute}/", bytes(30_000_000)),
        (slow, None),
    ]:
        with ends_within(2), refused("deadline"):
            fetch(url, method="PUT" if content else "GET", content=content, budget_seconds=0.1)


def test_tls_and_host_use_the_name(fetch, www):
    response = fetch(www.url.upper() + "/a?b=c")
    (seen,) = www.requests
    assert (seen.sni, seen.headers["host"]) == (www.name, f"{www.name}:{www.port}")
    assert seen.target == "/a?b=c"
    assert response.extensions["address"] == www.address


def test_a_final_dot_is_dropped_for_dns_and_tls(fetch, www):
    assert fetch(f"https://{www.name}.:{www.port}/").content == BODY
    assert www.requests[0].sni == www.name


def test_a_certificate_for_another_name_is_rejected(fetch, origins, www):
    origins.dns["www.other.test"] = [www.address]
    with pytest.raises(fetch.family.ConnectError, match="certificate") as caught:
        fetch(f"https://www.other.test:{www.port}/")
    cause = caught.value.__cause__
    cause = cause.__cause__ if isinstance(cause, httpx.ConnectError) else cause
    assert isinstance(cause, ssl.SSLCertVerificationError)
    assert not is_retryable(caught.value)
    assert not www.requests


@pytest.mark.parametrize(
    ("label", "ascii_label"),
    [("bücher", "xn--bcher-kva"), ("☕", "xn--53h"), ("my_site", "my_site")],
)
def test_unusual_hosts(follow, origins, ca_file, label, ascii_label):
    origin = origins.start(ascii_label, tls=True)
    script = redirect("/end", "Set-Cookie: a=1")
    response = follow(origin.serve(script).replace(ascii_label, label), verify=ca_file)
    assert response.content == BODY
    assert response.url.raw_host.decode() == origin.name
    assert response.url.host.endswith(".site.test")
    assert origin.requests[1].headers["cookie"] == "a=1"


def test_ipv6(fetch, origins):
    origin = origins.start(tls=True, address="::1")
    policy = origins.policy(allow_networks=["::1"])
    assert fetch(origin.url, policy=policy).content == BODY
    assert fetch(f"https://[::1]:{origin.port}/", policy=policy).content == BODY
    assert origin.requests[1].headers["host"] == f"[::1]:{origin.port}"


@pytest.mark.parametrize(
    "host", ["internal.site.test", "127.0.0.2", "2130706434", "0x7f.2", "[::ffff:127.0.0.2]"]
)
def test_an_internal_host_is_never_contacted(fetch, origins, www, host):
    internal = origins.internal()
    url = f"http://{host}:{internal.port}/"
    for start in (url, www.serve(redirect(url))):
        with refused("private_address") as caught:
            fetch(start)
        assert caught.value.address == origins.INTERNAL
    assert internal.connections == 0


@pytest.mark.parametrize("order", [1, -1])
def test_one_bad_address_refuses_the_name(fetch, origins, order):
    public = origins.start()
    internal = origins.internal(port=public.port)
    origins.dns[public.name] = [public.address, internal.address][::order]
    with refused("private_address"):
        fetch(public.url)
    assert (public.connections, internal.accepted) == (0, 0)


def test_rebinding_is_judged_at_each_connection(fetch, origins):
    public = origins.start()
    internal = origins.internal(port=public.port)
    answers = iter([[public.address], [internal.address]])
    origins.dns[public.name] = lambda: next(answers)
    with refused("private_address"):
        fetch(public.serve(redirect("/", CLOSE)))
    assert origins.lookups == [public.name] * 2
    assert (len(public.requests), internal.connections) == (1, 0)


@pytest.mark.parametrize("scheme", ["file", "ws", "ftp", "gopher"])
def test_other_schemes_are_refused_before_any_lookup(fetch, origins, www, scheme):
    other = origins.start("other")
    with refused("scheme_not_allowed"):
        fetch(www.serve(redirect(f"{scheme}://{other.name}/")))
    assert origins.lookups == [www.name]


def test_an_allowlist_is_applied_before_any_lookup(fetch, origins, www):
    with refused("host_not_allowed"):
        url = www.serve(redirect("https://secret.site.test/"))
        fetch(url, policy=origins.policy(allow_hosts=[www.name]))
    assert origins.lookups == [www.name]


def test_a_port_past_65535_does_not_wrap_round(fetch, www):
    with refused("invalid_url"):
        fetch(f"https://{www.name}:{www.port + 65536}/")
    assert www.connections == 0


def test_three_hops_follow_two_redirects(fetch, www):
    url = www.url
    for _ in range(2):
        url = www.serve(redirect(url))
    assert len(fetch(url, max_hops=3, budget_bytes=2_000_000).history) == 2
    with refused("too_many_hops"):
        fetch(www.serve(redirect(url)), max_hops=3, budget_bytes=2_000_000)
    assert len(www.requests) == 6


PRIVATE = {"Authorization": "Bearer s", "Cookie": "sid=s", "X-Api-Key": "s", "X-Tenant": "s"}


def test_nothing_private_follows_a_redirect_away_or_back(fetch, origins, www):
    other = origins.start("other")
    url = www.serve(redirect(www.serve(redirect(other.serve(redirect(www.url))))))
    headers = {**PRIVATE, "Referer": "s", "Accept-Language": "fr"}
    response = fetch(url, headers=headers, send_credentials=True)
    first, second, back = www.requests
    assert first.headers["cookie"] == "sid=s"
    assert (second.headers["authorization"], second.headers["x-api-key"]) == ("Bearer s", "s")
    for seen in (other.requests[0], back):
        assert seen.headers.keys() - {"connection"} == {
            *("host", "accept", "accept-encoding", "accept-language", "user-agent")
        }
    assert {"x-api-key", "x-tenant"} <= set(response.extensions["stripped_headers"])


def test_credentials_and_internal_headers_are_stripped(fetch, www):
    internal = {"X-Forwarded-For": "1", "traceparent": "1", "Proxy-Authorization": "1"}
    headers = {**PRIVATE, **internal, "Idempotency-Key": "k"}
    response = fetch(www.url, headers=headers, send_credentials=False)
    stripped = {name.lower() for name in headers} - {"x-tenant", "idempotency-key"}
    assert set(response.extensions["stripped_headers"]) == stripped
    assert not stripped & www.requests[0].headers.keys()
    assert www.requests[0].headers["idempotency-key"] == "k"


def test_userinfo_is_a_credential(fetch, www):
    url = www.url.replace("//", "//me%40x:pw@")
    fetch(url, send_credentials=True)
    fetch(url, send_credentials=False)
    fetch(www.serve(redirect(url)), send_credentials=True)
    sent = [seen.headers.get("authorization") for seen in www.requests]
    assert sent == ["Basic bWVAeDpwdw==", None, None, None]


def test_a_body_is_replayed_to_its_own_origin_alone(fetch, origins, www):
    other = origins.start("other")
    fetch(www.serve(redirect("/", status=307)), method="POST", content=b"data")
    assert (www.requests[1].method, www.requests[1].body) == ("POST", b"data")
    with refused("body_replay"):
        fetch(www.serve(redirect(other.url, status=308)), method="POST", content=b"data")
    assert other.connections == 0
    fetch(www.serve(redirect(other.url, status=303)), method="POST", content=b"data")
    fetch(www.serve(redirect(other.url, status=307)), method="POST")
    assert [(seen.method, seen.body) for seen in other.requests] == [("GET", b""), ("POST", b"")]


def test_a_servers_cookies_follow_the_chain_to_their_own_host(fetch, origins, www):
    other = origins.start("other")
    end = other.serve(redirect("/end", "Set-Cookie: b=2"))
    fetch(www.serve(redirect(end, "Set-Cookie: a=1")))
    assert [seen.headers.get("cookie") for seen in other.requests] == [None, "b=2"]


@pytest.mark.parametrize(
    ("method", "headers"),
    [
        ("CONNECT", {}),
        ("GET", {"Upgrade": "websocket"}),
        ("GET", {"Host": "admin.site.test"}),
        ("GET", {"Host": "not a host"}),
        ("POST", {"Content-Length": "0", "Transfer-Encoding": "chunked"}),
    ],
)
def test_requests_that_would_get_round_the_guard(fetch, www, method, headers):
    with refused("unsafe_request"):
        fetch(www.url, method=method, headers=headers)
    assert www.accepted == 0


def test_a_line_break_in_a_header_is_not_sent_or_repeated(fetch, www):
    with pytest.raises(fetch.family.LocalProtocolError) as caught:
        fetch(www.url, headers={"X-Note": "secret\r\nX-Evil: 1"})
    assert "secret" not in str(caught.value)
    assert not www.requests


def test_a_dead_address_gives_way_to_the_next(fetch, origins, www):
    # A listener with a full backlog drops further SYNs.
    dead = origins.enter_context(socket.create_server(("127.0.0.3", www.port), backlog=0))
    origins.enter_context(socket.create_connection(dead.getsockname()))
    origins.dns[www.name] = ["127.0.0.3", "127.0.0.4", www.address]
    policy = origins.policy(allow_networks=["127.0.0.0/8"])
    assert fetch(www.url, policy=policy, budget_seconds=3).extensions["address"] == www.address
    origins.dns["dead.site.test"] = ["127.0.0.3"]
    with refused("deadline"):
        fetch(f"http://dead.site.test:{www.port}", policy=policy, budget_seconds=0.1)


def test_network_failures_are_not_refusals(fetch, origins, www, monkeypatch):
    www.stop()
    for url in (www.url, "https://nowhere.site.test/"):
        with pytest.raises(fetch.family.ConnectError) as caught:
            fetch(url)
        assert is_retryable(caught.value)
        assert www.address not in str(caught.value)
    monkeypatch.setenv("HTTPS_PROXY", "http://user:secret@127.0.0.1:9")
    with pytest.raises(fetch.family.ConnectError, match="HTTPS_PROXY is set") as caught:
        fetch(www.url)
    assert "secret" not in str(caught.value)


def test_proxy_variables_are_never_used(fetch, origins, www, monkeypatch):
    internal = origins.internal()
    for name in ("HTTPS_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, f"http://{internal.address}:{internal.port}")
    assert fetch(www.url).content == BODY
    assert internal.connections == 0


@pytest.mark.parametrize("charset", ["zlib", "rot13", "utf-7", "punycode", "unicode_escape"])
def test_the_server_cannot_pick_a_python_codec(fetch, www, charset):
    url = www.serve(reply(b"+AGE-\\ud800", f"Content-Type: text/plain; charset={charset}"))
    assert fetch(url).text == "+AGE-\\ud800"


@pytest.mark.parametrize("fetch", [*FETCHES, *TRANSPORTS], indirect=True)
def test_text_that_pythons_decoder_cannot_take(fetch, www):
    response = fetch(
        www.serve(reply(b"\x1b$" + b"(" * 12, "Content-Type: a/b; charset=iso-2022-jp"))
    )
    assert response.text.endswith("((")
    assert list(response.iter_lines()) == [response.text]


@pytest.mark.parametrize("fetch", [*FETCHES, *TRANSPORTS], indirect=True)
@pytest.mark.parametrize(
    ("content_type", "body", "text"),
    [
        ("text/html", b"<meta charset=koi8-r>\xd1", "<meta charset=koi8-r>я"),
        ("text/plain; charset=latin1", b"\x80", "€"),
        ("text/plain; charset=latin1", b"\xef\xbb\xbf\xc3\xa9", "é"),
        ("text/plain", "\ufeffя".encode("utf-16-le"), "я"),
        ("text/xml", b'<?xml version="1.0" encoding="koi8-r"?>\xd1', "?>я"),
    ],
)
def test_the_same_bytes_give_the_same_text(fetch, www, content_type, body, text):
    response = fetch(www.serve(reply(body, f"Content-Type: {content_type}")))
    assert response.text.endswith(text) and "\ufeff" not in response.text
    assert "".join(response.iter_text()) == "".join(response.iter_text(1)) == response.text


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_401_or_403_names_the_credential_that_was_held_back(fetch, origins, www, status):
    url = www.serve(redirect(origins.start("other").serve(reply(status=status))))
    response = fetch(url, headers={"X-Api-Key": "secret"}, send_credentials=True)
    with pytest.raises(Exception, match=str(status)) as caught:
        response.raise_for_status()
    assert ("held back x-api-key" in str(caught.value)) == (status != 404)
    assert "secret" not in str(caught.value)


def test_each_decision_is_reported_once(fetch, origins, www):
    decisions = []
    bomb = www.serve(reply(BOMB, GZIP))
    for last in (origins.internal().url + "/secret", bomb):
        with pytest.raises(fetch.family.TransportError):
            fetch(www.serve(redirect(last)), on_decision=decisions.append)
    assert [(d.allowed, d.reason, d.address) for d in decisions] == [
        (True, "allowed", "127.0.0.1"),
        (False, "private_address", "127.0.0.2"),
        (True, "allowed", "127.0.0.1"),
        (True, "allowed", "127.0.0.1"),
        (False, "too_many_bytes", None),
    ]
    assert (decisions[0].url, decisions[0].port) == (www.url, www.port)
    assert "secret" not in repr(decisions)
