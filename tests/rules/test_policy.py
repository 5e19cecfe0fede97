import copy
import dataclasses
import pickle
from ipaddress import ip_network

import pytest

from safefetch import Policy, PolicyError

FILE = """\
# Partners
allow_hosts = ["Example.COM.", " *.bücher.test:8443 ", "0::1", "[::2]:80", "0x7f.1", "*"]
deny_hosts = ["bad.test", "BAD.test"]
deny_networks = ["203.0.113.7"]
allow_private_hosts = ["wiki.corp"]
allow_networks = [" 10.0.0.0/8", "FD00::/8"]
allow_ports = [1, 65535]
allow_schemes = ["HTTPS "]
"""
EXPECTED = {
    "allow_hosts": ("example.com", "*.xn--bcher-kva.test:8443", "[::1]", "[::2]:80", "127.0.0.1", "*"),
    "deny_hosts": ("bad.test",),
    "deny_networks": ("203.0.113.7/32",),
    "allow_private_hosts": ("wiki.corp",),
    "allow_networks": ("10.0.0.0/8", "fd00::/8"),
    "allow_ports": (1, 65535),
    "allow_schemes": ("https",),
}  # fmt: skip


@pytest.mark.parametrize("text", [FILE, "\ufeff" + FILE, FILE.replace("\n", "\r\n\r\n")])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text):
    (path := tmp_path / "policy.toml").write_bytes(text.encode())
    assert dataclasses.asdict(Policy.from_file(path)) == EXPECTED


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"alow_hosts = []", "unknown key 'alow_hosts'; did you mean allow_hosts"),
        (b"DENY_HOSTS = []", "did you mean deny_hosts"),
        (b"[xyz]", "the keys are allow_hosts, deny_hosts"),
        (b'allow_hosts = "a.test"', r"must be a list, not str; write \['a.test'\]"),
        (b"[allow_hosts]", "must be a list, not dict$"),
        (b"allow_hosts = [a.test]", "not valid TOML.*line 1"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        ("allow_hosts = []".encode("utf-16"), "saved as UTF-8"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_bad_file_names_itself_and_the_cause(tmp_path, content, cause):
    (path := tmp_path / "policy.toml").write_bytes(content)
    with pytest.raises(PolicyError, match=f"policy.toml: .*{cause}"):
        Policy.from_file(path)


@pytest.mark.parametrize(
    ("field", "entry", "cause"),
    [
        ("allow_hosts", "https://a.test", "no scheme"),
        ("allow_hosts", "10.0.0.0/8", "allow_networks"),
        ("allow_hosts", ".a.test", r"write \*\.example\.com"),
        ("allow_hosts", "a.test,b.test", "one host for each entry"),
        ("allow_hosts", "u@a.test", "one host for each entry"),
        ("deny_hosts", "a.*.test", "first label"),
        ("deny_hosts", "*a.test", "first label"),
        ("deny_hosts", "*.10.0.0.1", "use a network"),
        ("deny_hosts", "", "not a host name"),
        ("deny_hosts", "a.test:0", "1 to 65535"),
        ("deny_hosts", "a.test:65536", "1 to 65535"),
        ("deny_hosts", "a.test:http", "1 to 65535"),
        ("allow_private_hosts", 8000, "must be a string"),
        ("allow_networks", "10.0.0.1/8", "host bits set; write 10.0.0.0/8"),
        ("allow_networks", "a.test", "not an address or a network"),
        ("deny_networks", "fe80::%1/64", "not an address or a network"),
        ("allow_ports", "443", "without quotes"),
        ("allow_ports", True, "whole number"),
        ("allow_ports", 0, "1 to 65535"),
        ("allow_ports", 65536, "1 to 65535"),
        ("allow_schemes", "ftp", "only http and https"),
    ],
)
def test_a_bad_entry_names_the_field_and_the_cause(field, entry, cause):
    with pytest.raises(PolicyError, match=f"{field} has a bad entry, .*: .*{cause}") as caught:
        Policy(**{field: [entry]})
    assert repr(entry) in str(caught.value)


def test_the_ends_of_the_port_range_are_patterns():
    assert Policy(allow_hosts=["a:1", "*:65535"]).allow_hosts == ("a:1", "*:65535")


def test_a_policy_is_a_value():
    policy = Policy(**EXPECTED)
    twin = Policy(**{field: iter(entries) for field, entries in EXPECTED.items()})
    assert len({policy, twin, pickle.loads(pickle.dumps(policy)), copy.deepcopy(policy)}) == 1
    assert hash(policy) != hash(Policy())
    assert Policy(allow_hosts=[]) != Policy()
    assert Policy(allow_networks=[ip_network("10.0.0.0/8")]).allow_networks == ("10.0.0.0/8",)
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.allow_hosts = None
