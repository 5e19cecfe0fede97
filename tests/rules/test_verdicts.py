import re

import pytest

from tests.rules.judging import PUBLIC, judge, url_of, verdict

LAN = ["10.1.2.3"]
LOCALHOST = ["127.0.0.1", "::1"]
EVERYTHING = {"allow_networks": ["0.0.0.0/0", "::/0"], "allow_private_hosts": ["*"]}


@pytest.mark.parametrize(
    ("pattern", "matched", "unmatched"),
    [
        ("a.test", "a.test A.TEST. a.test:8443", "b.a.test aa.test a.test.evil.test"),
        ("*.a.test", "b.a.test c.b.a.test.", "a.test ba.test b.a.test.evil.test"),
        ("a.test:8443", "a.test:8443", "a.test a.test:8444"),
        ("*:8443", "b.test:8443 8.8.8.8:8443", "b.test"),
        ("bücher.test", "xn--bcher-kva.test BÜCHER.test", "bucher.test"),
        ("ΟΔΟΣ.test", "οδοσ.test ΟΔΟΣ.test", "οδος.test"),
        ("8.8.8.8", "8.8.8.8 0x08080808 [::ffff:8.8.8.8]", "8.8.8.9 8.8.8.8.a.test"),
        ("2a04:4e42::1", "[2A04:4e42:0::1]:81", "[2a04:4e42::2]"),
    ],
)
def test_patterns(pattern, matched, unmatched):
    for host in matched.split():
        assert verdict(f"https://{host}/", allow_hosts=[pattern]) == "allowed"
        assert verdict(f"https://{host}/", allow_hosts=["*"], deny_hosts=[pattern]) == "host_denied"
    for host in unmatched.split():
        assert verdict(f"https://{host}/", allow_hosts=[pattern]) == "host_not_allowed"
        assert verdict(f"https://{host}/", deny_hosts=[pattern]) == "allowed"


@pytest.mark.parametrize(
    ("url", "answers", "fields", "expected"),
    [
        ("http://a.test", [PUBLIC], {"allow_hosts": []}, "host_not_allowed"),
        ("http://a.test", [PUBLIC], {"allow_schemes": ["https"]}, "scheme_not_allowed"),
        ("https://a.test", [PUBLIC], {"allow_schemes": ["https"]}, "allowed"),
        ("http://a.test:25", [PUBLIC], {}, "port_not_allowed"),
        ("http://a.test:0", [PUBLIC], {}, "port_not_allowed"),
        ("http://a.test:25", [PUBLIC], {"allow_hosts": ["a.test"]}, "port_not_allowed"),
        ("http://a.test:25", [PUBLIC], {"allow_hosts": ["a.test:25"]}, "allowed"),
        ("http://b.test:25", [PUBLIC], {"allow_hosts": ["*", "a.test:25"]}, "port_not_allowed"),
        ("http://a.test:25", [PUBLIC], {"allow_ports": [25]}, "allowed"),
        ("http://a.test", [PUBLIC], {"allow_ports": [443]}, "port_not_allowed"),
        ("http://a.test", [PUBLIC], {"allow_ports": []}, "port_not_allowed"),
        ("http://a.test:6000", LAN, {"allow_private_hosts": ["a.test:6000"]}, "allowed"),
        ("http://a.test:81", LAN, {"allow_private_hosts": ["a.test:80"]}, "private_address"),
        ("http://a.test", LAN, {"allow_hosts": ["*", "a.test"]}, "private_address"),
        ("http://a.test", LAN, {"allow_private_hosts": LAN}, "private_address"),
        ("http://a.test", LAN, {"allow_networks": ["10.1.0.0/16"]}, "allowed"),
        ("http://a.test", [*LAN, "10.2.0.0"], {"allow_networks": ["10.1.0.0/16"]}, "private_address"),
        ("http://a.test", LAN, {"allow_hosts": ["b.test"], **EVERYTHING}, "host_not_allowed"),
        ("http://a.test", [PUBLIC], {"allow_hosts": [PUBLIC]}, "host_not_allowed"),
        ("http://a.test", [PUBLIC], {"deny_hosts": [f"{PUBLIC}:80"]}, "host_denied"),
        ("http://a.test", [PUBLIC], {"deny_hosts": [f"{PUBLIC}:81"]}, "allowed"),
        ("http://[2a04::5efe:10.0.0.1]", [], {"allow_networks": ["2a04::/16"]}, "private_address"),
        ("http://localhost", [PUBLIC], {}, "private_address"),
        ("http://a.LOCALHOST.", [PUBLIC], {}, "private_address"),
        ("http://notlocalhost", [PUBLIC], {}, "allowed"),
        ("http://localhost:8000", LOCALHOST, {"allow_private_hosts": ["localhost:8000"]}, "allowed"),
        ("http://localhost", LAN, {"allow_networks": LAN}, "private_address"),
        ("http://localhost", LOCALHOST, {"allow_networks": ["127.0.0.2"]}, "private_address"),
        ("http://localhost", [*LOCALHOST, PUBLIC], {"allow_networks": ["::1"]}, "private_address"),
        ("http://localhost", LOCALHOST, {"allow_networks": ["::1"], "deny_hosts": ["127.0.0.1"]}, "host_denied"),
    ],
)  # fmt: skip
def test_verdicts(url, answers, fields, expected):
    assert verdict(url, answers, **fields) == expected


def test_localhost_is_dialled_only_where_it_was_opened():
    assert judge("http://localhost", LOCALHOST, allow_networks=["127.0.0.0/8"]) == ["127.0.0.1"]
    assert judge("http://localhost", LOCALHOST, allow_networks=LOCALHOST) == LOCALHOST


@pytest.mark.parametrize(
    "address", [PUBLIC, f"64:ff9b::{PUBLIC}", f"2a04::5efe:{PUBLIC}", "2a04::1"]
)
def test_this_machines_addresses(address):
    own = (PUBLIC, "2a04::1")
    assert verdict(url_of(address), own=own) == "own_address"
    assert verdict("http://a.test", [address], own) == "own_address"
    assert verdict("http://a.test", [address], own, allow_networks=own) == "allowed"
    assert verdict("http://a.test", [address], own, allow_private_hosts=["a.test"]) == "allowed"
    assert verdict(url_of("2a04::5efe:808:808"), own=("2a04::5efe:808:808",)) == "own_address"


@pytest.mark.parametrize(
    "address",
    [
        "169.254.169.254", "168.63.129.16", "100.100.100.200", "fd00:ec2::254", "100.96.0.96",
        "169.254.169.252", "100.80.80.80", "fd00:100::100:200", "169.254.100.1", "169.254.169.250",
    ],
)  # fmt: skip
def test_only_the_exact_address_opens_a_metadata_service(address):
    url, both = url_of(address), ["a.test", address]
    assert verdict(url, **EVERYTHING) == "metadata_address"
    assert verdict("http://a.test", [address], **EVERYTHING) == "metadata_address"
    assert verdict("http://a.test", [address], allow_private_hosts=[address]) == "metadata_address"
    assert verdict(url, allow_private_hosts=[address]) == "allowed"
    assert verdict("http://a.test", [address], allow_private_hosts=both) == "allowed"
    assert verdict("http://a.test", [address], allow_networks=[address]) == "allowed"


def test_a_metadata_address_may_be_opened_on_one_port():
    fields = {"allow_private_hosts": ["169.254.169.254:80"]}
    assert verdict("http://169.254.169.254", **fields) == "allowed"
    assert verdict("http://169.254.169.254:81", **fields) == "metadata_address"


def test_a_narrow_range_does_not_open_a_metadata_service():
    fields = {"allow_networks": ["169.254.169.254/31"]}
    assert verdict("http://[64:ff9b::169.254.169.254]", **fields) == "metadata_address"


@pytest.mark.parametrize(
    ("address", "fields", "words"),
    [
        ("192.168.1.5", {}, "such as a LAN"),
        ("172.17.0.2", {}, "Docker"),
        ("100.101.102.103", {}, "Tailscale"),
        ("fd7a:115c:a1e0::1", {}, "Tailscale"),
        ("198.18.0.5", {}, r"VPN.*resolver=.*allow_networks=\[.198.18.0.0/15.\] only beside allow_hosts"),
        ("192.0.2.1", {}, r"not public \(Documentation"),
        ("169.254.169.254", {}, "cloud metadata"),
        ("8.8.4.4", {}, "belongs to this machine.*\"a.test\""),
        (PUBLIC, {"deny_networks": [PUBLIC]}, "in deny_networks"),
        (PUBLIC, {"deny_hosts": [PUBLIC]}, "in deny_hosts"),
    ],
)  # fmt: skip
def test_a_message_names_the_cause_but_not_the_address(address, fields, words):
    error = judge("https://a.test/secret", [address], ("8.8.4.4",), **fields)
    assert re.search(words, str(error))
    assert address not in str(error) and "secret" not in str(error)
    assert error.address == address


@pytest.mark.parametrize(
    ("url", "fields", "field", "advice"),
    [
        ("https://wiki.corp/", {}, "allow_private_hosts", ["wiki.corp"]),
        ("http://localhost:8000/", {}, "allow_private_hosts", ["localhost:8000"]),
        ("http://[fd00::1]:81/", {}, "allow_private_hosts", ["[fd00::1]:81"]),
        ("http://198.18.0.5/", {}, "allow_private_hosts", ["198.18.0.5"]),
        ("http://8.8.8.8/", {"allow_hosts": []}, "allow_hosts", ["8.8.8.8"]),
        ("http://8.8.8.8:25/", {}, "allow_hosts", ["*", "8.8.8.8:25"]),
        ("http://8.8.8.8/", {"allow_hosts": ["*"], "allow_ports": [1]}, "allow_hosts", ["8.8.8.8:80"]),
    ],
)  # fmt: skip
def test_the_setting_that_a_message_advises_works(url, fields, field, advice):
    message = str(judge(url, LAN, **fields))
    assert field in message
    assert re.findall('"(.*?)"', message) == advice
    assert verdict(url, LAN, **{**fields, field: advice}) == "allowed"


def test_other_messages_name_their_rule():
    assert "allow_schemes" in str(judge("http://a.test", allow_schemes=[]))
    assert "is not in allow_ports" in str(judge("http://a.test", allow_ports=[]))
    assert str(judge("http://a.test:0")).endswith("port 0 is unsafe for HTTP.")
    assert "plain IP address" in str(judge("http://a.test", ["x"]))
    denied = judge("http://8.8.8.8", deny_hosts=["8.8.8.8"])
    assert ("deny_hosts" in str(denied), denied.address) == (True, "8.8.8.8")
    assert judge("http://a.test", deny_hosts=["a.test"]).address is None
