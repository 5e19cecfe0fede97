import inspect
import pickle
import re
import socket
import subprocess
import sys
import threading
import time
from http.cookiejar import CookieJar
from pathlib import Path

import httpx
import httpx2
import pytest
from httpx_retries import Retry, RetryTransport

import safefetch
import safefetch.httpx2
import safefetch.requests
from safefetch import Client, SafeTransport
from tests.support.origin import BODY, CHUNKED, chunk, head, redirect, reply
from tests.support.refusals import refused

CLIENTS = [Client, safefetch.AsyncClient, safefetch.httpx2.Client, safefetch.httpx2.AsyncClient]
KEY = {"X-Api-Key": "k"}


@pytest.fixture
def www(origins):
    return origins.start(tls=True)


@pytest.fixture
def client(origins):
    with Client(**origins.settings(), follow_redirects=True) as made:
        yield made


def fails_once():
    replies = iter([reply(b"", status=503)])
    return lambda _seen: next(replies, reply())


def retrying(origins, **settings):
    guard = SafeTransport(**origins.settings(**settings))
    return httpx.Client(transport=RetryTransport(guard, Retry(total=2)), follow_redirects=True)


def test_a_retried_later_hop_keeps_its_chain(origins, www):
    other = origins.start("other")
    with retrying(origins, max_hops=2) as client:
        assert client.get(www.serve(redirect(other.serve(fails_once()))), headers=KEY).is_success
    assert ["x-api-key" in seen.headers for seen in other.requests] == [False, False]


def test_a_retried_first_request_starts_a_new_chain(origins, www):
    with retrying(origins, max_hops=1) as client:
        assert client.get(www.serve(fails_once()), headers=KEY).is_success
    assert [seen.headers["x-api-key"] for seen in www.requests] == ["k", "k"]
    with Client(**origins.settings(budget_bytes=len(BODY), budget_seconds=1, max_hops=2)) as client:
        request = client.build_request("GET", www.serve(redirect("/")))
        for pause in (0, 1):
            time.sleep(pause)
            assert client.send(request, follow_redirects=True).content == BODY


def test_a_copy_of_a_later_hop_keeps_its_chain(client, origins, www):
    other = origins.start("other")
    hop = client.get(www.serve(redirect(other.url)), headers=KEY).request
    client.send(httpx.Request("GET", hop.url, headers=hop.headers, extensions=hop.extensions))
    assert ["x-api-key" in seen.headers for seen in other.requests] == [False, False]


def test_redirect_bodies_share_the_byte_budget(origins, www):
    url = www.serve(reply(bytes(95), "Location: /", status=302))
    with Client(**origins.settings(budget_bytes=100)) as client, refused("too_many_bytes"):
        client.get(url, follow_redirects=True)


def test_the_callers_cookies_stay_home_and_a_session_elsewhere_survives(client, origins, www):
    other = origins.start("other")
    client.get(other.serve(reply(BODY, "Set-Cookie: session=1")))
    client.cookies.set("mine", "secret")
    client.get(www.serve(redirect(other.url, "Set-Cookie: mine=secret")))
    assert www.requests[0].headers["cookie"] == "mine=secret"
    assert other.requests[1].headers["cookie"] == "session=1"


def test_extensions_cannot_change_what_is_sent_or_verified(client, www):
    with refused("unsafe_request"):
        client.get(www.url, extensions={"sni_hostname": "other.site.test"})
    events = []
    extensions = {
        "sni_hostname": www.name,
        "target": b"http://internal/",
        "trace": lambda name, _: events.append(name),
    }
    stream = client.get(www.url + "/a", extensions=extensions).extensions["network_stream"]
    assert [seen.target for seen in www.requests] == ["/a"]
    assert "connection.start_tls.complete" in events
    assert stream.get_extra_info("server_addr") == (www.address, www.port)
    assert stream.get_extra_info("ssl_object").server_hostname == www.name


def test_the_host_judged_is_the_one_httpx_found(origins, www):
    internal = origins.internal(port=www.port)
    client = httpx.Client(transport=SafeTransport(**origins.settings()))
    with refused("private_address"):
        client.get(f"http://{www.name}\\@{internal.name}:{www.port}/")
    for url in (f"http://{www.name}\\.evil.test/", "/relative"):
        with refused("invalid_url"):
            client.get(url)
    assert (internal.connections, www.accepted) == (0, 0)


def test_limits_and_the_pool_timeout(origins, www):
    limits = httpx.Limits(max_connections=1)
    with Client(**origins.settings(limits=limits), timeout=httpx.Timeout(5, pool=0.05)) as client:
        with client.stream("GET", www.url), pytest.raises(httpx.PoolTimeout):
            client.get(www.url)
        assert client.get(www.url).content == BODY


def test_connect_and_write_timeouts_are_httpxs_own(client, www):
    with socket.create_server((www.address, 0)) as mute:
        url = f"://{www.name}:{mute.getsockname()[1]}"
        with pytest.raises(httpx.ConnectTimeout):
            client.get("https" + url, timeout=0.1)
        with pytest.raises(httpx.WriteTimeout):
            client.put("http" + url, content=bytes(30_000_000), timeout=httpx.Timeout(5, write=0.1))


def test_socket_settings(origins, www):
    option = (socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    settings = origins.settings(local_address="127.0.0.7", socket_options=[(*option, 1)])
    with Client(**settings) as client:
        stream = client.get(www.url).extensions["network_stream"]
        assert stream.get_extra_info("client_addr")[0] == "127.0.0.7"
        assert stream.get_extra_info("socket").getsockopt(*option)


def test_a_transport_outlives_a_client_as_httpxs_does(origins, www):
    transport = SafeTransport(**origins.settings())
    for _ in range(2):
        with httpx.Client(transport=transport) as client:
            assert client.get(www.url).content == BODY


@pytest.mark.anyio
@pytest.mark.parametrize("kind", [safefetch.AsyncClient, safefetch.httpx2.AsyncClient])
async def test_async_uploads_and_events(origins, www, kind):
    async def upload():
        yield b"ab"

    url = www.serve(head(CHUNKED), chunk(b"data: 1\n\n"), 10)
    async with (
        kind(**origins.settings()) as client,
        client.stream("PUT", url, content=upload()) as r,
    ):
        assert await anext(r.aiter_lines()) == "data: 1"
    assert www.requests[0].body == b"ab"


@pytest.mark.parametrize("kind", CLIENTS)
@pytest.mark.parametrize(
    "option",
    [
        {"transport": httpx.MockTransport(None)},
        {"mounts": {"all://": None}},
        {"uds": "/run/docker.sock"},
        {"http2": True},
        {"http1": False},
        {"app": object()},
    ],
    ids=lambda option: next(iter(option)),
)
def test_clients_reject_what_would_get_round_the_guard(kind, option):
    with pytest.raises(TypeError, match=next(iter(option))):
        kind(**option)


@pytest.mark.parametrize("kind", CLIENTS)
def test_clients_have_httpxs_defaults(kind):
    made = kind(http2=False, mounts=None, proxy=None)
    assert (made.follow_redirects, made.timeout.read) == (False, 5)


def test_httpx2_refusals_are_both_families_errors(origins):
    with (
        safefetch.httpx2.Client(**origins.settings()) as client,
        refused("private_address") as caught,
    ):
        client.get(origins.internal().url + "?secret")
    copy = pickle.loads(pickled := pickle.dumps(caught.value))
    assert isinstance(copy, httpx2.TransportError) and isinstance(copy, httpx.TransportError)
    assert copy.address == origins.INTERNAL and b"secret" not in pickled


def test_httpx_aliased_to_httpx2(origins):
    program = """if True:
        import sys, httpx2
        httpx2.alias_httpx()
        import safefetch, safefetch.httpx2
        url, policy = sys.argv[1], safefetch.Policy(allow_networks=["127.0.0.1"])
        print(safefetch.safe_fetch(url, policy=policy).text.strip())
        for module in (safefetch, safefetch.httpx2):
            print(module.Client(policy=policy).get(url).text.strip())
            try:
                module.Client().get(url)
            except httpx2.TransportError as error:
                print(error.reason)
    """
    url = f"http://127.0.0.1:{origins.start().port}/"
    output = subprocess.check_output([sys.executable, "-c", program, url], text=True)
    assert output.split() == ["hello", *["hello", "private_address"] * 2]


def test_a_missing_extra_is_named():
    program = "import sys; sys.modules['httpx2'] = None; import safefetch.httpx2"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "'httpx2' extra" in result.stderr


def test_a_slow_upload_that_keeps_moving_is_not_a_write_timeout(client, www):
    def read_slowly():
        with listener.accept()[0] as accepted:
            left = size
            while left > 0:
                left -= len(accepted.recv(65536))
                time.sleep(0.002)
            accepted.sendall(reply())
            while accepted.recv(65536):
                pass

    size = 50_000_000  # at least a second and a half at this pace
    with socket.create_server((www.address, 0)) as listener:
        threading.Thread(target=read_slowly, daemon=True).start()
        url, timeout = f"http://{www.name}:{listener.getsockname()[1]}", httpx.Timeout(20, write=1)
        assert client.put(url, content=bytes(size), timeout=timeout).content == BODY


def test_netrc_is_never_read(client, www, tmp_path, monkeypatch):
    (tmp_path / ".netrc").write_text("default login u password p")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("NETRC", str(tmp_path / ".netrc"))
    client.get(www.url)
    assert "authorization" not in www.requests[0].headers


@pytest.mark.parametrize("seconds", [0, -1])
def test_a_spent_timeout_is_a_timeout(client, www, seconds):
    with pytest.raises(httpx.TimeoutException):
        client.get(www.serve(5), timeout=seconds)


def test_a_clients_jar_behaves_as_httpxs(origins, www):
    with Client(**origins.settings(), cookies=(jar := CookieJar())) as client:
        client.get(www.serve(reply(BODY, "SET-COOKIE: a=1")))
        client.cookies["b"] = "2"
        client.get(www.url)
        client.cookies = {"c": "3"}
        client.get(www.url)
    assert {cookie.name for cookie in jar} == {"a", "b"}
    assert [set(seen.headers["cookie"].split("; ")) for seen in www.requests[1:]] == [
        {"a=1", "b=2"},
        {"c=3"},
    ]


@pytest.mark.parametrize("kind", [Client, safefetch.httpx2.Client, safefetch.requests.Session])
def test_our_clients_fetch_a_url_as_check_url_reads_it(origins, kind):
    www, emoji = origins.start(), origins.start("xn--ls8h")
    host = f"{www.name}:{www.port}"
    targets = {
        f" HTTP://{host.upper()}/a\n": "/a",
        f"http:{host}\\a\\b": "/a/b",
        f"http://{host}\\@internal.site.test/": "/@internal.site.test/",
        f"ht\ttp://0x7f.1:{www.port}/a": "/a",
        f"http://{host}/signed?a='b'": "/signed?a='b'",
        f"http://127.0.0.1:{www.port}/signed?a='b'": "/signed?a='b'",
    }
    with kind(**origins.settings()) as client:
        for url in [*targets, emoji.url.replace("xn--ls8h", "💩")]:
            safefetch.check_url(url, policy=origins.policy(), resolver=origins.resolve)
            assert client.get(url).content == BODY
    assert [seen.target for seen in www.requests] == list(targets.values())


def test_a_misspelt_keyword_fails_mypy_and_help_lists_the_right_ones(tmp_path):
    pytest.importorskip("mypy")
    kinds = ["Client", "AsyncClient", "SafeTransport", "AsyncSafeTransport"]
    kinds += [f"httpx2.{kind}" for kind in kinds] + ["requests.Session", "requests.SafeAdapter"]
    lines = [f"safefetch.{kind}({name}=None)" for name in ("polcy", "policy") for kind in kinds]
    lines.append("text: int = safefetch.Client(timeout=1).build_request('GET', '/').method")
    program = "\n".join(["import safefetch.httpx2, safefetch.requests", *lines])
    command = [sys.executable, "-m", "mypy", "--config-file=", "--follow-imports=silent", "-c"]
    root = Path(safefetch.__file__).parent.parent
    options = {"cwd": root, "capture_output": True, "text": True}
    output = subprocess.run([*command, program, f"--cache-dir={tmp_path}"], **options).stdout
    wrong = [int(number) for number in re.findall(r"<string>:(\d+): error", output)]
    assert wrong == [*range(2, 2 + len(kinds)), len(lines) + 1]
    for kind in (Client, SafeTransport, safefetch.requests.Session):
        assert inspect.signature(kind).parameters["send_credentials"].default is True
