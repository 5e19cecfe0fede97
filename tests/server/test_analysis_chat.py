"""A data-analysis chat through each client, and the manual's examples."""

import base64
import os
import runpy
import shutil
import subprocess
import threading

import anyio
import pytest

from tests.server.support import (
    ANALYSIS,
    ENDLESS,
    PLOT,
    PNG,
    PRELOAD,
    SALES,
    TOKEN,
    Background,
    Conversation,
    Service,
    mcp_client,
    stdio_client,
)
from tests.test_docs import ROOT, blocks

PAGES = ["service", "remote-sandbox", "mcp"]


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
    async with stdio_client("--python", *PRELOAD) as client:
        await chat_through(client, lambda: threading.Event().wait(0.5))


@pytest.mark.parametrize("code", blocks("py", [ROOT / f"docs/{name}.md" for name in PAGES]))
def test_the_manuals_examples(analyst, code, tmp_path, monkeypatch):
    """They are fenced as `py`, since the other examples' test starts no service."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    (script := tmp_path / "example.py").write_text(
        code.replace("http://127.0.0.1:8194", analyst.url)
    )
    runpy.run_path(str(script), run_name="__main__")


def test_the_manuals_curl_example(analyst, tmp_path):
    if not (shutil.which("curl") and shutil.which("jq")):
        pytest.skip("curl or jq is missing")
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    (tmp_path / "sales.csv").write_text(SALES)
    (script,) = blocks("sh", [ROOT / "docs/service-api.md"])[0].values
    script = script.replace("http://127.0.0.1:8194", analyst.url)
    env = {"PATH": os.environ["PATH"]}
    assert subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=env) == b'{}\n"4"\n{}\n'
