"""`RemoteSandbox` and `AsyncRemoteSandbox`, against a real service."""

import asyncio
import contextlib
import dataclasses
import inspect
import os
import socket
import subprocess
import sys
import threading
from pathlib import PurePosixPath

import anyio
import httpx
import pytest

from safefetch.sandbox import AsyncSandbox, Quotas, Sandbox, SandboxError
from safefetch.sandbox.remote import RemoteSandbox
from safefetch.sandbox.remote_async import AsyncRemoteSandbox
from safefetch.sandbox.remote_calls import Calls
from safefetch.sandbox.remote_protocol import SandboxExpired
from tests.sandbox.cell_table import CellTable
from tests.server.support import ENDLESS, TOKEN, Background
from tests.support.origin import reply


class TestRemote(CellTable):
    @pytest.fixture
    def sandbox(self, service):
        with contextlib.ExitStack() as stack:
            yield lambda **quotas: stack.enter_context(service.sandbox(quotas=quotas))


@pytest.mark.parametrize(
    ("local", "remote"), [(Sandbox, RemoteSandbox), (AsyncSandbox, AsyncRemoteSandbox)]
)
def test_it_has_every_method_of_the_local_sandbox(local, remote):
    def shape(method):
        parameters = inspect.signature(method).parameters.values()
        return inspect.iscoroutinefunction(method), [(p.name, p.kind) for p in parameters]

    names = [name for name in vars(local) if not name.startswith("_")]
    assert "run" in names
    for name in names:
        ours, theirs = getattr(remote, name), getattr(local, name)
        assert not callable(theirs) or shape(ours) == shape(theirs), name


def test_it_needs_no_extra_and_nothing_of_linux(service):
    absent = "mcp starlette uvicorn pydantic pyseccomp selectolax fcntl resource pwd grp termios"
    code = f"""
import ctypes.util, httpx, os, select, signal, sys
for name in {absent!r}.split():
    sys.modules[name] = None
sys.platform = "darwin"
del signal.SIGKILL, select.poll, os.O_NOFOLLOW, os.sched_getaffinity
from safefetch.sandbox import AsyncRemoteSandbox, RemoteSandbox, SandboxExpired, ServiceBusy
with RemoteSandbox({service.url!r}, token={TOKEN!r}) as box:
    print(box.run("6 * 7").value)
"""
    # A proxy variable must not send the token elsewhere.
    env = {**os.environ, "http_proxy": "http://127.0.0.1:9", "no_proxy": ""}
    assert subprocess.check_output([sys.executable, "-c", code], env=env) == b"42\n"


@pytest.mark.parametrize(
    "name", ["a b/ü?#%2F&name=+.txt", "line\nbreak", "not-utf8-\udcff", PurePosixPath("d/e.bin")]
)
def test_any_name_and_any_bytes_go_both_ways(box, name):
    data = bytes(range(256)) * 4000
    box.write_file(name, data)
    assert box.list_files() == [str(name)]
    assert box.read_file(name) == data


@pytest.mark.parametrize(
    "call",
    [
        lambda box: box.read_file("missing"),
        lambda box: box.read_file("../../etc/passwd"),
        lambda box: box.read_file("/etc/passwd"),
        lambda box: box.read_file(""),
        lambda box: box.read_file("link"),
        lambda box: box.read_file("folder"),
        lambda box: box.read_file("nul\0"),
        lambda box: box.read_file("folder/five", max_bytes=4),
        lambda box: box.write_file("..", b""),
        lambda box: box.write_file("folder", b""),
        lambda box: box.write_file("x" * 300, b""),
        lambda box: box.run(b"1"),
        lambda box: box.run("#" * 10_000_001),
    ],
)
def test_a_mistake_raises_what_it_does_locally(box, call):
    errors = []
    with Sandbox() as local:
        for each in (local, box):
            each.write_file("folder/five", "12345")
            each.run("import os; os.symlink('/etc/passwd', 'link')")
            with pytest.raises((OSError, ValueError, TypeError)) as caught:
                call(each)
            errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_the_longest_cell_fits_however_it_is_escaped(box):
    assert box.run("#" + '"\\' * 4_999_990 + "\n'\u00e9'").value == "'\u00e9'"


def test_quotas_can_be_lowered_and_never_raised(service):
    with service.sandbox(quotas=Quotas(disk_bytes=8192)) as box:
        assert box.quotas == Quotas(disk_bytes=8192)
        with pytest.raises(SandboxError, match="over disk_bytes, 8,192"):
            box.write_file("large", bytes(5_000_000))
        box.run("open('sparse', 'w').truncate(1 << 40)")
        with pytest.raises(SandboxError, match="8,192"):
            box.read_file("sparse", max_bytes=1 << 50)
    for name, most in dataclasses.asdict(Quotas()).items():
        with pytest.raises(ValueError, match=f"{name} may be at most"):
            service.sandbox(quotas={name: most + 1}).__enter__()


def test_another_client_can_take_over_by_id(service):
    first = service.sandbox()
    assert (first.id, first.alive, first.interrupt()) == (None, False, False)
    first.run("kept = 7")
    first.detach()
    with service.sandbox(id=first.id) as second:
        assert (second.run("kept").value, second.audit_id) == ("7", first.audit_id)
    for id in (first.id, "../../metrics", ""):
        with pytest.raises(SandboxExpired, match="start a new one"), service.sandbox(id=id):
            pass
    with pytest.raises(SandboxError, match="closed"):
        second.run("1")


def test_cancel_and_close_kill_a_cell_from_another_thread(box):
    cancel = threading.Event()
    cell = Background(box, cancel=cancel)
    cancel.set()
    assert cell.result().state_lost
    with pytest.raises(SandboxError, match="cancelled"):
        box.run("1", cancel=cancel)
    cell = Background(box)
    box.close()
    assert (cell.result().ok, box.alive) == (False, False)


def test_a_callback_may_close_the_sandbox_or_raise_an_error_of_httpx(box):
    def fail(_):
        raise httpx.ConnectError("the application's own")

    with pytest.raises(httpx.ConnectError):
        box.run(ENDLESS, on_output=fail)
    assert box.run(ENDLESS, on_output=lambda _: box.close()).state_lost


def test_a_fork_neither_uses_nor_closes_the_sandbox(service, box, monkeypatch):
    with monkeypatch.context() as fork:
        fork.setattr(os, "getpid", lambda: 1)
        with pytest.raises(SandboxError, match="fork"):
            box.run("1")
        box.close()
    with service.sandbox(id=box.id) as parents:
        assert parents.run("1").ok


def test_what_is_not_the_service_is_named(service, origins):
    with pytest.raises(SandboxError, match="token is wrong"):
        RemoteSandbox(service.url, token="guess").__enter__()
    origin = origins.start()
    for status in (200, 502):
        origin.default = [reply(b"<h1>Welcome</h1>", status=status)]
        with pytest.raises(SandboxError, match="check the URL"):
            RemoteSandbox(f"http://{origin.address}:{origin.port}", token=TOKEN).__enter__()
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(SandboxError, match="no answer from the service"):
            RemoteSandbox(f"http://127.0.0.1:{unused.getsockname()[1]}", token=TOKEN).__enter__()


@pytest.mark.parametrize(
    ("url", "token"),
    [
        ("127.0.0.1:8194", TOKEN),
        ("http://user:secret@127.0.0.1", TOKEN),
        ("http://127.0.0.1", " \n"),
        ("http://127.0.0.1", "two\nlines"),
    ],
)
def test_a_malformed_url_or_token_is_refused_at_once(url, token):
    with pytest.raises(ValueError, match=r"URL|token") as caught:
        RemoteSandbox(url, token=token)
    assert "secret" not in str(caught.value)


def test_arguments_that_would_be_ignored_are_refused(service, box):
    with pytest.raises(ValueError, match="do not go with id"):
        service.sandbox(id=box.id, quotas={"wall_seconds": 1})
    with pytest.raises(TypeError, match="SSLContext"):
        service.sandbox(verify=False)
    with pytest.raises(TypeError, match="plain function"):
        box.run("print(1)", on_output=anyio.sleep)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_the_async_twin(service, backend):
    async def main():
        async with service.async_sandbox() as box:
            assert (box.quotas, len(box.audit_id)) == (Quotas(), 16)
            await box.write_file("in.txt", "é")
            assert (await box.run("kept = open('in.txt').read(); kept")).value == "'é'"
            assert await box.list_files() == ["in.txt"]
            assert await box.read_file("in.txt") == "é".encode()

            async def stop(piece):
                assert piece.stream in ("stdout", "stderr")
                if "begun" in piece:
                    await box.interrupt()

            assert (await box.run(ENDLESS, on_output=stop)).interrupted
            with anyio.CancelScope() as scope:
                await box.run(ENDLESS, on_output=lambda _: scope.cancel())
            assert (await box.run("kept")).value == "'é'"

            with pytest.raises(ZeroDivisionError):
                await box.run(ENDLESS, on_output=lambda _: 1 / 0)
            assert "NameError" in (await box.run("kept")).error

            async with anyio.create_task_group() as tasks:
                result = await box.run(ENDLESS, on_output=lambda _: tasks.start_soon(box.aclose))
            assert (result.ok, box.alive) == (False, False)

        with anyio.CancelScope() as scope:
            async with service.async_sandbox() as box:
                await box.run(ENDLESS, on_output=lambda _: scope.cancel())
        with pytest.raises(SandboxExpired):
            await service.async_sandbox(id=box.id).__aenter__()

    anyio.run(main, backend=backend)


def test_a_task_that_is_cancelled_at_any_step_leaves_no_sandbox(service):
    async def use():
        async with service.async_sandbox():
            pass

    async def cancel_at(request, event):
        """httpcore reports each step of a request to its `trace` extension."""
        send = httpx.AsyncClient.send

        async def traced(self, each, **options):
            async def trace(name, _):
                if (each.method, name) == (request, event):
                    task.cancel()
                    await asyncio.sleep(0)

            each.extensions["trace"] = trace
            return await send(self, each, **options)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(httpx.AsyncClient, "send", traced)
            await asyncio.wait([task := asyncio.create_task(use())])
        assert task.cancelled()

    before = service.metric("sandboxes")
    for request in ("POST", "DELETE"):
        for event in ("send_request_headers.started", "receive_response_headers.complete"):
            asyncio.run(cancel_at(request, f"http11.{event}"))
            service.wait_for("sandboxes", before)


def test_a_large_file_is_sent_in_pieces_so_that_its_time_grows_with_its_size():
    calls = Calls("http://127.0.0.1", TOKEN, None, "0-" + "a" * 40)
    request = calls.write_file("large", data := os.urandom(3_000_000))
    assert request.headers["content-length"] == "3000000"
    assert b"".join(request.stream) == data
    assert max(map(len, request.stream)) < 1_000_000
