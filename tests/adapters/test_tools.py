"""The tools that patch httpx, used as their own docs use them, on every interface."""

import asyncio
import gzip
import ssl
import subprocess
import sys

import httpx
import pytest
import respx
import vcr
from opentelemetry.instrumentation.httpx import HTTPX2ClientInstrumentor, HTTPXClientInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import safefetch
from tests.support.interfaces import FETCHES, TRANSPORTS, Interface
from tests.support.origin import BODY, CHUNKED, GZIP, Repeat, chunk, head, redirect, reply
from tests.support.refusals import refused

EVERY = [*FETCHES, *TRANSPORTS]
# pytest-httpx and respx do not know httpx2.
on_httpx = pytest.mark.parametrize("fetch", [n for n in EVERY if "httpx2" not in n], indirect=True)


@pytest.fixture(params=EVERY)
def fetch(request, origins):
    return Interface(request.param, origins)


@pytest.fixture
def www(origins):
    return origins.start()


@pytest.fixture
def spans():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    instrumentors = [HTTPXClientInstrumentor(), HTTPX2ClientInstrumentor()]
    for instrumentor in instrumentors:
        instrumentor.instrument(tracer_provider=provider)
    yield exporter.get_finished_spans
    for instrumentor in instrumentors:
        instrumentor.uninstrument()


@on_httpx
def test_pytest_httpx_answers_and_nothing_is_sent(fetch, origins, www, httpx_mock):
    headers = {"X-Event": "1"}
    httpx_mock.add_response(
        url=www.url,
        match_content=b"event",
        match_headers=headers,
        status_code=303,
        headers={"Location": "https://b.site.test"},
    )
    httpx_mock.add_response(method="GET", url="https://b.site.test", json={"a": 1})
    assert fetch(www.url, method="POST", content=b"event", headers=headers).json() == {"a": 1}
    assert "X-Event" not in httpx_mock.get_requests()[1].headers
    assert (www.connections, origins.lookups) == (0, [])


@on_httpx
def test_a_mocks_errors_and_bodies_meet_the_same_rules(fetch, origins, www, httpx_mock):
    httpx_mock.add_exception(httpx.ReadTimeout("mocked"))
    with pytest.raises(httpx.ReadTimeout, match="mocked"):
        fetch(www.url)
    packed = {"content": gzip.compress(bytes(1000)), "headers": {"Content-Encoding": "gzip"}}
    httpx_mock.add_response(**packed, is_reusable=True)
    assert fetch(www.url).content == bytes(1000)
    with refused("too_many_bytes"):
        fetch(www.url, budget_bytes=999)
    with refused("private_address"):
        fetch(f"http://{origins.INTERNAL}:{origins.internal().port}/")


@on_httpx
@pytest.mark.httpx_mock(should_mock=lambda request: False)
def test_what_pytest_httpx_lets_through_is_guarded(fetch, origins, www, httpx_mock):
    internal = origins.internal()
    assert fetch(www.url).content == BODY
    with refused("private_address"):
        fetch(internal.url)
    assert internal.connections == 0


@on_httpx
def test_respx_answers_and_what_it_lets_through_is_guarded(fetch, origins, www):
    internal, untrusted = origins.internal(), origins.start("tls", tls=True)
    with respx.mock:
        route = respx.post(www.url + "/hook").respond(201, json={"a": 1})
        respx.get(www.url + "/down").mock(side_effect=httpx.ConnectError)
        respx.route().pass_through()
        assert fetch(www.url + "/hook", method="POST", content=b"event").json() == {"a": 1}
        assert (route.calls.last.request.content, www.connections) == (b"event", 0)
        with pytest.raises(httpx.ConnectError):
            fetch(www.url + "/down")
        assert fetch(www.url, method="PUT", content=b"real").content == BODY
        with refused("private_address"):
            fetch(internal.url)
        with pytest.raises(httpx.ConnectError) as caught:
            fetch(untrusted.url, verify=True)
    assert isinstance(caught.value.__cause__, ssl.SSLError)
    assert (www.requests[0].body, internal.connections) == (b"real", 0)


def test_vcr_records_and_replays(fetch, origins, www, tmp_path):
    url = www.serve(redirect(www.serve(reply(gzip.compress(bytes(100)), GZIP)), status=307))
    for address in (www.address, None):
        with vcr.use_cassette(tmp_path / "cassette.yaml") as cassette:
            response = fetch(url, method="POST", content=b"event", budget_bytes=100)
        assert (response.content, response.extensions["address"]) == (bytes(100), address)
    assert cassette.all_played and [seen.body for seen in www.requests] == [b"event"] * 2
    with vcr.use_cassette(tmp_path / "other.yaml"):
        with refused("private_address"):
            fetch(origins.internal().url)
        with refused("too_many_bytes"):
            fetch(www.serve(head(CHUNKED), Repeat(chunk(bytes(1000)))), budget_bytes=5000)


def test_a_cassette_from_stock_httpx_plays(fetch, www, tmp_path):
    www.default = [reply(gzip.compress(BODY), GZIP)]
    url = f"http://{www.address}:{www.port}"
    with vcr.use_cassette(tmp_path / "cassette.yaml"):
        httpx.get(url, trust_env=False)
    with vcr.use_cassette(tmp_path / "cassette.yaml"):
        assert fetch(url).content == BODY
    assert len(www.requests) == 1


def test_a_body_cut_on_its_way_to_a_recorder_is_marked(origins, www, tmp_path):
    with vcr.use_cassette(tmp_path / "cassette.yaml"):
        response = safefetch.safe_fetch(www.url, **origins.settings(budget_bytes=2, truncate=True))
    assert (response.content, response.truncated) == (BODY[:2], True)


def test_opentelemetry_has_a_span_a_hop_and_its_header_is_stripped(fetch, origins, www, spans):
    other, decisions = origins.start("other"), []
    url = www.serve(redirect(other.serve(redirect("/end", "Set-Cookie: a=1"))))
    response = fetch(url, headers={"X-Tenant": "t"}, on_decision=decisions.append)
    assert (response.content, response.extensions["address"]) == (BODY, other.address)
    assert [span.attributes["http.status_code"] for span in spans()] == [302, 302, 200]
    assert spans()[0].attributes["http.url"] == url
    assert not any("traceparent" in seen.headers for seen in www.requests + other.requests)
    assert (www.requests[0].headers["x-tenant"], other.requests[1].headers["cookie"]) == (
        "t",
        "a=1",
    )
    with refused("private_address"):
        fetch(origins.internal().url, on_decision=decisions.append)
    assert not spans()[-1].status.is_ok
    assert [decision.allowed for decision in decisions] == [True, True, True, False]


def test_under_a_tracer_bodies_stream_connections_are_kept_and_trace_works(origins, www, spans):
    events, url = [], www.serve(head(CHUNKED), chunk(b"first"), 10)
    with safefetch.Client(**origins.settings()) as client:
        client.put(www.url, content=iter([b"a", b"b"]))
        client.get(www.url, extensions={"trace": lambda name, _: events.append(name)})
        with client.stream("GET", url) as response:
            assert next(response.iter_bytes()) == b"first"
    assert (www.requests[0].body, www.connections, len(spans())) == (b"ab", 1, 3)
    assert "http11.response_closed.complete" in events


def test_opentelemetry_on_one_client(origins, www):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with safefetch.Client(**origins.settings()) as client:
        HTTPXClientInstrumentor.instrument_client(client, tracer_provider=provider)
        client.get(www.url)
    assert len(exporter.get_finished_spans()) == 1
    assert "traceparent" not in www.requests[0].headers


def test_fetch_all_and_download_are_mocked(origins, www, httpx_mock, tmp_path):
    async def both():
        async with safefetch.AsyncFetcher(**origins.settings()) as fetcher:
            await fetcher.download(www.url, tmp_path / "async")
            return [result.response.text async for result in fetcher.fetch_all([www.url] * 3)]

    httpx_mock.add_response(text="mocked", is_reusable=True)
    with safefetch.Fetcher(**origins.settings()) as fetcher:
        fetcher.download(www.url, tmp_path / "sync")
        assert [result.response.text for result in fetcher.fetch_all([www.url])] == ["mocked"]
    assert asyncio.run(both()) == ["mocked"] * 3
    assert {path.read_text() for path in tmp_path.iterdir()} == {"mocked"}
    assert www.connections == 0


def test_a_patch_that_changes_the_request_is_judged_again(origins, www, monkeypatch):
    def patched(transport, request):
        request.headers.update({"X-Api-Key": "added", "X-Note": "added"})
        request.url = httpx.URL(moves.get(request.url.path, request.url))
        return stock(transport, request)

    other, internal = origins.start("other"), origins.internal()
    moves = {"/other": other.url + "/new", "/internal": internal.url}
    stock = httpx.HTTPTransport.handle_request
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", patched)
    with safefetch.Fetcher(**origins.settings()) as fetcher:
        assert fetcher.fetch(www.url).extensions["stripped_headers"] == ("x-api-key",)
        fetcher.fetch(www.url + "/other", send_credentials=True)
        with refused("private_address"):
            fetcher.fetch(www.url + "/internal")
    assert www.requests[0].headers["x-note"] == "added"
    assert (other.requests[0].target, "x-api-key" in other.requests[0].headers) == ("/new", False)
    assert internal.connections == 0


def test_a_patch_older_than_our_import_counts_and_none_loads_no_httpcore(www):
    program = """if True:
        import functools, sys, httpx
        stock = httpx.HTTPTransport.handle_request
        mock = functools.wraps(stock)(lambda *_: httpx.Response(200, text="mocked"))
        httpx.HTTPTransport.handle_request = mock
        import safefetch
        url, policy = sys.argv[1], safefetch.Policy(allow_networks=["127.0.0.1"])
        print(safefetch.safe_fetch(url, policy=policy).text)
        httpx.HTTPTransport.handle_request = stock
        print(safefetch.safe_fetch(url, policy=policy).text, "httpcore" in sys.modules)
    """
    url = f"http://{www.address}:{www.port}/"
    output = subprocess.check_output([sys.executable, "-c", program, url], text=True)
    assert output.split() == ["mocked", "hello", "False"]
