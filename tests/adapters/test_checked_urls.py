"""A URL that passes `check_url` is one that every client of ours can fetch."""

import asyncio
from functools import partial
from typing import Annotated

import pytest
from pydantic import TypeAdapter

import safefetch
import safefetch.aiohttp
import safefetch.httpx2
import safefetch.requests
from safefetch.pydantic import SafeUrl


def get(make_client, url, settings):
    with make_client(**settings) as client:
        return client.get(url).status_code


def get_async(make_client, url, settings):
    async def fetch():
        async with make_client(**settings) as client:
            return (await client.get(url)).status_code

    return asyncio.run(fetch())


def get_with_aiohttp(url, settings):
    async def fetch():
        async with (
            safefetch.aiohttp.ClientSession(**settings) as session,
            session.get(url) as reply,
        ):
            return reply.status

    return asyncio.run(fetch())


CLIENTS = {
    "safe_fetch": lambda url, settings: safefetch.safe_fetch(url, **settings).status_code,
    "Client": partial(get, safefetch.Client),
    "AsyncClient": partial(get_async, safefetch.AsyncClient),
    "httpx2": partial(get, safefetch.httpx2.Client),
    "requests": partial(get, safefetch.requests.Session),
    "aiohttp": get_with_aiohttp,
}
TYPED = [
    " http://a.test:PORT/x\n",
    "\x00http://a.\ttest:PORT/x\r\ny",
    "HTTP:A.Test.:PORT",
    "http:\\\\a.test:PORT\\x",
    "http://a.test:PORT\\@b.test/",
    "http://Faß.test:PORT/é?é=%zz#é",
    "http://💩.test:PORT/",
    "http://xn--ls8h.test:PORT/",
    "http://my_host.-a-.test:PORT/",
    "http://%61。test:0PORT/",
    "http://0x7f.1:PORT/",
    "http://127.000.000.001.:PORT/",
    "http://[::ffff:127.0.0.1]:PORT/",
    "http://me:p@ss[%zz]é@a.test:PORT/",
    "http://a.test:PORT/\x7f?\x7f",
    "http://-x.ß.test:PORT/",
    "http://ab--c.xn--zca:PORT/",
    "http://me:пароль@a.test:PORT/",
    "http://a.test:PORT//a b/[|^]/%/?{`\\}",
]


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("stored", [False, True], ids=["as typed", "as SafeUrl stores it"])
def test_every_client_fetches_what_the_check_passed(origins, client, stored):
    server, policy = origins.start(), origins.policy()
    settings = {"policy": policy, "resolver": lambda _: [server.address]}
    field = TypeAdapter(Annotated[str, SafeUrl(policy)])
    failures = {}
    for typed in TYPED:
        url = typed.replace("PORT", str(server.port))
        assert safefetch.check_url(url, **settings).port == server.port
        try:
            assert CLIENTS[client](field.validate_python(url) if stored else url, settings) == 200
        except Exception as error:
            failures[typed] = error
    assert not failures, list(failures.items())
