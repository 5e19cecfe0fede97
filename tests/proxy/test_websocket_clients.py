"""Real clients that use a tunnel, or an upgrade, for `ws://` and `http://`."""

import asyncio
import os
import shutil
import subprocess

import aiohttp
import pytest
from aiohttp import web

from safefetch.proxy import local_proxy


async def echo(request):
    socket = web.WebSocketResponse()
    await socket.prepare(request)
    async for message in socket:
        await socket.send_str(message.data)
    return socket


async def by_aiohttp(url, proxy):
    async with aiohttp.ClientSession() as session, session.ws_connect(url, proxy=proxy) as socket:
        await socket.send_str("hello")
        return await socket.receive_str()


async def by_websockets(url, proxy):
    async with pytest.importorskip("websockets").connect(url, proxy=proxy) as socket:
        await socket.send("hello")
        return await socket.recv()


@pytest.mark.parametrize("talk", [by_aiohttp, by_websockets])
def test_ws_reaches_an_allowed_host(origins, raw, talk):
    async def main(proxy):
        app = web.Application()
        app.router.add_get("/", echo)
        await (runner := web.AppRunner(app)).setup()
        await web.SockSite(runner, raw.listener).start()
        try:
            return await talk(f"ws://{raw.name}:{raw.port}/", proxy.url)
        finally:
            await runner.cleanup()

    with local_proxy(origins.policy(allow_hosts=[raw.name]), resolver=origins.resolve) as proxy:
        assert asyncio.run(main(proxy)) == "hello"


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_http_through_a_tunnel(origins, site):
    def status(*flags):
        command = ["curl", "-qsp", "-o", os.devnull, "-w%{http_code}", *flags, site.url]
        return subprocess.check_output(command, env=os.environ | proxy.env, text=True)

    with local_proxy(origins.policy(allow_hosts=[site.name]), resolver=origins.resolve) as proxy:
        assert [status(), status("-HHost: other.test")] == ["200", "403"]
    assert len(site.requests) == 1
