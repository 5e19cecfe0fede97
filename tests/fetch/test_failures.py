"""What a failure says, what it keeps, and that a cut body never looks whole."""

import asyncio
import gc
import gzip
import os
import pickle
import signal
import socket
import ssl
import struct
import subprocess
import sys
import threading
import tracemalloc
from contextlib import contextmanager, suppress

import httpx
import pytest
import trustme

from safefetch import AsyncFetcher, Fetcher, Phase, is_retryable, phase_of, safe_fetch
from safefetch.net.connect import MAX_SOCKETS
from tests.support.origin import (
    BODY,
    CHUNKED,
    GZIP,
    HANG_UP,
    authority,
    certificate,
    chunk,
    head,
    reply,
    server_context,
)

TEXT = b"".join(b"%d," % number for number in range(3000))


def serve_once(origins, handle, scheme="https"):
    listener = origins.enter_context(socket.create_server((origins.PUBLIC, 0)))

    def serve():
        with suppress(OSError), listener.accept()[0] as peer:
            handle(peer)

    threading.Thread(target=serve, daemon=True).start()
    return f"{scheme}://{origins.PUBLIC}:{listener.getsockname()[1]}/"


def tls_reply_without(origins, lost_bytes):
    """A body with no length, in two records, and then a close with no close_notify."""

    def handle(peer):
        incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        session = server_context().wrap_bio(incoming, outgoing, server_side=True)
        while True:
            try:
                session.read(9999)
                break
            except ssl.SSLWantReadError:
                peer.sendall(outgoing.read())
                incoming.write(peer.recv(9999))
        session.write(head() + b"first")
        session.write(b"x" * 100)
        peer.sendall(outgoing.read(outgoing.pending - lost_bytes))

    return serve_once(origins, handle)


@pytest.mark.parametrize("lost_bytes", [1, 100, 117, 121])  # the last record has 122
def test_a_cut_inside_a_tls_record_is_an_error(fetch, origins, lost_bytes):
    with pytest.raises(fetch.family.ReadError, match="middle of a TLS record") as caught:
        fetch(tls_reply_without(origins, lost_bytes))
    assert is_retryable(caught.value)


def test_a_close_between_records_is_an_end(fetch, origins):
    assert fetch(tls_reply_without(origins, 0)).content == b"first" + b"x" * 100


def reset_after(origins, data):
    if sys.platform == "win32" and "WINEPREFIX" in os.environ:
        pytest.skip("after select(), wine reports a reset as an ordinary close")

    def handle(peer):
        peer.recv(9999)
        peer.sendall(data)
        threading.Event().wait(0.1)
        no_linger = struct.pack("hh" if sys.platform == "win32" else "ii", 1, 0)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)

    return serve_once(origins, handle, "http")


CUTS = {
    "length": lambda origins: origins.start().serve(reply(TEXT)[:-99], HANG_UP),
    "chunks": lambda origins: origins.start().serve(head(CHUNKED), chunk(TEXT)[:-99], HANG_UP),
    "gzip": lambda origins: origins.start().serve(reply(gzip.compress(TEXT)[:-99], GZIP)),
    "reset": lambda origins: reset_after(origins, head() + TEXT[:-99]),
    "record": lambda origins: tls_reply_without(origins, 9),
}


@pytest.mark.parametrize("name", CUTS)
def test_a_cut_keeps_the_old_file_and_is_returned_only_on_request(origins, tmp_path, name):
    (path := tmp_path / "file").write_bytes(b"good")
    with Fetcher(**origins.settings()) as fetcher:
        with pytest.raises(httpx.RequestError):
            fetcher.download(CUTS[name](origins), path)
        response = fetcher.fetch(CUTS[name](origins), truncate=True)
    assert path.read_bytes() == b"good"
    assert response.truncated and response.content
    assert (b"first" if name == "record" else TEXT).startswith(response.content)


def test_each_failure_and_timeout_names_its_phase(origins):
    www, closed, release = origins.start(), origins.start("closed"), threading.Event()
    closed.stop()
    origins.callback(release.set)
    origins.dns["silent.site.test"] = lambda: release.wait(10) and []
    mute = origins.enter_context(socket.create_server((origins.PUBLIC, 0))).getsockname()[1]
    full = origins.enter_context(socket.create_server((origins.PUBLIC, 0), backlog=0))
    origins.enter_context(socket.create_connection(full.getsockname()))
    for url, content, phase, words in [
        ("http://none.site.test", None, Phase.LOOKUP, "Found no address"),
        ("http://silent.site.test", None, Phase.LOOKUP, "Timed out looking up"),
        (closed.url, None, Phase.CONNECT, "Could not connect"),
        (f"http://{www.name}:{full.getsockname()[1]}", None, Phase.CONNECT, "Timed out connecting"),
        (f"https://{www.name}:{mute}", None, Phase.TLS, "Timed out in the TLS handshake"),
        (f"http://{www.name}:{mute}", bytes(30_000_000), Phase.SEND, "Timed out sending"),
        (www.serve(9), None, Phase.RECEIVE, "Timed out receiving"),
        (www.serve(HANG_UP), None, Phase.RECEIVE, "without a reply"),
    ]:
        seconds = 0.5 if "Timed out" in words else 20
        with pytest.raises(httpx.TransportError, match=words) as caught:
            safe_fetch(url, content=content, **origins.settings(budget_seconds=seconds))
        assert phase_of(pickle.loads(pickle.dumps(caught.value))) is phase
        assert is_retryable(caught.value) and "Refused" not in str(caught.value)


def test_a_missing_intermediate_is_named(origins):
    site = authority().create_child_ca().issue_cert("www.site.test")
    site.cert_chain_pems[1:] = []
    with site.private_key_pem.tempfile() as key, site.cert_chain_pems[0].tempfile() as leaf:
        (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(leaf, key)
    with pytest.raises(httpx.ConnectError, match="leaves out an intermediate") as caught:
        safe_fetch(origins.start(context=context).url, **origins.settings())
    assert not is_retryable(caught.value)


def test_old_ciphers_are_named_and_a_context_allows_them(origins):
    old = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority().issue_cert("www.site.test", key_type=trustme.KeyType.RSA).configure_cert(old)
    old.maximum_version = ssl.TLSVersion.TLSv1_2
    old.set_ciphers("AES128-SHA")
    www = origins.start(context=old)
    with pytest.raises(httpx.ConnectError, match=r"old ciphers.*SSLContext"):
        safe_fetch(www.url, **origins.settings())
    origins.verify.set_ciphers("DEFAULT")
    assert safe_fetch(www.url, **origins.settings()).content == BODY


def test_a_server_with_only_http2_is_named(origins):
    def alert(peer):
        peer.recv(9999)
        peer.sendall(b"\x15\x03\x03\x00\x02\x02\x78")

    settings_frame = b"\0\0\x06\x04\0\0\0\0\0\0\x03\0\0\0\x64"
    for url in (serve_once(origins, alert), origins.start(tls=True).serve(settings_frame)):
        with pytest.raises(httpx.TransportError, match="only HTTP/2") as caught:
            safe_fetch(url, **origins.settings())
        assert not is_retryable(caught.value)


@pytest.mark.parametrize("setting", ["verify", "cert"])
def test_the_origins_tls_settings_are_not_the_proxys(
    fetch, origins, setting, ca_file, tmp_path, monkeypatch
):
    asking = server_context()
    asking.verify_mode = ssl.CERT_OPTIONAL
    authority().configure_trust(asking)
    proxy = origins.internal(context=asking)
    proxy.default = [head(status=403)]
    options = {"proxy": proxy.url.replace("//", "//me:pw@"), "verify": False}
    if setting == "cert":
        monkeypatch.setenv("SSL_CERT_FILE", str(ca_file))
        certificate().private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "mine.pem")
        options["cert"] = str(pem)
    with pytest.raises(fetch.family.TransportError, match=r"403|TLS with the proxy failed"):
        fetch(origins.start(tls=True).url, **options)
    assert [seen.client_certificate for seen in proxy.requests] == [None] * (setting == "cert")


@contextmanager
def traced():
    """Gives the bytes that are still held, without the collector's help."""
    gc.disable()
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()


LARGE = bytes(3_000_000)
FAILING = {
    "over budget": [reply(gzip.compress(LARGE * 2), GZIP)],
    "cut": [reply(LARGE)[:-1], HANG_UP],
    "damaged": [reply(gzip.compress(LARGE)[:-8] + bytes(8), GZIP)],
}


@pytest.mark.parametrize("name", FAILING)
def test_a_kept_error_holds_no_body(fetch, origins, name):
    url, kept = origins.start().serve(*FAILING[name]), []
    with traced() as held:
        for _ in range(6):
            with pytest.raises(fetch.family.RequestError) as caught:
                fetch(url, budget_bytes=4_000_000)
            kept.append((caught.value, held()))
    assert kept[-1][1] - kept[0][1] < len(LARGE) / 2


@pytest.mark.parametrize("name", FAILING)
def test_a_batch_of_failures_stays_flat(origins, name):
    urls, settings = [origins.start().serve(*FAILING[name])] * 20, origins.settings()

    async def collect():
        async with AsyncFetcher(**settings, budget_bytes=4_000_000) as fetcher:
            return [result.error async for result in fetcher.fetch_all(urls, concurrency=2)]

    with traced() as held:
        errors = asyncio.run(collect())
        assert all(errors) and held() < len(LARGE)


def test_bad_options_are_raised_before_a_batch_is_iterated():
    for fetcher in (Fetcher(), AsyncFetcher()):
        for bad in ({"timeout": 1}, {"concurrency": 0}, {"json": object()}, {"content": iter([])}):
            with pytest.raises((TypeError, ValueError)):
                fetcher.fetch_all([], **bad)


@pytest.mark.unix
def test_dead_addresses_hold_few_sockets_and_a_live_one_is_still_reached(origins):
    www, counts = origins.start(), []
    dead = [f"127.0.1.{number}" for number in range(1, 7)]
    for address in dead:  # a listener with a full backlog drops SYNs
        origins.enter_context(socket.create_server((address, www.port), backlog=0))
        origins.enter_context(socket.create_connection((address, www.port)))
    origins.dns[www.name] = [*dead, www.address]

    async def main():
        policy = origins.policy(allow_networks=["127.0.0.0/8"])
        fetching = asyncio.create_task(
            AsyncFetcher(**origins.settings(policy=policy)).fetch(www.url)
        )
        while not www.accepted:
            with open("/proc/net/tcp") as table:
                counts.append(table.read().count(f":{www.port:04X} 02 "))  # SYN_SENT
            await asyncio.sleep(0.02)
        return await fetching

    assert asyncio.run(main()).content == BODY
    assert max(counts) == MAX_SOCKETS


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:coroutine .* never awaited")
def test_an_interrupt_at_any_line_leaks_no_slot(origins):
    www = origins.start()
    url = f"http://{www.address}:{www.port}/"
    fetcher = Fetcher(**origins.settings(limits=httpx.Limits(max_connections=1), budget_seconds=5))

    def interrupt_at(count):
        def trace(frame, event, _argument):
            nonlocal count
            # Python delivers signals at calls, and never between a lock and its `with` block.
            if event == "call" and "safefetch" in frame.f_code.co_filename:
                count -= 1
                if count == 0:
                    raise KeyboardInterrupt

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            fetcher.fetch(url)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(previous)
        return False

    count = 1
    while interrupt_at(count):
        assert fetcher.fetch(url).content == BODY
        count += 1
    assert count > 30


@pytest.mark.unix
def test_a_signal_handlers_timeout_is_not_taken_for_the_networks(origins):
    def time_is_up(*_):
        raise TimeoutError("the task's own limit")

    url = origins.start().serve(lambda _: os.kill(os.getpid(), signal.SIGUSR1) or 9)
    previous = signal.signal(signal.SIGUSR1, time_is_up)
    try:
        with pytest.raises(TimeoutError, match="own limit"):
            safe_fetch(url, **origins.settings(budget_seconds=3))
    finally:
        signal.signal(signal.SIGUSR1, previous)


FIRST_FETCH = """if True:
    import asyncio, os, resource, sys, httpx
    from safefetch import Policy, safe_fetch, safe_fetch_async
    loop, policy = asyncio.new_event_loop(), Policy(allow_networks=["127.0.0.1"])
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 99))
    try:
        if sys.argv[2] == "async":
            loop.run_until_complete(safe_fetch_async(sys.argv[1], policy=policy))
        safe_fetch(sys.argv[1], policy=policy)
    except httpx.ConnectError as error:
        print(error)
"""


@pytest.mark.parametrize("mode", ["blocking", "async"])
@pytest.mark.unix
def test_a_first_fetch_with_no_descriptors_says_so(origins, mode):
    url = f"http://127.0.0.1:{origins.start().port}"
    said = subprocess.check_output([sys.executable, "-c", FIRST_FETCH, url, mode], text=True)
    assert "Too many open files" in said
