"""The same ordinary requests through httpx's own transport and through ours."""

import gzip
import io

import httpx
import httpx2
import pytest

import safefetch
import safefetch.httpx2
from tests.support.origin import CHUNKED, GZIP, HANG_UP, chunk, head, redirect, reply
from tests.support.refusals import wait_until

CHALLENGE = 'WWW-Authenticate: Digest realm="r", nonce="n"'
EVENTS = [head(CHUNKED), chunk(b"data: 1\n\n"), 0.01, chunk(b"data: 2\n\n"), chunk(b"")]
SCRIPTS = {
    "/json": [reply(b'{"a": 1}', "Content-Type: application/json", "X-Two: 1", "x-two: 2")],
    "/head": [head("Content-Length: 5")],
    "/missing": [reply(status=404)],
    "/events": EVENTS,
    "/moved": [redirect("/json", "Set-Cookie: a=1")],
    "/again": [redirect("/json", status=307)],
    "/koi8": [reply("я".encode("koi8-r"), "Content-Type: text/plain; charset=koi8-r")],
    "/slow": [5],
    "/cut": [reply()[:-1], HANG_UP],
    "/loop": [redirect("/loop")],
    "/digest": [lambda s: reply() if "authorization" in s.headers else reply(b"", CHALLENGE, status=401)],
}  # fmt: skip
MULTIPART = {"Content-Type": "multipart/form-data; boundary=b"}
CALLS = {
    **{m: lambda c, _, m=m: c.request(m, "/json") for m in ("GET", "POST", "DELETE", "PROPFIND")},
    "head": lambda c, _: c.head("/head"),
    "query": lambda c, _: c.get("/a b/%2e%2e/é'", params={"q": "x y&'"}),
    "headers": lambda c, _: c.get("/", headers=[("X-Two", "1"), ("x-two", "2"), ("Empty", "")]),
    "json": lambda c, _: c.patch("/json", json={"é": [1]}),
    "form": lambda c, _: c.post("/", data={"a": "b c"}),
    "streamed upload": lambda c, _: c.put("/", content=iter([b"a", b"b" * 600_000])),
    "multipart": lambda c, _: c.post("/", files={"f": io.BytesIO(b"x")}, headers=MULTIPART),
    "multipart 307": lambda c, _: c.post(
        "/again", files={"f": io.BytesIO(b"x")}, headers=MULTIPART
    ),
    "404": lambda c, _: c.get("/missing"),
    "events": lambda c, _: c.get("/events"),
    "charset": lambda c, _: c.get("/koi8"),
    "cookies": lambda c, _: c.get("/moved") and c.get("/"),
    "unfollowed": lambda c, _: c.send(c.get("/moved", follow_redirects=False).next_request),
    "basic auth": lambda c, _: c.get("/moved", auth=("u", "p")),
    "digest auth": lambda c, family: c.get("/digest", auth=family.DigestAuth("u", "p")),
    "read timeout": lambda c, family: c.get("/slow", timeout=family.Timeout(5, read=0.05)),
    "cut": lambda c, _: c.get("/cut"),
    "max_redirects": lambda c, _: c.get("/loop"),
}


def observe(family, transport, origin, call):
    hooks = []
    origin.requests.clear()
    with family.Client(
        transport=transport,
        base_url=f"https://127.0.0.1:{origin.port}",
        follow_redirects=True,
        max_redirects=3,
        event_hooks={"request": [hooks.append], "response": [hooks.append]},
    ) as client:
        try:
            r = call(client, family)
            status = (r.status_code, r.reason_phrase, r.http_version, r.url, len(r.history))
            outcome = (*status, r.headers.raw, r.content, r.text, r.num_bytes_downloaded)
        except family.HTTPError as error:
            outcome = (type(error), error.request.url)
    wait_until(lambda: origin.requests)  # a timeout may end the call before the server has read it
    seen = [(s.method, s.target, s.raw_headers, s.body) for s in origin.requests]
    return outcome, seen, list(map(repr, hooks)), dict(client.cookies)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(("family", "ours"), [(httpx, safefetch), (httpx2, safefetch.httpx2)])
def test_both_ends_see_the_same(origins, family, ours, name):
    origin = origins.start(tls=True)
    origin.scripts.update(SCRIPTS)
    stock = observe(family, family.HTTPTransport(verify=origins.verify), origin, CALLS[name])
    assert stock[1]
    assert observe(family, ours.SafeTransport(**origins.settings()), origin, CALLS[name]) == stock


def test_a_decoded_body_loses_the_headers_that_described_its_coding(origins):
    with safefetch.Client(**origins.settings()) as client:
        response = client.get(origins.start().serve(reply(gzip.compress(b"a"), GZIP, "X: 1")))
    assert (response.content, dict(response.headers)) == (b"a", {"x": "1"})
