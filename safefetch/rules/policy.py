"""`Policy`: where a request may go. This file reads and validates it; verdicts.py applies it."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from ipaddress import ip_network
from typing import Any, NamedTuple, TypeVar

from safefetch.errors import PolicyError
from safefetch.rules.addresses import Network, NetworkSet
from safefetch.rules.patterns import HostSet, parse_pattern
from safefetch.rules.text import printable
from safefetch.rules.url import DEFAULT_PORTS

T = TypeVar("T")


class Index(NamedTuple):
    """A policy's lists, built for lookups."""

    allow_hosts: HostSet | None
    deny_hosts: HostSet
    deny_networks: NetworkSet
    allow_private_hosts: HostSet
    allow_networks: NetworkSet
    allow_ports: frozenset[int] | None


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Where a request may go. The default is any public host, on any ordinary port.

    Each list is validated, put in canonical form and kept as a tuple. A host is written as
    `example.com`, `*.example.com`, `*` or an address, with or without a `:port`.

    Args:
        allow_hosts: Refuse every other host, before any lookup. An empty list refuses all.
        deny_hosts: Refuse these hosts, whatever else allows them.
        deny_networks: Refuse these ranges, whatever else allows them.
        allow_private_hosts: Let these hosts have addresses that are not public.
        allow_networks: Let any allowed host point into these ranges.
        allow_ports: Refuse every other port.
        allow_schemes: `["https"]` refuses plain http.

    Raises:
        PolicyError: A list or one of its entries is not valid.
    """

    allow_hosts: Collection[str] | None = None
    deny_hosts: Collection[str] = ()
    deny_networks: Collection[str] = ()
    allow_private_hosts: Collection[str] = ()
    allow_networks: Collection[str] = ()
    allow_ports: Collection[int] | None = None
    allow_schemes: Collection[str] = ("http", "https")

    def __post_init__(self) -> None:
        self._read("allow_schemes", _scheme, str)
        index = Index(
            None if self.allow_hosts is None else self._hosts("allow_hosts"),
            self._hosts("deny_hosts"),
            NetworkSet(self._read("deny_networks", _network, str)),
            self._hosts("allow_private_hosts"),
            NetworkSet(self._read("allow_networks", _network, str)),
            None if self.allow_ports is None else frozenset(self._read("allow_ports", _port, int)),
        )
        vars(self).update(_index=index, _hash=hash(tuple(self._fields().values())))

    @property
    def index(self) -> Index:
        """The lists in the form that verdicts use. Not for applications."""
        index: Index = vars(self)["_index"]
        return index

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Policy:
        """Read the same fields from a TOML file in UTF-8.

        Raises:
            PolicyError: The file is not valid, or has no keys.
            OSError: The file cannot be read.
        """
        table = read_toml(path)
        try:
            return cls.from_mapping(table)
        except PolicyError as error:
            raise PolicyError(f"{os.fspath(path)}: {error}") from None

    @classmethod
    def from_mapping(cls, table: Mapping[str, Any]) -> Policy:
        """Take the same fields from parsed settings.

        Raises:
            PolicyError: A key is unknown, or its value is not valid.
        """
        check_keys(table, [field.name for field in fields(cls)])
        return cls(**table)

    def __hash__(self) -> int:
        return int(vars(self)["_hash"])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_mapping, (self._fields(),)

    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def _hosts(self, field: str) -> HostSet:
        return HostSet(self._read(field, parse_pattern, str))

    def _read(
        self, field: str, parse: Callable[[Any], T], canonical: Callable[[T], Any]
    ) -> list[T]:
        """Parse a field's entries, and replace the field with their canonical forms."""
        entries = getattr(self, field)
        if isinstance(entries, str | bytes | Mapping) or not isinstance(entries, Iterable):
            example = f"; write [{entries!r}]" if isinstance(entries, str | int) else ""
            raise PolicyError(f"{field} must be a list, not {type(entries).__name__}{example}")
        parsed = []
        for entry in entries:
            try:
                if parse is not _port and not isinstance(entry, str | Network):
                    raise ValueError("it must be a string")
                parsed.append(parse(entry if parse is _port else str(entry)))
            except ValueError as error:
                shown = printable(repr(entry), limit=300)
                raise PolicyError(f"{field} has a bad entry, {shown}: {error}") from None
        vars(self)[field] = tuple(dict.fromkeys(map(canonical, parsed)))
        return parsed


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The table in a policy file or a proxy's file. Raises `PolicyError` or OSError."""
    import tomllib

    try:
        with open(path, encoding="utf-8-sig") as file:
            table = tomllib.loads(file.read())
    except UnicodeDecodeError:
        raise PolicyError(f"{os.fspath(path)}: the file must be saved as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise PolicyError(f"{os.fspath(path)}: not valid TOML: {error}") from None
    if not table:  # a failed export or mount leaves this, and it must not lift every rule
        raise PolicyError(
            f"{os.fspath(path)}: the file has no keys; "
            'to allow every public host, write allow_hosts = ["*"]'
        )
    return table


def check_keys(table: Iterable[str], known: Collection[str]) -> None:
    """A misspelt key would silently drop a rule, so it is an error."""
    import difflib

    for key in table:
        if key not in known:
            close = difflib.get_close_matches(str(key).lower(), known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
            raise PolicyError(f"unknown key {printable(repr(key), limit=100)}; {hint}")


def _network(text: str) -> Network:
    text = text.strip()
    try:
        network = ip_network(text.replace("%", "!"), strict=False)  # "%" would pass as a zone id
    except ValueError:
        raise ValueError("it is not an address or a network such as 10.0.0.0/8") from None
    if ip_network(text.partition("/")[0]).network_address != network.network_address:
        raise ValueError(f"it has host bits set; write {network} for the whole range")
    return network


def _port(port: object) -> int:
    if type(port) is not int or not 0 < port < 65536:
        raise ValueError("a port is a whole number from 1 to 65535, without quotes")
    return port


def _scheme(text: str) -> str:
    scheme = text.strip().lower()
    if scheme not in DEFAULT_PORTS:
        raise ValueError("only http and https can be allowed")
    return scheme
