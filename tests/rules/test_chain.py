import pytest

from safefetch.rules.budget import Caps
from safefetch.rules.chain import (
    Request,
    first_hop,
    is_redirect,
    later_hop,
    redirected,
    with_basic_auth,
    with_cookies,
)
from safefetch.rules.cookies import ChainJar, CookieLedger
from safefetch.rules.headers import Reach, reach_of
from safefetch.rules.url import parse_url
from tests.support.refusals import refused

KEY = (b"X-Api-Key", b"k")
A, B = parse_url("https://a.test/x/y"), parse_url("https://b.test/")


def start(url="https://a.test/x/y#top", headers=(KEY,), method="GET", body=b"", hops=10, send=True):
    request = Request(method, parse_url(url), list(headers), body)
    return first_hop(request, Caps(max_hops=hops), send_credentials=send)


def follow(hop, location, status=302):
    request = redirected(hop.request, status, [(b"LOCATION", location)])
    return later_hop(hop, request, send_credentials=True)


@pytest.mark.parametrize(
    ("reach", "names"),
    [
        (Reach.INTERNAL, "Forwarded X_Forwarded_For X-Real-IP traceparent X-B3-TraceId Proxy-Foo"),
        (Reach.INTERNAL, "Metadata-Flavor Metadata X-aws-ec2-metadata-token Via"),
        (Reach.CREDENTIAL, "Authorization COOKIE X-API_KEY apikey Private-Token X-Secret Password"),
        (Reach.FIRST_ORIGIN, "Idempotency-Key X-Hub-Signature-256 Referer Origin Content-Type"),
        (Reach.ANY_ORIGIN, "Accept User-Agent Accept-Language Range"),
    ],
)
def test_how_far_a_header_reaches(reach, names):
    assert {reach_of.__wrapped__(name.encode()) for name in names.split()} == {reach}


@pytest.mark.parametrize(
    ("first", "location", "stays"),
    [
        ("http://a.test", b"https://a.test", True),
        ("https://a.test:8", b"HTTPS://A.test:8/b", True),
        ("https://a.test", b"http://a.test", False),
        ("https://a.test", b"http://a.test:443", False),
        ("http://a.test:8", b"https://a.test:8", False),
        ("http://a.test:8", b"https://a.test", False),
        ("http://a.test", b"https://a.test:8", False),
        ("http://a.test", b"https://b.test", False),
        ("https://a.test", b"https://b.a.test", False),
        ("https://a.test", b"https://a.test:8", False),
    ],
)
def test_what_counts_as_leaving(first, location, stays):
    hop = follow(start(first), location)
    assert (KEY in hop.request.headers) == stays
    assert hop.stripped == (() if stays else ("x-api-key",))


def test_a_chain_that_has_left_stays_out():
    away = follow(start(headers=[KEY, (b"Via", b"1")]), b"https://b.test")
    again = Request("GET", B, [KEY, (b"X-Note", b"1")])
    hop = later_hop(away, again, send_credentials=True)
    assert hop.request.headers == [(b"Host", b"b.test")]
    assert hop.stripped == ("via", "x-api-key", "x-note")
    assert (hop.number, hop.budget, hop.budget.url) == (3, away.budget, B)


def test_the_hop_cap_counts_the_first_request_but_not_a_retry():
    second = follow(start(hops=2), b"/2")
    assert later_hop(second, second.request, send_credentials=True, is_retry=True).number == 2
    with refused("too_many_hops", "b.test.*max_hops=2"):
        follow(second, b"//b.test")


@pytest.mark.parametrize(
    ("method", "rewritten_by"),
    [("POST", (301, 302, 303)), ("PUT", (303,)), ("GET", ()), ("HEAD", ())],
)
@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_methods_change_as_the_fetch_standard_says(method, rewritten_by, status):
    described = [(b"Content-Type", b"a/b"), (b"Content-Length", b"1")]
    request = follow(start(method=method, headers=described, body=b"x"), b"/", status).request
    expected = ("GET", [], b"") if status in rewritten_by else (method, described, b"x")
    assert (request.method, request.headers[1:], request.body) == expected


def test_a_body_is_not_replayed_elsewhere_or_from_a_stream():
    with refused("body_replay", "another origin"):
        follow(start(method="PUT", body=b"x"), b"//b.test")
    with refused("body_replay", "read only once"):
        follow(start(method="PUT", body=iter([b"x"])), b"/")
    assert follow(start(method="POST", body=b"x"), b"//b.test").request.body == b""
    empty = (b"Content-Length", b"0")
    assert empty in follow(start(method="PUT", headers=[empty]), b"//b.test").request.headers


@pytest.mark.parametrize(
    ("location", "href"),
    [
        (b"z", "https://a.test/x/z#top"),
        (b"", "https://a.test/x/y#top"),
        (b"/a b,c#end", "https://a.test/a%20b,c#end"),
        (b"/caf\xc3\xa9/\xe9", "https://a.test/caf%C3%A9/%E9#top"),
        ("//bücher.test".encode(), "https://xn--bcher-kva.test/#top"),
        (b"/\\b.test", "https://b.test/#top"),
        (b"https://u:p@b.test", "https://b.test/#top"),
    ],
)
def test_locations(location, href):
    url = follow(start(), location).request.url
    assert (url.href, url.userinfo) == (href, "")


def test_which_responses_are_redirects():
    location = (b"Location", b"/a")
    redirects = [status for status in range(100, 600) if is_redirect(status, [location])]
    assert redirects == [301, 302, 303, 307, 308]
    assert not is_redirect(302, [])
    assert redirected(start().request, 302, [location, location]).url.target == "/a"


def test_userinfo():
    assert "secret" not in repr([hop := start("https://u:secret@a.test"), hop.budget.url])
    assert start("https://u:p@a.test", [], send=False).stripped == ("userinfo",)
    assert start("https://u:p@a.test", []).stripped == start(headers=[], send=False).stripped == ()
    request = Request("GET", parse_url("https://u@a.test"), [KEY])
    assert with_basic_auth(request).headers == [KEY, (b"Authorization", b"Basic dTo=")]
    request = Request("GET", parse_url("https://u:p%3A@a.test"), [])
    assert with_basic_auth(request).headers == [(b"Authorization", b"Basic dTpwOg==")]
    for unchanged in (request._replace(headers=[(b"authorization", b"x")]), Request("GET", A, [])):
        assert with_basic_auth(unchanged) == unchanged


def test_requests_are_rebuilt():
    given = [(b"HOST", b"A.test.:443"), (b"Accept-Encoding", b"gzip"), KEY]
    hop = start(headers=given, send=False)
    assert hop.request.headers == [(b"Host", b"a.test"), (b"Accept-Encoding", b"gzip")]
    assert start(headers=[(b"Transfer-Encoding", b"chunked")]).stripped == ()


@pytest.mark.parametrize(
    ("method", "headers", "cause"),
    [
        ("CONNECT", [], "CONNECT"),
        ("GET", [(b"UPGRADE", b"h2c")], "Upgrade"),
        ("GET", [(b"Host", b"a.test:444")], "Host"),
        ("GET", [(b"Host", b"b.test")], "Host"),
        ("GET", [(b"Host", b"\xff ")], "Host"),
        ("PUT", [(b"Transfer-Encoding", b"chunked"), (b"Content-Length", b"1")], "both"),
    ],
)
def test_unsafe_requests(method, headers, cause):
    with refused("unsafe_request", cause):
        start(method=method, headers=headers)


def test_the_chains_jar_scopes_cookies_as_a_browser_does():
    jar = ChainJar()
    jar.store(A, [b"own=\xe9; Path=/", b"wide=2; Domain=a.test; PATH = /; Secure", b"bad=\x01"])
    jar.store(
        A, [b"foreign=3; Domain=b.test", b"big=" + b"x" * 4093, b"; Path=/", b"near=4; Path=y"]
    )
    assert jar.pairs_for(A) == [b"near=4", b"own=\xe9", b"wide=2"]
    assert jar.pairs_for(parse_url("https://sub.a.test")) == [b"wide=2"]
    assert jar.pairs_for(parse_url("http://sub.a.test")) == jar.pairs_for(B) == []
    for path, is_sent in [("/x?/", True), ("/x/z/", True), ("/xy", False), ("/?/x", False)]:
        assert (b"near=4" in jar.pairs_for(parse_url("http://a.test" + path))) == is_sent
    jar.store(A, [b"zdeep=5; Path=/x/y"])
    assert jar.pairs_for(A)[0] == b"zdeep=5"
    jar.store(B, [b"big=" + b"x" * 4092])
    jar.store(B, [b"c%d=1" % number for number in range(1000)])
    assert len(jar.pairs_for(B)) == 1 + 180


@pytest.mark.parametrize(
    ("attributes", "is_kept"),
    [
        (b"Max-Age=0", False),
        (b"Max-Age=-1; Domain=b.test; Path=/", False),
        (b"Expires=Thu, 01-Jan-1970 00:00:01 GMT", False),
        (b"Max-Age=1; Expires=Thu, 01 Jan 1970 00:00:01 GMT", True),
        (b"Max-Age=" + b"9" * 4000, True),
        (b"Max-Age=0x; Expires=Fri, 01 Jan 2999 00:00:00 GMT", True),
        (b"Expires=Thu, 01 Jxx 1970 00:00:00 GMT", True),
        (b"Expires=Thu, 01 Jan 99999999999999999999 00:00:00 GMT", True),
        (b"Expires=\xff", True),
    ],
    ids=range(9),
)
def test_a_cookie_is_replaced_or_expired_and_never_harms_its_neighbours(attributes, is_kept):
    jar = ChainJar()
    jar.store(B, [b"a=old=", b"a=new; " + attributes, b"b=1"])
    assert jar.pairs_for(B) == [b"a=new"] * is_kept + [b"b=1"]


def test_a_servers_cookie_replaces_the_callers_of_that_name():
    hop, jar = (
        start(headers=[(b"COOKIE", b"sid=old=; a=1; c=0"), (b"Cookie", b"b=2"), KEY]),
        ChainJar(),
    )
    assert with_cookies(hop, jar) == hop
    jar.store(A, [b"c=3 sid", b"sid=new="])
    expected = [(b"Host", b"a.test"), KEY, (b"Cookie", b"a=1; b=2; c=3 sid; sid=new=")]
    assert with_cookies(hop, jar).request.headers == expected
    assert with_cookies(start(headers=[]), jar).request.headers[1] == (
        b"Cookie",
        b"c=3 sid; sid=new=",
    )


def test_after_leaving_only_cookies_that_a_server_set_for_that_host_pass():
    ledger = CookieLedger()
    ledger.record(A, [b"echo=mine", b"forged=1; Domain=b.test", b"tld=1; Domain=test"])
    ledger.record(B, [b" own = a=b ; Path=/; Secure", b"wide=1; DOMAIN = .B.test"])
    header = b"echo=mine; forged=1; tld=1; own=a=b; wide=1"
    assert ledger.set_by_servers(parse_url("https://c.b.test"), header) == [b"wide=1"]

    def sent(header):
        request = Request("GET", B, [(b"Cookie", header), (b"X-Token", b"wide=1")])
        hop = later_hop(start(), request, send_credentials=True, ledger=ledger)
        return hop.request.headers[1:], "cookie" in hop.stripped

    assert sent(header) == ([(b"Cookie", b"own=a=b; wide=1")], True)
    assert sent(b"own=a=b; wide=1") == ([(b"Cookie", b"own=a=b; wide=1")], False)
    assert sent(b"echo=mine") == ([], True)


def test_an_address_has_no_parent_domains():
    ledger, first, second = CookieLedger(), parse_url("http://1.2.3.4"), parse_url("http://9.2.3.4")
    ledger.record(first, [b"a=1; Domain=2.3.4", b"b=1; Domain=1.2.3.4"])
    assert ledger.set_by_servers(second, b"a=1") == []
    assert ledger.set_by_servers(first, b"a=1; b=1") == [b"b=1"]


def test_the_ledger_forgets_the_cookie_set_longest_ago():
    ledger = CookieLedger()
    for number in [0, 1, 0, *range(2, 3001)]:
        ledger.record(A, [b"c=%d" % number])
    assert ledger.set_by_servers(A, b"c=0; c=1; c=2; c=3000") == [b"c=0", b"c=2", b"c=3000"]
