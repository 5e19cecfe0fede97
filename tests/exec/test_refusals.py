"""The line for each kind of refusal."""

import pytest

from safefetch import Decision, Policy
from safefetch.sandbox.exec.refusals import MAX_LINES, Refusals
from safefetch.sandbox.network import MAX_NAMES

POLICY = Policy(allow_hosts=["a.test"], deny_hosts=["denied.test"])


def lines(*refused):
    said = []
    refusals = Refusals(POLICY, said.append)
    for host, port, reason, address in refused:
        refusals.on_decision(Decision(False, reason, None, host, port, address, "its own words"))
    return said


@pytest.mark.parametrize(
    ("host", "port", "reason", "address", "ending"),
    [
        ("b.test.", 443, "host_not_allowed", None, ": --allow-host b.test"),
        ("b.test", 22, "host_not_allowed", None, ": --allow-host b.test:22"),
        ("2600::1", 443, "host_not_allowed", None, ": --allow-host '[2600::1]'"),
        ("a.test", 25, "port_not_allowed", None, ": --allow-host a.test:25"),
        ("a.test", 443, "tunnel_server_name", None, ": --allow-host a.test:443"),
        ("a.test", 80, "scheme_not_allowed", None, ": --allow-scheme http"),
        ("a.test", 80, "private_address", "10.0.0.1", ": --allow-private-host a.test"),
        ("b.test", 80, "own_address", None, ": --allow-host b.test --allow-private-host b.test"),
        ("a.test", 80, "metadata_address", "169.254.169.254", "--allow-network 169.254.169.254"),
        ("denied.test", 80, "host_denied", None, "it is denied by --deny-host"),
        ("a.test", 443, "host_not_allowed", None, "its own words"),
        (None, None, "invalid_url", None, "its own words"),
    ],
)
def test_each_names_its_flag_once(host, port, reason, address, ending):
    (line,) = lines(*[(host, port, reason, address)] * 3)
    assert line.endswith(ending)


def test_a_flood_is_cut_short():
    said = lines(*((f"{n}.test", 443, "host_not_allowed", None) for n in range(2 * MAX_LINES)))
    assert said[MAX_LINES:] == ["further refusals are not shown"]


def test_a_list_of_needed_hosts_is_whole_or_says_that_it_is_not():
    refusals = Refusals(POLICY, print)
    for n in range(MAX_NAMES + 1):
        assert not refusals.misses_hosts
        refusals.on_decision(Decision(True, "host_not_allowed", None, f"{n}.test", 443, None, ""))
    assert refusals.misses_hosts
    assert refusals.needed_flags().count("--allow-host") == MAX_NAMES
