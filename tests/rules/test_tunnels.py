"""What a tunnel may carry under a policy."""

from itertools import count

import pytest

from safefetch import Blocked, Policy
from safefetch.http1.requests import tunnel_destination
from safefetch.rules.client_hello import MALFORMED, NOT_TLS, Hello
from safefetch.rules.tunnels import begins_request, check_hello, inspects_tunnels

NAMELESS = Hello(True)
LISTED = {"allow_hosts": ["a.test"]}
UNKNOWN = (
    "the tunnel {}, so the site it leads to is unknown. "
    'To allow that, add "a.test:443" to allow_hosts.'
)


def check(fields, hello, target=b"a.test:443"):
    check_hello(Policy(**fields), tunnel_destination(target), hello)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, False),
        (LISTED, True),
        ({"deny_hosts": ["a.test"]}, True),
        ({"allow_schemes": ["https"]}, True),
    ],
)
def test_which_policies_inspect_tunnels(fields, expected):
    assert inspects_tunnels(Policy(**fields)) is expected


@pytest.mark.parametrize(
    ("fields", "hello", "target"),
    [
        ({}, NOT_TLS, b"a.test:443"),
        (LISTED, Hello(True, "a.test"), b"a.test:443"),
        (LISTED, Hello(True, "a.test."), b"a.test:443"),
        ({"allow_hosts": ["a.test:8443", "b.test:8443"]}, Hello(True, "b.test"), b"a.test:8443"),
        ({"allow_hosts": ["a.test:22"]}, NOT_TLS, b"a.test:22"),
        ({"allow_hosts": ["93.184.215.14"]}, NAMELESS, b"93.184.215.14:443"),
        ({**LISTED, "allow_private_hosts": ["a.test:443"]}, NOT_TLS, b"a.test:443"),
        ({"allow_hosts": ["*"]}, NOT_TLS, b"a.test:443"),
        ({"allow_schemes": ["https"]}, NAMELESS, b"a.test:443"),
    ],
    ids=count(),
)
def test_what_may_pass(fields, hello, target):
    assert check(fields, hello, target) is None


@pytest.mark.parametrize(
    ("fields", "hello", "why"),
    [
        ({}, MALFORMED, "the tunnel's TLS ClientHello is malformed."),
        (LISTED, NOT_TLS, UNKNOWN.format("does not begin with TLS or HTTP")),
        (LISTED, NAMELESS, UNKNOWN.format("has no TLS server name")),
        (LISTED, Hello(True, "b.test"), 'the tunnel\'s TLS server name, "b.test", is not allowed.'),
        (LISTED, Hello(True, "a..b"), 'the tunnel\'s TLS server name, "a..b", is not allowed.'),
        (
            {"deny_hosts": ["b.test"]},
            Hello(True, "b.test"),
            'the tunnel\'s TLS server name, "b.test", is in deny_hosts.',
        ),
    ],
    ids=count(),
)
def test_a_refusal_says_why(fields, hello, why):
    with pytest.raises(Blocked) as caught:
        check(fields, hello)
    assert caught.value.reason == "tunnel_server_name"
    assert str(caught.value).endswith(f": {why}")


def test_https_alone_means_tls_alone():
    with pytest.raises(Blocked) as caught:
        check({"allow_schemes": ["https"]}, NOT_TLS)
    assert caught.value.reason == "scheme_not_allowed"
    assert str(caught.value).endswith(
        ": the tunnel carries no TLS, and http is not in allow_schemes."
    )


@pytest.mark.parametrize(
    ("fields", "target", "data", "expected"),
    [
        (LISTED, b"a.test:80", b"GET /", True),
        (LISTED, b"a.test:8080", b"\r\nM-SEARCH *", True),
        (LISTED, b"a.test:80", b"GE", None),
        (LISTED, b"a.test:80", b"PRI * HTTP/2.0", False),
        (LISTED, b"a.test:80", b"SSH-2.0-x y\r\n", False),
        ({"allow_hosts": ["a.test:80"]}, b"a.test:80", b"GET /", True),
        ({"allow_hosts": ["a.test:6379"]}, b"a.test:6379", b"GET key", False),
        ({**LISTED, "allow_schemes": ["https"]}, b"a.test:443", b"GET /", False),
    ],
    ids=count(),
)
def test_which_tunnels_are_read_as_http(fields, target, data, expected):
    assert begins_request(Policy(**fields), tunnel_destination(target), data) is expected
