"""requests on our engine: an adapter, and a session that nothing can route round it.

`SafeAdapter` is an `HTTPAdapter` whose "connection pool" is the engine. `HTTPAdapter.send` still
runs, so whatever patches it, as `responses` does, works unchanged, with the guard beneath it.
"""

from __future__ import annotations

import copy
import os
import re
import sys
from collections.abc import Generator, Mapping
from contextlib import suppress
from typing import Any, Unpack
from urllib.parse import urlsplit

import httpx

from safefetch import errors
from safefetch.adapters.cookie_jar import JarLimits, cookies_for
from safefetch.adapters.guard import Guard, TransportOptions
from safefetch.adapters.requests_cookies import RequestJar, cookie_host
from safefetch.adapters.requests_errors import before_the_body, refusal
from safefetch.adapters.requests_response import RawResponse, Response
from safefetch.adapters.requests_sending import Sender
from safefetch.adapters.urls import as_browsers_read
from safefetch.errors import Blocked, Reason
from safefetch.rules.chain import Request, redirected
from safefetch.rules.url import parse_url
from safefetch.settings import documented

with errors.needs_extra("requests"):
    import requests
    from requests.adapters import BaseAdapter, HTTPAdapter
    from requests.sessions import merge_setting
    from requests.utils import get_auth_from_url, prepend_scheme_if_needed, select_proxy
    from urllib3 import Retry

# requests never waits for a connection: it opens another.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=100)
_MALFORMED_URL = "http://%25/"  # requests can parse it, and the guard refuses it as invalid


class SafeAdapter(HTTPAdapter):
    """Guards the URLs that it is mounted for, on any `requests.Session`.

    Prefer `Session`. A stock session still sends `.netrc` passwords, and uses whichever adapter
    has the longest matching prefix.

    Args:
        max_retries: As for `HTTPAdapter`: a number, or a `urllib3.Retry`. A refusal is never
            retried, and a `Retry-After` longer than `budget_seconds` is not waited for.

    Raises:
        TypeError: A keyword is unknown.
    """

    __attrs__ = ["max_retries", "settings"]  # noqa: RUF012

    @documented(TransportOptions, send_credentials=True)
    def __init__(self, *, max_retries: int | Retry = 0, **settings: Unpack[TransportOptions]):
        """Take safefetch's settings, which hold for every request."""
        super().__init__(max_retries=max_retries)
        self.settings: Mapping[str, Any] = settings
        self._guard = Guard(settings, _LIMITS)

    def __setstate__(self, state: dict[str, Any]) -> None:
        SafeAdapter.__init__(self, max_retries=state["max_retries"], **state["settings"])

    def send(self, request: requests.PreparedRequest, *args: Any, **kwargs: Any) -> Any:
        """Send one request through the guard. It takes the arguments of `HTTPAdapter.send`.

        Raises:
            Blocked: It was refused. This is a `requests.ConnectionError` too.
            requests.RequestException: As in requests.
        """
        try:
            return super().send(request, *args, **kwargs)
        except httpx.RequestError as error:
            self._guard.report(error)
            cause = error.__cause__ if isinstance(error, Blocked) else error
            raise before_the_body(error, request) from cause

    def get_connection_with_tls_context(
        self,
        request: requests.PreparedRequest,
        verify: Any,
        proxies: dict[str, str] | None = None,
        cert: Any = None,
    ) -> Any:
        """What `HTTPAdapter.send` takes for a pool: the engine for this call's TLS and proxy."""
        changes: dict[str, Any] = {}
        if cert:
            changes["cert"] = tuple(cert) if isinstance(cert, list) else cert
        # requests puts the variable's value in place of True, which must not undo a setting.
        if not (verify is True or ("verify" in self.settings and verify == _ca_variable())):
            changes["verify"] = verify or False
        has_own_proxy = self.settings.get("proxy") is not None
        if proxies and not has_own_proxy and (proxy := select_proxy(request.url or "", proxies)):
            changes["proxy"] = prepend_scheme_if_needed(proxy, "http")
        try:
            engine = self._guard.engine_with(changes)
        except ValueError as error:
            if isinstance(verify, str) and not os.path.exists(verify):
                raise OSError(str(error)) from None  # as in requests
            if "proxy" in changes:
                raise requests.exceptions.InvalidProxyURL(str(error), request=request) from None
            raise
        return Sender(self._guard.rules, engine, request)

    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        """Nothing is left to do: the engine was chosen for `verify` and `cert`."""

    def request_url(self, request: requests.PreparedRequest, proxies: Any) -> str:
        """The path and query. The engine writes the whole URL when a proxy needs it."""
        return request.path_url

    def build_response(self, req: requests.PreparedRequest, resp: Any) -> requests.Response:
        """The response to hand back, from the engine's answer or from a mock's."""
        if not isinstance(resp, RawResponse):
            return super().build_response(req, resp)
        response = Response(req, resp)
        response.connection = self
        return response

    def close(self) -> None:
        """Close the idle connections. The adapter can still be used."""
        self._guard.pool.close_idle()


class Session(requests.Session):
    """A `requests.Session` that sends everything through a `SafeAdapter`.

    It never reads `.netrc` or the proxy variables (pass `proxy="env"` for those). `proxies=` is
    used beneath the guard, and `mount` takes no adapter that would replace it.

    Args:
        max_retries: As for `SafeAdapter`.

    Raises:
        TypeError: A keyword is unknown.
    """

    __attrs__ = [*requests.Session.__attrs__, "_settings", "_jar_limits"]  # noqa: RUF012

    @documented(TransportOptions, send_credentials=True)
    def __init__(self, *, max_retries: int | Retry = 0, **settings: Unpack[TransportOptions]):
        """Take safefetch's settings, which hold for every request."""
        adapter = SafeAdapter(max_retries=max_retries, **settings)
        self._settings: Mapping[str, Any] | None = None  # while requests mounts its own
        super().__init__()
        self._settings, self._jar_limits = adapter.settings, JarLimits()
        self.adapters.clear()
        for prefix in ("https://", "http://", ""):  # the last, to refuse the other schemes
            self.mount(prefix, adapter)

    @property
    def trust_env(self) -> bool:
        """Always False. `REQUESTS_CA_BUNDLE` and `CURL_CA_BUNDLE` are read all the same."""
        return False

    @trust_env.setter
    def trust_env(self, value: bool) -> None:
        pass

    def mount(self, prefix: str, adapter: BaseAdapter) -> None:
        """Register an adapter for a prefix.

        Raises:
            TypeError: It is not a `SafeAdapter` with this session's settings.
        """
        self._check_adapter(adapter)
        super().mount(prefix, adapter)

    def get_adapter(self, url: str) -> BaseAdapter:
        """The adapter for a URL. Raises as `mount` does, if `adapters` was changed by hand."""
        adapter = super().get_adapter(url)
        self._check_adapter(adapter)
        return adapter

    def prepare_request(self, request: requests.Request) -> requests.PreparedRequest:
        """Prepare a request as requests does, from any URL that `check_url` would pass."""
        given = request.url
        url = as_browsers_read(given.decode() if isinstance(given, bytes) else str(given))
        if url != given or "@" in url:
            request = copy.copy(request)
            request.url = url
            if not (request.auth or self.auth):
                request.auth = _utf8_userinfo(url)
        try:
            return requests.Session.prepare_request(self._with_cookies_for(url), request)
        except requests.exceptions.InvalidHeader:
            # requests repeats the value, which may be a secret.
            why = "A header is not text, or has a line break or a blank at its start."
            raise requests.exceptions.InvalidHeader(why) from None
        except ValueError:
            self._refuse_if_invalid(url)
            raise

    def merge_environment_settings(
        self, url: str, proxies: Any, stream: bool | None, verify: Any, cert: Any
    ) -> dict[str, Any]:
        """The settings of one call. Of the environment, only the CA bundle variables count."""
        # requests' own merge spends a tenth of a small fetch on finding that there are no proxies.
        proxies = merge_setting(proxies, self.proxies) if proxies or self.proxies else {}
        verify = self.verify if verify is None else verify
        return {
            "proxies": proxies,
            "stream": self.stream if stream is None else stream,
            "verify": (_ca_variable() or True) if verify is True else verify,
            "cert": self.cert if cert is None else cert,
        }

    def send(self, request: requests.PreparedRequest, **kwargs: Any) -> requests.Response:
        """Send a prepared request, as requests does."""
        try:
            return super().send(request, **kwargs)
        finally:
            if self.cookies._cookies and isinstance(request, requests.PreparedRequest):  # type: ignore[attr-defined]
                self._jar_limits.enforce(self.cookies, cookie_host(request.url or ""))

    def resolve_redirects(
        self, resp: requests.Response, req: requests.PreparedRequest, *args: Any, **kwargs: Any
    ) -> Generator[requests.Response]:
        """Follow a response's redirects, as requests does."""
        if resp.is_redirect:
            req._cookies = RequestJar.holding(req._cookies or ())
        return super().resolve_redirects(resp, req, *args, **kwargs)

    def get_redirect_target(self, resp: requests.Response) -> str | None:
        """Where a redirect leads. requests would crash on some that a server can send."""
        if not resp.is_redirect:
            return None
        location = [(b"location", resp.headers["location"].encode("latin-1"))]
        with suppress(ValueError):
            target = super().get_redirect_target(resp) or ""
            parts = urlsplit(target)
            if parts.port is None and parts.scheme not in ("", "http", "https"):
                return target
            if target.isascii() and re.match(r"/[^/\\]", target):
                return target
        try:
            return redirected(Request("GET", parse_url(resp.url), []), 302, location).url.href
        except Blocked as error:
            return "other://" if error.reason == Reason.SCHEME else _MALFORMED_URL

    def _check_adapter(self, adapter: BaseAdapter) -> None:
        if self._settings is None or (
            isinstance(adapter, SafeAdapter) and adapter.settings == self._settings
        ):
            return
        mocks = sys.modules.get("requests_mock")
        if mocks is None or not isinstance(adapter, mocks.Adapter):  # which opens no connection
            raise TypeError(
                "a safefetch Session takes only a SafeAdapter with the session's own settings, as "
                "any other would replace its guard; for retries, pass Session(max_retries=...)"
            )

    def _with_cookies_for(self, url: str) -> requests.Session:
        """A stand-in that has only this host's cookies, as requests copies all that it is given."""
        if not self.cookies._cookies:  # type: ignore[attr-defined]
            return self
        stand_in = object.__new__(requests.Session)
        jar = RequestJar.holding(cookies_for(self.cookies, cookie_host(url)))
        vars(stand_in).update(vars(self), cookies=jar, trust_env=False)
        return stand_in

    def _refuse_if_invalid(self, url: str) -> None:
        try:
            parse_url(url)
        except Blocked as error:
            if isinstance(adapter := self.adapters.get(""), SafeAdapter):
                adapter._guard.report(error)
            raise refusal(error) from None


def _ca_variable() -> str | None:
    return os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")


def _utf8_userinfo(url: str) -> Any:
    """A URL's user and password as bytes, if requests would fail to write them in Latin-1."""
    with suppress(ValueError):
        user, password = get_auth_from_url(url)
        if max(user + password, default="") > "\xff":
            return user.encode(), password.encode()
    return None
