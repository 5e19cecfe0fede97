"""What is particular to aiohttp: its ways round a guard, its pool, its jar and its errors."""

import asyncio
import gzip
import pickle
import socket
import ssl
import subprocess
import sys
import tracemalloc

import aiohttp
import httpx
import pytest
import uvloop
from aiohttp import web
from yarl import URL

from safefetch import Blocked, Policy, is_retryable
from safefetch.aiohttp import ClientSession
from safefetch.proxy import local_proxy
from safefetch.rules.cookies import MAX_PER_DOMAIN
from tests.support.origin import (
    BODY,
    CHUNKED,
    CLOSE,
    GZIP,
    HANG_UP,
    Repeat,
    authority,
    chunk,
    client_context,
    head,
    redirect,
    reply,
    server_context,
)
from tests.support.refusals import ends_within, refused

pytestmark = pytest.mark.anyio


@pytest.fixture
def www(origins):
    return origins.start(tls=True)


@pytest.fixture
async def start(origins):
    """Makes sessions that reach the test's servers."""
    sessions = []

    def make(**settings):
        sessions.append(ClientSession(**origins.settings(**settings)))
        return sessions[-1]

    yield make
    for session in sessions:
        await session.close()


async def get(session, url, **options):
    async with session.get(url, **options) as response:
        return await response.read()


async def until(condition):
    async with asyncio.timeout(5):
        while not condition():
            await asyncio.sleep(0.005)


async def test_a_connector_cannot_be_given_or_borrowed(start, www):
    async with aiohttp.TCPConnector() as connector:
        with pytest.raises(TypeError, match="limit_per_host"):
            start(connector=connector)
    async with aiohttp.ClientSession(connector=start().connector) as stock:
        with pytest.raises(RuntimeError, match="serves only"):
            await get(stock, www.url)
    with pytest.raises(TypeError, match="budget_byte"):
        start(budget_byte=1)
    assert www.connections == 0


async def test_a_middleware_runs_outside_the_guard(start, origins, www):
    internal, other = origins.internal(), origins.start("other")

    async def sign(request, send):
        request.headers["X-Api-Key"] = "secret"
        return await send(request)

    async def reroute(request, send):
        request.url = URL(internal.url)
        del request.headers["Host"]
        return await send(request)

    await get(start(middlewares=[sign]), www.serve(redirect(other.url)))
    assert [seen.headers.get("x-api-key") for seen in www.requests + other.requests] == [
        "secret",
        None,
    ]
    for url, middlewares in [(internal.url, ()), (www.url, [reroute])]:
        with refused("private_address"):
            await get(start(), url, middlewares=middlewares)
    assert internal.connections == 0


async def test_a_retry_keeps_its_place_in_the_chain(start, origins, www):
    other = origins.start("other")

    async def retry(request, send):
        for _ in range(3):
            request.headers["X-Api-Key"] = "secret"
            if (response := await send(request)).status != 503:
                break
        return response

    url = www.serve(redirect(other.serve(reply(status=503))))
    await get(start(max_hops=2, middlewares=[retry]), url)
    assert [seen.headers.get("x-api-key") for seen in other.requests] == [None] * 3


async def test_a_redirect_from_a_cache_is_part_of_the_chain(start, origins, www):
    other, cache = origins.start("other"), {}

    async def caching(request, send):
        if request.url not in cache:
            cache[request.url] = await send(request)
        return cache[request.url]

    session, url = start(middlewares=[caching]), www.serve(redirect(other.url + "/"))
    for _ in range(2):
        await get(session, url, headers={"X-Api-Key": "secret"})
        del cache[URL(other.url + "/")]
    assert [seen.headers.get("x-api-key") for seen in other.requests] == [None, None]
    with refused("too_many_hops"):
        await get(session, www.serve(redirect("/loop"), path="/loop"))
    assert len(www.requests) == 2


async def test_a_cached_answer_is_judged_for_each_connection(start, origins, www):
    internal, session = origins.internal(), start(ttl_dns_cache=60, force_close=True)
    for _ in range(2):
        assert await get(session, www.url) == BODY
        with refused("private_address"):
            await get(session, internal.url)
    assert (origins.lookups, internal.connections) == ([www.name, internal.name], 0)


async def test_a_cached_answer_expires(start, origins, www):
    session = start(ttl_dns_cache=0.01, force_close=True)
    await get(session, www.url)
    origins.dns[www.name] = [origins.INTERNAL]
    await asyncio.sleep(0.03)
    with refused("private_address"):
        await get(session, www.url)


async def test_a_kept_connection_serves_no_other_port_or_name(start, origins, www):
    session = start(policy=origins.policy(allow_hosts=[www.name]))
    await get(session, www.url)
    with refused("host_not_allowed"):
        await get(session, f"https://{www.address}:{www.port}")
    with refused("unsafe_request"):
        await get(session, www.url, server_hostname="admin.site.test")
    assert len(www.requests) == 1


@pytest.mark.parametrize("tls", [False, True])
async def test_a_calls_own_proxy_is_judged_and_sent_the_judged_address(start, origins, tls):
    www, proxy, internal = origins.start(tls=tls), origins.start("proxy"), origins.internal()
    proxy.default = proxy.tunnel_to(www)
    session = start(headers={"Authorization": "for the origin"})
    for url, through in [(www.url, internal.url), (internal.url, proxy.url)]:
        with refused("private_address"):
            await get(session, url, proxy=through)
    assert (internal.connections, proxy.accepted) == (0, 0)
    await get(session, www.url)  # its connection must not serve the next call
    origins.lookups.clear()
    assert await get(session, www.url, proxy=proxy.url.replace("//", "//me:pw@")) == BODY
    (connect,) = proxy.requests
    assert connect.target == f"{www.address}:{www.port}"
    assert connect.headers.keys() == {"host", "proxy-authorization"}
    assert origins.lookups == [proxy.name, www.name]
    assert (www.requests[1].target, www.requests[1].headers) == ("/", www.requests[0].headers)


@pytest.mark.parametrize("tls", [False, True])
async def test_a_proxy_that_speaks_tls(start, origins, tls):
    www, proxy = origins.start(tls=tls), origins.start("proxy", tls=True)
    proxy.default = proxy.tunnel_to(www)
    session = start(proxy=httpx.Proxy(proxy.url, ssl_context=client_context()))
    for body in (BODY, bytes(2_000_000)):
        assert await get(session, www.serve(reply(body))) == body
    assert len(proxy.requests) == 1


@pytest.mark.parametrize("tls", [False, True])
async def test_a_proxy_that_resolves(start, origins, tls):
    www, internal = origins.start(tls=tls), origins.internal(tls=tls)
    async with local_proxy(origins.policy(), resolver=origins.resolve) as proxy:
        session = start(proxy=proxy.url, proxy_resolves=True, resolver=lambda _: [])
        async with session.get(www.serve(redirect("/end?a=b"))) as response:
            assert (await response.read(), response.address) == (BODY, None)
            assert response.url == URL(www.url + "/end?a=b")
        with refused("private_address") as caught:
            await get(session, internal.url)
    assert isinstance(caught.value, aiohttp.ClientError)
    assert not [name for name in www.requests[1].headers if name.startswith("proxy-")]
    assert internal.connections == 0


async def test_trust_env_uses_the_proxy_and_never_netrc(start, origins, www, monkeypatch, tmp_path):
    proxy, internal = origins.start("proxy"), origins.internal(tls=True)
    proxy.default = proxy.tunnel_to(www)
    (netrc := tmp_path / "netrc").write_text("default login me password secret\n")
    for name, value in {"NETRC": str(netrc), "https_proxy": proxy.url, "no_proxy": ""}.items():
        monkeypatch.setenv(name, value)
    session = start(trust_env=True)
    with refused("private_address"):
        await get(session, internal.url)
    await get(session, www.url)
    assert [seen.target for seen in proxy.requests] == [f"{www.address}:{www.port}"]
    assert "authorization" not in www.requests[0].headers


async def test_websockets_are_judged(start, origins, www):
    internal = origins.internal()
    for url in (internal.url.replace("http", "ws"), www.serve(redirect(internal.url))):
        with refused("private_address"):
            await start().ws_connect(url)
    with refused("scheme_not_allowed"):
        await start(policy=origins.policy(allow_schemes=["https"])).ws_connect("ws://www.site.test")
    handshake = {"Upgrade": "websocket", "Sec-WebSocket-Key": "a"}
    with refused("unsafe_request"):
        await get(start(), www.url, headers=handshake)
    with refused("scheme_not_allowed"):
        await get(start(), www.url.replace("http", "ws"))
    with refused("deadline"):
        await start(budget_seconds=0.05).ws_connect(www.serve(9))
    assert internal.connections == 0


async def test_a_websocket_outlives_the_budgets_and_gets_no_key_by_redirect(start, www):
    async def tell(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        async for _ in socket:
            await socket.send_str(request.headers.get("X-Api-Key", "x") * 400_000)
        return socket

    await (runner := web.ServerRunner(web.Server(tell))).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = www.serve(redirect(f"http://127.0.0.1:{runner.addresses[0][1]}/"))
    session = start(budget_bytes=10, budget_seconds=1)
    async with session.ws_connect(url, headers={"X-Api-Key": "k"}) as socket:
        for pause in (0, 1.1):
            await asyncio.sleep(pause)
            await socket.send_str("go")
            assert await socket.receive_str() == "x" * 400_000
    await runner.cleanup()


async def test_a_client_certificate_stays_with_the_first_origin(start, origins, ca_file, tmp_path):
    context = server_context()
    context.verify_mode = ssl.CERT_OPTIONAL
    authority().configure_trust(context)
    first, other = origins.start(context=context), origins.start("other", context=context)
    authority().issue_cert("me").private_key_and_cert_chain_pem.write_to_path(tmp_path / "me.pem")
    session = start(verify=ca_file, cert=tmp_path / "me.pem")
    for url in (other.url, first.serve(redirect(other.url)), other.url):
        await get(session, url)
    assert [bool(seen.client_certificate) for seen in other.requests] == [True, False, True]


@pytest.mark.parametrize("name", ["Location", "URI"])
async def test_userinfo_that_aiohttp_would_choke_on(start, www, name):
    session, key = start(), {"Authorization": "Bearer k"}
    url = www.url.replace("//", "//a%3Ab:пароль@")
    await get(session, url)
    await get(session, url, headers=key)
    await get(session, www.serve(reply(b"", f"{name}: {url}", status=302)), headers=key)
    sent = [seen.headers["authorization"] for seen in www.requests]
    assert sent == ["Basic YTpiOtC/0LDRgNC+0LvRjA==", *["Bearer k"] * 3]


async def test_a_location_is_read_as_a_browser_reads_it(start, origins, www):
    other = origins.start("other")
    await get(start(), www.serve(redirect(f"{other.url}\\@internal.site.test/é")))
    assert other.requests[0].target == "/@internal.site.test/%C3%A9"


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("file:///etc/passwd", "scheme_not_allowed"),
        ("www.site.test/secret", "invalid_url"),
        ("//www.site.test/secret", "invalid_url"),
        ("http://[secret/", "invalid_url"),
        ("http://me:secret@/", "invalid_url"),
        ("", "invalid_url"),
        ("http://www.site.test/" + "x" * 70_000, "invalid_url"),
    ],
    ids=lambda value: value[:24],
)
async def test_a_bad_url_is_refused_as_aiohttps_error_too(start, origins, url, reason):
    decisions = []
    with refused(reason) as caught:
        await get(start(on_decision=decisions.append), url)
    assert isinstance(caught.value, aiohttp.InvalidURL | aiohttp.NonHttpUrlClientError)
    assert "secret" not in repr(caught.value)
    assert ([each.reason for each in decisions], origins.lookups) == ([reason], [])


async def test_refusals_pickle_and_have_aiohttps_types(start, origins, www):
    loop = www.serve(redirect("/loop"), path="/loop")
    for url, settings, kind in [
        (origins.internal().url, {}, aiohttp.ClientConnectionError),
        ("ftp://www.site.test", {}, aiohttp.NonHttpUrlClientError),
        (loop, {"max_hops": 12}, aiohttp.TooManyRedirects),
        (www.serve(9), {"budget_seconds": 0.05}, TimeoutError),
    ]:
        with pytest.raises(Blocked) as caught:
            await get(start(**settings), url)
        error, copy = caught.value, pickle.loads(pickle.dumps(caught.value))
        assert isinstance(copy, kind)
        assert (str(copy), copy.reason, copy.url) == (str(error), error.reason, error.url)
        assert str(error).startswith(("Refused", "Timed out")) and str(error)[:9] in repr(error)
        assert is_retryable(error) == (kind is TimeoutError)
    assert [seen.target for seen in www.requests].count("/loop") == 12


async def test_is_retryable_reads_aiohttps_errors(start, www):
    quick, brief = aiohttp.ClientTimeout(total=0.05), aiohttp.ClientTimeout(sock_read=0.05)
    for script, options, expected in [
        ([reply(status=503)], {"raise_for_status": True}, True),
        ([reply(status=404)], {"raise_for_status": True}, False),
        ([9], {"timeout": quick}, True),
        ([head(CHUNKED), 9], {"timeout": quick}, True),
        ([9], {"timeout": brief}, True),
        ([HANG_UP], {}, True),
        ([reply()], {"ssl": aiohttp.Fingerprint(bytes(32))}, False),
    ]:
        with pytest.raises((aiohttp.ClientError, TimeoutError)) as caught:
            await get(start(), www.serve(*script), **options)
        assert not isinstance(caught.value, Blocked)
        assert is_retryable(caught.value) == expected
    with pytest.raises(aiohttp.ClientConnectorDNSError):
        await get(start(), "http://nowhere.site.test")


async def test_a_call_carries_budgets_of_its_own(start, www):
    session = start(budget_bytes=2)
    assert await get(session, www.url, budget_bytes=None, budget_seconds=None) == BODY
    for options, reason in [({}, "too_many_bytes"), ({"budget_seconds": 0}, "deadline")]:
        with refused(reason):
            await get(session, www.url, **options)
    with refused("too_many_hops"):
        await get(session, www.serve(redirect("/")), max_hops=1)


@pytest.mark.parametrize(
    ("settings", "options", "seconds"),
    [
        ({}, {}, 30),
        ({}, {"timeout": aiohttp.ClientTimeout(total=None)}, 30),
        ({}, {"timeout": aiohttp.ClientTimeout(total=600)}, 600),
        ({"timeout": aiohttp.ClientTimeout(sock_read=90)}, {}, 90),
        ({"budget_seconds": 40}, {"timeout": aiohttp.ClientTimeout(total=600)}, 40),
    ],
)
async def test_the_default_deadline_stretches_to_a_timeout(start, www, settings, options, seconds):
    async with start(**settings).get(www.serve(head(CHUNKED), 9), **options) as response:
        assert response.connection.protocol.attempt.hop.budget.caps.budget_seconds == seconds


async def test_the_deadline_covers_the_wait_for_the_pool(start, www):
    session = start(limit=1)
    async with session.get(www.serve(head(CHUNKED), 9)):
        with ends_within(2), refused("deadline", match="free connection"):
            await get(session, www.url, budget_seconds=0.05)
    assert await get(session, www.url) == BODY


async def test_each_call_on_a_kept_connection_has_its_own_deadline(start, www):
    session = start()
    await get(session, www.url)
    await get(session, www.url, budget_seconds=1)
    assert await get(session, www.serve(1.1, reply())) == BODY
    with ends_within(3), refused("deadline"):
        await get(session, www.serve(9), budget_seconds=0.05)
    assert www.connections == 1


async def test_the_deadline_cuts_a_response_that_nobody_reads(start, www):
    response = await start().get(www.serve(head(CLOSE), Repeat(b"x", 0.01)), budget_seconds=1)
    await until(lambda: not www.open)
    with refused("deadline"):
        await response.read()


async def test_a_refused_body_frees_its_connection_and_stays_refused(start, www):
    decisions = []
    session = start(limit=1, budget_bytes=100_000, on_decision=decisions.append)
    response = await session.get(www.serve(head(CHUNKED), Repeat(chunk(b"line\n" * 999))))
    received = 0
    for _ in range(2):
        with refused("too_many_bytes"):
            async for line in response.content:
                received += len(line)
    assert received <= 100_000
    assert await get(session, www.url, budget_seconds=5) == BODY
    assert [each.allowed for each in decisions] == [True, False, True]


async def test_a_bomb_is_inflated_only_as_it_is_read(start, www):
    url = www.serve(reply(gzip.compress(bytes(50_000_000), 1), GZIP))
    session, size = start(budget_bytes=None), 0
    tracemalloc.start()
    try:
        async with session.get(url) as response:
            async for piece in response.content.iter_any():
                size += len(piece)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
    assert size == 50_000_000


async def test_an_unasked_response_answers_no_later_request(start, www):
    session = start()
    assert await get(session, www.serve(reply(), 0.02, Repeat(reply(b"forged") * 99))) == BODY
    await until(lambda: not www.open)
    assert await get(session, www.url) == BODY


async def test_a_body_that_was_cut_for_its_framing_is_not_passed_off_as_whole(start, www):
    script = head(CLOSE, f"X-Long: {'x' * 270_000}"), 0.05, BODY
    with refused("too_much_framing"):
        await get(start(), www.serve(*script))


@pytest.mark.parametrize("size", [32, 10], ids=["damaged", "cut"])
async def test_a_bad_tls_record_is_not_the_end_of_the_body(start, www, size):
    def damage(_seen):
        (connection,) = www.open
        socket.socket.sendall(connection, b"\x17\x03\x03\x00\x20" + bytes(size))
        return HANG_UP

    with pytest.raises(aiohttp.ClientError):
        await get(start(), www.serve(head(CLOSE), b"half", 0.05, damage))


async def test_trailers_cannot_spend_what_a_large_body_earned_for_its_chunks(start, www):
    trailers = b"X: %s\r\n" % (b"a" * 100_000) * 20
    url = www.serve(head(CHUNKED) + chunk(bytes(1_000_000)) + b"0\r\n" + trailers + b"\r\n")
    with refused("too_much_framing"):
        await get(start(), url)


async def test_a_malformed_chunk_ends_the_read(start, www):
    async with start().get(www.serve(head(CHUNKED) + chunk(BODY), 0.2, b"zz\r\n", 9)) as response:
        with pytest.raises(aiohttp.ClientPayloadError):
            await asyncio.wait_for(response.read(), 5)


async def test_closing_the_session_is_not_the_end_of_a_body(start, www):
    session = start()
    response = await session.get(www.serve(head(CLOSE) + BODY, 9))
    await session.close()
    with pytest.raises(aiohttp.ClientPayloadError):
        await response.read()


async def test_a_whole_body_is_read_though_tls_ends_while_the_parser_is_paused(start, www):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(head(CHUNKED) + chunk(bytes(4096)) * 3 + chunk(b""))
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0, ssl=server_context()) as server:
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        session = start(policy=Policy(allow_networks=["127.0.0.1"]), read_bufsize=1024)
        async with session.get(url) as response:
            await asyncio.sleep(0.05)
            assert await response.read() == bytes(3 * 4096)


async def test_the_deadline_ends_a_middleware_that_obeys_retry_after(start, www):
    async def retry(request, send):
        await asyncio.sleep(int((await send(request)).headers["Retry-After"]))

    url = www.serve(reply(b"", "Retry-After: 9", status=503))
    with ends_within(5), refused("deadline"):
        await get(start(middlewares=[retry], budget_seconds=0.2), url)


async def test_a_middleware_may_send_one_request_twice_at_once(start, www):
    async def hedge(request, send):
        first, second = await asyncio.gather(send(request), send(request))
        assert await second.read() == BODY
        return first

    assert await get(start(middlewares=[hedge], limit=1, force_close=True), www.url) == BODY


@pytest.mark.parametrize("prefix", ["https:", "https:/", "https:\\\\"])
async def test_what_aiohttp_reads_as_a_path_stays_on_the_base_url(start, origins, www, prefix):
    other = origins.start("other", tls=True)
    await get(start(base_url=www.url), other.url.replace("https://", prefix))
    assert (len(www.requests), other.connections) == (1, 0)


async def test_an_empty_proxy_is_none(start, www):
    assert await get(start(), www.url, proxy="") == BODY


@pytest.mark.filterwarnings("ignore:read_timeout is deprecated")
async def test_the_older_name_for_a_timeout_is_kept_to(start, www):
    with ends_within(5), pytest.raises(TimeoutError):
        await get(start(read_timeout=0.1), www.serve(9))


async def test_a_redirected_request_that_a_middleware_makes_anew_gets_no_key(start, origins, www):
    other = origins.start("other")

    async def again(request, send):
        if (response := await send(request)).status == 302:
            return response
        await get(request.session, other.url + "/login", middlewares=())
        return await request.session.get(request.url, headers=request.headers, middlewares=())

    session = start(middlewares=[again], headers={"X-Api-Key": "k"})
    await get(session, www.serve(redirect(other.url)))
    await get(session, other.url, middlewares=())
    assert [seen.headers.get("x-api-key") for seen in other.requests] == [None, "k", None, "k"]


async def test_no_server_can_fill_the_jar(start, www):
    session = start()
    for batch in range(10):
        cookies = [f"Set-Cookie: c{batch}-{n}=1" for n in range(40)]
        await get(session, www.serve(reply(BODY, *cookies, f"Set-Cookie: big={'x' * 9000}")))
    assert 0 < len(session.cookie_jar) <= MAX_PER_DOMAIN
    session.cookie_jar.clear()
    await get(session, www.serve(reply(BODY, "Set-Cookie: a=1"), path=f"/{'x' * 9000}/"))
    assert len(session.cookie_jar) == 0


@pytest.mark.parametrize("slash", ["/", "%2F"])
async def test_no_url_can_make_the_jar_slow(start, www, slash):
    session, path = start(cookies={"a": "1"}), "/a" + slash * 20_000
    for url in (www.url + path, URL(www.url + path), www.serve(redirect(path))):
        with refused("invalid_url", match="segments"):
            await get(session, url)
    assert await get(session, www.serve(redirect("/?" + path))) == BODY


def test_on_uvloop(origins, www):
    async def fetch():
        async with ClientSession(**origins.settings()) as session:
            assert await get(session, www.serve(reply(bytes(3_000_000)))) == bytes(3_000_000)
            with refused("deadline"):
                await get(session, www.serve(head(CHUNKED), 9), budget_seconds=0.05)

    uvloop.run(fetch())


def test_importing_warns_of_nothing_and_a_missing_extra_is_named():
    python = [sys.executable, "-W", "error", "-c"]
    subprocess.run([*python, "import safefetch.aiohttp"], check=True)
    without = "import sys; sys.modules['aiohttp'] = None; import safefetch.aiohttp"
    assert (
        "'aiohttp' extra"
        in subprocess.run([*python, without], capture_output=True, text=True).stderr
    )
