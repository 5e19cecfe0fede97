"""Puts the standard streams back after each cell."""

import io
import os
import sys


class Streams:
    """The standard streams, which scripts close, wrap and redirect as if nothing came after."""

    def __init__(self) -> None:
        self._pipes = {number: os.dup(number) for number in (1, 2)}
        self._objects = {name: getattr(sys, name) for name in ("stdin", "stdout", "stderr")}
        self._wrappers: list[object] = []

    def restore(self) -> None:
        for name, own in self._objects.items():
            try:
                stream = getattr(sys, name)
                stream.flush()
                if stream is not own and stream.fileno() < 3:
                    self._wrappers.append(stream)  # dropped, it would close what it wraps
            except Exception:  # closed, or not a file
                continue
        for number, pipe in self._pipes.items():
            os.dup2(pipe, number)
        try:
            os.fstat(0)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)
        for number, (name, own) in enumerate(self._objects.items()):
            if own.buffer is None or own.closed:
                raw = io.FileIO(number, "w" if number else "r", closefd=False)
                self._objects[name] = io.TextIOWrapper(
                    raw if number else io.BufferedReader(raw),
                    own.encoding,
                    own.errors,
                    write_through=True,
                )
                setattr(sys, f"__{name}__", self._objects[name])
            setattr(sys, name, self._objects[name])
