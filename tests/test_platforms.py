"""What has gone wrong on other platforms. These run everywhere, and matter most on Windows."""

import asyncio
import io
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import httpx
import pytest

from safefetch import AsyncFetcher, DeadlineExceeded, cli, safe_fetch
from safefetch.proxy import Proxy, local_proxy
from safefetch.sandbox import AsyncSandbox, Sandbox, SandboxUnavailable
from tests.support.origin import BODY, reply

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="only Windows lacks this")


def test_a_refused_connection_is_named(origins):
    (closed := origins.start()).stop()
    with pytest.raises(httpx.ConnectError, match=r"(?i)connection.* refused"):
        safe_fetch(closed.url, **origins.settings())


def test_more_waits_than_select_can_hold_leave_the_loop_working(origins):
    www, at_once = origins.start(), 700
    mute = origins.enter_context(socket.create_server((origins.PUBLIC, 0), backlog=at_once))

    async def main():
        async with AsyncFetcher(**origins.settings()) as fetcher:
            url = f"http://{origins.PUBLIC}:{mute.getsockname()[1]}/"
            waits = [fetcher.fetch(url, budget_seconds=5) for _ in range(at_once)]
            errors = await asyncio.gather(*waits, return_exceptions=True)
            assert any(isinstance(error, DeadlineExceeded) for error in errors)
            assert all(isinstance(error, httpx.TransportError) for error in errors)
            return await fetcher.fetch(www.serve(0.05, reply()))

    assert asyncio.run(main()).content == BODY


def test_a_local_proxy_works(origins):
    www = origins.start()
    with local_proxy(origins.policy(), resolver=origins.resolve) as proxy:
        assert httpx.get(www.url, proxy=proxy.url).content == BODY


@on_windows
def test_a_proxy_on_the_default_loop_says_what_it_needs():
    async def main():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            await Proxy().start(listener)

    with pytest.raises(Exception, match="cannot watch sockets"):
        asyncio.run(main())


@on_windows
@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("proxy --workers 2", "must be 1 on Windows"),
        ("run script.py", "needs Linux"),
        ("exec -- python script.py", "needs Linux"),
        ("serve --token-file script.py", "needs Linux"),
        ("mcp --python", "needs Linux"),
        ("doctor", "needs Linux"),
    ],
)
def test_a_command_says_what_it_needs(command, words, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("script.py").write_text("print(1)")
    assert cli.main(command.split()) != 0
    assert words in "".join(capsys.readouterr())


@on_windows
def test_a_sandbox_says_what_it_needs():
    async def main():
        async with AsyncSandbox() as box:
            await box.run("1")

    with pytest.raises(SandboxUnavailable, match="needs Linux"), Sandbox() as box:
        box.run("1")
    with pytest.raises(SandboxUnavailable, match="needs Linux"):
        asyncio.run(main())


def test_the_proxy_command_works(origins):
    www = origins.start()
    flags = ["--listen=127.0.0.1:0", "--drain-seconds=0", "--allow-network", www.address]
    command = [sys.executable, "-m", "safefetch", "proxy", *flags]
    with subprocess.Popen(command, text=True, stdin=PIPE, stdout=PIPE, stderr=PIPE) as process:
        try:
            said = next(line for line in process.stderr if "listening" in line)
            endpoint, most = re.search(r"on (\S+).*max_connections: (\d+)", said).groups()
            assert sys.platform != "win32" or int(most) * 2 < 512  # what select() holds
            response = httpx.get(f"http://{www.address}:{www.port}/", proxy=f"http://{endpoint}")
            assert response.content == BODY
            assert json.loads(process.stdout.readline())["port"] == www.port
        finally:
            process.terminate()


def test_get_and_read_write_exact_bytes(origins, capfdbinary, tmp_path):
    www, body = origins.start(), "<p>こんにちは,\r\n世界\x1a</p>\n".encode()
    www.default = [reply(body, "Content-Type: text/html; charset=utf-8")]
    page = [f"http://{www.address}:{www.port}/", "--allow-network", www.address]
    assert cli.main(["get", *page]) == 0
    assert capfdbinary.readouterr().out == body
    for name in (os.devnull, tmp_path / "page", tmp_path / "page"):
        assert cli.main(["get", *page, "-o", str(name)]) == 0
    assert (tmp_path / "page").read_bytes() == body
    assert cli.main(["read", *page, "--budget-seconds", "100"]) == 0
    assert "こんにちは" in capfdbinary.readouterr().out.decode()


def test_check_goes_on_past_a_url_that_the_output_cannot_encode(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    assert cli.main(["check", "ftp://日本/", "http://127.0.0.1/"]) == 3
    assert written.getvalue().count(b": not allowed") == 2
