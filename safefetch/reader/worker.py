"""The process in which bodies are converted, one at a time.

A request is a line of JSON and then the body. A reply is a line of JSON: never a pickle, since
this process has handled hostile input. It holds a `document`, or an `error` and perhaps
`needs_restart`, which asks for this process to be replaced.
"""

from __future__ import annotations

import gc
import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from safefetch.reader.convert import convert
from safefetch.reader.document import Unreadable

_GRACE_SECONDS = 2.0
_JOBS_PER_FULL_COLLECTION = 50
_LONGEST_ALARM = 1e8


def main() -> None:
    """Serve the parent over standard input and output."""
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # whatever a library prints must not be taken for a reply
        serve(sys.stdin.buffer, replies)


def serve(requests: BinaryIO, replies: BinaryIO) -> None:
    """Answer each request in turn, until the parent closes the pipe."""
    # Collecting while a large tree is being built takes longer than building it.
    gc.freeze()
    gc.disable()
    replies.write(b"\nready\n")
    replies.flush()
    for number, line in enumerate(iter(requests.readline, b""), 1):
        request = json.loads(line)
        body = requests.read(request["length"])
        replies.write(json.dumps(_answer(request, body)).encode() + b"\n")
        replies.flush()
        # Only the last page is new. What is older is mostly caches, which are seldom worth a look.
        gc.collect(2 if number % _JOBS_PER_FULL_COLLECTION == 0 else 0)


def _answer(request: dict[str, Any], body: bytes) -> dict[str, Any]:
    try:
        with _bounded(request["memory"], request["seconds"]):
            content_type, url = request["content_type"], request["url"]
            return {"document": convert(body, content_type, url, whole_page=request["whole_page"])}
    except Unreadable as error:
        return {"error": str(error)}
    except MemoryError:
        error_text = f"converting it takes over budget_memory={request['memory']} bytes"
        return {"error": error_text, "needs_restart": True}
    except RecursionError:
        return {"error": "it is nested too deeply"}
    except Exception as error:  # its message may quote the page
        return {"error": f"the converter failed with {type(error).__name__}"}


@contextmanager
def _bounded(memory: int | None, seconds: float) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    before = resource.getrlimit(resource.RLIMIT_DATA)
    if memory is not None:
        with suppress(ValueError, OverflowError):  # a lower limit is in force already
            resource.setrlimit(resource.RLIMIT_DATA, (memory, before[1]))
    # The parent kills us at the deadline. The alarm does, should the parent have died.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, min(seconds + _GRACE_SECONDS, _LONGEST_ALARM))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        resource.setrlimit(resource.RLIMIT_DATA, before)
