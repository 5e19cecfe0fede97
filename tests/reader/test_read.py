import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import pytest

from safefetch import Blocked, BudgetExceeded, DeadlineExceeded, is_retryable
from safefetch.reader import Unreadable, pool, read, read_async, reading
from tests.reader.support import pdf, shown, typed
from tests.support.origin import Repeat, head, redirect

# Each <p> makes the parser search every open <span>: minutes of work in C.
ENDLESS = "<span>" * 300_000 + "<p></p>" * 300_000
SLACK = 3  # seconds past a deadline, for a loaded machine

posix = pytest.mark.skipif(sys.platform != "linux", reason="signals, fork and rlimits")


@pytest.fixture(params=["blocking", "asyncio", "trio"])
def any_read(request, origins):
    def call(url, **more):
        settings = origins.settings(**more)
        if request.param == "blocking":
            return read(url, **settings)
        return anyio.run(lambda: read_async(url, **settings), backend=request.param)

    return call


@pytest.fixture
def workers(monkeypatch):
    """A pool of the test's own."""
    monkeypatch.setattr(reading, "WORKERS", own := pool.Workers())
    yield own
    own.kill()


def processes(workers):
    return [worker.process for worker in list(workers._workers)]


def test_a_page_is_read_and_its_links_follow_the_final_url(origins, any_read):
    final = origins.start("other", tls=True)
    final.serve(typed("<title>T</title><a href=b>link</a><!-- c -->"), path="/docs/a")
    document = any_read(origins.start().serve(redirect(f"{final.url}/docs/a")))
    assert (document.url, document.title) == (f"{final.url}/docs/a", "T")
    assert (document.markdown, document.hidden) == (f"[link]({final.url}/docs/b)", ("c",))


def test_an_internal_host_is_refused(origins, any_read):
    internal = origins.internal()
    with pytest.raises(Blocked):
        any_read(origins.start().serve(redirect(internal.url)))
    assert internal.connections == 0


def test_an_error_status_is_an_error(origins, any_read):
    with pytest.raises(httpx.HTTPStatusError, match="404 Not Found"):
        any_read(origins.start().serve(typed("<p>Obey", status=404)))


@pytest.mark.parametrize("media_type", ["image/png", "application/zip"])
def test_another_type_is_refused_before_its_body(origins, media_type):
    url = origins.start().serve(head(f"Content-Type: {media_type}"), Repeat(b"a", 0.05))
    with pytest.raises(Unreadable, match=media_type) as caught:
        read(url, **origins.settings())
    assert not is_retryable(caught.value)


def test_the_fetch_options_apply(origins):
    origin = origins.start()
    url = origin.serve(typed("a" * 100, "text/plain"))
    with pytest.raises(BudgetExceeded):
        read(url, **origins.settings(budget_bytes=10))
    options = {"truncate": True, "params": {"q": "1"}, "headers": {"Accept-Language": "de"}}
    document = read(url, **origins.settings(budget_bytes=10, budget_seconds=None, **options))
    assert (document.markdown, document.url) == ("a" * 10, f"{url}?q=1")
    assert document.notes == ("Only the first 10 bytes were fetched.",)
    assert origin.requests[-1].headers["accept-language"] == "de"


def test_a_pdf_that_truncation_broke_says_so(origins):
    url = origins.start().serve(typed(pdf(shown("Whole")), "application/pdf"))
    with pytest.raises(Unreadable, match="Only the first 300 bytes"):
        read(url, **origins.settings(budget_bytes=300, truncate=True))


def test_a_wrong_option_is_named(origins):
    url = origins.start().url
    with pytest.raises(TypeError, match="budget_second"):
        read(url, **origins.settings(budget_second=1))
    with pytest.raises(ValueError, match="budget_memory"):
        read(url, **origins.settings(budget_memory="1G"))


def test_conversion_counts_against_the_deadline(origins, any_read):
    origin, decisions = origins.start(), []
    any_read(origin.url)
    started = time.monotonic()
    with pytest.raises(DeadlineExceeded, match="converting"):
        any_read(origin.serve(typed(ENDLESS)), budget_seconds=2, on_decision=decisions.append)
    assert time.monotonic() - started < 2 + SLACK
    assert decisions[-1].reason == "deadline"
    assert any_read(origin.url).markdown == "hello\n"


@pytest.mark.parametrize(("start", "end"), [("<div>", ""), ("<div>", "</div>"), ("<ul><li>", "")])
def test_400_000_nested_elements_are_read(origins, start, end):
    origin = origins.start()
    url = origin.serve(typed(start * 400_000 + "Deep" + end * 400_000))
    assert read(url, **origins.settings()).markdown.strip("-*+ \n") == "Deep"
    assert read(origin.url, **origins.settings()).markdown == "hello\n"


def test_a_damaged_pdf_is_an_error_and_the_next_read_works(origins, any_read):
    origin, whole = origins.start(), pdf(shown("Whole"))
    with pytest.raises(Unreadable, match="the PDF is damaged"):
        any_read(origin.serve(typed(whole[:300], "application/pdf")))
    assert any_read(origin.serve(typed(whole, "application/pdf"))).markdown == "Whole"


@posix
def test_conversion_has_a_memory_bound(origins):
    origin = origins.start()
    url = origin.serve(typed("<p>a" * 1_000_000))
    with pytest.raises(Unreadable, match="budget_memory"):
        read(url, **origins.settings(budget_memory=150_000_000))
    assert read(origin.url, **origins.settings()).markdown == "hello\n"


def test_one_worker_serves_reads_in_turn(origins, workers):
    url = origins.start().url
    read(url, **origins.settings())
    first = processes(workers)
    for _ in range(5):
        read(url, **origins.settings())
    assert processes(workers) == first
    assert len(first) == 1


def test_a_worker_that_died_while_idle_is_replaced(origins, workers):
    url = origins.start().url
    read(url, **origins.settings())
    (process,) = processes(workers)
    process.kill()
    process.wait()
    assert read(url, **origins.settings()).markdown == "hello\n"


def test_a_worker_that_crashes_fails_its_own_read_only(origins, workers):
    origin = origins.start()
    read(origin.url, **origins.settings())
    with ThreadPoolExecutor() as threads:
        doomed = threads.submit(read, origin.serve(typed(ENDLESS)), **origins.settings())
        while workers._free:
            time.sleep(0.01)
        (busy,) = processes(workers)
        assert read(origin.url, **origins.settings()).markdown == "hello\n"
        busy.kill()
        with pytest.raises(Unreadable, match="crashed"):
            doomed.result()


def test_a_worker_that_cannot_start_is_a_clear_error(origins, workers, monkeypatch):
    monkeypatch.setattr(pool, "_BOOTSTRAP", "pass")
    with pytest.raises(OSError, match="did not start"):
        read(origins.start().url, **origins.settings())


def test_a_read_during_exit_fails_at_once(origins, workers):
    workers.kill()
    with pytest.raises(OSError, match="exiting"):
        read(origins.start().url, **origins.settings())


def test_an_idle_worker_exits(origins, workers, monkeypatch):
    monkeypatch.setattr(pool, "_IDLE_SECONDS", 0.5)
    read(origins.start().url, **origins.settings())
    assert all(process.wait(10) is not None for process in processes(workers))


def test_many_reads_share_a_bounded_pool_and_get_their_own_pages(origins, workers, monkeypatch):
    monkeypatch.setattr(pool, "MAX_WORKERS", 2)
    origin = origins.start()
    urls = [origin.serve(typed(f"<p>{number}")) for number in range(40)]
    with ThreadPoolExecutor(20) as threads:
        texts = list(threads.map(lambda url: read(url, **origins.settings()).markdown, urls))
    assert texts == list(map(str, range(40)))
    assert len(processes(workers)) <= 2


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_the_loop_runs_on_and_cancelling_kills_the_worker(origins, workers, backend):
    origin = origins.start()
    read(origin.url, **origins.settings())
    (process,) = processes(workers)
    url = origin.serve(typed(ENDLESS))

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: read_async(url, **origins.settings()))
            while workers._free:
                await anyio.sleep(0.01)
            await anyio.sleep(0.1)
            assert process.poll() is None
            group.cancel_scope.cancel()

    anyio.run(main, backend=backend)
    assert process.wait(SLACK) != 0


def run_script(tmp_path, origins, code):
    origin = origins.start()
    (tmp_path / "cwd").mkdir(exist_ok=True)
    (tmp_path / "cwd" / "json.py").write_text("raise SystemExit")  # must not be imported
    (tmp_path / "script.py").write_text(
        "import os\nfrom safefetch import Policy\nfrom safefetch.reader import read\n"
        "policy = Policy(allow_networks=['127.0.0.1'])\n"
        f"hello = lambda: read('http://127.0.0.1:{origin.port}', policy=policy).markdown\n{code}"
    )
    command = [sys.executable, str(tmp_path / "script.py")]
    done = subprocess.run(command, cwd=tmp_path / "cwd", capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_a_script_needs_no_main_guard(tmp_path, origins):
    assert run_script(tmp_path, origins, "print('once', hello())") == ["once", "hello"]


def test_the_worker_imports_nothing_from_the_current_directory(tmp_path, origins):
    (tmp_path / "cwd").mkdir()
    (tmp_path / "cwd" / "sitecustomize.py").write_text("import os; os._exit(1)")
    # As under `python -c` or in a notebook.
    code = "import sys; sys.path.insert(0, ''); os.environ['PYTHONPATH'] = '.'; print(hello())"
    assert run_script(tmp_path, origins, code) == ["hello"]


@posix
def test_a_forked_child_and_its_parent_both_read(tmp_path, origins):
    code = (
        "import warnings; warnings.simplefilter('ignore')\nhello()\n"
        "if os.fork():\n    os.wait()\nprint(hello())"
    )
    assert run_script(tmp_path, origins, code) == ["hello", "hello"]


def request(html, **more):
    job = {"length": len(html), "content_type": "text/html", "url": "http://a.test/"}
    return (
        json.dumps(job | {"memory": None, "whole_page": False, "seconds": 30} | more).encode()
        + b"\n"
        + html.encode()
    )


def run_worker(requests):
    command = [sys.executable, "-c", pool._BOOTSTRAP, *sys.path]
    return subprocess.run(command, input=requests, capture_output=True, timeout=60)


def test_a_worker_answers_in_order_and_exits_with_its_parent():
    done = run_worker(request("<p>a") + request("%PDF-1.7"))
    first, second = map(json.loads, done.stdout.splitlines()[2:])
    assert (first["document"]["markdown"], second) == ("a", {"error": "the PDF is damaged"})
    assert done.returncode == 0


@posix
def test_a_busy_worker_whose_parent_is_gone_ends_itself():
    assert run_worker(request(ENDLESS, seconds=0)).returncode == -signal.SIGALRM


def test_html_is_asked_for_by_name_unless_the_caller_asks_otherwise(origins, any_read):
    origin = origins.start()
    any_read(origin.url)
    any_read(origin.url, headers={"accept": "application/json"})
    first, second = (request.headers["accept"] for request in origin.requests)
    assert (first.partition(",")[0], second) == ("text/html", "application/json")


def test_whole_page_reaches_the_worker(origins, any_read):
    url = origins.start().serve(typed("<nav>Menu</nav><p>Text"))
    assert any_read(url).markdown == "Text"
    assert any_read(url, whole_page=True).markdown == "Menu\n\nText"


@pytest.mark.parametrize(
    ("label", "path"),
    [
        *((f"application/{name}", "/a") for name in ("x-download", "x-octet-stream", "acrobat")),
        ("unknown/unknown", "/a"),
        ("application/x-the-site-s-own", "/a.PDF"),
    ],
)
def test_a_pdf_is_read_under_a_vague_label(origins, label, path):
    url = origins.start().serve(typed(pdf(shown("Whole")), label), path=path)
    assert read(url, **origins.settings()).markdown == "Whole"
