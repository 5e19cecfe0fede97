"""Connections to servers that are kept for a client's next request.

They belong to one client connection, so that no client ever gets another's bytes.
"""

from __future__ import annotations

from math import inf

from safefetch.proxy.channel import Channel
from safefetch.rules.url import Url

MAX_KEPT = 4
KEPT_SECONDS = 30.0


class IdleServers(dict[Url, Channel]):
    __slots__ = ()

    def keep(self, url: Url, server: Channel) -> None:
        if len(self) >= MAX_KEPT:
            self.pop(next(iter(self))).close()
        self[url] = server

    def take(self, url: Url) -> Channel | None:
        server = self.pop(url, None)
        if server is not None and (server.received or server.has_ended):
            server.close()
            return None
        return server

    def close(self, now: float = inf) -> None:
        """All of them, or those that by `now` have expired, spoken unasked or ended."""
        for url, server in list(self.items()):
            if now - server.last_active >= KEPT_SECONDS or server.received or server.has_ended:
                self.pop(url).close()
