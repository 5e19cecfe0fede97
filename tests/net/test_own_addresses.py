import errno
import socket
import subprocess
import sys

import pytest

from safefetch.net import own_addresses

SET_UP = """
ip link set lo up
ip link add near type veth peer name far; ip link set near up; ip link set far up
ip addr add 11.0.0.1/24 dev near && ip addr add 11.0.0.2/24 dev near
ip addr add 2600::1/64 dev near nodad
ip route add local 12.0.0.0/24 dev lo
echo 1 > /proc/sys/net/ipv4/ip_nonlocal_bind
exec "$0" -c "$1"
"""
PROGRAM = """
import os
from safefetch.net import own_addresses
candidates = "11.0.0.1 11.0.0.2 11.0.0.3 12.0.0.9 13.0.0.1 2600::1 2600::2 2601::1".split()
print(*filter(own_addresses.is_own, candidates))
os.system("ip addr add 11.0.0.3/32 dev far")
print(own_addresses.is_own("11.0.0.3"))
own_addresses.sys = type("Elsewhere", (), {"platform": "darwin"})
print(*map(own_addresses.is_own, ["11.0.0.1", "2600::1", "11.0.0.4", "13.0.0.1"]))
"""


def test_own_addresses_in_a_network_namespace():
    unshare = ["unshare", "--map-root-user", "--net"]
    if sys.platform != "linux" or subprocess.run([*unshare, "ip", "link"], check=False).returncode:
        pytest.skip("needs Linux, user namespaces and iproute2")
    output = subprocess.check_output([*unshare, "sh", "-ec", SET_UP, sys.executable, PROGRAM])
    assert output.decode().splitlines() == [
        "11.0.0.1 11.0.0.2 12.0.0.9 2600::1",
        "True",
        "True True False False",
    ]


def test_without_netlink_a_route_probe_answers(monkeypatch):
    def forbidden(*_):
        raise PermissionError(errno.EPERM, "forbidden")

    monkeypatch.setattr(own_addresses._RouteSocket, "_ask", forbidden)
    assert own_addresses.is_own("127.0.0.1")
    assert own_addresses.is_own("::1")


@pytest.mark.parametrize(
    "error", [OSError(errno.EMFILE, "no descriptor"), PermissionError(errno.EPERM, "forbidden")]
)
def test_when_the_kernel_cannot_be_asked_there_is_no_verdict(monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(own_addresses, "_routes", own_addresses._RouteSocket())
    monkeypatch.setattr(socket, "socket", fail)
    with pytest.raises(OSError) as caught:
        own_addresses.is_own("127.0.0.1")
    assert caught.value is error


@pytest.mark.skipif(sys.platform != "linux", reason="needs netlink")
def test_a_signal_handlers_timeout_is_not_taken_for_the_kernels(monkeypatch):
    def interrupted(*_):
        raise TimeoutError

    monkeypatch.setattr(own_addresses._RouteSocket, "_ask", interrupted)
    with pytest.raises(TimeoutError):
        own_addresses.is_own("127.0.0.1")
