"""The settings of a transport or adapter, and the engine and chain rules that they make."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

import httpx

from safefetch.adapters.redirects import ChainRules
from safefetch.client.engine import Engine
from safefetch.client.pool import Pool
from safefetch.decisions import report_refusal
from safefetch.errors import Blocked
from safefetch.rules.headers import held_back_hint
from safefetch.settings import Settings, SocketOptions, check_names

# httpx keeps only 20 idle, because its pool slows down with each one. Ours does not.
_DEFAULT_LIMITS = httpx.Limits(max_connections=100, max_keepalive_connections=100)
_MAX_ENGINES = 64


class TransportOptions(Settings, total=False):
    """What the transports and the requests adapter take."""

    limits: Annotated[Any, None, "httpx's or httpx2's `Limits`, on busy and idle connections."]
    local_address: Annotated[str | None, None, "The address to connect from."]
    socket_options: Annotated[
        SocketOptions | None, None, "Arguments for `setsockopt`, a tuple for each call."
    ]


class Guard:
    """One adapter's pool, engine and chain rules."""

    def __init__(self, options: Mapping[str, Any], limits: httpx.Limits = _DEFAULT_LIMITS) -> None:
        check_names(options, TransportOptions)
        self._options = options
        self.rules = ChainRules(options)
        self.pool = Pool(options.get("limits") or limits)
        self.engine = Engine(options, self.pool)
        self._engines: dict[tuple[Any, ...], Engine] = {}

    def engine_with(self, changes: Mapping[str, Any]) -> Engine:
        """An engine on the same pool, for a call with its own `verify`, `cert` or `proxy`."""
        if not changes:
            return self.engine
        key = tuple(changes.items())
        if (engine := self._engines.get(key)) is None:
            if len(self._engines) >= _MAX_ENGINES:  # as under a rotating proxy
                self._engines.clear()
            engine = self._engines[key] = Engine({**self._options, **changes}, self.pool)
        return engine

    def report(self, error: BaseException) -> None:
        """Tell `on_decision` and the log of an error, if it is a refusal."""
        if isinstance(error, Blocked):
            report_refusal(self.engine.on_decision, error)


@contextmanager
def explaining(status: int, stripped: Iterable[str]) -> Iterator[None]:
    """Round a client's own `raise_for_status`, so that a 401 or 403 says what was held back."""
    try:
        yield
    except Exception as error:
        if hint := held_back_hint(status, stripped):
            error.args = (f"{error}\n{hint.strip()}",)
        raise
