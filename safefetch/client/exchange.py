"""One response: its head, and its body as it arrives, decoded and within the budgets."""

from __future__ import annotations

from collections.abc import Iterator
from io import BytesIO
from typing import Any, Protocol

import httpx

from safefetch.client.trace import Trace
from safefetch.decisions import OnDecision, report_refusal
from safefetch.errors import Blocked, Phase, drop_locals, failure, is_retryable
from safefetch.http1.decoding import BodyDecoder, content_codings
from safefetch.http1.responses import ResponseHead
from safefetch.net.runtimes import Runtime
from safefetch.rules.chain import Hop
from safefetch.rules.headers import RawHeaders

_STEPS_BETWEEN_CHECKPOINTS = 16
_NO_STEPS: Iterator[bytes] = iter(())


class BodySource(Protocol):
    """Where a body's bytes come from: a connection on loan from the pool, or a mock."""

    async def read_body(self) -> bytes | None:
        """The next piece as it was sent, or None at the end."""

    def release(self, may_reuse: bool = False) -> None:
        """Let go of it, without waiting."""


class Exchange:
    """Holds its source until the body ends, fails or is closed."""

    trace: Trace | None = None
    _headers: RawHeaders | None = None
    _is_reading = _has_ended = False
    _steps, _step_count, _given = _NO_STEPS, 0, 0

    def __init__(
        self,
        hop: Hop,
        head: ResponseHead,
        source: BodySource,
        runtime: Runtime,
        on_decision: OnDecision | None,
        truncate: bool,
    ) -> None:
        self.hop, self.head, self.status = hop, head, head.status
        self._source: BodySource | None = source
        self._runtime, self._on_decision = runtime, on_decision
        self.extensions: dict[str, Any] = {
            "http_version": head.version,
            "reason_phrase": head.reason,
            "address": None,
            "stripped_headers": hop.stripped,
        }
        self.has_body = hop.request.method != "HEAD" and head.status not in (204, 304)
        self.length = self._declared_length = head.length if self.has_body else None
        coded = self.has_body and head.content_encoding
        if codings := content_codings(coded) if coded else []:
            # The body is handed on decoded, and the headers must describe it so.
            head.replace(b"content-(?:encoding|length)", None)
            self.length = None
        self._decoder = BodyDecoder(codings, hop.budget, truncate=truncate)

    @property
    def headers(self) -> RawHeaders:
        """Split on demand, which is a tenth of a small fetch."""
        if self._headers is None:
            self._headers = self.head.headers
        return self._headers

    @headers.setter
    def headers(self, headers: RawHeaders) -> None:
        self._headers = headers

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
            self._release(may_reuse=False)
            drop_locals(error)
            if self.trace:
                await self.trace.fail(error)
            if isinstance(error, Blocked):
                report_refusal(self._on_decision, error)
            raise
        self._is_reading = False
        self._given += len(piece)
        if not piece or self._given == self.length:
            self._has_ended = True
            self._release(may_reuse=True)
            if self.trace:
                await self.aclose()
        return piece

    async def read_all(self) -> bytes:
        piece = await self.read()
        if self._has_ended:
            return piece
        # A list of tiny pieces would weigh many times the body, and closing frees it on an error.
        with BytesIO() as body:
            while body.write(piece):
                del piece
                piece = await self.read()
            return body.getvalue()

    async def aclose(self) -> None:
        """End the response without waiting for the server.

        The connection is kept only if the rest of the body has already arrived.
        """
        self._release(may_reuse=not self._is_reading)  # or else closing wakes the reader
        if trace := self.trace:
            self.trace = None
            await trace.start("http11.response_closed")
            await trace.complete()

    async def _read(self) -> bytes:
        budget, decoder = self.hop.budget, self._decoder
        if self._declared_length:
            decoder.expect(self._declared_length)
            self._declared_length = None
        while (source := self._source) is not None:
            budget.until(Phase.RECEIVE)
            self._step_count += 1
            if self._step_count % _STEPS_BETWEEN_CHECKPOINTS == 0:
                await self._runtime.checkpoint()
            piece = next(self._steps, None)
            if piece is None and not decoder.truncated:
                try:
                    sent = await source.read_body()
                except (httpx.RemoteProtocolError, httpx.ReadError) as error:
                    if self._source is None or not is_retryable(error):  # not the server's cut
                        raise
                    decoder.cut_short(error)
                    return b""
                if sent is None:
                    decoder.finish(is_framed=self.head.is_chunked or self.head.length is not None)
                else:
                    self._steps = decoder.feed(sent)
                    piece = next(self._steps, b"")
            if piece is None or piece:
                return piece or b""
        raise failure(httpx.ReadError, "The response was closed.", phase=Phase.RECEIVE)

    def _release(self, may_reuse: bool) -> None:
        source, self._source, self._steps = self._source, None, _NO_STEPS
        if source is not None:
            self._decoder.close()
            source.release(may_reuse)
