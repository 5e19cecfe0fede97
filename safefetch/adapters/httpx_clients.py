"""The clients, apart from whether they extend httpx's classes or httpx2's."""

from collections.abc import Callable, Mapping
from http.cookiejar import CookieJar
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypedDict, Unpack

from safefetch.adapters.cookie_jar import JarLimits, cookie_header
from safefetch.adapters.guard import TransportOptions
from safefetch.adapters.httpx_transports import (
    AboveAsyncWrapper,
    AboveSyncWrapper,
    SyncTransport,
    Transport,
)
from safefetch.adapters.urls import as_browsers_read
from safefetch.settings import documented

_AS_IN_HTTPX = "As in httpx."
_STAND_IN = "host.invalid"


class _HttpxOptions(TypedDict, total=False):
    """What is handed to httpx's client. `Any` stands where the two families have a class each."""

    auth: Annotated[Any, None, _AS_IN_HTTPX]
    base_url: Annotated[Any, "", _AS_IN_HTTPX]
    default_encoding: Annotated[str | Callable[[bytes], str | None], "utf-8", _AS_IN_HTTPX]
    event_hooks: Annotated[Mapping[str, list[Callable[..., Any]]] | None, None, _AS_IN_HTTPX]
    follow_redirects: Annotated[bool, False, _AS_IN_HTTPX]
    headers: Annotated[Any, None, _AS_IN_HTTPX]
    max_redirects: Annotated[int, 20, "As in httpx; max_hops applies too."]
    params: Annotated[Any, None, _AS_IN_HTTPX]
    timeout: Annotated[Any, 5.0, "As in httpx. Above 30, it is also the default budget_seconds."]


class ClientOptions(TransportOptions, _HttpxOptions, total=False):
    """What the clients take."""

    cookies: Annotated[Any, None, "As in httpx. The jar drops old cookies as a browser's does."]
    http1: Annotated[Literal[True], True, "Always on."]
    http2: Annotated[Literal[False], False, "Always off."]
    trust_env: Annotated[bool, True, "When off, SSL_CERT_FILE and SSL_CERT_DIR are not read."]
    wrap_transport: Annotated[
        Callable[[Any], Any] | None,
        None,
        "A function from the guarded transport to one that wraps it, such as a cache or retries.",
    ]


_REJECTED = {
    "transport": "it would replace the guard; pass wrap_transport= for a cache or retries",
    "mounts": "a mounted transport would be used in place of the guard",
    "uds": "a Unix socket has no address to judge",
    "http2": "the budgets are kept for each connection, so it speaks HTTP/1.1",
}


class BoundedCookies:
    """Mixed into each family's `Cookies`, to bound what servers can store."""

    jar: CookieJar

    def __init__(self, cookies: Any = None) -> None:
        super().__init__(cookies)  # type: ignore[call-arg]
        self._limits = JarLimits()

    def extract_cookies(self, response: Any) -> None:
        if lines := response.headers.get_list("set-cookie"):
            self._limits.store(self.jar, *_cookie_scope(response.request.url), lines)


def _cookie_scope(url: Any) -> tuple[str, str, str]:
    """The origin, host and path, as a cookie jar reads them."""
    netloc, host = url.netloc.decode("ascii"), url.raw_host.decode("ascii")
    path = url.raw_path.partition(b"?")[0].decode("ascii")
    return f"{url.scheme}://{netloc}", f"[{host}]" if ":" in host else host, path


class GuardedClient:
    """Only known options reach httpx, so one that a later version adds cannot skip the guard."""

    _transport_class: ClassVar[type[Transport]]
    _cookies_class: ClassVar[type[BoundedCookies]]
    _cookies: Any

    @documented(ClientOptions, send_credentials=True)
    def __init__(self, **options: Unpack[ClientOptions]) -> None:
        """Make a client. `transport`, `mounts`, `uds` or an unknown keyword raises `TypeError`."""
        given: dict[str, Any] = dict(options)
        for name, why in _REJECTED.items():
            if given.pop(name, None):
                raise TypeError(f"a safefetch client does not take {name}=: {why}")
        if not given.pop("http1", True):
            raise TypeError("a safefetch client does not take http1=False: it speaks HTTP/1.1")
        trust_env = given.pop("trust_env", True)
        if not trust_env and given.get("verify", True) is True:
            import certifi

            given["verify"] = certifi.where()
        own = {name: given.pop(name) for name in _HttpxOptions.__optional_keys__ & given.keys()}
        cookies, wrap = given.pop("cookies", None), given.pop("wrap_transport", None)
        transport: Any = self._transport_class(**given)
        if wrap is not None:
            transport = _wrapped(transport, wrap)
        # Given a transport, httpx ignores the proxy variables.
        super().__init__(**own, transport=transport, trust_env=trust_env)  # type: ignore[call-arg]
        self._cookies = self._cookies_class(cookies)

    def _add_cookies(self, request: Any, extra: Any = None) -> Any:
        """httpx would copy the whole jar, up to three times, to do this."""
        jar = self._cookies.jar
        if (extra or jar._cookies) and request.url.raw_host:
            extra_jar = self._cookies_class(extra).jar if extra else None
            header = cookie_header(jar, *_cookie_scope(request.url), extra_jar)
            if header and "cookie" not in request.headers:
                request.headers["Cookie"] = header
        return request

    if not TYPE_CHECKING:  # so that callers keep httpx's own signatures

        @property
        def cookies(self):
            """Cookie values to include when sending requests."""
            return self._cookies

        @cookies.setter
        def cookies(self, cookies):
            self._cookies = self._cookies_class(cookies)

        def build_request(self, method, url, *, cookies=None, **options):
            """Build a request as httpx does, from any URL that `check_url` would pass."""
            if isinstance(url, str):
                url = as_browsers_read(url, has_base=bool(self.base_url.raw_host))
            try:
                request = super().build_request(method, url, **options)
            except UnicodeError:
                # httpx cannot decode some hosts, such as emoji, though nothing needs it to.
                given = type(self.base_url)(url)
                if b"xn--" not in given.raw_host:
                    raise
                request = super().build_request(method, given.copy_with(host=_STAND_IN), **options)
                request.url = request.url.copy_with(host=given.raw_host.decode("ascii"))
                if request.headers["Host"].startswith(_STAND_IN):
                    request.headers["Host"] = given.netloc.decode("ascii")
            return self._add_cookies(request, cookies)

        # These two are private to httpx. If they change, it copies the jar again, and no more.

        def _merge_cookies(self, cookies=None):
            return None

        def _build_redirect_request(self, request, response):
            build = super()._build_redirect_request.__func__
            return self._add_cookies(build(_WithoutCookies(self), request, response))


class _WithoutCookies:
    """A client as httpx's own methods see it, but for its jar."""

    cookies = None

    def __init__(self, client: Any) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)


def _wrapped(transport: Transport, wrap: Callable[[Any], Any]) -> Any:
    is_sync = isinstance(transport, SyncTransport)
    wrapper, method = wrap(transport), "handle_request" if is_sync else "handle_async_request"
    if not hasattr(wrapper, method):
        kind = type(wrapper).__name__
        raise TypeError(f"wrap_transport must return a transport with {method}(), not {kind}")
    return (AboveSyncWrapper if is_sync else AboveAsyncWrapper)(transport, wrapper)
