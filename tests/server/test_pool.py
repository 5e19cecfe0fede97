"""The pool's rarer paths, which are hard to time from outside the process."""

import asyncio
import os

import pytest

from safefetch.sandbox import Sandbox, SandboxError, SandboxUnavailable
from safefetch.sandbox.remote_protocol import Code, Failure
from safefetch.server import log, pool
from safefetch.server.ids import Ids
from safefetch.server.pool import PoolSettings, SandboxPool
from tests.server.support import ENDLESS, TOKEN

pytestmark = pytest.mark.anyio


def running(**settings):
    return SandboxPool(PoolSettings(**settings), Ids(TOKEN)).running()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


async def test_a_caller_who_leaves_during_the_start_frees_its_place(can_sandbox):
    async with running(warm=0) as sandboxes:
        opening = asyncio.create_task(sandboxes.open())
        await asyncio.sleep(0)
        opening.cancel()
        assert sandboxes.in_use == 1
        await until(lambda: sandboxes.in_use == 0)
        assert 'closed_total{cause="abandoned"} 1' in sandboxes.metrics.render({})


async def test_an_interrupt_that_comes_before_the_cell_has_begun_is_not_lost(can_sandbox):
    async with running() as sandboxes:
        lease = await sandboxes.open()
        for _ in range(10):
            async with lease.turn():
                cell = lease.begin_cell(ENDLESS)
                assert lease.interrupt()
                assert (await cell).interrupted
            async with lease.turn():
                assert (await lease.run("import time; time.sleep(0.02)")).ok


async def test_calls_that_wait_behind_a_close_are_told_of_it(can_sandbox):
    async def wait_for_turn():
        async with lease.turn():
            pass

    async with running() as sandboxes:
        lease = await sandboxes.open()
        async with lease.turn():
            waiting = asyncio.create_task(wait_for_turn())
            await asyncio.gather(sandboxes.end(lease, "closed"), sandboxes.end(lease, "closed"))
        with pytest.raises(Failure, match="no such sandbox"):
            await waiting
        assert sandboxes.in_use == 0


async def test_it_recovers_from_failed_starts_and_dead_spares(can_sandbox, monkeypatch, capsys):
    def fail(_):
        raise SandboxUnavailable("/sys/fs/cgroup/private is full")

    monkeypatch.setattr(pool, "_RETRY_SECONDS", 0.01)
    async with running(max_sandboxes=2) as sandboxes:
        sandboxes._warm[0].close()
        with monkeypatch.context() as broken:
            broken.setattr(Sandbox, "start", fail)
            with pytest.raises(Failure) as caught:
                await sandboxes.open()
            await until(lambda: "start_failures_total 1\n" not in sandboxes.metrics.render({}))
        assert (caught.value.code, sandboxes.in_use) == (Code.START_FAILED, 0)
        assert "private" not in str(caught.value)
        assert "private" in capsys.readouterr().err
        await until(lambda: sandboxes.warm == 1)
        assert (await sandboxes.open()).box.alive


async def test_a_fault_of_the_machine_is_logged_and_not_told(can_sandbox, monkeypatch, capsys):
    async with running() as sandboxes:
        lease = await sandboxes.open()
        monkeypatch.setattr(lease.box, "run", lambda *_, **__: os.stat("/no/private/cgroup"))
        with pytest.raises(SandboxError, match=r"^the sandbox failed: see the service's log$"):
            async with lease.turn():
                await lease.run("1")
    assert "private" in capsys.readouterr().err


async def test_a_stuck_reader_of_the_log_stalls_nothing(monkeypatch):
    monkeypatch.setattr(log, "_MAX_WAITING_LINES", 10)
    reader, writer = os.pipe()
    audit = log.AuditLog(writer)
    for _ in range(100):
        audit._add("cell", {"padding": "x" * 10_000})
    assert audit.dropped > 50
    os.close(reader)
    audit.close()
    os.close(writer)


async def test_a_sandbox_that_was_killed_counts_as_expired_and_frees_its_place(can_sandbox):
    async with running() as sandboxes:
        lease = await sandboxes.open()
        async with lease.turn():
            await lease.run("1")
            lease.box._jail.cgroup.kill()
            assert (await lease.run("1")).state_lost
            with pytest.raises(Failure) as caught:
                await lease.run("1")
        assert caught.value.code is Code.EXPIRED
        await until(lambda: sandboxes.in_use == 0)
