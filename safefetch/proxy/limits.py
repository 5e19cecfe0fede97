"""What a client, or a server it reaches, may cost the proxy."""

from __future__ import annotations

import sys
from dataclasses import dataclass, fields, replace
from math import inf

from safefetch.errors import PolicyError

# Two, and up to six more for each of the connections that come before the proxy is crowded.
_SOCKETS_PER_SLOT = 2 + 6 / 16
_SPARE_DESCRIPTORS = 128
_WINDOWS_SELECT_SOCKETS = 512


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bytes are counted in both directions together, heads included. `None` lifts a cap.

    Args:
        max_connections: Client connections open at once. The proxy lowers it to what the
            process has descriptors for.
        max_connections_per_client: The same for one client. It is then lowered to four fifths.
        max_header_bytes: The size of a request's head.
        header_seconds: The time for a request's head, or a tunnel's ClientHello, to arrive.
        connect_seconds: The time for a lookup and a connect together.
        idle_seconds: The time for which a connection may move no byte.
        half_closed_seconds: The same, once a client has ended its side.
        max_connection_bytes: The bytes of one client connection.
        max_connection_seconds: The life of one client connection.
        max_total_bytes: The bytes of all connections, over the life of the proxy.

    Raises:
        PolicyError: If a value is of the wrong type or out of range.
    """

    max_connections: int = 10_000
    max_connections_per_client: int = 8_000
    max_header_bytes: int = 64 * 1024
    header_seconds: float = 10
    connect_seconds: float = 10
    idle_seconds: float = 300
    half_closed_seconds: float = 15
    max_connection_bytes: int | None = None
    max_connection_seconds: float | None = None
    max_total_bytes: int | None = None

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

    def fitted(self) -> Limits:
        """These limits, with no more connections than this process has descriptors for."""
        if (most := descriptor_slots()) >= self.max_connections:
            return self
        each = min(self.max_connections_per_client, most * 4 // 5)
        return replace(self, max_connections=most, max_connections_per_client=each)


def descriptor_slots() -> int:
    """How many connections, each with one to a server, this process can hold."""
    descriptors = _WINDOWS_SELECT_SOCKETS
    if sys.platform != "win32":
        import resource

        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] % (1 << 63)  # -1 is no limit
    usable = descriptors - min(_SPARE_DESCRIPTORS, descriptors // 4)
    return max(int(usable / _SOCKETS_PER_SLOT), 3)
