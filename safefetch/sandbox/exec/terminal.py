"""A terminal of the command's own, relayed to and from the caller's.

The command never holds the caller's terminal, so it cannot type into it, nor read it from the
background. We take that terminal over, in raw mode, only when the command needs it: at once if it
is the command's input and output, and otherwise when the command or the user first tries it. A
pager further down a pipeline then keeps its keys.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import termios
import tty
from collections.abc import Mapping
from typing import Any

from safefetch.sandbox.exec.streams import write_all

_OUTPUT_FLAGS, _LOCAL_FLAGS = 1, 3
_READ_BYTES = 65_536
_LINE_MODE = termios.ICANON | termios.ECHO


class Terminal:
    """Relays between a new pseudo-terminal and the caller's, which is on these standard streams.

    Attributes:
        inner: The command's end.
        master: Our end, from which its output is read.
        keyboard: The caller's terminal, from which keys are read.
        is_wanted: Whether the command is to have the keys whenever we are in the foreground.
        is_gone: Whether the caller's terminal has hung up.
    """

    def __init__(self, streams: list[int]) -> None:
        self.keyboard = streams[0]
        self._screen = _unblocked(next((number for number in streams if number), 0))
        self._is_input, self._is_output = 0 in streams, 1 in streams
        self.is_wanted = self._is_input and self._is_output
        self.is_gone = False
        self._saved: list[Any] | None = None
        self._unsent = self._unshown = b""
        self.master, self.inner = os.openpty()
        os.set_blocking(self.master, False)
        if self._is_foreground():  # otherwise its modes are those of the shell's line editor
            termios.tcsetattr(self.inner, termios.TCSANOW, termios.tcgetattr(self.keyboard))
        self.copy_size()

    @property
    def is_taken(self) -> bool:
        return self._saved is not None

    @property
    def line_end(self) -> str:
        """What ends a line that is written straight to the caller's terminal."""
        return "\r\n" if self.is_taken and self._is_output else "\n"

    def copy_size(self) -> None:
        """The kernel tells the command, if the size has changed."""
        with contextlib.suppress(OSError):
            size = fcntl.ioctl(self.keyboard, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(self.inner, termios.TIOCSWINSZ, size)

    def take(self) -> bool:
        """Put the caller's terminal in raw mode, if it is wanted and free. Gives `is_taken`."""
        if self.is_wanted and not self.is_taken and self._is_foreground():
            with contextlib.suppress(termios.error):
                saved = termios.tcgetattr(self.keyboard)
                tty.setraw(self.keyboard, termios.TCSADRAIN)
                self._saved = saved
                if not self._is_output:  # others in the pipeline still print there
                    modes = termios.tcgetattr(self.keyboard)
                    modes[_OUTPUT_FLAGS] = saved[_OUTPUT_FLAGS]
                    termios.tcsetattr(self.keyboard, termios.TCSANOW, modes)
                self.copy_size()
        return self.is_taken

    def give_back(self) -> None:
        """Show what is left, and restore the caller's modes."""
        for _ in range(64):  # bounded, since what the command started may still be writing
            self._read_output()
            if not self._unshown:
                break
            with contextlib.suppress(OSError):
                write_all(self._screen, self._unshown)
            self._unshown = b""
        saved, self._saved = self._saved, None
        if saved is not None and self._is_foreground():
            # Unread input is dropped: it may be the terminal's answer to the command's query.
            with contextlib.suppress(termios.error):
                termios.tcsetattr(self.keyboard, termios.TCSAFLUSH, saved)

    def events(self) -> dict[int, int]:
        """What to wait for, by descriptor."""
        if self.is_gone:
            return {}
        events = dict.fromkeys((self.master, self.keyboard, self._screen), 0)  # 0 tells of a hangup
        if self._unsent:
            events[self.master] |= select.POLLOUT
        elif self.is_taken or self._awaits_a_line():
            events[self.keyboard] |= select.POLLIN
        if self._unshown:
            events[self._screen] |= select.POLLOUT
        else:
            events[self.master] |= select.POLLIN
        return events

    def relay(self, ready: Mapping[int, int]) -> None:
        """Move what can be moved, given which of the descriptors of `events` are ready."""
        if self.is_gone:
            return
        if any(ready.get(each, 0) & select.POLLHUP for each in (self.keyboard, self._screen)):
            self.is_gone = True
        elif ready.get(self.keyboard, 0) & select.POLLIN:
            self._read_keys()
        if self.is_gone:  # so the command's hangs up too, or it would wait for keys for ever
            os.close(self.master)
            return
        if self._unsent:
            with contextlib.suppress(BlockingIOError):
                self._unsent = self._unsent[os.write(self.master, self._unsent) :]
        if self.master in ready:
            self._read_output()
        if self._unshown:
            try:
                self._unshown = self._unshown[os.write(self._screen, self._unshown) :]
            except BlockingIOError:
                return
            except OSError:
                self._unshown = b""

    def _read_keys(self) -> None:
        if not (self.is_taken or self._awaits_a_line()):
            return
        try:
            self._unsent = os.read(self.keyboard, _READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            self.is_gone = True
        if not self.is_taken:
            self._unsent = self._unsent or b"\x04"  # in line mode, nothing read is Ctrl-D
            self.is_wanted = True
        elif not self._unsent:
            self.is_gone = True

    def _read_output(self) -> None:
        if self._unshown or self.is_gone:
            return
        try:
            output = os.read(self.master, _READ_BYTES)
        except OSError:
            return
        if self.line_end == "\n":  # the caller's terminal will add the "\r" again
            output = output.replace(b"\r\n", b"\n")
        self._unshown = output

    def _awaits_a_line(self) -> bool:
        """Whether a typed line would be the command's. A pager would have changed the modes."""
        if not (self._is_input and self._is_foreground()):
            return False
        try:
            return bool(termios.tcgetattr(self.keyboard)[_LOCAL_FLAGS] & _LINE_MODE == _LINE_MODE)
        except termios.error:
            return False

    def _is_foreground(self) -> bool:
        try:
            return os.tcgetpgrp(self.keyboard) == os.getpgrp()
        except OSError:  # it is not our controlling terminal, so it has no job control for us
            return True


def _unblocked(terminal: int) -> int:
    """The terminal opened anew, so that one which takes no output holds up no signal or quota.

    The caller's own descriptor shares its flags with the shell, and must stay as it is.
    """
    with contextlib.suppress(OSError):
        if os.path.basename(name := os.ttyname(terminal)) != "ptmx":  # which would make a new one
            return os.open(name, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
    return terminal
