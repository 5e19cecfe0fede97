"""Clients and servers that do anything in any order leave nothing behind, and break nothing."""

import contextlib
import random
import socket

import pytest

from tests.proxy.rig import eventually, request, reset
from tests.rules.hellos import client_hello
from tests.support.origin import BODY, CHUNKED, chunk, head, reply


@pytest.fixture
def new_loop(each_loop):
    return each_loop


def test_random_traffic(start, origins, site, raw, caplog):
    chance = random.Random(0)
    policies = [origins.policy(), origins.policy(allow_hosts=["*.site.test"])]
    proxy = start(max_connections=12, max_connection_bytes=600_000)
    common = [chunk(b"abc"), chunk(b""), b"abc", bytes(200_000)]
    from_clients = [
        *[request(raw.url), request(f"{raw.name}:{raw.port}", method="CONNECT")] * 4,
        request(raw.url, CHUNKED, method="PUT"),
        request(raw.url, "Content-Length: 200000", method="PUT"),
        request(raw.url, method="HEAD", version="1.0"),
        client_hello(raw.name),
        *common,
    ]
    from_servers = [*[reply()] * 4, head(), head(CHUNKED), head(status=100), *common]
    raw.listener.setblocking(False)
    peers = []
    for _ in range(1500):
        with contextlib.suppress(BlockingIOError):
            peers.append((raw.accept(), from_servers))
        if len(peers) < 10:
            peers.append((proxy.connect(), from_clients))
        sock, messages = peer = chance.choice(peers)
        sock.setblocking(False)
        action, message = chance.random(), chance.choice(messages)
        with contextlib.suppress(OSError):
            if action < 0.6:
                sock.send(message[: chance.choice([None] * 9 + [20])])
            elif action < 0.75:
                sock.recv(1 << 20)
            elif action < 0.8:
                sock.shutdown(socket.SHUT_WR)
            elif action < 0.82:
                proxy.reload(chance.choice(policies))
            else:
                peers.remove(peer)
                chance.choice([reset, socket.socket.close])(sock)
        proxy.call(int)  # a turn of its loop
    raw.listener.close()
    for sock, _ in peers:
        sock.close()
    eventually(lambda: proxy.connections == 0)
    assert proxy.ask(site.url).body == BODY
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
    assert {"allowed", "http_request_error", "connection_terminated"} <= {
        entry["reason"] for entry in proxy.log
    }
