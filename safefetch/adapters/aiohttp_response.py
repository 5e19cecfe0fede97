"""What the caller gets: aiohttp's response, with its body decoded within the budgets."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from functools import cache
from typing import Any, NoReturn

from safefetch.adapters.aiohttp_protocol import Attempt
from safefetch.errors import Phase, drop_locals, needs_extra
from safefetch.http1.decoding import BodyDecoder
from safefetch.http1.text import declared_encoding
from safefetch.rules.headers import held_back_hint

with needs_extra("aiohttp"):
    import aiohttp

_STEPS_BETWEEN_CHECKPOINTS = 16
_NO_STEPS: Iterator[bytes] = iter(())


class ClientResponse(aiohttp.ClientResponse):
    """An `aiohttp.ClientResponse` that also says how it was fetched.

    Attributes:
        address: The address that served it; None when an upstream proxy resolved the name.
        stripped_headers: The lower-case names of the headers that were held back, on any hop.
    """

    address: str | None = None
    stripped_headers: tuple[str, ...] = ()

    def get_encoding(self) -> str:
        """As in aiohttp, but a server may name only the web's encodings, not any Python codec."""
        encoding, content_type = super().get_encoding(), self.headers.get("Content-Type", "")
        if encoding == "utf-8" or "charset" not in content_type.lower():
            return encoding
        if declared_encoding(f"text/plain; charset={encoding}"):
            return encoding
        return declared_encoding(content_type) or "utf-8"

    def raise_for_status(self) -> None:
        """As in aiohttp. The error for a 401 or 403 names any credential that was held back.

        Raises:
            aiohttp.ClientResponseError: The status is 400 or more.
        """
        try:
            super().raise_for_status()
        except aiohttp.ClientResponseError as error:
            if hint := held_back_hint(self.status, self.stripped_headers):
                error.message += f".{hint}"
            raise


@cache
def response_class_over(theirs: type[aiohttp.ClientResponse]) -> type[ClientResponse]:
    """A caller's `response_class`, with ours beneath it."""
    if issubclass(theirs, ClientResponse):
        return theirs
    if theirs is aiohttp.ClientResponse:
        return ClientResponse
    return type(theirs.__name__, (theirs, ClientResponse), {})


class _NoFlowControl:
    """The protocol of a reader that is filled only when its caller waits."""

    connected = True

    def pause_reading(self) -> None:
        pass

    def resume_reading(self, resume_parser: bool = True) -> None:
        pass


_NO_FLOW_CONTROL: Any = _NoFlowControl()


class BudgetedBody(aiohttp.StreamReader):
    """`response.content`: the body, decoded a step at a time as it is read, within the budgets."""

    def __init__(
        self, response: aiohttp.ClientResponse, attempt: Attempt, codings: list[bytes]
    ) -> None:
        self._source = source = response.content
        super().__init__(_NO_FLOW_CONTROL, source.get_read_buffer_limits()[0])
        self._attempt, self._connection = attempt, response.connection
        self._decoder = BodyDecoder(codings, attempt.hop.budget, truncate=False)
        self._is_chunked = "chunked" in response.headers.get("Transfer-Encoding", "").lower()
        self._length = response.content_length
        self._steps, self._step_count = _NO_STEPS, 0
        self._ends_chunk = False
        if self._is_chunked:
            self.begin_http_chunk_receiving()

    async def _wait(self, func_name: str) -> None:
        """Where each of `StreamReader`'s reads comes for more."""
        source = self._source
        try:
            self._step_count += 1
            if self._step_count % _STEPS_BETWEEN_CHECKPOINTS == 0:
                await asyncio.sleep(0)
            if self._step():
                return
            if func_name == "readchunk":
                data, self._ends_chunk = await source.readchunk()
            else:
                data = await source.readany()
            self._steps = self._decoder.feed(data)
            self._step()
        except Exception as error:
            self._fail(error)

    def read_nowait(self, n: int = -1) -> bytes:
        data = super().read_nowait(n)
        if data or self.is_eof():
            return data
        try:
            if not self._step():
                self._steps = self._decoder.feed(self._source.read_nowait())
                self._step()
        except Exception as error:
            self._fail(error)
        return super().read_nowait(n)

    def set_read_chunk_size(self, n: int) -> None:
        """A large read lets the source buffer more too, as in aiohttp, but within the budget."""
        super().set_read_chunk_size(n)
        self._source.set_read_chunk_size(int(min(n, self._attempt.hop.budget.received.left)))

    async def wait_eof(self) -> None:
        while not self.is_eof():
            await self._wait("wait_eof")

    def set_exception(self, exc: BaseException, *cause: Any, **named: Any) -> None:
        """Closing the response comes here, and must wake a read that is waiting for the server."""
        super().set_exception(exc)
        self._source.set_exception(exc, *cause, **named)
        self._steps = _NO_STEPS
        self._decoder.close()

    @property
    def total_raw_bytes(self) -> int:
        return self._source.total_bytes

    def _step(self) -> bool:
        """Pass on what has been taken from the source. False if that gave nothing."""
        attempt, source = self._attempt, self._source
        if (error := attempt.refusal or self.exception()) is not None:
            raise error
        if self._length and not self.total_bytes and self._steps is _NO_STEPS:
            self._decoder.expect(self._length)
        if (piece := next(self._steps, None)) is not None:
            attempt.hop.budget.until(Phase.RECEIVE)
            self.feed_data(piece)
        elif self._ends_chunk:
            self._ends_chunk = False
            self.end_http_chunk_receiving()
        elif source.at_eof() and source.exception() is None:
            self._decoder.finish(is_framed=self._is_chunked or self._length is not None)
            self._decoder.close()
            self.feed_eof()
        else:
            return False
        return True

    def _fail(self, error: Exception) -> NoReturn:
        if error is self.exception():
            raise error
        if self._connection is not None:
            self._connection.close()  # which does nothing once it has gone back to the pool
        drop_locals(error)
        try:
            self._attempt.fail(error)
        except Exception as translated:
            self.set_exception(translated)
            raise
