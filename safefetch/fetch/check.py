"""`check_url`: steps 1 to 3, without connecting."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, Unpack

from safefetch.decisions import report_allow, report_refusal
from safefetch.errors import Blocked
from safefetch.fetch.request import read_url
from safefetch.net.dial import Route, judge
from safefetch.net.runtimes import BLOCKING, Runtime, current_async_runtime, run_blocking
from safefetch.rules.budget import Budget
from safefetch.rules.url import Url
from safefetch.settings import Settings, UrlLike, caps_from, check_names, documented


class Target(NamedTuple):
    """Where a URL or a host leads at this moment. DNS may change, so never connect by name.

    Attributes:
        url: The canonical URL, without any user name and password.
        scheme: "http" or "https"; from `check_host`, "tcp".
        host: The host in ASCII, without brackets.
        port: The port, which may be the scheme's default.
        addresses: The judged addresses. A name has none with `resolve=False` or `proxy_resolves`.
    """

    url: str
    scheme: str
    host: str
    port: int
    addresses: tuple[str, ...]


@documented(Settings)
def check_url(url: UrlLike, *, resolve: bool = True, **settings: Unpack[Settings]) -> Target:
    """Judge a URL as a fetch would, without connecting. Fetch it through safefetch all the same.

    Args:
        url: The URL, which is read as a browser would read it.
        resolve: When false, make only the checks that need no lookup, and so never block.

    Returns:
        Where the URL leads.

    Raises:
        Blocked: The URL or one of its host's addresses is refused, or `budget_seconds` ran out.
        httpx.ConnectError: The name has no address.
    """
    check_names(settings, Settings)
    return run_blocking(find_target(partial(read_url, url), settings, BLOCKING, resolve))


@documented(Settings)
async def check_url_async(
    url: UrlLike, *, resolve: bool = True, **settings: Unpack[Settings]
) -> Target:
    """`check_url` for asyncio and trio."""
    check_names(settings, Settings)
    return await find_target(partial(read_url, url), settings, current_async_runtime(), resolve)


async def find_target(
    parse: Callable[[], Url], settings: Mapping[str, Any], runtime: Runtime, resolve: bool = True
) -> Target:
    """Judge what `parse` returns. It is called here so that its refusal is reported too."""
    route, caps = Route.from_settings(settings), caps_from(settings)
    on_decision = settings.get("on_decision")
    addresses: tuple[str, ...] = ()
    try:
        url = parse()
        if resolve or url.address:
            budget = Budget(caps, url)
            judged = await judge(route, url, runtime, budget, budget.deadline)
            addresses = tuple([address.text for address in judged])
        else:
            route.check(url)
    except Blocked as refusal:
        report_refusal(on_decision, refusal)
        raise
    report_allow(on_decision, url, addresses[0] if addresses else None)
    return Target(url.href, url.scheme, url.host, url.port, addresses)
