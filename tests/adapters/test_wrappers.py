"""An API key stays with its origin, whatever stands between the client and the transport."""

import asyncio
import contextlib
import gc
import importlib
import sqlite3
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import hishel
import httpx
import pytest

import safefetch
from safefetch.adapters import httpx_chain
from tests.adapters.wrappers import (
    FAMILIES,
    AddsAQuery,
    CachesEveryRedirect,
    CachesRedirects,
    Copies,
    Elsewhere,
    HasItsOwnClient,
    Rebuilds,
    Retries,
    Wrapper,
    wrapped_client,
)
from tests.support.origin import BODY, client_context, redirect, reply
from tests.support.refusals import refused

KEY = {"X-Api-Key": "k"}
OURS = [f"{name}-{mode}-ours" for name in FAMILIES for mode in ("sync", "async")]
STOCK = [kind.replace("ours", "stock") for kind in OURS]
ON_THE_STACK = [
    [],
    [Copies],
    [Rebuilds],
    [AddsAQuery],
    [HasItsOwnClient],
    [CachesEveryRedirect],
    [CachesEveryRedirect, Rebuilds],
    [Rebuilds, CachesEveryRedirect],
]
STACKS = [
    *ON_THE_STACK,
    [Elsewhere],
    [Elsewhere, Rebuilds],
    [Elsewhere, AddsAQuery],
    [CachesRedirects, Elsewhere, Rebuilds],
]
HIDING = [[CachesEveryRedirect, Elsewhere], [Elsewhere, CachesEveryRedirect, Rebuilds, AddsAQuery]]


def names(value):
    return "+".join(kind.__name__ for kind in value) or "bare" if isinstance(value, list) else None


def keys(origin):
    return [seen.headers.get("x-api-key") for seen in origin.requests]


@pytest.fixture
def api(origins):
    return origins.start("api")


@pytest.fixture
def other(origins):
    return origins.start("other")


@pytest.fixture
def make(origins):
    def client(kind, wrappers, **settings):
        options = {"headers": KEY, "follow_redirects": True}
        return wrapped_client(kind, wrappers, origins.settings(**settings), **options)

    return client


@pytest.mark.parametrize("wrappers", STACKS + HIDING, ids=names)
@pytest.mark.parametrize("kind", OURS + STOCK)
def test_a_key_follows_no_redirect_and_goes_where_the_caller_sends_it(
    make, api, other, kind, wrappers
):
    end = other.serve(reply())
    start = api.serve(redirect(api.serve(redirect(other.serve(redirect(end))))))
    with make(kind, wrappers) as client:
        for _ in range(2):
            assert client.get(start).content == BODY
        assert set(keys(api)) == {"k"} and set(keys(other)) == {None}
        client.get(end)
    assert keys(other)[-1] == "k"


@pytest.mark.parametrize("wrappers", [[Retries, *stack] for stack in STACKS], ids=names)
@pytest.mark.parametrize("kind", ["httpx-sync-stock", "httpx2-async-stock"])
def test_a_later_hop_that_is_retried_gets_no_key(make, api, other, kind, wrappers):
    replies = iter([reply(status=503), reply()])
    with make(kind, wrappers) as client:
        assert client.get(api.serve(redirect(other.serve(lambda _: next(replies))))).is_success
    assert keys(other) == [None, None]


@pytest.mark.parametrize("wrappers", [[], [Copies], [Rebuilds], [CachesRedirects]], ids=names)
@pytest.mark.parametrize("kind", OURS + STOCK)
def test_next_request_is_a_later_hop_and_a_new_request_is_not(make, api, other, kind, wrappers):
    with make(kind, wrappers) as client:
        response = client.get(api.serve(redirect(other.url)), follow_redirects=False)
        client.get(response.headers["Location"])
        client.send(response.next_request)
    assert keys(other) == ["k", None]


@pytest.mark.parametrize("wrappers", STACKS, ids=names)
@pytest.mark.parametrize("kind", ["httpx-sync-stock", "httpx2-async-ours"])
def test_the_hop_cap_holds_under_wrappers(make, api, kind, wrappers):
    url = api.serve(redirect("/loop"), path="/loop")
    with make(kind, wrappers, max_hops=3) as client:
        if CachesEveryRedirect in wrappers or CachesRedirects in wrappers:
            url = api.serve(redirect(api.serve(redirect(api.serve(redirect("/"))))))
        with refused("too_many_hops"):
            client.get(url)
    assert len(api.requests) == 3


@pytest.mark.parametrize("wrappers", [[Copies], [Rebuilds], [Elsewhere, Rebuilds]], ids=names)
def test_one_byte_budget_spans_the_chain_under_wrappers(make, api, wrappers):
    url = api.serve(reply(bytes(95), "Location: /", status=302))
    with make("httpx-sync-stock", wrappers, budget_bytes=100) as client, refused("too_many_bytes"):
        client.get(url)


@pytest.mark.parametrize("kind", OURS)
def test_our_clients_hold_even_under_a_wrapper_that_hides_everything(make, api, other, kind):
    url = api.serve(redirect(other.url))
    with make(kind, [CachesEveryRedirect, Elsewhere, Rebuilds]) as client:
        responses = [client.get(url), client.get(url)]
        client.send(client.get(url, follow_redirects=False).next_request)
        with refused("body_replay"):
            client.post(api.serve(redirect(other.url, status=307)), content=b"private")
    assert all(response.is_success for response in responses)
    assert keys(other) == [None] * 3


@pytest.mark.anyio
async def test_a_stream_is_found_in_its_own_task_when_a_cache_was_filled_earlier(
    origins, api, other
):
    inner = Elsewhere(httpx, safefetch.AsyncSafeTransport(**origins.settings()))
    cache = CachesEveryRedirect(httpx, inner)
    cache.kept[httpx.URL(api.url)] = other.url
    async with (
        httpx.AsyncClient(transport=cache, headers=KEY, follow_redirects=True) as client,
        client.stream("GET", api.url) as response,
    ):
        assert await response.aread() == BODY
    assert (keys(api), keys(other)) == ([], [None])


@pytest.mark.parametrize("kind", [safefetch.SafeTransport, safefetch.Client])
def test_a_certificate_is_not_loaded_into_the_callers_context(kind):
    with pytest.raises(TypeError, match="would stay in the context"):
        kind(verify=client_context(), cert="client.pem")


@pytest.mark.parametrize("start", ["http:", "http:/", "http:///", "http:\\\\", " http://"])
@pytest.mark.parametrize("family", FAMILIES)
def test_what_httpx_reads_as_a_path_stays_on_the_base_url(origins, api, other, family, start):
    stock, ours = FAMILIES[family]
    client = ours.Client(**origins.settings(), base_url=api.url, headers=KEY)
    with client, contextlib.suppress(stock.InvalidURL):  # httpx2 takes none without a host
        client.get(other.url.replace("http://", start))
    assert other.connections == 0


@pytest.mark.parametrize("wrappers", STACKS, ids=names)
def test_a_redirect_cached_for_a_direct_request_hides_no_chain(make, api, other, wrappers):
    second = other.serve(redirect("/end"))
    with make("httpx-sync-stock", wrappers) as client:
        client.get(second)
        other.requests.clear()
        client.get(api.serve(redirect(second)))
    assert set(keys(other)) == {None}


@pytest.mark.parametrize("path", [b"/\xe9", "/é".encode(), b"/a/../b c#d", b"", b"?a"])
@pytest.mark.parametrize("kind", ["httpx-sync-stock", "httpx2-sync-stock"])
def test_no_spelling_of_location_escapes_the_match_by_url(make, api, other, kind, path):
    host = f"{other.name}:{other.port}"
    with make(kind, [Elsewhere, Rebuilds]) as client:
        for start in (f"HTTP://{host.upper()}", f"//u:p@{host}", f"http://0x7f.1:{other.port}"):
            client.get(api.serve(redirect(start + "PATH").replace(b"PATH", path)))
    assert keys(other) == [None] * 3


def test_a_wrapper_that_follows_redirects_itself(make, api, other):
    class Follows(Wrapper):
        async def send(self, request):
            response = await super().send(request)
            response.close()
            url = response.headers["Location"]
            return await super().send(httpx.Request("GET", url, headers={**KEY}))

    with make("httpx-sync-stock", [Follows]) as client:
        client.get(api.serve(redirect(other.url)))
    assert keys(other) == [None]


@pytest.mark.parametrize("wrappers", [[], [Copies], [Rebuilds], [CachesRedirects]], ids=names)
def test_the_key_stays_even_if_httpx_renames_its_loop(make, api, other, wrappers, monkeypatch):
    monkeypatch.setattr(httpx_chain, "_LOOP_NAME", "renamed")
    with make("httpx-sync-stock", wrappers) as client:
        for url in [api.serve(redirect(other.url))] * 2:
            client.get(url)
        client.get(other.url)
    assert keys(other) == [None, None, "k"]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("whose", ["stock", "ours"])
def test_hishel_even_with_a_cache_that_an_unguarded_client_filled(
    make, origins, other, family, whose
):
    api = origins.start("api")
    path = api.serve(redirect(other.url, "Cache-Control: max-age=60")).removeprefix(api.url)
    url = f"http://127.0.0.1:{api.port}{path}"
    storage = hishel.SqliteStorage(connection=sqlite3.connect(":memory:", check_same_thread=False))
    cache = importlib.import_module(f"hishel.{family}").CacheTransport

    def cached(_family, inner):
        return cache(inner, storage=storage, rfc=True)

    module = FAMILIES[family][0]
    with make(f"{family}-sync-{whose}", [cached]) as client, module.HTTPTransport() as unguarded:
        module.Client(transport=cached(module, unguarded)).get(url)
        assert client.get(url).extensions["stripped_headers"] == ("x-api-key",)
    assert (len(api.requests), keys(other)) == (1, [None])


def test_only_redirects_that_leave_are_marked_no_store(make, api, other):
    fresh = "Cache-Control: max-age=60"
    url = api.serve(redirect(api.serve(redirect(other.url, fresh)), fresh))
    with make("httpx-sync-stock", []) as client:
        marks = [response.headers["Cache-Control"] for response in client.get(url).history]
    assert marks == ["max-age=60", "no-store"]


def test_a_request_sent_again_from_a_cache_gets_new_budgets(make, api):
    with make("httpx-sync-stock", [CachesRedirects], budget_bytes=len(BODY)) as client:
        request = client.build_request("GET", api.serve(redirect("/")))
        assert [client.send(request).content for _ in range(3)] == [BODY] * 3


def test_threads_share_one_request(origins, api, other):
    settings = origins.settings(budget_bytes=len(BODY))
    with (
        safefetch.Client(**settings, headers=KEY, follow_redirects=True) as client,
        ThreadPoolExecutor(8) as pool,
    ):
        request = client.build_request("GET", api.serve(redirect(other.url)))
        assert set(pool.map(lambda _: client.send(request).content, range(200))) == {BODY}
    assert (keys(api), keys(other)) == (["k"] * 200, [None] * 200)


@pytest.mark.anyio
@pytest.mark.parametrize("family", FAMILIES)
async def test_one_request_is_sent_again_while_a_hook_holds_its_redirect(
    origins, api, other, family
):
    async def hold(response):
        if response.is_redirect and not again:
            again.append(asyncio.create_task(client.send(request)))
            while len(api.requests) < 2:
                await asyncio.sleep(0.001)

    again = []
    options = {"headers": KEY, "follow_redirects": True, "event_hooks": {"response": [hold]}}
    async with FAMILIES[family][1].AsyncClient(**origins.settings(), **options) as client:
        request = client.build_request("GET", api.serve(0.05, redirect(other.url)))
        await client.send(request)
        await again[0]
    assert (keys(api), keys(other)) == (["k", "k"], [None, None])


def test_an_auth_flow_may_call_another_origin_after_a_redirect(origins, api, other):
    class LogsIn(httpx.Auth):
        def auth_flow(self, request):
            yield request
            yield httpx.Request("POST", other.url, headers=KEY, content=b"password")

    with safefetch.Client(**origins.settings(), auth=LogsIn()) as client:
        client.get(api.serve(redirect(other.url)))
    assert (keys(other), other.requests[0].body) == (["k"], b"password")


@pytest.mark.parametrize("follows", [True, False])
def test_long_redirects_are_not_kept_in_memory(make, api, follows):
    long_page = api.serve(reply(), path="/" + "a" * 30_000)
    url = api.serve(redirect(long_page))
    with make("httpx-sync-stock", []) as client:
        client.get(url)
        tracemalloc.start()
        try:
            for _ in range(40):
                client.get(url, follow_redirects=follows)
            api.requests.clear()
            gc.collect()
            assert tracemalloc.get_traced_memory()[0] < 600_000
        finally:
            tracemalloc.stop()


def test_an_old_redirect_does_not_time_out_a_new_request(origins, api, other):
    transport = safefetch.SafeTransport(**origins.settings(budget_seconds=0.5))
    transport.handle_request(httpx.Request("GET", api.serve(redirect(other.url)))).close()
    time.sleep(0.5)
    assert transport.handle_request(httpx.Request("GET", other.url)).read() == BODY


@pytest.mark.parametrize("kind", [safefetch.Client, safefetch.AsyncClient])
def test_wrap_transport_must_return_a_transport(kind):
    with pytest.raises(TypeError, match="must return a transport"):
        kind(wrap_transport=lambda transport: None)


def test_a_wrapper_is_entered_and_closed_and_a_refusal_is_reported_once(origins, api):
    class Notes(httpx.BaseTransport):
        def __init__(self, inner):
            self.handle_request = inner.handle_request

        def __enter__(self):
            events.append("entered")

        def close(self):
            events.append("closed")

    events = []
    settings = origins.settings(on_decision=lambda decision: events.append(decision.reason))
    with safefetch.Client(**settings, wrap_transport=Notes) as client, refused("unsafe_request"):
        client.get(api.url, headers={"Upgrade": "websocket"})
    assert events == ["entered", "unsafe_request", "closed"]
