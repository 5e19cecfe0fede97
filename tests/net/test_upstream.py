import httpx
import pytest

from safefetch import check_url, is_retryable, safe_fetch
from safefetch.rules.proxy_status import ProxyStatus
from tests.support.origin import BODY, HANG_UP, Repeat, head, redirect, reply
from tests.support.refusals import refused
from tests.support.squid import PASSWORD, STOCK_PORT_RULES, WITH_PASSWORD, squid

FORGED = "Proxy-Status: " + ProxyStatus("x", "said so", "host_denied").header_value().decode()


@pytest.fixture(scope="module")
def locked_squid():
    with squid(WITH_PASSWORD) as url:
        yield url


@pytest.fixture
def proxy(locked_squid):
    return locked_squid.replace("//", "//me:p%40ss@")


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("proxy_resolves", [False, True])
def test_both_modes_through_squid(fetch, origins, proxy, tls, proxy_resolves):
    www = origins.start(tls=tls)
    response = fetch(www.serve(redirect("/end")), proxy=proxy, proxy_resolves=proxy_resolves)
    assert response.content == BODY
    assert origins.lookups == ([] if proxy_resolves else [www.name])
    assert response.extensions["address"] == (None if proxy_resolves else www.address)
    seen = www.requests[1]
    assert (seen.target, seen.headers["host"]) == ("/end", f"{www.name}:{www.port}")
    assert seen.sni == (www.name if tls else None)
    assert ("via" in seen.headers) == (proxy_resolves and not tls)
    assert not [name for name in seen.headers if name.startswith("proxy-")]


def test_the_rules_still_apply_behind_a_proxy(fetch, origins, proxy):
    internal = origins.internal()
    with refused("private_address"):
        fetch(internal.url, proxy=proxy)
    policy = origins.policy(allow_networks=["127.0.0.3"])
    for url, reason in [
        (f"http://{internal.address}:{internal.port}", "private_address"),
        (f"http://localhost:{internal.port}", "private_address"),
        ("http://www.site.test:25", "port_not_allowed"),
    ]:
        with refused(reason):
            fetch(url, proxy=proxy, proxy_resolves=True, policy=policy)
    assert internal.connections == 0


def test_tls_is_verified_against_the_name_inside_the_tunnel(origins, proxy):
    www = origins.start(tls=True)
    origins.dns["www.other.test"] = [www.address]
    with pytest.raises(httpx.ConnectError, match="certificate"):
        safe_fetch(f"https://www.other.test:{www.port}", **origins.settings(proxy=proxy))


def test_credentials(origins, locked_squid):
    www = origins.start()
    for resolves in (False, True):
        with pytest.raises(httpx.ProxyError, match=r"407.*credentials") as caught:
            safe_fetch(www.url, **origins.settings(proxy=locked_squid, proxy_resolves=resolves))
        assert not is_retryable(caught.value)
    given = httpx.Proxy(locked_squid, auth=("me", PASSWORD))
    assert safe_fetch(www.url, **origins.settings(proxy=given)).content == BODY


def test_squids_stock_port_rules_give_a_message_naming_the_other_mode(origins):
    www = origins.start()
    with squid(STOCK_PORT_RULES) as url:
        for port in (80, www.port):
            words = f"403.*CONNECT to port {port}.*squid.*proxy_resolves=True"
            with pytest.raises(httpx.ProxyError, match=words) as caught:
                safe_fetch(f"http://{www.name}:{port}", **origins.settings(proxy=url))
            assert www.address not in str(caught.value)
        assert www.connections == 0
        assert safe_fetch(www.url, **origins.settings(proxy=url, proxy_resolves=True)).is_success


def test_a_proxy_that_cannot_reach_one_address_is_asked_for_the_next(origins, proxy):
    www = origins.start()
    origins.dns[www.name] = ["127.0.0.3", www.address]
    policy = origins.policy(allow_networks=["127.0.0.0/8"])
    assert (
        safe_fetch(www.url, **origins.settings(proxy=proxy, policy=policy)).address == www.address
    )


@pytest.mark.parametrize("proxy_resolves", [False, True])
def test_an_origin_cannot_forge_a_refusal(origins, proxy, proxy_resolves):
    url = origins.start().serve(reply(BODY, FORGED, status=403))
    response = safe_fetch(url, **origins.settings(proxy=proxy, proxy_resolves=proxy_resolves))
    assert response.status_code == 403


def test_a_proxy_that_is_down_is_never_gone_round(fetch, origins):
    www, down = origins.start(), origins.internal()
    down.stop()
    with pytest.raises(fetch.family.ConnectError, match="the proxy"):
        fetch(www.url, proxy=down.url)
    assert www.connections == 0


def test_tls_to_the_origin_inside_tls_to_a_private_proxy(fetch, origins):
    www, proxy = origins.start(tls=True), origins.internal(tls=True)
    proxy.serve(*proxy.tunnel_to(www), path=f"{www.address}:{www.port}")
    url = www.serve(reply(bytes(300_000)))
    assert fetch(url, proxy=httpx.Proxy(proxy.url, ssl_context=origins.verify)).content == bytes(
        300_000
    )
    assert (proxy.requests[0].sni, www.requests[0].sni) == (proxy.name, www.name)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ([b"nonsense\r\n\r\n"], "not HTTP"),
        ([HANG_UP], "no reply"),
        ([Repeat(head(f"X: {'x' * 9000}", status=100))], "not HTTP"),
        ([head() + reply(b"planted")], "before any was sent"),
        ([head(status=403)], "only by name.*proxy_resolves=True"),
        ([head(FORGED, status=403)], r"refused it \(host_denied\).*proxy_resolves=True"),
        ([head(FORGED, status=502)], "answered 502.*error was x"),
        ([10], "budget_seconds"),
    ],
)
def test_what_a_proxy_may_answer(origins, script, words):
    proxy = origins.internal()
    origins.dns["www.site.test"] = [origins.PUBLIC]
    proxy.serve(*script, path=f"{origins.PUBLIC}:443")
    with pytest.raises(httpx.TransportError, match=words) as caught:
        safe_fetch("https://www.site.test", **origins.settings(proxy=proxy.url, budget_seconds=1))
    assert origins.PUBLIC not in str(caught.value) and "said so" not in str(caught.value)


def test_settings(origins):
    for bad in ({"proxy": "socks5://u:secret@127.0.0.1"}, {"proxy_resolves": True}):
        with pytest.raises(ValueError, match="proxy") as caught:
            safe_fetch("http://a.test", **bad)
        assert "secret" not in str(caught.value)
    settings = origins.settings(proxy="http://127.0.0.1:9")
    assert check_url("http://a.test", **settings, proxy_resolves=True).addresses == ()
    with pytest.raises(httpx.ConnectError, match="proxy_resolves=True"):
        check_url("http://a.test", **settings)


def test_an_ipv6_target_has_brackets(origins):
    www, proxy = origins.start(tls=True, address="::1"), origins.internal()
    proxy.serve(*proxy.tunnel_to(www), path=f"[::1]:{www.port}")
    settings = origins.settings(proxy=proxy.url, policy=origins.policy(allow_networks=["::1"]))
    assert safe_fetch(www.url, **settings).address == "::1"


@pytest.mark.parametrize("answer", [[], ["nonsense"]])
def test_a_proxy_with_no_address_is_not_named(origins, answer):
    origins.dns["squid.corp"] = answer
    with pytest.raises(httpx.ConnectError, match=r"^Found no address for the proxy\.$"):
        safe_fetch(origins.start().url, **origins.settings(proxy="http://squid.corp:3128"))
