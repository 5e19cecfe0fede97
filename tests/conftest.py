import ipaddress
import os
import re
import socket
import sys

import pytest
from hypothesis import HealthCheck, Phase, settings

from safefetch.net import own_addresses
from tests.support.interfaces import FETCHES, TRANSPORTS, Interface
from tests.support.origin import Origins, authority

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
# A mutant is killed by any failure, so shrinking it is wasted time.
settings.register_profile(
    "mutants", settings.get_profile("quick"), phases=[Phase.explicit, Phase.generate]
)
settings.load_profile("mutants" if "MUTANT_UNDER_TEST" in os.environ else "quick")

escapes = []


def is_loopback(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host in (None, "localhost")


def stay_on_loopback(event, arguments):
    if event in ("socket.connect", "socket.sendto"):
        sock, address = arguments
        if sock.family not in (socket.AF_INET, socket.AF_INET6):
            return
        host = address[0]
    elif event == "socket.getaddrinfo":
        host = arguments[0]
    else:
        return
    if not is_loopback(host):
        escapes.append(host)
        raise RuntimeError(f"a test tried to reach {host!r}")


sys.addaudithook(stay_on_loopback)


def pytest_collection_modifyitems(items):
    for item in items:
        # uvloop has no Windows build, and trio does not start under wine.
        needs_unix = item.get_closest_marker("unix") or re.search(r"trio|uvloop", item.name)
        if needs_unix and sys.platform == "win32":
            item.add_marker(pytest.mark.skip(reason="not on Windows"))


@pytest.fixture(autouse=True)
def nothing_left_loopback():
    """Fail the test even when the code under test swallowed the hook's error."""
    yield
    attempts = escapes[:]
    escapes.clear()
    assert not attempts


@pytest.fixture(autouse=sys.platform != "linux")
def only_loopback_is_own(monkeypatch):
    """Other systems are asked for a route by connecting a UDP socket, which the hook forbids."""
    ask = own_addresses._is_its_own_source
    monkeypatch.setattr(own_addresses, "_is_its_own_source", lambda a: is_loopback(a) and ask(a))


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def origins():
    with Origins() as started:
        yield started


@pytest.fixture(params=[*FETCHES, *TRANSPORTS])
def fetch(request, origins):
    """Each client interface in turn."""
    return Interface(request.param, origins)


@pytest.fixture(params=FETCHES)
def follow(request, origins):
    """Each interface that reads URLs and follows redirects itself."""
    return Interface(request.param, origins)


@pytest.fixture
def ca_file(tmp_path):
    authority().cert_pem.write_to_path(path := tmp_path / "ca.pem")
    return path
