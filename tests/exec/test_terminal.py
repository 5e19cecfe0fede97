"""A confined command at a terminal: a pseudo-terminal of the test's, with a real shell on it."""

import errno
import fcntl
import os
import select
import shlex
import shutil
import struct
import subprocess
import termios

import pytest

from tests.exec.support import python, shell
from tests.sandbox.support import eventually

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
PROMPT = "prompt>"


class Session:
    def __init__(self, run):
        self._run, self._unread, self.shown = run, "", ""
        self.master, self.slave = os.openpty()
        self.resize(24, 80)
        self.modes = termios.tcgetattr(self.slave)
        self.bash = subprocess.Popen(
            ["setsid", "--ctty", "bash", "--norc", "--noediting", "-i"],
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.slave),
            **run.options(env={"PS1": PROMPT, "HISTFILE": os.devnull}),
        )
        self.expect(PROMPT)

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self.master, keys.encode())

    def start(self, *arguments, then=""):
        """Through a file, so that the echo of the line holds none of the words awaited."""
        script = self._run.folder / "script"
        script.write_text(f"exec {shlex.join(self._run.command(*arguments))}")
        self.type(f"sh {script} {then}\n")

    def expect(self, text):
        while text not in self._unread:
            assert select.select([self.master], [], [], 30)[0], self.shown
            piece = os.read(self.master, 65536).decode()
            self._unread += piece
            self.shown += piece
        self._unread = self._unread.partition(text)[2]

    @property
    def is_raw(self):
        return not termios.tcgetattr(self.slave)[3] & termios.ICANON


@pytest.fixture
def session(run):
    session = Session(run)
    yield session
    os.close(session.master)  # which hangs up on all that is still running there
    os.close(session.slave)
    session.bash.wait(30)


def test_keys_size_and_the_controlling_terminal_work_and_the_modes_come_back(session):
    code = """
        import getpass, os, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
        print("size", *os.get_terminal_size(), os.path.exists(os.ttyname(0)))
        print("got", getpass.getpass("password:")[::-1])
        signal.sigwait([signal.SIGWINCH])
        print("size", *os.get_terminal_size())
    """
    session.start(*python(code))
    session.expect("size 80 24 True\r\npassword:")
    session.type("hunter2\r")
    session.expect("got 2retnuh\r\n")
    session.resize(50, 132)
    session.expect("size 132 50\r\n" + PROMPT)
    assert "hunter2" not in session.shown
    assert termios.tcgetattr(session.slave) == session.modes


def test_ctrl_z_fg_and_ctrl_c(session):
    session.start(*shell("echo ready; exec sed -u s/again/AGAIN/"))
    session.expect("ready")
    session.type("\x1a")
    session.expect("Stopped")
    session.expect(PROMPT)
    assert not session.is_raw
    session.type("fg\n")
    eventually(lambda: session.is_raw)
    session.type("again\r")
    session.expect("AGAIN")
    session.type("\x03")
    session.expect(PROMPT)
    session.type("echo code $?\n")
    session.expect("code 130")


def test_a_shell_inside_has_job_control(session):
    session.start("--env", "PS1=inner>", "--", "bash", "--norc", "--noediting")
    session.expect("inner>")
    session.type("cat\rline\r")
    for _ in ("the echo", "the copy"):
        session.expect("line")
    session.type("\x03")
    session.expect("inner>")
    session.type("exit\r")
    session.expect(PROMPT)
    assert "no job control" not in session.shown


def test_in_the_background_it_gets_no_keys_until_fg(session):
    session.start(*shell("echo ready; head -n1 | tr a-z A-Z"), then="&")
    session.expect("ready")
    session.type("echo shell $((6 * 7))\n")
    session.expect("shell 42")
    session.type("fg\n")
    eventually(lambda: session.is_raw)
    session.type("mine\r")
    session.expect("MINE")


def test_a_pager_after_it_keeps_the_keys(session):
    pager = "stty -F /dev/tty -icanon; read l; echo $l; head -c3 /dev/tty | tr a-z A-Z"
    session.start(*shell("echo ready; while sleep 0.05; do echo; done"), then=f"| ({pager})")
    session.expect("ready")
    session.type("abc")
    session.expect("ABC")


@pytest.mark.parametrize("wait", ["pass", "import select; select.select([0], [], [])"])
def test_in_a_pipeline_it_can_still_read_the_terminal(session, wait):
    session.start(*python(f"print('ready', flush=True); {wait}; print(input() * 2)"), then="| cat")
    session.expect("ready")
    session.type("ab\n")
    session.expect("abab")


def test_it_does_not_hold_the_callers_terminal_and_cannot_type(session):
    code = f"""
        import fcntl, os, termios
        streams = [0, 1, 2, os.open("/dev/tty", os.O_RDWR)]
        print("shared", {os.fstat(session.slave).st_rdev} in [os.fstat(n).st_rdev for n in streams])
        try: fcntl.ioctl(0, termios.TIOCSTI, b"x")
        except OSError as error: print("refused", error.errno)
    """
    session.start(*python(code))
    session.expect(f"shared False\r\nrefused {errno.ENOSYS}\r\n{PROMPT}")


def test_a_terminal_that_hangs_up_ends_its_input_even_with_no_signal(run):
    master, slave = os.openpty()
    with run.start(*shell("echo ready >&2; cat; exit 7"), stdin=slave, stdout=slave) as process:
        try:
            process.stderr.readline()
            os.close(master)
            assert process.wait(20) == 7
        finally:
            os.close(slave)
            process.kill()


def test_a_terminal_that_takes_no_output_holds_up_no_signal_and_loses_nothing(run):
    master, slave = os.openpty()
    termios.tcflow(slave, termios.TCOOFF)  # as Ctrl-S does
    script = "trap 'echo signalled >&2; exit' TERM; printf held; sleep .3; echo >&2; sleep 20& wait"
    with open(master, "rb", 0) as screen, open(slave), run.start(*shell(script), stdout=slave) as p:
        try:
            p.stderr.readline()
            p.terminate()
            assert select.select([p.stderr], [], [], 15)[0]
            assert p.stderr.readline() == b"signalled\n"
        finally:
            termios.tcflow(slave, termios.TCOON)
        assert screen.read(9) == b"held"
