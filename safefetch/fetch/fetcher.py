"""`safe_fetch` and `Fetcher`: thin sync and async drivers of a `Session`."""

from __future__ import annotations

from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Generator,
    Iterable,
    Iterator,
)
from contextlib import asynccontextmanager, contextmanager
from typing import Self, Unpack

from safefetch.client.pool import Pool
from safefetch.fetch.batch import DEFAULT_CONCURRENCY, DEFAULT_PER_HOST, Batch, FetchResult
from safefetch.fetch.download import FilePath, Progress
from safefetch.fetch.options import (
    FetcherOptions,
    FetchOptions,
    RequestOptions,
    RouteOptions,
    UrlLike,
    check_names,
)
from safefetch.fetch.response import AsyncBody, Response, SyncBody, streaming
from safefetch.fetch.session import Options, Session
from safefetch.net.runtime import BLOCKING, Runtime, current_async_runtime, run_blocking

_shared_pool = Pool()


def safe_fetch(url: UrlLike, **options: Unpack[FetchOptions]) -> Response:
    """Fetch an untrusted URL, following redirects, and return the response read and closed.

    Raises `Blocked` for a refusal, and httpx's own errors for network, TLS and decoding failures.
    Calls with the same settings share connections.
    """
    return run_blocking(_fetch_once(url, options, BLOCKING))


async def safe_fetch_async(url: UrlLike, **options: Unpack[FetchOptions]) -> Response:
    """`safe_fetch` for asyncio and trio."""
    return await _fetch_once(url, options, current_async_runtime())


async def _fetch_once(url: UrlLike, options: Options, runtime: Runtime) -> Response:
    rest = dict(options)
    route = {name: rest.pop(name) for name in RouteOptions.__optional_keys__ & rest.keys()}
    return await Session(_shared_pool, route).fetch(url, rest, runtime)


class _BaseFetcher:
    def __init__(self, **settings: Unpack[FetcherOptions]) -> None:
        check_names(settings, FetcherOptions)
        self._pool = Pool(settings.get("limits"))
        self._session = Session(self._pool, settings)

    def _batch(
        self,
        urls: Iterable[UrlLike] | AsyncIterable[UrlLike],
        concurrency: int,
        per_host: int | None,
        options: Options,
    ) -> Batch:
        # Checked now, and read once even if it is a generator.
        options = {**options, "content_types": self._session.plan_for(options).content_types}
        fetch = self._session.fetch
        return Batch(urls, lambda url, runtime: fetch(url, options, runtime), concurrency, per_host)


class Fetcher(_BaseFetcher):
    """Settings held with a connection pool. Safe to share between threads."""

    def fetch(self, url: UrlLike, **options: Unpack[RequestOptions]) -> Response:
        """As `safe_fetch`. The options override this fetcher's defaults."""
        return run_blocking(self._session.fetch(url, options, BLOCKING))

    @contextmanager
    def stream(self, url: UrlLike, **options: Unpack[RequestOptions]) -> Iterator[Response]:
        """The response with its body unread. The budgets keep running while it is read."""
        response, exchange = run_blocking(self._session.open(url, options, BLOCKING))
        response.stream = SyncBody(exchange)
        with streaming(response):
            try:
                yield response
            finally:
                response.close()

    def download(
        self,
        url: UrlLike,
        path: FilePath,
        *,
        progress: Progress | None = None,
        **options: Unpack[RequestOptions],
    ) -> Response:
        """Save the body. On any failure, an error status included, `path` is left as it was."""
        return run_blocking(self._session.download(url, path, progress, options, BLOCKING))

    def fetch_all(
        self,
        urls: Iterable[UrlLike],
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        per_host: int | None = DEFAULT_PER_HOST,
        **options: Unpack[RequestOptions],
    ) -> Generator[FetchResult, None, None]:
        """A result for each URL, as they finish. Each fetch has budgets of its own."""
        batch = self._batch(urls, concurrency, per_host, options)
        with self._pool.room_for(concurrency):
            while result := run_blocking(batch.next(BLOCKING)):
                yield result

    def close(self) -> None:
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncFetcher(_BaseFetcher):
    """`Fetcher` for asyncio and trio. It may be used from more than one event loop."""

    async def fetch(self, url: UrlLike, **options: Unpack[RequestOptions]) -> Response:
        return await self._session.fetch(url, options, current_async_runtime())

    @asynccontextmanager
    async def stream(
        self, url: UrlLike, **options: Unpack[RequestOptions]
    ) -> AsyncIterator[Response]:
        response, exchange = await self._session.open(url, options, current_async_runtime())
        response.stream = AsyncBody(exchange)
        with streaming(response):
            try:
                yield response
            finally:
                await response.aclose()

    async def download(
        self,
        url: UrlLike,
        path: FilePath,
        *,
        progress: Progress | None = None,
        **options: Unpack[RequestOptions],
    ) -> Response:
        return await self._session.download(url, path, progress, options, current_async_runtime())

    async def fetch_all(
        self,
        urls: Iterable[UrlLike] | AsyncIterable[UrlLike],
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        per_host: int | None = DEFAULT_PER_HOST,
        **options: Unpack[RequestOptions],
    ) -> AsyncGenerator[FetchResult, None]:
        """Closing the generator cancels the fetches that are under way."""
        batch, runtime = self._batch(urls, concurrency, per_host, options), current_async_runtime()
        try:
            with self._pool.room_for(concurrency):
                while result := await batch.next(runtime):
                    yield result
        finally:
            batch.cancel()

    async def aclose(self) -> None:
        self._pool.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
