import pytest

from safefetch import Blocked, BudgetExceeded, DeadlineExceeded
from safefetch.reader import read
from safefetch.reader.refresh import parse_refresh
from tests.reader.support import SITE, URL, converted, inside, typed
from tests.support.origin import reply

HTML = "Content-Type: text/html"


def by_meta(content, *headers, padding=""):
    page = f'<meta http-equiv="refresh" content="{content}"><p>One moment.{padding}'
    return reply(page.encode(), HTML, *headers)


def by_header(content, *headers):
    return reply(b"<p>One moment.", HTML, f"Refresh: {content}", *headers)


either = pytest.mark.parametrize("refresh", [by_meta, by_header])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("0; url=/a", (f"{SITE}/a", True)),
        (" 0.9 , URL = '/a' b", (f"{SITE}/a", True)),
        ("0 /it's", (f"{SITE}/it's", True)),
        ('10;"/a"', (f"{SITE}/a", False)),
        *((value, None) for value in ["30", "0;", "url=/a", "0;url=#top", f"0;{URL}"]),
        *((f"0;url={url}", None) for url in ["javascript:a", "file:///a", "ftp://a.test/"]),
    ],
)
def test_a_refresh_is_parsed_as_in_a_browser(value, expected):
    assert parse_refresh(value, URL, URL) == expected


@either
def test_an_immediate_refresh_is_followed_with_the_chain_s_cookies(origins, refresh):
    origin = origins.start()
    target = origin.serve(typed("<p>Arrived"))
    document = read(
        origin.serve(refresh(f"0;url={target}", "Set-Cookie: a=1")), **origins.settings()
    )
    assert (document.url, document.markdown, document.redirects_to) == (target, "Arrived", "")
    assert origin.requests[-1].headers["cookie"] == "a=1"


@either
@pytest.mark.parametrize(("delay", "options"), [(5, {}), (0, {"follow_redirects": False})])
def test_another_refresh_is_named_inside_the_boundary(origins, refresh, delay, options):
    origin = origins.start()
    document = read(origin.serve(refresh(f"{delay};url=/b")), **origins.settings(**options))
    assert inside(document.for_model()).endswith(f"Redirects to: {origin.url}/b\n\nOne moment.")
    assert len(origin.requests) == 1


@either
def test_a_refresh_to_an_internal_host_is_refused(origins, refresh):
    internal = origins.internal()
    with pytest.raises(Blocked):
        read(origins.start().serve(refresh(f"0;url={internal.url}")), **origins.settings())
    assert internal.connections == 0


@either
def test_credentials_do_not_follow_a_refresh_to_another_host(origins, refresh):
    first, other = origins.start(), origins.start("other")
    settings = origins.settings(headers={"Authorization": "Bearer key"}, send_credentials=True)
    read(first.serve(refresh(f"0;url={other.url}")), **settings)
    assert first.requests[0].headers["authorization"] == "Bearer key"
    assert "authorization" not in other.requests[0].headers


@either
def test_refreshes_count_as_hops(origins, refresh):
    origin = origins.start()
    origin.serve(refresh("0;url=/a"), path="/b")
    with pytest.raises(Blocked, match="max_hops"):
        read(origin.serve(refresh("0;url=/b"), path="/a"), **origins.settings(max_hops=3))
    assert len(origin.requests) <= 4


def test_the_pages_of_a_chain_share_one_byte_budget(origins):
    origin = origins.start()
    url = origin.serve(by_meta(f"0;url={origin.serve(typed('a' * 600))}", padding="a" * 600))
    with pytest.raises(BudgetExceeded):
        read(url, **origins.settings(budget_bytes=1000))


@either
def test_the_pages_of_a_chain_share_one_deadline(origins, refresh):
    """Each page comes well inside the budget, so only their sum can pass it."""
    origin = origins.start()
    origin.serve(0.3, refresh("0;url=/a"), path="/b")
    url = origin.serve(0.3, refresh("0;url=/b"), path="/a")
    with pytest.raises(DeadlineExceeded):
        read(url, **origins.settings(budget_seconds=1, max_hops=10))
    assert len(origin.requests) <= 4


def test_a_refresh_in_noscript_counts_only_on_a_blank_page():
    html = '<noscript><meta http-equiv="refresh" content="0;url=/plain"></noscript>'
    assert converted(html).redirects_to == f"{SITE}/plain"
    assert converted(f"{html}<p>Text").redirects_to == ""
