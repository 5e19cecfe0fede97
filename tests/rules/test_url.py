import itertools

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safefetch import Blocked, Reason, Target, check_url
from safefetch.rules.url import MAX_URL_LENGTH, parse_url
from tests.rules.judging import PUBLIC
from tests.support.refusals import refused


@pytest.mark.parametrize(
    ("text", "host", "port", "href"),
    [
        ("HTTP://A.TEST", "a.test", 80, "http://a.test/"),
        (" https://a.test:443/x y?q=é#f\r\n", "a.test", 443, "https://a.test/x%20y?q=%C3%A9#f"),
        ("https://u:p@a.test:0081/a/../b", "a.test", 81, "https://a.test:81/b"),
        ("http://a.test\\@b.test/", "a.test", 80, "http://a.test/@b.test/"),
        ("http://a.test#@b.test", "a.test", 80, "http://a.test/#@b.test"),
        ("http://a.test@b.test@c.test", "c.test", 80, "http://c.test/"),
        ("http://faß.test./", "xn--fa-hia.test.", 80, "http://xn--fa-hia.test./"),
        ("http://[0::A]:8", "::a", 8, "http://[::a]:8/"),
        ("http://0x7f.1", "127.0.0.1", 80, "http://127.0.0.1/"),
        ("http://1.2.test/?", "1.2.test", 80, "http://1.2.test/?"),
    ],
)
def test_urls_are_read_as_a_browser_reads_them(text, host, port, href):
    url = parse_url(text)
    assert (url.host, url.name, url.port, url.href) == (host, host.rstrip("."), port, href)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" \n", "is empty"),
        ("example.com/secret", "no scheme"),
        ("//example.com", "no scheme"),
        ("example.com:8080/secret", "no scheme"),
        ("localhost:8000", "no scheme"),
        ("secret:x@example.com/", "no scheme"),
        ("bücher.example", "no scheme"),
        ("example.com/?to=http://secret", "no scheme"),
        ("\ufeffhttps://a.test/secret", "byte order mark"),
        (" \xa0https://a.test/", "stray character"),
        ("https://u:secret@/", "host or port"),
        ("https://a.test:65536/", "host or port"),
        ("https://a.test:8_1/", "host or port"),
        ("https://[fe80::1%25eth0]/", "host or port"),
        ("https://a\x00.test/", "host or port"),
        ("https://a.test/\ud800", "host or port"),
        ("https://a..test/", "DNS can hold"),
        ("https://a$b.test/", "DNS can hold"),
        (f"https://{'a' * 64}.test/", "DNS can hold"),
        (f"https://{'a.' * 126}aa/", "DNS can hold"),
        ("https://a.test/" + " " * MAX_URL_LENGTH, "longer than 65,536"),
        ("https://a.test/" + "é" * 20_000, "longer than 65,536"),
    ],
    ids=itertools.count(),
)
def test_a_bad_url_is_refused_with_its_cause(text, cause):
    with refused("invalid_url", cause) as caught:
        parse_url(text)
    assert "secret" not in str(caught.value)


def test_the_longest_url_and_name_pass():
    assert parse_url("https://a.test/".ljust(MAX_URL_LENGTH, "x")).host == "a.test"
    assert len(parse_url(f"https://{'a.' * 126}a./").name) == 253


def test_another_scheme_is_named():
    with refused("scheme_not_allowed", "'file'"):
        parse_url("FILE:///etc/passwd:1@")
    with refused("scheme_not_allowed", "'mailto'"):
        parse_url("mailto:a@b.test")
    with refused("scheme_not_allowed", f"'{'s' * 32}...'"):
        parse_url("s" * 1000 + ":x")


def test_a_malformed_location_is_blamed_on_its_origin():
    with refused("invalid_url", "https://a.test: it redirects"):
        parse_url("http://[", parse_url("https://a.test/secret"))


def test_a_refusal_shows_the_origin_and_keeps_secrets_out():
    error = parse_url("https://u:p@bücher.test:8/hook?k=1?#f").refusal("code", "why.", "10.0.0.1")
    assert str(error) == "Refused https://xn--bcher-kva.test:8 (bücher.test): why."
    assert error.url == "https://xn--bcher-kva.test:8/hook"
    assert (error.reason, error.host, error.address) == ("code", "xn--bcher-kva.test", "10.0.0.1")
    assert parse_url("https://☕.test/").shown == "https://xn--53h.test"
    assert parse_url("https://a.test/").shown == "https://a.test"


PIECES = [*"/\\@:.[]%#?0189ax-_ \t\x00é。", "http://", "https:", "xn--", "::", "0x", "\ud800"]
urls = st.lists(st.sampled_from(PIECES), max_size=14).map("".join)


@given(st.text() | urls | urls.map("http://".__add__))
def test_any_text_gives_a_target_or_a_documented_refusal(text):
    try:
        target = check_url(text, resolver=lambda _: [PUBLIC], budget_seconds=None)
    except Blocked as error:
        assert error.reason in set(Reason)
        assert str(error).isprintable()
    else:
        assert isinstance(target, Target)
        assert httpx.URL(target.url).raw_host.decode() == target.host


@given(
    st.sampled_from(["a.test", "a.test.:80", "0x7f.1:0443", "1.2.3.4.5", "a..b", "xn--a", "a:b"]),
    st.lists(st.sampled_from([*"/.?%2eE;@!$&()*+,:=_~-'^|a", "%2e", "/..", "//"]), max_size=8),
)
def test_the_quick_path_reads_a_url_as_ada_does(host, parts):
    def outcome(text):
        try:
            return parse_url(text)
        except Blocked as refusal:
            return str(refusal)

    text = f"://{host}/{''.join(parts)}"
    assert outcome(f"http{text}") == outcome(f"HTTP{text}")  # which is not in its plain form
