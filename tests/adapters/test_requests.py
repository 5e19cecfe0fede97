"""What the requests session and adapter do beyond stock requests, and beside its mocks."""

import copy
import gzip
import pickle
import ssl
import subprocess
import sys

import pytest
import requests
import requests_mock
import responses
import urllib3
import vcr
from requests.adapters import HTTPAdapter
from requests.auth import HTTPDigestAuth

from safefetch import Policy, is_retryable
from safefetch.requests import SafeAdapter, Session
from safefetch.rules.cookies import MAX_COOKIES
from tests.adapters.test_differential import CHALLENGE
from tests.adapters.test_requests_differential import mounted
from tests.support.origin import (
    BODY,
    CHUNKED,
    GZIP,
    Repeat,
    authority,
    chunk,
    head,
    redirect,
    reply,
    server_context,
)
from tests.support.refusals import ends_within, refused

KEY = {"X-Api-Key": "k"}


@pytest.fixture
def www(origins):
    return origins.start()


@pytest.fixture
def other(origins):
    return origins.start("other")


@pytest.fixture
def session(origins):
    with Session(**origins.settings()) as made:
        yield made


@pytest.fixture(params=["Session", "SafeAdapter"])
def either(request, origins):
    is_ours = request.param == "Session"
    settings = origins.settings()
    with Session(**settings) if is_ours else mounted(SafeAdapter(**settings)) as made:
        made.trust_env = False
        yield made


def keys(origin):
    return [seen.headers.get("x-api-key") for seen in origin.requests]


def test_a_refusal_is_both_kinds_of_error_and_pickles(either, origins):
    internal = origins.internal()
    with refused("private_address") as caught:
        either.get(internal.url + "?secret")
    assert caught.value.request.url == internal.url + "/?secret"
    assert str(caught.value).startswith("Refused") and not is_retryable(caught.value)
    kept = pickle.loads(pickled := pickle.dumps(caught.value))
    assert isinstance(kept, requests.ConnectionError) and b"secret" not in pickled
    assert (kept.address, str(kept)) == (origins.INTERNAL, str(caught.value))
    assert internal.connections == 0


@pytest.mark.parametrize(
    ("url", "reason", "kind"),
    [
        ("www.site.test/a", "invalid_url", requests.exceptions.MissingSchema),
        ("http://", "invalid_url", requests.exceptions.InvalidURL),
        ("file:///etc/passwd", "scheme_not_allowed", requests.exceptions.InvalidSchema),
    ],
)
def test_a_bad_url_is_still_the_error_that_requests_raises(session, url, reason, kind):
    with refused(reason) as caught:
        session.get(url)
    assert isinstance(caught.value, kind)


@pytest.mark.parametrize("location", ["http://[", "http://a.test:port/", "//", "ftp://a.test:x/"])
def test_a_malformed_location_is_a_refusal_only_when_it_is_followed(session, www, location):
    url = www.serve(redirect(location))
    assert session.get(url, allow_redirects=False).headers["Location"] == location
    with pytest.raises(requests.exceptions.InvalidURL, match="Refused"):
        session.get(url)


def test_a_location_that_is_not_utf8(session, www):
    session.get(www.serve(redirect("/X").replace(b"X", b"\xe9")))
    assert www.requests[1].target == "/%E9"


def test_a_password_outside_latin1_is_sent_as_utf8(session, www):
    session.get(www.url.replace("//", "//me:€@"))
    assert www.requests[0].headers["authorization"] == "Basic bWU64oKs"


def test_the_caps_are_also_requests_own_errors(origins, www):
    with Session(**origins.settings(max_hops=2, budget_seconds=0.5)) as session:
        with pytest.raises(requests.TooManyRedirects, match="max_hops=2"):
            session.get(www.serve(redirect("/loop"), path="/loop"))
        with pytest.raises(requests.Timeout, match="budget_seconds"):
            session.get(www.serve(10))


def test_a_stream_over_budget_is_refused_at_every_read(origins, www):
    url = www.serve(head(CHUNKED), Repeat(chunk(bytes(1000))))
    with Session(**origins.settings(budget_bytes=5000)) as session:
        response = session.get(url, stream=True)
        for read in (response.raw.read, lambda: response.content):
            with refused("too_many_bytes"):
                read()


def test_next_is_a_later_hop_and_a_new_request_is_not(either, www, other):
    response = either.get(www.serve(redirect(other.url)), headers=KEY, allow_redirects=False)
    either.get(other.url, headers=KEY)
    for following in (response.next, response.next, response.next.copy()):
        assert either.send(following).stripped_headers == ("x-api-key",)
    assert keys(other) == ["k", None, None, None]


def test_a_request_sent_again_starts_a_new_chain(origins, www, other):
    with Session(**origins.settings(budget_bytes=len(BODY), max_hops=2)) as session:
        url = www.serve(redirect(other.url))
        prepared = session.prepare_request(requests.Request("GET", url, headers=KEY))
        for request in (prepared, prepared, prepared.copy()):
            assert session.send(request).content == BODY
    assert (keys(www), keys(other)) == (["k"] * 3, [None] * 3)


def test_a_redirect_that_answers_a_digest_retry_gets_no_key(either, www, other):
    challenge = reply(b"", CHALLENGE, status=401)
    url = www.serve(lambda s: redirect(other.url) if "authorization" in s.headers else challenge)
    either.get(url, headers=KEY, auth=HTTPDigestAuth("u", "p"))
    assert (keys(www), keys(other)) == (["k", "k"], [None])


def test_a_subclass_that_caches_and_copies_hides_no_hop(origins, www, other):
    class Caches(SafeAdapter):
        def send(self, request, **options):
            if request.url not in kept:
                fresh = requests.Request("GET", request.url, dict(request.headers)).prepare()
                response = super().send(fresh, **options)
                if not response.is_redirect:
                    return response
                kept[request.url] = response
            return kept[request.url]

    kept, second = {}, other.serve(redirect("/end"))
    with mounted(Caches(**origins.settings())) as session:
        session.get(second)
        for url in [www.serve(redirect(second))] * 2:
            session.get(url, headers=KEY)
    assert keys(other) == [None] * 4


def test_a_hooks_own_request_keeps_its_key(session, www, other):
    def refresh(response, **_):
        if not response.is_redirect:
            session.post(other.url + "/token", headers=KEY, data=b"password")

    session.get(www.serve(redirect(other.url)), headers=KEY, hooks={"response": refresh})
    assert keys(other) == [None, "k"]


def test_the_callers_cookies_stay_home(either, www, other):
    either.get(other.serve(reply(BODY, "Set-Cookie: session=1")))
    either.get(www.serve(redirect(other.url)), cookies={"mine": "secret"})
    assert other.requests[1].headers["cookie"] == "session=1"


def test_the_sessions_jar_is_bounded(session, origins, www):
    session.get(www.serve(reply(BODY, "Set-Cookie: session=1")))
    flood = www.serve(reply(BODY, *(f"Set-Cookie: c{number}=1" for number in range(200))))
    for number in range(20):
        origins.dns[name := f"h{number}.evil.test"] = [www.address]
        session.get(flood.replace(www.name, name))
    assert len(session.cookies) <= MAX_COOKIES
    response = session.get(www.serve(redirect("/")))
    assert [len(each.request._cookies) for each in (*response.history, response)] == [1, 1]
    assert www.requests[-1].headers["cookie"] == "session=1"


def test_the_environment_cannot_route_round_the_session(
    session, origins, www, other, monkeypatch, tmp_path
):
    internal = origins.internal()
    (tmp_path / "netrc").write_text("default login u password p")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for name in ("http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, f"http://{internal.address}:{internal.port}")
    session.trust_env = True
    session.cookies.set("a", "1")
    session.get(www.serve(redirect(other.url)))
    assert not any("authorization" in seen.headers for seen in www.requests + other.requests)
    assert internal.connections == 0


def test_proxies_are_used_beneath_the_guard(either, origins, www):
    proxy, internal = origins.start("proxy"), origins.internal()
    proxy.default = proxy.tunnel_to(www)
    proxies = {"http": f"127.0.0.1:{proxy.port}"}
    with refused("private_address"):
        either.get(internal.url, proxies=proxies)
    assert (proxy.connections, internal.accepted) == (0, 0)
    assert either.get(www.url, proxies=proxies).content == BODY
    assert [seen.target for seen in proxy.requests] == [f"{www.address}:{www.port}"]
    with pytest.raises(requests.exceptions.InvalidProxyURL):
        either.get(www.url, proxies={"http": f"socks5://127.0.0.1:{proxy.port}"})


def test_no_adapter_can_replace_the_guard(session, origins, www):
    for adapter in (HTTPAdapter(), SafeAdapter(policy=Policy(allow_networks=["127.0.0.0/8"]))):
        with pytest.raises(TypeError, match="max_retries"):
            session.mount(www.url, adapter)
    session.mount(www.url, SafeAdapter(max_retries=1, **origins.settings()))
    assert session.get(www.url).content == BODY
    session.adapters["http://"] = HTTPAdapter()
    with pytest.raises(TypeError):
        session.get(f"http://{origins.INTERNAL}:{origins.internal().port}")


def test_verify_and_cert_by_call_session_and_variable(origins, ca_file, tmp_path, monkeypatch):
    context = server_context()
    context.verify_mode = ssl.CERT_OPTIONAL
    authority().configure_trust(context)
    www, other = origins.start(context=context), origins.start("other", context=context)
    cert = tmp_path / "client.pem"
    authority().issue_cert("me.test").private_key_and_cert_chain_pem.write_to_path(cert)
    with Session(policy=origins.policy(), resolver=origins.resolve) as session:
        assert session.get(www.url, verify=False).ok
        with pytest.raises(requests.exceptions.SSLError):  # the unverified connection is not reused
            session.get(www.url)
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(ca_file))
        session.get(www.serve(redirect(other.url)), cert=str(cert))
    assert www.requests[-1].client_certificate and not other.requests[0].client_certificate
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", requests.certs.where())
    with Session(**origins.settings()) as session:
        assert session.get(www.url).ok
        with pytest.raises(TypeError, match="would stay in the context"):
            session.get(www.url, cert=str(cert))


def test_retries_skip_refusals_streams_and_waits_past_the_deadline(origins, www):
    retry = urllib3.Retry(2, status_forcelist=[503])
    with Session(**origins.settings(), max_retries=retry) as session, ends_within(20):
        with refused("private_address"):
            session.get(origins.internal().url)
        assert origins.lookups == ["internal.site.test"]
        for wait in ("3600", "soon"):
            assert (
                session.get(www.serve(reply(b"", f"Retry-After: {wait}", status=503))).ok is False
            )
        assert session.put(www.serve(reply(status=503)), data=iter([b"once"])).status_code == 503
    assert len(www.requests) == 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copied_session_keeps_its_policy(origins, www, duplicate):
    with duplicate(Session(policy=origins.policy())) as session:
        assert session.get(f"http://{www.address}:{www.port}").content == BODY
        with refused("private_address"):
            session.get(f"http://{origins.INTERNAL}:{origins.internal().port}")


def test_responses_mocks_it_and_passes_through_the_guard(either, origins, www):
    internal = origins.internal()
    with responses.RequestsMock() as mock:
        mock.post(www.url + "/hook", status=302, headers={"Location": "/done"})
        mock.get(www.url + "/done", json={"a": 1})
        assert either.post(www.url + "/hook", json={}).json() == {"a": 1}
        assert (len(mock.calls), www.connections) == (2, 0)
        mock.add_passthru("http://")
        assert either.get(www.url).content == BODY
        with refused("private_address"):
            either.get(internal.url)
    assert internal.connections == 0


def test_requests_mock_mocks_it_and_passes_through_the_guard(either, origins, www):
    internal = origins.internal()
    with requests_mock.Mocker(real_http=True) as mock:
        mock.post(www.url + "/hook", json={"a": 1})
        assert either.post(www.url + "/hook", json=[1]).json() == {"a": 1}
        assert (mock.last_request.json(), www.connections) == ([1], 0)
        with refused("private_address"):
            either.get(internal.url)
    either.mount("mock://", adapter := requests_mock.Adapter())
    adapter.register_uri("GET", "mock://a.test", text="mounted")
    assert either.get("mock://a.test").text == "mounted"


@pytest.mark.parametrize("recorder", ["ours", "stock"])
def test_vcr_records_and_replays(session, www, tmp_path, recorder):
    url = www.serve(reply(gzip.compress(BODY), GZIP)).replace(www.name, www.address)
    first = session if recorder == "ours" else requests.Session()
    first.trust_env = False
    for each in (first, session):
        with vcr.use_cassette(tmp_path / "cassette.yaml"):
            assert each.post(url, data=b"a").content == BODY
    assert len(www.requests) == 1


def test_a_missing_extra_is_named():
    program = "import sys; sys.modules['requests'] = None; import safefetch.requests"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "'requests' extra" in result.stderr
