import logging
from math import inf, nan

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safefetch import BudgetExceeded, Decision
from safefetch.decisions import report_allow, report_refusal
from safefetch.errors import Phase
from safefetch.http1.text import decode_text
from safefetch.rules import budget as budget_module
from safefetch.rules.budget import Budget, Caps
from safefetch.rules.content_types import check_content_type, parse_content_types
from safefetch.rules.proxy_status import ProxyStatus
from safefetch.rules.text import printable
from safefetch.rules.url import parse_url
from tests.rules.judging import judge
from tests.support.refusals import refused

URL = parse_url("https://a.test/secret")


def test_a_steps_timeout_is_clamped_to_the_deadline(monkeypatch):
    clock = iter([100, 101, 101, 104, 104, 105, 0, 1e9])
    monkeypatch.setattr(budget_module, "monotonic", lambda: next(clock))
    budget = Budget(Caps(budget_seconds=5), URL)
    assert [
        budget.until(Phase.SEND),
        budget.until(Phase.SEND, 2),
        budget.until(Phase.SEND, 2),
        budget.until(Phase.SEND, 0),
    ] == [
        105,
        103,
        105,
        104,
    ]
    with refused("deadline", r"budget_seconds=5\.$") as caught:
        budget.until(Phase.SEND)
    assert isinstance(caught.value, httpx.TimeoutException)
    assert Budget(Caps(budget_seconds=None), URL).until(Phase.SEND) == inf


def test_each_cap_is_a_budget_error_with_its_own_reason():
    budget = Budget(Caps(), URL)
    errors = [budget.out_of_hops(), budget.out_of_bytes(), budget.out_of_framing()]
    assert [e.reason for e in errors] == ["too_many_hops", "too_many_bytes", "too_much_framing"]
    assert {type(error) for error in errors} == {BudgetExceeded}
    assert "headers" in str(errors[2])


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("max_hops", [1], [0, None, 1.5]),
        ("budget_bytes", [0, None], [-1, "1"]),
        ("budget_seconds", [0, 0.5, None], [-1, nan, "1"]),
    ],
)
def test_caps_are_validated(name, good, bad):
    assert [getattr(Caps(**{name: value}).validated(), name) for value in good] == good
    for value in bad:
        with pytest.raises(ValueError, match=name):
            Caps(**{name: value}).validated()


@pytest.mark.parametrize(
    ("values", "refused_type"),
    [
        (["IMAGE/PNG ; a=b; c=d"], None),
        (["text/plain", 'image/png; a="b\\", text/html", c'], None),
        (["text/plain; a=b; c=d"], None),
        (["text/html"], "text/html"),
        (["image/png, text/html"], "text/html"),
        (["image/png", "text/html"], "text/html"),
        (["text/image/x"], "text/image/x"),
        (["text/html; a=b; c=d"], "text/html"),
        (["image"], "application/octet-stream"),
        ([], "application/octet-stream"),
        (["x/" + "y" * 999], "x/" + "y" * 78 + "..."),
    ],
)
def test_content_types(values, refused_type):
    headers = [(b"Content-Type", value.encode()) for value in values]
    allowed = parse_content_types([" Image/*", "text/plain"])
    check_content_type(parse_content_types(["*/*"]), URL, 200, headers)
    if refused_type is None:
        check_content_type(allowed, URL, 200, headers)
    else:
        with refused("content_type", f"404 response is '{refused_type}'"):
            check_content_type(allowed, URL, 404, headers)


@pytest.mark.parametrize("patterns", ["image/*", ["image"], ["*/png"], ["text/html; charset=x"]])
def test_bad_content_type_patterns(patterns):
    with pytest.raises(ValueError, match=r"content_types .*write"):
        parse_content_types(patterns)


META = "<meta charset=koi8-r>я".encode("koi8-r")


@pytest.mark.parametrize(
    ("content_type", "body", "last"),
    [
        (" Text/HTML ; a=b; c=d", META, "я"),
        ("text/html; charset=latin1", META, "Ñ"),
        ("text/plain", META, "\ufffd"),
        (None, META, "\ufffd"),
        ("text/plain; charset=KOI8-R", META, "я"),
        ("text/plain; charset=utf-16", "я".encode("utf-16-le"), "я"),
        ("application/json", "я".encode("utf-16"), "я"),
    ],
)
def test_text_decoding(content_type, body, last):
    assert decode_text(content_type, body)[1][-1] == last


def test_printable():
    assert printable("é\x1b[0m\n\u202e") == "é\\x1b[0m\\n\\u202e"
    assert [printable("abc", limit) for limit in (2, 3)] == ["ab...", "abc"]


def test_decisions_reach_the_log_and_the_callback(caplog):
    decisions = []
    with caplog.at_level(logging.INFO, "safefetch"):
        report_allow(None, URL, "8.8.8.8")
        report_refusal(decisions.append, error := judge("http://a.test:81/x/y", ["10.0.0.1"]))
        report_refusal(decisions.append, judge("nonsense"))
    report_allow(decisions.append, URL, None)
    assert decisions[0] == Decision(
        False, "private_address", "http://a.test:81", "a.test", 81, "10.0.0.1", str(error)
    )
    assert decisions[1][:6] == (False, "invalid_url", None, None, None, None)
    assert decisions[2][:6] == (True, "allowed", "https://a.test", "a.test", 443, None)
    allow, refusal, _ = caplog.records
    assert allow.getMessage() == "Allowed https://a.test [reason=allowed address=8.8.8.8]"
    assert (allow.levelname, refusal.levelname, refusal.decision) == (
        "INFO",
        "WARNING",
        decisions[0],
    )


def test_an_async_callback_is_an_error_rather_than_a_silent_gap_in_the_audit():
    async def callback(_decision):
        pass

    with pytest.raises(TypeError, match=r"^on_decision must be a plain function: an async .* run$"):
        report_allow(callback, URL, None)


@given(st.text(st.characters(min_codepoint=32, max_codepoint=126)) | st.just('"; token="x\\'))
def test_proxy_status_details_cannot_break_out(details):
    status = ProxyStatus("dns_error", details, "", "t")
    headers = [(b"Proxy-Status", b"other; error=x"), (b"Proxy-Status", status.header_value())]
    assert ProxyStatus.find(headers) == status
    assert ProxyStatus.find(headers[:1]) is None


def test_proxy_status_of_a_refusal():
    by_address, by_port = judge("http://10.0.0.1"), judge("http://a.test:25")
    assert ProxyStatus.of_refusal(by_address, "t") == (
        ("destination_ip_prohibited", str(by_address), "private_address", "t")
    )
    assert ProxyStatus.of_refusal(by_port)._replace(details="é\r\n").header_value() == (
        b'safefetch; error=http_request_denied; reason="port_not_allowed"; details="???"'
    )
