"""The egress proxy beside squid, per CPU-second of the proxy, and its memory under load.

Both enforce a host allowlist, log each request to a file, and look names up in a hosts file.
Needs Linux, nginx, squid, and `unshare` to give the proxy that hosts file.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import resource
import shutil
import socket
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import trustme
import uvloop

from benchmarks.rig import DOMAIN, print_head, print_row

NAMES = [f"site{number}.{DOMAIN}" for number in range(64)]
CLIENTS = 32
GIGABYTE = 10**9
NGINX = """
daemon off; master_process off; pid nginx.pid; worker_rlimit_nofile 16384;
events {{ worker_connections 8192; }}
http {{
  access_log off; sendfile on; keepalive_requests 10000000; client_header_timeout 300;
  client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
  uwsgi_temp_path tmp; scgi_temp_path tmp;
  server {{
    listen {address}:{plain} backlog=4096; listen {address}:{tls} ssl backlog=4096;
    ssl_certificate cert.pem; ssl_certificate_key cert.pem; ssl_protocols TLSv1.3; root .;
  }}
}}
"""
SQUID = """
http_port 127.0.0.1:{port}
hosts_file {folder}/hosts
dns_nameservers 127.0.0.1
acl named dstdomain -n .{domain}
acl internal dst 10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 169.254.0.0/16 fc00::/7
http_access deny !named
http_access deny internal
http_access allow all
cache deny all
access_log stdio:{folder}/squid.log
cache_log {folder}/cache.log
pid_filename none
netdb_filename none
pinger_enable off
visible_hostname localhost
shutdown_lifetime 0 seconds
"""
HEADERS = "User-Agent: bench/1.0\r\nAccept: */*\r\nAccept-Encoding: gzip, deflate\r\n"
VARYING_HEADERS = HEADERS + "".join(f"X-Field-{n}: {{0:040}}\r\n" for n in range(12))


class Server(NamedTuple):
    pid: int
    port: int

    def cpu_seconds(self):
        return time.clock_gettime((~self.pid << 3) | 2)  # the clock of clock_getcpuclockid(3)

    def megabytes(self):
        pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
        return pages * resource.getpagesize() / 1e6


class Ports(NamedTuple):
    plain: int
    tls: int
    replay: int


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(command, port, output, address="127.0.0.1"):
    program = shutil.which(command[0], path=os.environ["PATH"] + ":/usr/sbin")
    if program is None:
        raise SystemExit(f"the benchmark needs {command[0]}")
    with open(output, "wb") as file:
        process = subprocess.Popen([program, *command[1:]], stdout=file, stderr=file)
    try:
        for _ in range(200):
            with contextlib.suppress(OSError), socket.create_connection((address, port)):
                break
            time.sleep(0.05)
        else:
            raise SystemExit(f"{command[0]} did not start: {output.read_text()}")
        yield Server(process.pid, port)
    finally:
        process.terminate()
        process.wait()


def origin(folder, ports, address="127.0.0.1", prefix=()):
    certificate = trustme.CA().issue_cert(f"*.{DOMAIN}")
    certificate.private_key_and_cert_chain_pem.write_to_path(folder / "cert.pem")
    (folder / "hosts").write_text("".join(f"{address} {name}\n" for name in NAMES))
    for name, size in (("small", 1000), ("medium", 100_000), ("large", 50_000_000)):
        (folder / name).write_bytes(b"x" * (size - 1) + b"$")
    with open(folder / "huge", "wb") as file:
        file.truncate(GIGABYTE)
    (folder / "nginx.conf").write_text(NGINX.format(address=address, **ports._asdict()))
    command = [*prefix, "nginx", "-p", str(folder), "-c", "nginx.conf", "-e", "error.log"]
    return running(command, ports.plain, folder / "nginx.out", address)


def replaying_origin(folder, ports, address, prefix):
    code = f"import benchmarks.proxy as b; b.replay_hello({address!r}, {ports.tls}, {ports.replay})"
    command = [*prefix, sys.executable, "-c", code]
    return running(command, ports.replay, folder / "replay.out", address)


def replay_hello(address, tls_port, port):
    """Answer with one flight recorded from nginx, which signs too slowly to keep a proxy busy."""
    with socket.create_connection((address, tls_port)) as sock:
        sock.sendall(hello(NAMES[0])[0])
        flight = sock.recv(65536)

    class Replay(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport

        def data_received(self, _):
            self.transport.write(flight)

    async def serve():
        server = await asyncio.get_running_loop().create_server(Replay, address, port, backlog=4096)
        await server.serve_forever()

    uvloop.run(serve())


def squid(folder):
    port = free_port()
    (folder / "squid.conf").write_text(SQUID.format(port=port, folder=folder, domain=DOMAIN))
    return running(["squid", "-N", "-f", str(folder / "squid.conf")], port, folder / "squid.out")


def safefetch(folder, ports):
    port = free_port()
    command = ["unshare", "-rm", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"']
    command += [str(folder / "hosts"), sys.executable, "-m", "safefetch", "proxy"]
    command += [f"--listen={port}", "--drain-seconds=0", "--allow-network=127.0.0.1"]
    command += [f"--allow-host=*.{DOMAIN}", f"--allow-host=*.{DOMAIN}:{ports.plain}"]
    return running(command, port, folder / "safefetch.log")


class Script(asyncio.Protocol):
    """Plays steps of (what to send, how the answer starts, how it ends), and counts them."""

    def __init__(self, steps):
        self.steps, self.finished = iter(steps), asyncio.get_running_loop().create_future()
        self.played = 0

    def connection_made(self, transport):
        self.transport = transport
        self.play()

    def play(self):
        if step := next(self.steps, None):
            request, self.start, self.end = step
            self.transport.write(request)
        else:
            self.finished.set_result(self.played)

    def data_received(self, data):
        if self.finished.done():
            return
        if not data.startswith(self.start):
            self.finished.set_exception(RuntimeError(f"unexpected answer: {data[:300]}"))
        elif data.endswith(self.end):
            self.played += 1
            self.play()
        else:
            self.start = b""

    def connection_lost(self, error):
        if not self.finished.done():
            self.finished.set_exception(RuntimeError("the proxy hung up"))


async def play(proxy, steps, keep=None):
    loop = asyncio.get_running_loop()
    transport, script = await loop.create_connection(lambda: Script(steps), "127.0.0.1", proxy.port)
    played = await script.finished
    transport.close() if keep is None else keep.append(transport)
    return played


def connect(name, port):
    request = f"CONNECT {name}:{port} HTTP/1.1\r\nHost: {name}:{port}\r\n\r\n"
    return request.encode(), b"HTTP/1.1 200", b"\r\n\r\n"


def get(name, port, path, whole=False, headers=HEADERS):
    target = f"http://{name}:{port}/{path}" if whole else f"/{path}"
    request = f"GET {target} HTTP/1.1\r\nHost: {name}:{port}\r\n{headers}\r\n"
    return request.encode(), b"HTTP/1.1 200", b"$"


def hello(name):
    outgoing, context = ssl.MemoryBIO(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read(), b"\x16\x03", b""


def until(end, items):
    return itertools.takewhile(lambda _: time.monotonic() < end, items)


def workloads(ports):
    """Each is one client's loop: it runs until `end`, and returns the units that it did."""

    def connections(steps):
        scripts = [steps(name) for name in NAMES]

        async def client(proxy, name, end):
            each = itertools.cycle(scripts[NAMES.index(name) :] + scripts)
            return len([await play(proxy, script) for script in until(end, each)])

        return client

    def requests(path, headers=HEADERS):
        def client(proxy, name, end):
            steps = (
                get(name, ports.plain, f"{path}?{number}", True, headers.format(number))
                for number in itertools.count()
            )
            return play(proxy, until(end, steps))

        return client

    async def megabytes(proxy, name, end):
        downloads = until(end, itertools.repeat(get(name, ports.plain, "large")))
        return 50 * (
            await play(proxy, itertools.chain([connect(name, ports.plain)], downloads)) - 1
        )

    plain, tls, replay = ports
    return {
        "tunnel set-ups, with one 1 kB exchange": (
            CLIENTS,
            connections(lambda name: [connect(name, plain), get(name, plain, "small")]),
        ),
        "tunnel set-ups, with a recorded TLS hello each way": (
            CLIENTS,
            connections(lambda name: [connect(name, replay), hello(name)]),
        ),
        "tunnel set-ups, with nginx signing each TLS hello": (
            CLIENTS,
            connections(lambda name: [connect(name, tls), hello(name)]),
        ),
        "tunnelled MB": (4, megabytes),
        "plain requests, 1 kB": (CLIENTS, requests("small")),
        "plain requests, 1 kB, 16 headers that vary": (CLIENTS, requests("small", VARYING_HEADERS)),
        "plain requests, 100 kB": (CLIENTS, requests("medium")),
        "plain requests, 1 kB, a connection each": (
            CLIENTS,
            connections(lambda name: [get(name, plain, "small", True)]),
        ),
    }


async def rate(proxy, clients, client, seconds):
    before, end = proxy.cpu_seconds(), time.monotonic() + seconds
    units = await asyncio.gather(*(client(proxy, name, end) for name in NAMES[:clients]))
    await asyncio.sleep(0.1)  # closing and logging count too
    return sum(units) / (proxy.cpu_seconds() - before)


async def compare(ours, theirs, ports, args):
    print_head("Per CPU-second", "safefetch", "squid", "ratio")
    for title, load in workloads(ports).items():
        if args.only in title:
            rounds = [
                [await rate(proxy, *load, args.seconds) for proxy in (ours, theirs)]
                for _ in range(args.rounds + 1)
            ][1:]
            medians = [f"{statistics.median(column):,.0f}" for column in zip(*rounds, strict=True)]
            print_row(title, *medians, f"{statistics.median(a / b for a, b in rounds):.2f}x")


def slow_download(proxy, requests):
    """The proxy's peak growth while a gigabyte goes to a reader that stalls, then lags."""
    before = peak = proxy.megabytes()
    with socket.create_connection(("127.0.0.1", proxy.port), timeout=30) as sock:
        for request, *_ in requests:
            sock.sendall(request)
            received = len(sock.recv(4096))
        time.sleep(2)
        while received < GIGABYTE:
            peak = max(peak, proxy.megabytes())
            time.sleep(0.005)
            data = sock.recv(min(1_000_000, GIGABYTE - received), socket.MSG_WAITALL)
            assert data, "the download was cut short"
            received += len(data)
    return peak - before


async def memory(proxy, ports):
    print_head("Memory", "Result")
    name, plain = NAMES[0], ports.plain
    for title, requests in (
        ("tunnel", [connect(name, plain), get(name, plain, "huge")]),
        ("plain HTTP", [get(name, plain, "huge", True)]),
    ):
        print_row(f"1 GB to a slow reader, {title}", f"+{slow_download(proxy, requests):.1f} MB")
    before, idle = proxy.megabytes(), []
    for number in range(5000):
        await play(proxy, [connect(NAMES[number % len(NAMES)], plain)], keep=idle)
    grown = proxy.megabytes() - before
    served = await rate(proxy, *workloads(ports)["plain requests, 1 kB"], 3)
    still_open = sum(not transport.is_closing() for transport in idle)
    print_row("5,000 idle tunnels", f"+{grown:.1f} MB; {still_open:,} still open")
    print_row("plain requests per CPU-second beside them", f"{served:,.0f}")


def main(address="127.0.0.1", prefix=()):
    """`prefix` goes before nginx's command, to run it in another network namespace."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="rows with this text, or 'memory'")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1)
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    ports = Ports(free_port(), free_port(), free_port())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o1777)  # started by root, squid becomes another user
        with (
            origin(folder, ports, address, prefix),
            replaying_origin(folder, ports, address, prefix),
            safefetch(folder, ports) as ours,
        ):
            if args.only != "memory":
                with squid(folder) as theirs:
                    uvloop.run(compare(ours, theirs, ports, args))
            if args.only in "memory":
                uvloop.run(memory(ours, ports))


if __name__ == "__main__":
    main()
