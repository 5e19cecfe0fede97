"""What a client, or a server it reaches, may cost the proxy."""

from __future__ import annotations

from dataclasses import dataclass, fields
from math import inf

from safefetch.errors import PolicyError


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bytes are counted in both directions together, heads included. `None` lifts a cap."""

    max_connections: int = 10_000
    max_connections_per_client: int = 8_000
    max_header_bytes: int = 64 * 1024
    header_seconds: float = 10
    connect_seconds: float = 10
    idle_seconds: float = 300
    half_closed_seconds: float = 15  # the idle time of a client that has ended its side
    max_connection_bytes: int | None = None
    max_connection_seconds: float | None = None
    max_total_bytes: int | None = None  # over the life of the proxy

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            is_time = field.name.endswith("_seconds")
            least = 0 if field.default is None else 1e-9
            if type(value) not in (int, float if is_time else int) or not least <= value < inf:
                kind = "a number of seconds" if is_time else "a whole number"
                bound = "above 0" if least else "0 or more"
                raise PolicyError(f"{field.name} must be {kind}, {bound}: not {value!r}")

    @property
    def tick_seconds(self) -> float:
        """How often deadlines are checked, and so how late one may be met."""
        waits = (self.header_seconds, self.idle_seconds, self.half_closed_seconds)
        shortest = min(*waits, self.max_connection_seconds or inf)
        return min(max(shortest / 10, 0.01), 1.0)
