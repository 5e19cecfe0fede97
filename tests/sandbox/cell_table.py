"""What every sandbox does with cells, local or remote.

Subclass `CellTable` and give it a `sandbox` fixture: a function that takes quotas as keywords and
returns a started sandbox. The tests use only public methods.
"""

import importlib.util
import json
import struct
import textwrap
import time

import pytest

from safefetch.sandbox import Result

PLOT = "import matplotlib.pyplot as plt\n"
FIGURE = PLOT + "fig, ax = plt.subplots()\nax.plot([1, 2])\n"
# A one-pixel image, from an object that needs no library.
PIXEL = """
import struct, zlib
class Png:
    def __init__(self, width=1, padding=0):
        self.width, self.padding = width, padding
    def _repr_png_(self):
        def chunk(kind, data):
            body = kind + data
            return struct.pack('!I', len(data)) + body + struct.pack('!I', zlib.crc32(body))
        head = chunk(b'IHDR', struct.pack('!IIBBBBB', self.width, 1, 8, 0, 0, 0, 0))
        data = chunk(b'IDAT', zlib.compress(bytes(2))) + chunk(b'IEND', b'')
        return b'\\x89PNG\\r\\n\\x1a\\n' + head + data + bytes(self.padding)
"""

# The code, its standard output and its value.
SUCCESSES = [
    ("1 + 1", "", "2"),
    ("x = 'a'\nx", "", "'a'"),
    ("''", "", "''"),
    ("None", "", None),
    ("print('a')", "a\n", None),
    ("x = 1", "", None),
    ("1\n2  # the last; not the first\n\n", "", "2"),
    ("'é'; 'é';  # hidden", "", None),
    ("x = 1; x", "", "1"),
    ("for n in range(2):\n    n", "", None),
    ("from __future__ import annotations\ndef f(x: Undefined): return 3\nf(0)", "", "3"),
    ("    x = 2\n    x * 3\n", "", "6"),
    ("\ufeff\r\n!echo a\r\n1\r\n", "a\n", "1"),
    ("display(1, 'a', [2])", "1\na\n[2]\n", None),
    ("import asyncio\nawait asyncio.sleep(0, 5)", "", "5"),
    ("async def g(): yield 1\nasync for n in g(): print(n)", "1\n", None),
    ("import asyncio\nasyncio.run(asyncio.sleep(0, 6))", "", "6"),
    ("!echo hello | tr a-z A-Z", "HELLO\n", None),
    ('!echo "it\'s (open"\nprint(1)', "it's (open\n1\n", None),
    (
        "for n in (1, 2):\n    !echo {n + 1} $n '$n' {other}",
        "2 1 $n {other}\n3 2 $n {other}\n",
        None,
    ),
    ("def f(word):\n    !echo {word}\nf('local')", "local\n", None),
    ("!echo a b | awk '{print $2}'; echo ${USER}", "b\nsandbox\n", None),
    ("!echo a \\\n  b", "a b\n", None),
    ("lines = !printf 'a\\nb\\n'\nlines", "", "['a', 'b']"),
    ("!true\ntext = '''\n!kept\n%kept'''\ntext", "", "'\\n!kept\\n%kept'"),
    ("!true\nlen('''\n  \n'\\'''\n!''')", "", "10"),
    ("!true\nx = (7\n%4\n!= 0)\nx", "", "True"),
    ("!false\nprint('goes on')", "goes on\n", None),
    ("%matplotlib inline\n1", "", "1"),
    ("!mkdir 'a b'\n%cd 'a b'\n!basename \"$PWD\"\n%cd ..", "a b\n", None),
    ("```python\nx = 1\nx + 1\n```", "", "2"),
    ("\r\n```\r\n!echo a\r\n'```'\r\n```\r\n\r\n", "a\n", "'```'"),
    ("  ````Python \n  x = 3\n  x````", "", "3"),
    ("```bash\necho a\n```", "a\n", None),
    ("import io, sys\nsys.stdin = io.StringIO('a\\n')\ninput('? ')", "? ", "'a'"),
    ("%%bash\nfor n in {1..2}; do echo $n; done", "1\n2\n", None),
    ("from IPython.display import display, Markdown\ndisplay(Markdown('# A'))", "# A\n", None),
]
# The code, and how its error starts.
FAILURES = [
    ("1 / 0", "ZeroDivisionError: division by zero"),
    ("x = (", "SyntaxError"),
    ("!true\nx = = 1", "SyntaxError: invalid syntax (<cell"),
    ("```sql\nselect\n```", "SyntaxError"),
    ("input()", "EOFError: nobody can type an answer here"),
    ("raise KeyError", "KeyError"),
    ("async def f(): raise OSError('late')\nawait f()", "OSError: late"),
    ("class A:\n    def __repr__(self): raise TypeError('no repr')\nA()", "TypeError: no repr"),
    ("class E(Exception):\n    __str__ = None\nraise E", "E"),
    ("print('never')\n%timeit 1", "UsageError: %timeit is not available here. Use Python"),
    ("%%sql\nselect 1", "UsageError: %%sql is not available here"),
    ("%%bash\nexit 3", "CommandFailed: the script ended with exit code 3"),
]
# The code, and the number of images that it gives.
PLOTS = [
    (PLOT + "plt.plot([1, 2])\nplt.show()", 1),
    (PLOT + "plt.plot([1, 2])", 1),
    (PLOT + "for n in range(2):\n    plt.plot([1, 2]); plt.show()", 2),
    (PLOT + "plt.figure()\nplt.show()", 0),
    ("import matplotlib\nmatplotlib.use('Agg')\n" + FIGURE + "plt.show(block=False)", 1),
    (FIGURE + "fig", 1),
    (FIGURE + "display(fig)\nfig.show()\nplt.show()\nfig", 1),
    (FIGURE + "display(fig)\nax.plot([2, 1])", 2),
    (FIGURE + "plt.savefig('a.png')\nplt.close()", 0),
    (FIGURE + "plt.savefig('a.png')\nplt.show()", 1),
    (FIGURE + "1 / 0", 1),
    (FIGURE + "plt.title('$\\\\bad$')", 0),
    (
        FIGURE
        + "fig.savefig('a.jpg'); plt.close()\nfrom IPython.display import Image\nImage('a.jpg')",
        1,
    ),
    ("from PIL import Image\nImage.new('RGB', (2, 2)).show()\nImage.new('L', (2, 2))", 2),
    ("import pandas\npandas.DataFrame({'a': [1, 2]}).plot()", 1),
]
# Cells that print once they are ready to be interrupted.
WAITS = [
    "print('ready'); time.sleep(50)",
    "print('ready')\nwhile True: pass",
    "import asyncio\nprint('ready'); await asyncio.sleep(50)",
    "import asyncio\nasync def f(): print('ready'); await asyncio.sleep(50)\nasyncio.run(f())",
    "!echo ready; exec sleep 50",
    "import threading\nprint('ready'); threading.Event().wait(50)",
]
IGNORES_INTERRUPTS = "import signal, time\nsignal.signal(2, signal.SIG_IGN)\nprint('ready')\n"


def needs(*modules):
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


def rows(table):
    return pytest.mark.parametrize("row", table, ids=range(len(table)))


def value(box, code):
    result = box.run(textwrap.dedent(code))
    assert result.ok, result
    return result.value


def run_and_interrupt(box, code):
    return box.run(code, on_output=lambda piece: "ready" in piece and box.interrupt())


class CellTable:
    def test_values_await_and_magics(self, sandbox):
        box = sandbox()
        for code, stdout, shown in SUCCESSES:
            result = box.run(code)
            assert (result.stdout, result.value, result.error) == (stdout, shown, None), code
            assert result.ok and not result.truncated and result.images == ()

    def test_errors(self, sandbox):
        box = sandbox()
        for code, error in FAILURES:
            result = box.run(code)
            assert result.error.startswith(error), result
            assert (result.ok, result.state_lost, result.value) == (False, False, None)
            assert result.stdout == "" and error.partition(":")[0] in result.stderr
            assert "safefetch/sandbox" not in result.stderr and "asyncio" not in result.stderr

    def test_a_traceback_keeps_its_line_numbers_after_a_magic(self, sandbox):
        result = sandbox().run("!echo a \\\n b\n%matplotlib inline\n1 / 0")
        assert '"<cell 1>", line 4, in <module>\n    1 / 0' in result.stderr

    def test_a_command_that_fails_says_so(self, sandbox):
        assert "exit code 3" in sandbox().run("!exit 3").stderr

    def test_a_module_written_by_a_cell_magic_imports(self, sandbox):
        box = sandbox()
        value(box, "%%writefile tool.py\nanswer = 1\n")
        value(box, "%%writefile -a tool.py\nanswer += 1\n")
        assert value(box, "import tool\ntool.answer") == "2"

    def test_tasks_last_from_cell_to_cell(self, sandbox):
        box = sandbox()
        value(
            box,
            "import asyncio\nq = asyncio.Queue()\nt = asyncio.create_task(q.get())\nawait q.join()",
        )
        value(box, "asyncio.run(asyncio.sleep(0))")
        assert value(box, "await q.put(7)\nawait t") == "7"

    @needs("matplotlib", "pandas")
    def test_each_plot_comes_back_once(self, sandbox):
        box = sandbox()
        for code, count in PLOTS:
            result = box.run(code)
            assert len(result.images) == count, (code, result)
            assert all(image.startswith(b"\x89PNG\r\n\x1a\n") for image in result.images)
            assert result.stderr == "" or not result.ok
            after = box.run("1")
            assert after.ok and after.images == ()
        huge = box.run(PLOT + "plt.figure(figsize=(400, 3)).gca().plot([1, 2]);").images[0]
        assert 1000 < struct.unpack_from("!I", huge, 16)[0] <= 4100

    @needs("pandas")
    def test_a_table_shows_its_columns(self, sandbox):
        box = sandbox()
        names = [f"column_{n}" for n in range(12)]
        box.write_file("a.csv", ",".join(names) + "\n" + ",".join("1" * 12))
        shown = value(box, "import pandas\ndf = pandas.read_csv('a.csv')\ndf.head()")
        assert shown.split()[:12] == names
        assert box.run("display(df)").stdout == shown + "\n"

    def test_images_are_bounded(self, sandbox):
        box = sandbox(image_bytes=300_000)
        value(box, PIXEL)
        for code, count, truncated in [
            ("display(Png(), Png(padding=200_000))", 2, False),
            ("display(Png(padding=200_000), Png(padding=200_000), Png())", 2, True),
            ("display(*[Png()] * 500)", 100, True),
            ("Png(width=1 << 30)", 0, True),
        ]:
            result = box.run(code)
            assert (result.ok, len(result.images), result.truncated) == (True, count, truncated)

    def test_an_image_outlives_the_interpreter(self, sandbox):
        result = sandbox().run(PIXEL + "display(Png())\nimport os\nos._exit(1)")
        assert (len(result.images), result.state_lost) == (1, True)

    def test_long_output_keeps_its_start_its_end_and_the_state(self, sandbox):
        box = sandbox(output_bytes=1000)
        result = box.run("x = 1\nprint('start' + 'é' * 3_000_000 + 'end')")
        assert (result.ok, result.truncated, result.exceeded) == (True, True, None)
        assert result.stdout.startswith("starté") and result.stdout.endswith("éend\n")
        assert "bytes cut" in result.stdout and "\ufffd" not in result.stdout
        assert 900 < len(result.stdout.encode()) <= 1000
        exact = box.run("print('y' * 999)")
        assert (exact.stdout, exact.truncated) == ("y" * 999 + "\n", False)
        assert value(box, "x") == "1"

    def test_a_flood_does_not_crowd_out_the_error_or_the_value(self, sandbox):
        box = sandbox(output_bytes=1000)
        failed = box.run("print('x' * 100_000)\n1 / 0")
        assert failed.stderr.startswith("Traceback") and "cut" not in failed.stderr
        assert len(failed.stdout + failed.stderr) <= 1000
        assert value(box, "print('x' * 100_000)\n42") == "42"

    def test_a_long_value_and_a_long_error_are_cut(self, sandbox):
        box = sandbox(output_bytes=1000)
        result = box.run("list(range(100_000))")
        assert result.truncated and len(result.value) <= 1000
        assert result.value.startswith("[0, 1") and result.value.endswith("99999]")
        assert len(box.run("raise ValueError('x' * 100_000)").error) < 1100

    def test_output_comes_while_the_cell_runs(self, sandbox):
        box, pieces = sandbox(), []

        def on_output(piece):
            pieces.append(piece)
            if "ready" in piece:  # the cell would wait for 50 seconds if this came only at its end
                box.interrupt()

        code = "import os, time\nos.write(1, b'\\xc3'); time.sleep(0.05); os.write(1, b'\\xa9')\n"
        result = box.run(code + "print('ready'); time.sleep(50)", on_output=on_output)
        assert result.interrupted and result.stdout.startswith("éready")
        for stream in ("stdout", "stderr"):
            assert "".join(p for p in pieces if p.stream == stream) == getattr(result, stream)

    def test_streamed_output_is_bounded(self, sandbox):
        pieces = []
        sandbox(output_bytes=1001).run("print('é' * 100_000)", on_output=pieces.append)
        assert "".join(pieces) == "é" * 500

    @rows(WAITS)
    def test_an_interrupt_keeps_the_state(self, sandbox, row):
        box = sandbox()
        result = run_and_interrupt(box, f"import time\nx = 1\n{row}")
        assert (result.interrupted, result.ok, result.state_lost) == (True, False, False)
        assert (result.error, result.exceeded) == ("KeyboardInterrupt", None)
        assert "interrupted" in result.for_model() and "state is kept" in result.for_model()
        assert (
            value(box, "import asyncio\nawait asyncio.sleep(0.01)\nx, len(asyncio.all_tasks())")
            == "(1, 1)"
        )

    def test_an_interrupt_with_no_cell_running_does_nothing(self, sandbox):
        box = sandbox()
        assert not box.interrupt()
        result = box.run("import time\ntime.sleep(0.05)")
        assert result.ok and not result.interrupted

    def test_a_cell_that_ignores_an_interrupt_is_killed(self, sandbox):
        box = sandbox()
        result = run_and_interrupt(box, IGNORES_INTERRUPTS + "time.sleep(50)")
        assert (result.interrupted, result.state_lost) == (True, True)
        assert 1 <= result.wall_seconds < 20
        assert value(box, "'time' in dir()") == "False"

    def test_a_cell_cannot_turn_interrupts_off_for_later_ones(self, sandbox):
        box = sandbox()
        value(box, IGNORES_INTERRUPTS)
        assert not run_and_interrupt(box, WAITS[0]).state_lost

    def test_the_wall_quota_keeps_the_state(self, sandbox):
        box = sandbox(wall_seconds=1)
        result = box.run("import time\nx = 1\ntime.sleep(50)")
        assert (result.exceeded, result.state_lost) == ("wall_seconds", False)
        assert "time limit" in result.for_model() and "state is kept" in result.for_model()
        assert value(box, "x") == "1"

    def test_the_wall_quota_stays_hard(self, sandbox):
        code = (
            "import time\nfor _ in range(50):\n    try: time.sleep(1)\n    except BaseException: 0"
        )
        started = time.monotonic()
        result = sandbox(wall_seconds=0.5).run(code)
        assert (result.exceeded, result.state_lost) == ("wall_seconds", True)
        assert time.monotonic() - started < 20
        assert "state is gone" in result.for_model()

    def test_a_result_survives_json(self, sandbox):
        result = sandbox().run(PIXEL + "import os\nos.write(1, b'\\xff')\nPng()")
        assert result.stdout_bytes == b"\xff" and result.images
        assert Result.from_dict(json.loads(json.dumps(result.to_dict()))) == result
