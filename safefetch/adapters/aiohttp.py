"""A guarded `aiohttp.ClientSession`.

aiohttp still writes requests, parses responses, keeps the pool and follows redirects. The guard
goes in at four places: a middleware for each hop (`aiohttp_chain`), a connector that opens every
connection with `dial` (`aiohttp_connector`), bounds on what the parser is fed (`aiohttp_protocol`),
and a response whose body is decoded within the budgets (`aiohttp_response`).
"""

from collections.abc import Sequence
from functools import lru_cache
from math import inf
from typing import Annotated, Any

from safefetch.adapters.aiohttp_chain import Chain, SessionRules, proxy_setting
from safefetch.adapters.aiohttp_connector import CachingRoute, GuardedConnector
from safefetch.adapters.aiohttp_errors import refusal
from safefetch.adapters.aiohttp_protocol import MAX_PATH_SEGMENTS, check_path
from safefetch.adapters.aiohttp_response import ClientResponse, response_class_over
from safefetch.adapters.redirects import ChainRules
from safefetch.adapters.urls import as_browsers_read
from safefetch.decisions import report_refusal
from safefetch.errors import Blocked, Reason, needs_extra
from safefetch.http1.decoding import decodable
from safefetch.net.trust import context_for
from safefetch.rules.budget import MAX_FRAMING_BYTES, Caps
from safefetch.rules.url import parse_url
from safefetch.settings import Settings, SocketOptions, documented

with needs_extra("aiohttp"):
    import aiohttp
    from aiohttp.typedefs import StrOrURL

# aiohttp's timer keeps the deadline. It is set a little late, since a loop's clock is coarse and
# what tells the deadline from the caller's own timeout is that it has passed.
_TIMER_DELAY = 0.02
_POOL_SETTINGS = ("limit", "limit_per_host", "keepalive_timeout", "force_close")
# So high that the bound on all framing comes first. aiohttp's 8 kB turns real sites away.
_MAX_LINE = 4 * MAX_FRAMING_BYTES


class SessionSettings(Settings, total=False):
    """The usual settings, and those that aiohttp takes on a `TCPConnector`."""

    limit: Annotated[int, 100, "The most connections in use at once. 0 lifts it."]
    limit_per_host: Annotated[int, 0, "The same for each host and port."]
    keepalive_timeout: Annotated[float | None, 15.0, "The seconds an idle connection is kept."]
    force_close: Annotated[bool, False, "Close each connection after one response."]
    ttl_dns_cache: Annotated[
        float | None,
        10,
        "The seconds a lookup's answer is kept; by default 0 with a resolver of your own. It is "
        "judged again for each connection.",
    ]
    local_address: Annotated[str | None, None, "The address to connect from."]
    socket_options: Annotated[SocketOptions | None, None, "Arguments for `setsockopt`."]


class _MaySubclass:
    """aiohttp warns of any subclass. But only a subclass passes for a session, and only one can
    keep a call's own `middlewares=` from replacing the guard."""

    def __init_subclass__(cls) -> None:
        pass


class ClientSession(_MaySubclass, aiohttp.ClientSession):
    """An `aiohttp.ClientSession` whose every request, redirect and WebSocket is guarded.

    It takes aiohttp's arguments, except `connector`, beside the keywords below. A call may carry
    its own `max_hops`, `budget_bytes` and `budget_seconds`. A refusal is both a
    `safefetch.Blocked` and an `aiohttp.ClientError`.

    Args:
        base_url: As in aiohttp.
        trust_env: Use the proxy variables, as `proxy="env"` does. `.netrc` is never read.

    Raises:
        TypeError: A keyword is unknown, or a connector was given.
        ValueError: A budget or the proxy's URL is not valid.
    """

    ATTRS = aiohttp.ClientSession.ATTRS | {"_session_rules", "_has_own_timeout"}

    @documented(SessionSettings)
    def __init__(
        self, base_url: StrOrURL | None = None, *, trust_env: bool = False, **options: Any
    ) -> None:
        if options.pop("connector", None) is not None:
            raise TypeError(
                "a connector would replace the guard: pass its limit, limit_per_host, "
                "keepalive_timeout, force_close and ttl_dns_cache to the session, and its ssl "
                "as verify"
            )
        names = options.keys() & SessionSettings.__optional_keys__
        settings = {name: options.pop(name) for name in names}
        proxy_auth = options.pop("proxy_auth", None)
        if proxy_auth is not None and settings.get("proxy"):
            settings["proxy"] = proxy_setting(settings["proxy"], proxy_auth)
        if trust_env and settings.get("proxy") is None:
            settings["proxy"] = "env"
        route = CachingRoute(settings)
        self._session_rules = SessionRules(ChainRules(settings), route, settings.get("on_decision"))
        self._has_own_timeout = options.get("timeout") is not None
        # These are slow the first time, which is better spent before any deadline starts.
        context = context_for(settings.get("verify", True), settings.get("cert"))
        decodable()
        parse_url("http://localhost/")
        pool = {name: settings[name] for name in _POOL_SETTINGS if name in settings}
        connector = GuardedConnector(context, loop=options.get("loop"), **pool)
        options = {"max_line_size": _MAX_LINE, "max_field_size": _MAX_LINE, **options}
        options["response_class"] = response_class_over(
            options.get("response_class", ClientResponse)
        )
        options["connector_owner"] = True
        super().__init__(base_url, connector=connector, **options)

    async def _request(
        self,
        method: str,
        str_or_url: StrOrURL,
        *,
        timeout: Any = aiohttp.helpers.sentinel,
        middlewares: Sequence[aiohttp.ClientMiddlewareType] | None = None,
        auto_decompress: bool | None = None,
        max_redirects: int = 0,  # none, as max_hops counts them
        **options: Any,
    ) -> aiohttp.ClientResponse:
        """Where `get`, `post`, `request`, `ws_connect` and the rest all lead."""
        rules = self._session_rules
        is_own_timeout = timeout is not aiohttp.helpers.sentinel
        if not is_own_timeout:
            timeout, is_own_timeout = self.timeout, self._has_own_timeout
        elif not isinstance(timeout, aiohttp.ClientTimeout):
            timeout = aiohttp.ClientTimeout(total=timeout)
        caps = rules.chain.caps_for(_longest(timeout) if is_own_timeout else None, options)
        for name in Caps._fields:
            options.pop(name, None)
        if caps.budget_seconds is not None:
            timeout = _with_deadline(timeout, caps.budget_seconds, is_own_timeout)
        chain = Chain(
            rules,
            caps,
            follows=options.get("allow_redirects", True),
            decodes=self.auto_decompress if auto_decompress is None else auto_decompress,
            is_websocket=_is_from_ws_connect(options),
        )
        if isinstance(str_or_url, str):
            str_or_url = as_browsers_read(str_or_url)
        if len(text := str(str_or_url)) > MAX_PATH_SEGMENTS:
            self._check_long_url(text)
        try:
            return await super()._request(
                method,
                str_or_url,
                timeout=timeout,
                middlewares=(*(self._middlewares if middlewares is None else middlewares), chain),
                auto_decompress=False,  # the body is decoded within the budget
                max_redirects=max_redirects,
                **options,
            )
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError, TimeoutError) as error:
            if isinstance(error, Blocked):
                raise
            if not isinstance(error, TimeoutError):
                raise self._reported(_why_invalid(str(error.args[0]))) from None
            if chain.attempt is None or error.args:
                raise
            chain.attempt.fail(error)  # aiohttp's timer struck outside the chain's own wait

    def _check_long_url(self, text: str) -> None:
        """Before aiohttp's cookie jar sees it. The scheme and any base URL are judged later."""
        is_relative = "://" not in text.partition("?")[0]
        rest = f"relative.invalid/{text}" if is_relative else text.partition("://")[2]
        try:
            check_path(parse_url(f"http://{rest}"))
        except Blocked as error:
            raise self._reported(error) from None

    def _reported(self, error: Blocked) -> Blocked:
        report_refusal(self._session_rules.on_decision, error)
        return refusal(error)


def _is_from_ws_connect(options: dict[str, Any]) -> bool:
    """Headers alone cannot say so, since they may come from whoever chose the URL."""
    is_unread = options.get("read_until_eof") is False
    return is_unread and aiohttp.hdrs.SEC_WEBSOCKET_KEY in (options.get("headers") or ())


def _why_invalid(text: str) -> Blocked:
    """The refusal for a URL that aiohttp would not take."""
    try:
        url = parse_url(text)
    except Blocked as error:
        return error
    return url.refusal(Reason.INVALID_URL, "aiohttp cannot read it.")


def _longest(timeout: aiohttp.ClientTimeout) -> float:
    waits = timeout.total, timeout.connect, timeout.sock_connect, timeout.sock_read
    return max(filter(None, waits), default=0)


def _with_deadline(
    timeout: aiohttp.ClientTimeout, seconds: float, is_own: bool
) -> aiohttp.ClientTimeout:
    """The same timeouts, ending at the deadline unless the caller's own `total` comes first."""
    if is_own and 0 < (timeout.total or 0) < seconds:
        return timeout
    return _timeout(seconds, timeout.connect, timeout.sock_read, timeout.sock_connect)


@lru_cache(maxsize=64)
def _timeout(seconds: float, *waits: float | None) -> aiohttp.ClientTimeout:
    connect, sock_read, sock_connect = waits
    total = seconds + _TIMER_DELAY if seconds < inf else None
    return aiohttp.ClientTimeout(total, connect, sock_read, sock_connect, ceil_threshold=inf)
