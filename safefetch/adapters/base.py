"""The transports and clients, apart from which family's classes they extend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Unpack

import httpx

from safefetch.adapters.guard import Guard, TransportOptions
from safefetch.client.exchange import Exchange
from safefetch.net.runtime import BLOCKING, current_async_runtime, run_blocking


class Family(NamedTuple):
    """httpx's classes or httpx2's, which do not mix."""

    byte_stream: type[Any]
    response: Callable[..., Any]
    sync_body: Callable[[Exchange], Any]
    async_body: Callable[[Exchange], Any]
    translated: Callable[[httpx.RequestError], Exception]


class _Transport:
    _family: ClassVar[Family]

    def __init__(self, **options: Unpack[TransportOptions]) -> None:
        self._guard = Guard(options, self._family.byte_stream)

    def _response(self, exchange: Exchange, body: Any) -> Any:
        return self._family.response(
            exchange.status, headers=exchange.headers, stream=body, extensions=exchange.extensions
        )


class SyncTransport(_Transport):
    def handle_request(self, request: Any) -> Any:
        try:
            exchange = run_blocking(self._guard.send(request, BLOCKING))
        except httpx.RequestError as error:
            raise self._family.translated(error) from error.__cause__
        return self._response(exchange, self._family.sync_body(exchange))

    def close(self) -> None:
        self._guard.pool.close_idle()


class AsyncTransport(_Transport):
    async def handle_async_request(self, request: Any) -> Any:
        try:
            exchange = await self._guard.send(request, current_async_runtime())
        except httpx.RequestError as error:
            raise self._family.translated(error) from error.__cause__
        return self._response(exchange, self._family.async_body(exchange))

    async def aclose(self) -> None:
        self._guard.pool.close_idle()


_CLIENT_OPTIONS = frozenset({
    "auth", "base_url", "cookies", "default_encoding", "event_hooks", "follow_redirects",
    "headers", "max_redirects", "params", "timeout",
})  # fmt: skip
_REJECTED = {
    "transport": "it would replace the guard",
    "mounts": "a mounted transport would be used in place of the guard",
    "uds": "a Unix socket has no address to judge",
    "http2": "the budgets are kept for each connection, so it speaks HTTP/1.1",
}


class GuardedClient:
    """Only known options reach httpx, so one that a later version adds cannot skip the guard."""

    _transport_class: ClassVar[Callable[..., Any]]

    def __init__(self, **options: Any) -> None:
        for name, why in _REJECTED.items():
            if options.pop(name, None):
                raise TypeError(f"a safefetch client does not take {name}=: {why}")
        if not options.pop("http1", True):
            raise TypeError("a safefetch client does not take http1=False: it speaks HTTP/1.1")
        trust_env = options.pop("trust_env", True)
        if not trust_env and options.get("verify", True) is True:
            import certifi

            options["verify"] = certifi.where()
        own = {name: options.pop(name) for name in _CLIENT_OPTIONS & options.keys()}
        transport = type(self)._transport_class(**options)
        # Given a transport, httpx ignores the proxy variables.
        super().__init__(**own, transport=transport, trust_env=trust_env)  # type: ignore[call-arg]
