"""Keeps a client's `http.cookiejar.CookieJar` small, and its cost apart from its size.

Left alone, a jar keeps every cookie that any server sets, and httpx and requests copy and scan
all of it for each request. Here only the domains that a host can read or write are touched. The
jar may be the caller's own, of any subclass, and it has no public way to reach one domain, so
this file uses `_cookies` (domain, then path, then name) and `_cookies_lock`.
"""

from __future__ import annotations

import urllib.request
from email.message import Message
from http.cookiejar import Cookie, CookieJar
from typing import Any

from safefetch.rules.cookies import MAX_COOKIE_BYTES, MAX_COOKIES, MAX_PER_DOMAIN

# The longest folder that a cookie may take as its default path, as for a Path in browsers.
_MAX_FOLDER = 1024
_AFTER_MAKING_ROOM = MAX_COOKIES * 9 // 10  # so that it is seldom done


def domains_of(host: str) -> set[str]:
    """Every key under which a jar can hold a cookie for `host`, the caller's "" included."""
    # The jar calls a host with no dot "host.local".
    names = [host] if "." in host else [host, f"{host}.local"]
    found = {""}
    for name in names:
        while name:
            found.update((name, f".{name}"))
            name = name.partition(".")[2]
    return found


def cookies_for(jar: Any, host: str) -> list[Cookie]:
    """The jar's cookies that might be sent to `host`, in the jar's order for each domain."""
    if not jar._cookies:
        return []
    with jar._cookies_lock:
        domains = sorted(jar._cookies.keys() & domains_of(host))
        paths = [names for domain in domains for names in jar._cookies[domain].values()]
        return [cookie for names in paths for cookie in names.values()]


def cookie_header(jar: Any, origin: str, host: str, path: str, extra: CookieJar | None) -> str:
    """The `Cookie` header for a URL, or "". The cookies in `extra` replace the jar's."""
    cookies = [*cookies_for(jar, host), *(extra or ())]
    if not cookies:
        return ""
    few = CookieJar(jar._policy)
    for cookie in cookies:
        few.set_cookie(cookie)
    # The jar escapes the path again for each cookie, and no cookie's own path is longer.
    request = urllib.request.Request(origin + path[:MAX_COOKIE_BYTES])
    few.add_cookie_header(request)
    return request.get_header("Cookie", "")


class SetCookies:
    """A response as a jar reads one, with only the `Set-Cookie` lines that are worth keeping."""

    def __init__(self, path: str, lines: list[str]) -> None:
        self.msg = Message()
        if path.rfind("/") <= _MAX_FOLDER:
            for line in lines[:MAX_PER_DOMAIN]:
                if len(line) <= MAX_COOKIE_BYTES:
                    self.msg["Set-Cookie"] = line

    def info(self) -> Message:
        return self.msg


class JarLimits:
    """Stores servers' cookies in one client's jar, and drops old ones as a browser does."""

    def __init__(self) -> None:
        # How many cookies each domain of each site has. Both tables have their oldest first.
        self._sites: dict[str, dict[str, int]] = {}
        self._total = 0

    def store(self, jar: Any, origin: str, host: str, path: str, lines: list[str]) -> None:
        """Store the `Set-Cookie` lines of a response from `origin` and `path`."""
        request = urllib.request.Request(origin + path[: _MAX_FOLDER + 2])
        jar.extract_cookies(SetCookies(path, lines), request)
        self.enforce(jar, host)

    def enforce(self, jar: Any, host: str) -> None:
        """Bring the jar back within the limits, after it has taken cookies from `host`."""
        with jar._cookies_lock:
            for domain in domains_of(host) - {""}:
                self._count(domain, _trim(jar._cookies, domain))
            if self._total > MAX_COOKIES:
                self._make_room(jar._cookies)

    def _count(self, domain: str, count: int) -> None:
        site = ".".join(domain.split(".")[-2:])
        domains = self._sites.pop(site, {})
        self._total += count - domains.pop(domain, 0)
        if count:
            domains[domain] = count
        if domains:
            self._sites[site] = domains

    def _make_room(self, cookies: dict[str, Any]) -> None:
        """Sites with more than their share go first, so one with many subdomains pushes out its
        own cookies and no one else's. Then the oldest go."""
        for share in (MAX_PER_DOMAIN, 0):
            for site, domains in list(self._sites.items()):
                held = sum(domains.values())
                for domain in list(domains):
                    if held <= share or self._total <= _AFTER_MAKING_ROOM:
                        break
                    cookies.pop(domain, None)
                    count = domains.pop(domain)
                    held, self._total = held - count, self._total - count
                if not domains:
                    del self._sites[site]


def _trim(cookies: dict[str, Any], domain: str) -> int:
    """Drop a domain's oldest cookies down to the limit, and return how many are left."""
    if (paths := cookies.get(domain)) is None:
        return 0
    held = [(path, name) for path, names in paths.items() for name in names]
    for path, name in held[:-MAX_PER_DOMAIN]:
        del paths[path][name]
    # The jar itself leaves an empty table behind each cookie that expires.
    for path in [path for path, names in paths.items() if not names]:
        del paths[path]
    if not paths:
        del cookies[domain]
    return min(len(held), MAX_PER_DOMAIN)
