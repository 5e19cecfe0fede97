"""The full wording of each refusal, since people and models act on it."""

import httpx
import pytest

from safefetch import Policy, PolicyError
from safefetch.http1.decoding import BodyDecoder
from safefetch.rules.budget import Budget, Caps
from safefetch.rules.chain import Request, first_hop, later_hop, redirected
from safefetch.rules.url import parse_url
from tests.rules.judging import PUBLIC, judge

URL = parse_url("http://a.test/")
OPEN_IT = 'To allow this host, add "a.test" to allow_private_hosts; allow_networks opens a whole range.'  # fmt: skip


@pytest.mark.parametrize(
    ("answer", "fields", "why"),
    [
        (PUBLIC, {"deny_hosts": ["a.test"]}, "the host is in deny_hosts."),
        (PUBLIC, {"deny_hosts": [PUBLIC]}, "its address is in deny_hosts."),
        (PUBLIC, {"deny_networks": [PUBLIC]}, "its address is in deny_networks."),
        ("x", {}, "its name resolves to something other than a plain IP address."),
        ("10.0.0.1", {}, f"its address is in a private network, such as a LAN. {OPEN_IT}"),
        (PUBLIC, {"allow_ports": []}, 'port 80 is not in allow_ports. To allow it, use allow_hosts=["*", "a.test:80"] or allow_ports.'),
        ("169.254.169.254", {}, "its address is a cloud metadata service. No wider exception opens one: only naming that exact address in allow_networks does."),
        ("198.18.0.1", {}, 'its address is in 198.18.0.0/15, where some VPNs and proxies put a placeholder for every name. Pass a resolver= that gives real addresses. Opening the range lets the VPN reach anything a name points at, so use allow_networks=["198.18.0.0/15"] only beside allow_hosts.'),
    ],
    ids=range(8),
)  # fmt: skip
def test_verdicts(answer, fields, why):
    assert str(judge(URL.href, [answer], **fields)) == f"Refused http://a.test: {why}"


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("", "it is empty"),
        ("a.test", "it has no scheme; start it with https:// or http://"),
        ("\ufeffhttp://a", "a stray character, such as a byte order mark, stands before its scheme"),
        ("http://", "its host or port is missing or malformed"),
        ("http://a..b", "its host is not a name that DNS can hold"),
        ("ws://a", "its scheme is 'ws', and only http and https are fetched"),
    ],
    ids=range(6),
)  # fmt: skip
def test_urls(text, why):
    assert str(judge(text)) == f"Refused the URL: {why}."


def send(method="GET", *headers):
    return first_hop(Request(method, URL, list(headers)), Caps(), send_credentials=False)


def raise_(error):
    raise error


@pytest.mark.parametrize(
    ("action", "why"),
    [
        (lambda: send("CONNECT"), "CONNECT would hand over a raw connection"),
        (lambda: send("GET", (b"Upgrade", b"x")), "an Upgrade header would hand over a raw connection"),
        (lambda: send("GET", (b"Host", b"[")), "its Host header names another host or port than its URL"),
        (lambda: send("PUT", (b"Content-Length", b"1"), (b"Transfer-Encoding", b"x")), "it has both Content-Length and Transfer-Encoding"),
        (lambda: redirected(Request("PUT", URL, [], iter([])), 307, [(b"location", b"/")]), "the redirect to it needs the request's body again, and a stream is read only once"),
        (lambda: parse_url("http://[", URL), "it redirects to a malformed URL"),
        (lambda: raise_(send().budget.out_of_framing()), "its headers, 1xx replies or chunk framing are larger than any ordinary server's"),
        (lambda: later_hop(send()._replace(request=Request("GET", parse_url("http://b"), [])), Request("PUT", URL, [], b"x"), send_credentials=False), "the redirect to it would send the request's body to another origin"),
    ],
    ids=range(8),
)  # fmt: skip
def test_requests(action, why):
    with pytest.raises(httpx.TransportError) as caught:
        action()
    assert str(caught.value) == f"Refused http://a.test: {why}."


@pytest.mark.parametrize(
    ("codings", "why"),
    [
        ([b"gzip"], "its compressed stream was cut short"),
        ([b"compress"], "its Content-Encoding, 'compress', is not supported"),
        ([b"gzip"] * 3, "more than 2 layers of coding are not supported"),
    ],
    ids=range(3),
)
def test_decoding(codings, why):
    decoder = BodyDecoder(codings, Budget(Caps(), URL), truncate=False)
    assert list(decoder.feed(b"")) == []
    with pytest.raises(httpx.DecodingError) as caught:
        list(decoder.feed(b"\x1f"))
        decoder.finish(is_framed=True)
    assert str(caught.value) == f"Could not decode the body from http://a.test: {why}."


def test_a_huge_key_or_entry_is_cut_short():
    with pytest.raises(PolicyError, match=f"^unknown key '{'k' * 99}\\.\\.\\.; the keys"):
        Policy.from_mapping({"k" * 999: 1})
    with pytest.raises(PolicyError, match=f"^deny_hosts has a bad entry, '{'k' * 299}\\.\\.\\.: "):
        Policy(deny_hosts=["k" * 999])
