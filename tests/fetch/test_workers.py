"""What a webhook sender or a batch job meets: sloppy receivers, and results that are kept."""

import gc
import io
import os
import pickle
import ssl
import subprocess
import sys
import zlib

import httpx
import pytest
import requests
from urllib3 import Retry
from urllib3.util import SKIP_HEADER

from safefetch import Blocked, Fetcher, Phase, is_retryable, phase_of, safe_fetch
from safefetch.requests import Session
from tests.support.origin import BODY, CHUNKED, CLOSE, HANG_UP, chunk, head, redirect, reply

DEFLATE = "Content-Encoding: deflate"


@pytest.fixture
def www(origins):
    return origins.start(tls=True)


def flushed(data):
    stream = zlib.compressobj()
    return stream.compress(data) + stream.flush(zlib.Z_SYNC_FLUSH)


@pytest.mark.parametrize(
    ("sent", "status", "body"),
    [
        *((head(f"Content-Length: {it}") + BODY, 200, BODY) for it in ("", "-1", "2 kB", "1.024")),
        (head("Transfer-Encoding: chunked;q=1") + chunk(BODY) + chunk(b""), 200, BODY),
        (reply(BODY, "Location:", status=302), 302, BODY),
        (reply(b"")[:-2], 200, b""),
        (head(status=204)[:-2], 204, b""),
        (reply(zlib.compress(BODY)[:-4], DEFLATE), 200, BODY),
        (reply(flushed(BODY), DEFLATE), 200, BODY),
    ],
)
def test_a_sloppy_reply_is_read(origins, www, sent, status, body):
    url = www.serve(sent, HANG_UP)
    with Session(**origins.settings()) as session:
        for response in (safe_fetch(url, **origins.settings()), session.get(url)):
            assert (response.status_code, response.content) == (status, body)


@pytest.mark.parametrize(
    "sent",
    [
        head()[:-2],
        reply(BODY)[: -len(BODY) - 2],
        head(CHUNKED)[:-2],
        reply(b"", status=302)[:-2],
        head(DEFLATE) + flushed(b""),
    ],
)
def test_what_may_be_a_cut_never_looks_whole(origins, www, sent):
    url = www.serve(sent, HANG_UP)
    with pytest.raises((httpx.RemoteProtocolError, httpx.DecodingError)):
        safe_fetch(url, **origins.settings())
    assert safe_fetch(url, truncate=True, **origins.settings()).truncated


@pytest.mark.parametrize(
    "sent",
    [
        head("Content-Length: 6", "Content-Length: six") + BODY,
        reply(zlib.compress(BODY)[:-4] + b"\0\0\0\0", DEFLATE),
        reply(b"")[:-4],
    ],
)
def test_what_needs_a_guess_is_an_error_even_with_truncate(origins, www, sent):
    with pytest.raises((httpx.RemoteProtocolError, httpx.DecodingError)):
        safe_fetch(www.serve(sent, HANG_UP), truncate=True, **origins.settings())


@pytest.mark.parametrize(
    "challenge", ["x", "a=b", "realm=a, nonce=b, algorithm=Z", "realm=a, nonce=b, qop=auth-int"]
)
def test_a_bad_digest_challenge_is_a_401_and_spoils_no_other_fetch(origins, www, challenge):
    url = www.serve(reply(b"", f"WWW-Authenticate: Digest {challenge}", status=401))
    with Fetcher(auth=httpx.DigestAuth("me", "password"), **origins.settings()) as fetcher:
        assert fetcher.fetch(url).status_code == 401
        assert fetcher.fetch(www.url).content == BODY


@pytest.mark.parametrize(
    ("steps", "may_retry"),
    [
        ([HANG_UP], True),
        ([5.0], True),
        ([reply()[:-2], HANG_UP], True),
        ([b"not HTTP\r\n\r\n"], False),
        ([head(CHUNKED) + b"junk\r\n"], False),
    ],
)
def test_requests_errors_pickle_with_their_verdict_and_no_secret(origins, www, steps, may_retry):
    timeout = 0.1 if steps == [5.0] else 20
    with Session(**origins.settings()) as session, pytest.raises(OSError) as caught:
        session.post(www.serve(*steps), headers={"X-Api-Key": "secret"}, timeout=(20, timeout))
    pickled = pickle.dumps(caught.value)
    assert b"secret" not in pickled
    for error in (caught.value, pickle.loads(pickled)):
        assert (is_retryable(error), phase_of(error)) == (may_retry, Phase.RECEIVE)


def test_errors_that_requests_or_a_mock_makes_are_judged_by_their_class(origins, www):
    session = Session(max_retries=Retry(1, status_forcelist=[503]), **origins.settings())
    with session, pytest.raises(requests.exceptions.RetryError) as caught:
        session.get(www.serve(reply(status=503)))
    assert all(map(is_retryable, [caught.value, requests.ConnectionError(), requests.Timeout()]))
    assert not is_retryable(requests.exceptions.SSLError())


def test_a_cut_body_stays_cut_however_often_requests_reads_it(origins, www):
    with Session(**origins.settings()) as session:
        response = session.get(www.serve(reply()[:-2], HANG_UP), stream=True)
        for _ in range(2):
            with pytest.raises(requests.exceptions.ChunkedEncodingError) as caught:
                _ = response.content
            assert is_retryable(caught.value)


def test_requests_never_delivers_a_spent_generator_as_an_empty_body(origins, www):
    url = www.serve(redirect("/moved", status=307))
    with Session(**origins.settings()) as session, pytest.raises(Blocked) as caught:
        session.post(url, data=iter([b"event"]))
    assert caught.value.reason == "body_replay"
    assert [seen.body for seen in www.requests] == [b"event"]


class NotIterable:
    """As the progress wrappers round a file are, so requests notes no position for it."""

    def __init__(self, data):
        file = io.BytesIO(data)
        self.read, self.seek, self.tell, self.len = file.read, file.seek, file.tell, len(data)


@pytest.mark.parametrize("kind", [bytearray, io.BytesIO, NotIterable])
def test_requests_retries_any_body_that_can_be_sent_again(origins, www, kind):
    retries = Retry(1, status_forcelist=[503], raise_on_status=False)
    with Session(max_retries=retries, **origins.settings()) as session:
        session.put(www.serve(reply(status=503)), data=kind(b"event"))
    assert [seen.body for seen in www.requests] == [b"event"] * 2


def test_urllib3s_mark_for_a_header_to_leave_out_is_not_sent(origins, www):
    with Session(**origins.settings()) as session:
        session.get(www.url, headers={"User-Agent": SKIP_HEADER})
    assert "user-agent" not in www.requests[0].headers


def test_an_errors_attributes_pickle_as_tblib_needs(origins, www):
    with pytest.raises(httpx.RemoteProtocolError) as caught:
        safe_fetch(www.serve(HANG_UP), **origins.settings())
    assert pickle.loads(pickle.dumps(vars(caught.value)))["phase"] is Phase.RECEIVE


def test_a_response_pickles_after_its_cookies_were_read(origins, www):
    response = safe_fetch(www.serve(reply(BODY, "Set-Cookie: a=b")), **origins.settings())
    assert response.cookies["a"] == pickle.loads(pickle.dumps(response)).cookies["a"] == "b"


@pytest.mark.parametrize(
    "sent",
    [
        reply(BODY, CLOSE),
        reply(b"x" * 200_000),
        reply(b"x" * 200_000, "Content-Length: 1"),
        head(CHUNKED) + b"junk\r\n" + b"x" * 200_000,
    ],
    ids=["whole", "too large", "bad head", "bad chunk"],
)
def test_a_kept_result_holds_neither_a_tls_session_nor_what_was_read(origins, www, sent):
    with Fetcher(budget_bytes=100, **origins.settings()) as fetcher:
        (result,) = fetcher.fetch_all([www.serve(sent)])
    seen, waiting = {}, [result]
    while waiting:
        each = waiting.pop()
        # Modules, classes and the functions in them lead to everything in the process.
        is_shared = callable(each) or (isinstance(each, dict) and "__name__" in each)
        if not is_shared and id(each) not in seen:
            seen[id(each)] = each
            waiting += gc.get_referents(each)
    assert not [each for each in seen.values() if isinstance(each, ssl.SSLObject | ssl.MemoryBIO)]
    assert not [each for each in seen.values() if isinstance(each, bytes) and b"x" * 999 in each]


def run(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


PROGRAM = """
import os, resource, sys
from safefetch import Fetcher, Policy
policy = Policy(allow_private_hosts=["*.site.test"])
fetcher = Fetcher(policy=policy, resolver=lambda host: [sys.argv[1]])
fetch = lambda number: fetcher.fetch(f"http://h{number}.site.test:{sys.argv[2]}/").status_code
fetch(0)
"""
on_linux = pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")


@on_linux
@pytest.mark.unix
def test_idle_connections_give_way_when_descriptors_run_out(origins):
    plain = origins.start()
    program = f"""{PROGRAM}
resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 5,) * 2)
print(*map(fetch, range(30)))
"""
    assert run(program, plain.address, plain.port) == ["200"] * 30


@on_linux
def test_a_greenlet_pays_only_for_what_it_reads(origins):
    pytest.importorskip("gevent")
    plain = origins.start()
    program = f"""
import gevent.event, gevent.monkey, gevent.queue
gevent.monkey.patch_all()
{PROGRAM}
resident = lambda: int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
before, done, never = resident(), gevent.queue.Queue(), gevent.event.Event()
for _ in range(200):
    gevent.spawn(lambda: (done.put(fetch(0)), never.wait()))
    done.get(timeout=30)
print((resident() - before) // 200)
"""
    assert int(*run(program, plain.address, plain.port)) < 100_000
