"""Real clients, told of the proxy by the usual variables and nothing else."""

import io
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from safefetch.proxy import Access, Client
from tests.support.origin import authority, reply

MARK = "c0ffee" * 6 + "c0de"  # as long as a git object name
PYTHON = {
    "urllib": "import urllib.request; print(urllib.request.urlopen(url).read())",
    "requests": "import requests; r = requests.get(url); r.raise_for_status(); print(r.text)",
    "httpx": "import httpx; print(httpx.get(url).raise_for_status().text)",
    "aiohttp": """import aiohttp, asyncio
async def main():
    async with aiohttp.ClientSession(trust_env=True, raise_for_status=True) as session:
        print(await (await session.get(url)).text())
asyncio.run(main())""",
}


def command(client, server):
    """A command that prints `MARK` if it reaches `server`."""
    if client == "git":
        server.serve(reply(f"{MARK}\trefs/heads/main\n".encode()), path="/repo/info/refs")
        server.serve(reply(b"ref: refs/heads/main\n"), path="/repo/HEAD")
        return ["git", "ls-remote", f"{server.url}/repo"]
    if client == "pip":
        wheel = io.BytesIO()
        with zipfile.ZipFile(wheel, "w") as archive:
            archive.writestr(f"{MARK}-1.dist-info/METADATA", f"Name: {MARK}\nVersion: 1\n")
            archive.writestr(f"{MARK}-1.dist-info/WHEEL", "Wheel-Version: 1.0\n")
        url = server.serve(reply(wheel.getvalue()), path=f"/{MARK}-1-py3-none-any.whl")
        options = "--no-index --no-deps --no-cache-dir --retries 0 --disable-pip-version-check"
        return [sys.executable, "-m", "pip", "download", *options.split(), url]
    url = server.serve(reply(MARK.encode()))
    if client == "curl":
        return ["curl", "-q", "--fail", "--silent", "--show-error", url]
    return [sys.executable, "-c", f"url = {url!r}\n{PYTHON[client]}"]


@pytest.mark.parametrize("tls", [False, True], ids=["http", "https"])
@pytest.mark.parametrize("client", ["curl", *PYTHON, "pip", "git"])
def test_it_works_and_is_refused_an_internal_host(start, origins, tmp_path, client, tls):
    if client in ("curl", "git") and not shutil.which(client):
        pytest.skip(f"{client} is not installed")
    site, internal = origins.start(tls=tls), origins.internal(tls=tls)
    policy = origins.policy(allow_hosts=["*.site.test"])
    proxy = start(Access(clients=[Client("tool", "secret", policy)]))
    authority().cert_pem.write_to_path(roots := tmp_path / "roots.pem")
    trust = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"]
    environment = {
        **dict.fromkeys(["http_proxy", "https_proxy"], proxy.url.replace("//", "//tool:secret@")),
        **dict.fromkeys(trust, str(roots)),
        "PATH": os.environ["PATH"],
        "PIP_CONFIG_FILE": os.devnull,
        "GIT_CONFIG_NOSYSTEM": "1",
    }
    options = {"env": environment, "cwd": tmp_path, "capture_output": True, "text": True}
    refused = subprocess.run(command(client, internal), **options)
    assert refused.returncode != 0 and "403" in refused.stderr, refused.stderr
    assert proxy.decisions[-1].reason == "private_address"
    assert internal.connections == 0
    allowed = subprocess.run(command(client, site), **options)
    assert allowed.returncode == 0 and MARK in allowed.stdout, allowed.stderr
    assert "unknown_client" not in [entry["reason"] for entry in proxy.log]
    assert site.requests and proxy.decisions[-1].allowed
