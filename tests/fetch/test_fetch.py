import asyncio
import gzip
import pickle
import socket
import subprocess
import sys
import threading

import httpx
import pytest
import respx

import safefetch
from safefetch import Fetcher, Target, check_url, is_retryable, safe_fetch, safe_fetch_async
from tests.rules.judging import PUBLIC
from tests.support.origin import (
    BODY,
    CHUNKED,
    GZIP,
    HANG_UP,
    Repeat,
    chunk,
    head,
    redirect,
    reply,
)
from tests.support.refusals import refused


@pytest.fixture
def www(origins):
    return origins.start()


@pytest.fixture
def fetcher(origins):
    with Fetcher(**origins.settings()) as made:
        yield made


def test_the_response_tells_how_it_was_fetched(fetcher, www):
    first = www.serve(redirect(second := www.serve(redirect("/end?a=1"), path="/second")))
    response = fetcher.fetch(first.replace("//", "//u:p@") + "#top", headers={"X-Api-Key": "k"})
    assert isinstance(response, httpx.Response) and response.is_closed
    assert response.url == f"{www.url}/end?a=1#top"
    assert [hop.url for hop in response.history] == [f"{first}#top", f"{second}#top"]
    assert (response.address, response.truncated) == (www.address, False)
    assert response.stripped_headers == ("userinfo", "x-api-key")
    assert "x-api-key" not in response.request.headers
    assert response.elapsed.total_seconds() > 0
    assert b"".join(response.iter_bytes()) == response.read() == BODY
    copy = pickle.loads(pickle.dumps(response))
    assert (copy.text, copy.url, copy.address) == (response.text, response.url, www.address)


def test_bodies_and_params(fetcher, www):
    fetcher.fetch(www.url + "/?a=1", method="post", json={"é": 1}, params={"b": "c d"})
    fetcher.fetch(www.url, method="PUT", data={"a": "b"})
    streamed = fetcher.fetch(www.url, method="PUT", content=iter([b"a", b"b"]))
    assert [(seen.method, seen.target, seen.body) for seen in www.requests] == [
        ("POST", "/?a=1&b=c+d", '{"é":1}'.encode()),
        ("PUT", "/", b"a=b"),
        ("PUT", "/", b"ab"),
    ]
    assert www.requests[0].headers["content-type"] == "application/json"
    assert streamed.request.method == "PUT"


@pytest.mark.anyio
async def test_async_bodies(origins, www):
    async def pieces(pause=0):
        await asyncio.sleep(pause)
        yield b"ab"

    await safe_fetch_async(www.url, method="PUT", content=pieces(), **origins.settings())
    assert www.requests[0].body == b"ab"
    with refused("deadline"):
        await safe_fetch_async(www.url, content=pieces(60), **origins.settings(budget_seconds=0.1))
    with pytest.raises(TypeError, match="async iterable"):
        await safe_fetch_async(www.url, content=iter([b""]), **origins.settings())


def test_an_answer_sent_before_the_upload_ends_is_read(fetcher, origins):
    def refuse_early():
        with listener.accept()[0] as accepted:
            accepted.recv(1000)
            accepted.sendall(reply(status=413))

    with socket.create_server((origins.PUBLIC, 0)) as listener:
        threading.Thread(target=refuse_early).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        assert fetcher.fetch(url, method="PUT", content=bytes(30_000_000)).status_code == 413


def test_a_call_overrides_the_fetchers_defaults(origins, www):
    defaults = {"budget_bytes": 1, "headers": {"A": "1", "B": "1"}, "follow_redirects": False}
    with Fetcher(**origins.settings(**defaults)) as fetcher:
        assert fetcher.fetch(www.serve(redirect("/"))).status_code == 302
        assert fetcher.fetch(www.url, budget_bytes=None, headers={"b": " é "}).content == BODY
        with refused("too_many_bytes"):
            fetcher.fetch(www.url)
    headers = www.requests[1].headers
    assert (headers["a"], headers["b"].encode("latin-1")) == ("1", "é".encode())


def test_a_range_is_asked_for_uncompressed(fetcher, www):
    fetcher.fetch(www.url, headers={"Range": "bytes=5-9"})
    assert www.requests[0].headers["accept-encoding"] == "identity"


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: safe_fetch("x", timeout=1), "budget_seconds"),
        (lambda: safe_fetch("x", budget_byte=1), "budget_byte'"),
        (lambda: safe_fetch("x", policy={}), "must be a Policy"),
        (lambda: safe_fetch("x", resolver={}), "callable"),
        (lambda: safe_fetch(b"x"), "must be a string"),
        (lambda: Fetcher(method="GET"), "'method'"),
        (lambda: Fetcher().fetch("x", policy=None), "'policy'"),
        (lambda: check_url("x", allow_hosts=[]), "'allow_hosts'"),
    ],
)
def test_a_misplaced_argument_is_never_ignored(call, words):
    with pytest.raises(TypeError, match=words):
        call()


def test_a_redirects_body_is_not_waited_for(follow, www):
    for body in ([Repeat(chunk(bytes(65536)))], [10], [chunk(b"x") * 1000, 10]):
        url = www.serve(head("Location: /", CHUNKED, status=302), *body)
        assert follow(url, budget_seconds=5, budget_bytes=len(BODY)).content == BODY


def test_cookies_last_for_one_chain(fetcher, www):
    fetcher.fetch(www.serve(redirect("/", "Set-Cookie: a=1")))
    fetcher.fetch(www.url)
    assert [seen.headers.get("cookie") for seen in www.requests] == [None, "a=1", None]


def test_head_and_304_have_no_body_to_budget(fetcher, www):
    large = (f"Content-Length: {10**12}", GZIP)
    response = fetcher.fetch(www.serve(head(*large)), method="HEAD")
    assert (response.content, response.headers["content-length"]) == (b"", str(10**12))
    url = www.serve(head(*large, status=304))
    assert fetcher.fetch(url, content_types=["image/*"]).status_code == 304


def test_content_types_refuse_before_the_body_is_read(fetcher, www):
    with refused("content_type"):
        page = www.serve(head("Content-Type: text/html", CHUNKED), 10)
        fetcher.fetch(page, content_types=["image/*"], budget_seconds=5)
    picture = www.serve(redirect(www.serve(reply(BODY, "Content-Type: image/png"))))
    assert fetcher.fetch(picture, content_types=["image/*"]).content == BODY


@pytest.mark.parametrize(
    ("script", "truncated"),
    [
        ([head(CHUNKED), Repeat(chunk(bytes(999)))], True),
        ([head(f"Content-Length: {10**12}"), bytes(50_001), 10], True),
        ([reply(gzip.compress(bytes(10**7)), GZIP)], True),
        ([reply(bytes(50_000))], False),
    ],
)
def test_truncate(fetcher, www, script, truncated):
    options = {"truncate": True, "budget_bytes": 50_000, "budget_seconds": 5}
    response = fetcher.fetch(url := www.serve(*script), **options)
    assert (response.content, response.truncated) == (bytes(50_000), truncated)
    with fetcher.stream(url, **options) as response:
        assert (response.read(), response.truncated) == (bytes(50_000), truncated)


def test_text(fetcher, www):
    page = "<meta charset=shift_jis>日本".encode("shift_jis")
    response = fetcher.fetch(www.serve(reply(page, "Content-Type: text/html")))
    assert response.encoding == "cp932"
    assert response.text.endswith("日本") and "".join(response.iter_text()) == response.text
    response.encoding = "latin-1"
    assert response.text == page.decode("latin-1")
    url = www.serve(reply("я\n".encode("koi8-r"), "Content-Type: text/plain; charset=koi8-r"))
    with fetcher.stream(url) as response:
        assert list(response.iter_lines()) == ["я"]


def test_a_stream_yields_as_data_arrives_and_can_be_left(fetcher, www):
    with fetcher.stream(www.serve(head(CHUNKED), chunk(BODY), 10), budget_seconds=5) as response:
        assert next(response.iter_bytes()) == BODY
    assert response.elapsed.total_seconds() > 0
    with refused("too_many_bytes") as caught, fetcher.stream(www.url, budget_bytes=1) as response:
        response.read()
    assert caught.value.request.url == www.url + "/"
    assert fetcher.fetch(www.url).content == BODY


def test_errors_pickle_and_print_without_secrets(fetcher, origins, www):
    urls = [
        origins.internal().serve(path="/hook"),
        www.serve(10),
        www.serve(reply()[:-1], HANG_UP),
        www.serve(reply(status=503)),
        "http://nowhere.test/",
    ]
    for url in urls:
        with pytest.raises(httpx.HTTPError) as caught:
            options = {"headers": {"X-Note": "secret"}, "budget_seconds": 0.3}
            fetcher.fetch(
                url.replace("//", "//u:secret@") + "?k=secret", **options
            ).raise_for_status()
        error, pickled = caught.value, pickle.dumps(caught.value)
        copy = pickle.loads(pickled)
        assert b"secret" not in pickled
        assert "/page" not in str(error) and "/hook" not in str(error)
        assert error.request.url.path == httpx.URL(url).path
        assert (type(copy), str(copy)) == (type(error), str(error))
        assert getattr(copy, "address", None) == getattr(error, "address", None)
        assert is_retryable(copy) == is_retryable(error) == (url != urls[0])


def test_is_retryable_leaves_other_errors_alone():
    class NetworkError(Exception):
        pass

    looped = NetworkError()
    looped.__cause__ = looped
    assert not is_retryable(looped)
    with pytest.raises(httpx.HTTPStatusError) as caught:
        httpx.Response(404, request=httpx.Request("GET", "/")).raise_for_status()
    assert not is_retryable(caught.value)


def test_check_url_judges_without_connecting(origins, www):
    target = check_url(www.url.replace("//", "//u:p@").upper(), **origins.settings())
    assert target == Target(www.url + "/", "http", www.name, www.port, (www.address,))
    assert check_url("https://[2a04::1]").host == "2a04::1"
    decisions = []
    with refused("private_address"):
        check_url(origins.internal().url, **origins.settings(on_decision=decisions.append))
    assert (www.connections, len(decisions)) == (0, 1)


def test_localhost_with_the_systems_resolver(www):
    policy = safefetch.Policy(allow_private_hosts=[f"*.localhost:{www.port}"])
    assert safe_fetch(f"http://app.localhost:{www.port}", policy=policy).content == BODY


@respx.mock
@pytest.mark.anyio
async def test_respx_mocks_a_fetch_and_the_rules_still_apply():
    respx.get("https://a.test/").respond(302, headers={"Location": "https://b.test/"})
    respx.get("https://b.test/").respond(json={"a": 1})
    respx.get("https://c.test/").respond(302, headers={"Location": "http://127.0.0.2/"})
    assert safe_fetch("https://a.test").json() == {"a": 1}
    assert (await safe_fetch_async("https://a.test")).json() == {"a": 1}
    with safefetch.Client(follow_redirects=True, resolver=lambda _: [PUBLIC]) as client:
        assert client.get("https://a.test").json() == {"a": 1}
    with refused("private_address"):
        safe_fetch("https://c.test")


def test_importing_loads_no_extra_and_nothing_slow():
    program = "import sys, safefetch; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    extras = {"httpx2", "uvloop", "httptools", "selectolax", "pypdf", "mcp", "pyseccomp"}
    assert not loaded & (extras | {"httpcore", "trio", "w3lib"})
