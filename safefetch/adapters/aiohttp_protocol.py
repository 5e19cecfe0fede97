"""What a server may send to aiohttp's parser and for how long, and the record of one request."""

from __future__ import annotations

import asyncio
import re
from functools import cached_property
from math import inf
from time import monotonic
from typing import Any, NoReturn

import httpx

from safefetch.adapters.aiohttp_errors import refusal
from safefetch.decisions import OnDecision, report_refusal
from safefetch.errors import Blocked, Phase, Reason, needs_extra
from safefetch.http1.framing import FREE_PER_CHUNK
from safefetch.net.dial import Route
from safefetch.net.runtimes import seconds_until
from safefetch.rules.budget import MAX_FRAMING_BYTES, Budget, Caps
from safefetch.rules.chain import REDIRECT_STATUSES, Hop, redirected
from safefetch.rules.url import MAX_URL_LENGTH, Url

with needs_extra("aiohttp"):
    import aiohttp
    from aiohttp.client_proto import ResponseHandler
    from aiohttp.http import RawResponseMessage
    from multidict import CIMultiDict, CIMultiDictProxy
    from yarl import URL

MAX_PATH_SEGMENTS = 256
# What aiohttp and a browser read alike: printable ASCII, with no userinfo and no backslash.
_IS_PLAIN_LOCATION = re.compile(r"(?:/(?!/)|https?://[a-z0-9])[!-?A-\[\]-~]*+").fullmatch


def check_path(url: Url) -> None:
    """aiohttp's cookie jar builds every prefix of a path: gigabytes, for a long row of slashes."""
    path = url.target.partition("?")[0]
    if path.count("/") + path.lower().count("%2f") > MAX_PATH_SEGMENTS:
        why = f"its path has more than {MAX_PATH_SEGMENTS} segments."
        raise url.refusal(Reason.INVALID_URL, why)


class Attempt:
    """One request on the wire: what the connector must know of it, and what came back.

    `verdict` is the hop that the rules gave. A first request shares it with every other that has
    the same head, so its target and budget are not this request's; those of `hop` are.
    """

    address: str | None = None
    phase = Phase.POOL
    body: aiohttp.StreamReader | None = None  # as it is sent, once the final head has come
    refusal: Blocked | None = None  # why the connection was cut, if we cut it
    wire_bytes = body_bytes = 0
    bytes_without_body = 0  # since the body last grew

    def __init__(
        self,
        verdict: Hop,
        url: URL,
        caps: Caps,
        deadline: float,
        route: Route,
        on_decision: OnDecision | None,
        follows_redirects: bool,
    ) -> None:
        self.verdict, self._url, self._caps, self.deadline = verdict, url, caps, deadline
        self.route, self.on_decision, self.follows_redirects = route, on_decision, follows_redirects

    @cached_property
    def hop(self) -> Hop:
        """Made on demand, since a small response on a kept connection never needs it."""
        if (verdict := self.verdict).number > 1:
            return verdict
        url = verdict.request.url._replace(target=self._url.raw_path_qs)
        budget = Budget(self._caps, url)
        budget.deadline = self.deadline  # a middleware may have waited, or be retrying
        return verdict._replace(request=verdict.request._replace(url=url), budget=budget)

    def spend(self, size: int, is_redirect: bool) -> bool:
        """Charge for a body that has all arrived, if it fits."""
        if self.verdict.number == 1 and not is_redirect:  # nothing else draws on its budget
            return (limit := self._caps.budget_bytes) is None or size <= limit
        budget = self.hop.budget
        if size > budget.received.left or size > budget.decoded.left:
            return False
        budget.received.left -= size
        budget.decoded.left -= size
        return True

    def fail(self, error: Exception) -> NoReturn:
        """Raise what the caller should see for an error, and report it if it is a refusal."""
        budget = self.hop.budget
        if self.refusal is not None:
            error = self.refusal
        elif isinstance(error, TimeoutError) and monotonic() >= budget.deadline:
            error = budget.past_deadline(self.phase)
        elif type(error) is TimeoutError:  # aiohttp's, for `total`; it has no message or cause
            timeout = budget.out_of_time(self.phase, -inf)
            raise TimeoutError(str(timeout)) from timeout
        if isinstance(error, Blocked):
            report_refusal(self.on_decision, error)
            raise refusal(error) from None
        if isinstance(error, httpx.DecodingError):
            raise aiohttp.ClientPayloadError(str(error)) from error
        if isinstance(error, aiohttp.ClientResponseError):
            # The parser's message quotes the reply, which may be another protocol's banner.
            why = f"Bad response from {budget.url.shown}: aiohttp cannot read it as HTTP."
            raise type(error)(error.request_info, (), status=error.status, message=why) from None
        raise error


class LimitedProtocol(ResponseHandler):
    """aiohttp's protocol, which alone would read 1xx replies and chunk extensions for ever."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, attempt: Attempt, address: str | None
    ) -> None:
        super().__init__(loop)
        self.attempt = attempt  # the one that is using the connection, or used it last
        self.address = address
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at, self._is_paused = inf, False

    def serve(self, attempt: Attempt) -> None:
        """Take on a request, and cut the connection if its deadline passes, read or unread.

        An alarm that is set too early is left to ring, since a timer for each request is slow.
        """
        self.attempt = attempt
        if (deadline := attempt.deadline) < self._alarm_at:
            if self._alarm is not None:
                self._alarm.cancel()
            loop, self._alarm_at = asyncio.get_running_loop(), deadline
            self._alarm = loop.call_later(seconds_until(deadline), self._ring)

    def _ring(self) -> None:
        attempt, self._alarm_at = self.attempt, inf
        if attempt.body is not None and attempt.body.is_eof():  # a WebSocket's 101 included
            return
        if monotonic() < attempt.deadline:
            self.serve(attempt)
        else:
            self._cut(attempt.hop.budget.past_deadline(Phase.RECEIVE))

    def pause_reading(self) -> None:
        self._is_paused = True
        super().pause_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        """aiohttp asks for this after every chunk that is read, and it is slow to do nothing."""
        if self._is_paused:
            self._is_paused = not resume_parser  # the parser is then still to be woken
            super().resume_reading(resume_parser)

    def data_received(self, data: bytes) -> None:
        attempt = self.attempt
        body = attempt.body
        if not data:  # it wakes the parser, which may have nothing left to do
            return None if body and body.is_eof() else super().data_received(data)
        body_bytes = 0 if body is None else body.total_bytes
        if body_bytes > attempt.body_bytes:
            attempt.body_bytes, attempt.bytes_without_body = body_bytes, 0
        if attempt.wire_bytes > MAX_FRAMING_BYTES and not self.upgraded:
            # Judged before the parser takes more, since by then it has finished with the last
            # piece. aiohttp does not count chunks, but each holds at least one byte. That allowance
            # must not be spent on one run of trailers, which the parser would keep in memory.
            allowed = MAX_FRAMING_BYTES + body_bytes * (1 + FREE_PER_CHUNK)
            if attempt.wire_bytes > allowed or attempt.bytes_without_body > MAX_FRAMING_BYTES:
                return self._cut(attempt.hop.budget.out_of_framing())
        attempt.wire_bytes += len(data)
        attempt.bytes_without_body += len(data)
        return super().data_received(data)

    def feed_data(self, data: tuple[Any, aiohttp.StreamReader], size: int = 0) -> None:
        """Take each head from the parser."""
        attempt, (head, body) = self.attempt, data
        if attempt.body is not None:  # a response that nothing asked for
            return self._cut(None)
        if head.code >= 200 or head.code == 101:
            attempt.body = body
        if head.code in REDIRECT_STATUSES and attempt.follows_redirects:
            try:
                data = _with_clean_location(head, attempt.hop), body
            except Blocked as error:
                return self._cut(error)
        return super().feed_data(data, size)

    def connection_lost(self, exc: BaseException | None) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        if exc is not None:
            # aiohttp would take a reset, or damaged TLS, for the end of a body that has no length.
            self._fail_body(f"The connection was lost before the end of the body: {exc}")
        super().connection_lost(exc)
        # After a malformed chunk aiohttp tells the reader nothing, and it would wait for ever.
        self._fail_body("The body's framing is malformed.")

    def close(self) -> None:
        """At once: asyncio would keep the socket until the server had read all of an upload."""
        if self.upgraded:
            super().close()  # a WebSocket's last frames are still to be sent
        else:
            self.abort()

    def abort(self) -> None:
        """Closing the session is not the end of a body that has no length, either."""
        self._fail_body("The connection was closed before the end of the body.")
        super().abort()

    def _fail_body(self, message: str) -> None:
        body = self.attempt.body
        if body is not None and not body.is_eof() and body.exception() is None:
            body.set_exception(aiohttp.ClientPayloadError(message))

    def _cut(self, error: Blocked | None) -> None:
        self.attempt.refusal = self.attempt.refusal or error
        self.force_close()
        if self.transport is not None:
            self.transport.abort()


def _with_clean_location(head: Any, hop: Hop) -> Any:
    """A redirect's head, with its target as a browser reads it and without any `user:password@`.

    aiohttp would send those as credentials, or raise `ValueError` if the caller has some too.
    """
    name = "Location" if head.headers.get("Location") else "URI"  # aiohttp follows either
    location = head.headers.get(name)
    if not location:
        return head
    if len(location) <= MAX_PATH_SEGMENTS and _IS_PLAIN_LOCATION(location):
        return head
    raw = location.encode(errors="surrogateescape")
    url = redirected(hop.request._replace(body=b""), head.code, [(b"location", raw)]).url
    check_path(url)
    if len(location) <= MAX_URL_LENGTH and _IS_PLAIN_LOCATION(location):
        return head
    headers = CIMultiDict(head.headers)
    headers[name] = url.href
    return RawResponseMessage(
        head.version, head.code, head.reason, CIMultiDictProxy(headers), head.raw_headers,
        head.should_close, head.compression, head.upgrade, head.chunked,
    )  # fmt: skip
