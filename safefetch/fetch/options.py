"""The keyword arguments, spelt the same on every interface."""

import inspect
from collections.abc import AsyncIterable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypedDict

import httpx

from safefetch.net.resolver import Resolver
from safefetch.net.route import Route
from safefetch.net.trust import Verify
from safefetch.net.upstream import ProxySetting
from safefetch.rules.budget import Caps
from safefetch.rules.content_types import parse_content_types
from safefetch.rules.decision import OnDecision
from safefetch.rules.headers import RawHeaders
from safefetch.rules.policy import Policy

UrlLike = str | httpx.URL

# The arguments of `Route`, in order, with their defaults.
_ROUTE_ARGUMENTS = {
    name: parameter.default for name, parameter in inspect.signature(Route).parameters.items()
}


class RouteOptions(TypedDict, total=False):
    policy: Policy | None
    resolver: Resolver | None
    verify: Verify
    proxy: ProxySetting | None
    proxy_resolves: bool
    on_decision: OnDecision | None


class ChainOptions(TypedDict, total=False):
    max_hops: int
    budget_bytes: int | None
    budget_seconds: float | None
    send_credentials: bool


class Settings(RouteOptions, ChainOptions, total=False):
    """What every interface takes."""


class PlanOptions(ChainOptions, total=False):
    """What a `Fetcher` holds as defaults, and a call may override."""

    headers: Mapping[str, str] | Sequence[tuple[str, str]] | None
    follow_redirects: bool
    content_types: Iterable[str] | None
    truncate: bool


class RequestOptions(PlanOptions, total=False):
    method: str
    params: Any
    content: str | bytes | Iterable[bytes] | AsyncIterable[bytes] | None
    json: Any
    data: Mapping[str, Any] | None


class FetcherOptions(RouteOptions, PlanOptions, total=False):
    limits: httpx.Limits | None


class FetchOptions(RouteOptions, RequestOptions, total=False):
    """What `safe_fetch` takes."""


class Plan(NamedTuple):
    """How to fetch, apart from the URL and the body."""

    caps: Caps = Caps()
    send_credentials: bool = False
    headers: RawHeaders = []  # noqa: RUF012 (never changed in place)
    follow_redirects: bool = True
    content_types: frozenset[str] | None = None
    truncate: bool = False

    def overridden(self, options: Mapping[str, Any]) -> Self:
        changes = {name: value for name, value in options.items() if name in self._fields}
        changes["caps"] = caps_from(options, self.caps)
        if changes.get("content_types") is not None:
            changes["content_types"] = parse_content_types(changes["content_types"])
        if "headers" in changes:
            given = httpx.Headers(changes["headers"], encoding="utf-8").raw
            trimmed = [(name.strip(), value.strip()) for name, value in given]
            changes["headers"] = merged(self.headers, trimmed)
        return self._replace(**changes)


def caps_from(options: Mapping[str, Any], defaults: Caps) -> Caps:
    return Caps._make(map(options.get, Caps._fields, defaults)).validated()


def merged(defaults: RawHeaders, given: RawHeaders) -> RawHeaders:
    replaced = {name.lower() for name, _ in given}
    return [header for header in defaults if header[0].lower() not in replaced] + given


def check_names(options: Mapping[str, Any], known: Any) -> None:
    """`known` is one of the TypedDicts above. A misspelt limit must not be silently ignored."""
    if not known.__optional_keys__.issuperset(options):
        name = min(options.keys() - known.__optional_keys__)
        hint = "; the time limit is budget_seconds" if name == "timeout" else ""
        raise TypeError(f"unexpected keyword argument {name!r}{hint}")


def route_from(options: Mapping[str, Any]) -> Route:
    return Route(*map(options.get, _ROUTE_ARGUMENTS, _ROUTE_ARGUMENTS.values()))
