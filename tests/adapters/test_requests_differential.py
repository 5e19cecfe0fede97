"""The same ordinary calls through stock requests and through ours."""

import gzip
import io
import pickle
import shutil
import socket

import pytest
import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.auth import HTTPDigestAuth

from safefetch.requests import SafeAdapter, Session
from tests.adapters.test_differential import SCRIPTS as HTTPX_SCRIPTS
from tests.support.origin import CHUNKED, GZIP, HANG_UP, chunk, head, redirect, reply
from tests.support.refusals import wait_until

LONG = bytes(range(256)) * 1000
SCRIPTS = {
    **HTTPX_SCRIPTS,
    "/long": [reply(LONG)],
    "/lines": [reply(b"a\nb\r\n\nc")],
    "/plain": [reply("é".encode(), "Content-Type: text/plain")],
    "/links": [reply(b"", 'Link: </2>; rel="next"', "Set-Cookie: a=1", "Set-Cookie: b=2; Secure")],
    "/empty": [head(status=204)],
    "/old": [b"HTTP/1.0 200 \r\n\r\nold", HANG_UP],
    "/relative": [redirect("json?a=%7e#top")],
    "/app": [redirect("myapp://done?code=1")],
    "/stalls": [head("Content-Length: 5"), b"a", 5],
    "/cut-chunks": [head(CHUNKED), chunk(b"a"), HANG_UP],
    "/not-gzip": [reply(b"not gzip at all", GZIP)],
    "/silent": [HANG_UP],
    "/busy": [reply(b"", status=503)],
}


def multipart(session, url):
    prepared = session.prepare_request(requests.Request("POST", url, files={"f": ("n", b"x")}))
    boundary = prepared.headers["Content-Type"].partition("=")[2]
    prepared.body = prepared.body.replace(boundary.encode(), b"b" * len(boundary))
    prepared.headers["Content-Type"] = "multipart/form-data; boundary=" + "b" * len(boundary)
    return session.send(prepared)


def raw_reads(response):
    raw, buffer = response.raw, bytearray(4)
    start = (raw.read(0), raw.read(3), raw.readinto(buffer), bytes(buffer), raw.tell(), raw.closed)
    shutil.copyfileobj(raw, rest := io.BytesIO())
    facts = (raw.status, raw.version, raw.reason, isinstance(raw, urllib3.HTTPResponse))
    return start, rest.getvalue(), raw.closed, raw.read(), facts


def wrapped_as_text(response):
    response.raw.auto_close = False
    return list(io.TextIOWrapper(response.raw))


def hooked(session, url):
    seen = []
    session.get(url, hooks={"response": lambda r, **_: seen.append(r.status_code)})
    return seen


def failing_status(response):
    with pytest.raises(requests.HTTPError) as caught:
        response.raise_for_status()
    return str(caught.value), caught.value.response is response


def to_a_closed_port(session):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        session.get(f"http://127.0.0.1:{unused.getsockname()[1]}/")


def closed_early(response):
    with response:
        first = next(response.iter_content(10))
    return first, response.raw.closed


CALLS = {
    **{m: lambda s, u, m=m: s.request(m, u + "/json") for m in ("GET", "POST", "DELETE", "MKCOL")},
    **{
        path: lambda s, u, path=path: s.get(u + path)
        for path in (
            *("/missing", "/events", "/koi8", "/plain", "/links", "/empty", "/old", "/long"),
            *("/relative", "/cut", "/cut-chunks", "/not-gzip", "/silent", "/loop"),
        )
    },
    "head": lambda s, u: s.head(u + "/head"),
    "query": lambda s, u: s.get(u + "/a b/é'?x='", params={"q": ["x y&'", 2]}),
    "bytes url": lambda s, u: s.get(u.encode()),
    "headers": lambda s, u: s.get(u, headers={"X-A": "é", "X-B": b"b", "Accept": None, "E": ""}),
    "json": lambda s, u: s.patch(u, json={"é": [1]}),
    "form": lambda s, u: s.post(u, data={"a": "b c"}),
    "text": lambda s, u: s.post(u, data="é"),
    "bytearray": lambda s, u: s.post(u, data=bytearray(b"ab")),
    "generator": lambda s, u: s.put(u, data=iter([b"a", b"", "b", LONG])),
    "file": lambda s, u: s.put(u, data=io.BytesIO(LONG)),
    "text file": lambda s, u: s.put(u, data=io.StringIO("ab")),
    "empty file": lambda s, u: s.put(u, data=io.BytesIO()),
    "file 307": lambda s, u: s.put(u + "/again", data=io.BytesIO(LONG)),
    "files": multipart,
    "post 302": lambda s, u: s.post(u + "/moved", data=b"a"),
    "cookies": lambda s, u: s.get(u + "/moved", cookies={"own": "1"}) and s.get(u),
    "unfollowed": lambda s, u: s.send(s.get(u + "/moved", allow_redirects=False).next),
    "app link": lambda s, u: s.get(u + "/app", allow_redirects=False).next.url,
    "basic auth": lambda s, u: s.get(u + "/moved", auth=("u", "p")),
    "userinfo": lambda s, u: s.get(u.replace("//", "//u:p@")),
    "digest auth": lambda s, u: s.get(u + "/digest", auth=HTTPDigestAuth("u", "p")),
    "hooks": lambda s, u: hooked(s, u + "/moved"),
    "pieces": lambda s, u: list(s.get(u + "/long", stream=True).iter_content(100_000)),
    "chunks": lambda s, u: list(s.get(u + "/events", stream=True).iter_lines()),
    "lines": lambda s, u: list(s.get(u + "/lines", stream=True).iter_lines()),
    "raw": lambda s, u: raw_reads(s.get(u + "/long", stream=True)),
    "raw lines": lambda s, u: list(s.get(u + "/lines", stream=True).raw),
    "raw data": lambda s, u: s.get(u + "/long", stream=True).raw.data,
    "raw as text": lambda s, u: wrapped_as_text(s.get(u + "/lines", stream=True)),
    "raw cut": lambda s, u: s.get(u + "/cut", stream=True).raw.read(),
    "closed early": lambda s, u: closed_early(s.get(u + "/long", stream=True)),
    "raise_for_status": lambda s, u: failing_status(s.get(u + "/missing")),
    "pickled": lambda s, u: pickle.loads(pickle.dumps(s.get(u + "/moved"))),
    "read timeout": lambda s, u: s.get(u + "/slow", timeout=(5, 0.05)),
    "Timeout object": lambda s, u: s.get(u + "/slow", timeout=urllib3.Timeout(5, 5, 0.05)),
    "body timeout": lambda s, u: s.get(u + "/stalls", timeout=(5, 0.3)),
    "bad timeout": lambda s, u: s.get(u, timeout=(1, 2, 3)),
    "untrusted": lambda s, u: s.get(u, verify=requests.certs.where()),
    "no bundle": lambda s, u: s.get(u, verify="/no/such/file"),
    "no certificate": lambda s, u: s.get(u, cert="/no/such/file"),
    "closed port": lambda s, u: to_a_closed_port(s),
}
RETRIES = {
    "status": ("GET", "/busy", urllib3.Retry(2, status_forcelist=[503])),
    "last": ("GET", "/busy", urllib3.Retry(1, status_forcelist=[503], raise_on_status=False)),
    "post": ("POST", "/busy", urllib3.Retry(2, status_forcelist=[503])),
    "hang-up": ("PUT", "/silent", 2),
    "post hang-up": ("POST", "/silent", 2),
}


def observe(session, origin, ca_file, call):
    origin.requests.clear()
    with session:
        session.trust_env, session.verify, session.max_redirects = False, str(ca_file), 3
        try:
            outcome = r = call(session, f"https://127.0.0.1:{origin.port}")
            if isinstance(r, requests.Response):
                status = (r.status_code, r.reason, r.url, r.ok, [h.url for h in r.history])
                body = (r.content, r.encoding, r.text[:100], r.links, r.cookies.get_dict())
                outcome = (*status, list(r.headers.items()), *body)
        except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
            outcome = OSError if type(error) is FileNotFoundError else type(error)
    if outcome is requests.ReadTimeout:  # it may come before the server has read the request
        wait_until(lambda: origin.requests)
    seen = [
        (s.method, s.target, [h for h in s.raw_headers if h[0] != b"Accept-Encoding"], s.body)
        for s in origin.requests
    ]
    return outcome, seen, session.cookies.get_dict()


def mounted(adapter):
    session = requests.Session()
    for prefix in ("http://", "https://"):
        session.mount(prefix, adapter)
    return session


@pytest.fixture
def origin(origins):
    started = origins.start(tls=True)
    started.scripts.update(SCRIPTS)
    return started


@pytest.mark.parametrize("name", CALLS)
def test_both_ends_see_the_same(origins, origin, ca_file, name):
    stock = observe(requests.Session(), origin, ca_file, CALLS[name])
    for ours in (Session(policy=origins.policy()), mounted(SafeAdapter(policy=origins.policy()))):
        assert observe(ours, origin, ca_file, CALLS[name]) == stock


@pytest.mark.parametrize("name", RETRIES)
def test_max_retries_does_the_same(origins, origin, ca_file, name):
    method, path, retries = RETRIES[name]

    def call(session, url):
        return session.request(method, url + path, data=io.BytesIO(b"body"))

    stock = observe(mounted(HTTPAdapter(max_retries=retries)), origin, ca_file, call)
    ours = Session(policy=origins.policy(), max_retries=retries)
    assert observe(ours, origin, ca_file, call) == stock


def test_raw_is_decoded_and_loses_the_headers_that_described_its_coding(origins):
    url = origins.start().serve(reply(gzip.compress(b"a"), GZIP, "X: 1"))
    with Session(**origins.settings()) as session:
        response = session.get(url, stream=True)
        assert (response.raw.read(), dict(response.headers)) == (b"a", {"X": "1"})
