"""Real `safefetch serve` processes, and the real clients that talk to them."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from safefetch.sandbox.hierarchy import own_cgroups
from safefetch.sandbox.remote import RemoteSandbox
from safefetch.sandbox.remote_async import AsyncRemoteSandbox
from tests.sandbox.support import eventually, status

TOKEN = "a-token-for-the-tests-0123456789"
AUTHORIZATION = {"authorization": f"Bearer {TOKEN}"}
PNG = b"\x89PNG\r\n\x1a\n"
SALES = "region,units\nnorth,3\nsouth,4\nnorth,5\n"
ANALYSIS = "import pandas as pd\ntotals = pd.read_csv('sales.csv').groupby('region').units.sum()\n"
PLOT = "import matplotlib.pyplot as plt\ntotals.plot.bar()\nplt.show()"
PRELOAD = ["--preload", "pandas", "--preload", "matplotlib.pyplot"]
# Says that it has begun, in a way that can be seen while it holds the sandbox's turn.
ENDLESS = "import time\nprint('begun')\nwhile True: time.sleep(0.01)"


class Service:
    """Starts at once. `wait_until_listening` is apart, so that several can start together."""

    def __init__(self, folder, *flags, listen="127.0.0.1:0", open_files=None):
        folder.mkdir(exist_ok=True)
        self.token_file = folder / "token"
        self.token_file.write_text(f"\ufeff{TOKEN}\r\n")
        self._stdout, self._stderr = folder / "stdout", folder / "stderr"
        command = [sys.executable, "-m", "safefetch", "serve", "--listen", listen]
        if open_files:
            command = ["sh", "-c", f'ulimit -n {open_files}; exec "$@"', "sh", *command]
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(
                [*command, "--token-file", self.token_file, *map(str, flags)],
                stdout=stdout,
                stderr=stderr,
            )
        self.http = httpx.Client(headers=AUTHORIZATION, timeout=60, trust_env=False)

    def wait_until_listening(self):
        eventually(lambda: "listening" in self.stderr or self.process.poll() is not None, 100)
        assert self.process.poll() is None, self.stderr
        self.url = self.http.base_url = re.search(r"listening on (\S+)", self.stderr)[1]
        self.address = (self.http.base_url.host, self.http.base_url.port)
        return self

    def stop(self):
        """Two signals, so as not to wait for a drain."""
        self.http.close()
        self.process.send_signal(signal.SIGTERM)
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(60)
        finally:
            self.process.kill()
        assert "Traceback" not in self.stderr, self.stderr

    @property
    def stderr(self):
        return self._stderr.read_text()

    @property
    def log(self):
        return [json.loads(line) for line in self._stdout.read_text().split("\n")[:-1]]

    def sandbox(self, **options):
        return RemoteSandbox(self.url, token=TOKEN, **options)

    def async_sandbox(self, **options):
        return AsyncRemoteSandbox(self.url, token=TOKEN, **options)

    def metric(self, name):
        found = re.search(
            rf"(?m)^safefetch_service_{re.escape(name)} (.*)", self.http.get("/metrics").text
        )
        return float(found[1]) if found else 0

    def wait_for(self, name, value):
        eventually(lambda: self.metric(name) == value, 60)

    def descendants(self):
        parent_of = {}
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                parent_of[int(pid)] = int(status(pid)["PPid"][0])
        found, latest = set(), {self.process.pid}
        while latest := {pid for pid, parent in parent_of.items() if parent in latest}:
            found |= latest
        return found

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))


def cgroups_of(pid):
    """The directories of the cgroups that a process is in and that this one is not."""
    mounts = Path("/proc/self/mountinfo").read_text()
    theirs, ours = (
        set(own_cgroups(mounts, Path(f"/proc/{each}/cgroup").read_text()).values())
        for each in (pid, "self")
    )
    return {Path(each) for each in theirs - ours if "application.safefetch" not in each}


def stdio_client(*flags):
    """The whole environment is passed on, or coverage would not follow."""
    arguments = ["-m", "safefetch", "mcp", *flags]
    return Client(StdioServerParameters(command=sys.executable, args=arguments, env=os.environ))


@contextlib.asynccontextmanager
async def mcp_client(url, mode="auto", headers=(), **http_options):
    headers = AUTHORIZATION | dict(headers)
    async with (
        httpx2.AsyncClient(headers=headers, timeout=100, trust_env=False, **http_options) as http,
        Client(streamable_http_client(f"{url}/mcp", http_client=http), mode=mode) as client,
    ):
        yield client


class Conversation:
    """Calls `run_python` as a model does, passing back the id that the text gave it."""

    def __init__(self, client, id=None):
        self.client, self.id = client, id

    async def run(self, code, **arguments):
        if self.id:
            arguments["sandbox_id"] = self.id
        self.result = await self.client.call_tool("run_python", {"code": code, **arguments})
        text = self.result.content[0].text
        if told := re.search(r'sandbox_id="(.*)" in the next call\.\Z', text):
            self.id = told[1]
        return text


class Background(threading.Thread):
    """Runs a cell that prints, and returns once it has."""

    def __init__(self, box, code=ENDLESS, **options):
        super().__init__(daemon=True)
        begun = threading.Event()
        self._work = lambda: box.run(code, on_output=lambda _: begun.set(), **options)
        self.start()
        assert begun.wait(60)

    def run(self):
        try:
            self._outcome = self._work()
        except Exception as error:
            self._outcome = error

    def result(self):
        self.join(60)
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome
