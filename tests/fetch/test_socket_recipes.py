"""The recipes of docs/sockets.md, against real servers."""

import contextlib
import glob
import os
import shutil
import socket
import subprocess
import tempfile
from email.message import EmailMessage
from pathlib import Path

import pytest

from tests.support.origin import authority, certificate, client_context, server_context
from tests.support.recipes import recipe
from tests.support.refusals import refused, wait_until

NAME = "service.site.test"


@pytest.fixture
def load(origins, monkeypatch, ca_file):
    """Loads a recipe. `NAME` leads to the allowed address once, and to an internal one after."""
    answers, system = iter([origins.PUBLIC]), socket.getaddrinfo

    def getaddrinfo(host, *args, **kwargs):
        is_ours = host in (NAME, NAME.encode())
        return system(next(answers, origins.INTERNAL) if is_ours else host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(socket, "getfqdn", lambda: "client.test")
    monkeypatch.setattr(socket, "gethostbyname", lambda _: "127.0.0.1")
    monkeypatch.setenv("SSL_CERT_FILE", str(ca_file))
    return lambda heading: recipe("sockets.md", heading, policy=origins.policy())


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def internal(origins, port):
    """What a second lookup of the name would reach."""
    yield (server := origins.internal(port=port))
    assert server.connections == 0


@contextlib.contextmanager
def running(command, is_ready, **options):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, **options) as server:
        try:
            wait_until(is_ready, 60)
            yield
        finally:
            server.terminate()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.anyio
@pytest.mark.parametrize("scheme", ["ws", "wss"])
async def test_websockets(load, port, internal, scheme):
    serve = pytest.importorskip("websockets.asyncio.server").serve
    open_websocket = load("WebSockets")["open_websocket"]

    async def echo(connection):
        await connection.send(await connection.recv())

    async with serve(echo, "127.0.0.1", port, ssl=server_context() if scheme == "wss" else None):
        async with await open_websocket(f"{scheme}://{NAME}:{port}/") as websocket:
            await websocket.send("hello")
            assert await websocket.recv() == "hello"
        with refused("private_address"):
            await open_websocket(f"{scheme}://{NAME}:{port}/")


@pytest.mark.anyio
async def test_websockets_follows_no_redirect(load, port, internal):
    serve = pytest.importorskip("websockets.asyncio.server").serve

    def redirect(connection, _request):
        response = connection.respond(302, "")
        response.headers["Location"] = f"ws://{internal.address}:{port}/"
        return response

    async with serve(None, "127.0.0.1", port, process_request=redirect):
        with pytest.raises(ValueError, match="cannot follow redirect"):
            await load("WebSockets")["open_websocket"](f"ws://{NAME}:{port}/")


@pytest.mark.parametrize("starts_with_tls", [False, True])
def test_smtplib(load, port, internal, starts_with_tls):
    controller = pytest.importorskip("aiosmtpd.controller")
    names, received, message = load("Mail"), [], EmailMessage()
    message["From"], message["To"] = "a@site.test", "b@site.test"

    class Inbox:
        async def handle_DATA(self, _server, _session, envelope):
            received.append(envelope.rcpt_tos)
            return "250 OK"

    def send():
        if not starts_with_tls:
            return names["send_mail"](NAME, port, message)
        with names["SafeSMTP_SSL"](NAME, port, context=client_context()) as smtp:
            return smtp.send_message(message)

    tls = {"ssl_context" if starts_with_tls else "tls_context": server_context()}
    server = controller.Controller(Inbox(), "127.0.0.1", port, ready_timeout=60, **tls)
    server.start()
    try:
        send()
        with refused("private_address"):
            send()
    finally:
        server.stop()
    assert received == [["b@site.test"]]


@pytest.mark.parametrize("tls", [False, True])
def test_redis(load, port, internal, tmp_path, tls):
    pytest.importorskip("redis")
    if not shutil.which("redis-server"):
        pytest.skip("needs redis-server")
    certificate().private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    secure = f"0 --tls-port {port} --tls-auth-clients no --tls-cert-file {pem} --tls-key-file {pem}"
    command = f"redis-server --bind 127.0.0.1 --requirepass secret --port {secure if tls else port}"
    with (
        running(command.split(), lambda: is_listening(port), cwd=tmp_path),
        load("Redis")["open_redis"](NAME, port, "secret", tls) as client,
    ):
        assert client.set("key", "value") and client.get("key") == b"value"
        client.connection_pool.disconnect()
        with refused("private_address"):
            client.get("key")


@pytest.fixture
def postgres(port):
    found = [*glob.glob("/usr/lib/postgresql/*/bin/initdb"), shutil.which("initdb")]
    if not found[0] or os.name != "posix":
        pytest.skip("needs PostgreSQL")
    programs = Path(found[0]).parent
    with tempfile.TemporaryDirectory() as data:
        options = {"cwd": data, "user": "nobody" if os.geteuid() == 0 else None}  # root is refused
        shutil.chown(data, options["user"] or os.geteuid())
        create = [programs / "initdb", "--no-sync", "--auth=trust", "--username=app", data]
        subprocess.run(create, check=True, capture_output=True, **options)
        pem = Path(data, "server.pem")
        certificate().private_key_and_cert_chain_pem.write_to_path(pem)
        shutil.chown(pem, options["user"] or os.geteuid())
        pem.chmod(0o600)
        serve = [programs / "postgres", "-D", data, "-k", data, "-h", "127.0.0.1", "-p", str(port)]
        serve += ["--ssl=on", f"--ssl_cert_file={pem}", f"--ssl_key_file={pem}", "--fsync=off"]
        ready = [programs / "pg_isready", "-q", "-h", data, "-p", str(port)]
        with running(serve, lambda: subprocess.call(ready) == 0, **options):
            yield


def test_psycopg(load, port, internal, postgres, monkeypatch, tmp_path):
    psycopg = pytest.importorskip("psycopg")
    authority().cert_pem.write_to_path(tmp_path / "root.pem")
    monkeypatch.setenv("PGSSLROOTCERT", str(tmp_path / "root.pem"))
    monkeypatch.setenv("PGSSLMODE", "verify-full")
    open_database = load("PostgreSQL")["open_database"]
    with open_database(NAME, port, "postgres", "app", "secret") as connection:
        assert connection.execute("select 6 * 7").fetchone() == (42,)
        assert (connection.info.host, connection.pgconn.ssl_in_use) == (NAME, True)
    with refused("private_address"):
        open_database(NAME, port, "postgres", "app", "secret")
    # libpq can read a database name as a connection string, but psycopg does not let it.
    with pytest.raises(psycopg.OperationalError, match="does not exist"):
        open_database("127.0.0.1", port, f"hostaddr={internal.address}", "app", "secret")
