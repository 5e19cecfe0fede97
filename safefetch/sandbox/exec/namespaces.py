"""Finishes a command's namespaces from outside, where their owner has every capability in them."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket

from safefetch.sandbox.exec import unanswered
from safefetch.sandbox.exec.init import call

_SIOCGSKNS, _NS_GET_USERNS = 0x894C, 0xB701
_MS_RECURSIVE_PRIVATE = 0x4_4000


def finish(member: socket.socket, mounts: int) -> socket.socket | None:
    """Cut the command off from the host's later mounts, and give the socket of `unanswered`.

    Each is left undone where the system forbids it. Call this before starting any thread.

    Args:
        member: A socket of the command's network.
        mounts: A descriptor of its mount namespace.
    """
    ours, theirs = socket.socketpair()
    with ours, theirs:
        # Only a process that has entered the namespaces can do this, and none can come back.
        if (helper := os.fork()) == 0:
            try:
                _finish_inside(member, mounts, theirs)
            finally:
                os._exit(0)
        theirs.close()
        _, descriptors, _, _ = socket.recv_fds(ours, 1, 1)
        os.waitpid(helper, 0)
    return socket.socket(fileno=descriptors[0]) if descriptors else None


def _finish_inside(member: socket.socket, mounts: int, reply: socket.socket) -> None:
    network = fcntl.ioctl(member, _SIOCGSKNS)
    call("setns", fcntl.ioctl(network, _NS_GET_USERNS), 0)
    call("setns", network, 0)
    with contextlib.suppress(OSError):
        watch = unanswered.open_watch()
        socket.send_fds(reply, [b"\0"], [watch.fileno()])
    # bubblewrap lets later mounts in, such as an automounter's, and they arrive writable even
    # beneath a read-only path. This comes last, since nothing may be imported from in there.
    call("setns", mounts, 0)
    call("mount", None, b"/", None, _MS_RECURSIVE_PRIVATE, None)
