"""`--workers N`: child processes that accept on one socket, and are replaced if they die."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import socket
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from safefetch.proxy.config import Config
from safefetch.proxy.daemon.worker import Worker, receive, send

logger = logging.getLogger(__name__)

_ANSWER_SECONDS = 30.0
_METRICS_SECONDS = 2.0
_RESTART_SECONDS = 1.0
_EXIT_SECONDS = 5.0


@dataclass(eq=False)
class _Child:
    process: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    metrics: dict[str, int] = field(default_factory=dict)
    _turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def ask(self, message: object) -> bool:
        """A child that does not answer is killed: it might be serving under an old policy."""
        async with self._turn:
            if self.writer.is_closing():
                return False
            try:
                send(self.writer, message)
                self.metrics = await asyncio.wait_for(receive(self.reader), _ANSWER_SECONDS)
            except TimeoutError:
                self.signal(signal.SIGKILL)
                return False
            except (EOFError, OSError):
                return False
            return True

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            self.process.send_signal(number)


class WorkerProcesses:
    """Has the methods of one `Worker`."""

    def __init__(self, config: Config, count: int, grace_seconds: float) -> None:
        self._config, self._count, self._grace_seconds = config, count, grace_seconds
        self._children: set[_Child] = set()
        self._keepers: list[asyncio.Task[None]] = []
        self._questions: set[asyncio.Task[bool]] = set()
        self._retired: Counter[str] = Counter()  # so that no counter goes back

    async def start(self, listener: socket.socket) -> None:
        self._listener = listener
        children = await asyncio.gather(*(self._spawn() for _ in range(self._count)))
        if not all(child.metrics for child in children):
            await self.stop(0)
            raise ChildProcessError("a worker failed to start")
        self._keepers = [asyncio.create_task(self._keep_running(child)) for child in children]

    async def reload(self, config: Config) -> None:
        self._config = config
        await asyncio.gather(*(child.ask(config) for child in self._children))

    async def metrics(self) -> dict[str, int]:
        questions = [asyncio.create_task(child.ask(None)) for child in self._children]
        for question in questions:  # a late answer must still be read, or the next is stale
            self._questions.add(question)
            question.add_done_callback(self._questions.discard)
        if questions:
            await asyncio.wait(questions, timeout=_METRICS_SECONDS)
        totals = self._retired.copy()
        for child in self._children:
            totals.update(child.metrics)
        answered = sum(question.done() and question.result() for question in questions)
        return {**totals, "safefetch_proxy_workers": answered}

    async def stop(self, grace_seconds: float) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        self._listener.close()
        try:
            await self._signal_and_wait(signal.SIGTERM, grace_seconds + _EXIT_SECONDS)
        finally:
            await self._signal_and_wait(signal.SIGINT, _EXIT_SECONDS)
            await self._signal_and_wait(signal.SIGKILL, _EXIT_SECONDS)
            for child in self._children:
                child.writer.close()

    async def _signal_and_wait(self, number: int, seconds: float) -> None:
        for child in self._children:
            child.signal(number)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                for child in list(self._children):
                    await child.process.wait()

    async def _spawn(self) -> _Child:
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_connection(sock=ours)
            descriptors = (self._listener.fileno(), theirs.fileno())
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", Worker.__module__, *map(str, descriptors)),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # a terminal's signals are for the command alone
            )
        child = _Child(process, reader, writer)
        self._children.add(child)
        await child.ask((self._config, self._grace_seconds))
        return child

    async def _keep_running(self, child: _Child) -> None:
        while True:
            pid, code = child.process.pid, await child.process.wait()
            logger.error("worker %d ended with status %d; starting another", pid, code)
            child.writer.close()
            self._children.discard(child)
            self._retired.update({k: v for k, v in child.metrics.items() if "_total" in k})
            while child not in self._children:
                await asyncio.sleep(_RESTART_SECONDS)
                try:
                    child = await self._spawn()
                except OSError as error:
                    logger.error("could not start a worker: %s", error)
