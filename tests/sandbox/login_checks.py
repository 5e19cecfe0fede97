"""What `virtual_machine.sh` runs from a login shell on a systemd machine, with nothing set up."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from safefetch.cli import main
from safefetch.sandbox import Sandbox

MANAGER = ["--user"] if os.geteuid() else []
ONE_CELL = "from safefetch.sandbox import Sandbox\nbox = Sandbox()\nprint(box.run('6 * 7').value)\n"


def membership():
    return Path("/proc/self/cgroup").read_text()


def scopes_of(pid):
    return list(Path("/sys/fs/cgroup").rglob(f"safefetch-{pid}-*.scope"))


def eventually_no_scope(pid):
    deadline = time.monotonic() + 60
    while True:
        with contextlib.suppress(FileNotFoundError):  # a cgroup went during the walk
            if not scopes_of(pid):
                return
        assert time.monotonic() < deadline
        time.sleep(0.2)


def under_systemd(*options):
    arguments = ["systemd-run", *MANAGER, "--quiet", *options, sys.executable, "-c", ONE_CELL]
    return subprocess.run(arguments, capture_output=True, text=True, stdin=subprocess.DEVNULL)


def test_it_works_and_the_application_stays_in_its_session():
    before = membership()
    assert "/session-" in before
    with Sandbox() as box:
        assert box.run("x = 6 * 7\nx").value == "42"
        stopped = box.run(
            "import time; print(); time.sleep(50)", on_output=lambda _: box.interrupt()
        )
        assert (stopped.error, stopped.state_lost) == ("KeyboardInterrupt", False)
    assert membership() == before


def test_every_quota_is_enforced():
    assert main(["doctor"]) == 0


def test_sandboxes_share_one_scope_and_leave_it_empty():
    def use(number):
        with Sandbox() as box:
            return box.run(str(number)).value

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(use, range(4))) == list("0123")
    (scope,) = scopes_of(os.getpid())
    assert list(scope.glob("safefetch-*")) == []


def test_a_scope_that_was_stopped_is_replaced():
    Sandbox().start().close()
    (scope,) = scopes_of(os.getpid())
    subprocess.run(["systemctl", *MANAGER, "stop", scope.name], check=True)
    assert Sandbox().run("1").value == "1"


def test_a_fork_gets_a_scope_of_its_own():
    with Sandbox() as box:
        if (child := os.fork()) == 0:
            os._exit(Sandbox().run("1").value != "1")
        assert os.waitpid(child, 0)[1] == 0
        eventually_no_scope(child)
        assert box.run("1").ok


@pytest.mark.parametrize("ending", ["exit", "kill", "kill with its watchdog"])
def test_nothing_outlives_the_application(ending):
    arguments = [sys.executable, "-W", "error", "-u", "-c", ONE_CELL + "input()"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(arguments, **pipes) as application:
        assert application.stdout.readline() == b"42\n"
        assert scopes_of(application.pid)
        if "watchdog" in ending:
            find = ["pgrep", "--parent", str(application.pid), "--full", "safefetch-watchdog"]
            os.kill(int(subprocess.check_output(find)), signal.SIGKILL)
        if ending != "exit":
            application.kill()
        assert application.communicate(b"\n")[1] == b""
    eventually_no_scope(application.pid)


@pytest.mark.parametrize(
    "options",
    [
        ["--scope"],  # as a desktop's terminal starts its shell
        ["--pipe"],  # a service
        ["--pipe", "--property=Delegate=yes", "--property=MemoryMax=1G"],
    ],
)
def test_other_ways_to_start_an_application(options):
    done = under_systemd(*options)
    assert done.stdout == "42\n", done.stderr


def test_a_limit_on_the_application_is_not_escaped():
    done = under_systemd("--scope", "--property=MemoryMax=1G")
    assert done.stdout == ""
    assert "would escape the limit" in done.stderr and "Delegate=yes" in done.stderr
