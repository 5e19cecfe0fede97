"""One client's connection, from its first byte to its close. An audit starts here.

`_serve` is one coroutine. For each request it calls `_admit`, which makes every check that needs
no lookup, and `_dial`, which resolves, judges and connects. Only then does a `Tunnel` or a
`PlainExchange` move any bytes. Whatever ends a connection early (a refusal, a limit, a reload, a
shutdown) is an exception in that coroutine, and `_fail` reports it.
"""

from __future__ import annotations

import socket
from math import inf
from time import monotonic

from safefetch.errors import Blocked, BudgetExceeded, Reason
from safefetch.http1.framing import BadMessage
from safefetch.http1.requests import (
    RequestHead,
    RequestParser,
    plain_destination,
    site_inside_tunnel,
    tunnel_destination,
)
from safefetch.proxy.channel import Channel, Splicer, channel_to
from safefetch.proxy.checks import Authenticator, ClientChecks
from safefetch.proxy.decision_log import DecisionLog, Subject
from safefetch.proxy.exchange import NoResponse, PlainExchange
from safefetch.proxy.idle_servers import IdleServers
from safefetch.proxy.limits import Limits
from safefetch.proxy.poller import Poller, SocketTask, Stop, next_event
from safefetch.proxy.replies import ErrorReply, reply_for
from safefetch.proxy.slots import Slots
from safefetch.proxy.tunnel import Tunnel
from safefetch.rules.chain import IDEMPOTENT_METHODS
from safefetch.rules.tunnels import check_site
from safefetch.rules.url import Url

LINGER_SECONDS = 5.0
QUIET_SECONDS = 1.0


class ProxyState:
    """What the connections of one proxy have in common."""

    def __init__(self, log: DecisionLog) -> None:
        self.log, self.splicer = log, Splicer()
        self.slots: Slots[ProxyConnection] = Slots()
        self.bytes_up = self.bytes_down = 0
        self.is_draining = False

    def configure(self, authenticator: Authenticator, limits: Limits, is_shared: bool) -> None:
        """At the start, and on each reload."""
        self.authenticator, self.limits = authenticator, limits.fitted()
        self.caps_bytes = (limits.max_connection_bytes, limits.max_total_bytes) != (None, None)
        self.slots.configure(self.limits, is_shared)


class _Reloaded(Exception):
    """The policy changed while a server was being dialled."""


class ProxyConnection:
    __slots__ = (
        "_bytes", "_checks", "_connect", "_exchange", "_idle_servers", "_is_dialling",
        "_is_transparent", "_peer", "_poller", "_request", "_requests", "_server", "_shared",
        "_site", "_started", "_task", "_tunnel", "_url", "client",
    )  # fmt: skip

    def __init__(
        self, sock: socket.socket, peer: str, shared: ProxyState, poller: Poller, first: bytes = b""
    ) -> None:
        """`first` is a CONNECT request that stands for the known destination of `sock`."""
        self._peer, self._shared, self._poller = peer, shared, poller
        self._is_transparent, self._is_dialling, self._bytes = bool(first), False, 0
        self._checks: ClientChecks | None = None  # of the latest request's client
        self._connect: RequestHead | None = None  # the CONNECT, once its tunnel is open
        self._request: RequestHead | None = None  # the one in progress, as are the next five
        self._url: Url | None = None  # where it goes
        self._site: Url | None = None  # what it asks that server for, if it is inside a tunnel
        self._server: Channel | None = None
        self._exchange: PlainExchange | None = None
        self._tunnel: Tunnel | None = None
        self._requests = RequestParser(shared.limits.max_header_bytes)
        self._requests.buffer = first
        self._idle_servers = IdleServers()
        self._task = SocketTask(self._serve())
        self.client = Channel(sock, poller, self._task, self._count_upload)
        self.client.on_end = self._on_client_end
        self._started = self.client.last_active

    async def _serve(self) -> None:
        shared = self._shared
        try:
            try:
                shared.slots.admit(self)
                deadline = self._started + shared.limits.header_seconds
                while True:
                    request = await self._next_request(deadline)
                    url, path, waived = self._admit(request)
                    if request.method == b"CONNECT":
                        server = await self._dial(url, may_forward=False)
                        tunnel = self._open_tunnel(server, url, waived)
                        report = self._allow if waived is None else None  # once is enough
                        if await tunnel.judge_opening(shared.limits.header_seconds, report):
                            break
                        self._idle_servers.keep(url, server)  # plain requests follow
                        self._server = None
                    elif await self._serve_plain(request, url, path, waived):
                        break
                    self._end_request()
                    deadline = inf
                if self._tunnel is not None:
                    await self._tunnel.copy(shared.splicer)
            except Stop as stop:
                if stop.error is None:
                    raise
                self._fail(stop.error)
            except Exception as error:
                self._fail(error)
            finally:
                self._requests.buffer = b""
                self._end_request()
                if self._idle_servers:
                    self._idle_servers.close()
            if self.client.backlog or not self.client.has_ended:
                await self._linger()
        except Stop:
            pass
        finally:
            self.client.close()
            shared.slots.release(self)

    async def _next_request(self, deadline: float) -> RequestHead:
        client, parser = self.client, self._requests
        while client.backlog:
            await next_event()
        while not (parser.buffer and (request := parser.next_request())):
            if client.received:
                parser.buffer += client.take()
                continue
            if parser.buffer:
                deadline = min(deadline, monotonic() + self._shared.limits.header_seconds)
            if client.has_ended or (self._shared.is_draining and deadline == inf):
                raise Stop
            if deadline != inf and monotonic() >= deadline:
                raise _slow_request() if parser.buffer else Stop
            if self._checks is None:
                self._shared.slots.set_spare(self, True)
            await next_event(deadline)
        return request

    def _admit(self, request: RequestHead) -> tuple[Url, bytes, Blocked | None]:
        """Who asks, for what, and whether they may. Raises, or returns a destination and path.

        The last value is a refusal that report mode lets pass.
        """
        shared, previous, path = self._shared, self._checks, b""
        self._request = request
        checks = self._checks = shared.authenticator.find(self._credentials(), self._peer)
        if self._connect is not None:
            if request.method == b"CONNECT":
                raise BadMessage("it asks for a tunnel inside a tunnel")
            url = tunnel_destination(self._connect.target)
            self._site, path = site_inside_tunnel(request)
        elif request.method == b"CONNECT":
            url = tunnel_destination(request.target)
        else:
            url, path = plain_destination(request.target)
        self._url = url
        if checks is None:
            raise _needs_credentials(self._credentials())
        if previous is None:
            shared.bytes_up += self._bytes
        if checks is not previous:
            shared.slots.assign(self, checks.owner)
        if self._idle_servers and (checks is not previous or request.method == b"CONNECT"):
            self._idle_servers.close()
        waived = checks.admit(url)
        if self._site is not None:
            waived = checks.apply(check_site, url, self._site.name)
        if shared.caps_bytes:
            self._check_bytes()
        return url, path, waived

    async def _dial(self, url: Url, may_forward: bool) -> Channel:
        """A new connection for the request. A reload meanwhile starts it afresh."""
        until = monotonic() + self._shared.limits.connect_seconds
        slots, self._is_dialling = self._shared.slots, True
        while True:
            assert self._checks is not None
            owner = self._checks.owner
            took_slot = slots.begin_dial(self, owner)
            try:
                stream = await self._checks.dial(url, until, whole=may_forward)
                break
            except Stop as stop:
                if not isinstance(stop.error, _Reloaded):
                    raise
            finally:
                if took_slot:
                    slots.end_dial(owner)
        server = self._server = channel_to(stream, self._poller, self._task, self._count_download)
        self._is_dialling = False
        if server.received:
            self._count_download(len(server.received))
        return server

    def _open_tunnel(self, server: Channel, url: Url, waived: Blocked | None) -> Tunnel:
        client = self.client
        self._allow(waived)
        if not self._is_transparent:
            client.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        client.received, self._requests.buffer = self._requests.buffer + client.received, b""
        assert self._checks is not None
        self._connect, self._tunnel = self._request, Tunnel(client, server, url, self._checks)
        return self._tunnel

    async def _serve_plain(
        self, request: RequestHead, url: Url, path: bytes, waived: Blocked | None
    ) -> bool:
        """Whether it was the connection's last request."""
        site, may_forward = self._site or url, self._connect is None
        if site.scheme != "http":
            raise BadMessage("an https URL needs a CONNECT tunnel")
        kept = self._server = self._idle_servers.take(url)
        if self._idle_servers and self._shared.slots.is_crowded():
            self._idle_servers.close()
        while True:
            server = kept or await self._dial(url, may_forward)
            if may_forward or waived or not kept:  # a tunnel's connection was reported already
                self._allow(waived)
            assert self._checks is not None
            checks = self._checks
            upstream = checks.forwarder_for(url) if may_forward and checks.upstreams else None
            exchange = self._exchange = PlainExchange(self.client, server, self._requests, request)
            if self._shared.is_draining:
                exchange.end_after_this()
            try:
                await exchange.run(site, path, upstream, self._shared.splicer)
                break
            except NoResponse:
                # A server may close a kept connection at the very moment that it is used again.
                is_safe = request.method.decode() in IDEMPOTENT_METHODS
                if not (kept and is_safe and request.fields.length == 0):
                    raise
                server.close()
                kept = self._server = self._exchange = None
        if exchange.is_upgraded:
            self._tunnel = Tunnel(self.client, server, url, checks)
            return True
        if exchange.keeps_server and checks is self._checks and not exchange.is_last:
            self._idle_servers.keep(url, server)
            self._server = None
        return exchange.is_last

    def _allow(self, waived: Blocked | None) -> None:
        assert self._server is not None
        self._shared.log.allow(self._subject(), self._server.address, waived)

    def _fail(self, error: Exception) -> None:
        """Report an error, and tell the client in whatever way is still open."""
        reply, request = reply_for(error), self._request
        self._shared.log.fail(self._subject(), error, reply)
        if self._tunnel and self._tunnel.farewell:
            self.client.write(self._tunnel.farewell)
        if self._is_transparent and (self._tunnel or not self._connect):
            self.client.is_mid_stream = True  # it may speak any protocol, so it can only be reset
        if self.client.is_mid_stream or self.client.sink:  # lingering would swallow an upload
            raise Stop
        if request is None:
            self.client.write(reply.encode(b"", with_body=True))
        elif not (self._tunnel or (self._exchange and self._exchange.has_replied)):
            self.client.write(reply.encode(request.fields.token, request.method != b"HEAD"))

    async def _linger(self) -> None:
        """Wait for the client to close. Closing with input unread would lose our last words."""
        client, slots, deadline = self.client, self._shared.slots, inf
        client.write_end()
        while self in slots.clients and (client.backlog or not client.has_ended):
            if deadline == inf and not client.backlog:
                deadline = monotonic() + LINGER_SECONDS
                slots.assign(self, None)
                slots.set_spare(self, True)
            if monotonic() >= deadline:
                return
            client.take()
            await next_event(deadline)

    # What the proxy calls

    def abort(self, reply: ErrorReply | None = None) -> None:
        """Close at once, with these last words if they can be sent."""
        self._task.stop(reply)
        self._task.stop()

    def drain(self, client_has_gone: bool) -> None:
        """Close as soon as nothing is in progress. A new connection still gets its request."""
        client, server = self.client, self._server
        if self._exchange is not None:
            self._exchange.end_after_this()
        self._task.wake()
        has_nothing_more = client_has_gone and client.has_ended and not client.received
        if has_nothing_more and server is not None and not server.has_unsent():
            self._task.stop()

    def review(self) -> None:
        """Judge whatever is open by the policy of a reload."""
        self._idle_servers.close()
        if self._url is None:
            return
        checks = self._shared.authenticator.find(self._credentials(), self._peer)
        try:
            if checks is None:
                raise _needs_credentials(self._credentials())
            checks.check_again(self._url, self._server.address if self._server else None)
            if self._site is not None:
                checks.apply(check_site, self._url, self._site.name)
            if self._tunnel is not None and self._exchange is None:
                self._tunnel.review(checks)
        except Exception as error:
            self._task.stop(error)
        else:
            self._checks = checks
            if self._is_dialling:
                self._task.stop(_Reloaded())

    def check_time(self, now: float) -> None:
        """Called at each tick, which costs less than a timer that moves with every read."""
        limits, client, server = self._shared.limits, self.client, self._server
        if self._idle_servers:
            self._idle_servers.close(now)
        silence = now - max(client.last_active, server.last_active if server else 0)
        patience, lifetime = limits.idle_seconds, limits.max_connection_seconds
        if client.has_ended and not client.backlog:
            patience = min(patience, limits.half_closed_seconds)
            if silence >= QUIET_SECONDS:
                self._shared.slots.set_spare(self, True)
        if lifetime is not None and now - self._started >= lifetime:
            cap = f"max_connection_seconds={lifetime:g}"
            self._task.stop(self._over(Reason.DEADLINE, cap) if self._url else None)
        elif silence >= patience:
            self._task.stop(self._timeout())
        elif now >= self._task.wake_at:
            self._task.wake()

    # Counting bytes and time

    def _count_upload(self, size: int) -> None:
        self._bytes += size
        if self._checks is not None:  # or a stranger could spend everyone's max_total_bytes
            shared = self._shared
            shared.bytes_up += size
            if shared.caps_bytes and self._url:  # a head is checked once it is read
                self._check_bytes()

    def _count_download(self, size: int) -> None:
        self._shared.bytes_down += size
        self._bytes += size
        if self.client.has_ended:
            self._shared.slots.set_spare(self, False)
        if self._shared.caps_bytes and self._url:
            self._check_bytes()

    def _on_client_end(self) -> None:
        if self._url and self.client.is_broken and self._tunnel is None:
            self._task.stop()
        elif self._url and not self.client.backlog:
            # A half-close and a client that has gone look alike until something is sent to it.
            self._shared.slots.set_spare(self, True)

    def _check_bytes(self) -> None:
        shared = self._shared
        each, total = shared.limits.max_connection_bytes, shared.limits.max_total_bytes
        if each is not None and self._bytes > each:
            raise self._over(Reason.TOO_MANY_BYTES, f"max_connection_bytes={each}")
        if total is not None and shared.bytes_up + shared.bytes_down > total:
            raise self._over(Reason.TOO_MANY_BYTES, f"max_total_bytes={total}")

    def _over(self, reason: Reason, cap: str) -> Blocked:
        assert self._url is not None
        return self._url.refusal(reason, f"it passed the proxy's {cap}.", kind=BudgetExceeded)

    def _timeout(self) -> ErrorReply | None:
        """The reply to a silence, if one is owed and can be sent."""
        if self._tunnel or self.client.backlog:
            return None
        if self._url is None:
            return _slow_request() if self._requests.buffer else None
        if self._requests.in_body and self._server and not self._server.backlog:
            return _slow_request()
        return ErrorReply(504, "connection_read_timeout", "The server was silent for too long.")

    # The request in progress, and connections kept for the next

    def _credentials(self) -> bytes:
        request = self._connect or self._request
        return request.fields.credentials if request else b""

    def _subject(self) -> Subject:
        name = self._checks.name if self._checks else None
        method = self._request.method if self._request else None
        return name, self._peer, method, self._url

    def _end_request(self) -> None:
        if self._server is not None:
            self._server.close()
        self.client.sink = self.client.splice = None  # what it still sends is for nobody
        self._request = self._url = self._site = self._server = self._exchange = self._tunnel = None


def _slow_request() -> ErrorReply:
    return ErrorReply(408, "http_request_error", "The request took too long to arrive.")


def _needs_credentials(given: bytes) -> ErrorReply:
    why = "The proxy needs a client's name and secret, as in http://name:secret@host:port."
    reason = "unknown_client" if given else "credentials_required"
    return ErrorReply(407, "http_request_denied", why, reason)
