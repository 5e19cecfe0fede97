"""Runs every Python example in the manual, with each host it names played by a local server."""

import os
import re
import runpy
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import pytest

from safefetch import Policy, Reason
from safefetch.net import connect
from safefetch.rules.addresses import parse_address
from safefetch.sandbox import SandboxUnavailable
from tests.support.origin import authority, reply

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HTML = b"<!doctype html><title>Example</title><h1>Example</h1><p>A small page.</p>"
DNS = {"wiki.corp": "10.1.2.3", "proxy.corp": "10.1.2.4", "nas.tailnet.example": "100.101.102.103"}


def blocks(language, pages=PAGES):
    return [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in pages
        for number, code in enumerate(
            re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())
        )
    ]


@pytest.fixture
def small_internet(origins, monkeypatch, tmp_path):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority().issue_cert("example.com", "*.example.com", *DNS).configure_cert(context)
    plain, secure, proxy = origins.start(), origins.start(context=context), origins.start()
    plain.default = secure.default = [reply(HTML, "Content-Type: text/html")]
    proxy.default = proxy.tunnel_to(secure)
    secure.serve(reply(b"\x89PNG", "Content-Type: image/png"), path="/avatar.png")
    answer = b'{"choices": [{"message": {"content": "Hello"}}]}'
    secure.serve(reply(answer, "Content-Type: application/json"), path="/v1/chat/completions")
    authority().cert_pem.write_to_path(tmp_path / "ca.pem")
    begin, getaddrinfo = connect._begin, socket.getaddrinfo

    def begin_on_loopback(address, port, *settings):
        if not address.text.startswith("127."):
            port = {443: secure, 3128: proxy}.get(port, plain).port
        return begin(parse_address("127.0.0.1"), port, *settings)

    def look_up(host, *args, **kwargs):
        name = host.decode() if isinstance(host, bytes) else host
        if name in DNS or f".{name}".endswith(".example.com"):
            return [
                (socket.AF_INET, socket.SOCK_STREAM, 0, "", (DNS.get(name, "93.184.215.14"), 0))
            ]
        return getaddrinfo(host, *args, **kwargs)

    monkeypatch.setattr(connect, "_begin", begin_on_loopback)
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    for variable in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"):
        monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples(small_internet, tmp_path, code):
    (script := tmp_path / "example.py").write_text(code)
    try:
        names = runpy.run_path(str(script), run_name="__main__")
    except SandboxUnavailable as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
    for name, function in names.items():
        if name.startswith("test_"):
            function()


@pytest.mark.parametrize("text", blocks("toml", [ROOT / "docs/policy.md"]))
def test_policy_examples(tmp_path, text):
    (path := tmp_path / "policy.toml").write_text(text)
    assert Policy.from_file(path) != Policy()


def test_every_reason_code_is_documented():
    documented = re.findall(r"(?m)^\| `([a-z_]+)` \|", (ROOT / "docs/errors.md").read_text())
    assert set(Reason) <= set(documented)


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("[CS]*.md")], ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\]\((?!http|#)([\w./-]+\.\w+)[#)]", text)]
    files = [ROOT / name for name in re.findall(r"`((?:safefetch|tests)/[\w./]+)`", text)]
    assert [path for path in links + files if not path.exists()] == []


def test_the_tour():
    output = subprocess.check_output([sys.executable, ROOT / "examples/tour.py"], text=True)
    assert re.findall(r"(?m)^  (\w+)", output) == [
        "200",
        "private_address",
        "too_many_bytes",
        "deadline",
    ]
