"""A proxy on a thread of its own, and clients that speak to it over plain sockets."""

import asyncio
import base64
import contextlib
import http.client
import io
import socket
import struct
import threading
import time
from typing import NamedTuple

from safefetch.proxy import Limits, Proxy
from safefetch.proxy.decision_log import FIELDS
from safefetch.rules.proxy_status import ProxyStatus


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def credentials(name, secret):
    return "Proxy-Authorization: Basic " + base64.b64encode(f"{name}:{secret}".encode()).decode()


def request(target, *headers, method="GET", version="1.1"):
    return "\r\n".join([f"{method} {target} HTTP/{version}", *headers, "", ""]).encode()


def read_all(sock):
    return b"".join(iter(lambda: sock.recv(1 << 20), b""))


def read_exactly(sock, size):
    data = bytearray()
    while len(data) < size and (piece := sock.recv(size - len(data))):
        data += piece
    return bytes(data)


def reset(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


def is_cut(sock):
    try:
        return sock.recv(1) == b""
    except ConnectionError:
        return True


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def proxy_status(self):
        return ProxyStatus.find([(k.encode(), v.encode()) for k, v in self.headers.items()])

    @property
    def fault(self):
        return self.status, self.proxy_status.reason or self.proxy_status.error


class Caller(socket.socket):
    def makefile(self, mode):
        return io.BufferedReader(super().makefile(mode, 0), 1)  # it takes no byte of the next reply

    def reply(self, method="GET"):
        response = http.client.HTTPResponse(self, method=method)
        with contextlib.closing(response):
            response.begin()
            if method == "CONNECT" and response.status == 200:
                return Reply(200, response.headers, b"")
            return Reply(response.status, response.headers, response.read())

    def ask(self, target, *headers, method="GET", body=b"", version="1.1"):
        self.sendall(request(target, *headers, method=method, version=version) + body)
        return self.reply(method)


class Endpoint:
    """A proxy's port, as its clients see it."""

    def __init__(self, port, cleanup, host="127.0.0.1"):
        self.host, self.port, self.url, self.cleanup = host, port, f"http://{host}:{port}", cleanup

    def connect(self):
        sock = self.cleanup.enter_context(Caller())
        sock.settimeout(20)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.connect((self.host, self.port))
        return sock

    def ask(self, *args, **options):
        with self.connect() as sock:
            return sock.ask(*args, **options)

    def tunnel(self, server, *headers):
        sock = self.connect()
        assert sock.ask(f"{server.name}:{server.port}", *headers, method="CONNECT").status == 200
        return sock


class Running(Endpoint):
    def __init__(self, policy, resolver, new_loop, cleanup, on_decision=None, **limits):
        self.decisions, self.log = [], []
        self.proxy = Proxy(
            policy,
            resolver,
            on_decision or self.decisions.append,
            Limits(**limits),
            log=lambda entry: self.log.append(dict(zip(FIELDS, entry, strict=True))),
        )
        listener = socket.create_server(("127.0.0.1", 0))
        super().__init__(listener.getsockname()[1], cleanup)
        self.loop, self.loop_errors = new_loop(), []
        self.loop.set_exception_handler(lambda _, context: self.loop_errors.append(context))
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()
        cleanup.callback(self.stop)
        self.submit(self.proxy.start(listener)).result()

    def submit(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def call(self, function, *args):
        async def on_loop():
            return function(*args)

        return self.submit(on_loop()).result()

    def reload(self, *args):
        self.call(self.proxy.reload, *args)

    @property
    def connections(self):
        return self.call(self.proxy.metrics)["safefetch_proxy_connections"]

    def stop(self):
        self.submit(self.proxy.aclose()).result(20)
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()
        assert not self.loop_errors


class RawServer:
    """A listener whose connections the test drives by hand."""

    def __init__(self, origins, label="raw", port=0):
        self.listener = origins.enter_context(socket.create_server((origins.PUBLIC, port)))
        self.listener.settimeout(20)
        self.name, self.port = f"{label}.site.test", self.listener.getsockname()[1]
        self.url, self.origins = f"http://{self.name}:{self.port}", origins
        origins.dns[self.name] = [origins.PUBLIC]

    def accept(self):
        sock = self.origins.enter_context(self.listener.accept()[0])
        sock.settimeout(20)
        return sock

    def accept_request(self):
        sock, head = self.accept(), b""
        while not head.endswith(b"\r\n\r\n"):
            head += sock.recv(1) or b"\r\n\r\n"
        return sock


def fill(sock, limit=200_000_000):
    """Send until nothing more is taken, and return how much was."""
    sock.settimeout(0.3)
    sent, block = 0, bytes(1 << 20)
    with contextlib.suppress(TimeoutError):
        while sent < limit:
            sent += sock.send(block)
    sock.settimeout(20)
    return sent
