import contextlib
import gc
import json
import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from safefetch import Policy
from safefetch.sandbox import Sandbox, SandboxError, hierarchy
from tests.sandbox.support import (
    children,
    eventually,
    footprint,
    is_running,
    ordinary_user,
    output,
)

pytestmark = pytest.mark.usefixtures("can_sandbox")

DAEMON = "import subprocess\nsubprocess.Popen(['sleep', '100'], start_new_session=True)"
APPLICATION = f"""
import json, os, threading, time
from safefetch.sandbox import Sandbox
box = Sandbox()
assert box.run({DAEMON!r}).ok
def report():
    cgroup = box._jail.cgroup
    print(json.dumps([os.getpid(), list(cgroup.processes()), cgroup.directories]), flush=True)
"""


def mounts():
    return Path("/proc/self/mountinfo").read_text()


def remains(pids, directories):
    return list(filter(os.path.exists, [*(f"/proc/{pid}" for pid in pids), *directories]))


@contextlib.contextmanager
def application(code, prefix=()):
    """Runs a program that holds a sandbox; gives its id, the sandbox's and the cgroups."""
    arguments = [*prefix, sys.executable, "-c", APPLICATION + textwrap.dedent(code)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(arguments, cwd="/", **pipes) as process:
        yield json.loads(process.stdout.readline())


def test_twenty_at_once_leave_nothing_behind():
    gc.collect()
    before = mounts(), children(os.getpid())
    descriptors = len(os.listdir("/proc/self/fd"))
    boxes = [Sandbox(Policy(allow_hosts=[]) if n % 2 else None) for n in range(20)]
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(20) as pool:
            list(pool.map(stack.enter_context, boxes))
            list(pool.map(output, boxes, [f"n = {n}\n{DAEMON}" for n in range(20)]))
        # The threads that started them have ended, which must not matter.
        assert [output(box, "print(n)") for box in boxes] == [str(n) for n in range(20)]
        footprints = list(map(footprint, boxes))
        assert all(len(remains(*each)) >= 5 for each in footprints)
    assert [remains(*each) for each in footprints] == [[]] * 20
    assert mounts() == before[0]
    assert children(os.getpid()) <= before[1]
    assert len(os.listdir("/proc/self/fd")) <= descriptors


SITUATIONS = {
    "between cells": "report(); input()",
    "during a cell": """
        threading.Timer(0.2, report).start()
        box.run('import time; time.sleep(50)')
    """,
    "frozen by version 1, where that is what the machine has": """
        from safefetch.sandbox import hierarchy
        legacy = hierarchy._legacy
        hierarchy._legacy = lambda own: legacy({name: own[name] for name in own if name})
        box = Sandbox()
        assert box.run('').ok
        report(); input()
    """,
    "with a fork that lives on": """
        if not os.fork():
            os.read(0, 1)
            os._exit(0)
        report(); input()
    """,
}


@pytest.mark.parametrize("code", SITUATIONS.values(), ids=SITUATIONS)
@pytest.mark.parametrize("user", [contextlib.nullcontext, ordinary_user], ids=["us", "ordinary"])
def test_a_killed_application_leaves_nothing_behind(code, user):
    before = mounts()
    with user() as prefix, application(code, prefix or ()) as (pid, pids, directories):
        assert all(map(is_running, pids))
        helpers = children(pid)
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: not any(map(is_running, pids)) and not remains([], directories))
        eventually(lambda: sum(map(is_running, helpers)) == ("fork" in code))
    assert mounts() == before


def test_the_next_start_sweeps_up_if_the_watchdog_was_killed_too():
    with application("report(); input()") as (pid, pids, directories):
        (watchdog,) = children(pid) - set(pids)
        os.kill(watchdog, signal.SIGKILL)
        with Sandbox():
            assert all(map(is_running, pids))  # its owner lives, so it is not stale
        os.kill(pid, signal.SIGKILL)
    with Sandbox():
        eventually(lambda: not any(map(is_running, pids)) and not remains([], directories))


def test_killing_the_whole_tree_leaves_no_frozen_process():
    with application("report(); input()") as (pid, pids, directories):
        for each in [*children(pid) - set(pids), pid, *pids]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(each, signal.SIGKILL)
    if hierarchy.find(None).freezer_version == 2:  # version 1's hold on until the next start
        eventually(lambda: not any(map(is_running, pids)))
    with Sandbox():
        eventually(lambda: not any(map(is_running, pids)) and not remains([], directories))


def test_an_application_that_exits_without_closing():
    with application("report()") as (_, pids, directories):
        pass
    assert remains(pids, directories) == []


def test_a_sandbox_that_is_dropped():
    box = Sandbox(Policy(allow_hosts=[]))
    output(box, DAEMON)
    left = footprint(box)
    del box
    gc.collect()
    assert remains(*left) == []


def test_a_fork_can_neither_use_nor_end_its_parents_sandbox():
    code = """
        if not os.fork():
            try: box.run('')
            except OSError: box.close(); raise SystemExit(0 if Sandbox().run('').ok else 1)
            raise SystemExit(2)
        assert os.wait()[1] == 0 and box.run('subprocess').ok
        report()
    """
    with application(code) as (_, pids, _):
        assert pids


def test_a_daemon_with_no_standard_streams_and_odd_signals():
    code = """
        import signal, sys
        sys.stdout = open(os.dup(1), 'w')
        os.closerange(0, 3); os.umask(0o077)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        with Sandbox() as box:
            box.write_file('a/b', 'x')
            result = box.run("import os; print(open('a/b').read()); os.kill(os.getpid(), 15)")
            assert (result.stdout, result.exit_code) == ('x\\n', -15)
            report()
    """
    with application(code) as (_, pids, directories):
        pass
    assert remains(pids, directories) == []


def test_a_cell_is_killed_even_if_the_application_has_no_descriptor_left():
    code = """
        import resource
        from safefetch.sandbox import Quotas
        box = Sandbox(quotas=Quotas(wall_seconds=0.1)).__enter__()
        report()
        resource.setrlimit(resource.RLIMIT_NOFILE, (16, 16))
        try: box.run('import time; time.sleep(100)')
        except OSError: input()
    """
    with application(code) as (pid, pids, directories):
        eventually(lambda: not any(map(is_running, pids)) and not remains([], directories))
        assert is_running(pid)


def test_a_start_that_runs_out_of_descriptors_at_any_point_leaves_nothing():
    code = """
        import contextlib, resource
        from safefetch import Policy
        Sandbox(Policy(allow_hosts=[])).run('')
        def held(): return os.listdir('/proc/self/fd')
        before, limits, failures = held(), resource.getrlimit(resource.RLIMIT_NOFILE), 0
        for spare in range(60):
            resource.setrlimit(resource.RLIMIT_NOFILE, (len(before) + spare, limits[1]))
            try: Sandbox(Policy(allow_hosts=[])).run('')
            except OSError as error: failures += 1; assert error.errno == 24, error
            else: break
            finally: resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert 10 < failures < 60 and held() == before
        report(); input()
    """
    with application(code) as (pid, _, _):
        assert len(children(pid)) == 2  # the first sandbox and its watchdog


def interrupt_once(monkeypatch, owner, method):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(owner, method, interrupt)


def test_an_interrupt_before_the_interpreter_starts_leaves_it_usable(box, monkeypatch):
    interrupt_once(monkeypatch, box._jail.cgroup, "thaw")
    with pytest.raises(KeyboardInterrupt):
        box.run("print('never')")
    assert output(box, "print(1)") == "1"


def test_an_interrupt_while_closing_does_not_hang(box, monkeypatch):
    left = footprint(box)
    interrupt_once(monkeypatch, box._jail._watchdog, "send_signal")
    with pytest.raises(KeyboardInterrupt):
        box.close()
    assert remains(*left) == []


def test_a_sandbox_that_was_killed_from_outside_says_so(box):
    box.write_file("kept", b"x")
    for pid in footprint(box)[0]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    assert box.run("print(1)").state_lost
    with pytest.raises(SandboxError, match="start a new one"):
        box.run("print(1)")
    assert box.read_file("kept") == b"x"


def test_an_ordinary_user_gets_every_quota_files_and_egress():
    program = """if 1:
        import os
        from safefetch.cli import main
        from safefetch.sandbox import Sandbox
        assert os.getuid() != 0 and main(['doctor']) == 0
        with Sandbox() as box:
            box.write_file('in/n', '3')
            code = '''if 1:
                import multiprocessing, numpy
                ones = multiprocessing.Pool(2).apply(numpy.ones, [int(open('in/n').read())])
                open('out', 'w').write(str(ones))
            '''
            print(box.run(code).stderr, box.read_file('out'))
    """
    with ordinary_user() as prefix:
        arguments = [*prefix, sys.executable, "-c", program]
        done = subprocess.run(arguments, cwd="/", capture_output=True, text=True)
    assert done.stdout.endswith(" b'[1. 1. 1.]'\n"), done.stdout + done.stderr
    assert done.stdout.count("enforced") == 7


def test_an_interrupt_at_a_random_instant_leaks_nothing():
    code = """
        import gc, random, signal
        from safefetch import Policy
        def use(policy):
            with Sandbox(policy) as box:
                box.write_file('a/b', 'x')
                box.run('print(1)', on_output=len)
                box.run('import os; os._exit(0)')
                box.read_file('a/b'), box.list_files()
        def held():
            gc.collect()
            # Python keeps a dummy for each thread that it did not start, even after it ends.
            threads = [each for each in threading.enumerate() if 'Dummy' not in each.name]
            return sorted(os.listdir('/proc/self/fd')), len(threads)
        policies = [None, Policy(allow_hosts=[])]
        use(policies[1])
        started = time.monotonic(); use(policies[1]); seconds = time.monotonic() - started
        before, interrupted = held(), 0
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        for round in range(int(os.environ.get('SAFEFETCH_TEST_ROUNDS', 40))):
            try:
                signal.setitimer(signal.ITIMER_REAL, seconds * (1 - random.random() ** 2))
                use(policies[round % 2])
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupted += 1
        assert interrupted and held() == before, (interrupted, held(), before)
        report(); input()
    """
    with application(code) as (pid, pids, _):
        assert len(children(pid) - set(pids)) == 1  # the first sandbox's watchdog, and no zombie
