import subprocess
import sys
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safefetch.rules.addresses import NetworkSet, non_public_block, parse_address
from safefetch.rules.ranges import SPECIAL_PURPOSE
from tests.rules.judging import judge, url_of, verdict

# Written out apart from the generated table, as an oracle for it.
CLOSED = """0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12
192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24
203.0.113.0/24 224.0.0.0/3 168.63.129.16/32 ::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32
2002::/16 3fff::/20"""
OPEN = """192.0.0.9/32 192.0.0.10/32 2001:1::1/128 2001:1::2/128 2001:1::3/128 2001:3::/32
2001:4:112::/48 2001:20::/28 2001:30::/28"""


def within(address, networks):
    return any(address in ip_network(network) for network in networks.split())


def is_public(address):
    if address.version == 6:
        inner = IPv4Address(address.packed[12:])
        if within(address, "::ffff:0:0/96 64:ff9b::/96"):
            return is_public(inner)
        isatap = address.packed[8] < 4 and address.packed[9:12] == b"\x00\x5e\xfe"
        if isatap and not is_public(inner):
            return False
    return within(address, OPEN) or not within(address, CLOSED)


def edges():
    for text in [*CLOSED.split(), *OPEN.split(), *(row[0] for row in SPECIAL_PURPOSE)]:
        network = ip_network(text)
        first, last = int(network[0]), int(network[-1])
        for number in (first - 1, first, last, last + 1):
            if 0 <= number < 2**network.max_prefixlen:
                yield type(network[0])(number)


EDGES = sorted(set(edges()), key=str)
ipv4 = st.ip_addresses(v=4) | st.sampled_from([edge for edge in EDGES if edge.version == 4])
addresses = ipv4 | st.ip_addresses(v=6) | st.sampled_from(EDGES)


def test_every_range_edge_agrees_with_the_oracle():
    assert [e for e in EDGES if (verdict(url_of(e)) == "allowed") != is_public(e)] == []


@given(addresses)
def test_literals_and_answers_agree_with_the_oracle(address):
    assert (verdict(url_of(address)) == "allowed") == is_public(address)
    assert verdict("http://a.test/", [str(address)]) == verdict(url_of(address))


def spellings(address):
    number, (a, b, c, d) = int(address), address.packed
    yield from (str(number), hex(number), f"0{number:o}", f"{address}.")
    yield from (f"{a}.{number & 0xFFFFFF}", f"{a}.{b}.{number & 0xFFFF}")
    yield f"0{a:o}.0X{b:X}.{c}.0x00{d:x}"
    yield str(address).replace(".", "\u3002")
    yield "".join(f"%{byte:02x}" for byte in str(address).encode())
    yield "".join(chr(ord(char) + 0xFEE0) for char in str(address))
    for prefix in ("::ffff:", "64:ff9b::", "0:0:0:0:0:FFFF:"):
        yield f"[{prefix}{address}]"
        yield f"[{IPv6Address(prefix + str(address)).exploded}]"
    yield f"[2a04:4e42::5efe:{address}]"
    yield f"[2a04:4e42::200:5efe:{address}]"


@given(ipv4)
def test_every_spelling_and_embedding_gets_the_addresss_verdict(address):
    expected = verdict(url_of(address))
    for host in spellings(address):
        assert verdict(f"http://{host}/") == expected


@given(ipv4, st.integers(0, 32))
def test_a_deny_always_wins(address, prefix):
    opened = {"allow_networks": ["0.0.0.0/0", "::/0", str(address)], "allow_private_hosts": ["*"]}
    network = ip_network((address, prefix), strict=False)
    for deny, reason in [
        ({"deny_networks": [network]}, "network_denied"),
        ({"deny_hosts": [str(address)]}, "host_denied"),
    ]:
        assert verdict("http://a.test/", [str(address)], **opened, **deny) == reason
        for host in spellings(address):
            assert verdict(f"http://{host}/", **opened, **deny) == reason


@given(ipv4)
def test_other_embeddings_are_never_public(address):
    high, low = int(address) >> 16, int(address) & 0xFFFF
    for text in ("::{}", "::ffff:0:{}", "64:ff9b:1::{}", "2001::{}", f"2002:{high:x}:{low:x}::1"):
        assert verdict(url_of(text.format(address))) == "private_address"


small_networks = st.builds(
    lambda last, prefix: ip_network((f"10.0.0.{last}", prefix), strict=False),
    st.integers(0, 63),
    st.integers(26, 32),
)


@given(st.lists(small_networks, max_size=6), small_networks)
def test_a_network_set_is_the_union_of_its_networks(networks, probe):
    merged = NetworkSet(networks)
    assert merged.overlaps(probe) == any(probe.overlaps(network) for network in networks)
    for last in range(66):
        address = ip_address(f"10.0.0.{last}")
        assert (parse_address(str(address)).number in merged) == any(address in n for n in networks)


def test_a_network_set_at_its_edges():
    texts = ["10.0.0.0/31", "10.0.0.8/29", "10.0.0.10/32", "10.0.0.17/32"]
    merged = NetworkSet(map(ip_network, texts))
    held = [n for n in range(20) if merged.overlaps(ip_network(f"10.0.0.{n}"))]
    assert held == [0, 1, *range(8, 16), 17]
    assert [n for n in range(0, 20, 2) if merged.overlaps(ip_network(f"10.0.0.{n}/31"))] == [
        0, 8, 10, 12, 14, 16,
    ]  # fmt: skip


def test_the_families_do_not_mix():
    assert verdict("http://10.0.0.1/", allow_networks=["::/0"]) == "private_address"
    assert verdict("http://8.8.8.8/", deny_networks=["::/0"]) == "allowed"
    assert verdict("http://[::8.8.8.8]/", allow_networks=["0.0.0.0/0"]) == "private_address"
    assert verdict("http://8.8.8.8/", deny_networks=["::ffff:8.8.8.0/120"]) == "network_denied"
    assert verdict("http://8.8.9.0/", deny_networks=["::ffff:8.8.8.0/120"]) == "allowed"
    assert verdict("http://[64:ff9b::8.8.8.8]/", deny_networks=["64:ff9b::/96"]) == "network_denied"


def test_a_mapped_address_is_dialled_as_ipv4_and_nat64_as_itself():
    answers = ["::ffff:8.8.8.8", "8.8.8.8", "64:ff9b::8.8.8.8", "2a04:4e42::5efe:8.8.8.8"]
    dialled = ["8.8.8.8", "64:ff9b::808:808", "2a04:4e42::5efe:808:808"]
    assert judge("http://a.test/", answers) == dialled
    assert [parse_address(text).version for text in [*answers, "::1"]] == [4, 4, 6, 6, 6]


def test_the_most_specific_block_names_an_address():
    assert non_public_block(parse_address("192.0.0.8").number).network == "192.0.0.8/32"
    assert non_public_block(parse_address("192.0.0.11").number).network == "192.0.0.0/24"


@pytest.mark.parametrize("answer", ["fe80::1%eth0", "2a04:4e42::1%1", "127.1", "a.test", ""])
def test_an_answer_that_is_no_plain_address_is_refused(answer):
    assert verdict("http://a.test/", ["8.8.8.8", answer]) == "invalid_address"


def test_the_table_generator_reads_the_registries_format(tmp_path):
    header = "Address Block,Name,Allocation Date,Globally Reachable\n"
    v4, v6 = tmp_path / "4.csv", tmp_path / "6.csv"
    v4.write_text(header + '"1.0.0.1/32, 1.0.0.2/32","""A""",2001-01,False [1]\n')
    v6.write_text(header + "2002::/16 [3],B,2030-02,N/A [3]\n2003::/16,C,1999-01,True\n")
    command = [sys.executable, "scripts/generate_ranges.py", v4, v6]
    exec(subprocess.check_output(command), table := {})
    assert table["SPECIAL_PURPOSE"] == (
        ("1.0.0.1/32", "A", False),
        ("1.0.0.2/32", "A", False),
        ("2002::/16", "B", False),
        ("2003::/16", "C", True),
    )
