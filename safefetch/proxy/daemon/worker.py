"""One process's share of the proxy command. Run as a module, it is a child of `--workers N`."""

from __future__ import annotations

import asyncio
import gc
import pickle
import signal
import socket
import sys
from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from typing import Any

from safefetch.errors import needs_extra
from safefetch.proxy.config import Config
from safefetch.proxy.daemon.logs import JsonLog, log_to_stderr
from safefetch.proxy.server import Proxy


class Worker:
    """A proxy in this process, logging to standard output."""

    def __init__(self, config: Config) -> None:
        self._log = JsonLog(sys.stdout.fileno())
        self._proxy = Proxy(config.access, limits=config.limits, log=self._log.add)

    async def start(self, listener: socket.socket) -> None:
        await self._proxy.start(listener)

    async def reload(self, config: Config) -> None:
        self._proxy.reload(*config)

    async def metrics(self) -> dict[str, int]:
        return self._proxy.metrics() | {
            "safefetch_proxy_log_lines_dropped_total": self._log.dropped,
            "safefetch_proxy_workers": 1,
        }

    async def stop(self, grace_seconds: float) -> None:
        """Cancelling it cuts the grace short."""
        try:
            await self._proxy.aclose(grace_seconds)
        finally:
            self._log.flush()
            self._log.close()


def run_loop(main: Callable[[], Coroutine[Any, Any, None]]) -> None:
    if sys.platform == "linux":
        with needs_extra("proxy"):
            from uvloop import new_event_loop
    else:
        new_event_loop = asyncio.SelectorEventLoop
    gc.freeze()  # or each full collection would walk every module again
    gc.set_threshold(20_000)  # a connection frees itself, so early collections find nothing
    with closing(log_to_stderr()), asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(main())


def on_signal(name: str, callback: Callable[[], object]) -> None:
    if sys.platform != "win32":
        asyncio.get_running_loop().add_signal_handler(getattr(signal, name), callback)


def send(writer: asyncio.StreamWriter, message: object) -> None:
    """Messages pass only between the command and its own children, over a socket pair."""
    data = pickle.dumps(message)
    writer.write(len(data).to_bytes(4) + data)


async def receive(reader: asyncio.StreamReader) -> Any:
    size = int.from_bytes(await reader.readexactly(4))
    return pickle.loads(await reader.readexactly(size))


async def _serve_as_child(listener: socket.socket, channel: socket.socket) -> None:
    """Answer each message, a `Config` or None, with the metrics. SIGTERM drains; SIGINT stops."""
    reader, writer = await asyncio.open_connection(sock=channel)
    config, grace_seconds = await receive(reader)
    worker, stopping = Worker(config), asyncio.Event()

    async def obey() -> None:
        with suppress(EOFError, OSError):
            while not writer.is_closing():
                send(writer, await worker.metrics())
                if (new_config := await receive(reader)) is not None:
                    await worker.reload(new_config)
        stopping.set()  # the command has gone

    main = asyncio.current_task()
    assert main is not None
    on_signal("SIGTERM", stopping.set)
    on_signal("SIGINT", main.cancel)
    on_signal("SIGHUP", lambda: None)
    await worker.start(listener)
    obeying = asyncio.create_task(obey())
    with suppress(asyncio.CancelledError):
        await stopping.wait()
    with suppress(asyncio.CancelledError):
        await worker.stop(0 if main.cancelling() else grace_seconds)
    obeying.cancel()
    writer.close()


if __name__ == "__main__":
    run_loop(lambda: _serve_as_child(*(socket.socket(fileno=int(text)) for text in sys.argv[1:])))
