"""`safe_fetch` and `Fetcher`: thin sync and async drivers of a `FetchSession`."""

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
from safefetch.fetch.request import build_request
from safefetch.fetch.response import AsyncBody, Response, SyncBody, streaming
from safefetch.fetch.session import FetchSession, Options
from safefetch.net.runtimes import BLOCKING, Runtime, current_async_runtime, run_blocking
from safefetch.settings import (
    FetcherOptions,
    FetchOptions,
    RequestOptions,
    RouteOptions,
    UrlLike,
    check_names,
    documented,
)

_shared_pool = Pool()


@documented(FetchOptions)
def safe_fetch(url: UrlLike, **options: Unpack[FetchOptions]) -> Response:
    """Fetch a URL that you do not trust, following its redirects.

    Calls with the same settings share connections.

    Args:
        url: An http or https URL, read as a browser reads it.

    Returns:
        An `httpx.Response`, read and closed. An error status is a response, as in httpx.

    Raises:
        Blocked: The policy or a budget refused it.
        httpx.RequestError: The network, TLS or decoding failed.
    """
    return run_blocking(_fetch_once(url, options, BLOCKING))


@documented(FetchOptions)
async def safe_fetch_async(url: UrlLike, **options: Unpack[FetchOptions]) -> Response:
    """`safe_fetch` for asyncio and trio, with the same arguments, result and errors."""
    return await _fetch_once(url, options, current_async_runtime())


async def _fetch_once(url: UrlLike, options: Options, runtime: Runtime) -> Response:
    rest = dict(options)
    route = {name: rest.pop(name) for name in RouteOptions.__optional_keys__ & rest.keys()}
    return await FetchSession(_shared_pool, route).fetch(url, rest, runtime)


class _BaseFetcher:
    @documented(FetcherOptions)
    def __init__(self, **settings: Unpack[FetcherOptions]) -> None:
        """Hold these settings for every fetch.

        Raises:
            TypeError: A keyword is unknown, or of the wrong type.
            ValueError: A budget, `proxy` or `verify` is not valid.
        """
        check_names(settings, FetcherOptions)
        self._pool = Pool(settings.get("limits"))
        self._session = FetchSession(self._pool, settings)

    def _batch(
        self,
        urls: Iterable[UrlLike] | AsyncIterable[UrlLike],
        concurrency: int,
        per_host: int | None,
        options: Options,
        is_async: bool,
    ) -> Batch:
        # Every option is checked now, and content_types is read once even if it is a generator.
        plan, fetch = self._session.plan_for(options), self._session.fetch
        if options.get("files") or not isinstance(options.get("content"), str | bytes | None):
            raise TypeError(
                "fetch_all sends one body to every URL, so it cannot be a stream or file"
            )
        build_request("http://localhost/", plan, options, is_async)
        if "content_types" in options:
            options = {**options, "content_types": plan.content_types}
        return Batch(urls, lambda url, runtime: fetch(url, options, runtime), concurrency, per_host)


class Fetcher(_BaseFetcher):
    """Settings held with a connection pool. Safe to share between threads, and across a fork."""

    @documented(RequestOptions)
    def fetch(self, url: UrlLike, **options: Unpack[RequestOptions]) -> Response:
        """As `safe_fetch`, with its errors. The options override this fetcher's defaults."""
        return run_blocking(self._session.fetch(url, options, BLOCKING))

    @contextmanager
    @documented(RequestOptions)
    def stream(self, url: UrlLike, **options: Unpack[RequestOptions]) -> Iterator[Response]:
        """As `fetch`, in a `with` block, with the body unread.

        The budgets keep running while you read, so reading raises the same errors.
        """
        response, exchange = run_blocking(self._session.open(url, options, BLOCKING))
        response.stream = SyncBody(exchange)
        with streaming(response):
            try:
                yield response
            finally:
                response.close()

    @documented(RequestOptions)
    def download(
        self,
        url: UrlLike,
        path: FilePath,
        *,
        progress: Progress | None = None,
        **options: Unpack[RequestOptions],
    ) -> Response:
        """Save the body to a file. On any failure the file is left as it was.

        Args:
            url: What to fetch.
            path: The file to write or replace.
            progress: Called with the bytes saved so far, and the total or None.

        Returns:
            The response, without its body.

        Raises:
            httpx.HTTPStatusError: The status was not 2xx.
            httpx.RequestError: As for `safe_fetch`; `Blocked` is one.
            OSError: The file could not be written.
        """
        return run_blocking(self._session.download(url, path, progress, options, BLOCKING))

    @documented(RequestOptions)
    def fetch_all(
        self,
        urls: Iterable[UrlLike],
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        per_host: int | None = DEFAULT_PER_HOST,
        **options: Unpack[RequestOptions],
    ) -> Generator[FetchResult, None, None]:
        """Fetch many URLs, each with budgets of its own.

        Args:
            urls: Any iterable. It is read only a little ahead of the results.
            concurrency: The most fetches at once.
            per_host: The most at once for one host; None for no such limit.

        Returns:
            A `FetchResult` for each URL, as they finish. A failure is a result.

        Raises:
            TypeError: An option is unknown, or of the wrong type.
            ValueError: An option's value is not valid.
        """
        batch = self._batch(urls, concurrency, per_host, options, is_async=False)

        def results() -> Generator[FetchResult, None, None]:
            with self._pool.room_for(concurrency):
                while result := run_blocking(batch.next(BLOCKING)):
                    yield result

        return results()

    def close(self) -> None:
        """Close the connections. A later fetch raises RuntimeError."""
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncFetcher(_BaseFetcher):
    """`Fetcher` for asyncio and trio. It may be used from more than one event loop."""

    @documented(RequestOptions)
    async def fetch(self, url: UrlLike, **options: Unpack[RequestOptions]) -> Response:
        """As `Fetcher.fetch`."""
        return await self._session.fetch(url, options, current_async_runtime())

    @asynccontextmanager
    @documented(RequestOptions)
    async def stream(
        self, url: UrlLike, **options: Unpack[RequestOptions]
    ) -> AsyncIterator[Response]:
        """As `Fetcher.stream`, in an `async with` block."""
        response, exchange = await self._session.open(url, options, current_async_runtime())
        response.stream = AsyncBody(exchange)
        with streaming(response):
            try:
                yield response
            finally:
                await response.aclose()

    @documented(RequestOptions)
    async def download(
        self,
        url: UrlLike,
        path: FilePath,
        *,
        progress: Progress | None = None,
        **options: Unpack[RequestOptions],
    ) -> Response:
        """As `Fetcher.download`. The file is written on the event loop."""
        return await self._session.download(url, path, progress, options, current_async_runtime())

    @documented(RequestOptions)
    def fetch_all(
        self,
        urls: Iterable[UrlLike] | AsyncIterable[UrlLike],
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        per_host: int | None = DEFAULT_PER_HOST,
        **options: Unpack[RequestOptions],
    ) -> AsyncGenerator[FetchResult, None]:
        """As `Fetcher.fetch_all`, for `async for`. `urls` may be an async iterable too.

        Closing the generator cancels the fetches that are under way.
        """
        batch = self._batch(urls, concurrency, per_host, options, is_async=True)

        async def results() -> AsyncGenerator[FetchResult, None]:
            runtime = current_async_runtime()
            try:
                with self._pool.room_for(concurrency):
                    while result := await batch.next(runtime):
                        yield result
            finally:
                batch.cancel()

        return results()

    async def aclose(self) -> None:
        """Close the connections. A later fetch raises RuntimeError."""
        self._pool.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
