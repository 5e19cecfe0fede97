"""feedparser, pandas, PyJWT, WeasyPrint and fsspec: each recipe, and the way that fails."""

import json
from io import BytesIO

import pytest

from safefetch import Blocked, safe_fetch
from safefetch.proxy import local_proxy
from tests.support.origin import BODY, redirect, reply
from tests.support.refusals import refused

FEED = "<rss version='2.0'><channel><title>%s</title><link>/home</link></channel></rss>"
KEYS = json.dumps({"keys": [{"kty": "oct", "kid": "one", "use": "sig", "k": "c2VjcmV0"}]}).encode()


def test_feedparser(recipe, public, internal, policy):
    read_feed = recipe("read_feed", "feedparser")
    url = public.serve(
        reply((FEED % "я").encode("koi8-r"), "Content-Type: text/xml; charset=koi8-r")
    )
    feed = read_feed(url, policy).feed
    assert (feed.title, feed.link) == ("я", public.url + "/home")
    with refused("private_address"):
        read_feed(public.serve(redirect(internal.url)), policy)
    assert internal.connections == 0


def test_feedparser_opens_the_file_that_plain_bytes_name(recipe, public, policy, tmp_path):
    feedparser = pytest.importorskip("feedparser")
    (private := tmp_path / "private.xml").write_text(FEED % "secret")
    url = public.serve(reply(bytes(private)))
    assert feedparser.parse(safe_fetch(url, policy=policy).content).feed.title == "secret"
    assert "title" not in recipe("read_feed")(url, policy).feed


def test_pandas(recipe, public, internal, policy):
    read_table = recipe("read_table", "pandas")
    assert read_table(public.serve(reply(b"a,b\n1,2\n")), policy).to_dict("list") == {
        "a": [1],
        "b": [2],
    }
    with refused("private_address"):
        read_table(public.serve(redirect(internal.url)), policy)
    assert internal.connections == 0


def test_pandas_reads_a_local_file_behind_a_proxy(recipe, policy, tmp_path, monkeypatch):
    pandas = pytest.importorskip("pandas")
    (private := tmp_path / "private.csv").write_text("secret\n1\n")
    with local_proxy(policy) as proxy:
        for name, value in proxy.env.items():
            monkeypatch.setenv(name, value)
        assert list(pandas.read_csv(str(private))) == ["secret"]
    with refused("invalid_url"):
        recipe("read_table")(str(private), policy)


def test_pyjwt(recipe, public, internal, policy):
    client, jwt = recipe("SafeJWKClient", "jwt"), pytest.importorskip("jwt")
    keys = client(public.serve(reply(KEYS)), policy)
    assert [keys.get_signing_key("one").key for _ in range(2)] == [b"secret"] * 2
    assert len(public.requests) == 1
    url = internal.serve(reply(KEYS))
    for start in (url, public.serve(redirect(url)), public.serve(reply(b"not JSON"))):
        with pytest.raises(jwt.PyJWKClientConnectionError):
            client(start, policy).get_signing_key("one")
    assert internal.connections == 0
    assert jwt.PyJWKClient(url).get_signing_key("one").key == b"secret"


def attachments(pdf):
    pypdf = pytest.importorskip("pypdf")
    return sorted(each for (each,) in pypdf.PdfReader(BytesIO(pdf)).attachments.values())


def test_weasyprint(recipe, public, internal, policy, tmp_path, monkeypatch):
    render_pdf = recipe("render_pdf", "weasyprint")
    (private := tmp_path / "private").write_text("secret")
    urls = [public.serve(reply()), "data:,inline", private.as_uri(), internal.url]
    html = "".join(f"<link rel=attachment href='{url}'>" for url in urls)
    sheet = public.serve(reply(f"@import '{internal.url}';".encode(), "Content-Type: text/css"))
    html += f"<link rel=stylesheet href={sheet}><img src={public.serve(redirect(internal.url))}>"
    assert attachments(render_pdf(html, policy)) == [BODY, b"inline"]
    assert len(public.requests) == 3
    with local_proxy(policy) as proxy:
        for name, value in proxy.env.items():
            monkeypatch.setenv(name, value)
        stock = pytest.importorskip("weasyprint").HTML(string=html).write_pdf()
    assert b"secret" in attachments(stock)
    assert internal.connections == 0


def test_fsspec(recipe, public, internal, policy):
    files = recipe("web_files", "fsspec")(policy)
    body = lambda seen: reply() if seen.method == "GET" else reply()[: -len(BODY)]  # noqa: E731
    with files.open(public.serve(body)) as file:
        assert file.read() == BODY
    url = public.serve(redirect(internal.url))
    with refused("private_address"):
        files.cat_file(url)
    with pytest.raises(FileNotFoundError) as caught:
        files.open(url)
    assert isinstance(caught.value.__cause__, Blocked)
    assert internal.connections == 0


def test_fsspec_and_aiohttp_ignore_the_proxy_variables(internal, policy, monkeypatch):
    fsspec = pytest.importorskip("fsspec")
    with local_proxy(policy) as proxy:
        for name, value in proxy.env.items():
            monkeypatch.setenv(name, value)
        assert fsspec.filesystem("http", skip_instance_cache=True).cat_file(internal.url) == BODY
