import subprocess
import sys
from pathlib import Path

import pytest

from safefetch.cli import main


@pytest.fixture
def run(can_sandbox, tmp_path, monkeypatch, capsysbinary):
    monkeypatch.chdir(tmp_path)

    def run(source, *arguments):
        Path("script.py").write_bytes(source.encode() if isinstance(source, str) else source)
        code = main(["run", "script.py", *arguments])
        out, err = capsysbinary.readouterr()
        return code, out, err.decode()

    return run


def test_a_script_runs_as_python_would_run_it(run):
    source = """if 1:
        import atexit, multiprocessing, os, sys
        def double(n): return 2 * n
        if __name__ == '__main__':
            atexit.register(sys.stdout.buffer.write, b'\\xff')
            with multiprocessing.get_context('spawn').Pool(1) as pool:
                print(pool.apply(double, [2]), sys.argv[1:], os.environ['A'])
    """
    assert run(source, "-e", "A=b=c", "--", "x", "-y") == (0, b"4 ['x', '-y'] b=c\n\xff", "")


@pytest.mark.parametrize(
    "source", [b"\xef\xbb\xbfprint('\xc3\xa9')\r\n", b"# coding: latin-1\nprint('\xe9')"]
)
def test_scripts_as_editors_save_them(run, source):
    assert run(source) == (0, "é\n".encode(), "")


def test_a_script_on_standard_input(can_sandbox):
    arguments = [sys.executable, "-m", "safefetch", "run", "-"]
    assert subprocess.check_output(arguments, input=b"print(6 * 7)") == b"42\n"


def test_files_in_and_out(run, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/in.csv").write_text("a,b")
    source = (
        "for name in ('out.csv', 'unasked'): open(name, 'w').write(open('in.csv').read().upper())"
    )
    assert run(source, "-i", "data/in.csv", "-o", "data/out.csv")[0] == 0
    assert (tmp_path / "data/out.csv").read_text() == "A,B"
    assert not list(tmp_path.rglob("unasked"))


@pytest.mark.parametrize(
    ("source", "arguments", "code", "message"),
    [
        ("1 / 0", [], 1, "ZeroDivisionError"),
        ("raise SystemExit(4)", [], 1, "exit code 4"),
        ("import os; os.abort()", [], 1, "signal 6"),
        ("", ["-o", "absent"], 1, "absent"),
        ("", ["-i", "absent"], 1, "absent"),
        ("", ["-i", "./script.py"], 2, "two files are named"),
        ("#" * 5000, ["--disk-bytes", "4096"], 2, "--disk-bytes"),
        ("", ["--processes", "0"], 2, "processes must be"),
        ("", ["--deny-host", "example.com"], 2, "--allow-host"),
        ("import time; time.sleep(20)", ["--wall-seconds", "0.1"], 4, "--wall-seconds 0.1"),
        ("print('x' * 999)", ["--output-bytes", "100"], 4, "cut to --output-bytes 100"),
        ("", ["--python", "absent"], 1, "names no interpreter"),
        ("files = [open(__file__) for _ in range(40)]", ["--open-files", "20"], 4, "--open-files"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_failures(run, source, arguments, code, message):
    found, _, errors = run(source, *arguments)
    assert found == code
    assert message in errors


def test_a_variable_needs_a_value(capsys):
    with pytest.raises(SystemExit):
        main(["run", "script.py", "-e", "NAME"])
    assert "NAME=VALUE" in capsys.readouterr().err


def test_allow_host(run, origins):
    listed, unlisted = origins.start(), origins.internal()
    flags = ["--allow-host", listed.address, "--allow-network", listed.address]
    source = "import urllib.request as u; print(u.urlopen('http://{0.address}:{0.port}').read())"
    assert run(source.format(listed), *flags) == (0, b"b'hello\\n'\n", "")
    code, _, errors = run(source.format(unlisted), *flags)
    assert (code, unlisted.connections) == (3, 0)
    assert "allow_hosts" in errors


def test_an_upstream_proxy(run, origins):
    upstream = origins.start()
    flags = ["--allow-host", "a.test", "--proxy", f"http://{upstream.address}:{upstream.port}"]
    run("import urllib.request as u; u.urlopen('http://a.test/')", *flags, "--proxy-resolves")
    assert upstream.connections == 1


def test_a_terminal_gets_no_escape_sequences(run, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run(r"print('a\tb\x1b[2J')")[1] == b"a\tb\\x1b[2J\n"


def test_doctor_tries_every_quota(can_sandbox, capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert report.count("enforced") == 7
    assert "FAILED" not in report
