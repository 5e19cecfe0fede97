"""Saving a body to a file, whole or not at all."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from safefetch.client.exchange import Exchange

FilePath = str | os.PathLike[str]
Progress = Callable[[int, int | None], object]
"""Called with the bytes saved so far, and the total if the server declared it."""


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block succeeds."""
    try:
        mode: int | None = os.stat(path).st_mode
    except FileNotFoundError:
        mode = None
    if mode is not None and not stat.S_ISREG(mode):  # /dev/null or a pipe must stay what it is
        with open(path, "wb") as file:
            yield file
        return
    final = os.path.realpath(path)
    partial = os.path.join(os.path.dirname(final), f".safefetch-{os.urandom(8).hex()}.part")
    permissions = 0o666 if mode is None else mode & 0o777
    try:
        try:
            file = open(partial, "xb", opener=lambda p, flags: os.open(p, flags, permissions))  # noqa: SIM115
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        with file:
            yield file
        if mode is not None:
            os.chmod(partial, permissions)  # the umask may have taken bits away
        os.replace(partial, final)
    except BaseException:
        with suppress(OSError):
            os.unlink(partial)
        raise


async def save(exchange: Exchange, file: BinaryIO, progress: Progress | None) -> None:
    saved = 0
    while piece := await exchange.read():
        file.write(piece)
        saved += len(piece)
        if progress is not None:
            progress(saved, exchange.length)
