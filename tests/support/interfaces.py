"""Every client interface behind one blocking call, so that one table can test them all."""

import asyncio
from functools import partial
from io import BytesIO
from types import SimpleNamespace

import aiohttp
import httpx
import httpx2
import requests
import trio

import safefetch
import safefetch.aiohttp
import safefetch.httpx2
import safefetch.requests


def run_asyncio(function):
    return asyncio.run(function())


def run_uvloop(function):
    import uvloop  # not on Windows

    return uvloop.run(function())


def function(url, settings, **request):
    return safefetch.safe_fetch(url, **settings, **request)


def async_function(run, url, settings, **request):
    return run(partial(safefetch.safe_fetch_async, url, **settings, **request))


def stream(url, settings, **request):
    with safefetch.Fetcher(**settings) as fetcher, fetcher.stream(url, **request) as response:
        response.read()
    return response


def async_stream(run, url, settings, **request):
    async def fetch():
        async with (
            safefetch.AsyncFetcher(**settings) as fetcher,
            fetcher.stream(url, **request) as response,
        ):
            await response.aread()
        return response

    return run(fetch)


def transport(family, module, url, settings, method="GET", **request):
    with family.Client(transport=module.SafeTransport(**settings), follow_redirects=True) as client:
        return client.request(method, url, **request)


def async_transport(family, module, run, url, settings, method="GET", **request):
    async def fetch():
        guard = module.AsyncSafeTransport(**settings)
        async with family.AsyncClient(transport=guard, follow_redirects=True) as client:
            return await client.request(method, url, **request)

    return run(fetch)


def requests_session(url, settings, method="GET", headers=None, content=None):
    with safefetch.requests.Session(**settings) as session:
        response = session.request(method, url, headers=headers, data=content)
    response.extensions = {name: vars(response)[name] for name in ("address", "stripped_headers")}
    return response


def aiohttp_session(url, settings, method="GET", headers=None, content=None):
    async def fetch():
        data = content and aiohttp.BytesIOPayload(BytesIO(content))
        async with (
            safefetch.aiohttp.ClientSession(**settings) as session,
            session.request(method, url, headers=headers, data=data) as response,
        ):
            return SimpleNamespace(
                content=await response.read(),
                text=await response.text(errors="replace"),
                history=response.history,
                raise_for_status=response.raise_for_status,
                extensions=vars(response),
            )

    return run_asyncio(fetch)


# Another library's errors, under the names that httpx gives them.
REQUESTS_ERRORS = SimpleNamespace(
    TransportError=requests.ConnectionError,
    TimeoutException=requests.Timeout,
    ConnectError=requests.ConnectionError,
    RemoteProtocolError=(requests.ConnectionError, requests.exceptions.ChunkedEncodingError),
    LocalProtocolError=requests.exceptions.InvalidHeader,
    DecodingError=requests.exceptions.ContentDecodingError,
)
AIOHTTP_ERRORS = SimpleNamespace(
    TransportError=aiohttp.ClientConnectionError,
    TimeoutException=aiohttp.ServerTimeoutError,
    ConnectError=aiohttp.ClientConnectorError,
    RemoteProtocolError=(
        aiohttp.ClientResponseError,
        aiohttp.ClientPayloadError,
        aiohttp.ServerDisconnectedError,
    ),
    LocalProtocolError=ValueError,
    DecodingError=aiohttp.ClientPayloadError,
)

FETCHES = {
    "safe_fetch": function,
    "asyncio": partial(async_function, run_asyncio),
    "uvloop": partial(async_function, run_uvloop),
    "trio": partial(async_function, trio.run),
    "stream": stream,
    "trio-stream": partial(async_stream, trio.run),
}
TRANSPORTS = {
    "transport": partial(transport, httpx, safefetch),
    "async-transport": partial(async_transport, httpx, safefetch, run_asyncio),
    "httpx2": partial(transport, httpx2, safefetch.httpx2),
    "trio-httpx2": partial(async_transport, httpx2, safefetch.httpx2, trio.run),
}
# Clients that are not httpx: how to call each, and its errors.
OTHER_CLIENTS = {
    "requests": (requests_session, REQUESTS_ERRORS),
    "aiohttp": (aiohttp_session, AIOHTTP_ERRORS),
}


class Interface:
    def __init__(self, name, origins):
        self.name, self.origins = name, origins
        if name in OTHER_CLIENTS:
            self.call, self.family = OTHER_CLIENTS[name]
        else:
            self.call = {**FETCHES, **TRANSPORTS}[name]
            self.family = httpx2 if "httpx2" in name else httpx

    def __call__(self, url, *, method="GET", headers=None, content=None, **settings):
        request = {"method": method, "headers": headers, "content": content}
        return self.call(url, self.origins.settings(**settings), **request)
