"""One client's connection: its requests in order, its flow control and its deadlines."""

from __future__ import annotations

import socket
from math import inf
from time import monotonic

import httpx

from safefetch.decisions import logger
from safefetch.errors import Blocked, BudgetExceeded, Reason
from safefetch.proxy import replies
from safefetch.proxy.channel import Channel
from safefetch.proxy.exchange import Exchange
from safefetch.proxy.hub import Hub
from safefetch.proxy.origin import Origin
from safefetch.proxy.parsing import RequestParser, ResponseParser
from safefetch.proxy.poller import READ
from safefetch.proxy.replies import Fault
from safefetch.proxy.tunnel import Tunnel
from safefetch.rules.forwarding import BadMessage, Request, plain_destination, tunnel_destination
from safefetch.rules.url import Url

# Connections to servers belong to one client connection, so no client gets another's bytes.
MAX_IDLE_ORIGINS = 4
IDLE_ORIGIN_SECONDS = 30.0
LINGER_SECONDS = 5.0
QUIET_SECONDS = 1.0


class Connection(Channel):
    def __init__(self, sock: socket.socket, peer: str, hub: Hub) -> None:
        super().__init__(sock, hub.poller)
        self.hub = hub
        self.caller: tuple[str | None, str] = (None, peer)
        self.requests = RequestParser(hub.limits.max_header_bytes)
        self.responses = ResponseParser()
        self.relay: Exchange | Tunnel | None = None
        self._tunnel: Tunnel | None = None  # the relay, once it is an open tunnel
        self._request: Request | None = None
        self._url: Url | None = None
        self._idle_origins: dict[Url, Origin] = {}
        self._bytes = 0
        self._started = self._last_progress = monotonic()
        self._awaits_head = True  # the first one, or the rest of one that has begun
        self._is_closing = False

    # What happens to the socket

    def on_data(self, data: bytes) -> None:
        if self._is_closing:
            return
        if self.relay is None:
            self.hub.bytes_up += len(data)
            self._bytes += len(data)  # held against the caps once the head says where it is for
            if not self._awaits_head:
                self._awaits_head, self._last_progress = True, monotonic()
        elif not self.count_upload(len(data)):
            return
        if self._tunnel is not None:
            self._tunnel.from_client(data)
        else:
            self.requests.buffer += data
            self.advance()

    def on_end(self) -> None:
        if self._is_closing:
            self._close_if_flushed()
        elif self._tunnel is not None:
            self._tunnel.client_ended()
        else:
            self.advance()
        if self.relay is not None:
            # A half-close and a client that has gone look alike until something is sent to it.
            self._last_progress = monotonic()
            self.hub.set_abandoned(self, not self.backlog)

    def on_lost(self) -> None:
        self.abort()

    def on_flushed(self) -> None:
        self._last_progress = monotonic()
        if self.is_broken:
            self.abort()
        elif self._is_closing:
            self._close_if_flushed()
        elif self.relay is None:
            self.advance()
        elif self.relay.origin is not None:
            self.relay.origin.set_reading(True)

    def on_fault(self, error: Exception) -> None:
        self.fail_with(error)

    # What a relay calls

    def advance(self) -> None:
        """Act on what the client has sent, and read on only if there is room for more."""
        parser = self.requests
        if self.relay is None and parser.buffer and not self.backlog:
            request = parser.next_request()
            if request is not None:
                self._begin(request)
        if self._is_closing or self._tunnel is not None:
            return
        relay = self.relay
        if relay is None:
            has_room = is_starved = not self.backlog
        elif parser.in_body and relay.origin is not None and not relay.origin.backlog:
            assert isinstance(relay, Exchange)
            relay.send_body(parser.next_body(), not parser.in_body)
            if self.relay is not relay:
                return
            has_room, is_starved = not relay.origin.backlog, parser.in_body
        else:
            has_room, is_starved = not parser.buffer, False
        if self.has_ended and is_starved:
            self.close()
        elif has_room != self.watching & READ:
            self.set_reading(has_room)

    def become_tunnel(self, tunnel: Tunnel) -> None:
        self._tunnel = tunnel
        if early := self.requests.buffer:
            self.requests.buffer = b""
            self.set_reading(True)
            tunnel.from_client(early)
        if self.has_ended and not self._is_closing:
            tunnel.client_ended()

    def count_upload(self, size: int) -> bool:
        """Whether these bytes may pass. If not, the connection has been failed."""
        self.hub.bytes_up += size
        return self._spend(size)

    def count_download(self, size: int) -> bool:
        self.hub.bytes_down += size
        return self._spend(size)

    def finish_request(self, exchange: Exchange, reusable: Origin | None) -> None:
        self.relay = self._request = self._url = None
        if reusable is None:
            self.responses = ResponseParser()
        else:
            if len(self._idle_origins) >= MAX_IDLE_ORIGINS:
                self._idle_origins.pop(next(iter(self._idle_origins))).close()
            reusable.expiry = self._last_progress + IDLE_ORIGIN_SECONDS
            self._idle_origins[exchange.url] = reusable
        if not exchange.keeps_client or self.hub.is_draining:
            self.close()
        elif self.requests.buffer or self.watching != READ:
            self._awaits_head = bool(self.requests.buffer)
            try:
                self.advance()
            except Exception as error:
                self.fail_with(error)

    def fail_with(self, error: Exception) -> None:
        if isinstance(error, Blocked):
            self._refuse(error)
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
        """Send the backlog, then close."""
        if not self._is_closing:
            self._stop()
            if not self.has_ended:
                # Closing with input unread would reset the connection, and lose our last words.
                self.write_end()
                self.set_reading(True)
                self._last_progress = monotonic()
            self._close_if_flushed()

    # What the hub calls

    def abort(self) -> None:
        is_cut = bool(self.backlog) or (self.relay is not None and self.relay.ends_with_close)
        if not self._is_closing:
            self._stop()
        self.close_socket(reset=is_cut)
        self.hub.release(self)

    def turn_away(self) -> None:
        self.fail(replies.PROXY_IS_FULL)
        self.abort()

    def drain(self) -> None:
        """Close now if nothing is in progress. A new connection still gets its first request."""
        if self.relay is None and not (self._awaits_head or self._is_closing):
            if self.backlog:
                self.close()
            else:
                self.abort()

    def review(self) -> None:
        """Apply a new policy to whatever is open."""
        self._close_idle_origins(inf)
        if self.relay is not None:
            gate = self.hub.gates.find(self.relay.request.fields.credentials)
            if gate is None:
                self.fail(replies.UNKNOWN_CLIENT)
                return
            try:
                self.relay.review(gate)
            except Blocked as refusal:
                self._refuse(refusal)

    def check_time(self, now: float) -> None:
        limits = self.hub.limits
        if self._idle_origins:
            self._close_idle_origins(now)
        lifetime = limits.max_connection_seconds
        if lifetime is not None and now - self._started >= lifetime:
            if self.relay is None:
                self.abort()
            else:
                self._exceed(Reason.DEADLINE, f"max_connection_seconds={lifetime:g}")
            return
        patience = limits.idle_seconds
        if self._is_closing and not self.backlog:
            patience = LINGER_SECONDS
        elif self._awaits_head and not self.backlog:
            patience = limits.header_seconds
        elif self.has_ended and not self.backlog:
            patience = min(patience, limits.half_closed_seconds)
            if now - self._last_progress >= QUIET_SECONDS:
                self.hub.set_abandoned(self, True)
        if now - self._last_progress >= patience:
            self._time_out()
        elif self._tunnel is not None:
            self._tunnel.check_time(now)

    def _begin(self, request: Request) -> None:
        hub = self.hub
        self._request, self._awaits_head = request, False
        gate = hub.gates.find(request.fields.credentials)
        if gate is None:
            self.caller = (None, self.caller[1])
            self.fail(replies.UNKNOWN_CLIENT)
            return
        if gate.name != self.caller[0]:
            self.caller = (gate.name, self.caller[1])
            self._close_idle_origins(inf)
        if not hub.assign(self, gate.name or self.caller[1]):
            self.fail(replies.CLIENT_IS_FULL)
        elif request.method == b"CONNECT":
            if self._idle_origins:
                self._close_idle_origins(inf)
            self._url = tunnel_destination(request.target)
            self.relay = Tunnel(self, gate, request, self._url)
            if self._spend(0):
                self.relay.dial()
        else:
            self._url, path = plain_destination(request.target)
            self.relay = Exchange(self, gate, request, self._url)
            if self._spend(0):
                idle = self._idle_origins.pop(self._url, None)
                if self._idle_origins and hub.is_crowded:
                    self._close_idle_origins(inf)
                self.relay.start(path, idle)

    def _spend(self, size: int) -> bool:
        self._bytes += size
        self._last_progress = monotonic()
        hub = self.hub
        if self.has_ended:
            hub.set_abandoned(self, False)
        each, total = hub.limits.max_connection_bytes, hub.limits.max_total_bytes
        if each is not None and self._bytes > each:
            self._exceed(Reason.TOO_MANY_BYTES, f"max_connection_bytes={each}")
        elif total is not None and hub.bytes_up + hub.bytes_down > total:
            self._exceed(Reason.TOO_MANY_BYTES, f"max_total_bytes={total}")
        return not self._is_closing

    def _exceed(self, reason: Reason, cap: str) -> None:
        assert self._url is not None
        why = f"it passed the proxy's {cap}."
        self._refuse(self._url.refusal(reason, why, kind=BudgetExceeded))

    def _time_out(self) -> None:
        relay = self.relay
        is_owed_reply = self._tunnel is None and (relay is not None or bool(self.requests.buffer))
        if self._is_closing or self.backlog or not is_owed_reply:
            self.abort()
        elif relay is None or (self.requests.in_body and relay.origin and not relay.origin.backlog):
            self.fail(replies.SLOW_REQUEST)
        else:
            self.fail(replies.SLOW_RESPONSE)

    def _refuse(self, refusal: Blocked) -> None:
        method = self._request.method if self._request else None
        try:
            self.hub.journal.refuse(self.caller, method, self._url, refusal)
        except Exception:
            logger.exception("on_decision failed")
        self._reply(Fault.of_refusal(refusal))

    def _reply(self, fault: Fault) -> None:
        request, relay = self._request, self.relay
        if relay is not None and relay.ends_with_close:
            self.abort()
            return
        if request is None:
            self.write(fault.reply())
        elif relay is None or not relay.has_replied:
            self.write(fault.reply(request.fields.token, with_body=request.method != b"HEAD"))
        self.close()

    def _stop(self) -> None:
        self._is_closing, self.move_in_bulk = True, None
        relay, self.relay, self._tunnel = self.relay, None, None
        if relay is not None:
            relay.abort()
        if self._idle_origins:
            self._close_idle_origins(inf)

    def _close_if_flushed(self) -> None:
        if self.backlog:
            return
        if self.has_ended:
            self.close_socket()
            self.hub.release(self)
        else:
            self.hub.mark_spare(self)

    def _close_idle_origins(self, now: float) -> None:
        for url, origin in list(self._idle_origins.items()):
            if origin.expiry <= now:
                del self._idle_origins[url]
                origin.close()
