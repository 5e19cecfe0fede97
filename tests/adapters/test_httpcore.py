"""The public backends under stock httpcore pools."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import h2.config
import h2.connection
import h2.events
import httpcore
import pytest

from safefetch.errors import Phase, phase_of
from safefetch.httpcore import AsyncSafeBackend, SafeBackend
from tests.support.origin import BODY, reply, server_context
from tests.support.refusals import refused


def blocking(urls, settings, pool_options, **request):
    backend = SafeBackend(**settings)
    with (
        httpcore.ConnectionPool(network_backend=backend, **pool_options) as pool,
        ThreadPoolExecutor(1) as threads,  # httpcore's own HTTP/2 is not safe between threads
    ):
        return list(threads.map(partial(pool.request, "GET", **request), urls))


def on_loop(library, urls, settings, pool_options, **request):
    responses = {}

    async def main():
        backend = AsyncSafeBackend(**settings)
        async with httpcore.AsyncConnectionPool(network_backend=backend, **pool_options) as pool:

            async def get(url):
                responses[url] = await pool.request("GET", url, **request)

            await get(urls[0])
            async with anyio.create_task_group() as group:
                for url in urls[1:]:
                    group.start_soon(get, url)

    anyio.run(main, backend=library)
    return [responses[url] for url in urls]


@pytest.fixture(params=[blocking, partial(on_loop, "asyncio"), partial(on_loop, "trio")])
def get(request, origins):
    def call(*urls, pool=(), extensions=None, **more):
        settings = origins.settings(**more)
        options = {"ssl_context": settings.pop("verify"), **dict(pool)}
        return request.param(urls, settings, options, extensions=extensions)

    return call


@pytest.fixture
def http2_url(origins):
    """A server that answers each stream with its path, 2,000 times over."""
    (context := server_context()).set_alpn_protocols(["h2"])
    listener = origins.enter_context(socket.create_server((origins.PUBLIC, 0)))
    origins.dns["two.site.test"] = [origins.PUBLIC]

    def serve():
        with (
            contextlib.suppress(OSError),
            context.wrap_socket(listener.accept()[0], server_side=True) as peer,
        ):
            server = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
            server.initiate_connection()
            while data := peer.recv(65536):
                for event in server.receive_data(data):
                    if isinstance(event, h2.events.RequestReceived):
                        server.send_headers(event.stream_id, [(":status", "200")])
                        body = dict(event.headers)[b":path"] * 2000
                        server.send_data(event.stream_id, body, end_stream=True)
                peer.sendall(server.data_to_send())

    threading.Thread(target=serve, daemon=True).start()
    return f"https://two.site.test:{listener.getsockname()[1]}"


def test_each_host_and_port_is_honoured(get, origins):
    one, two = origins.start("one", tls=True), origins.start("two")
    large, decisions = bytes(range(256)) * 4000, []
    responses = get(one.serve(reply(large)), two.url, on_decision=decisions.append)
    assert [response.content for response in responses] == [large, BODY]
    assert (one.requests[0].sni, origins.lookups) == (one.name, [one.name, two.name])
    assert [(each.host, each.port) for each in decisions] == [(o.name, o.port) for o in (one, two)]


def test_http2_streams_share_one_judged_connection(get, origins, http2_url):
    paths = [f"/{number}" for number in range(40)]
    responses = get(*(http2_url + path for path in paths), pool={"http2": True})
    assert [response.content for response in responses] == [path.encode() * 2000 for path in paths]
    assert {response.extensions["http_version"] for response in responses} == {b"HTTP/2"}
    assert origins.lookups == ["two.site.test"]


def test_an_internal_host_is_refused_and_never_retried(get, origins):
    internal = origins.internal()
    for host in (internal.name, internal.address, "0x7f.2", "[::ffff:127.0.0.2]"):
        with refused("private_address"):
            get(f"http://{host}:{internal.port}", pool={"retries": 3})
    assert (internal.connections, origins.lookups) == (0, [internal.name])


def test_what_only_the_stream_can_see(get, origins):
    plain, secure = origins.start("plain"), origins.start(tls=True)
    for origin, scheme in ((plain, "https"), (secure, "http")):
        with refused("scheme_not_allowed"):
            get(origin.url, policy=origins.policy(allow_schemes=[scheme]))
    with refused("unsafe_request"):
        get(secure.url, extensions={"sni_hostname": "other.site.test"})
    with refused("scheme_not_allowed", "Unix socket"):
        get(plain.url, pool={"uds": "/nowhere"})
    assert plain.requests == secure.requests == []


def test_failures_are_httpcores_own(get, origins):
    www = origins.start()
    with pytest.raises(httpcore.ConnectError, match="no address") as caught:
        get("http://none.site.test", pool={"retries": 1})
    assert (phase_of(caught.value), len(origins.lookups)) == (Phase.LOOKUP, 2)
    with pytest.raises(httpcore.ReadTimeout):
        get(www.serve(9), extensions={"timeout": {"read": 0.05}})


def test_the_pools_socket_settings_apply(get, origins):
    (response,) = get(origins.start().url, pool={"local_address": "127.0.0.1"})
    assert response.content == BODY
    with pytest.raises(httpcore.ConnectError):  # it cannot be bound to an IPv4 socket
        get(origins.start().url, pool={"local_address": "::1"})
