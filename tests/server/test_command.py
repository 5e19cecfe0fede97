"""`safefetch serve`: starting, its limits, what sandboxes can reach of it, and stopping."""

import contextlib
import signal
import socket
import ssl
import subprocess
import sys

import anyio
import pytest

from safefetch import Blocked, Policy, check_url
from safefetch.cli import main
from safefetch.sandbox import SandboxError
from safefetch.sandbox.remote_protocol import SandboxExpired, ServiceBusy
from safefetch.server.secrecy import closed_to_service, read_token
from tests.reader.support import typed
from tests.sandbox.support import eventually, is_running
from tests.server.support import ENDLESS, TOKEN, Background, Conversation, cgroups_of, mcp_client
from tests.support.origin import authority

GET = """
import urllib.request
def get(url):
    try:
        return urllib.request.urlopen(url).status
    except urllib.error.HTTPError as error:
        return error.code
"""


def test_it_never_runs_without_a_token(capsys):
    with pytest.raises(SystemExit):
        main(["serve"])
    assert "--token-file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("token", "flags", "message"),
    [
        (None, [], "No such file"),
        (" \r\n", [], "the token is empty"),
        ("one\ntwo", [], "one line"),
        ("x" * 5000, [], "over 4096 bytes"),
        (TOKEN, ["--max-sandboxes=0"], "--max-sandboxes must be from 1"),
        (TOKEN, ["--idle-seconds=nan"], "--idle-seconds must be"),
        (TOKEN, ["--replica=1"], "go together"),
        (TOKEN, ["--replica=-1", "--replica-url=http://a{replica}"], "--replica must be"),
        (TOKEN, ["--replica=1", "--replica-url=http://a"], "must hold {replica}"),
        (TOKEN, ["--replica=1", "--replica-url=a{replica}"], "URL must look like"),
        (TOKEN, ["--preload=json", "--warm=0"], "needs --warm"),
        (TOKEN, ["--preload=no_such_module"], "no_such_module"),
        (TOKEN, ["--tls-key=key.pem"], "needs --tls-cert"),
        (TOKEN, ["--tls-cert=missing.pem", "--warm=0"], "cannot use --tls-cert"),
        (TOKEN, ["--proxy=ftp://127.0.0.1"], "proxy"),
        (TOKEN, ["--read-only=secrets"], "sandboxed code could read"),
        (TOKEN, ["--read-only=link"], "sandboxed code could read"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_setting_stops_it_in_one_line(
    can_sandbox, tmp_path, monkeypatch, capfd, token, flags, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secrets").mkdir()
    (tmp_path / "link").symlink_to("secrets")
    if token is not None:
        (tmp_path / "secrets/token").write_text(token)
    flags = ["--listen=0", "--token-file=secrets/token", "--allow-host=example.com", *flags]
    assert main(["serve", *flags]) in (1, 2)
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line
    assert TOKEN not in line


def test_a_short_token_will_do_only_on_loopback(tmp_path):
    (path := tmp_path / "token").write_text("short\n")
    assert read_token(path, on_loopback=True) == "short"
    with pytest.raises(ValueError, match="16 characters"):
        read_token(path, on_loopback=False)


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['mcp'] = None; from safefetch.cli import main; main()"
    command = [sys.executable, "-c", code, "serve", "--token-file=token"]
    assert "the 'serve' extra" in subprocess.run(command, capture_output=True, text=True).stderr


@pytest.mark.anyio
async def test_neither_code_nor_fetch_reaches_the_service_or_its_token(serve, origins):
    origin = origins.start()
    page = origin.serve(typed("<p>An open page</p>")).replace(origin.name, origin.address)
    service = serve("--allow-network=127.0.0.1", "--python-allow-host=*", "--warm=0")
    port = service.address[1]
    own = [f"http://{host}:{port}/healthz" for host in ("127.0.0.1", "localhost", "127.1")]
    with service.sandbox() as box:
        assert box.run(f"{GET}get({page!r})").value == "200"
        result = box.run(f"[get(url) for url in {own!r}]")
        assert result.value == "[403, 403, 403]"
        assert {decision.reason for decision in result.refused} == {"host_denied"}
        direct = f"import http.client as h\nc = h.HTTPConnection('127.0.0.1', {port})\n"
        result = box.run(direct + "c.request('GET', '/healthz'); c.getresponse().status")
        assert result.error.startswith("Connection")
        assert "FileNotFoundError" in box.run(f"open({str(service.token_file)!r})").error
        assert TOKEN not in box.run("!env; cat /proc/*/environ /proc/*/cmdline").stdout
    async with mcp_client(service.url) as client:
        assert "An open page" in (await client.call_tool("fetch", {"url": page})).content[0].text
        assert "Refused" in (await client.call_tool("fetch", {"url": own[0]})).content[0].text
    eventually(
        lambda: [e["allowed"] for e in service.log if e["event"] == "fetch"] == [True, False]
    )


@pytest.mark.anyio
async def test_code_and_fetch_both_go_through_the_upstream_proxy(serve, origins):
    proxy = origins.start()
    proxy.default = [typed("<p>From the proxy</p>")]
    upstream = [f"--proxy=http://{proxy.address}:{proxy.port}", "--proxy-resolves"]
    service = serve(*upstream, "--allow-host=site.test", "--warm=0")
    async with mcp_client(service.url) as client:
        text = await Conversation(client).run(
            f"{GET}get('http://site.test/'), get('http://b.test/')"
        )
        assert "(200, 403)" in text
        page = await client.call_tool("fetch", {"url": "http://site.test/"})
        assert "From the proxy" in page.content[0].text
    assert len(proxy.requests) == 2


@pytest.mark.parametrize(("host", "has_replicas"), [("0.0.0.0", False), ("10.0.0.1", True)])
def test_the_port_is_closed_on_every_address_that_may_be_ours(host, has_replicas):
    opened = Policy(allow_networks=["10.0.0.0/8"])
    policy = closed_to_service(opened, host, 8194, has_replicas=has_replicas)
    check_url("http://10.0.0.2:8080/", policy=policy)
    with pytest.raises(Blocked):
        check_url("http://10.0.0.2:8194/", policy=policy)
    assert closed_to_service(Policy(), host, 8194, has_replicas=has_replicas) == Policy()


def test_a_full_service_frees_places_as_users_leave_or_go_idle(serve):
    service = serve("--max-sandboxes=2", "--idle-seconds=2", "--preload=decimal, fractions")
    service.wait_for("sandboxes_warm", 2)
    with service.sandbox() as busy:
        running = Background(busy, "import sys\nprint('fractions' in sys.modules)\nwhile 1: pass")
        with service.sandbox() as idle:
            full = service.http.post("/v1/sandboxes")
            assert (full.status_code, full.headers["retry-after"]) == (503, "1")
            assert full.json()["error"]["message"].startswith("all 2 sandboxes are in use")
            service.wait_for('sandboxes_closed_total{cause="idle"}', 1)
            with pytest.raises(SandboxExpired):
                idle.run("1")
            assert not idle.alive
        with service.sandbox() as newcomer:
            other = Background(newcomer)
            with pytest.raises(ServiceBusy):
                service.sandbox().__enter__()
        other.result()
        assert busy.interrupt()  # a sandbox with a running cell is not idle
        assert running.result().stdout == "True\n"
    assert service.metric("sandboxes") == 0


def test_sigterm_lets_work_finish_and_leaves_nothing(serve):
    service = serve("--warm=1", "--drain-seconds=100", "--drain-idle-seconds=100")
    with service.sandbox() as box:
        service.wait_for("sandboxes_warm", 1)
        processes = service.descendants()
        cgroups = {directory for pid in processes for directory in cgroups_of(pid)}
        running = Background(box, "import time\nprint('begun')\ntime.sleep(1)\n'finished'")
        service.process.send_signal(signal.SIGTERM)
        eventually(lambda: service.http.get("/healthz").status_code == 503)
        with pytest.raises(ServiceBusy, match="stopping"):
            service.sandbox().__enter__()
        assert running.result().value == "'finished'"
        assert box.list_files() == []
    assert service.process.wait(30) == 0
    assert cgroups
    assert not any(map(is_running, processes))
    assert not any(directory.exists() for directory in cgroups)


def test_a_drain_ends_idle_sandboxes_and_then_kills_what_still_runs(serve):
    service = serve("--warm=0", "--drain-seconds=2", "--drain-idle-seconds=0")
    with service.sandbox() as idle, service.sandbox() as busy:
        running = Background(busy)
        service.process.send_signal(signal.SIGTERM)
        result = running.result()
        assert (result.ok, result.stdout) == (False, "begun\n")
        assert service.process.wait(30) == 0
        with pytest.raises(SandboxError):
            idle.run("1")


def test_it_serves_tls_and_a_killed_service_leaves_nothing(serve, tmp_path):
    authority().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        certificate := tmp_path / "service.pem"
    )
    service = serve("--tls-cert", certificate, "--warm=0")
    with pytest.raises(SandboxError, match="CERTIFICATE_VERIFY_FAILED"):
        service.sandbox().__enter__()
    authority().configure_trust(context := ssl.create_default_context())
    with service.sandbox(verify=context) as box:
        running, processes = Background(box), service.descendants()
        service.process.kill()
        with pytest.raises(SandboxError, match="no answer"):
            running.result()
    eventually(lambda: not any(map(is_running, processes)))


def test_neither_strangers_nor_sandboxes_take_the_descriptors_that_a_cell_needs(serve):
    service = serve("--warm=0", open_files=200)
    assert "--max-sandboxes is lowered to 3" in service.stderr
    with contextlib.ExitStack() as stack:
        box, *_ = [stack.enter_context(service.sandbox()) for _ in range(3)]
        with pytest.raises(ServiceBusy):
            service.sandbox().__enter__()
        running = Background(box)
        strangers = [
            stack.enter_context(socket.create_connection(service.address, timeout=60))
            for _ in range(150)
        ]
        assert strangers[100].recv(1) == b""  # dropped, to make room for later ones
        assert box.interrupt()
        assert (running.result().interrupted, running.result().state_lost) == (True, False)
    assert "Too many open files" not in service.stderr


@pytest.mark.anyio
async def test_a_model_is_not_told_to_go_on_in_a_sandbox_that_a_drain_has_ended(serve):
    service = serve("--warm=0", "--drain-seconds=0")

    def stop_once_running():
        service.wait_for("cells_running", 1)
        service.process.terminate()

    async with mcp_client(service.url) as client, anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.to_thread.run_sync, stop_once_running)
        text = await (chat := Conversation(client)).run(ENDLESS)
    assert text.endswith("its files are gone.")
    assert chat.id is None


def test_ctrl_c_ends_the_stdio_server_though_its_input_stays_open():
    command = [sys.executable, "-m", "safefetch", "mcp"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        server.stdin.write(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        server.stdin.flush()
        assert server.stdout.readline()
        server.send_signal(signal.SIGINT)
        assert server.wait(30) == -signal.SIGINT
