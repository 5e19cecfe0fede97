import dataclasses
import hashlib
import json
import logging
import mimetypes
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from safefetch.sandbox import Sandbox, SandboxError
from safefetch.sandbox.messages import MAX_CODE_BYTES
from tests.sandbox.cell_table import needs
from tests.sandbox.support import eventually, footprint, is_running, output


def test_state_lasts_from_cell_to_cell(box):
    first = box.run("import sys\nx = 20\nprint('out')\nprint('err', file=sys.stderr)")
    assert (first.stdout, first.stderr, first.ok, first.exceeded) == ("out\n", "err\n", True, None)
    assert not first.state_lost
    assert output(box, "print(x + 1, __name__)") == "21 __main__"


def test_the_namespace_starts_empty(box):
    assert output(box, "print([name for name in dir() if not name.startswith('__')])") == "[]"


def test_an_error_is_a_traceback_of_the_cells_own_lines(box):
    output(box, "def divide():\n    return 1 / 0")
    result = box.run("kept = 1\ndivide()")
    assert (result.ok, result.exceeded, result.exit_code) == (False, None, 1)
    assert result.stderr.startswith('Traceback (most recent call last):\n  File "<cell 2>", line 2')
    assert "return 1 / 0" in result.stderr
    assert result.stderr.endswith("ZeroDivisionError: division by zero\n")
    assert output(box, "import inspect\nprint(kept, inspect.getsource(divide)[:3])") == "1 def"


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("x = (", "SyntaxError"),
        ("x = '\0'", "null bytes"),
        ("x = '\ud800'", "UnicodeEncodeError"),
        ("input()", "EOFError"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("def f(): f()\nf()", "RecursionError"),
        ("open('traceback.py', 'w').close()\n1 / 0", "ZeroDivisionError"),
        ("raise SystemExit('gave up')", "gave up"),
    ],
)
def test_every_failure_comes_back_in_stderr(box, code, error):
    result = box.run(code)
    assert (result.ok, result.state_lost, result.exceeded) == (False, False, None)
    assert error in result.stderr


@pytest.mark.parametrize("code", ["\ufeffprint('é')", "\r\nif 1:\r\n  print('é')\r\n\r\n"])
def test_code_as_editors_save_it(box, code):
    assert box.run(code).stdout == "é\n"


def test_empty_and_large_cells(box):
    assert box.run("").ok
    assert output(box, f"print(len('{'x' * 2_000_000}'))") == "2000000"
    with pytest.raises(ValueError, match="at most"):
        box.run("#" * (MAX_CODE_BYTES + 1))
    with pytest.raises(TypeError, match="must be a str"):
        box.run(b"print(1)")


@pytest.mark.parametrize(
    ("code", "exit_code", "state_lost"),
    [
        ("sys.exit()", 0, False),
        ("sys.exit(3)", 3, False),
        ("sys.exit(-1)", 255, False),
        ("sys.stdout.close()", 0, False),
        ("os._exit(0)", 0, True),
        ("os._exit(7)", 7, True),
        ("os.abort()", -signal.SIGABRT, True),
        ("os.killpg(0, 9)", -signal.SIGKILL, True),
        ("os.closerange(3, 256)", 1, True),
        ("os.write(4, b'not a reply'); time.sleep(30)", -signal.SIGKILL, True),
    ],
)
def test_however_a_cell_ends_the_next_one_runs(box, code, exit_code, state_lost):
    result = box.run(f"import os, sys, time\nopen('kept', 'w').close()\n{code}")
    assert (result.exit_code, result.ok, result.exceeded) == (exit_code, exit_code == 0, None)
    assert result.state_lost == state_lost
    assert box.run(f"open('kept')\nassert ('os' in dir()) != {state_lost}").ok


@pytest.mark.parametrize(
    "code",
    [
        "sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding='utf-8')",
        "sys.stdout = io.TextIOWrapper(sys.stdout.detach())",
        "sys.stdout = sys.stderr = io.StringIO()",
        "sys.stdout.close(); sys.stderr.close(); sys.stdin.close()",
        "sys.stdout.detach(); del sys.stderr",
        "open(0).read(); open(1, 'w').close()",
        "os.dup2(os.open(os.devnull, os.O_WRONLY), 2)",
    ],
)
def test_what_a_cell_does_to_its_streams_ends_with_it(box, code):
    for _ in range(2):
        result = box.run(f"import io, os, sys\n{code}\n1 / 0")
        assert result.stderr.endswith("ZeroDivisionError: division by zero\n")
    result = box.run("print('é', repr(sys.stdin.read()))\nos.system('cat; echo child >&2')")
    assert (result.stdout, result.stderr) == ("é ''\n", "child\n")


def test_output_that_a_cell_buffered_is_kept(box):
    assert output(box, "import sys\nsys.stdout = open(1, 'w')\nprint('kept')") == "kept"
    assert output(box, "print('next')") == "next"


def test_logging_outlives_a_rewrapped_stream(box):
    output(box, "import io, logging, sys\nlogging.basicConfig(stream=sys.stdout)")
    output(box, "sys.stdout = io.TextIOWrapper(sys.stdout.buffer)")
    assert output(box, "logging.error('seen')") == "ERROR:root:seen"


def test_an_alarm_that_a_cell_left_set_is_cancelled(box):
    output(box, "import signal\nsignal.alarm(100)")
    assert output(box, "print(signal.alarm(0))") == "0"


def test_a_cell_that_was_never_read_does_not_run_later(box):
    output(box, "import os\nos.read = lambda *_: os._exit(5)")
    assert box.run("print('stale')\n" + "#" * 500_000).exit_code == 5
    assert box.run("print('fresh')").stdout == "fresh\n"


def test_a_forked_child_does_not_go_on_to_serve_cells(box):
    assert output(box, "import os\nif os.fork(): print(os.wait()[1])") == "0"
    assert output(box, "print('once')") == "once"


def test_output_that_is_not_text(box):
    result = box.run("import sys\nsys.stdout.buffer.write(b'a\\xff\\xc3')")
    assert (result.stdout, result.stdout_bytes) == ("a\ufffd\ufffd", b"a\xff\xc3")


def test_numpy_runs(box):
    assert (
        output(box, "import numpy\nprint(numpy.linalg.inv(numpy.eye(50) / 2).trace())") == "100.0"
    )


def test_multiprocessing_runs(start):
    code = """
        import concurrent.futures, multiprocessing, multiprocessing.shared_memory
        def square(n): return n * n
        with multiprocessing.Pool() as pool: print(pool.map(square, [2, 3]))
        spawn = multiprocessing.get_context('spawn')
        with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
            print(pool.submit(abs, -1).result())
        multiprocessing.shared_memory.SharedMemory(create=True, size=100).unlink()
    """
    assert output(start(processes=8), code) == "[4, 9]\n1"


def test_the_standard_library_and_shell_tools_run(box):
    code = """
        import asyncio, getpass, os, shutil, sqlite3, ssl, subprocess, sys, tempfile, uuid
        sqlite3.connect('db').execute('create table t (x)')
        ssl.create_default_context(), uuid.uuid4(), tempfile.TemporaryFile().close()
        shutil.copy2('db', os.path.expanduser('~/db'))
        async def echo():
            server = await asyncio.start_server(lambda r, w: w.write(b'hi'), '127.0.0.1')
            port = server.sockets[0].getsockname()[1]
            reader, _ = await asyncio.open_connection('localhost', port)
            return await reader.read(2)
        print(asyncio.run(echo()), getpass.getuser())
        subprocess.run('cp db b && tar cf t b && ls t >/dev/stdout', shell=True, check=True)
        subprocess.run([sys.executable, '-c', 'import httpx'], check=True)
    """
    assert output(box, code) == "b'hi' sandbox\nt"


def test_a_file_with_extended_attributes_can_be_copied(start, tmp_path):
    (labelled := tmp_path / "labelled").write_text("x")
    labelled.chmod(0o644)
    try:
        os.setxattr(labelled, "user.origin", b"download")
    except OSError as error:
        pytest.skip(str(error))
    box = start(read_only=[labelled])
    output(box, f"import shutil\nshutil.copy2('{labelled}', 'copy')")
    assert box.read_file("copy") == b"x"


def test_media_types_are_the_systems(box):
    found = output(box, "import mimetypes\nprint(mimetypes.guess_type('a.xlsx'))")
    assert found == str(mimetypes.guess_type("a.xlsx"))


def test_calls_from_threads_take_turns(box):
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(box.run, [f"print({n})" for n in range(100)]))
    assert [result.stdout for result in results] == [f"{n}\n" for n in range(100)]


def test_an_interrupt_kills_the_cell_and_is_audited(start):
    records = []
    box = start(on_audit=records.append)

    class Interrupt(threading.Event):
        def is_set(self):
            if box.list_files():
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        box.run("import time\nopen('started', 'w')\ntime.sleep(30)", cancel=Interrupt())
    assert [(record.ok, record.state_lost) for record in records] == [(False, True)]
    assert output(box, "print(1)") == "1"


def test_a_cell_that_was_cancelled_in_the_queue_costs_no_state(box):
    output(box, "x = 1")
    cancel = threading.Event()
    cancel.set()
    with pytest.raises(SandboxError, match="cancelled"):
        box.run("x = 2", cancel=cancel)
    assert output(box, "print(x)") == "1"


def test_closing_kills_a_running_cell(box):
    idle = len(footprint(box)[0])
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(box.run, "import time\ntime.sleep(50)")
        eventually(lambda: len(footprint(box)[0]) > idle)
        box.close()
        assert running.result().exit_code == -signal.SIGKILL
    box.close()
    with pytest.raises(SandboxError, match="closed"):
        box.run("")


def test_closing_from_a_signal_handler(box):
    pids, _ = footprint(box)
    previous = signal.signal(signal.SIGUSR1, lambda *_: box.close())

    def signal_once_running():
        eventually(lambda: len(footprint(box)[0]) > len(pids))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    try:
        threading.Thread(target=signal_once_running).start()
        assert box.run("import time\ntime.sleep(50)").exit_code == -signal.SIGKILL
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert not any(map(is_running, pids))


def test_it_starts_at_the_first_use(can_sandbox):
    Sandbox().close()
    box = Sandbox()
    assert output(box, "print(1)") == "1"
    box.close()


def test_each_cell_gives_one_audit_record(start, caplog):
    caplog.set_level(logging.INFO, "safefetch.sandbox")
    records = []
    box = start(on_audit=records.append, output_bytes=10)
    box.run("print('secret')")
    box.run("print('secret' * 2)")
    assert [(r.sandbox, r.cell, r.ok, r.exceeded, r.output_bytes) for r in records] == [
        (box.id, 1, True, None, 7),
        (box.id, 2, True, None, 13),
    ]
    assert records[0].code_sha256 == hashlib.sha256(b"print('secret')").hexdigest()
    assert list(map(json.loads, caplog.messages)) == list(map(dataclasses.asdict, records))
    assert "secret" not in caplog.text


def test_a_callback_that_raises_kills_the_cell(box):
    with pytest.raises(ZeroDivisionError):
        box.run("import time\nprint(1)\ntime.sleep(50)", on_output=lambda _: 1 / 0)
    assert box.run("'time' in dir()").value == "False"


def test_a_slow_callback_does_not_let_a_cell_run_on(box):
    code = "import time\nprint(end='a')\nwhile time.process_time() < 5: pass"
    spent = []

    def on_output(_):
        if not spent:
            before = box._jail.cgroup.cpu_seconds()
            time.sleep(0.5)
            spent.append(box._jail.cgroup.cpu_seconds() - before)
            box.interrupt()

    assert box.run(code, on_output=on_output).interrupted
    assert spent[0] < 0.1


def test_a_callback_can_read_files_but_not_run_a_cell(box):
    def on_output(_):
        assert box.read_file("a") == b""
        with pytest.raises(SandboxError, match="a cell is running"):
            box.run("")

    assert box.run("open('a', 'w').close(); print()", on_output=on_output).stdout == "\n"


def test_interrupts_that_race_with_cells_cost_no_state(box):
    box.run("import time\nkept = 1")
    done = threading.Event()

    def keep_interrupting():
        while not done.wait(0.001):
            box.interrupt()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(keep_interrupting)
        try:
            results = [box.run(f"time.sleep({n % 5 / 2000})") for n in range(300)]
        finally:
            done.set()
    assert any(result.interrupted for result in results)
    assert all(result.ok or result.interrupted for result in results)
    assert box.run("kept").value == "1"


def test_a_server_in_its_own_session_outlives_an_interrupt(box):
    box.run(
        "import subprocess as s, time\nserver = s.Popen(['sleep', '50'], start_new_session=True)"
    )
    box.run("print(); time.sleep(50)", on_output=lambda _: box.interrupt())
    assert box.run("server.poll() is None").value == "True"


def test_a_fenced_cells_traceback_has_its_own_lines(box):
    assert "line 3, in <module>\n    1 / 0" in box.run("```py\nx = 1\n1 / 0\n```").stderr


@needs("matplotlib")
def test_savefig_after_show_saves_the_plot_and_never_an_older_one(start):
    box = start(preload=["matplotlib.pyplot"])
    box.run("import matplotlib.pyplot as plt; plt.savefig('blank.png')")
    assert box.run("plt.plot([1, 2]); plt.savefig('before.png'); plt.show()").images
    assert box.run("plt.savefig('after.png')").images == ()
    box.run("plt.plot([2, 1]); plt.close(); plt.savefig('closed.png')")
    blank, before, after, closed = (
        box.read_file(f"{name}.png") for name in ("blank", "before", "after", "closed")
    )
    assert after == before != blank == closed


@needs("plotly")
def test_a_plotly_figure_says_that_it_cannot_be_shown(box):
    box.run("import plotly.graph_objects as go; figure = go.Figure()")
    for code in ("figure", "figure.show()", "display(figure)"):
        assert box.run(code).stderr.count("cannot be shown") == 1, code


def test_a_flood_of_tiny_replies_takes_little_of_the_applications_time(start):
    flood = """
import os, sys
(replies,) = [module for name, module in sys.modules.items() if name.endswith('.replies')]
messages = replies.HEAD.pack(replies.VALUE, replies.cell, 0) * 500
while True: os.write(replies.pipe, messages)
"""
    box = start(wall_seconds=1)
    before = time.thread_time()
    result = box.run(flood)
    assert result.exceeded == "wall_seconds"
    assert time.thread_time() - before < 0.7 * result.wall_seconds
