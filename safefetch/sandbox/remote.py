"""`RemoteSandbox`: the methods of `Sandbox`, on a sandbox that `safefetch serve` holds."""

from __future__ import annotations

import contextlib
import inspect
import ssl
import threading
from collections.abc import Callable, Iterator
from typing import Self

import httpx

from safefetch.sandbox.errors import SandboxError
from safefetch.sandbox.files import Name
from safefetch.sandbox.output import Output
from safefetch.sandbox.quotas import Quotas
from safefetch.sandbox.remote_calls import START_TRIES, Calls, CellEvents, LowerQuotas, field_of
from safefetch.sandbox.remote_protocol import ServiceBusy
from safefetch.sandbox.result import Result

_CANCEL_POLL_SECONDS = 0.02


class RemoteSandbox:
    """Runs cells of Python on `safefetch serve`. It works on any system, and needs no extra.

    The sandbox starts on first use. Its policy and its highest quotas are the service's. Calls
    from several threads take turns. Beside what the same method of `Sandbox` raises, any method
    may raise `SandboxExpired`, `ServiceBusy`, or `SandboxError` if the service cannot be reached.

    Args:
        url: Where the service is, such as `http://127.0.0.1:8194`.
        token: The text of the service's token file.
        quotas: Lower quotas than the service's: a `Quotas`, or a dict of some of its fields.
            Such a sandbox is started on demand, with nothing preloaded.
        id: The `id` of a sandbox that is already open, to use it in place of a new one.
        verify: The TLS settings for an `https` URL, if not the default ones.

    Raises:
        ValueError: The URL or the token is malformed.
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
        self._http = httpx.Client(**self._calls.client_options(verify))
        self._lock = threading.RLock()  # `on_output` may use the sandbox
        self._open_turns = 0

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.detach()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()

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

    def start(self) -> Self:
        """Get the sandbox now rather than on first use.

        Raises:
            ServiceBusy: The service is full or stopping.
            ValueError: A quota is higher than the service's.
        """
        with self._turn():
            return self

    def run(
        self,
        code: str,
        *,
        on_output: Callable[[Output], object] | None = None,
        cancel: threading.Event | None = None,
    ) -> Result:
        """Run one cell. Whatever the code does, it gives a `Result` rather than raising.

        Args:
            code: The cell's source.
            on_output: Called with each piece of output as it comes. If it raises, the cell is
                killed and `run` raises the same.
            cancel: Setting it from another thread kills the cell.

        Returns:
            What the cell printed, showed and used.
        """
        if inspect.iscoroutinefunction(on_output):
            raise TypeError("on_output must be a plain function, or use AsyncRemoteSandbox")
        with self._turn():
            request = self._calls.run(code, stream_output=on_output is not None)
            if cancel is not None and cancel.is_set():
                raise SandboxError("the cell was cancelled before it started")
            events = CellEvents()
            with (
                contextlib.closing(self._send(request, stream=True)) as running,
                self._killing_on(cancel, running),
            ):
                try:
                    for chunk in self._chunks(running):
                        for piece in events.feed(chunk):
                            if on_output is not None:
                                on_output(piece)
                except BaseException:
                    self._kill(running)
                    raise
            return events.result()

    def interrupt(self) -> bool:
        """Raise `KeyboardInterrupt` in the running cell, from any thread. The state is kept.

        Returns:
            Whether a cell was running.
        """
        if self._calls.id is None or self._calls.closed:
            return False
        self._calls.check_usable()
        return bool(field_of(self._send(self._calls.interrupt()), "interrupted"))

    def write_file(self, name: Name, data: bytes | str) -> None:
        """Put a file in the working directory, making its folders. Text is saved as UTF-8."""
        with self._turn():
            self._send(self._calls.write_file(name, data))

    def read_file(self, name: Name, *, max_bytes: int | None = None) -> bytes:
        """A regular file of the working directory, of at most `max_bytes` and `disk_bytes`."""
        with self._turn():
            return self._send(self._calls.read_file(name, max_bytes)).content

    def list_files(self) -> list[str]:
        """The regular files under the working directory. The names are untrusted."""
        with self._turn():
            return list(field_of(self._send(self._calls.list_files()), "files"))

    def close(self) -> None:
        """End every process and discard every file. A cell that is running is killed.

        It raises nothing: a service that cannot be reached ends the sandbox once it is idle.
        """
        if self._calls.closed:
            return
        self._end_sandbox()  # without the lock, which a running cell holds
        with self._lock:
            self._end_sandbox()  # another thread may have been starting it
            self.detach()

    def detach(self) -> None:
        """Close this client but leave the sandbox open, for another that is given its `id`."""
        with self._lock:
            self._calls.closed = True
            self._release_if_closed()

    def _end_sandbox(self) -> None:
        if self._calls.can_close:
            with contextlib.suppress(SandboxError):
                self._send(self._calls.close())
            self._calls.expired = True

    def _release_if_closed(self) -> None:
        if self._calls.closed and not self._open_turns:
            self._http.close()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        self._calls.check_usable()  # in a fork, the lock may be held for ever
        with self._lock:
            self._calls.check_usable()
            if self._calls.quotas is None:
                self._calls.started(self._ask_to_start())
            self._open_turns += 1
            try:
                yield
            finally:
                self._open_turns -= 1
                self._release_if_closed()

    def _ask_to_start(self) -> httpx.Response:
        for _ in range(START_TRIES - 1):
            with contextlib.suppress(ServiceBusy):
                return self._send(self._calls.start())
        return self._send(self._calls.start())

    def _send(self, request: httpx.Request, *, stream: bool = False) -> httpx.Response:
        with self._calls.network_errors():
            response = self._http.send(request, stream=stream)
            if not response.is_success:
                response.read()
        return self._calls.check(response)

    def _chunks(self, running: httpx.Response) -> Iterator[bytes]:
        """Apart from `run`, so that an httpx error raised by `on_output` is not taken for ours."""
        with self._calls.network_errors():
            yield from running.iter_bytes()

    def _kill(self, running: httpx.Response) -> None:
        with contextlib.suppress(SandboxError):  # failing that, hanging up interrupts the cell
            self._send(self._calls.kill(running))

    @contextlib.contextmanager
    def _killing_on(
        self, cancel: threading.Event | None, running: httpx.Response
    ) -> Iterator[None]:
        if cancel is None:
            yield
            return
        finished = threading.Event()

        def watch() -> None:
            while not finished.wait(_CANCEL_POLL_SECONDS):
                if cancel.is_set():
                    self._kill(running)
                    return

        watcher = threading.Thread(target=watch, name="safefetch-cancel", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            finished.set()
            watcher.join()
