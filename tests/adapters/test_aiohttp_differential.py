"""On ordinary calls, the guarded session sends and returns what a stock one does."""

import asyncio
import gzip
import hashlib
import io
import random
import ssl
import zlib

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

import safefetch.aiohttp
from safefetch import Policy
from tests.support.origin import certificate, client_context, server_context

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:.*(auth|BasicAuth).*deprec")]

LINES = b"".join(
    b"line %d %s\n" % (n, random.Random(n).randbytes(20).hex().encode()) for n in range(20_000)
)
CODERS = {"identity": bytes, "gzip": gzip.compress, "deflate": zlib.compress}
CODED = {name: code(LINES) for name, code in CODERS.items()}


async def echo(request):
    body = hashlib.sha256(await request.read()).hexdigest()
    seen = [request.method, request.raw_path, list(request.headers.items()), body]
    return web.json_response(seen)


async def respond(request):
    """The status and headers that the query asks for."""
    headers = [pair for pair in request.query.items() if pair[0] != "status"]
    await request.read()
    status = int(request.query.get("status", 200))
    return web.Response(status=status, headers=headers, body=b"caf\xe9")


async def lines(request):
    coding = request.match_info["coding"]
    response = web.StreamResponse(headers={"Content-Encoding": coding})
    if "whole" in request.query:
        response.content_length = len(CODED[coding])
    await response.prepare(request)
    for start in range(0, len(CODED[coding]), 50_000):
        await response.write(CODED[coding][start : start + 50_000])
    return response


async def chunks(request):
    response = web.StreamResponse()
    await response.prepare(request)
    for piece in (b"one", b"two", b"three"):
        await asyncio.sleep(float(request.query.get("pause", 0.005)))
        await response.write(piece)
    return response


async def websocket(request):
    socket = web.WebSocketResponse(protocols=["chat"])
    await socket.prepare(request)
    async for message in socket:
        await socket.send_str(message.data[::-1])
    return socket


async def digest(request):
    if "Authorization" in request.headers:
        return web.Response(text=request.headers["Authorization"].split(",")[0])
    return web.Response(status=401, headers={"WWW-Authenticate": 'Digest realm="r", nonce="n"'})


@pytest.fixture(params=["http", "https"])
async def base(request):
    app = web.Application(client_max_size=10**8)
    for handler in (echo, respond, chunks, websocket, digest):
        app.router.add_route("*", f"/{handler.__name__}", handler)
    app.router.add_get("/lines/{coding}", lines)
    runner = web.AppRunner(app, shutdown_timeout=0.01, handler_cancellation=True)
    await runner.setup()
    context = server_context() if request.param == "https" else None
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
    yield f"{request.param}://localhost:{runner.addresses[0][1]}"
    await runner.cleanup()


async def same(scenario, **options):
    """What a scenario gives, or the kind of error it raises. Both sessions must agree."""
    context, results = client_context(), []
    policy = Policy(allow_networks=["127.0.0.1"])
    for session in (
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=context), **options),
        safefetch.aiohttp.ClientSession(policy=policy, verify=context, **options),
    ):
        async with session:
            try:
                results.append(await scenario(session))
            except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                results.append(type(error))
    assert results[0] == results[1]
    return results[1]


async def summary(call):
    async with call as response:
        headers = [pair for pair in response.raw_headers if pair[0] != b"Date"]
        history = [
            (each.status, each.url, each.headers.get("Location")) for each in response.history
        ]
        body = await response.read()
        return response.status, response.reason, response.url, headers, history, body


async def pieces():
    for _ in range(3):
        yield b"piece" * 10_000


def form():
    data = aiohttp.MultipartWriter("form-data", boundary="boundary")
    data.append(io.BytesIO(b"contents")).set_content_disposition("form-data", name="file")
    return data


CALLS = {
    "get": lambda: ("GET", "/echo?a=b%20c&d=é#part", {}),
    "params": lambda: ("GET", "/echo?a=1", {"params": [("b", "é &"), ("b", 2)]}),
    "headers": lambda: ("GET", "/echo", {"headers": [("X-A", "1"), ("X-A", "é"), ("Accept", "")]}),
    "bearer": lambda: ("GET", "/echo", {"headers": {"Authorization": "Bearer key"}}),
    "auth": lambda: ("GET", "/echo", {"auth": aiohttp.BasicAuth("me", "pw")}),
    "cookies": lambda: ("GET", "/echo", {"cookies": {"a": "b c"}}),
    "no automatic headers": lambda: ("GET", "/echo", {"skip_auto_headers": ["Accept-Encoding"]}),
    "head": lambda: ("HEAD", "/respond?Content-Encoding=gzip", {}),
    "json": lambda: ("POST", "/echo", {"json": {"a": [1, "é"]}}),
    "form": lambda: ("POST", "/echo", {"data": {"a": "b c"}}),
    "multipart": lambda: ("POST", "/echo", {"data": form()}),
    "no body": lambda: ("POST", "/echo", {}),
    "bytes": lambda: ("PUT", "/echo", {"data": LINES[:900_000]}),
    "a large file": lambda: ("PUT", "/echo", {"data": io.BytesIO(LINES * 8)}),
    "a stream": lambda: ("PATCH", "/echo", {"data": pieces()}),
    "compressed": lambda: ("POST", "/echo", {"data": b"a" * 999, "compress": "deflate"}),
    "expect 100": lambda: ("POST", "/echo", {"data": b"a", "expect100": True}),
    "204": lambda: ("DELETE", "/respond?status=204", {}),
    "304": lambda: ("GET", "/respond?status=304&Content-Encoding=gzip", {}),
    "404": lambda: ("GET", "/respond?status=404", {}),
    "302": lambda: ("POST", "/respond?status=302&Location=/echo%3Fa", {"data": b"a"}),
    "307": lambda: ("POST", "/respond?status=307&Location=/echo", {"json": 1}),
    "a cookie on the way": lambda: ("GET", "/respond?status=303&Location=/echo&Set-Cookie=a=1", {}),
    "unfollowed": lambda: ("GET", "/respond?status=301&Location=ftp:x", {"allow_redirects": False}),
    "no location": lambda: ("GET", "/respond?status=302", {}),
    "gzip": lambda: ("GET", "/lines/gzip", {}),
    "deflate": lambda: ("GET", "/lines/deflate?whole", {}),
    "left compressed": lambda: ("GET", "/lines/gzip", {"auto_decompress": False}),
    "a small buffer": lambda: ("GET", "/lines/identity", {"read_bufsize": 16}),
}  # fmt: skip


@pytest.mark.parametrize("name", CALLS)
async def test_calls(base, name):
    async def scenario(session):
        method, path, options = CALLS[name]()
        return await summary(session.request(method, base + path, **options))

    assert isinstance(await same(scenario), tuple)


async def test_session_defaults_and_urls(base):
    async def scenario(session):
        urls = ["/echo", URL("/echo?a=%2f", encoded=True), base.replace("//", "//me:pw@") + "/echo"]
        return [await summary(session.get(url)) for url in urls]

    options = {"headers": {"X-App": "1"}, "cookies": {"c": "d"}, "version": aiohttp.HttpVersion10}
    assert len(await same(scenario, base_url=base, **options)) == 3


async def joined(pieces):
    return b"".join([piece async for piece in pieces])


async def exactly(content):
    return (
        await content.readexactly(70_000) + await content.readuntil(b"99 ") + await content.read()
    )


async def until_the_end(content):
    body = b""
    while not content.at_eof():
        body += await content.readany()
    return body


async def without_waiting(content):
    body = b""
    while not content.at_eof():
        body += content.read_nowait()
        await asyncio.sleep(0)
    return body


READS = {
    "lines": joined,
    "chunked": lambda content: joined(content.iter_chunked(1000)),
    "any": lambda content: joined(content.iter_any()),
    "chunks": lambda content: joined(piece async for piece, _ in content.iter_chunks()),
    "exactly": exactly,
    "until the end": until_the_end,
    "without waiting": without_waiting,
}


@pytest.mark.parametrize("path", ["identity", "identity?whole", "gzip"])
async def test_each_way_to_read_a_stream(base, path):
    async def scenario(session):
        for name, read in READS.items():
            async with session.get(f"{base}/lines/{path}") as response:
                assert await read(response.content) == LINES, name
        return response.content.total_bytes, response.content.total_raw_bytes

    assert (await same(scenario))[0] == len(LINES)


async def test_chunk_boundaries(base):
    async def scenario(session):
        async with session.get(base + "/chunks") as response:
            marked = (piece + b"|" * ends async for piece, ends in response.content.iter_chunks())
            return await joined(marked)

    assert await same(scenario) == b"one|two|three|"


@pytest.mark.parametrize("charset", ["latin1", "windows-1251", "koi8-r", "utf-8", "nonsense"])
async def test_text(base, charset):
    async def scenario(session):
        params = {"Content-Type": f"text/plain; charset={charset}"}
        async with session.get(base + "/respond", params=params) as response:
            return await response.text(errors="replace"), response.get_encoding()

    assert (await same(scenario))[0].startswith("caf")


async def test_websockets(base):
    async def scenario(session):
        url = base.replace("http", "ws") + "/respond?status=302&Location=/websocket"
        replies = []
        for start in (url.partition("/respond")[0] + "/websocket", url.replace("ws", "http", 1)):
            async with session.ws_connect(start, protocols=["chat"], compress=15) as socket:
                await socket.send_str("abc" * 200_000)
                replies += [(await socket.receive_str())[:3], socket.protocol, socket.compress]
            replies.append(socket.close_code)
        return replies

    assert await same(scenario) == ["cba", "chat", 15, 1000] * 2


async def test_middlewares(base):
    async def scenario(session):
        middlewares = [aiohttp.DigestAuthMiddleware("me", "pw")]
        return (await summary(session.get(base + "/digest", middlewares=middlewares)))[-1]

    assert await same(scenario) == b'Digest username="me"'


async def test_traces_and_reuse(base):
    events, config = [], aiohttp.TraceConfig()
    for name in dir(config):
        if name.startswith("on_"):

            async def note(*_, name=name):
                events.append(name)

            getattr(config, name).append(note)

    async def scenario(session):
        events.clear()
        await summary(session.post(base + "/respond?status=302&Location=/echo", data=b"a"))
        await summary(session.get(base + "/lines/gzip"))
        await summary(session.get(base + "/echo", headers={"Connection": "close"}))
        await summary(session.get(base + "/echo"))
        return events[:]

    seen = await same(scenario, trace_configs=[config])
    assert (seen.count("on_connection_reuseconn"), seen.count("on_dns_cache_hit")) == (3, 1)


async def test_a_response_class_of_the_callers(base):
    class Mine(aiohttp.ClientResponse):
        pass

    async def scenario(session):
        async with session.get(base + "/echo") as response:
            return isinstance(response, Mine)

    assert await same(scenario, response_class=Mine)


BRIEF = aiohttp.ClientTimeout(sock_read=0.05)
FAULTS = {
    "a status": ("/respond?status=503", {"raise_for_status": True}, aiohttp.ClientResponseError),
    "max_redirects": ("/respond?status=302", {"max_redirects": 1}, aiohttp.TooManyRedirects),
    "total": ("/chunks?pause=9", {"timeout": aiohttp.ClientTimeout(total=0.05)}, TimeoutError),
    "sock_read": ("/chunks?pause=9", {"timeout": BRIEF}, aiohttp.SocketTimeoutError),
    "not gzip": ("/respond?Content-Encoding=gzip", {}, aiohttp.ClientPayloadError),
    "a line break": ("/echo", {"headers": {"X-A": "a\r\nb"}}, ValueError),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
async def test_errors(base, name):
    path, options, kind = FAULTS[name]
    assert await same(lambda session: summary(session.get(base + path, **options))) is kind


async def test_closing_a_response_wakes_its_reader(base):
    async def scenario(session):
        response = await session.get(base + "/chunks?pause=9")
        asyncio.get_running_loop().call_later(0.01, response.close)
        await response.read()

    assert await same(scenario) is aiohttp.ClientConnectionError


@pytest.mark.parametrize("base", ["https"], indirect=True)
async def test_tls_arguments(base):
    der = ssl.PEM_cert_to_DER_cert(certificate().cert_chain_pems[0].bytes().decode())
    for setting, outcome in [
        (False, 200),
        (client_context(), 200),
        (aiohttp.Fingerprint(hashlib.sha256(der).digest()), 200),
        (aiohttp.Fingerprint(bytes(32)), aiohttp.ServerFingerprintMismatch),
        (ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), aiohttp.ClientConnectorCertificateError),
    ]:

        async def scenario(session, setting=setting):
            return (await summary(session.get(base + "/echo", ssl=setting)))[0]

        assert await same(scenario) == outcome


async def test_connection_errors(origins):
    plain, stopped = origins.start(), origins.start()
    stopped.stop()
    for url, kind in [
        (f"http://127.0.0.1:{stopped.port}", aiohttp.ClientConnectorError),
        (f"https://127.0.0.1:{plain.port}", aiohttp.ClientConnectorError),
    ]:
        assert await same(lambda session, url=url: summary(session.get(url))) is kind
