"""The worker processes, each driven by a thread so that no caller waits on a pipe.

Parsers of hostile input can loop, abort or eat memory, so they run where they can be killed.
"""

from __future__ import annotations

import atexit
import io
import json
import os
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

from safefetch.net.runtimes import Runtime, Signal
from safefetch.net.workers import after_fork, start_on_thread

MAX_WORKERS = min(max(os.cpu_count() or 1, 4), 8)
_IDLE_SECONDS = 120.0
# A process does not give back the memory that a long job took, so it is replaced after one.
_LONG_JOB_SECONDS = 3.0
# Not multiprocessing, which would run the caller's script again.
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; import safefetch.reader.worker as w; w.main()"
_STOPPED = {
    "error": "the converter crashed on it, or needed more than budget_memory",
    "needs_restart": True,
}


@dataclass(eq=False)
class _Job:
    request: dict[str, Any]
    body: bytes
    deadline: float
    done: Signal
    worker: _Worker | None = None
    reply: dict[str, Any] | OSError | None = None


def _import_path() -> list[str]:
    """The caller's, less relative entries: it may since have moved among files it distrusts."""
    path = [entry for entry in map(str, sys.path) if os.path.isabs(entry)]
    return [*path, str(Path(__file__).parents[2])]


class _Worker:
    """One process, and the pipes to it."""

    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP, *_import_path()],
            cwd=os.sep,  # or a relative PYTHONPATH would be searched as Python starts
            bufsize=0,  # a buffer has a lock, which a fork could leave held
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the caller to handle
        )
        assert self.process.stdin is not None
        assert isinstance(self.process.stdout, io.FileIO)
        self.pipes = self.process.stdin, self.process.stdout

    def wait_until_ready(self) -> None:
        if b"ready\n" not in iter(self.pipes[1].readline, b""):
            raise OSError(f"the reader's worker process did not start under {sys.executable!r}")

    def answer(self, job: _Job) -> dict[str, Any]:
        request = {**job.request, "length": len(job.body), "seconds": job.deadline - monotonic()}
        unsent = memoryview(json.dumps(request).encode() + b"\n" + job.body)
        reply = bytearray()
        try:
            while unsent:
                unsent = unsent[self.pipes[0].write(unsent) :]
            while not reply.endswith(b"\n") and (data := self.pipes[1].read(1 << 16)):
                reply += data
            return dict(json.loads(reply))
        except (OSError, ValueError):
            return _STOPPED

    def close_pipes(self) -> None:
        for pipe in self.pipes:
            pipe.close()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.close_pipes()


class Workers:
    """A pool of worker processes that grows with demand and shrinks when idle."""

    def __init__(self) -> None:
        self._workers: set[_Worker] = set()
        self._is_exiting = False
        self.forget()

    def forget(self) -> None:
        """Start afresh. In a forked child, the workers are the parent's."""
        for worker in self._workers:
            worker.close_pipes()
        self._workers = set()
        self._changed = threading.Condition()
        self._waiting: deque[_Job] = deque()
        self._threads = 0
        self._free = 0  # threads that are idle or starting a process

    def kill(self) -> None:
        """End every worker and start no more, because Python is exiting."""
        self._is_exiting = True
        for worker in list(self._workers):
            worker.process.kill()

    def warm_up(self) -> None:
        """Have a worker start while the caller is still fetching."""
        with self._changed:
            self._grow(demand=1)

    async def convert(
        self, runtime: Runtime, request: dict[str, Any], body: bytes, deadline: float
    ) -> dict[str, Any]:
        """The worker's reply. At the deadline, kills the worker and raises `TimeUp`."""
        job = _Job(request, body, deadline, runtime.signal())
        if self._is_exiting:  # no worker will be started, so the job would wait out its deadline
            raise OSError("the reader's workers have stopped, because Python is exiting")
        with self._changed:
            self._waiting.append(job)
            self._grow(demand=len(self._waiting))
            self._changed.notify()
        try:
            await job.done.wait(deadline)
        except BaseException:
            self._abandon(job)
            raise
        if isinstance(job.reply, OSError):
            raise job.reply
        assert job.reply is not None
        return job.reply

    def _abandon(self, job: _Job) -> None:
        with self._changed:
            with suppress(ValueError):
                self._waiting.remove(job)
            if job.worker is not None:
                job.worker.process.kill()
                job.worker = None

    def _grow(self, demand: int) -> None:
        if self._free < demand and self._threads < MAX_WORKERS and not self._is_exiting:
            start_on_thread(self._drive)
            self._threads += 1
            self._free += 1

    def _drive(self) -> None:
        """Run one process. It is given a job once it is ready, so no deadline cuts its start."""
        worker, is_spent = None, False
        try:
            worker = _Worker()
            self._workers.add(worker)
            worker.wait_until_ready()
            while not is_spent and (job := self._next_job(worker)):
                is_spent = not self._run(worker, job)
                del job  # or an idle thread would hold on to the last page
        except OSError as error:
            with self._changed:
                if self._waiting:
                    job = self._waiting.popleft()
                    job.reply = error
                    job.done.set()
        finally:
            if worker is not None:
                worker.close()
                self._workers.discard(worker)
            with self._changed:
                self._threads -= 1
                self._free -= 1
                self._grow(demand=max(len(self._waiting), is_spent))

    def _next_job(self, worker: _Worker) -> _Job | None:
        with self._changed:
            has_job = self._changed.wait_for(lambda: self._waiting, _IDLE_SECONDS)
            if not has_job or worker.process.poll() is not None:
                return None
            job = self._waiting.popleft()
            job.worker = worker
            self._free -= 1
            return job

    def _run(self, worker: _Worker, job: _Job) -> bool:
        """Whether the worker is fit for another job."""
        started = monotonic()
        job.reply = reply = worker.answer(job)
        with self._changed:
            was_killed, job.worker = job.worker is None, None
            self._free += 1
        job.done.set()
        is_spent = was_killed or reply.get("needs_restart", False)
        return not is_spent and monotonic() - started < _LONG_JOB_SECONDS


WORKERS = Workers()
after_fork(WORKERS.forget)
atexit.register(WORKERS.kill)
