"""Every program here ends by itself, having used little, even if no quota holds."""

import os
import textwrap
import time

import pytest

from safefetch.sandbox import Quotas, hierarchy
from tests.sandbox.support import footprint, is_running, output

MB = 1 << 20
PROGRAMS = {
    "cpu_seconds": "from time import process_time as t\nend = t() + {}\nwhile t() < end: pass",
    "memory_bytes": "data = b'x' * {}",
    "processes": "import subprocess\nfor _ in range({} - 1): subprocess.Popen(['sleep', '20'])",
    "open_files": "files = [open('/dev/null') for _ in range({})]",
    "disk_bytes": "with open('file', 'wb') as file: file.write(bytes({}))",
    "wall_seconds": "import time\ntime.sleep({})",
}
CASES = [  # the quota, its limit, a use that is under it, and one that is over it
    ("cpu_seconds", 0.3, 0.1, 3),
    ("memory_bytes", 64 * MB, 32 * MB, 96 * MB),
    ("processes", 8, 8, 9),
    ("open_files", 32, 25, 26),
    ("disk_bytes", 2 * MB, 2 * MB, 2 * MB + 1),
    ("wall_seconds", 2, 0.05, 20),
]


@pytest.mark.parametrize(("name", "limit", "under", "over"), CASES)
class TestEachQuota:
    def test_a_program_under_it_succeeds(self, start, name, limit, under, over):
        result = start(**{name: limit}).run("print('before')\n" + PROGRAMS[name].format(under))
        assert (result.ok, result.exceeded, result.stderr) == (True, None, "")

    def test_a_program_over_it_is_stopped(self, start, name, limit, under, over):
        box = start(**{name: limit})
        result = box.run("print('before')\n" + PROGRAMS[name].format(over))
        assert (result.ok, result.exceeded) == (False, name)
        assert result.stdout.startswith("before\n")
        assert output(box, "print('after')") == "after"


def in_four_children(body):
    return (
        "import os, time\n"
        "for _ in range(4):\n"
        f"    if not os.fork():\n{textwrap.indent(body, ' ' * 8)}\n        os._exit(0)\n"
        "for _ in range(4): os.wait()"
    )


@pytest.mark.parametrize(
    ("name", "limit", "each"),
    [
        ("cpu_seconds", 0.4, PROGRAMS["cpu_seconds"].format(0.3)),
        ("memory_bytes", 64 * MB, "data = b'x' * (30 << 20); time.sleep(20)"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_quota_covers_all_processes_together(start, name, limit, each):
    box = start(**{name: limit})
    idle, _ = footprint(box)
    result = box.run(in_four_children(each))
    assert (result.exceeded, result.state_lost) == (name, True)
    assert footprint(box)[0] == idle


def test_threads_count_as_processes(start):
    code = """if 1:
        import threading, time
        for count in range(40):
            threading.Thread(target=time.sleep, args=[20]).start()
    """
    box = start(processes=10)
    assert box.run(code).exceeded == "processes"
    assert output(box, "print(count)") == "9"


def test_one_disk_quota_covers_every_writable_folder(start):
    box = start(disk_bytes=3 * MB)
    write = "open({!r}, 'wb', buffering=0).writelines([bytes(1 << 20), b'x'])"
    assert box.run(write.format("/tmp/a")).ok
    assert box.run(write.format("/dev/shm/b")).ok
    assert box.run(write.format("c")).exceeded == "disk_bytes"
    assert box.run("1 / 0").exceeded is None


@pytest.mark.parametrize(
    "code",
    [
        "import tempfile\nwith tempfile.TemporaryFile() as file: file.write(bytes(2 << 20))",
        "import subprocess\nsubprocess.check_call('head -c 2000000 /dev/zero >file', shell=True)",
        "try: open('f', 'wb').write(bytes(2 << 20))\nexcept OSError as e: raise ValueError from e",
        "import sqlite3\nsqlite3.connect('d').execute('create table t as select zeroblob(3e6)')",
        "import subprocess\nsubprocess.check_call('seq 999999 >f || ! rm f', shell=True)",
    ],
)
def test_a_full_disk_is_named_however_it_shows(start, code):
    box = start(disk_bytes=MB)
    assert [box.run(code).exceeded for _ in range(2)] == ["disk_bytes"] * 2


@pytest.mark.parametrize(
    "code",
    [
        "for n in range(100_000): open(str(n), 'w').close()",
        "import mmap\nm = mmap.mmap(-1, 64 << 20)\nfor _ in range(64): m.write(bytes(1 << 20))",
        "with open('f', 'wb') as file:\n  for _ in range(64): file.write(bytes(1 << 20))",
    ],
)
def test_memory_held_outside_the_heap_counts(start, code):
    assert start(memory_bytes=32 * MB).run(code).exceeded == "memory_bytes"


def test_an_allocation_that_is_refused_outright_is_named(box):
    result = box.run("bytearray(1 << 60)")
    assert (result.exceeded, result.state_lost) == ("memory_bytes", False)


def test_a_cell_that_copes_with_a_refusal_was_not_stopped(start):
    box = start(processes=1)
    result = box.run("import os\ntry: os.fork()\nexcept OSError: print('refused')")
    assert (result.stdout, result.ok, result.exceeded) == ("refused\n", True, None)
    assert box.run("1 / 0").exceeded is None


def test_a_cell_cannot_raise_its_own_limit(start):
    code = "import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))"
    assert "not allowed to raise" in start(open_files=32).run(code).stderr


def test_time_and_output_start_again_with_each_cell(start):
    box = start(cpu_seconds=0.25, output_bytes=10)
    for _ in range(4):
        result = box.run(PROGRAMS["cpu_seconds"].format(0.1) + "\nprint('12345678')")
        assert result.ok and not result.truncated
        assert 0.09 < result.cpu_seconds < result.wall_seconds + 0.05


def test_the_output_quota_covers_all_processes_together(start):
    result = start(output_bytes=1000).run(in_four_children("print('x' * 400)"))
    assert result.truncated and len(result.stdout) <= 1000


def test_an_unfinished_line_is_kept(start):
    result = start(cpu_seconds=0.2).run(
        "print('so far', end='')\n" + PROGRAMS["cpu_seconds"].format(3)
    )
    assert (result.stdout, result.exceeded) == ("so far", "cpu_seconds")


def test_the_shortest_time_quota_still_ends_cleanly(start):
    box = start(wall_seconds=0.001)
    for _ in range(10):
        assert box.run("import time\ntime.sleep(20)").exceeded == "wall_seconds"


@pytest.mark.parametrize("freezer", ["preferred", "of the same version"])
def test_nothing_runs_between_cells(start, monkeypatch, freezer):
    if freezer != "preferred":
        legacy = hierarchy._legacy
        without_v2 = lambda own: legacy({name: own[name] for name in own if name})  # noqa: E731
        monkeypatch.setattr(hierarchy, "_legacy", without_v2)
    box = start()
    code = """
        import subprocess, threading, time
        def tick():
            with open('ticks', 'ab', buffering=0) as file:
                for _ in range(5000): file.write(b'.'); time.sleep(0.002)
        open('ticks', 'w').close()
        threading.Thread(target=tick).start()
        loop = 'for n in $(seq 1000); do echo >>ticks; sleep 0.01; done'
        subprocess.Popen(loop, shell=True, start_new_session=True)
    """
    output(box, code)
    time.sleep(0.3)
    paused = box.read_file("ticks")
    time.sleep(0.3)
    assert box.read_file("ticks") == paused
    output(box, f"while len(open('ticks').read()) == {len(paused)}: time.sleep(0.01)")
    pids, directories = footprint(box)
    box.close()
    assert not any(map(is_running, pids)) and not any(map(os.path.exists, directories))


@pytest.mark.parametrize("value", [None, -1, "5", True, float("nan"), float("inf"), 1 << 70])
@pytest.mark.parametrize("name", Quotas.__slots__)
def test_no_quota_can_be_lifted(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        Quotas(**{name: value})


@pytest.mark.parametrize("quota", [{"disk_bytes": 0}, {"memory_bytes": 256}, {"processes": 1.5}])
def test_values_that_cannot_work_are_named(quota):
    with pytest.raises(ValueError, match="must be a whole number from"):
        Quotas(**quota)
