"""`AsyncRemoteSandbox`: `RemoteSandbox` under asyncio or trio. It uses no thread."""

from __future__ import annotations

import contextlib
import inspect
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Self

import anyio
import httpx

from safefetch.sandbox.errors import SandboxError
from safefetch.sandbox.files import Name
from safefetch.sandbox.output import Output
from safefetch.sandbox.quotas import Quotas
from safefetch.sandbox.remote_calls import START_TRIES, Calls, CellEvents, LowerQuotas, field_of
from safefetch.sandbox.remote_protocol import ServiceBusy
from safefetch.sandbox.result import Result

_CLEAN_UP_SECONDS = 15
_AFTER_CANCEL_SECONDS = 3


class AsyncRemoteSandbox:
    """`RemoteSandbox` with `await`. It takes the same arguments and raises the same errors.

    Cancelling `run` interrupts the cell and leaves the sandbox usable.
    """

    def __init__(
        self,
        url: str,
        *,
        token: str,
        quotas: LowerQuotas | None = None,
        id: str | None = None,
        verify: ssl.SSLContext | None = None,
    ) -> None:
        self._calls = Calls(url, token, quotas, id)
        self._http = httpx.AsyncClient(**self._calls.client_options(verify))
        self._was_given_id = id is not None
        self._lock = anyio.Lock()
        self._turn_holder: int | None = None

    async def __aenter__(self) -> Self:
        try:
            return await self.start()
        except BaseException:
            # Nothing will call `__aexit__`, and nobody else knows the id of a new sandbox.
            await (self.detach() if self._was_given_id else self.aclose())
            raise

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    @property
    def id(self) -> str | None:
        """The sandbox's id, once started. With the token it opens the sandbox: keep it secret."""
        return self._calls.id

    @property
    def audit_id(self) -> str | None:
        """What the service's log calls this sandbox, once started. It is not a secret."""
        return self._calls.audit_id

    @property
    def quotas(self) -> Quotas | None:
        """The quotas that apply, once started."""
        return self._calls.quotas

    @property
    def alive(self) -> bool:
        """Whether it has started, and is not known to be closed or expired. Sends nothing."""
        return self._calls.alive

    async def start(self) -> Self:
        """Get the sandbox now rather than on first use. See `RemoteSandbox.start`."""
        async with self._turn():
            return self

    async def run(
        self, code: str, *, on_output: Callable[[Output], object] | None = None
    ) -> Result:
        """Run one cell. Whatever the code does, it gives a `Result` rather than raising.

        Args:
            code: The cell's source.
            on_output: A plain or async function, called with each piece of output as it comes.
                If it raises, the cell is killed and `run` raises the same.

        Returns:
            What the cell printed, showed and used.
        """
        async with self._turn():
            request = self._calls.run(code, stream_output=on_output is not None)
            running = await self._send(request, stream=True)
            events, chunks = CellEvents(), running.aiter_bytes()
            try:
                while chunk := await self._next(chunks):
                    for piece in events.feed(chunk):
                        if on_output and inspect.iscoroutine(outcome := on_output(piece)):
                            await outcome
            except Exception:
                with contextlib.suppress(SandboxError):
                    await self._send(self._calls.kill(running))
                raise
            finally:
                with anyio.CancelScope(shield=True):
                    await running.aclose()  # hanging up interrupts a cell that still runs
            return events.result()

    async def interrupt(self) -> bool:
        """Raise `KeyboardInterrupt` in the running cell. The state is kept.

        Returns:
            Whether a cell was running.
        """
        if self._calls.id is None or self._calls.closed:
            return False
        self._calls.check_usable()
        return bool(field_of(await self._send(self._calls.interrupt()), "interrupted"))

    async def write_file(self, name: Name, data: bytes | str) -> None:
        """Put a file in the working directory, making its folders. Text is saved as UTF-8."""
        async with self._turn():
            await self._send(self._calls.write_file(name, data))

    async def read_file(self, name: Name, *, max_bytes: int | None = None) -> bytes:
        """A regular file of the working directory, of at most `max_bytes` and `disk_bytes`."""
        async with self._turn():
            return (await self._send(self._calls.read_file(name, max_bytes))).content

    async def list_files(self) -> list[str]:
        """The regular files under the working directory. The names are untrusted."""
        async with self._turn():
            return list(field_of(await self._send(self._calls.list_files()), "files"))

    async def aclose(self) -> None:
        """End every process and discard every file. A cell that is running is killed.

        It raises nothing: a service that cannot be reached ends the sandbox once it is idle.
        """
        try:
            with anyio.move_on_after(_CLEAN_UP_SECONDS, shield=True):
                await _finish(self._end_sandbox)  # without the lock, which a running cell holds
                async with self._exclusive():
                    await _finish(self._end_sandbox)  # another task may have been starting it
        finally:  # asyncio's own cancellation passes the shield
            await self.detach()

    async def detach(self) -> None:
        """Close this client but leave the sandbox open, for another that is given its `id`."""
        self._calls.closed = True
        await self._release_if_closed()

    async def _end_sandbox(self) -> None:
        if self._calls.can_close:
            with contextlib.suppress(SandboxError):
                await self._send(self._calls.close())
            self._calls.expired = True

    async def _release_if_closed(self) -> None:
        if self._calls.closed and self._turn_holder is None:
            with anyio.CancelScope(shield=True):
                await self._http.aclose()

    @contextlib.asynccontextmanager
    async def _exclusive(self) -> AsyncIterator[None]:
        """The lock, which its holder may take again: `on_output` may use the sandbox."""
        task = anyio.get_current_task().id
        if self._turn_holder == task:
            yield
            return
        async with self._lock:
            self._turn_holder = task
            try:
                yield
            finally:
                self._turn_holder = None
                await self._release_if_closed()

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        async with self._exclusive():
            self._calls.check_usable()
            if self._calls.quotas is None:
                await _finish(self._start)
            yield

    async def _start(self) -> None:
        for _ in range(START_TRIES - 1):
            with contextlib.suppress(ServiceBusy):
                return self._calls.started(await self._send(self._calls.start()))
        return self._calls.started(await self._send(self._calls.start()))

    async def _send(self, request: httpx.Request, *, stream: bool = False) -> httpx.Response:
        with self._calls.network_errors():
            response = await self._http.send(request, stream=stream)
            if not response.is_success:
                await response.aread()
        return self._calls.check(response)

    async def _next(self, chunks: AsyncIterator[bytes]) -> bytes:
        """Apart from `run`, so that an httpx error raised by `on_output` is not taken for ours."""
        with self._calls.network_errors():
            return await anext(chunks, b"")


async def _finish(work: Callable[[], Awaitable[None]]) -> None:
    """Do `work`, and give it a little longer if the caller is cancelled meanwhile.

    Cut short, opening or closing a sandbox would leave it holding one of the service's places
    until it expires. The work has a task of its own, since asyncio's cancellation passes a shield.
    """
    shield, done = anyio.CancelScope(shield=True), anyio.Event()
    errors: list[Exception] = []

    async def shielded() -> None:
        with shield:
            try:
                await work()
            except Exception as error:  # the task group would wrap it
                errors.append(error)
        done.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(shielded)
        try:
            await done.wait()
        finally:
            shield.deadline = anyio.current_time() + _AFTER_CANCEL_SECONDS
    if errors:
        raise errors.pop()
