"""What the client benchmarks share: nginx with TLS on loopback, its names, and the stopwatch."""

import contextlib
import gzip
import multiprocessing
import os
import random
import shutil
import socket
import ssl
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import certifi
import trustme

DOMAIN = "bench.test"
CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log error.log;
worker_rlimit_nofile 8192;
events {{ worker_connections 4096; }}
http {{
  access_log off; keepalive_requests 10000000; default_type text/plain;
  client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
  uwsgi_temp_path tmp; scgi_temp_path tmp;
  server {{
    listen 127.0.0.1:{port} ssl backlog=4096;
    ssl_certificate cert.pem; ssl_certificate_key cert.pem; ssl_protocols TLSv1.3;
    root www;
    # With its own eight, that makes 16 headers.
    add_header Cache-Control "public, max-age=3600";
    add_header Vary Accept-Encoding;
    add_header Strict-Transport-Security "max-age=31536000; includeSubDomains";
    add_header X-Content-Type-Options nosniff;
    add_header X-Frame-Options SAMEORIGIN;
    add_header Referrer-Policy strict-origin-when-cross-origin;
    add_header Content-Security-Policy "default-src 'self'; img-src *";
    add_header X-Request-Id $request_id;
    location /gzip {{ gzip_static always; }}
  }}
}}
"""


class Site(NamedTuple):
    port: int
    root: Path

    def url(self, path, label="www"):
        return f"https://{label}.{DOMAIN}:{self.port}/{path}"

    def add(self, path, size):
        """Publish a page of text, and return its URL."""
        block = random.Random(0).randbytes(50_000).hex().encode()
        is_gzip = path.startswith("gzip")
        with (gzip.open if is_gzip else open)(self.root / (path + ".gz" * is_gzip), "wb") as file:
            for offset in range(0, size, len(block)):
                file.write(block[: size - offset])
        return self.url(path)


@contextlib.contextmanager
def chunked_page(chunks):
    """The URL of a body in 100-byte chunks, over plain HTTP. nginx would merge them."""
    body = b"64\r\n%s\r\n" % bytes(100) * chunks + b"0\r\n\r\n"

    def serve():
        while True:
            with listener.accept()[0] as client:
                client.recv(65536)
                client.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n")
                client.sendall(b"Connection: close\r\n\r\n" + body)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (server := multiprocessing.get_context("fork").Process(target=serve, daemon=True)).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        server.kill()


def trust():
    """A full-size trust store, with the benchmark's authority added."""
    return ssl.create_default_context(cafile=os.environ["SSL_CERT_FILE"])


@contextlib.contextmanager
def names_on_loopback():
    """Every client pays for a real getaddrinfo call, and none can look up any other name."""
    real = socket.getaddrinfo

    def getaddrinfo(host, *args, **kwargs):
        name = host.decode() if isinstance(host, bytes) else host
        if name != "127.0.0.1" and not name.endswith(DOMAIN):
            raise socket.gaierror(socket.EAI_NONAME, "not one of the benchmark's names")
        return real("127.0.0.1", *args, **kwargs)

    socket.getaddrinfo = getaddrinfo
    try:
        yield
    finally:
        socket.getaddrinfo = real


@contextlib.contextmanager
def nginx():
    program = shutil.which("nginx", path=os.environ["PATH"] + ":/usr/sbin")
    if program is None:
        raise SystemExit("the benchmark needs nginx")
    with tempfile.TemporaryDirectory() as name, names_on_loopback():
        folder, authority = Path(name), trustme.CA()
        (folder / "www").mkdir()
        authority.issue_cert(f"*.{DOMAIN}").private_key_and_cert_chain_pem.write_to_path(
            folder / "cert.pem"
        )
        roots = Path(certifi.where()).read_bytes() + authority.cert_pem.bytes()
        (folder / "roots.pem").write_bytes(roots)
        for variable in [name for name in os.environ if name.lower().endswith("_proxy")]:
            del os.environ[variable]
        os.environ["SSL_CERT_FILE"] = str(folder / "roots.pem")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        (folder / "nginx.conf").write_text(CONFIG.format(port=port))
        server = subprocess.Popen([program, "-p", name, "-c", "nginx.conf", "-e", "error.log"])
        try:
            for _ in range(100):
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            yield Site(port, folder / "www")
        finally:
            server.kill()
            server.wait()


class Cost(NamedTuple):
    """Seconds for each unit of work. CPU is this process's, all threads together."""

    cpu: float
    wall: float


def timed(work):
    """`work` returns how many units it did."""
    cpu, wall = time.process_time(), time.perf_counter()
    units = work()
    return Cost((time.process_time() - cpu) / units, (time.perf_counter() - wall) / units)


def interleaved(contenders, rounds):
    """The median cost of each contender, after a warm-up, taking turns in every round."""
    return medians([[timed(work) for work in contenders] for _ in range(rounds + 1)][1:])


def beside(contenders, rounds):
    """The first one's median cost, and for each other one its own and its CPU over the first's.

    That ratio is taken within each round, since costs move with what else the machine is doing.
    """
    timings = [[timed(work) for work in contenders] for _ in range(rounds + 1)][1:]
    ratios = [
        statistics.median(each[index].cpu / each[0].cpu for each in timings)
        for index in range(1, len(contenders))
    ]
    first, *others = medians(timings)
    return first, list(zip(others, ratios, strict=True))


def medians(rounds):
    return [
        Cost(*map(statistics.median, zip(*column, strict=True)))
        for column in zip(*rounds, strict=True)
    ]


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_head(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
