"""One client's connection: its requests in order, its flow control and its deadlines."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from math import inf
from time import monotonic
from typing import cast

import httpx

from safefetch.errors import Blocked, BudgetExceeded, Reason
from safefetch.proxy import replies
from safefetch.proxy.exchange import Exchange
from safefetch.proxy.hub import Hub
from safefetch.proxy.journal import Caller
from safefetch.proxy.origin import Origin
from safefetch.proxy.parsing import RequestParser
from safefetch.proxy.replies import Fault
from safefetch.proxy.tunnel import Tunnel
from safefetch.rules.decision import logger
from safefetch.rules.forwarding import BadMessage, Request, plain_destination, tunnel_destination
from safefetch.rules.url import Url

# Connections to servers belong to one client connection, so no client gets another's bytes.
MAX_IDLE_ORIGINS = 4
IDLE_ORIGIN_SECONDS = 30.0
LINGER_SECONDS = 5.0


class Connection(asyncio.Protocol):
    transport: asyncio.Transport
    caller: Caller
    relay: Exchange | Tunnel | None = None
    has_ended = False  # the client will send no more
    _request: Request | None = None
    _url: Url | None = None
    _bytes = 0
    _is_closing = False
    _is_full = False
    _is_paused = False
    _head_has_begun = False

    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self._parser = RequestParser(hub.limits.max_header_bytes)
        self._idle_origins: dict[Url, Origin] = {}
        self._started = monotonic()
        self._deadline = self._started + hub.limits.header_seconds

    # What the event loop calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        peer = transport.get_extra_info("peername")
        self.caller = Caller(None, peer[0] if isinstance(peer, tuple) else "local")
        if not self.hub.admit(self):
            self.turn_away()

    def data_received(self, data: bytes) -> None:
        if self._is_closing or not self._count_upload(len(data)):
            return
        if isinstance(self.relay, Tunnel):
            self.relay.from_client(data)
            return
        if self._parser.has_stopped:  # a CONNECT waits its turn behind another request
            self._parser.rest += data
        self._parser.feed(data)
        self.advance()
        if self.relay is None and not (self._head_has_begun or self._is_closing):
            self._head_has_begun = True
            self._deadline = monotonic() + self.hub.limits.header_seconds

    def eof_received(self) -> bool:
        self.has_ended = True
        if self._is_closing:
            self.transport.close()
        elif isinstance(self.relay, Tunnel):
            self.relay.client_ended()
        else:
            self.advance()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop()
        self._parser.close()
        self.hub.release(self)

    def pause_writing(self) -> None:
        self._is_full = True
        if self.relay is not None and self.relay.origin is not None:
            self.relay.origin.pause()

    def resume_writing(self) -> None:
        self._is_full = False
        self._deadline = monotonic() + self.hub.limits.idle_seconds
        if self.relay is None:
            self.advance()
        elif self.relay.origin is not None:
            self.relay.origin.resume()

    # What a relay calls

    def advance(self) -> None:
        """Act on as many of the client's events as can be acted on now."""
        events = self._parser.events
        while events and not self._is_closing:
            relay = self.relay
            if self._is_full if relay is None else not relay.wants_body:
                break
            event = events.popleft()
            if isinstance(event, Request):
                self._begin(event)
            elif isinstance(event, BadMessage):
                self.fail_with(event)
            else:
                assert isinstance(relay, Exchange)
                relay.send_body(event)
        if events or self._is_paused:
            self.adjust_reading()
        if self.has_ended and not events and (self.relay is None or self.relay.wants_body):
            self.close()

    def adjust_reading(self) -> None:
        """Read from the client only while there is somewhere to put what it sends."""
        origin = self.relay.origin if self.relay else None
        is_blocked = bool(self._parser.events) or (origin is not None and origin.is_full)
        if is_blocked and not self._is_closing:
            self.hold_reading()
        elif self._is_paused:
            self._is_paused = False
            if not (self.has_ended or self.transport.is_closing()):
                self.transport.resume_reading()

    def hold_reading(self) -> None:
        if not (self._is_paused or self.transport.is_closing()):
            self._is_paused = True
            self.transport.pause_reading()

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def write_eof(self) -> None:
        if not self.transport.is_closing():
            with suppress(OSError):  # the loop reports a reset by itself
                self.transport.write_eof()

    def count_download(self, size: int) -> bool:
        """Whether these bytes may pass. If not, the connection has been failed."""
        self.hub.bytes_down += size
        return self._spend(size)

    def take_idle(self, url: Url) -> Origin | None:
        origin = self._idle_origins.pop(url, None)
        return None if origin is None or origin.is_closed else origin

    def keep_idle(self, url: Url, origin: Origin) -> None:
        if len(self._idle_origins) >= MAX_IDLE_ORIGINS:
            self._idle_origins.pop(next(iter(self._idle_origins))).abort()
        origin.relay, origin.expiry = None, monotonic() + IDLE_ORIGIN_SECONDS
        if self._is_full:
            origin.resume()
        self._idle_origins[url] = origin

    def finish_request(self, keeps_alive: bool) -> None:
        self.relay = self._request = self._url = None
        if not keeps_alive or self.hub.is_draining:
            self.close()
        elif self._parser.events or self._is_paused or self.has_ended:
            self.advance()

    def fail_with(self, error: Exception) -> None:
        if self._is_closing:
            return
        if isinstance(error, Blocked):
            method = self._request.method if self._request else None
            try:
                self.hub.journal.refuse(self.caller, method, self._url, error)
            except Exception:
                logger.exception("on_decision failed")
            self._reply(Fault.of_refusal(error))
        elif isinstance(error, BadMessage):
            self.fail(Fault.of_bad_request(error))
        elif isinstance(error, httpx.TransportError):
            self.fail(Fault.of_dialling(error))
        else:
            logger.error("The proxy failed to handle a request", exc_info=error)
            self.fail(replies.INTERNAL_ERROR)

    def fail(self, fault: Fault) -> None:
        if not self._is_closing:
            method = self._request.method if self._request else None
            self.hub.journal.fail(self.caller, method, self._url, fault)
            self._reply(fault)

    def close(self) -> None:
        """Send what is buffered, then close."""
        if self._is_closing:
            return
        self._stop()
        if self.has_ended:
            self.transport.close()
        else:
            # Closing with input unread would reset the connection, and lose our last words.
            self.write_eof()
            self.adjust_reading()
        is_flushed = self.transport.is_closing() or not self.transport.get_write_buffer_size()
        idle_seconds = self.hub.limits.idle_seconds
        self._deadline = monotonic() + min(idle_seconds, LINGER_SECONDS if is_flushed else inf)
        if is_flushed:
            self.hub.mark_spare(self)

    # What the hub calls

    def abort(self) -> None:
        self._stop()
        self.transport.abort()

    def turn_away(self) -> None:
        self.fail(replies.PROXY_IS_FULL)
        self.abort()

    def drain(self) -> None:
        """Close now if nothing is in progress. A new connection still gets its first request."""
        if self.relay is None and self._bytes and not self._head_has_begun:
            self.close()
            self.transport.close()

    def review(self) -> None:
        """Apply a new policy to whatever is open."""
        self._close_idle_origins(inf)
        if self.relay is not None:
            gate = self.hub.gates.find(self.relay.request.credentials)
            if gate is None:
                self.fail(replies.UNKNOWN_CLIENT)
                return
            try:
                self.relay.review(gate)
            except Blocked as refusal:
                self.fail_with(refusal)

    def check_time(self, now: float) -> None:
        relay, lifetime = self.relay, self.hub.limits.max_connection_seconds
        if self._idle_origins:
            self._close_idle_origins(now)
        is_too_old = lifetime is not None and now - self._started >= lifetime
        if self._is_closing:
            if now >= self._deadline or is_too_old:
                self.abort()
        elif is_too_old and relay is not None:
            self._exceed(Reason.DEADLINE, f"max_connection_seconds={lifetime:g}")
        elif isinstance(relay, Tunnel) and relay.is_shut and now >= relay.hello_deadline:
            relay.refuse_silence()
        elif now >= self._deadline or is_too_old:
            if self._is_full or (relay is None and not self._head_has_begun):
                self.abort()
            elif relay is None or (relay.wants_body and not self._is_paused):
                self.fail(replies.SLOW_REQUEST)
            elif isinstance(relay, Tunnel) and relay.has_replied:
                self.abort()
            else:
                self.fail(replies.SLOW_RESPONSE)

    def _begin(self, request: Request) -> None:
        hub = self.hub
        self._request, self._head_has_begun = request, False
        self._deadline = monotonic() + hub.limits.idle_seconds
        gate = hub.gates.find(request.credentials)
        if gate is None:
            self.caller = self.caller._replace(client=None)
            self.fail(replies.UNKNOWN_CLIENT)
            return
        if gate.name != self.caller.client:
            self.caller = self.caller._replace(client=gate.name)
            self._close_idle_origins(inf)
        if not hub.assign(self, gate.name or self.caller.peer):
            self.fail(replies.CLIENT_IS_FULL)
            return
        try:
            if request.method == b"CONNECT":
                self._url = tunnel_destination(request.target)
                relay = self.relay = Tunnel(self, gate, request, self._url)
                if self._is_within_caps():
                    relay.start()
                    if self._parser.rest:
                        relay.from_client(self._parser.rest)
            else:
                self._url, path = plain_destination(request.target)
                self.relay = Exchange(self, gate, request, self._url)
                self.relay.path = path
                if self._is_within_caps():
                    self.relay.start()
        except Exception as error:
            self.fail_with(error)

    def _count_upload(self, size: int) -> bool:
        self.hub.bytes_up += size
        if self.relay is not None:
            return self._spend(size)
        self._bytes += size  # judged once the head has said where it is going
        return True

    def _spend(self, size: int) -> bool:
        self._bytes += size
        self._deadline = monotonic() + self.hub.limits.idle_seconds
        return self._is_within_caps()

    def _is_within_caps(self) -> bool:
        hub = self.hub
        each, total = hub.limits.max_connection_bytes, hub.limits.max_total_bytes
        if each is not None and self._bytes > each:
            self._exceed(Reason.TOO_MANY_BYTES, f"max_connection_bytes={each}")
        elif total is not None and hub.bytes_up + hub.bytes_down > total:
            self._exceed(Reason.TOO_MANY_BYTES, f"max_total_bytes={total}")
        return not self._is_closing

    def _exceed(self, reason: Reason, cap: str) -> None:
        assert self._url is not None
        self.fail_with(
            self._url.refusal(reason, f"it passed the proxy's {cap}.", kind=BudgetExceeded)
        )

    def _reply(self, fault: Fault) -> None:
        request = self._request
        if request is None:
            self.write(fault.reply())
        elif self.relay is None or not self.relay.has_replied:
            self.write(fault.reply(request.token, with_body=request.method != b"HEAD"))
        self.close()

    def _stop(self) -> None:
        self._is_closing = True
        relay, self.relay = self.relay, None
        if relay is not None:
            relay.abort()
        if self._idle_origins:
            self._close_idle_origins(inf)

    def _close_idle_origins(self, now: float) -> None:
        for url, origin in list(self._idle_origins.items()):
            if origin.expiry <= now:
                del self._idle_origins[url]
                origin.abort()
