"""`safefetch proxy` as a process: its log, its signals, its metrics and its workers."""

import asyncio
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from safefetch.cli import main
from safefetch.proxy.daemon import logs
from tests.proxy.rig import Endpoint, credentials, eventually, is_cut, request
from tests.support.origin import BODY

OPEN = 'allow_networks = ["127.0.0.1"]\n'


class Command(Endpoint):
    def __init__(self, folder, cleanup, *flags, prefix=()):
        self.file, self.output = folder / "policy.toml", folder / "log"
        self.file.write_text(OPEN)
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", "safefetch", "proxy", "--listen=0", "--admin=0",
             f"--policy={self.file}", *flags],
            stdout=cleanup.enter_context(self.output.open("wb")),
            stderr=subprocess.PIPE,
            text=True,
        )  # fmt: skip
        cleanup.enter_context(self.process)
        cleanup.callback(self.process.kill)
        self.admin_port, port = (int(re.search(r":(\d+)", self.said())[1]) for _ in range(2))
        super().__init__(port, cleanup)

    def said(self):
        return self.process.stderr.readline()

    def signal(self, number):
        self.process.send_signal(number)
        return self.said()

    def reload(self, text):
        self.file.write_text(text)
        return self.signal(signal.SIGHUP)

    def admin(self, path):
        return httpx.get(f"http://127.0.0.1:{self.admin_port}{path}", trust_env=False, timeout=20)

    def metric(self, name):
        return int(
            re.search(rf"^safefetch_proxy_{name} (\d+)$", self.admin("/metrics").text, re.M)[1]
        )

    def children(self):
        pid = self.process.pid
        return [
            int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        ]


@pytest.fixture
def run(tmp_path):
    with contextlib.ExitStack() as cleanup:
        yield lambda *flags, **options: Command(tmp_path, cleanup, *flags, **options)


@pytest.fixture
def site(origins):
    site = origins.start()
    site.name, site.url = "localhost", f"http://localhost:{site.port}"
    return site


@pytest.mark.parametrize("workers", [1, 2])
def test_a_day_in_its_life(run, site, raw, workers):
    proxy = run(f"--workers={workers}", "--deny-host=flagged.localhost")
    kept = [proxy.connect() for _ in range(8)]
    assert {sock.ask(f"{site.url}/secret?secret").body for sock in kept} == {BODY}
    assert proxy.metric('decisions_total{client="",decision="allow",reason="allowed"}') == 8
    assert (proxy.metric("connections"), proxy.metric("workers")) == (8, workers)
    assert [proxy.admin(path).status_code for path in ("/healthz", "/")] == [200, 404]

    for bad in ("allow_hosts = [", "allow_host = []", ""):
        assert "old policy stays" in proxy.reload(bad)
    assert kept[0].ask(site.url).body == BODY
    assert "reloaded" in proxy.reload(OPEN + 'deny_hosts = ["localhost"]')
    assert {sock.ask(site.url).fault for sock in kept} == {(403, "host_denied")}
    assert proxy.ask("http://flagged.localhost/").fault == (403, "host_denied")
    assert (proxy.metric("reloads_total"), proxy.metric("reload_failures_total")) == (1, 3)

    for sock in kept:
        sock.close()
    raw.name = "127.0.0.1"
    tunnel, server = proxy.tunnel(raw), raw.accept()
    assert "draining" in proxy.signal(signal.SIGTERM)
    assert proxy.admin("/healthz").status_code == 503
    tunnel.sendall(b"on")
    assert server.recv(2) == b"on"
    tunnel.close()
    server.close()
    assert proxy.process.wait(20) == 0
    assert proxy.said() == ""

    lines = [json.loads(line) for line in proxy.output.read_text().splitlines()]
    assert len(lines) == 19
    first = min(lines, key=lambda line: line["time"])
    assert abs(datetime.fromisoformat(first.pop("time")) - datetime.now(UTC)).total_seconds() < 120
    assert first == {
        "decision": "allow", "reason": "allowed", "client": None, "peer": "127.0.0.1",
        "method": "GET", "host": "localhost", "port": site.port, "address": "127.0.0.1",
        "message": None,
    }  # fmt: skip


@pytest.mark.parametrize("workers", [1, 2])
def test_a_second_signal_ends_the_drain(run, site, workers):
    proxy = run(f"--workers={workers}", "--drain-seconds=100")
    tunnel = proxy.tunnel(site)
    proxy.signal(signal.SIGTERM)
    assert proxy.signal(signal.SIGINT) == ""
    assert proxy.process.wait(20) == 0
    assert is_cut(tunnel)
    assert "CONNECT" in proxy.output.read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_are_replaced_and_end_with_the_command(run, site):
    proxy = run("--workers=2")
    proxy.ask(site.url)
    assert proxy.metric("connections_total") == 1
    proxy.reload(OPEN + "allow_hosts = []")
    for child in proxy.children():
        os.kill(child, signal.SIGKILL)
        assert "starting another" in proxy.said()
    assert proxy.ask(site.url).fault == (403, "host_not_allowed")
    eventually(lambda: proxy.metric("workers") == 2)
    assert proxy.metric("connections_total") == 2
    proxy.process.kill()
    assert proxy.said() == ""  # the workers have let go of standard error too


def test_the_connection_limit_fits_the_descriptors(run):
    proxy = run("--report-only", prefix=["sh", "-c", 'ulimit -n 318 && exec "$@"', "sh"])
    assert "max_connections: 100; report mode" in proxy.reload(OPEN)
    for _ in range(70):  # idle connections do not lock a health check out
        proxy.cleanup.enter_context(socket.create_connection(("127.0.0.1", proxy.admin_port)))
    assert proxy.admin("/healthz").text == "ok\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--listen=0.0.0.0:0"], "--open-relay"),
        (["--listen=http://127.0.0.1:1"], "HOST:PORT"),
        (["--listen=70000"], "HOST:PORT"),
        (["--workers=0"], "--workers"),
        (["--drain-seconds=nan"], "--drain-seconds"),
        (["--listen=0", "--allow-host=a/b"], "allow_hosts"),
        (["--listen=0", "--proxy=socks5://a"], "http://"),
    ],
)
def test_bad_flags(capsys, flags, message):
    assert main(["proxy", *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("text", "message"), [("# none", "no keys"), ("[clients]", "is empty")])
def test_a_file_that_says_nothing_is_an_error(capsys, tmp_path, text, message):
    (file := tmp_path / "policy.toml").write_text(text)
    assert main(["proxy", "--listen=0", f"--policy={file}"]) == 2
    assert message in capsys.readouterr().err


def test_workers_on_windows(capsys, monkeypatch):
    monkeypatch.setattr("safefetch.cli.proxy.sys", SimpleNamespace(platform="win32"))
    assert main(["proxy", "--workers=2"]) == 2
    assert "must be 1 on Windows" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_reload_opens_the_proxy_even_for_a_new_worker(run, site, tmp_path):
    (tmp_path / "secret").write_text("secret")
    proxy = run("--workers=2")
    proxy.reload(OPEN + 'clients.a.secret_file = "secret"\nproxy = "http://127.0.0.1:1"')
    assert 'proxy = ""' in proxy.reload(OPEN)
    assert "every request gets 407" in proxy.reload(OPEN + 'proxy = ""')
    for child in proxy.children():
        os.kill(child, signal.SIGKILL)
        proxy.said()
    assert proxy.ask(site.url).status == 407
    assert site.connections == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_stalled_stderr_stalls_neither_a_reload_nor_the_exit(run, site):
    proxy = run()
    stderr = os.open(f"/proc/{proxy.process.pid}/fd/2", os.O_WRONLY | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        while os.write(stderr, b"x"):
            pass
    os.close(stderr)
    proxy.file.write_text("allow_hosts = []")
    proxy.process.send_signal(signal.SIGHUP)
    eventually(lambda: proxy.metric("reloads_total"))
    assert proxy.ask(site.url).status == 403
    proxy.process.terminate()
    assert proxy.process.wait(20) == 0


def test_names_whose_addresses_are_dead_cannot_use_up_the_descriptors(origins, site):
    first = origins.enter_context(socket.create_server(("127.0.1.1", 0), backlog=0))
    port, dead = first.getsockname()[1], [f"127.0.1.{number}" for number in range(1, 5)]
    for address in dead:  # a full backlog leaves every later SYN unheard
        if address != dead[0]:
            origins.enter_context(socket.create_server((address, port), backlog=0))
        origins.enter_context(socket.create_connection((address, port)))
    program = f"""if True:
        import asyncio, resource, socket
        from safefetch import Policy
        from safefetch.proxy import Access, Client, Limits, Proxy
        async def resolve(host):
            return {dead} if host == "dead.test" else ["127.0.0.1"]
        async def main():
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
            policy = Policy(allow_networks=["127.0.0.0/16"])
            access = Access(clients=[Client(name, "secret", policy) for name in "ab"])
            listener = socket.create_server(("127.0.0.1", 0))
            await Proxy(access, resolve, limits=Limits(connect_seconds=60)).start(listener)
            print(listener.getsockname()[1], flush=True)
            await asyncio.sleep(60)
        asyncio.run(main())"""
    process = subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE)
    with process, contextlib.ExitStack() as cleanup:
        cleanup.callback(process.kill)
        proxy = Endpoint(int(process.stdout.readline()), cleanup)
        for _ in range(120):
            proxy.connect().sendall(request(f"http://dead.test:{port}", credentials("a", "secret")))
        time.sleep(1)  # each connect has by now opened all its sockets
        assert proxy.ask(site.url, credentials("b", "secret")).body == BODY


def test_a_port_in_use(capsys, raw):
    assert main(["proxy", f"--listen={raw.port}"]) == 1
    assert "already in use" in capsys.readouterr().err


def test_a_stuck_log_reader_costs_lines_and_not_time(monkeypatch):
    monkeypatch.setattr(logs, "_MAX_BATCHES", 2)
    outlet, inlet = os.pipe()
    log = logs.JsonLog(inlet)

    async def decide():
        for _ in range(5000):
            log.add(("deny", "r", None, "p", b"GET", "h", 1, None, 'a "line"\n\x1b\u2028'))

    asyncio.run(decide())
    assert log.dropped >= 3000
    with open(outlet, "rb") as file:
        assert json.loads(file.readline().decode("ascii"))["message"] == 'a "line"\n\x1b\u2028'
    log.close()
    os.close(inlet)
    assert log.dropped > 4000
