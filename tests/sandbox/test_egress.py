import threading
import time

import pytest

from safefetch import Decision, Policy, PolicyError
from safefetch.net import resolver as lookups
from safefetch.proxy import Limits
from safefetch.sandbox import Sandbox
from safefetch.sandbox.traffic import MAX_KEPT, Traffic
from tests.sandbox.support import eventually, footprint, is_running, output
from tests.support.origin import authority, redirect, reply

CLIENTS = {
    "urllib": "import urllib.request\nprint(urllib.request.urlopen({!r}).read().decode())",
    "requests": "import requests\nr = requests.get({!r})\nr.raise_for_status()\nprint(r.text)",
    "httpx": "import httpx\nprint(httpx.get({!r}, follow_redirects=True).raise_for_status().text)",
}
every_client = pytest.mark.parametrize("client", CLIENTS.values(), ids=CLIENTS)
both_schemes = pytest.mark.parametrize("tls", [False, True], ids=["http", "https"])


@pytest.fixture
def allow(start, origins):
    """Starts a sandbox that may reach these hosts, and that trusts the test authority."""

    def allow(*hosts, **options):
        env = {"SSL_CERT_FILE": "ca.pem", "REQUESTS_CA_BUNDLE": "ca.pem"}
        policy = origins.policy(allow_hosts=hosts)
        box = start(policy=policy, resolver=origins.resolve, env=env, **options)
        box.write_file("ca.pem", authority().cert_pem.bytes())
        return box

    return allow


@every_client
@both_schemes
def test_only_listed_hosts_and_no_internal_one_are_reached(allow, origins, client, tls):
    listed, unlisted = origins.start(tls=tls), origins.start("other", tls=tls)
    internal = origins.internal(tls=tls)
    box = allow(listed.name, internal.name)

    result = box.run(client.format(listed.url))
    assert (result.stdout.strip(), result.ok, result.refused) == ("hello", True, ())
    assert [decision.url for decision in result.allowed] == [listed.url]

    result = box.run(client.format(unlisted.url))
    assert (result.ok, result.allowed) == (False, ())
    assert [(d.host, d.reason) for d in result.refused] == [(unlisted.name, "host_not_allowed")]
    assert "403" in result.stderr
    assert unlisted.name not in origins.lookups

    result = box.run(client.format(listed.serve(redirect(internal.url))))
    assert not result.ok
    assert [(d.host, d.reason) for d in result.refused] == [(internal.name, "private_address")]
    assert origins.INTERNAL not in repr(result)
    assert unlisted.connections == internal.connections == 0


def test_direct_sockets_and_unlisted_names_reach_nothing(allow, origins):
    listed, internal = origins.start(), origins.internal()
    box = allow(listed.name)
    for origin in (listed, internal):
        code = f"import socket\nsocket.create_connection({(origin.address, origin.port)})"
        assert "ConnectionRefusedError" in box.run(code).stderr
    result = box.run("socket.getaddrinfo('data.site.test', 80)")
    assert "gaierror" in result.stderr
    assert [(d.host, d.reason) for d in result.refused] == [("data.site.test", "host_not_allowed")]
    assert listed.connections == internal.connections == 0
    assert origins.lookups == []


@both_schemes
def test_a_client_that_ignores_the_variables_is_judged_all_the_same(allow, origins, tls):
    listed, internal = origins.start(tls=tls), origins.internal(tls=tls)
    box = allow(f"{listed.name}:{listed.port}", f"*.site.test:{internal.port}")
    output(
        box,
        "import os\nfor n in [n for n in os.environ if 'PROXY' in n.upper()]: del os.environ[n]",
    )
    result = box.run(CLIENTS["urllib"].format(listed.url))
    assert (result.stdout.strip(), result.allowed[0].host) == ("hello", listed.name)
    result = box.run(CLIENTS["urllib"].format(internal.url))
    assert [(d.host, d.reason) for d in result.refused] == [(internal.name, "private_address")]
    assert (result.ok, internal.connections) == (False, 0)


def test_a_listed_name_resolves_however_it_is_asked_for(allow, origins):
    code = """
        import socket
        print(len({
            socket.getaddrinfo(name, 443, family, flags=socket.AI_ADDRCONFIG)[0][4]
            for name in ("www.site.test", "WWW.Site.Test.")
            for family in (socket.AF_UNSPEC, socket.AF_INET)
        }))
    """
    assert output(allow("www.site.test"), code) == "1"
    assert origins.lookups == []


def test_a_listed_ipv6_address_is_reached(start, origins):
    try:
        origin = origins.start(address="::1")
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    entry = [f"[::1]:{origin.port}"]
    box = start(policy=Policy(allow_hosts=entry, allow_private_hosts=entry))
    assert output(box, CLIENTS["urllib"].format(f"http://{entry[0]}/")) == "hello"


@every_client
def test_a_server_on_the_sandboxs_own_loopback_works(allow, client):
    box = allow("www.site.test")
    server = """
        import http.server, threading
        server = http.server.HTTPServer(("", 8000), http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
    """
    output(box, server)
    result = box.run(client.format("http://localhost:8000/ca.pem"))
    assert ("CERTIFICATE" in result.stdout, result.allowed, result.refused) == (True, (), ())


def test_each_sandbox_has_its_own_policy(allow, origins):
    origin = origins.start()
    anywhere, nowhere = allow("*"), allow()
    assert not nowhere.run(CLIENTS["urllib"].format(origin.url)).ok
    assert origin.connections == 0
    assert anywhere.run(CLIENTS["urllib"].format(origin.url)).ok


def test_egress_outlives_the_interpreter(allow, origins):
    origin = origins.start()
    box = allow(origin.name)
    assert box.run("import os\nos._exit(1)").state_lost
    assert output(box, CLIENTS["urllib"].format(origin.url)) == "hello"


def test_the_operator_gets_addresses_and_counts(allow, origins):
    listed, internal = origins.start(), origins.internal()
    decisions, records = [], []
    box = allow("*", on_decision=decisions.append, on_audit=records.append)
    box.run("\n".join(CLIENTS["urllib"].format(o.url) for o in (listed, listed, internal)))
    assert [d.address for d in decisions] == [origins.PUBLIC, origins.PUBLIC, origins.INTERNAL]
    assert [(r.allowed, r.refused) for r in records] == [({listed.url: 2}, {internal.url: 1})]


def test_the_bytes_that_the_proxy_relays_are_capped(allow, origins):
    origin = origins.start()
    box = allow(origin.name, proxy_limits=Limits(max_total_bytes=500_000))
    assert box.run(CLIENTS["urllib"].format(origin.serve(reply(b"x" * 100_000)))).ok
    assert not box.run(CLIENTS["urllib"].format(origin.serve(reply(b"x" * 900_000)))).ok


def test_the_proxys_cpu_time_is_the_cells(allow, origins):
    def spend(_):
        end = time.thread_time() + 0.6
        while time.thread_time() < end:
            pass

    box = allow(on_decision=spend, cpu_seconds=0.5)
    result = box.run(CLIENTS["urllib"].format(origins.start().url))
    assert result.exceeded == "cpu_seconds"
    assert result.cpu_seconds > 0.5


def test_abandoned_lookups_count_against_the_sandbox_until_they_end(start, origins, monkeypatch):
    monkeypatch.setattr(lookups, "MAX_LOOKUPS", lookups.RESERVED_LOOKUPS + 16)
    origin, asked, release = origins.start(), [], threading.Event()

    def resolver(host):
        if host == origin.name:
            return origins.resolve(host)
        asked.append(host)
        release.wait(30)
        return []

    options = {"policy": origins.policy(allow_hosts=["*"]), "resolver": resolver}
    box, neighbour = start(**options), start(**options)
    code = """
        import socket, time
        for n in range(48):
            source = (f"127.1.0.{n + 1}", 0)  # each could pass for another client
            target = [("127.0.0.1", 3128), (f"www.silent-{n}.test", 80)][n % 2]
            with socket.create_connection(target, source_address=source) as client:
                client.sendall(b"CONNECT www.silent-%d.test:443 HTTP/1.1\\r\\n\\r\\n" % n)
                time.sleep(0.005)
    """
    try:
        output(box, code)
        eventually(lambda: len(asked) >= 8)
        assert output(neighbour, CLIENTS["urllib"].format(origin.url)) == "hello"
        assert len(asked) == 8  # half of what is not reserved
    finally:
        release.set()
    assert output(box, CLIENTS["urllib"].format(origin.url)) == "hello"


def test_closing_ends_the_proxy_and_its_connections(allow, origins):
    origin = origins.start()
    before = set(threading.enumerate())
    box = allow(origin.name)
    (proxy,) = set(threading.enumerate()) - before
    code = f"import httpx\nkept = httpx.Client()\nkept.get({origin.url!r})"
    output(box, code)
    assert origin.open
    box.close()
    assert not proxy.is_alive()
    eventually(lambda: not origin.open)


def test_closing_at_the_first_refusal(allow, origins):
    box = allow(on_decision=lambda _: box.close())
    pids, _ = footprint(box)
    fetch = f"import urllib.request as u, time\ntry: u.urlopen({origins.start().url!r})\n"
    result = box.run(fetch + "finally: time.sleep(50)")
    assert (result.state_lost, len(result.refused)) == (True, 1)
    assert not any(map(is_running, pids))


def test_an_upstream_proxy_is_used(allow, origins):
    upstream, origin = origins.start("proxy"), origins.start()
    address = f"http://{upstream.address}:{upstream.port}"
    box = allow(origin.name, proxy=address, proxy_resolves=True)
    assert output(box, CLIENTS["urllib"].format(origin.url + "/page")) == "hello"
    assert [seen.target for seen in upstream.requests] == [origin.url + "/page"]
    assert origin.connections == 0


def test_a_resolver_that_cannot_be_called_is_named(start):
    with pytest.raises(TypeError, match="resolver must be a callable"):
        start(policy=Policy(allow_hosts=[]), resolver="system")


def test_a_policy_must_list_its_hosts():
    with pytest.raises(PolicyError, match="needs allow_hosts"):
        Sandbox(policy=Policy())


def test_a_flood_of_refusals_is_bounded_and_hides_nothing_allowed():
    traffic = Traffic()
    for n in range(3 * MAX_KEPT):
        traffic.add(Decision(False, "host_not_allowed", f"http://{n}.test", None, 80, None, ""))
    traffic.add(Decision(True, "allowed", "http://a.test", None, 80, None, ""))
    assert len(traffic.refused.decisions) == MAX_KEPT
    assert traffic.refused.counts["other"] == 2 * MAX_KEPT
    assert traffic.allowed.counts == {"http://a.test": 1}
