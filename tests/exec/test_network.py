"""Clients that know nothing of a proxy reach what is listed, and nothing else."""

import shlex
import shutil
import socket
import sys
import threading

import pytest

from tests.exec.support import WITH_SAFEFETCH, output, python, said, shell
from tests.support.origin import authority, reply

AIOHTTP = """
import aiohttp, asyncio, sys
async def main():
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        print(await (await session.get(sys.argv[1])).text())
asyncio.run(main())"""
FETCH = "fetch(process.argv[1]).then(reply => reply.text()).then(console.log)"
CLIENTS = {
    "curl": ["curl", "-fsS", "--noproxy", "*"],
    "curl by proxy": ["curl", "-fsS"],
    "aiohttp": [sys.executable, "-c", AIOHTTP],
    "node": ["node", "-e", FETCH],
}
RAW = """
import socket, sys
assert socket.if_nameindex() == [(1, "lo")]  # so no address can lead anywhere
for target in sys.argv[1:]:
    host, port = target.split(":")
    try: print(socket.create_connection((host, int(port)), 30).recv(99).decode() or "empty")
    except OSError as error: print(type(error).__name__)
"""
needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")


def listing(*servers):
    """The flags for these servers. 127.0.0.1 stands for the internet."""
    hosts = [f"--allow-host={server.name}:{server.port}" for server in servers]
    return [*hosts, "--allow-network=127.0.0.1"]


def trusting(run):
    authority().cert_pem.write_to_path(run.project / "ca.pem")
    names = ("SSL_CERT_FILE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
    return [f"--env={name}=ca.pem" for name in names]


@pytest.fixture
def greeter(origins):
    """A server that speaks first, as ssh's and MySQL's do, and then keeps what it is sent."""

    class Greeter(threading.Thread):
        name, received = "db.site.test", None

        def run(self):
            with listener.accept()[0] as connection:
                connection.sendall(self.greeting)
                self.received = connection.makefile("rb").read()

    with socket.create_server((origins.PUBLIC, 0)) as listener:
        server = Greeter(daemon=True)
        server.port, server.greeting = listener.getsockname()[1], b"220"
        origins.dns[server.name] = [origins.PUBLIC]
        server.start()
        yield server


@pytest.mark.parametrize("client", CLIENTS.values(), ids=CLIENTS)
def test_each_client_reaches_only_a_listed_public_host(run, origins, client):
    if not shutil.which(client[0]):
        pytest.skip(f"needs {client[0]}")
    plain, secure = origins.start("plain"), origins.start(tls=True)
    unlisted, internal = origins.start("other"), origins.internal()
    literal = f"http://{internal.address}:{internal.port}"
    urls = [plain.url, secure.url, unlisted.url, internal.url, literal]
    script = "; ".join(f"{shlex.join([*client, url])} || echo failed" for url in urls)
    program = ["--read", shutil.which(client[0])]
    done = run(*listing(plain, secure, internal), *trusting(run), *program, *shell(script))
    assert done.stdout.split() == ["hello", "hello", "failed", "failed", "failed"]
    assert unlisted.connections == internal.connections == 0
    assert set(run.lookups) == {plain.name, secure.name, internal.name}
    assert f"--allow-host {unlisted.name}" in said(done)[0]
    assert said(done)[1].endswith(f"it: --allow-private-host {internal.name}:{internal.port}")
    assert internal.address not in said(done)[1]


def test_any_protocol_works_on_a_listed_port_and_no_other(run_as_either, origins, greeter):
    other, internal = origins.start(), origins.internal()
    targets = [f"{greeter.name}:{port}" for port in (greeter.port, other.port, other.port)]
    targets += [f"{internal.name}:{internal.port}", "unlisted.site.test:22"]
    done = run_as_either(*listing(greeter, internal), *python(RAW, *targets))
    refused = "ConnectionRefusedError"
    assert done.stdout.split() == ["220", refused, refused, "ConnectionResetError", "gaierror"]
    assert other.connections == internal.connections == 0
    assert sorted(line.rpartition(": ")[2] for line in said(done)) == [
        f"--allow-host {greeter.name}:{other.port}",
        "--allow-host unlisted.site.test",
        f"--allow-private-host {internal.name}:{internal.port}",
    ]


def test_a_literal_address_fails_at_once_and_is_reported(run_as_either):
    done = run_as_either(*python(RAW, "192.0.2.1:443", "192.0.2.1:5432"))
    assert done.stdout.split() == ["ConnectionRefusedError"] * 2
    assert [line.rpartition(": ")[2] for line in said(done)] == [
        f"--allow-host {entry} --allow-private-host {entry}"
        for entry in ("192.0.2.1", "192.0.2.1:5432")
    ]


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_a_port_of_the_hosts_own_can_be_listed(run, origins, greeter, host):
    origins.dns["localhost"] = [origins.PUBLIC]
    target = f"{host}:{greeter.port}"
    assert output(run("--allow-private-host", target, *python(RAW, target))) == "220"


def test_listing_localhost_does_not_open_it(run, origins):
    target = f"localhost:{(origin := origins.start()).port}"
    done = run("--allow-host", target, *python(RAW, target))
    assert said(done)[0].endswith(f"it: --allow-private-host {target}")
    assert origin.connections == 0


def test_what_it_sends_just_before_it_ends_arrives(run, greeter):
    code = f"""
        import os, socket
        client = socket.create_connection({(greeter.name, greeter.port)})
        client.recv(3)
        client.sendall(bytes(20_000_000))
        os._exit(0)
    """
    output(run(*listing(greeter), *python(code)))
    greeter.join(30)
    assert len(greeter.received) == 20_000_000


@needs_curl
@pytest.mark.parametrize("tls", [False, True], ids=["Host", "server name"])
def test_another_site_at_a_listed_hosts_address_is_refused(run, origins, tls):
    origin = origins.start(tls=tls)
    flags = [f"--allow-host={origin.name}", f"--allow-port={origin.port}", *listing()]
    curl = ["curl", "-fsS", "--noproxy", "*", "--connect-to", f"::{origin.name}:"]
    done = run(*flags, *trusting(run), "--", *curl, origin.url.replace("www", "other"))
    assert done.returncode
    assert origin.requests == []
    assert f"--allow-host other.site.test:{origin.port}" in said(done)[0]


@needs_curl
def test_ports_80_and_443_need_no_listing_and_an_upstream_proxy_is_used(run_as_either, origins):
    upstream, secure = origins.start("proxy"), origins.start(tls=True)
    upstream.default = upstream.tunnel_to(secure)
    flags = ["--proxy", f"http://{upstream.address}:{upstream.port}", "--proxy-resolves"]
    flags += ["--allow-host", "*.site.test", *trusting(run_as_either)]
    done = run_as_either(*flags, "--", *CLIENTS["curl"], f"https://{secure.name}/")
    assert output(done) == "hello"
    assert [seen.target for seen in upstream.requests] == [f"{secure.name}:443"]
    assert run_as_either.lookups == []


def test_a_listed_host_that_cannot_be_reached_is_explained(run):
    done = run("--allow-host", "gone.site.test", *python(RAW, "gone.site.test:443"))
    assert done.stdout == "ConnectionResetError\n"
    assert "Found no address for https://gone.site.test" in said(done)[0]


def test_its_own_server_works_even_on_a_listed_port(run):
    code = """
        import http.server, threading, urllib.request
        server = http.server.HTTPServer(("127.0.0.1", 8080), http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for host in ("localhost", "127.0.0.1"):
            print(urllib.request.urlopen(f"http://{host}:8080/").status)
    """
    done = run("--allow-host", "www.site.test:8080", *python(code))
    assert (output(done).split(), said(done)) == (["200", "200"], [])


@needs_curl
def test_report_only_lists_flags_that_then_suffice(run, origins):
    first, second, internal = origins.start(), origins.start("second"), origins.internal()
    script = f"curl -fs {first.url}; curl -fs --noproxy '*' {second.url}; curl -fs {internal.url}"
    done = run("--report-only", *listing(), *shell(script))
    flags = said(done)[-1].removeprefix("this run needed: ")
    assert flags.split() == [
        *("--allow-host", f"{second.name}:{second.port}"),
        *("--allow-host", f"{first.name}:{first.port}"),
    ]
    assert run(*shlex.split(flags), *listing(), *shell(script)).stdout == "hello\n" * 2
    assert internal.connections == 0


def test_a_websocket_works_with_and_without_the_proxy_variables(run, origins):
    servers = pytest.importorskip("websockets.sync.server")
    code = """
        import sys, websockets.sync.client
        for proxy in (True, None):
            with websockets.sync.client.connect(sys.argv[1], proxy=proxy) as client:
                client.send("echo")
                print(client.recv())
    """
    with servers.serve(lambda peer: peer.send(peer.recv()), origins.PUBLIC, 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        origins.dns["ws.site.test"], port = [origins.PUBLIC], server.socket.getsockname()[1]
        flags = ["--allow-host=ws.site.test", f"--allow-port={port}", *listing()]
        done = run(*flags, *python(code, f"ws://ws.site.test:{port}/"))
    assert output(done).split() == ["echo", "echo"]


def test_git_and_pip(run, origins):
    if not shutil.which("git"):
        pytest.skip("needs git")
    origin = origins.start()
    origin.serve(reply(b"a" * 40 + b"\trefs/heads/main\n"), path="/repo/info/refs")
    origin.serve(reply(b"ref: refs/heads/main\n"), path="/repo/HEAD")
    page = b'<a href="demo-1.2-py3-none-any.whl">demo</a>'
    origin.serve(reply(page, "Content-Type: text/html"), path="/simple/demo/")
    pip = f"{sys.executable} -m pip index versions demo --trusted-host {origin.name}"
    script = f"git ls-remote {origin.url}/repo && {pip} -i {origin.url}/simple"
    shown = output(run(*listing(origin), *shell(script)))
    assert "refs/heads/main" in shown
    assert "demo (1.2)" in shown


def test_our_own_clients_work_inside_and_keep_their_own_policy(run, origins):
    public, internal = origins.start(), origins.internal()
    code = f"""
        from safefetch import Blocked, Policy, safe_fetch
        same = dict(allow_networks=["127.0.0.1"])
        for url, fields in (
            ({public.url!r}, same),
            ({internal.url!r}, same),
            ({public.url!r}, dict()),
            ({public.url!r}, dict(same, deny_networks=["192.0.2.0/24"])),
            ({internal.url!r}, dict(allow_private_hosts=[{internal.name!r}])),
        ):
            try: print(safe_fetch(url, policy=Policy(**fields)).text)
            except Blocked: print("refused")
    """
    flags = [*listing(public, internal), "--allow-private-host", internal.name, *WITH_SAFEFETCH]
    shown = output(run(*flags, *python(code)))
    assert shown.split() == ["hello", "refused", "refused", "refused", "hello"]
    assert public.connections == internal.connections == 1
