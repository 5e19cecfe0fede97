"""Uses an installed wheel. The argument is its one extra; `nox -s wheel` runs this.

Every part is tried. It must work if its extra is installed, and otherwise name that extra.
"""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import metadata
from pathlib import Path
from typing import Annotated

import httpx

import safefetch
from safefetch.cli import COMMANDS

PROGRAM = Path(sys.executable).with_name("safefetch")
TEXT = "The page was fetched."
OPEN_LOOPBACK = ("--allow-network", "127.0.0.1")
POLICY = safefetch.Policy(allow_networks=["127.0.0.1"])


class Page(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(f"<p>{TEXT}</p>".encode())

    def log_message(self, *_):
        pass


def run(*arguments, stdin=""):
    return subprocess.run(
        [PROGRAM, *arguments], capture_output=True, text=True, input=stdin, timeout=120
    )


def output_of(*arguments, stdin=""):
    done = run(*arguments, stdin=stdin)
    if done.returncode:
        raise ChildProcessError(done.stderr)
    return done.stdout


@contextmanager
def started(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([PROGRAM, *arguments], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def listening_url(process):
    said = ""
    for line in process.stderr:
        if found := re.search(r"listening on \D*(127\.0\.0\.1:\d+)", said := said + line):
            return f"http://{found[1]}"
    raise ChildProcessError(said)


def use_core(url):
    from safefetch.httpcore import SafeBackend
    from safefetch.proxy import local_proxy
    from safefetch.sandbox import RemoteSandbox

    assert SafeBackend and RemoteSandbox and all(getattr(safefetch, n) for n in safefetch.__all__)
    assert TEXT in safefetch.safe_fetch(url, policy=POLICY).text
    assert TEXT in asyncio.run(safefetch.safe_fetch_async(url, policy=POLICY)).text
    with safefetch.Client(policy=POLICY) as client:
        assert TEXT in client.get(url).text
    with local_proxy(POLICY) as proxy:
        assert TEXT in httpx.get(url, proxy=proxy.url).text
    assert TEXT in output_of("get", url, *OPEN_LOOPBACK)
    assert run("get", url).returncode == run("check", url).returncode == 3
    for name in COMMANDS:
        assert f"safefetch {name}" in output_of(name, "--help")


def use_httpx2(url):
    from safefetch.httpx2 import Client

    with Client(policy=POLICY) as client:
        assert TEXT in client.get(url).text


def use_requests(url):
    from safefetch.requests import Session

    with Session(policy=POLICY) as session:
        assert TEXT in session.get(url).text


def use_aiohttp(url):
    from safefetch.aiohttp import ClientSession

    async def get():
        async with ClientSession(policy=POLICY) as session, session.get(url) as response:
            return await response.text()

    assert TEXT in asyncio.run(get())


def use_pydantic(url):
    from safefetch.pydantic import SafeUrl  # isort: split
    from pydantic import TypeAdapter

    assert TypeAdapter(Annotated[str, SafeUrl(POLICY)]).validate_python(f" {url}\n") == url


def use_proxy(url):
    with started("proxy", "--listen=127.0.0.1:0", "--drain-seconds=0", *OPEN_LOOPBACK) as proxy:
        assert TEXT in httpx.get(url, proxy=listening_url(proxy)).text


def use_reader(url):
    from safefetch.reader import read

    assert TEXT in read(url, policy=POLICY).for_model()


def use_read_command(url):
    assert TEXT in output_of("read", url, *OPEN_LOOPBACK)


def use_mcp(url):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}}
    with started("mcp", *OPEN_LOOPBACK) as server:
        for method, params in [
            ("initialize", {**hello, "clientInfo": {"name": "test", "version": "1"}}),
            ("tools/call", {"name": "fetch", "arguments": {"url": url}}),
        ]:
            request = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
            print(json.dumps(request), file=server.stdin, flush=True)
            if not (answer := server.stdout.readline()):
                raise ChildProcessError(server.stderr.read())
    assert TEXT in answer, answer


def use_sandbox(_url):
    from safefetch.sandbox import Sandbox

    with Sandbox() as box:
        assert box.run("6 * 7").value == "42"


def use_run(url):
    script = f"import urllib.request\nprint(urllib.request.urlopen({url!r}).read())"
    assert TEXT in output_of("run", "--allow-host=*", *OPEN_LOOPBACK, "-", stdin=script)


def use_exec(_url):
    assert output_of("exec", "--", "echo", "confined") == "confined\n"


def use_doctor(_url):
    if (done := run("doctor")).returncode:
        raise ChildProcessError(" ".join((done.stdout + done.stderr).split()))
    assert "The sandbox works here" in done.stdout


def use_serve(_url):
    from safefetch.sandbox import RemoteSandbox

    with tempfile.NamedTemporaryFile("w") as file:
        print(token := "0123456789abcdef" * 2, file=file, flush=True)
        flags = ("--listen=127.0.0.1:0", "--warm=0", "--drain-seconds=0", "--token-file", file.name)
        with (
            started("serve", *flags) as service,
            RemoteSandbox(listening_url(service), token=token) as box,
        ):
            assert box.run("6 * 7").value == "42"


USES = {
    "httpx2": [use_httpx2],
    "requests": [use_requests],
    "aiohttp": [use_aiohttp],
    "pydantic": [use_pydantic],
    "proxy": [use_proxy],
    "read": [use_reader, use_read_command],
    "mcp": [use_mcp],
    "sandbox": [use_sandbox, use_run, use_exec, use_doctor],
    "serve": [use_serve],
}
_WITH_MCP = {"read", "httpx2", "pydantic"}
BRINGS = {"mcp": _WITH_MCP, "serve": {"mcp", "sandbox", *_WITH_MCP}, "all": set(USES)}


def main(extra):
    assert "site-packages" in safefetch.__file__
    assert Path(safefetch.__file__).with_name("py.typed").exists()
    assert set(metadata("httpx-safefetch").get_all("Provides-Extra")) == {"all", *USES}
    server = ThreadingHTTPServer(("127.0.0.1", 0), Page)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    use_core(url := f"http://127.0.0.1:{server.server_port}/")
    for name, uses in USES.items():
        for use in uses:
            if name in {extra, *BRINGS.get(extra, ())}:
                use(url)
                continue
            try:
                use(url)
            except (ImportError, ChildProcessError) as error:
                missing = "sandbox" if (extra, name) == ("mcp", "serve") else name
                assert f"'{missing}' extra" in str(error) and "Traceback" not in str(error), error
            else:
                raise AssertionError(f"{use.__name__} worked without the '{name}' extra")
    print("ok")


if __name__ == "__main__":
    main(sys.argv[1])
