"""The JSON API as any HTTP client sees it."""

import asyncio
import json
import re
import signal
import socket
from pathlib import Path

import httpx
import pytest

from safefetch.sandbox.remote_protocol import Code, Failure
from safefetch.server import api, call, daemon, lease, mcp_http
from safefetch.server.ids import Ids
from safefetch.server.pool import PoolSettings
from tests.sandbox.support import eventually
from tests.server.support import AUTHORIZATION, ENDLESS, TOKEN, Background, Conversation, mcp_client


def failure(response):
    return response.status_code, response.json()["error"]["code"]


def raw_request(service, line, body=b"", length=None):
    """A client that has sent this much, and reads nothing."""
    client = socket.create_connection(service.address, timeout=60)
    head = f"{line} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n"
    client.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body)
    return client


def test_a_whole_visit(service):
    http = service.http
    opened = http.post("/v1/sandboxes")
    path = opened.headers["location"]
    assert (opened.status_code, opened.json()) == (201, http.get(path).json())
    assert http.put(f"{path}/file?name=a.txt", content=b"<script>").is_success
    result = http.post(f"{path}/cells", json={"code": "print(open('a.txt').read()); 2"}).json()
    assert (result["stdout"], result["value"], result["ok"]) == ("<script>\n", "2", True)
    lines = http.post(f"{path}/cells", json={"code": "print(end='x')", "stream_output": True}).text
    output, last = map(json.loads, lines.splitlines())
    assert (output, last["result"]["ok"]) == ({"output": {"stream": "stdout", "text": "x"}}, True)
    download = http.get(f"{path}/file?name=a.txt")
    assert download.headers["content-type"] == "application/octet-stream"
    assert download.headers["x-content-type-options"] == "nosniff"
    assert http.post(f"{path}/interrupt").json() == {"interrupted": False}
    assert http.delete(path).is_success
    assert failure(http.get(f"{path}/files")) == (404, "expired")


@pytest.mark.parametrize(
    "value", [b"", b"Bearer", b"Bearer \xff", f"Basic {TOKEN}", f"Bearer {TOKEN}0"]
)
def test_nothing_is_done_without_the_token(service, box, value):
    path = f"/v1/sandboxes/{box.id}"
    for method, target in [
        ("POST", "/v1/sandboxes"),
        ("POST", f"{path}/cells"),
        ("GET", f"{path}/files"),
        ("DELETE", path),
        ("POST", "/mcp"),
        ("POST", "/healthz"),
        ("GET", "/anything"),
    ]:
        response = service.http.request(method, target, headers={"authorization": value})
        assert failure(response) == (401, "unauthorized")
        assert response.headers["www-authenticate"] == "Bearer"
    assert box.run("1").ok


def test_health_and_metrics_are_open_and_hold_no_secret(service, box):
    before = service.metric('cells_total{outcome="error"}')
    box.run("1 / 0")
    assert service.metric('cells_total{outcome="error"}') == before + 1
    assert service.http.get("/healthz", headers={"authorization": ""}).text == "ok\n"
    metrics = service.http.get("/metrics", headers={"authorization": ""}).text
    for line in metrics.splitlines():
        assert re.fullmatch(r'# (HELP|TYPE) .*|safefetch_service_\w+({\w+="\w+"})? [\d.e-]+', line)
    eventually(lambda: any(line.get("sandbox") == box.audit_id for line in service.log))
    for secret in (box.id, TOKEN):
        assert secret not in metrics + service.stderr + json.dumps(service.log)


def test_an_id_tells_nothing_and_a_wrong_one_gets_one_answer(service, box):
    ids = Ids(TOKEN)
    assert len({ids.parse(ids.new()).secret for _ in range(1000)}) == 1000
    near = box.id[:-1] + ("0" if box.id[-1] != "0" else "1")
    wrong = [near, ids.new(), Ids(TOKEN, 7).new(), Ids("other").new(), box.audit_id, "é"]
    answers = [service.http.get(f"/v1/sandboxes/{id}") for id in wrong]
    assert {(*failure(each), each.text) for each in answers} == {(404, "expired", answers[0].text)}
    assert failure(service.http.get("/v1/sandboxes")) == (404, "not_found")


@pytest.mark.parametrize(
    ("target", "body"),
    [
        ("/v1/sandboxes", '{"policy": {"allow_hosts": ["*"]}}'),
        ("/v1/sandboxes", '{"read_only": ["/"]}'),
        ("/v1/sandboxes", '{"quotas": {"allow_hosts": 1}}'),
        ("/v1/sandboxes", '{"quotas": {"wall_seconds": NaN}}'),
        ("/v1/sandboxes", '{"quotas": {"wall_seconds": null}}'),
        ("/v1/sandboxes", '{"quotas": {"disk_bytes": 0}}'),
        ("/v1/sandboxes", '{"quotas": [1]}'),
        ("{}/cells", '{"code": "1", "wall_seconds": 9999}'),
        ("{}/cells", '{"code": 1}'),
        ("{}/cells", '{"code": "1", "stream_output": "yes"}'),
        ("{}/cells", "print(1)"),
        ("{}/cells", ""),
        pytest.param("{}/cells", "[" * 100_000, id="deep"),
    ],
)
def test_a_bad_body_is_refused_and_nothing_is_ignored(service, box, target, body):
    response = service.http.post(target.format(f"/v1/sandboxes/{box.id}"), content=body)
    assert failure(response) == (400, "bad_request")


def test_a_bad_path_or_query_is_named(service, box):
    path = f"/v1/sandboxes/{box.id}"
    assert failure(service.http.get(f"{path}/cells")) == (404, "not_found")
    assert "?name=" in service.http.get(f"{path}/file").text
    assert "max_bytes must be" in service.http.get(f"{path}/file?name=a&max_bytes=-1").text


def test_a_body_that_is_too_large_is_refused(service, box):
    path = f"/v1/sandboxes/{box.id}"
    for line in (f"PUT {path}/file?name=a", f"POST {path}/cells", "POST /mcp"):
        with raw_request(service, line, length=1 << 40) as client:
            assert client.recv(100).startswith(b"HTTP/1.1 413")
    undeclared = (b" " * 1_000_000 for _ in range(25))
    assert failure(service.http.post(f"{path}/cells", content=undeclared)) == (413, "too_large")
    long_cell = service.http.post(f"{path}/cells", json={"code": "#" * 10_000_001})
    assert failure(long_cell) == (413, "too_large")
    assert box.list_files() == []


@pytest.mark.parametrize("stream_output", [False, True])
def test_a_client_that_vanishes_has_its_cell_interrupted(service, box, stream_output):
    box.run("kept = 1")
    line = f"POST /v1/sandboxes/{box.id}/cells"
    cell = json.dumps({"code": ENDLESS, "stream_output": stream_output}).encode()
    with raw_request(service, line, cell):
        service.wait_for("cells_running", 1)
    service.wait_for("cells_running", 0)
    assert box.run("kept").value == "1"


def test_half_an_upload_leaves_no_file(service, box):
    raw_request(service, f"PUT /v1/sandboxes/{box.id}/file?name=a", b"half", length=8).close()
    assert box.list_files() == []


def test_waiting_calls_are_bounded_and_those_that_leave_never_run(service, box):
    running = Background(box)
    line, cell = f"POST /v1/sandboxes/{box.id}/cells", b'{"code": "ran = True"}'
    refused = service.metric('failures_total{code="too_many_calls"}')
    waiting = [raw_request(service, line, cell) for _ in range(lease.MAX_CALLS)]
    service.wait_for('failures_total{code="too_many_calls"}', refused + 1)
    for client in waiting:
        client.shutdown(socket.SHUT_WR)
        while client.recv(1000):  # until the service has seen it go
            pass
        client.close()
    assert box.interrupt()
    assert running.result().interrupted
    assert "NameError" in box.run("ran").error


def test_a_late_kill_spares_the_next_cell(service, box):
    box.run("kept = 1")
    running = Background(box)
    assert service.http.delete(f"/v1/sandboxes/{box.id}/cells/1").is_success
    box.interrupt()
    assert not running.result().state_lost


def test_silent_clients_are_dropped_and_silent_cells_are_not(can_sandbox, monkeypatch, capfd):
    """In this process, where the waits can be shortened."""
    monkeypatch.setattr(daemon, "_FIRST_REQUEST_SECONDS", 1)
    monkeypatch.setattr(daemon, "_KEEP_ALIVE_SECONDS", 1)
    monkeypatch.setattr(daemon, "share_descriptors", lambda pool: (pool, 100))
    monkeypatch.setattr(call, "_BODY_PAUSE_SECONDS", 1)
    monkeypatch.setattr(api, "HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(mcp_http, "HEARTBEAT_SECONDS", 1)
    pool = PoolSettings(idle_seconds=60, warm=0, max_sandboxes=3)
    settings = daemon.ServiceSettings(token=TOKEN, pool=pool)

    async def answer_to(address, *parts):
        reader, writer = await asyncio.open_connection(*address)
        for part in parts:
            writer.write(part.encode())
            await asyncio.sleep(0.2)
        try:
            return await reader.read()
        finally:
            writer.close()

    async def silent_cell(address):
        url = "http://{}:{}".format(*address)
        async with httpx.AsyncClient(base_url=url, headers=AUTHORIZATION, timeout=60) as http:
            path = (await http.post("/v1/sandboxes")).headers["location"]
            fields = {"code": "import time; time.sleep(1.5)", "stream_output": True}
            return (await http.post(f"{path}/cells", json=fields)).text

    async def silent_tool(address, mode):
        lengths = []

        async def note(response):
            lengths.append(response.headers.get("content-length"))

        url = "http://{}:{}".format(*address)
        async with mcp_client(url, mode, event_hooks={"response": [note]}) as client:
            assert "42" in await Conversation(client).run("import time; time.sleep(1.5); 6 * 7")
        assert None in lengths  # the answer began before its length was known

    async def main(listener):
        address = listener.getsockname()
        serving = asyncio.create_task(daemon.serve(listener, settings))
        head = f"POST /v1/sandboxes HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n"
        try:
            return await asyncio.gather(
                answer_to(address),
                answer_to(address, "GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n", "GET /"),
                answer_to(address, f"{head}Content-Length: 2\r\n\r\n{{"),
                silent_cell(address),
                silent_tool(address, "auto"),
                silent_tool(address, "legacy"),
            )
        finally:
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)
            await serving

    with socket.create_server(("127.0.0.1", 0)) as listener:
        nothing, one_answer, timed_out, cell, *_ = asyncio.run(main(listener))
    assert (nothing, one_answer.count(b"HTTP/1.1 "), timed_out[:12]) == (b"", 1, b"HTTP/1.1 408")
    assert cell.startswith("\n")
    assert json.loads(cell)["result"]["ok"]


def test_every_error_code_is_documented_with_its_status():
    page = (Path(__file__).parents[2] / "docs/service-api.md").read_text()
    for code in Code:
        assert re.search(rf"(?m)^\| {Failure(code, '').status} \| [^|]*`{code}`", page), code
