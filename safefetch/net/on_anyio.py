"""Waiting on sockets where there is no `add_reader`: under trio, and on Windows' default loop."""

from __future__ import annotations

import socket
from collections.abc import Sequence

import anyio

from safefetch.net.runtime import TimeUp, seconds_until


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
