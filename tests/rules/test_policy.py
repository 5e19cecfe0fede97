import copy
import dataclasses
import itertools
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
ONE_HOST = "write one host for each entry, with no space, ',', '@', '?' or '#'"
STAR = "'*' may stand only alone or as the first label, as in *.example.com"
NETWORK = "it is not an address or a network such as 10.0.0.0/8"
PORT = "a port is a whole number from 1 to 65535, without quotes"
EXPECTED = {
    "allow_hosts": ("example.com", "*.xn--bcher-kva.test:8443", "[::1]", "[::2]:80", "127.0.0.1", "*"),
    "deny_hosts": ("bad.test",),
    "deny_networks": ("203.0.113.7/32",),
    "allow_private_hosts": ("wiki.corp",),
    "allow_networks": ("10.0.0.0/8", "fd00::/8"),
    "allow_ports": (1, 65535),
    "allow_schemes": ("https",),
}  # fmt: skip


@pytest.mark.parametrize(
    "text", [FILE, "\ufeff" + FILE, FILE.replace("\n", "\r\n\r\n")], ids=["clean", "bom", "crlf"]
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text):
    (path := tmp_path / "policy.toml").write_bytes(text.encode())
    assert dataclasses.asdict(Policy.from_file(path)) == EXPECTED


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"alow_hosts = []", "unknown key 'alow_hosts'; did you mean allow_hosts"),
        (b"DENY_HOSTS = []", "did you mean deny_hosts"),
        (b"", r'no keys; to allow every public host, write allow_hosts = \["\*"\]'),
        (b"\xef\xbb\xbf\r\n# allow_hosts = []\r\n", "no keys"),
        (b"[xyz]", "the keys are allow_hosts, deny_hosts"),
        (b'allow_hosts = "a.test"', r"must be a list, not str; write \['a.test'\]"),
        (b"[allow_hosts]", "must be a list, not dict$"),
        (b"allow_hosts = [a.test]", "not valid TOML.*line 1"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        ("allow_hosts = []".encode("utf-16"), "saved as UTF-8"),
    ],
    ids=itertools.count(),
)
def test_a_bad_file_names_itself_and_the_cause(tmp_path, content, cause):
    (path := tmp_path / "policy.toml").write_bytes(content)
    with pytest.raises(PolicyError, match=f"policy.toml: .*{cause}"):
        Policy.from_file(path)


@pytest.mark.parametrize(
    ("field", "entry", "cause"),
    [
        ("allow_hosts", "https://a.test", "write the host alone, with no scheme or path"),
        (
            "allow_hosts",
            "10.0.0.0/8",
            "a host has no path, and a range belongs in allow_networks/deny_networks",
        ),
        ("allow_hosts", ".a.test", "write *.example.com for the names under a domain"),
        ("allow_hosts", "a.test,b.test", ONE_HOST),
        ("allow_hosts", "u@a.test", ONE_HOST),
        ("deny_hosts", "a.*.test", STAR),
        ("deny_hosts", "*a.test", STAR),
        (
            "deny_hosts",
            "*.10.0.0.1",
            "an address has no names under it; use a network such as 10.0.0.0/8",
        ),
        ("deny_hosts", "", "it is not a host name or an address"),
        ("deny_hosts", "a.test:0", "its port must be a number from 1 to 65535"),
        ("deny_hosts", "a.test:65536", "its port must be a number from 1 to 65535"),
        ("deny_hosts", "a.test:http", "its port must be a number from 1 to 65535"),
        ("allow_private_hosts", 8000, "it must be a string"),
        (
            "allow_networks",
            "10.0.0.1/8",
            "it has host bits set; write 10.0.0.0/8 for the whole range",
        ),
        ("allow_networks", "a.test", NETWORK),
        ("deny_networks", "fe80::%1/64", NETWORK),
        ("allow_ports", "443", PORT),
        ("allow_ports", True, PORT),
        ("allow_ports", 0, PORT),
        ("allow_ports", 65536, PORT),
        ("allow_schemes", "ftp", "only http and https can be allowed"),
    ],
)
def test_a_bad_entry_names_the_field_and_the_cause(field, entry, cause):
    with pytest.raises(PolicyError) as caught:
        Policy(**{field: [entry]})
    assert str(caught.value) == f"{field} has a bad entry, {entry!r}: {cause}"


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
