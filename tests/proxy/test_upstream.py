"""The proxy behind another proxy."""

import asyncio
import contextlib
import random

import httpx
import pytest

from safefetch.proxy import Access, Client
from tests.proxy.rig import eventually, read_all, request
from tests.support.origin import head, reply, server_context


def behind_tls(parent):
    """The port of a TLS front for `parent`."""

    async def copy(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(65536):
                writer.write(data)
                await writer.drain()

    async def serve(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", parent.port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    front = parent.submit(asyncio.start_server(serve, "127.0.0.1", ssl=server_context())).result()
    parent.cleanup.callback(parent.call, front.close)
    return front.sockets[0].getsockname()[1]


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("resolves", [False, True])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_through_an_upstream(start, origins, scheme, resolves, tls):
    site, internal = origins.start(tls=tls), origins.internal(tls=tls)
    parent = start(Access(clients=[Client("child", "secret", origins.policy())]))
    port = behind_tls(parent) if scheme == "https" else parent.port
    upstream = httpx.Proxy(f"{scheme}://child:secret@127.0.0.1:{port}", ssl_context=origins.verify)
    child = start(Access(origins.policy(), proxy=upstream, proxy_resolves=resolves))
    body, url = random.Random(0).randbytes(1_000_000), site.serve(lambda seen: reply(seen.body))
    with httpx.Client(proxy=child.url, verify=origins.verify, timeout=20) as client:
        assert [client.post(url, content=body).content == body for _ in range(2)] == [True, True]
    assert parent.log[0]["host"] == (site.name if resolves else origins.PUBLIC)
    assert not [name for name in site.requests[0].headers if name.startswith("proxy")]
    target = f"{internal.name}:{internal.port}" if tls else internal.url
    assert child.ask(target, method="CONNECT" if tls else "GET").fault == (403, "private_address")
    assert internal.connections == 0
    eventually(lambda: parent.connections == 0)


@pytest.mark.parametrize("resolves", [False, True])
def test_the_upstreams_407_is_not_passed_on(start, origins, site, resolves):
    parent = start(Access(clients=[Client("child", "secret")]))
    child = start(Access(origins.policy(), proxy=parent.url, proxy_resolves=resolves))
    assert child.ask(site.url).fault == (502, "destination_unavailable")


@pytest.mark.parametrize(("port", "passed"), [(":22", b"SSH-2.0\r\nmore"), ("", b"")])
def test_a_banner_that_comes_with_the_upstreams_200(start, origins, raw, port, passed):
    policy = origins.policy(allow_hosts=[f"git.test{port}"], allow_ports=[22])
    parent = f"http://{origins.PUBLIC}:{raw.port}"
    child = start(Access(policy, proxy=parent, proxy_resolves=True))
    sock = child.connect()
    sock.sendall(request("git.test:22", method="CONNECT"))
    with raw.accept_request() as server:
        server.sendall(head() + b"SSH-2.0\r\n")
        assert sock.reply("CONNECT").status == 200
        if passed:
            server.sendall(b"more")
    assert read_all(sock) == passed
    assert child.decisions[-1].reason == ("allowed" if passed else "tunnel_server_name")
