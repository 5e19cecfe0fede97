"""Refusals, named clients, report mode and reloads."""

import asyncio
import socket
import threading

import pytest

from safefetch import Blocked, Policy, PolicyError, safe_fetch
from safefetch.net import dial
from safefetch.proxy import Access, Client, Proxy, checks
from safefetch.rules.url import parse_url
from tests.proxy.rig import credentials, eventually, is_cut, read_all, request
from tests.rules.hellos import client_hello
from tests.support.origin import BODY, CHUNKED, chunk, head, reply

ALICE, BOB = credentials("alice", "a:é"), credentials("bob", "b")


def both_ways(proxy, server, *headers):
    return [
        proxy.ask(f"http://{server.name}:{server.port}/", *headers),
        proxy.ask(f"{server.name}:{server.port}", *headers, method="CONNECT"),
    ]


def test_a_refusal_names_its_reason_but_not_the_address(proxy, origins):
    internal = origins.internal()
    for answer in both_ways(proxy, internal, 'Proxy-Status-Token: a"b' + "c" * 500):
        assert answer.fault == (403, "private_address")
        assert answer.proxy_status.error == "destination_ip_prohibited"
        assert answer.proxy_status.token == 'a"b' + "c" * 125
        assert origins.INTERNAL not in str(answer.headers) + answer.body.decode()
    assert internal.connections == 0
    assert [(d.allowed, d.address) for d in proxy.decisions] == [(False, origins.INTERNAL)] * 2


def test_an_unlisted_name_is_not_looked_up(start, origins, site):
    proxy = start(origins.policy(allow_hosts=["other.test"]))
    assert [answer.fault for answer in both_ways(proxy, site)] == [(403, "host_not_allowed")] * 2
    assert not origins.lookups


@pytest.mark.parametrize("target", ["::1:8080", "[::1]:8080", "0x7f.2:8080", "::ffff:7f00:2:8080"])
def test_any_spelling_of_an_address_is_judged(proxy, target):
    assert proxy.ask(target, method="CONNECT").fault == (403, "private_address")


def test_other_schemes_are_refused(proxy):
    assert proxy.ask("ftp://www.site.test/").fault == (403, "scheme_not_allowed")


def test_a_refused_head_request_gets_no_body(proxy):
    sock = proxy.connect()
    sock.sendall(request("http://127.0.0.2/", method="HEAD"))
    assert read_all(sock).endswith(b"\r\n\r\n")


def test_network_faults_have_their_own_statuses(start, origins, site):
    async def resolver(host):
        await asyncio.sleep(60 if host == "silent.test" else 0)
        return origins.resolve(host)

    proxy = start(resolver=resolver, connect_seconds=0.3)
    site.stop()
    assert proxy.ask("http://silent.test/").fault == (504, "dns_timeout")
    assert proxy.ask("http://absent.test/").fault == (502, "dns_error")
    assert proxy.ask(site.url).fault == (502, "connection_refused")
    assert [entry["decision"] for entry in proxy.log] == ["error"] * 3


@pytest.mark.parametrize("tls", [False, True])
def test_the_library_raises_the_proxys_refusal(proxy, origins, tls):
    internal, public = origins.internal(tls=tls), origins.start(tls=tls)
    settings = {"proxy": proxy.url, "proxy_resolves": True, "verify": origins.verify}
    with pytest.raises(Blocked) as caught:
        safe_fetch(internal.url, **settings)
    assert caught.value.reason == "private_address"
    assert internal.connections == 0
    forged = 'Proxy-Status: safefetch; error=http_request_denied; reason="host_denied"'
    assert safe_fetch(public.serve(reply(b"", forged, status=403)), **settings).status_code == 403


def test_a_given_resolver_is_asked_for_each_connection(proxy, origins, site):
    internal = origins.internal(port=site.port)
    assert proxy.ask(site.url).body == BODY
    origins.dns[site.name] = [origins.PUBLIC, origins.INTERNAL]
    assert proxy.ask(site.url).fault == (403, "private_address")
    assert internal.connections == 0


def test_the_systems_answers_are_kept_briefly(start, origins, site, monkeypatch):
    monkeypatch.setattr(dial, "system_resolver", origins.resolve)
    monkeypatch.setattr(checks, "DNS_CACHE_SECONDS", 60)
    monkeypatch.setattr(checks, "DNS_CACHE_NAMES", 1)
    proxy, other = start(resolver=None), origins.start("other")
    for server in (site, site, other, site):
        assert proxy.ask(server.url).body == BODY
    assert origins.lookups == [site.name, other.name, site.name]
    monkeypatch.setattr(checks, "DNS_CACHE_SECONDS", 0)
    proxy.reload(Policy())
    assert proxy.ask(site.url).fault == (403, "private_address")
    proxy.reload(origins.policy())
    origins.lookups.clear()
    assert [proxy.ask(site.url).status for _ in range(2)] == [200, 200]
    assert len(origins.lookups) == 2


def test_a_failing_callback_fails_closed(start, site, origins):
    proxy = start(on_decision=lambda decision: 1 / 0)
    assert proxy.ask(site.url).fault == (500, "proxy_internal_error")
    assert proxy.ask(origins.internal().url).status == 403
    assert not site.requests


@pytest.fixture
def clients(origins):
    return [
        Client("alice", "a:é", origins.policy()),
        Client("bob", "b", origins.policy(allow_hosts=[])),
    ]


def test_each_request_is_judged_by_its_own_clients_policy(start, clients, site):
    proxy = start(Access(clients=clients))
    sock = proxy.connect()
    assert sock.ask(site.url, ALICE).body == BODY
    assert sock.ask(site.url, BOB).fault == (403, "host_not_allowed")
    sock = proxy.connect()
    assert [sock.ask(site.url, ALICE).status, sock.ask(site.url).status] == [200, 407]
    assert [entry["client"] for entry in proxy.log] == ["alice", "bob", "alice", None]


@pytest.mark.parametrize(
    "header",
    [
        "A: none",
        credentials("alice", "b"),
        credentials("alice", ""),
        credentials("carol", "b"),
        ALICE.replace("Basic", "Bearer"),
        "Proxy-Authorization: Basic !é",
    ],
)
def test_a_stranger_gets_407(start, clients, origins, site, header):
    for answer in both_ways(start(Access(clients=clients)), site, header):
        assert answer.fault == (407, "http_request_denied")
        assert answer.headers["Proxy-Authenticate"].startswith("Basic ")
    assert not origins.lookups


def test_it_is_no_open_relay_by_accident(clients):
    class Exposed(socket.socket):
        def getsockname(self):
            return "0.0.0.0", 3128

    async def serve(access, then=None):
        proxy, listener = Proxy(access), Exposed()
        listener.bind(("127.0.0.1", 0))
        try:
            await proxy.start(listener)
            proxy.reload(then or access)
        finally:
            await proxy.aclose()
            assert listener.fileno() == -1

    asyncio.run(serve(Access(open_relay=True)))
    asyncio.run(serve(Access(clients=clients)))
    for steps in ([None], [Access(open_relay=True), Access()]):
        with pytest.raises(PolicyError, match="--open-relay"):
            asyncio.run(serve(*steps))


def test_report_mode_lets_only_the_allowlist_slide(start, origins, site):
    internal, denied = origins.internal(), origins.start("denied")
    policy = origins.policy(allow_hosts=["listed.test"], deny_hosts=[denied.name])
    proxy = start(Access(policy, report_only=True))
    assert [proxy.ask(server.url).status for server in (site, internal, denied)] == [200, 403, 403]
    assert [(entry["decision"], entry["reason"]) for entry in proxy.log] == [
        ("report", "host_not_allowed"),
        ("deny", "private_address"),
        ("deny", "host_denied"),
    ]
    assert proxy.decisions[0][:2] == (True, "host_not_allowed")
    assert internal.connections == denied.connections == 0


def test_report_mode_reports_a_server_name(start, origins, raw):
    proxy = start(Access(origins.policy(allow_hosts=[raw.name]), report_only=True))
    proxy.tunnel(raw).sendall(client_hello("other.test"))
    assert raw.accept().recv(1) == b"\x16"
    assert [entry["reason"] for entry in proxy.log] == ["allowed", "tunnel_server_name"]


def test_a_reload_applies_to_a_kept_connection(proxy, site):
    sock = proxy.connect()
    sock.ask(site.url)
    proxy.reload(Policy())
    assert sock.ask(site.url).fault == (403, "private_address")
    assert len(site.requests) == 1


def test_a_reload_closes_only_the_tunnels_that_it_refuses(proxy, origins, raw):
    pairs = {}
    for name in (raw.name, "denied.test"):
        pairs[name] = sock, server = proxy.tunnel(raw), raw.accept()
        sock.sendall(client_hello(name))
        server.recv(65536)
    silent, _ = proxy.tunnel(raw), raw.accept()
    proxy.reload(origins.policy(deny_hosts=["denied.test"]))
    assert all(map(is_cut, pairs["denied.test"]))
    silent.sendall(client_hello("denied.test"))
    assert silent.recv(1) == b"\x15"
    sock, server = pairs[raw.name]
    sock.sendall(b"on")
    assert server.recv(2) == b"on"
    proxy.reload(origins.policy(deny_networks=[origins.PUBLIC]))
    assert is_cut(sock)


def test_a_reload_cuts_a_response_and_a_revoked_client(start, clients, raw):
    proxy = start(Access(clients=clients))
    sock = proxy.connect()
    sock.sendall(request(raw.url, ALICE))
    server = raw.accept_request()
    server.sendall(head(CHUNKED) + chunk(b"a"))
    assert sock.recv(1000)
    proxy.reload(Access(clients=clients[1:]))
    assert is_cut(sock) and is_cut(server)


def test_a_reload_applies_to_a_lookup_in_progress(start, origins, site):
    asked, released = threading.Event(), threading.Event()

    def resolver(host):
        asked.set()
        released.wait()
        return origins.resolve(host)

    proxy = start(resolver=resolver)
    sock = proxy.connect()
    sock.sendall(request(site.url))
    eventually(asked.is_set)
    proxy.reload(Policy())
    released.set()
    assert sock.reply().fault == (403, "private_address")
    assert site.connections == 0


def test_a_remembered_verdict_does_not_outlast_an_address_becoming_ours(monkeypatch):
    own = set()
    monkeypatch.setattr(checks, "is_own", own.__contains__)
    client, url = checks.ClientChecks(Access(), None, None), parse_url("https://a.test")
    assert client.check_answers(url, ["8.8.8.8"]) is client.check_answers(url, ["8.8.8.8"])
    with pytest.raises(Blocked, match="private network"):
        client.check_answers(url, ["8.8.8.8", "10.0.0.1"])
    own.add("8.8.8.8")
    with pytest.raises(Blocked, match="belongs to this machine"):
        client.check_answers(url, ["8.8.8.8"])
