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
import sys, threading, time, httpx, safefetch
def resolver(host):
    time.sleep(0.001)
    return ["127.0.0.1"]
url = f"https://www.site.test:{sys.argv[1]}/"
policy = safefetch.Policy(allow_networks=["127.0.0.1"])
fetcher = safefetch.Fetcher(policy=policy, resolver=resolver, budget_seconds=20)
"""
FETCH = "print(fetcher.fetch(url).status_code)"
FETCH_MANY = """
urls = [url.replace("www", f"host{n}") for n in range(20)]
print(*{result.error or result.response.status_code for result in fetcher.fetch_all(urls)})
"""


@pytest.fixture
def run(origins, ca_file, monkeypatch):
    port = str(origins.start(tls=True).port)
    monkeypatch.setenv("SSL_CERT_FILE", str(ca_file))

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
        atexit.register(exec, {FETCH + FETCH_MANY!r}, globals())
    """
    assert run(MAKE_FETCHER, at_exit) == ["200", "200"]


def test_with_no_thread_to_be_had_each_fetch_names_that_cause(run):
    refuse = """
        def refuse(thread):
            raise RuntimeError("can't start new thread")
        threading.Thread.start = refuse
        try:
            fetcher.fetch(url)
        except httpx.ConnectError as error:
            print(error)
    """
    lines = run(MAKE_FETCHER, refuse, FETCH_MANY)
    assert len(lines) == 2 and all("cannot start another thread" in line for line in lines)


@pytest.mark.unix
@pytest.mark.parametrize("before", ["", FETCH], ids=["first fetch", "later fetch"])
def test_with_no_descriptor_left_each_step_names_that_cause(run, before):
    exhaust = """
        import resource, socket
        from safefetch import check_host, check_url
        def getaddrinfo(*_, **__):  # as glibc does when it cannot open its own files
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        socket.getaddrinfo = getaddrinfo
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        for step in (
            lambda: fetcher.fetch(url.replace("www", "other")),
            lambda: check_url(url),
            lambda: check_host("a.test", 25),
            lambda: check_url(url, resolver=lambda _: ["93.184.215.14"]),
        ):
            try:
                step()
            except httpx.ConnectError as error:
                print("Too many open files" in str(error))
    """
    assert run(MAKE_FETCHER, before, exhaust)[-4:] == ["True"] * 4
