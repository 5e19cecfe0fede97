"""A guarded `aiohttp.ClientSession`.

aiohttp still writes requests, parses responses, keeps the pool and follows redirects. The guard
goes in at four places: a middleware for each hop (`aiohttp_chain`), a connector that opens every
connection with `dial` (`aiohttp_connector`), bounds on what the parser is fed (`aiohttp_protocol`),
and a response whose body is decoded within the budgets (`aiohttp_response`).
"""

import re
from collections.abc import Sequence
from typing import Annotated, Any

from safefetch.adapters.aiohttp_chain import Chain, SessionRules, proxy_setting
from safefetch.adapters.aiohttp_connector import GuardedConnector
from safefetch.adapters.aiohttp_protocol import MAX_PATH_SEGMENTS, check_path
from safefetch.adapters.aiohttp_response import ClientResponse, response_class_over
from safefetch.adapters.urls import as_browsers_read
from safefetch.errors import Blocked, Reason, needs_extra
from safefetch.http1.decoding import decodable
from safefetch.net.trust import context_for
from safefetch.rules.budget import MAX_FRAMING_BYTES, Caps
from safefetch.rules.chain import basic_credentials
from safefetch.rules.url import parse_url
from safefetch.settings import Settings, SocketOptions, documented

with needs_extra("aiohttp"):
    import aiohttp
    from aiohttp.typedefs import StrOrURL
    from yarl import URL

_NOT_GIVEN = aiohttp.helpers.sentinel
_BUDGETS = frozenset(Caps._fields)
_USERINFO = re.compile(r"(\w+://)([^/?#]*)@")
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

    ATTRS = aiohttp.ClientSession.ATTRS | {"_session_rules", "_has_base", "_usual_limits"}

    @documented(SessionSettings, send_credentials=True)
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
        self._session_rules = SessionRules(settings)
        self._has_base = base_url is not None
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
        self._usual_limits = self._limits(_NOT_GIVEN, {})

    async def _request(
        self,
        method: str,
        str_or_url: StrOrURL,
        *,
        timeout: Any = _NOT_GIVEN,
        middlewares: Sequence[aiohttp.ClientMiddlewareType] | None = None,
        auto_decompress: bool | None = None,
        max_redirects: int = 0,  # none, as max_hops counts them
        **options: Any,
    ) -> aiohttp.ClientResponse:
        """Where `get`, `post`, `request`, `ws_connect` and the rest all lead."""
        if timeout is _NOT_GIVEN and _BUDGETS.isdisjoint(options):
            caps, timeout = self._usual_limits
        else:
            caps, timeout = self._limits(timeout, options)
        text = str(str_or_url)
        if isinstance(str_or_url, str):
            str_or_url = text = as_browsers_read(text, self._has_base)
        if len(text) > MAX_PATH_SEGMENTS:
            self._check_long_url(text)
        decodes = self.auto_decompress if auto_decompress is None else auto_decompress
        chain = Chain(self._session_rules, caps, decodes, options)
        theirs = self._middlewares if middlewares is None else middlewares
        if "@" in text and (parts := _USERINFO.match(text)):
            # aiohttp would raise ValueError for some, and the URL's author chooses them.
            bare = parts[1] + text[parts.end() :]
            str_or_url = URL(bare, encoded=True) if isinstance(str_or_url, URL) else bare
            chain.authorization = basic_credentials(parts[2]).decode() if parts[2] else None
        try:
            return await super()._request(
                method,
                str_or_url,
                timeout=timeout,
                middlewares=(chain.outermost, *theirs, chain.innermost)
                if theirs
                else (chain.innermost,),
                auto_decompress=False,  # the body is decoded within the budget
                max_redirects=max_redirects,
                **options,
            )
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError, TimeoutError) as error:
            if isinstance(error, Blocked):
                raise
            if not isinstance(error, TimeoutError):
                raise self._session_rules.reported(_why_invalid(str(error.args[0]))) from None
            if chain.attempt is None or error.args:
                raise
            chain.attempt.fail(error)  # the caller's `total` ran out outside the chain's own wait

    def _limits(self, timeout: Any, options: dict[str, Any]) -> tuple[Caps, aiohttp.ClientTimeout]:
        """A call's budgets, which are taken out of `options`, and its timeout."""
        is_own = timeout is not _NOT_GIVEN or self.timeout is not aiohttp.client.DEFAULT_TIMEOUT
        if timeout is _NOT_GIVEN:
            timeout = self.timeout
        elif not isinstance(timeout, aiohttp.ClientTimeout):
            timeout = aiohttp.ClientTimeout(total=timeout)
        waits = timeout.total, timeout.connect, timeout.sock_read, timeout.sock_connect
        longest = max(filter(None, waits), default=None) if is_own else None
        budgets = {name: options.pop(name) for name in _BUDGETS.intersection(options)}
        caps = self._session_rules.chain.caps_for(longest, budgets)
        if not is_own and caps.budget_seconds is not None:
            # The deadline takes the place of aiohttp's five minutes.
            timeout = aiohttp.ClientTimeout(sock_connect=timeout.sock_connect)
        return caps, timeout

    def _check_long_url(self, text: str) -> None:
        """Before aiohttp's cookie jar sees it. The scheme and any base URL are judged later."""
        is_relative = "://" not in text.partition("?")[0]
        rest = f"relative.invalid/{text}" if is_relative else text.partition("://")[2]
        try:
            check_path(parse_url(f"http://{rest}"))
        except Blocked as error:
            raise self._session_rules.reported(error) from None


def _why_invalid(text: str) -> Blocked:
    """The refusal for a URL that aiohttp would not take."""
    try:
        url = parse_url(text)
    except Blocked as error:
        return error
    return url.refusal(Reason.INVALID_URL, "aiohttp cannot read it.")
