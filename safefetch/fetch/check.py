"""`check_url`: steps 1 to 3, without connecting."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Unpack

from safefetch.decisions import report_allow, report_refusal
from safefetch.errors import Blocked
from safefetch.fetch.request import read_url
from safefetch.net.dial import Route, judge
from safefetch.net.runtimes import BLOCKING, Runtime, current_async_runtime, run_blocking
from safefetch.rules.budget import Budget, Caps
from safefetch.settings import Settings, UrlLike, caps_from, check_names

_DEFAULT_CAPS = Caps()


class Target(NamedTuple):
    """Where a URL leads at this moment. DNS may change, so fetch it through safefetch too."""

    url: str  # canonical, without userinfo
    scheme: str
    host: str  # ASCII, without brackets
    port: int
    addresses: tuple[str, ...]  # empty when an upstream proxy resolves


def check_url(url: UrlLike, **settings: Unpack[Settings]) -> Target:
    """Raises `Blocked` as a fetch would, or `httpx.ConnectError` if the name has no address."""
    return run_blocking(_check(url, settings, BLOCKING))


async def check_url_async(url: UrlLike, **settings: Unpack[Settings]) -> Target:
    """`check_url` for asyncio and trio."""
    return await _check(url, settings, current_async_runtime())


async def _check(text: UrlLike, settings: Mapping[str, Any], runtime: Runtime) -> Target:
    check_names(settings, Settings)
    route, caps = Route.from_settings(settings), caps_from(settings, _DEFAULT_CAPS)
    on_decision = settings.get("on_decision")
    try:
        url = read_url(text)
        budget = Budget(caps, url)
        judged = await judge(route, url, runtime, budget, budget.deadline)
    except Blocked as error:
        report_refusal(on_decision, error)
        raise
    addresses = tuple([address.text for address in judged])
    report_allow(on_decision, url, addresses[0] if addresses else None)
    return Target(url.href, url.scheme, url.host, url.port, addresses)
