"""Waiting on sockets where there is no `add_reader`: under trio, and on Windows' default loop."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from time import monotonic

import anyio

from safefetch.net.runtimes.base import TimeUp, is_ready, seconds_until

# There anyio watches sockets on one thread, which dies if select() is given more than 512.
_MAX_SELECTED = 384
_POLL_SECONDS = 0.05
_selected: set[socket.socket] = set()


async def wait_for_sockets(sockets: Sequence[socket.socket], writing: bool, until: float) -> None:
    wait = anyio.wait_writable if writing else anyio.wait_readable
    with anyio.move_on_after(seconds_until(until)):
        if len(sockets) == 1:
            return await wait(sockets[0])
        async with anyio.create_task_group() as group:

            async def watch(sock: socket.socket) -> None:
                await wait(sock)
                group.cancel_scope.cancel()

            for sock in sockets:
                group.start_soon(watch, sock)
        return None
    raise TimeUp


async def wait_on_proactor(sockets: Sequence[socket.socket], writing: bool, until: float) -> None:
    """For Windows' default loop. Sockets that select() has no room for are polled."""
    while len(_selected) >= _MAX_SELECTED:
        if is_ready(sockets, writing):
            return
        if monotonic() >= until:
            raise TimeUp
        await anyio.sleep(min(_POLL_SECONDS, seconds_until(until)))
    _selected.update(sockets)
    try:
        await wait_for_sockets(sockets, writing, until)
    finally:
        _selected.difference_update(sockets)
