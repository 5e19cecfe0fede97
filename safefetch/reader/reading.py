"""`read` and `read_async`: a fetch, then a conversion, under one deadline."""

from collections.abc import Mapping
from typing import Annotated, Any, Unpack

import httpx

from safefetch.client.exchange import Exchange
from safefetch.client.pool import Pool
from safefetch.decisions import report_refusal
from safefetch.errors import Phase
from safefetch.fetch.response import Response
from safefetch.fetch.session import FetchSession
from safefetch.net.runtimes import BLOCKING, Runtime, TimeUp, current_async_runtime, run_blocking
from safefetch.reader.document import Document, Unreadable
from safefetch.reader.formats import format_of, is_named_as_pdf, media_type_of
from safefetch.reader.pool import WORKERS
from safefetch.reader.refresh import Refresh, parse_refresh
from safefetch.settings import FetchOptions, UrlLike, check_names, documented

BUDGET_MEMORY = 1_000_000_000

# Given "*/*" alone, some sites answer with JSON or a 404.
_ACCEPT = "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"
_REQUEST_ONLY = ("method", "params", "content", "json", "data")
_connections = Pool()


class ReadOptions(FetchOptions, total=False):
    """The options of `safe_fetch`, and the memory that a conversion may take."""

    budget_memory: Annotated[
        int | None, BUDGET_MEMORY, "The bytes that turning the body into text may take, on Linux."
    ]


@documented(ReadOptions)
def read(url: UrlLike, *, whole_page: bool = False, **options: Unpack[ReadOptions]) -> Document:
    """Fetch an untrusted URL and turn it into text, less what a person would not see.

    Args:
        url: The http or https URL of a page, a PDF, a feed or a text file.
        whole_page: Keep menus, footers, comments and every link. By default a page gives its
            main content, and a feed gives the summary of each entry.
        **options: Those of `safe_fetch`, and `budget_memory`, the bytes that the conversion may
            take (1 GB by default). `budget_seconds` covers the conversion too.

    Returns:
        The text and its metadata. `Document.for_model()` marks it as untrusted, for a prompt.

    Raises:
        Blocked: The policy or a budget refused the URL, a redirect or a refresh.
        Unreadable: The body holds no text, is damaged, or is too costly to convert.
        httpx.HTTPStatusError: The status is not 2xx.
        httpx.RequestError: The network failed.
    """
    return run_blocking(_read(url, whole_page, options, BLOCKING))


@documented(ReadOptions)
async def read_async(
    url: UrlLike, *, whole_page: bool = False, **options: Unpack[ReadOptions]
) -> Document:
    """`read` for asyncio and trio, with the same arguments and errors.

    Cancelling it stops the conversion too.
    """
    return await _read(url, whole_page, options, current_async_runtime())


def check_budget_memory(size: object) -> None:
    """Raise `ValueError` unless `size` will do as `budget_memory`."""
    if size is not None and not (isinstance(size, int) and size > 0):
        raise ValueError(f"budget_memory is a whole number of bytes, or None: not {size!r}")


async def _read(
    url: UrlLike, whole_page: bool, options: Mapping[str, Any], runtime: Runtime
) -> Document:
    check_names(options, ReadOptions)
    memory = options.get("budget_memory", BUDGET_MEMORY)
    check_budget_memory(memory)
    headers = httpx.Headers(options.get("headers"), encoding="utf-8")
    headers.setdefault("Accept", _ACCEPT)
    session = FetchSession(_connections, {**options, "headers": headers.raw})
    request = {name: options[name] for name in _REQUEST_ONLY if name in options}
    WORKERS.warm_up()

    may_follow = options.get("follow_redirects", True)
    job = {"memory": memory, "whole_page": bool(whole_page)}
    previous = None
    # A refresh goes on from the response that held it, so `max_hops` ends this loop.
    while True:
        response, exchange = await session.open(url, request, runtime, after=previous)
        page_url = exchange.hop.request.url.href
        header = "".join(response.headers.get_list("refresh")[:1])
        refresh = parse_refresh(header, page_url, page_url)
        try:
            response.raise_for_status()
            if not (may_follow and refresh and refresh.is_immediate):
                fields = await _converted(response, exchange, job, runtime, session)
                refresh = refresh or (fields["refresh"] and Refresh(*fields["refresh"]))
                if exchange.truncated or not (may_follow and refresh and refresh.is_immediate):
                    return Document._from_conversion(page_url, fields | {"refresh": refresh})
        except httpx.RequestError as error:
            error.request = response.request
            raise
        finally:
            await exchange.aclose()
        url, previous = refresh.url, response


async def _converted(
    response: Response,
    exchange: Exchange,
    job: dict[str, Any],
    runtime: Runtime,
    session: FetchSession,
) -> dict[str, Any]:
    """Read the body, and have a worker turn it into the fields of a `Document`."""
    budget, url = exchange.hop.budget, exchange.hop.request.url
    content_type = "".join(response.headers.get_list("content-type")[-1:])
    if format_of(media_type := media_type_of(content_type)) is None:
        file_names = url.target.partition("?")[0], response.headers.get("content-disposition", "")
        if not is_named_as_pdf(media_type, file_names):
            raise Unreadable(
                f"Cannot read {url.shown}: it is '{media_type}', and only HTML, PDF, JSON, XML, "
                "Markdown and plain text are read."
            )
        content_type = "application/pdf"
    body = await exchange.read_all()
    job = job | {"content_type": content_type, "url": url.href}
    try:
        reply = await WORKERS.convert(runtime, job, body, budget.deadline)
    except TimeUp:
        refusal = budget.past_deadline(Phase.CONVERT)
        report_refusal(session.engine.on_decision, refusal)
        raise refusal from None
    notes = [f"Only the first {len(body)} bytes were fetched."] if exchange.truncated else []
    if "error" in reply:
        raise Unreadable(" ".join([f"Cannot read {url.shown}: {reply['error']}.", *notes]))
    fields: dict[str, Any] = reply["document"]
    fields["notes"] += notes
    return fields
