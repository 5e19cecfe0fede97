"""`read` and `read_async`: a fetch, then a conversion, under one deadline."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Unpack

import httpx

from safefetch.client.pool import Pool
from safefetch.fetch.options import FetchOptions, UrlLike, check_names
from safefetch.fetch.session import Session
from safefetch.net.runtime import BLOCKING, Runtime, TimeUp, current_async_runtime, run_blocking
from safefetch.reader.document import Document, Unreadable
from safefetch.reader.formats import format_of, media_type_of
from safefetch.reader.pool import WORKERS
from safefetch.rules.decision import report_refusal

BUDGET_MEMORY = 1_000_000_000

_REQUEST_ONLY = ("method", "params", "content", "json", "data")
_connections = Pool()


class ReadOptions(FetchOptions, total=False):
    budget_memory: int | None


def read(url: UrlLike, **options: Unpack[ReadOptions]) -> Document:
    """Fetch an untrusted URL and turn it into text. Takes the options of `safe_fetch`.

    Raises what `safe_fetch` does, `httpx.HTTPStatusError` for an error status, and `Unreadable`.
    """
    return run_blocking(_read(url, options, BLOCKING))


async def read_async(url: UrlLike, **options: Unpack[ReadOptions]) -> Document:
    """`read` for asyncio and trio. Cancelling it stops the conversion too."""
    return await _read(url, options, current_async_runtime())


def check_budget_memory(size: object) -> None:
    if size is not None and not (isinstance(size, int) and size > 0):
        raise ValueError(f"budget_memory is a whole number of bytes, or None: not {size!r}")


async def _read(url: UrlLike, options: Mapping[str, Any], runtime: Runtime) -> Document:
    check_names(options, ReadOptions)
    memory = options.get("budget_memory", BUDGET_MEMORY)
    check_budget_memory(memory)
    session = Session(_connections, options)
    request = {name: options[name] for name in _REQUEST_ONLY if name in options}
    WORKERS.warm_up()

    response, exchange = await session.open(url, request, runtime)
    budget, final = exchange.hop.budget, exchange.hop.request.url
    content_type = "".join(response.headers.get_list("content-type")[-1:])
    try:
        response.raise_for_status()
        if format_of(media_type := media_type_of(content_type)) is None:
            raise Unreadable(
                f"Cannot read {final.shown}: it is '{media_type}', and only HTML, PDF, JSON, XML, "
                "Markdown and plain text are read."
            )
        body = await exchange.read_all()
        job = {"content_type": content_type, "url": final.href, "memory": memory}
        try:
            reply = await WORKERS.convert(runtime, job, body, budget.deadline)
        except TimeUp:
            refusal = budget.out_of_time(" The time ran out while converting it to text.")
            report_refusal(session.engine.on_decision, refusal)
            raise refusal from None
    except httpx.RequestError as error:
        error.request = response.request
        raise
    finally:
        await exchange.aclose()
    cut = f"Only the first {budget.caps.budget_bytes} bytes were fetched."
    notes = [cut] if exchange.truncated else []
    if "error" in reply:
        raise Unreadable(" ".join([f"Cannot read {final.shown}: {reply['error']}.", *notes]))
    reply["document"]["notes"] += notes
    return Document._from_conversion(final.href, reply["document"])
