"""A proxy on a thread of its own, so that it serves whatever the application is doing."""

from __future__ import annotations

import asyncio
import socket
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from safefetch.decisions import OnDecision
from safefetch.proxy.access import Access
from safefetch.proxy.limits import Limits
from safefetch.proxy.server import Proxy
from safefetch.rules.policy import Policy
from safefetch.settings import ProxySetting, Resolver

T = TypeVar("T")

_STOP_SECONDS = 10


class ProxyThread(threading.Thread):
    """Runs an event loop for one `Proxy`, from `start()` to `close()`."""

    def __init__(self, proxy: Proxy) -> None:
        super().__init__(name="safefetch-proxy", daemon=True)
        self.proxy = proxy
        self._loop: Future[asyncio.AbstractEventLoop] = Future()
        self._closing: Future[float] = Future()

    def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine, such as `proxy.start(listener)`, on the thread and wait for it."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop.result()).result()

    def close(self, grace_seconds: float = 0) -> None:
        """Close the proxy and end the thread. It may be called twice, or from `on_decision`.

        For `grace_seconds`, what clients sent before they left may still reach its server.
        """
        if not self._closing.done():
            self._closing.set_result(grace_seconds)
        if self.is_alive() and self is not threading.current_thread():
            self.join(grace_seconds + _STOP_SECONDS)

    def run(self) -> None:
        try:
            # Windows' default loop cannot watch a socket.
            with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                runner.run(self._serve())
        except BaseException as error:
            if self._loop.done():
                raise
            self._loop.set_exception(error)

    async def _serve(self) -> None:
        self._loop.set_result(asyncio.get_running_loop())
        await self.proxy.aclose(await asyncio.wrap_future(self._closing), clients_have_gone=True)


class LocalProxy:
    """What `local_proxy` returns: a proxy that serves for the length of one `with` block.

    Attributes:
        url: The proxy's URL, such as `http://127.0.0.1:49152`. It is set on entering the block.
    """

    url: str

    def __init__(self, proxy: Proxy) -> None:
        self._thread = ProxyThread(proxy)

    @property
    def env(self) -> dict[str, str]:
        """The variables that send a program here, as in `env=os.environ | proxy.env`."""
        return proxy_variables(self.url)

    def __enter__(self) -> Self:
        self._thread.start()
        try:
            listener = socket.create_server(("127.0.0.1", 0))
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            self._thread.call(self._thread.proxy.start(listener))
        except BaseException:
            self._thread.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._thread.close()

    # Starting and stopping wait for no network, so these need no event loop's help.
    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exc_info: object) -> None:
        self._thread.close()


def proxy_variables(url: str) -> dict[str, str]:
    """The environment that names a proxy. It empties `no_proxy`, which would be a way round."""
    variables = {"http_proxy": url, "https_proxy": url, "all_proxy": url, "no_proxy": ""}
    upper_case = {name.upper(): value for name, value in variables.items()}
    return variables | upper_case | {"NODE_USE_ENV_PROXY": "1"}


def local_proxy(
    policy: Policy | None = None,
    *,
    resolver: Resolver | None = None,
    on_decision: OnDecision | None = None,
    limits: Limits | None = None,
    report_only: bool = False,
    proxy: ProxySetting | None = None,
    proxy_resolves: bool = False,
) -> LocalProxy:
    """Run a proxy on a free loopback port for the length of a `with` or `async with` block.

    Give its `url` or `env` to a library or program that fetches for itself. The proxy has its
    own thread, so the block may make blocking calls.

    Args:
        policy: Where requests may go. The default is any public host.
        resolver: A function from a host name to its addresses, in place of the system's.
        on_decision: Called on the proxy's thread with each `Decision`.
        limits: What the proxy's clients may cost it.
        report_only: Report what `allow_hosts` would refuse, and let it pass.
        proxy: The URL of an upstream proxy to send everything through.
        proxy_resolves: Send that proxy names, and trust it to refuse internal addresses.

    Returns:
        A context manager with the attributes `url` and `env`. It can be entered once.

    Raises:
        PolicyError: If `proxy` is not an http or https URL.
        TypeError: If `policy` is not a `Policy`.
    """
    policy = Policy() if policy is None else policy
    access = Access(policy, report_only=report_only, proxy=proxy, proxy_resolves=proxy_resolves)
    return LocalProxy(Proxy(access, resolver, on_decision, limits))
