"""Transports that stand between a client and ours, and one blocking face for every client."""

import asyncio
import contextlib
import inspect
from concurrent.futures import ThreadPoolExecutor

import httpx
import httpx2

import safefetch
import safefetch.httpx2
from safefetch.net.runtimes import run_blocking

FAMILIES = {"httpx": (httpx, safefetch), "httpx2": (httpx2, safefetch.httpx2)}


class Wrapper(httpx.BaseTransport, httpx.AsyncBaseTransport):
    """Passes a request on. Subclasses write `send` once, for sync and async."""

    def __init__(self, family, inner):
        self.family, self.inner = family, inner

    def handle_request(self, request):
        return run_blocking(self.send(request))

    async def handle_async_request(self, request):
        return await self.send(request)

    async def send(self, request):
        if hasattr(self.inner, "handle_request") and not self.is_async:
            return self.inner.handle_request(request)
        return await self.inner.handle_async_request(request)

    @property
    def is_async(self):
        if isinstance(self.inner, Wrapper):
            return self.inner.is_async
        return hasattr(self.inner, "handle_async_request")

    def close(self):
        self.inner.close()

    async def aclose(self):
        await self.inner.aclose()


class Copies(Wrapper):
    async def send(self, r):
        options = {"headers": r.headers, "stream": r.stream, "extensions": r.extensions}
        return await super().send(self.family.Request(r.method, r.url, **options))


class Rebuilds(Wrapper):
    """Keeps nothing of the request or the response but what would be on the wire."""

    async def send(self, r):
        request = self.family.Request(r.method, str(r.url), headers=r.headers, content=r.read())
        got = await super().send(request)
        return self.family.Response(got.status_code, headers=got.headers, stream=got.stream)


class AddsAQuery(Wrapper):
    async def send(self, r):
        url = r.url.copy_add_param("via", "wrapper")
        return await super().send(self.family.Request(r.method, url, headers=r.headers))


class Elsewhere(Wrapper):
    """Sends from another thread or task, as a timeout or a hedge does."""

    async def send(self, request):
        if self.is_async:
            return await asyncio.create_task(super().send(request))
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(self.inner.handle_request, request).result()


class Retries(Wrapper):
    async def send(self, request):
        response = await super().send(request)
        if response.status_code != 503:
            return response
        await response.aclose() if self.is_async else response.close()
        return await super().send(request)


class CachesRedirects(Wrapper):
    heeds_no_store = True

    def __init__(self, family, inner):
        super().__init__(family, inner)
        self.kept = {}

    async def send(self, request):
        if location := self.kept.get(request.url):
            return self.family.Response(302, headers={"Location": location})
        response = await super().send(request)
        may_store = not self.heeds_no_store or response.headers.get("Cache-Control") != "no-store"
        if response.status_code == 302 and may_store:
            self.kept[request.url] = response.headers["Location"]
        return response


class CachesEveryRedirect(CachesRedirects):
    heeds_no_store = False


class HasItsOwnClient(Wrapper):
    async def send(self, r):
        kind = self.family.AsyncClient if self.is_async else self.family.Client
        sent = kind(transport=self.inner).request(r.method, r.url, headers=r.headers)
        got = await sent if self.is_async else sent
        return self.family.Response(got.status_code, headers=got.headers, content=got.content)


class Blocking:
    """A sync or async client, called in the same way."""

    def __init__(self, client, runner):
        self.client, self.runner = client, runner

    def __getattr__(self, name):
        def call(*arguments, **options):
            result = getattr(self.client, name)(*arguments, **options)
            return self.runner.run(result) if inspect.iscoroutine(result) else result

        return call


@contextlib.contextmanager
def wrapped_client(kind, wrappers, settings, **options):
    """`kind` is such as "httpx2-async-ours". The first wrapper is next to the client."""
    name, mode, whose = kind.split("-")
    family, ours = FAMILIES[name]
    prefix = "Async" if mode == "async" else ""

    def wrap(transport):
        for wrapper in reversed(wrappers):
            transport = wrapper(family, transport)
        return transport

    if whose == "ours":
        client = getattr(ours, prefix + "Client")(wrap_transport=wrap, **settings, **options)
    else:
        transport = wrap(getattr(ours, prefix + "SafeTransport")(**settings))
        client = getattr(family, prefix + "Client")(transport=transport, **options)
    with asyncio.Runner() as runner:
        blocking = Blocking(client, runner)
        try:
            yield blocking
        finally:
            blocking.aclose() if prefix else blocking.close()
