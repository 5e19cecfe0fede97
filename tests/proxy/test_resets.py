"""A cut never looks like an end: a reset on one side reaches the other as a reset."""

import contextlib
import fcntl
import http.client
import os
import socket
import termios
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from safefetch.proxy import Access
from tests.proxy.rig import eventually, read_all, read_exactly, request, reset
from tests.support.origin import head, server_context


@pytest.fixture
def new_loop(each_loop):
    return each_loop


def send_then_reset(sock, data):
    sock.sendall(data)
    eventually(lambda: not any(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4))))
    reset(sock)


def read_until_reset(sock):
    size = 0
    with pytest.raises(ConnectionResetError):
        while data := sock.recv(1 << 20):
            size += len(data)
    return size


@pytest.mark.parametrize("direction", [1, -1], ids=["client", "server"])
@pytest.mark.parametrize("size", [0, 10, 8_000_000])  # the last is spliced
def test_a_reset_in_a_tunnel_follows_every_byte_before_it(proxy, raw, direction, size):
    leaver, other = [proxy.tunnel(raw), raw.accept()][::direction]
    with ThreadPoolExecutor() as pool:
        pool.submit(send_then_reset, leaver, bytes(size))
        assert read_until_reset(other) == size
    eventually(lambda: proxy.connections == 0)


def test_a_reset_waits_for_a_slow_reader(start, raw):
    proxy = start(header_seconds=0.5)
    client, server = proxy.tunnel(raw), raw.accept()
    send_then_reset(server, bytes(400_000))
    eventually(lambda: proxy.proxy.bytes_relayed > 400_000)
    assert read_until_reset(client) == 400_000


@pytest.mark.parametrize("limit", [{"idle_seconds": 0.5}, {"max_connection_seconds": 1}])
def test_a_tunnel_that_the_proxy_cuts_is_reset_on_both_sides(start, raw, limit):
    ends = [start(**limit).tunnel(raw), raw.accept()]
    for end in ends:
        end.sendall(b"half")
    assert [read_until_reset(end) for end in ends] == [4, 4]


@pytest.mark.parametrize("limit", [{"idle_seconds": 0.5}, {"max_connection_bytes": 200}])
def test_a_cut_before_the_first_byte_of_an_answer_is_no_empty_answer(start, raw, limit):
    client, server = start(**limit).tunnel(raw), raw.accept()
    client.sendall(b"ask")
    assert server.recv(3) == b"ask"
    if "max_connection_bytes" in limit:
        server.sendall(bytes(300))
    assert read_until_reset(client) == 0


@pytest.mark.parametrize("version", ["1.0", "1.1"])
@pytest.mark.parametrize("is_reset", [False, True])
@pytest.mark.parametrize("half_closes", [False, True])
def test_a_plain_reply_that_ends_with_its_connection(proxy, raw, version, is_reset, half_closes):
    sock = proxy.connect()
    sock.sendall(request(raw.url, version=version))
    if half_closes:
        sock.shutdown(socket.SHUT_WR)
    server = raw.accept_request()
    server.sendall(head() + b"half")
    sock.recv(1, socket.MSG_PEEK)
    reset(server) if is_reset else server.close()
    cut = pytest.raises((ConnectionResetError, http.client.IncompleteRead))
    with cut if is_reset else contextlib.nullcontext():
        assert sock.reply().body == b"half"


@pytest.mark.parametrize("ending", ["reset", "half a record", "close_notify"])
def test_through_an_https_upstream(start, origins, raw, ending):
    upstream = httpx.Proxy(f"https://127.0.0.1:{raw.port}", ssl_context=origins.verify)
    sock = start(Access(origins.policy(), proxy=upstream, proxy_resolves=True)).connect()
    sock.sendall(request("www.site.test:443", method="CONNECT"))
    with server_context().wrap_socket(raw.accept(), server_side=True) as parent:
        assert parent.recv(1000).startswith(b"CONNECT www.site.test:443 ")
        parent.sendall(head())
        assert sock.reply("CONNECT").status == 200
        parent.sendall(b"half")
        assert read_exactly(sock, 4) == b"half"
        if ending == "reset":
            reset(parent)
            assert read_until_reset(sock) == 0
        elif ending == "half a record":
            os.write(parent.fileno(), b"\x17\x03\x03\x01\x00abc")
            parent.shutdown(socket.SHUT_WR)
            assert read_until_reset(sock) == 0
        else:
            parent.setblocking(False)
            with contextlib.suppress(OSError):
                parent.unwrap()
            assert read_all(sock) == b""
