import contextlib
import io
import json
import os
import pty
import subprocess
import sys

import pytest

from safefetch.cli import main
from tests.support.origin import BODY, HANG_UP, redirect, reply

OPEN = ("--allow-network", "127.0.0.1")
COMMAND = [sys.executable, "-m", "safefetch"]


@pytest.fixture
def www(origins):
    origin = origins.start()
    origin.url = f"http://127.0.0.1:{origin.port}"
    return origin


@pytest.fixture
def run(capfd, monkeypatch):
    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return main(list(map(str, arguments))), *capfd.readouterr()

    return run


def on_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    subprocess.run([*COMMAND, *map(str, arguments)], stdout=theirs, stderr=theirs, check=True)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while data := terminal.read(4096):
            shown += data
    return shown


def test_get(run, www):
    code, out, err = run("get", www.url, *OPEN, "-H", "X-A:  b", "-H", "Cookie: c", "-d", "é")
    assert (code, out) == (0, BODY.decode())
    assert "held back: cookie" in err and "--send-credentials" in err
    (seen,) = www.requests
    assert (seen.method, seen.headers["x-a"], seen.body) == ("POST", "b", "é".encode())


def test_get_to_a_file(run, www, tmp_path):
    flags = ("-o", tmp_path / "a", "--truncate", "--budget-bytes", 2, "--budget-seconds", "None")
    assert run("get", www.url, *OPEN, *flags) == (0, "", "safefetch: the body was cut at 2 bytes\n")
    assert (tmp_path / "a").read_bytes() == BODY[:2]


def test_a_terminal_gets_a_progress_bar_and_no_escape_sequences(www, tmp_path):
    assert b"100%" in on_a_terminal("get", www.url, *OPEN, "-o", tmp_path / "a")
    page = www.serve(reply(b"a\tb\x1b]0;owned\x07\n"))
    assert on_a_terminal("get", page, *OPEN) == b"a\tb\\x1b]0;owned\\x07\r\n"


@pytest.mark.parametrize(
    ("script", "flags", "code", "words"),
    [
        (reply(status=404), [], 1, "404 Not Found"),
        (reply(), ["--policy", "missing.toml"], 1, "missing.toml"),
        (reply(), ["--allow-host", "http://a"], 2, "no scheme"),
        (reply(), ["--max-hops", 0], 2, "max_hops"),
        (redirect("http://127.0.0.2:81"), [], 3, "allow_private_hosts"),
        (reply(), ["--allow-scheme", "https"], 3, "allow_schemes"),
        (reply(), ["--budget-bytes", 1], 4, "budget_bytes=1"),
        (10, ["--budget-seconds", 0.1], 4, "budget_seconds=0.1"),
        (HANG_UP, [], 5, "without a reply"),
    ],
)
def test_each_failure_has_its_exit_code_and_one_line(run, www, script, flags, code, words):
    status, _, err = run("get", www.serve(script), *OPEN, *flags)
    assert (status, err.count("\n")) == (code, 1)
    assert words in err


def test_a_bad_header_is_a_usage_error(run):
    with pytest.raises(SystemExit, match="2"):
        run("get", "x", "-H", "no colon")


def test_a_closed_pipe_is_quiet(www):
    arguments = [*COMMAND, "get", www.serve(reply(bytes(5_000_000))), *OPEN]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_flags_add_to_the_policy_file(run, tmp_path):
    (path := tmp_path / "policy.toml").write_text('allow_hosts = ["8.8.8.8"]')
    flags = ("--policy", path, "--allow-host", "8.8.4.4", "--json")
    _, out, _ = run("check", "http://8.8.8.8", "http://8.8.4.4", "http://1.1.1.1", *flags)
    assert [json.loads(line)["allowed"] for line in out.splitlines()] == [True, True, False]


def test_check_shows_each_step(run):
    code, out, _ = run("check", "http://u:secret@10.0.0.1/", "u:secret@\x1b")
    assert code == 3 and "secret" not in out and "\x1b" not in out
    assert [line.split()[:2] for line in out.splitlines()[:5]] == [
        ["http://10.0.0.1/:", "not"],
        ["url", "ok"],
        ["policy", "ok"],
        ["dns", "ok"],
        ["addresses", "refused"],
    ]


def test_check_reads_a_list_however_it_was_saved(run):
    saved = "\ufeffhttp://8.8.8.8\r\n\r\n# ports\r\n  HTTP://8.8.8.8:25 \r\nftp://a".encode()
    code, out, _ = run("check", "--json", stdin=saved)
    reports = [json.loads(line) for line in out.splitlines()]
    assert (code, reports[0]["addresses"]) == (3, ["8.8.8.8"])
    assert [" ".join(report["steps"].values()) for report in reports] == [
        "ok ok ok ok",
        "ok refused skipped skipped",
        "refused skipped skipped skipped",
    ]
    assert "UTF-8" in run("check", stdin="http://a".encode("utf-16"))[2]
    assert run("check", stdin=b"\n")[0] == 2


def test_check_tells_a_missing_name_from_a_refusal(run, monkeypatch):
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: [])
    code, out, _ = run("check", "http://nowhere.test", "http://8.8.8.8")
    assert code == 5 and "dns       failed" in out
