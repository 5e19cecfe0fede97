"""Keeps requests from copying a session's whole jar for each request and each redirect."""

from __future__ import annotations

import re
from contextlib import suppress
from http.cookiejar import CookieJar
from typing import Any
from urllib.parse import urlsplit

from safefetch import errors
from safefetch.adapters.cookie_jar import cookies_for

with errors.needs_extra("requests"):
    from requests.cookies import RequestsCookieJar


def cookie_host(url: str) -> str:
    """The host as a cookie jar reads it, which is with any userinfo."""
    with suppress(ValueError):
        return re.sub(r":\d+$", "", urlsplit(url).netloc).lower()
    return ""


class RequestJar(RequestsCookieJar):
    """One request's cookies, which takes from another jar only those for the request's host."""

    _offered: CookieJar | None = None

    @classmethod
    def holding(cls, cookies: Any) -> RequestJar:
        jar = cls()
        for cookie in cookies:
            jar.set_cookie(cookie)
        return jar

    def copy(self) -> RequestJar:
        return self.holding(self)

    def update(self, other: Any) -> None:  # type: ignore[override]
        """requests offers the session's jar before it says where the redirect goes."""
        if isinstance(other, CookieJar):
            self._offered = other
        else:
            super().update(other)

    def add_cookie_header(self, request: Any) -> None:
        offered, self._offered = self._offered, None
        if offered is not None:
            for cookie in cookies_for(offered, cookie_host(request.get_full_url())):
                self.set_cookie(cookie)
        super().add_cookie_header(request)
