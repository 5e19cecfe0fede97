"""Back-pressure, half-close and closing, on every kind of event loop."""

import http.client
import os
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.proxy.rig import eventually, fill, is_cut, read_all, read_exactly, request, reset
from tests.support.origin import BODY, CHUNKED, HANG_UP, chunk, head, reply

KERNEL_BUFFERS = 100_000_000  # far above what four sockets hold, and half of what `fill` offers


@pytest.fixture
def new_loop(each_loop):
    return each_loop


def send_and_end(sock, data):
    sock.sendall(data)
    sock.shutdown(socket.SHUT_WR)


def test_tunnels_keep_their_bytes_apart_and_in_order(proxy, raw):
    ends = [end for _ in range(3) for end in (proxy.tunnel(raw), raw.accept())]
    sent = [random.Random(seed).randbytes(8_000_000) for seed in range(len(ends))]
    with ThreadPoolExecutor(2 * len(ends)) as pool:
        pool.map(send_and_end, ends, sent)
        received = list(pool.map(read_all, ends))
    assert all(received[number] == sent[number ^ 1] for number in range(len(ends)))
    eventually(lambda: proxy.connections == 0)


@pytest.mark.parametrize("direction", [1, -1])
def test_a_tunnel_holds_a_fast_sender_back_and_passes_a_half_close(proxy, raw, direction):
    sender, receiver = [proxy.tunnel(raw), raw.accept()][::direction]
    size = fill(sender)
    assert size < KERNEL_BUFFERS
    sender.shutdown(socket.SHUT_WR)
    assert len(read_all(receiver)) == size
    size = fill(receiver)
    receiver.close()
    assert len(read_all(sender)) == size
    eventually(lambda: proxy.connections == 0)


def test_a_request_holds_a_fast_sender_back_in_both_directions(proxy, raw):
    sock = proxy.connect()
    sock.sendall(request(raw.url, f"Content-Length: {10**9}", method="PUT"))
    server = raw.accept_request()
    size = fill(sock)
    assert size < KERNEL_BUFFERS
    assert len(read_exactly(server, size)) == size
    server.sendall(head())
    size = fill(server)
    assert size < KERNEL_BUFFERS
    server.close()
    assert len(sock.reply().body) == size


def test_a_client_that_pipelines_and_never_reads_is_held_back(proxy, site):
    sock = proxy.connect()
    sock.sendall(request(site.serve(reply(bytes(1_000_000)))) * 200)
    assert fill(sock) < KERNEL_BUFFERS
    assert len(site.requests) < 100
    assert all(len(sock.reply().body) == 1_000_000 for _ in range(30))


def test_large_bodies_arrive_whole(proxy, site):
    body = random.Random(0).randbytes(5_000_000)
    url, sock = site.serve(lambda seen: reply(seen.body)), proxy.connect()
    assert sock.ask(url, f"Content-Length: {len(body)}", method="PUT", body=body).body == body
    assert sock.ask(url, CHUNKED, method="PUT", body=chunk(body) + chunk(b"")).body == body


@pytest.mark.parametrize("surplus", [-1, 1_000_000])
def test_a_spliced_body_ends_where_its_length_says(proxy, site, surplus):
    body, sock = random.Random(0).randbytes(6_000_000), proxy.connect()
    url = site.serve(head("Content-Length: 5000000") + body[: 5_000_000 + surplus], HANG_UP)
    if surplus < 0:
        with pytest.raises(http.client.IncompleteRead):
            sock.ask(url)
    else:
        assert sock.ask(url).body == body[:5_000_000]
        assert sock.ask(site.url).body == BODY


def test_tiny_chunks_arrive_whole(proxy, site):
    body = chunk(b"a") * 50_000 + chunk(b"")
    url = site.serve(head(CHUNKED) + body)
    assert proxy.ask(url, CHUNKED, method="PUT", body=body).body == b"a" * 50_000
    assert site.requests[0].body == b"a" * 50_000


def test_bytes_sent_with_the_connect_are_passed_on(proxy, site, raw):
    sock = proxy.connect()
    connect = request(f"{raw.name}:{raw.port}", method="CONNECT")
    send_and_end(sock, request(site.url) + connect + b"\r\nearly")
    assert sock.reply().body == BODY
    assert sock.reply("CONNECT").status == 200
    assert read_all(raw.accept()) == b"\r\nearly"


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("is_busy", [False, True])
def test_a_reset_on_one_side_frees_the_other(proxy, raw, direction, is_busy):
    leaver, other = [proxy.tunnel(raw), raw.accept()][::direction]
    if is_busy:
        fill(other)
    reset(leaver)
    assert is_cut(other)
    other.close()
    eventually(lambda: proxy.connections == 0)


def test_no_descriptor_outlives_the_proxy(start, raw):
    def descriptors():
        return len(os.listdir("/dev/fd"))

    proxy = start()
    ends = [proxy.tunnel(raw), raw.accept(), proxy.connect()]
    fill(ends[1])
    eventually(lambda: proxy.connections == 2)
    before = descriptors()
    proxy.submit(proxy.proxy.aclose()).result()
    assert descriptors() <= before - 4
    assert is_cut(ends[2])
    with pytest.raises(ConnectionResetError):  # what it has read is not the whole
        read_all(ends[0])
    with pytest.raises(ConnectionRefusedError):
        proxy.connect()


def test_a_slow_connect_waits_without_stalling_others(start, origins, site):
    with socket.create_server((origins.PUBLIC, 0), backlog=0) as full:
        port = full.getsockname()[1]
        origins.enter_context(socket.create_connection(full.getsockname()))  # SYNs now go unheard
        proxy = start(resolver=None, connect_seconds=0.3)
        for _ in range(2):  # the second time, the address is known and no task is made
            answer = proxy.ask(f"127.0.0.1:{port}", method="CONNECT")
            assert answer.fault == (504, "connection_timeout")
        proxy = start(resolver=None)
        socks = [proxy.connect() for _ in range(3)]
        for sock in socks:
            sock.sendall(request(f"127.0.0.1:{port}", method="CONNECT"))
            assert proxy.ask(f"http://127.0.0.1:{site.port}").body == BODY
        reset(socks[0])
        reset(socks[1])
        eventually(lambda: proxy.connections == 1)
        full.listen(5)
        assert socks[2].reply("CONNECT").status == 200


def test_a_reader_that_stalls_at_full_speed_leaves_little_in_memory(proxy, raw):
    client, server = proxy.tunnel(raw), raw.accept()
    with ThreadPoolExecutor() as pool:
        for _ in range(3):  # each round lets the kernel's buffers, and so the splices, grow
            reading = pool.submit(read_exactly, client, 20_000_000)
            server.sendall(bytes(20_000_000))
            reading.result()
    fill(server)
    [connection] = proxy.proxy._shared.slots.clients
    assert len(connection.client.backlog) <= 256 * 1024
