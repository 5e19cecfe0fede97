"""A confined command behaves as it would outside."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.exec.support import WITH_SAFEFETCH, output, python, said, shell
from tests.sandbox.conftest import can_sandbox  # noqa: F401
from tests.sandbox.support import children, eventually, is_running, status


def descendants(pid):
    return {each for child in children(pid) for each in (child, *descendants(child))}


def test_arguments_streams_and_the_exit_code_pass_through(run_as_either):
    script = 'cat; printf "%s|" "$@" >/dev/stderr; exit 7'
    arguments = ["a b", "", "--read", "--", "é"]
    with open(run_as_either.folder / "lookups", "w+") as errors:
        done = run_as_either(*shell(script), "sh", *arguments, input="in\n", stderr=errors)
        errors.seek(0)
        assert (done.stdout, errors.read(), done.returncode) == ("in\n", "a b||--read|--|é|", 7)


def test_the_streams_flow_while_it_runs_and_end_when_it_closes_them(run):
    with run.start(*shell("head -n1; exec >&-; cat >&2")) as process:
        process.stdin.write(b"one\n")
        process.stdin.flush()
        assert process.stdout.read() == b"one\n"
        process.stdin.write(b"two\n")
        process.stdin.close()
        assert (process.stderr.read(), process.wait()) == (b"two\n", 0)


def test_a_reader_that_leaves_ends_it_as_in_any_pipeline(run):
    with run.start("yes") as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (-signal.SIGPIPE, b"")


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "USR1"])
def test_a_signal_reaches_its_handler(run, name):
    with run.start(*shell(f"trap 'exit 9' {name}; echo ready; sleep 60 & wait")) as process:
        process.stdout.readline()
        process.send_signal(getattr(signal, f"SIG{name}"))
        assert process.wait() == 9


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_that_ends_it_leaves_no_process(run, number):
    with run.start(*shell("setsid sleep 60 & exec cat")) as process:
        process.stdin.write(b"\n")
        process.stdin.flush()
        process.stdout.readline()
        started = descendants(process.pid)
        process.send_signal(number)
        assert process.wait() == -number
        eventually(lambda: not any(map(is_running, started)))
    assert len(started) == 4


def test_what_it_leaves_behind_ends_with_it(run):
    assert output(run(*shell("sleep 600 & echo left"))) == "left"


def test_it_stops_and_goes_on_with_its_job(run):
    with run.start("cat", process_group=0) as process:
        process.stdin.write(b"one\n")
        process.stdin.flush()
        process.stdout.readline()
        process.send_signal(signal.SIGTSTP)
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        assert "T" in [status(pid)["State"][0] for pid in descendants(process.pid)]
        process.send_signal(signal.SIGCONT)
        assert process.communicate(b"two\n")[0] == b"two\n"


def test_nohup_and_the_umask_hold_and_closed_streams_do_no_harm(run):
    inner = run.command(*shell("kill -HUP $$; cat; umask"))
    outer = ["sh", "-c", 'trap "" HUP CHLD; umask 027; exec "$@" <&- 2>&-', "sh", *inner]
    assert subprocess.check_output(outer, **run.options()) == b"0027\n"


def test_a_command_that_cannot_be_run_is_named(run):
    (run.project / "text").touch()
    missing, plain = run("--", "no-such\x1bcommand"), run("--", "./text")
    assert (missing.returncode, plain.returncode) == (127, 126)
    assert said(missing) == ["no-such\\x1bcommand: No such file or directory"]


def test_only_harmless_and_named_variables_are_passed(run):
    given = {"TOKEN": "t", "NAMED": "a=b", "TZ": "UTC", "LC_SECRET": "s", "https_proxy": "http://x"}
    flags = ["--env", "NAMED", "--env", "UNSET", "-e", "PYTHONHOME=/nowhere"]
    lines = output(run(*flags, "--", "env", env=given)).splitlines()
    variables = dict(line.split("=", 1) for line in lines)
    assert {"TOKEN", "LC_SECRET", "UNSET", "PYTHONPATH"}.isdisjoint(variables)
    assert [variables[name] for name in ("NAMED", "TZ", "PYTHONHOME")] == ["a=b", "UTC", "/nowhere"]
    assert variables["https_proxy"] == "http://127.0.0.1:3128"


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["--read", "missing"], 2, "does not exist"),
        (["--write", "/"], 2, "cannot be shared"),
        (["--env", "A,B"], 2, "one NAME"),
        (["--allow-host", "https://a.test"], 2, "no scheme"),
        (["--proxy", "socks5://a.test"], 2, "proxy"),
        (["--wall-seconds", "0"], 2, "wall_seconds"),
        (["--processes", "5", "--cgroup", "/nowhere"], 125, "cgroup"),
    ],
)
def test_a_mistake_runs_nothing_and_is_named(run, arguments, code, words):
    done = run(*arguments, "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (code, "")
    assert words in done.stderr


def test_a_stream_may_be_a_connected_pair_as_node_gives_but_not_a_network_socket(run, origins):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert run("echo", "ran", stdout=theirs).returncode == 0
        assert ours.recv(9) == b"ran\n"
    origin = origins.start()
    with socket.create_connection((origin.address, origin.port)) as connection:
        done = run("echo", "ran", stdin=connection)
    assert (done.returncode, done.stdout) == (125, "")


def test_nothing_runs_where_it_cannot_be_confined(run):
    bwrap = run.folder / "bwrap"
    bwrap.write_text("#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1")
    bwrap.chmod(0o755)
    done = run("--", "echo", "ran", env={"PATH": f"{run.folder}:{os.environ['PATH']}"})
    assert (done.returncode, done.stdout) == (125, "")
    assert "AppArmor" in done.stderr


@pytest.mark.usefixtures("can_sandbox")
@pytest.mark.parametrize(
    ("flag", "limit", "code"),
    [
        ("--wall-seconds", 0.2, "import time; time.sleep(30)"),
        ("--wall-seconds", 0.5, "import signal; signal.raise_signal(signal.SIGTSTP)"),
        ("--cpu-seconds", 0.3, "import time\nwhile time.process_time() < 20: pass"),
        ("--memory-bytes", 48 << 20, "b'x' * (200 << 20)"),
        ("--processes", 3, "import subprocess as s\nfor _ in range(6): s.Popen(['sleep', '9'])"),
    ],
    ids=["wall", "wall while stopped", "cpu", "memory", "processes"],
)
def test_a_quota_stops_it(run, flag, limit, code):
    done = run(flag, limit, *python(code))
    assert (done.returncode, said(done)) == (4, [f"stopped by {flag} {limit}"])


def test_limits_that_need_no_cgroup(run_as_either):
    flags = ["--open-files", 20, "--disk-bytes", 1 << 20]
    done = run_as_either(*flags, *shell("ulimit -n; head -c 2000000 /dev/zero >/tmp/file"))
    assert done.stdout == "20\n"
    assert "No space left" in done.stderr


def test_pools_databases_and_terminals_of_its_own_work(run):
    code = """
        import multiprocessing, os, pty, sqlite3, tempfile
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map(abs, [-1, -2]))
        sqlite3.connect(tempfile.mktemp()).execute("pragma journal_mode=wal")
        print(os.isatty(pty.openpty()[1]))
    """
    assert output(run(*python(code))).split("\n") == ["[1, 2]", "True"]


def test_a_stdio_mcp_server_runs_under_it(run, origins):
    mcp = pytest.importorskip("mcp")
    page = origins.start()
    server = [sys.executable, "-m", "safefetch", "mcp", "--allow-network", origins.PUBLIC]
    flags = ["--allow-host", f"{page.name}:{page.port}", "--allow-network", origins.PUBLIC]
    program, *arguments = run.command(*flags, *WITH_SAFEFETCH, "--", *server)
    parameters = mcp.StdioServerParameters(command=program, args=arguments, **run.options())

    async def fetch():
        async with mcp.stdio_client(parameters) as streams, mcp.ClientSession(*streams) as session:
            await session.initialize()
            return await session.call_tool("fetch", {"url": page.url})

    assert "hello" in asyncio.run(fetch()).model_dump_json()
    assert len(page.requests) == 1


def test_pipes_can_be_opened_by_name_when_root_runs_it_as_another_user(run):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    os.chown(run.project, 4242, 4242)
    done = run(*shell("cat /dev/stdin >/dev/stdout; id -u >/dev/stderr"), input="in")
    assert (done.stdout, done.stderr) == ("in", "4242\n")


def test_it_can_lower_its_own_priority(run):
    code = "import os; os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))"
    assert run(*python(code)).returncode == 0


def test_a_refusal_that_cannot_be_written_holds_up_no_signal(run):
    code = """
        import signal, socket, time
        signal.signal(signal.SIGTERM, lambda *_: print("signalled", flush=True))
        socket.socket().connect_ex(("192.0.2.1", 443))
        print("refused", flush=True)
        time.sleep(20)
    """
    readable, writable = os.pipe2(os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        while os.write(writable, bytes(4096)):
            pass
    with open(readable), open(writable, "w"), run.start(*python(code), stderr=writable) as process:
        try:
            assert process.stdout.readline() == b"refused\n"
            process.terminate()
            assert process.stdout.readline() == b"signalled\n"
        finally:
            process.kill()


def test_its_own_server_is_reached_at_the_address_that_servers_print(run):
    code = """
        import http.server as h, threading, urllib.request
        server = h.HTTPServer(("", 8000), h.SimpleHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for host in ("0.0.0.0", "sandbox"):
            print(urllib.request.urlopen(f"http://{host}:8000/").status)
    """
    assert output(run(*python(code))).split() == ["200", "200"]
