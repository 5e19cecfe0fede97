"""Moves files in and out of a working directory whose every entry may be a trap.

Each step is taken from a directory descriptor and follows no link, so a name cannot lead
outside. Only regular files are read, and only up to a size.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Generator, Iterator
from pathlib import PurePosixPath

from safefetch.sandbox.errors import SandboxError

WORKING_DIRECTORY = "/tmp/sandbox.work"
MAX_ENTRIES = 10_000
MAX_DEPTH = 32
MAX_NAME_CHARACTERS = 2_000_000  # of a whole listing, in which each file repeats its folders

Name = str | os.PathLike[str]


class Workspace:
    def __init__(self, scratch: int) -> None:
        self._scratch = scratch

    def _root(self) -> contextlib.AbstractContextManager[int]:
        """Opened by name each time, since a cell can remove it and make another."""
        return _folder(os.path.basename(WORKING_DIRECTORY), self._scratch)

    def read(self, name: Name, max_bytes: int) -> bytes:
        with self._parent_of(name, create=False) as (parent, leaf):
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            descriptor = os.open(leaf, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise SandboxError(f"{os.fspath(name)!r} is not a regular file")
            if status.st_size > max_bytes:  # a sparse file can be far larger than the disk
                raise SandboxError(f"{os.fspath(name)!r} is over the limit of {max_bytes:,} bytes")
            with open(descriptor, "rb", closefd=False) as file:
                return file.read(status.st_size)
        finally:
            os.close(descriptor)

    def write(self, name: Name, data: bytes) -> None:
        """Replace the file whole, so that a write which does not fit leaves the old one."""
        with self._parent_of(name, create=True) as (parent, leaf):
            partial = f".partial-{os.urandom(8).hex()}"
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            try:
                with open(os.open(partial, flags, 0o644, dir_fd=parent), "wb") as file:
                    _give_away(file.fileno(), like=parent)
                    file.write(data)
                os.rename(partial, leaf, src_dir_fd=parent, dst_dir_fd=parent)
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(partial, dir_fd=parent)

    def names(self) -> list[str]:
        found: list[str] = []
        room = MAX_NAME_CHARACTERS
        with self._root() as root, contextlib.closing(self._walk(root, ())) as entries:
            for count, name in enumerate(entries, start=1):
                if count > MAX_ENTRIES:
                    raise SandboxError(f"the working directory has over {MAX_ENTRIES:,} entries")
                if name is not None:
                    found.append(name)
                    room -= len(name)
                if room < 0:
                    raise SandboxError(f"the names take over {MAX_NAME_CHARACTERS:,} characters")
        return sorted(found)

    def _walk(self, directory: int, parents: tuple[str, ...]) -> Generator[str | None]:
        """The name of each regular file, and None for each other entry."""
        if len(parents) > MAX_DEPTH:
            raise SandboxError(f"the working directory is over {MAX_DEPTH} folders deep")
        with os.scandir(directory) as entries:
            for entry in entries:
                path = (*parents, entry.name)
                yield "/".join(path) if entry.is_file(follow_symlinks=False) else None
                if entry.is_dir(follow_symlinks=False):
                    with _folder(entry.name, directory) as folder:
                        yield from self._walk(folder, path)

    @contextlib.contextmanager
    def _parent_of(self, name: Name, *, create: bool) -> Iterator[tuple[int, str]]:
        *folders, leaf = _split(name)
        try:
            with contextlib.ExitStack() as stack:
                parent = root = stack.enter_context(self._root())
                for folder in folders:
                    if create:
                        with contextlib.suppress(FileExistsError):
                            os.mkdir(folder, dir_fd=parent)
                    parent = stack.enter_context(_folder(folder, parent))
                    if create:
                        _give_away(parent, like=root)
                yield parent, leaf
        except OSError as error:
            raise _explain(error, os.fspath(name)) from None


def _give_away(descriptor: int, like: int) -> None:
    """What root creates must become the sandbox's, or a cell could not change it."""
    owner = os.fstat(like)
    os.fchown(descriptor, owner.st_uid, owner.st_gid)


@contextlib.contextmanager
def _folder(name: str, parent: int) -> Iterator[int]:
    descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _split(name: Name) -> tuple[str, ...]:
    path = PurePosixPath(name)
    if path.is_relative_to(WORKING_DIRECTORY):
        path = path.relative_to(WORKING_DIRECTORY)
    if path.is_absolute() or ".." in path.parts or not 0 < len(path.parts) <= MAX_DEPTH + 1:
        raise ValueError(f"{os.fspath(name)!r} does not name a file in the working directory")
    return path.parts


def _explain(error: OSError, name: str) -> OSError:
    if error.errno in (errno.ELOOP, errno.ENOTDIR, errno.ENXIO):
        return SandboxError(f"{name!r} is not a regular file, or is reached through a link")
    if error.errno == errno.ENOSPC:
        return SandboxError(f"{name!r} does not fit in what is left of disk_bytes")
    return OSError(error.errno, error.strerror, name)
