"""Scripted HTTP and HTTPS servers on loopback that record what they see."""

import contextlib
import functools
import itertools
import select
import socket
import ssl
import threading
from dataclasses import dataclass
from typing import NamedTuple

import h11
import trustme

from safefetch import Policy

BODY = b"hello\n"
CHUNKED = "Transfer-Encoding: chunked"
CLOSE = "Connection: close"
GZIP = "Content-Encoding: gzip"
HANG_UP = object()


class Repeat(NamedTuple):
    """Send `data` every `pause` seconds until the client or the test is done."""

    data: bytes
    pause: float = 0.0


@dataclass
class Seen:
    method: str
    target: str
    headers: dict  # by lower-case name
    raw_headers: list
    body: bytes
    sni: str | None
    connection: int
    client_certificate: dict | None


def head(*headers, status=200):
    return "\r\n".join([f"HTTP/1.1 {status} Test", *headers, "", ""]).encode()


def reply(body=BODY, *headers, status=200):
    return head(f"Content-Length: {len(body)}", *headers, status=status) + body


def redirect(location, *headers, status=302):
    return reply(b"", f"Location: {location}", *headers, status=status)


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


@functools.cache
def authority():
    return trustme.CA()


@functools.cache
def certificate():
    return authority().issue_cert("*.site.test", "localhost", "127.0.0.1", "::1")


def client_context():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority().configure_trust(context)
    return context


def server_context():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate().configure_cert(context)
    context.sni_callback = lambda connection, name, _: setattr(connection, "sni", name)
    return context


class Origin:
    """One server. A script's steps are bytes, a pause, a `Repeat`, `HANG_UP`, or a function
    from the `Seen` request to one of those. A path with no script answers `BODY`."""

    def __init__(self, name, address, port, context):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self.listener = socket.create_server((address, port), family=family, backlog=1024)
        self.name, self.address, self.context = name, address, context
        self.port = self.listener.getsockname()[1]
        self.url = f"{'https' if context else 'http'}://{name}:{self.port}"
        self.requests, self.scripts, self.open = [], {}, set()
        self.default = [reply()]
        self.accepted = 0
        self.paths = itertools.count()
        self.stopped = threading.Event()
        threading.Thread(target=self.accept, daemon=True).start()

    def serve(self, *steps, path=None):
        """Play `steps` for a path, whatever its query, and return its URL."""
        path = path or f"/page{next(self.paths)}"
        self.scripts[path] = steps
        return self.url + path

    @property
    def connections(self):
        self.stopped.wait(0.02)  # a connection that was just made may not be accepted yet
        return self.accepted

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self.listener.accept()
                self.accepted += 1
                arguments = (connection, self.accepted)
                threading.Thread(target=self.handle, args=arguments, daemon=True).start()

    def handle(self, connection, number):
        with contextlib.suppress(OSError, h11.ProtocolError), contextlib.ExitStack() as stack:
            stack.enter_context(connection)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.settimeout(30)
            if self.context:
                connection = self.context.wrap_socket(connection, server_side=True)
                stack.enter_context(connection)
            self.open.add(connection)
            stack.callback(self.open.discard, connection)
            while (seen := self.read(connection, number)) and self.play(connection, seen):
                pass

    def read(self, connection, number):
        parser, body = h11.Connection(h11.SERVER), bytearray()
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                parser.receive_data(connection.recv(65536))
            elif isinstance(event, h11.Request):
                request = event
            elif isinstance(event, h11.Data):
                body += event.data
            else:
                return None
        seen = Seen(
            request.method.decode(),
            request.target.decode(),
            {name.decode(): value.decode("latin-1") for name, value in request.headers},
            request.headers.raw_items(),
            bytes(body),
            getattr(connection, "sni", None),
            number,
            connection.getpeercert() if self.context else None,
        )
        self.requests.append(seen)
        return seen

    def play(self, connection, seen):
        keep_alive = True
        for step in self.scripts.get(seen.target.partition("?")[0], self.default):
            step = step(seen) if callable(step) else step
            if step is HANG_UP:
                return False
            if isinstance(step, bytes):
                connection.sendall(step)
                keep_alive &= CLOSE.encode() not in step[:2000]
            elif isinstance(step, Repeat):
                for _ in range(100_000):
                    connection.sendall(step.data)
                    if self.stopped.wait(step.pause):
                        break
                return False
            elif self.stopped.wait(step):
                return False
        return keep_alive

    def tunnel_to(self, origin):
        """A script that answers CONNECT as a proxy would, for one client at a time."""

        def relay(_seen):
            (client,) = self.open
            with socket.create_connection((origin.address, origin.port)) as far:
                while ready := select.select([client, far], [], [], 5)[0]:
                    if not (data := ready[0].recv(65536)):
                        break
                    (far if ready[0] is client else client).sendall(data)
            return HANG_UP

        return [head(), relay]

    def hang_up(self):
        """Close every open connection, as a server's keep-alive timeout does."""
        for connection in list(self.open):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def stop(self):
        self.stopped.set()
        with contextlib.suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
        self.hang_up()


class Origins(contextlib.ExitStack):
    """Starts servers and plays their DNS.

    The test policy opens `PUBLIC` alone, so it stands for the internet and the rest of
    loopback for an internal network.
    """

    PUBLIC = "127.0.0.1"
    INTERNAL = "127.0.0.2"

    def __init__(self):
        super().__init__()
        self.dns, self.lookups = {}, []
        self.verify = client_context()

    def start(self, label="www", *, tls=False, address=PUBLIC, port=0, context=None):
        context = context or (server_context() if tls else None)
        origin = Origin(f"{label}.site.test", address, port, context)
        self.callback(origin.stop)
        self.dns[origin.name] = [address]
        return origin

    def internal(self, label="internal", **options):
        return self.start(label, address=self.INTERNAL, **options)

    def resolve(self, host):
        self.lookups.append(host)
        answer = self.dns.get(host, [])
        return answer() if callable(answer) else answer

    def policy(self, **fields):
        return Policy(**{"allow_networks": [self.PUBLIC], **fields})

    def settings(self, **more):
        """Keyword arguments for any interface, to reach these servers."""
        return {"policy": self.policy(), "resolver": self.resolve, "verify": self.verify, **more}
