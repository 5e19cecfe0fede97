"""The service's whole job: a data-analysis chat through each client, and a crowd."""

import base64
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio
import pytest
from mcp import Client, StdioServerParameters

from tests.sandbox.support import eventually, is_running
from tests.server.support import (
    ANALYSIS,
    ENDLESS,
    PLOT,
    PNG,
    PRELOAD,
    SALES,
    Background,
    Conversation,
    Service,
    cgroups_of,
    mcp_client,
)


@pytest.fixture(scope="module")
def analyst(can_sandbox, tmp_path_factory):
    pytest.importorskip("pandas")
    pytest.importorskip("matplotlib")
    started = Service(tmp_path_factory.mktemp("analyst"), *PRELOAD, "--warm=1")
    try:
        yield started.wait_until_listening()
    finally:
        started.stop()


def test_a_chat_through_remote_sandbox(analyst):
    with analyst.sandbox() as box:
        box.write_file("sales.csv", SALES)
        assert box.run(ANALYSIS + "totals.to_dict()").value == "{'north': 8, 'south': 4}"
        (image,) = box.run(PLOT).images
        assert image.startswith(PNG)
        running = Background(box)
        assert box.interrupt()
        assert running.result().interrupted
        assert box.run("int(totals.sum())").value == "12"


async def chat_through(client, cell_has_begun):
    chat = Conversation(client)
    text = await chat.run(ANALYSIS + "totals.to_dict()", files={"sales.csv": SALES})
    assert "{'north': 8, 'south': 4}" in text
    await chat.run(PLOT)
    _, image = chat.result.content
    assert (image.mime_type, base64.b64decode(image.data)[:8]) == ("image/png", PNG)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(chat.run, ENDLESS)
        await anyio.to_thread.run_sync(cell_has_begun)
        tasks.cancel_scope.cancel()
    with anyio.fail_after(30):  # far less than the cell's quota
        assert "12000" in await chat.run("int(totals.sum()) * 1000")


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_chat_through_mcp_over_http(analyst, mode):
    async with mcp_client(analyst.url, mode) as client:
        await chat_through(client, lambda: analyst.wait_for("cells_running", 1))


@pytest.mark.anyio
async def test_a_chat_through_mcp_over_stdio(analyst):
    arguments = ["-m", "safefetch", "mcp", "--python", *PRELOAD]
    async with Client(StdioServerParameters(command=sys.executable, args=arguments)) as client:
        await chat_through(client, lambda: threading.Event().wait(0.5))


def test_a_hundred_users_come_and_go_thirty_at_once(serve):
    service = serve("--max-sandboxes=30", "--warm=2", "--allow-host=example.com")
    with service.sandbox() as box:  # so that what is opened once for the process is open
        box.run("1")
    service.wait_for("sandboxes_warm", 2)
    descriptors, process_count = service.descriptors(), len(service.descendants())
    processes, cgroups, ids = set(), set(), set()

    def take_stock():
        assert service.metric("sandboxes") == 30
        processes.update(service.descendants())
        for pid in processes:
            with suppress(FileNotFoundError, ProcessLookupError):
                cgroups.update(cgroups_of(pid))

    # Each of the first three rounds waits until all of its 30 users hold a sandbox.
    all_thirty = threading.Barrier(30, take_stock, timeout=100)
    folders = "('.', '/tmp', '/dev/shm', os.path.expanduser('~'))"

    def visit(user):
        with service.sandbox() as box:
            ids.add(box.id)
            assert (box.list_files(), box.run("'owner' in dir()").value) == ([], "False")
            box.write_file(f"user-{user}.csv", str(user))
            assert box.run(
                f"import glob, os, subprocess\nowner = {user}\nsubprocess.Popen(['sleep', '600'])\n"
                f"for folder in {folders}: open(f'{{folder}}/user-{user}.csv', 'a').close()"
            ).ok
            if user < 90:
                all_thirty.wait()
            seen = box.run(f"{{n for f in {folders} for n in glob.glob('user-*', root_dir=f)}}")
            assert seen.value == f"{{'user-{user}.csv'}}"
            assert box.read_file(f"user-{user}.csv") == str(user).encode()

    with ThreadPoolExecutor(30) as users:
        list(users.map(visit, range(100)))

    assert (len(ids), service.metric("sandboxes")) == (100, 0)
    assert len({directory.name for directory in cgroups}) >= 90
    service.wait_for("sandboxes_warm", 2)
    eventually(lambda: service.descriptors() == descriptors)
    spares = service.descendants()
    assert len(spares) == process_count
    assert not any(map(is_running, processes - spares))
    in_spares = {directory for pid in spares for directory in cgroups_of(pid)}
    assert not any(directory.exists() for directory in cgroups - in_spares)
