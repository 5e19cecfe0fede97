"""`run_python`, with the MCP SDK's own client, in both eras of the protocol."""

import functools

import anyio
import httpx
import pytest
from mcp import Client

from safefetch.server.ids import Ids
from safefetch.server.mcp import build_server
from safefetch.server.pool import PoolSettings, SandboxPool
from safefetch.server.python_tool import add_tool_for_one_user
from tests.server.support import (
    AUTHORIZATION,
    ENDLESS,
    TOKEN,
    Conversation,
    mcp_client,
    stdio_client,
)

pytestmark = pytest.mark.anyio
both_eras = pytest.mark.parametrize("mode", ["auto", "legacy"])


@both_eras
async def test_users_who_share_a_client_do_not_share_a_sandbox(service, mode):
    async with mcp_client(service.url, mode) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert list(tools) == ["fetch", "run_python"]
        assert list(tools["run_python"].input_schema["properties"]) == [
            "code",
            "sandbox_id",
            "files",
            "close",
        ]
        assert "There is no network" in tools["run_python"].description
        alice, bob = Conversation(client), Conversation(client)
        await alice.run("mine = 'of ' + 'alice'", files={"alice.txt": "x"})
        assert alice.result.meta["sandbox_id"] == alice.id
        assert "[]" in await bob.run("import os; os.listdir()")
        assert "NameError" in await bob.run("mine")
        assert bob.result.is_error
    async with mcp_client(service.url, mode) as client:  # an id outlasts the connection
        assert "of alice" in await Conversation(client, f" {alice.id}\n").run("mine")
        for user in (alice, bob):
            assert "now closed" in await Conversation(client, user.id).run("", close=True)
        gone = Conversation(client, alice.id)
        assert "leave sandbox_id out" in await gone.run("mine")
        assert gone.result.is_error


async def test_the_application_can_choose_the_sandbox(service, box):
    box.write_file("data.bin", b"\0\1\2")
    with service.sandbox() as other:
        async with mcp_client(service.url, headers={"Safefetch-Sandbox": box.id}) as client:
            text = await Conversation(client, other.id).run(
                "list(open('data.bin', 'rb').read())", close=True
            )
        assert other.run("1").ok
    assert box.run("1").ok
    assert "[0, 1, 2]" in text
    assert box.id not in text
    async with mcp_client(service.url, headers={"Safefetch-Sandbox": other.id}) as client:
        assert "do not retry" in await Conversation(client).run("1")


@both_eras
async def test_an_image_of_several_megabytes_reaches_the_sdks_own_client(service, mode):
    pytest.importorskip("PIL")
    code = "import os, PIL.Image\nPIL.Image.frombytes('RGB', (1000, 1000), os.urandom(3_000_000))"
    async with mcp_client(service.url, mode) as client:
        await (chat := Conversation(client)).run(code, close=True)
    assert len(chat.result.content[1].data) > 4_000_000


async def test_a_client_that_vanishes_from_its_session_leaves_no_cell_or_sandbox(service):
    def message(method, **params):
        return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}

    before = service.metric("sandboxes")
    hello = message(
        "initialize",
        protocolVersion="2025-06-18",
        capabilities={},
        clientInfo={"name": "test", "version": "1"},
    )
    session = {"mcp-session-id": service.http.post("/mcp", json=hello).headers["mcp-session-id"]}
    ready = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    assert service.http.post("/mcp", json=ready, headers=session).status_code == 202
    call = message("tools/call", name="run_python", arguments={"code": ENDLESS})
    async with (
        httpx.AsyncClient(headers=AUTHORIZATION | session, timeout=60, trust_env=False) as http,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(functools.partial(http.post, f"{service.url}/mcp", json=call))
        await anyio.to_thread.run_sync(service.wait_for, "cells_running", 1)
        tasks.cancel_scope.cancel()
    await anyio.to_thread.run_sync(service.wait_for, "sandboxes", before)
    assert service.http.post("/mcp", json=message("ping"), headers=session).json()["result"] == {}


@both_eras
async def test_a_first_call_that_fails_or_is_cancelled_leaves_no_sandbox(service, mode):
    before = service.metric("sandboxes")
    async with mcp_client(service.url, mode) as client:
        text = await Conversation(client).run("1", files={"../outside": ""})
        assert "does not name a file" in text
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(Conversation(client).run, ENDLESS)
            await anyio.to_thread.run_sync(service.wait_for, "cells_running", 1)
            tasks.cancel_scope.cancel()
        await anyio.to_thread.run_sync(service.wait_for, "sandboxes", before)


async def test_over_stdio_the_tool_says_what_it_may_do(can_sandbox):
    flags = ["--python", "--python-allow-host=api.example.com", "--wall-seconds=7", "--env=A=b"]
    async with stdio_client(*flags) as client:
        _, tool = (await client.list_tools()).tools
        assert list(tool.input_schema["properties"]) == ["code", "files"]
        assert "reached: api.example.com. A call may take 7 seconds" in tool.description
        chat = Conversation(client)
        assert "'bb'" in await chat.run("import os; os.environ['A'] * 2")
        assert len(await chat.run("print('x' * 500_000)")) < 21_000
        assert chat.id is None


async def test_one_users_calls_share_a_sandbox_that_is_replaced_if_it_dies(can_sandbox):
    async with SandboxPool(PoolSettings(), Ids(TOKEN)).running() as pool:
        add_tool_for_one_user(server := build_server(), pool, 1000)
        async with Client(server) as client:
            async with anyio.create_task_group() as tasks:
                for name in "abc":
                    tasks.start_soon(Conversation(client).run, f"open({name!r}, 'w').close()")
            listing = "import os; sorted(os.listdir())"
            assert "['a', 'b', 'c']" in await Conversation(client).run(listing)
            (lease,) = pool._leases.values()
            lease.box.close()
            text = await Conversation(client).run(listing)
    assert "[]" in text
    assert text.endswith("This one began with no files.")
