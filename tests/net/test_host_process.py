"""Fetching inside a process that patches its threads, is exiting, or has run out of something."""

import subprocess
import sys
import textwrap

import pytest

PATCHES = {
    "gevent": "from gevent import monkey; monkey.patch_all()",
    "eventlet": "import eventlet; eventlet.monkey_patch()",
}
MAKE_FETCHER = """
import sys, threading, time, safefetch
def resolver(host):
    time.sleep(0.001)
    return ["127.0.0.1"]
url = f"http://www.site.test:{sys.argv[1]}/"
policy = safefetch.Policy(allow_networks=["127.0.0.1"])
fetcher = safefetch.Fetcher(policy=policy, resolver=resolver, budget_seconds=20)
"""
FETCH = "print(fetcher.fetch(url).status_code)"
FETCH_MANY = """
urls = [url.replace("www", f"host{n}") for n in range(20)]
print(*{result.error or result.response.status_code for result in fetcher.fetch_all(urls)})
"""


@pytest.fixture
def run(origins):
    port = str(origins.start().port)

    def run(*parts):
        program = "\n".join(map(textwrap.dedent, parts))
        command = [sys.executable, "-W", "ignore", "-c", program, port]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return run


@pytest.mark.parametrize("library", PATCHES)
@pytest.mark.parametrize("position", [0, 1, 2], ids=["first", "after import", "after a fetch"])
def test_green_threads_may_be_patched_in_at_any_time(run, library, position):
    pytest.importorskip(library)
    steps = [MAKE_FETCHER, FETCH, FETCH_MANY]
    steps.insert(position, PATCHES[library])
    assert run(*steps) == ["200", "200"]


def test_greenlets_killed_as_their_lookups_start_leave_nothing_behind(run):
    pytest.importorskip("gevent")
    kill = """
        import gevent
        for turn in range(3):
            urls = [url.replace("www.site", f"site{n}") for n in range(300)]
            checks = [gevent.spawn(safefetch.check_url, one, resolver=resolver) for one in urls]
            gevent.sleep(0)
            gevent.killall(checks)
        while threading.active_count() > 1:
            time.sleep(0.01)
        print(len(safefetch.net.resolver._lookups._running))
    """
    assert run(PATCHES["gevent"], MAKE_FETCHER, kill, FETCH) == ["0", "200"]


def test_a_fetch_works_at_exit_when_no_thread_can_start(run):
    at_exit = f"""
        import atexit
        def refuse(thread):  # as Python 3.12 does
            raise RuntimeError("can't create new thread at interpreter shutdown")
        threading.Thread.start = refuse
        atexit.register(lambda: {FETCH})
    """
    assert run(MAKE_FETCHER, at_exit) == ["200"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on descriptors")
def test_a_lookup_with_no_descriptor_left_names_that_cause(run):
    exhaust = """
        import errno, os, resource, socket
        from safefetch.net.resolver import resolve, system_resolver
        from safefetch.net.runtimes import BLOCKING, run_blocking
        def getaddrinfo(*_, **__):  # as glibc does when it cannot open its own files
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        socket.getaddrinfo = getaddrinfo
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        try:
            run_blocking(resolve(system_resolver, "a.test", BLOCKING, time.monotonic() + 20))
        except OSError as error:
            print(errno.errorcode[error.errno])
    """
    assert run(MAKE_FETCHER, exhaust) == ["EMFILE"]
