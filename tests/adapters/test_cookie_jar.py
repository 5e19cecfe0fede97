"""A client's jar works as httpx's does, but no server can fill it or slow it down."""

from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import safefetch
from safefetch.rules.cookies import MAX_COOKIES, MAX_PER_DOMAIN
from tests.adapters.wrappers import FAMILIES
from tests.support.origin import BODY, redirect, reply


@pytest.fixture(params=FAMILIES)
def client(request):
    return FAMILIES[request.param][1].Client()


def receive(client, url, *lines):
    headers = [("Set-Cookie", line) for line in lines]
    client.cookies.extract_cookies(
        httpx.Response(200, headers=headers, request=httpx.Request("GET", url))
    )


def sent(client, url):
    header = client.build_request("GET", url).headers.get("Cookie")
    return sorted(header.split("; ")) if header else []


def many(count):
    return [f"c{number}=1" for number in range(count)]


def test_a_site_with_many_hosts_pushes_out_only_its_own_cookies(client):
    client.cookies["mine"] = "1"
    receive(client, "https://shop.test/", "session=1")
    for number in range(40):
        receive(client, f"https://h{number}.evil.test/", *many(300))
    assert len(client.cookies) <= MAX_COOKIES + 1
    assert sent(client, "https://shop.test/") == ["mine=1", "session=1"]
    assert len(sent(client, "https://h39.evil.test/")) == MAX_PER_DOMAIN + 1


def test_a_full_jar_drops_the_oldest_sites(client):
    for number in range(400):
        receive(client, f"https://site{number}.test/", *many(10))
    assert MAX_COOKIES // 2 < len(client.cookies) <= MAX_COOKIES
    assert sent(client, "https://site0.test/") == []
    assert len(sent(client, "https://site399.test/")) == 10


def test_paths_userinfo_and_expired_cookies_take_no_room(client):
    for number in range(300):
        url = f"https://user{number}@evil.test/{number}/"
        receive(client, url, "a=1", f"b=1; Path=/gone{number}")
        receive(client, url, f"b=; Max-Age=0; Path=/gone{number}")
    receive(client, "https://long.test/" + "a" * 2000 + "/", "a=1")
    receive(client, "https://long.test/", "a=" + "1" * 5000)
    assert {domain: len(paths) for domain, paths in client.cookies.jar._cookies.items()} == {
        "evil.test": MAX_PER_DOMAIN - 1
    }


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fetch_never_walks_the_whole_jar(origins, family):
    class NeverWalked(CookieJar):
        def __iter__(self):
            raise AssertionError

    www, ours = origins.start(), FAMILIES[family][1]
    with ours.Client(**origins.settings(), cookies=NeverWalked(), follow_redirects=True) as client:
        assert client.get(www.serve(redirect("/", "Set-Cookie: a=1"))).content == BODY
    assert www.requests[1].headers["cookie"] == "a=1"


def test_the_jars_policy_and_the_callers_header_and_cookies_count(origins):
    www = origins.start()
    jar = CookieJar(DefaultCookiePolicy(blocked_domains=[www.name]))
    with safefetch.Client(**origins.settings(), cookies=jar) as client:
        client.get(www.serve(reply(BODY, "Set-Cookie: a=1")))
        assert len(jar) == 0
        client.cookies = {"a": "1", "b": "1"}
        assert client.build_request("GET", www.url, cookies={"b": "2"}).headers["Cookie"] == (
            "a=1; b=2"
        )
        assert (
            client.build_request("GET", www.url, headers={"Cookie": "c"}).headers["Cookie"] == "c"
        )


URLS = st.builds(
    "{}://{}{}".format,
    st.sampled_from(["http", "https"]),
    st.sampled_from(["a.test", "b.a.test", "c.b.a.test:8", "ba.test", "nas", "[::1]", "1.2.3.4"]),
    st.sampled_from(["", "/x", "/x/y?z=/", "/xy/"]),
)
ATTRIBUTES = ["Domain=a.test", "Domain=.b.a.test", "Domain=test", "Path=/x", "Secure", "Max-Age=0"]
LINES = st.builds(
    lambda pair, attributes: "; ".join([pair, *attributes]),
    st.sampled_from(["a=1", "a=2", "b", 'c="x y"']),
    st.lists(st.sampled_from(ATTRIBUTES), max_size=2),
)


@given(st.lists(st.tuples(URLS, LINES), max_size=8), st.lists(URLS, min_size=3, max_size=3))
def test_below_the_limits_it_sends_what_httpx_sends(responses, urls):
    ours, stock = safefetch.Client(), httpx.Client(transport=httpx.MockTransport(None))
    for url, line in responses:
        receive(ours, url, line)
        receive(stock, url, line)
    assert [sent(ours, url) for url in urls] == [sent(stock, url) for url in urls]
