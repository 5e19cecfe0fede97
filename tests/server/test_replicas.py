"""Two replicas, with each request sent to either one, and the manifests that run more."""

import argparse
import contextlib
import itertools
import socket
from pathlib import Path

import anyio
import pytest

from safefetch.cli import serve as command
from safefetch.sandbox import SandboxError
from safefetch.sandbox.remote_protocol import SandboxExpired
from safefetch.server.ids import Ids
from tests.server.support import ENDLESS, TOKEN, Background, Conversation, Service, mcp_client

MANIFESTS = Path(__file__).parents[2] / "deploy/service/kubernetes.yaml"


@pytest.fixture(scope="module")
def replicas(can_sandbox, tmp_path_factory):
    """Replica N listens on 127.0.0.N. The port of number 3, which is down, is held closed."""
    with socket.socket() as down, contextlib.ExitStack() as stack:
        down.bind(("127.0.0.3", 0))
        port = down.getsockname()[1]
        flags = ["--warm=0", f"--replica-url=http://127.0.0.{{replica}}:{port}"]
        both = []
        for number in (11, 12):
            folder, listen = tmp_path_factory.mktemp("replica"), f"127.0.0.{number}:{port}"
            both.append(Service(folder, *flags, f"--replica={number}", listen=listen))
            stack.callback(both[-1].stop)
        yield [each.wait_until_listening() for each in both]


def test_every_call_reaches_the_replica_that_holds_the_sandbox(replicas):
    holder, other = replicas
    with holder.sandbox() as direct, other.sandbox(id=direct.id) as box:
        data = bytes(range(256)) * 20_000
        box.write_file("a b/ü?.bin", data)
        assert (direct.list_files(), box.read_file("a b/ü?.bin")) == (["a b/ü?.bin"], data)
        direct.run("kept = 5")
        running = Background(box)  # which needs the output to arrive before the cell ends
        assert box.interrupt()
        assert running.result().interrupted
        assert box.run("kept").value == "5"
        with pytest.raises(FileNotFoundError):
            box.read_file("missing")
        assert (holder.metric("sandboxes"), other.metric("sandboxes")) == (1, 0)
        box.close()
        with pytest.raises(SandboxExpired):
            direct.run("kept")


def test_a_client_that_vanishes_is_noticed_through_another_replica(replicas):
    holder, other = replicas
    with holder.sandbox() as box:
        fields = {"code": ENDLESS, "stream_output": True}
        with other.http.stream("POST", f"/v1/sandboxes/{box.id}/cells", json=fields):
            holder.wait_for("cells_running", 1)
        holder.wait_for("cells_running", 0)


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_mcp_works_when_each_request_goes_to_the_other_replica(replicas, mode):
    hosts = itertools.cycle(each.address[0] for each in replicas)

    async def balance(request):
        request.url = request.url.copy_with(host=next(hosts))

    holder = replicas[1]
    with holder.sandbox() as box:
        async with mcp_client(replicas[0].url, mode, event_hooks={"request": [balance]}) as client:
            chat = Conversation(client, box.id)
            await chat.run("count = 0")
            for count in range(1, 5):
                text = await chat.run("count += 1; f'n={count}'", files={f"{count}.txt": ""})
                assert f"n={count}" in text
            for _ in range(2):
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(chat.run, ENDLESS)
                    await anyio.to_thread.run_sync(holder.wait_for, "cells_running", 1)
                    tasks.cancel_scope.cancel()
                with anyio.fail_after(30):
                    for _ in range(2):
                        assert "n=4" in await chat.run("f'n={count}'")
            assert len(box.list_files()) == 4
            for _ in range(2):
                user = Conversation(client)
                await user.run("1")
                assert "now closed" in await user.run("1", close=True)
        assert sum(each.metric("sandboxes") for each in replicas) == 1


@pytest.mark.anyio
async def test_a_made_up_id_sends_nothing_and_a_lost_replica_is_named(replicas):
    asked = replicas[0]
    with socket.create_server(("127.0.0.4", asked.address[1])) as bystander:
        made_up, lost = Ids("not the token", 4).new(), Ids(TOKEN, 3).new()
        with pytest.raises(SandboxExpired):
            asked.sandbox(id=made_up).__enter__()
        with pytest.raises(SandboxError, match="replica that holds this sandbox does not answer"):
            asked.sandbox(id=lost).__enter__()
        async with mcp_client(asked.url) as client:
            assert "no such sandbox" in await Conversation(client, made_up).run("1")
            text = await Conversation(client, lost).run("1")
        assert "does not answer" in text
        assert "127.0.0" not in text
        bystander.setblocking(False)
        with pytest.raises(BlockingIOError):
            bystander.accept()
    assert asked.http.post("/mcp", headers={"mcp-session-id": lost}).status_code == 404


def test_a_request_is_passed_on_only_once(replicas):
    path = f"/v1/sandboxes/{Ids(TOKEN, 12).new()}"
    response = replicas[0].http.get(path, headers={"safefetch-forwarded": "1"})
    assert (response.status_code, "wrong replica" in response.text) == (502, True)


def test_the_manifests_agree_with_the_command_and_with_each_other():
    yaml = pytest.importorskip("yaml")
    items = {
        (i["kind"], i["metadata"]["name"]): i for i in yaml.safe_load_all(MANIFESTS.read_text())
    }
    group = items["StatefulSet", "sandbox"]
    pod = group["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    command.add_arguments(parser := argparse.ArgumentParser())
    args = parser.parse_args([flag.replace("$(REPLICA)", "0") for flag in container["args"]])
    port = container["ports"][0]["containerPort"]
    peers, namespace = group["spec"]["serviceName"], group["metadata"]["namespace"]

    assert args.listen.endswith(f":{port}")
    assert args.replica_url == f"http://sandbox-{{replica}}.{peers}.{namespace}.svc:{port}"
    headless = items["Service", peers]["spec"]
    assert (headless["clusterIP"], headless["publishNotReadyAddresses"]) == ("None", True)
    assert pod["terminationGracePeriodSeconds"] > args.drain_seconds
    assert pod["automountServiceAccountToken"] is False
    assert items["NetworkPolicy", "default-deny"]["spec"] == {
        "podSelector": {},
        "policyTypes": ["Ingress", "Egress"],
    }
    limit = int(container["resources"]["limits"]["memory"].removesuffix("Gi")) << 30
    assert limit > args.max_sandboxes * (args.memory_bytes + args.disk_bytes)
