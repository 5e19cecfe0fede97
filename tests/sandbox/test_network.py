"""The plan of a sandbox's network, its name server, and placeholders seen from a client."""

import pytest
from hypothesis import given, strategies

from safefetch import Blocked, Policy, check_url
from safefetch.rules import placeholders

pytest.importorskip("dns.message")
import dns.message

from safefetch.sandbox import network
from safefetch.sandbox.name_server import NameServer
from safefetch.sandbox.network import Network

POLICY = Policy(allow_hosts=["a.test", "*.b.test", "db.test:5432"], deny_hosts=["no.b.test"])


def ask(name, kind="A"):
    refused, plan = [], Network(POLICY)
    query = dns.message.make_query(name, kind, use_edns=0)
    reply = dns.message.from_wire(
        NameServer(plan, POLICY, refused.append).reply_to(query.to_wire())
    )
    assert query.is_response(reply)
    hosts = [plan.host_at(record.address, 443) for each in reply.answer for record in each]
    return reply.rcode().name, hosts, [refusal.reason for refusal in refused]


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("A.Test", "A", ("NOERROR", ["a.test"], [])),
        ("x.y.b.test", "A", ("NOERROR", ["x.y.b.test"], [])),
        ("db.test", "A", ("NOERROR", ["db.test"], [])),
        ("a.test", "AAAA", ("NOERROR", [], [])),
        ("a.test", "TXT", ("NOERROR", [], [])),
        ("x.a.test", "A", ("NXDOMAIN", [], ["host_not_allowed"])),
        ("x.a.test", "AAAA", ("NXDOMAIN", [], [])),
        ("no.b.test", "A", ("NXDOMAIN", [], ["host_denied"])),
        ("a.test/.b.test", "A", ("NXDOMAIN", [], [])),
        ("%61.test", "A", ("NXDOMAIN", [], [])),
        ("x\\010y.b.test", "A", ("NXDOMAIN", [], [])),
        ("10.0.0.1", "A", ("NXDOMAIN", [], [])),
        (".", "NS", ("NXDOMAIN", [], [])),
    ],
)
def test_answers(name, kind, expected):
    assert ask(name, kind) == expected


@given(strategies.integers(0, 23), strategies.binary(max_size=6))
def test_a_damaged_query_gets_a_sound_reply_or_none(at, damage):
    packet = bytes(2) + dns.message.make_query("a.test", "A").to_wire()[2:]
    server = NameServer(Network(POLICY), POLICY, lambda _: None)
    reply = server.reply_to(packet[:at] + damage + packet[at + len(damage) :])
    assert reply is None or len(dns.message.from_wire(reply).answer) <= 1


def test_the_table_of_names_is_bounded_and_keeps_those_in_use(monkeypatch):
    monkeypatch.setattr(network, "MAX_NAMES", 4)
    plan = Network(POLICY)
    listed, stale, used = map(plan.placeholder_for, ("db.test", "stale.b.test", "used.b.test"))
    for n in range(20):
        assert plan.placeholder_for(f"{n}.b.test") != stale
        assert plan.placeholder_for("used.b.test") == used
    hosts = [plan.host_at(address, 443) for address in (listed, stale, used)]
    assert hosts == ["db.test", None, "used.b.test"]


def test_a_long_policy_fits_in_one_message():
    hosts = [f"host-{n}.test:{5000 + n % 2}" for n in range(500)]
    assert Network(Policy(allow_hosts=hosts)).ports == [80, 443, 5000, 5001]
    plan = Network(Policy(allow_hosts=["*", "db.test:20000"], allow_ports=range(1, 10_000)))
    assert len(plan.socket_kinds) < 253
    assert plan.ports[:3] == [80, 443, 20_000]
    assert plan.variables["https_proxy"] == "http://127.0.0.1:3128"


@pytest.mark.parametrize(
    ("outer", "inner", "passes"),
    [
        (None, {}, False),
        ({}, {}, True),
        ({"allow_private_hosts": ["other.test"]}, {}, True),
        ({"allow_private_hosts": ["a.test:443"]}, {}, False),
        ({"allow_networks": ["10.0.0.0/8"]}, {}, False),
        ({"allow_networks": ["10.0.0.0/8"]}, {"allow_networks": ["10.0.0.0/8"]}, True),
        ({}, {"deny_networks": ["8.0.0.0/8"]}, False),
        ({"deny_networks": ["8.0.0.0/8"]}, {"deny_networks": ["8.0.0.0/8"]}, True),
        ({}, {"deny_hosts": ["8.8.8.8"]}, False),
        ({}, {"deny_hosts": ["other.test"]}, True),
    ],
)
def test_a_placeholder_passes_only_inside_a_sandbox_as_strict(
    monkeypatch, tmp_path, outer, inner, passes
):
    monkeypatch.setattr(placeholders, "MARKER", tmp_path / "marker")
    if outer is not None:
        placeholders.MARKER.write_text(placeholders.describe(Policy(**outer)))

    def is_allowed(url, *answers):
        try:
            return bool(check_url(url, policy=Policy(**inner), resolver=lambda _: answers))
        except Blocked:
            return False

    assert is_allowed("https://a.test/", "127.64.0.1") == passes
    assert not is_allowed("https://127.64.0.1/")
    assert not is_allowed("https://a.test/", "127.0.0.1")
    assert not is_allowed("https://a.test/", "127.64.0.1", "10.0.0.1")
