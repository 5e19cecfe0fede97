"""One response: its head, and its body as it arrives, decoded and within the budgets."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from io import BytesIO
from typing import TYPE_CHECKING, Any

import httpx

from safefetch.errors import Blocked, failure
from safefetch.rules.chain import Hop
from safefetch.rules.decision import OnDecision, report_refusal
from safefetch.rules.decoding import BodyDecoder, content_codings
from safefetch.rules.headers import RawHeaders

if TYPE_CHECKING:
    import httpcore

    from safefetch.client.connection import Connection

_STEPS_BETWEEN_CHECKPOINTS = 16


class Exchange:
    """Holds a pool slot until its body ends, fails or is closed."""

    def __init__(
        self,
        hop: Hop,
        response: httpcore.Response,
        connection: Connection,
        release: Callable[[Connection | None], None],
        on_decision: OnDecision | None,
        truncate: bool,
    ) -> None:
        self._connection: Connection | None = connection
        self._release = release
        self._on_decision = on_decision
        self._steps: Iterator[bytes] = iter(())
        self._step_count, self._is_reading, self._has_ended = 0, False, False
        self.hop = hop
        self.status = status = response.status
        self.extensions: dict[str, Any] = {
            **response.extensions,
            "address": connection.wire.address,
            "stripped_headers": hop.stripped,
        }
        self.has_body = hop.request.method != "HEAD" and status not in (204, 304)
        length, codings = _framing(response.headers) if self.has_body else (None, [])
        self._declared_length = length
        self._decoder = BodyDecoder(codings, hop.budget, truncate=truncate)
        # The body is handed on decoded, and the headers must describe it so.
        self.length = None if codings else length
        self.headers = _without_coding(response.headers) if codings else response.headers

    @property
    def truncated(self) -> bool:
        return self._decoder.truncated

    async def read(self) -> bytes:
        """The next piece of the body, or b"" at its end."""
        if self._has_ended:
            return b""
        self._is_reading = True
        try:
            piece = await self._read()
        except BaseException as error:
            self._is_reading = False
            await self.aclose()
            if isinstance(error, Blocked):
                report_refusal(self._on_decision, error)
            raise
        self._is_reading = False
        if not piece:
            self._has_ended = True
            await self.aclose()
        return piece

    async def read_all(self) -> bytes:
        first = await self.read()
        if not (piece := await self.read()):
            return first
        body = BytesIO()  # a list of tiny pieces would weigh many times the body
        body.write(first)
        while piece:
            body.write(piece)
            piece = await self.read()
        return body.getvalue()

    async def aclose(self) -> None:
        """End the response without waiting for the server.

        The connection is kept only if the rest of the body has already arrived.
        """
        connection, self._connection, is_reusable = self._connection, None, False
        if connection is None:
            return
        try:
            if not self._is_reading:  # or else closing the socket wakes the reader
                is_reusable = await connection.end_response()
        finally:
            self._give_back(connection, is_reusable)

    def __del__(self) -> None:
        if self._connection is not None:
            self._give_back(self._connection, False)

    async def _read(self) -> bytes:
        budget, decoder = self.hop.budget, self._decoder
        if self._declared_length is not None:
            decoder.expect(self._declared_length)
            self._declared_length = None
        while connection := self._connection:
            budget.until()
            self._step_count += 1
            if self._step_count % _STEPS_BETWEEN_CHECKPOINTS == 0:
                await connection.wire.runtime.checkpoint()
            piece = next(self._steps, None)
            if piece is None and not decoder.truncated:
                if (chunk := await connection.next_chunk()) is None:
                    decoder.finish()
                else:
                    self._steps = decoder.feed(chunk)
                    piece = next(self._steps, b"")
            if piece is None or piece:
                return piece or b""
        raise failure(httpx.ReadError, "The response was closed.")

    def _give_back(self, connection: Connection, is_reusable: bool) -> None:
        if not is_reusable:
            connection.close()
        self._release(connection if is_reusable else None)


def _framing(headers: RawHeaders) -> tuple[int | None, list[bytes]]:
    """The body's declared length, and its content codings."""
    length, is_chunked, encodings = None, False, []
    for name, value in headers:
        name = name.lower()
        if name == b"content-length":
            length = int(value)
        elif name == b"content-encoding":
            encodings.append(value)
        elif name == b"transfer-encoding":
            is_chunked = True
    return None if is_chunked else length, content_codings(
        b",".join(encodings)
    ) if encodings else []


def _without_coding(headers: RawHeaders) -> RawHeaders:
    return [h for h in headers if h[0].lower() not in (b"content-encoding", b"content-length")]
