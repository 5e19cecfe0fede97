import asyncio
import os

import anyio
import pytest

from safefetch.sandbox import AsyncSandbox, SandboxError, SandboxUnavailable
from tests.sandbox.support import children, eventually, footprint

pytestmark = pytest.mark.usefixtures("can_sandbox")
SLEEP = "import time\ntime.sleep(50)"


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.mark.anyio
async def test_cells_files_and_egress(origins):
    origin = origins.start()
    policy = origins.policy(allow_hosts=[origin.name])
    async with AsyncSandbox(policy=policy, resolver=origins.resolve) as box:
        await box.write_file("url", origin.url)
        await box.run("from urllib.request import urlretrieve")
        result = await box.run("urlretrieve(open('url').read(), 'page')")
        assert [decision.host for decision in result.allowed] == [origin.name]
        assert await box.list_files() == ["page", "url"]
        assert await box.read_file("page") == b"hello\n"
    with pytest.raises(SandboxError, match="closed"):
        await box.run("")


@pytest.mark.anyio
async def test_cancelling_kills_the_cell_and_leaves_the_sandbox_usable():
    async with AsyncSandbox() as box:
        with anyio.move_on_after(0.1) as scope:
            await box.run(SLEEP)
        assert scope.cancelled_caught
        with anyio.fail_after(30):
            assert (await box.run("print('time' in dir())")).stdout == "False\n"


@pytest.mark.anyio
@pytest.mark.parametrize("seconds", [0, 0.005, 0.02, 0.3])
async def test_cancelling_the_block_at_any_point_leaves_nothing(seconds):
    before = children(os.getpid())
    with anyio.move_on_after(seconds) as scope:
        async with AsyncSandbox() as box:
            await box.run(SLEEP)
    assert scope.cancelled_caught
    assert children(os.getpid()) <= before


def test_asyncios_own_timeout():
    async def main():
        with pytest.raises(TimeoutError):
            async with AsyncSandbox() as box, asyncio.timeout(0.1):
                _, directories = footprint(box._sandbox)
                await box.run(SLEEP)
        return directories

    assert not any(map(os.path.exists, asyncio.run(main())))


def test_a_cancellation_that_arrives_as_the_block_ends():
    async def main():
        async with box:
            directories.extend(footprint(box._sandbox)[1])
            asyncio.current_task().cancel()

    box, directories = AsyncSandbox(), []
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    eventually(lambda: not any(map(os.path.exists, directories)))


@pytest.mark.parametrize("name", ["on_audit", "on_decision"])
def test_a_callback_that_would_never_be_awaited_is_refused(name):
    with pytest.raises(TypeError, match=f"{name} must be a plain function"):
        AsyncSandbox(**{name: asyncio.Queue().put})


@pytest.mark.anyio
async def test_a_failed_start_is_raised(tmp_path):
    with pytest.raises(SandboxUnavailable, match="not a cgroup"):
        await AsyncSandbox(cgroup=tmp_path).__aenter__()


@pytest.mark.anyio
async def test_output_and_an_interrupt_on_the_event_loop():
    async with AsyncSandbox() as box:
        pieces = []
        assert (await box.run("print(1)", on_output=pieces.append)).stdout == "".join(pieces)

        async def on_output(piece):
            await box.interrupt()

        result = await box.run(f"x = 1; print()\n{SLEEP}", on_output=on_output)
        assert (result.interrupted, (await box.run("x")).value) == (True, "1")
        assert box.alive
    assert not box.alive


@pytest.mark.anyio
async def test_cancelling_while_a_callback_waits():
    async def on_output(piece):
        scope.cancel()
        await anyio.sleep(50)

    async with AsyncSandbox() as box:
        with anyio.CancelScope() as scope:
            await box.run(f"print()\n{SLEEP}", on_output=on_output)
        with anyio.fail_after(30):
            assert (await box.run("'time' in dir()")).value == "False"
