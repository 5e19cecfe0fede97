"""auth=, files=, cert=, proxy="env", and what `help()` shows."""

import base64
import inspect
import pydoc
import ssl

import httpx
import pytest

import safefetch
from safefetch import Fetcher, safe_fetch
from safefetch.net.upstream import parse_upstreams
from safefetch.rules.url import parse_url
from safefetch.settings import FetchOptions
from tests.support.origin import BODY, authority, redirect, reply, server_context
from tests.support.refusals import refused

BASIC = "Basic " + base64.b64encode(b"me:secret").decode()
DIGEST = 'WWW-Authenticate: Digest realm="r", nonce="n", qop="auth"'


@pytest.mark.parametrize("auth", [("me", "secret"), httpx.BasicAuth("me", "secret")])
def test_auth_reaches_the_first_origin_alone(origins, auth):
    www, other = origins.start(), origins.start("other")
    url = www.serve(redirect(www.serve(redirect(other.serve(redirect(www.url))))))
    safe_fetch(url, auth=auth, headers={"X-Api-Key": "k"}, **origins.settings())
    sent = [seen.headers.get("authorization") for seen in (*www.requests, *other.requests)]
    assert sent == [BASIC, BASIC, None, None]
    assert "x-api-key" not in www.requests[0].headers


@pytest.mark.anyio
async def test_digest_auth_answers_a_challenge(origins):
    www = origins.start()
    challenge = reply(b"", DIGEST, status=401)
    url = www.serve(lambda seen: reply() if "authorization" in seen.headers else challenge)
    settings = origins.settings()
    assert safe_fetch(url, auth=httpx.DigestAuth("me", "pw"), **settings).content == BODY
    response = await safefetch.safe_fetch_async(url, auth=httpx.DigestAuth("me", "pw"), **settings)
    assert response.content == BODY
    assert safe_fetch(www.serve(challenge), auth=("me", "pw"), **settings).status_code == 401


def test_an_auth_flow_cannot_loop_or_leave(origins):
    class Stubborn(httpx.Auth):
        def auth_flow(self, request):
            while True:
                yield request

    class Wandering(httpx.Auth):
        def auth_flow(self, request):
            yield httpx.Request("GET", internal.url)

    www, internal = origins.start(), origins.internal()
    with refused("too_many_hops"):
        safe_fetch(www.serve(reply(status=401)), auth=Stubborn(), **origins.settings(max_hops=3))
    with pytest.raises(TypeError, match="changes the URL"):
        safe_fetch(www.url, auth=Wandering(), **origins.settings())
    with pytest.raises(TypeError, match="auth must be"):
        safe_fetch(www.url, auth="token", **origins.settings())
    assert (len(www.requests), internal.connections) == (3, 0)


@pytest.mark.parametrize(
    "body", [{"json": {}}, {"data": {"a": "1"}}, {"content": b""}, {"files": {"f": b"hello"}}]
)
def test_a_body_with_no_method_is_a_post(origins, body):
    www = origins.start()
    for method in ({}, {"method": "put"}):
        safe_fetch(www.url, **body, **method, **origins.settings())
    safe_fetch(www.url, json=None, **origins.settings())
    assert [seen.method for seen in www.requests] == ["POST", "PUT", "GET"]


@pytest.mark.anyio
async def test_files_are_sent_and_follow_a_307_at_home(origins, tmp_path):
    www = origins.start()
    (path := tmp_path / "a.txt").write_bytes(b"the file")
    url = www.serve(redirect("/end", status=307))
    with path.open("rb") as file:
        options = {"files": {"f": file}, "data": {"n": "1"}, **origins.settings()}
        safe_fetch(url, **options)
        await safefetch.safe_fetch_async(url, **options)
    assert [seen.target for seen in www.requests[1::2]] == ["/end"] * 2
    assert all(
        b'filename="a.txt"' in s.body and b"\r\nthe file\r\n" in s.body for s in www.requests
    )


def test_a_client_certificate_stays_at_the_first_origin(fetch, origins, ca_file, tmp_path):
    asking = server_context()
    asking.verify_mode = ssl.CERT_OPTIONAL
    authority().configure_trust(asking)
    www, other = origins.start(context=asking), origins.start("other", context=asking)
    mine = authority().issue_cert("client.test").private_key_and_cert_chain_pem
    mine.write_to_path(pem := tmp_path / "client.pem")
    fetch(www.serve(redirect(other.url)), verify=ca_file, cert=str(pem))
    fetch(www.url, verify=ca_file)
    offered = [bool(seen.client_certificate) for seen in (*www.requests, *other.requests)]
    assert offered == [True, False, False]


def test_cert_never_changes_a_shared_context(origins):
    with pytest.raises(TypeError, match="would stay in the context"):
        safe_fetch("https://www.site.test", **origins.settings(cert="client.pem"))


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_denial_says_what_was_held_back(origins, status):
    url = origins.start().serve(reply(status=status))
    response = safe_fetch(url, headers={"Authorization": "x"}, **origins.settings())
    with pytest.raises(httpx.HTTPStatusError) as caught:
        response.raise_for_status()
    assert ("held back authorization" in str(caught.value)) == (status != 404)


@pytest.fixture
def variables(monkeypatch):
    def set_only(**values):
        for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
            monkeypatch.delenv(name.upper(), raising=False)
        for name, value in values.items():
            monkeypatch.setenv(name, value)

    return set_only


def test_the_proxy_variables_are_used_on_request(fetch, origins, variables):
    www, exempt, proxy = origins.start(), origins.start("exempt"), origins.internal()
    proxy.serve(reply(b"via proxy"), path=www.url + "/")
    variables(HTTP_PROXY=f" {proxy.address}:{proxy.port} ", no_proxy="a.test, Exempt.site.test")
    assert fetch(www.url, proxy="env", proxy_resolves=True).content == b"via proxy"
    assert fetch(exempt.url, proxy="env", proxy_resolves=True).content == BODY
    assert fetch(www.url, proxy="").content == fetch(www.url).content == BODY
    assert len(proxy.requests) == 1
    origins.dns[exempt.name] = [proxy.address]  # going without the proxy, it is judged here
    with refused("private_address"):
        fetch(f"http://{exempt.name}:{proxy.port}", proxy="env", proxy_resolves=True)


@pytest.mark.parametrize(
    ("no_proxy", "url", "is_exempt"),
    [
        ("*", "http://a.test", True),
        (".a.test", "http://b.a.test", True),
        ("*.a.test", "http://b.a.test", True),
        ("a.test", "http://ba.test", False),
        ("a.test:81", "http://a.test:81", True),
        ("a.test:81", "http://a.test", False),
        ("10.0.0.0/8", "http://10.1.2.3", True),
        ("2.3", "http://10.1.2.3", False),
        ("[::1]", "http://[::1]", True),
        ("::1", "http://[::1]:1", True),
    ],
)
def test_no_proxy(variables, no_proxy, url, is_exempt):
    variables(ALL_PROXY="http://proxy.test", NO_PROXY=no_proxy)
    assert (parse_upstreams("env", False).choose(parse_url(url)) is None) == is_exempt


def test_each_scheme_has_its_variable(variables):
    variables(https_proxy="http://s.test")
    assert [each and each.url.host for each in parse_upstreams("env", False)[:2]] == [
        None,
        "s.test",
    ]
    variables(ALL_PROXY="socks5://me:secret@s.test")
    with pytest.raises(ValueError, match=r"^all_proxy must be an http:// or https:// URL$"):
        Fetcher(proxy="env")


def test_help_lists_and_explains_every_keyword():
    shown, keywords = pydoc.render_doc(safe_fetch), FetchOptions.__optional_keys__
    assert set(inspect.signature(safe_fetch).parameters) == {"url", *keywords}
    assert all(f" {name}: " in shown for name in keywords)
    assert "budget_bytes=10000000" in shown
    assert "limits" in inspect.signature(Fetcher).parameters
