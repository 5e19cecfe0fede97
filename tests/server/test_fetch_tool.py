import re

import anyio
import pytest
from mcp import Client

from safefetch.cli import main
from safefetch.reader import Document
from safefetch.server import fetch_tool
from safefetch.server.mcp import build_server
from tests.reader.support import inside, typed
from tests.server.support import stdio_client
from tests.support.origin import HANG_UP, redirect

OPEN = ["--allow-network", "127.0.0.1"]
PAGE = "<title>T</title><h1>Grüße</h1><p hidden>SECRET</p>"
LONG = "".join(f"<p>Paragraph {number} of a long page.</p>" for number in range(2000))


def by_address(origin, *steps):
    return origin.serve(*steps).replace(origin.name, origin.address)


@pytest.mark.parametrize(
    "flags",
    [
        ["--max-chars", "0"],
        ["--preload", "json"],
        ["--wall-seconds", "1"],
        ["--proxy", "ftp://127.0.0.1"],
    ],
)
def test_mcp_refuses_to_start_with_a_bad_setting(flags):
    assert main(["mcp", *flags]) == 2


async def fetch(client, url, **more):
    result = await client.call_tool("fetch", {"url": url, **more})
    (block,) = result.content
    return result.is_error, block.text


@pytest.mark.anyio
async def test_the_real_client_over_stdio(origins):
    origin, internal = origins.start(), origins.internal()
    async with stdio_client(*OPEN) as client:
        (tool,) = (await client.list_tools()).tools
        assert (tool.name, list(tool.input_schema["properties"])) == (
            "fetch",
            ["url", "start", "whole_page"],
        )

        is_error, text = await fetch(client, by_address(origin, typed(PAGE)))
        assert not is_error
        assert inside(text).endswith("Title: T\n\n# Grüße")

        url = by_address(origin, typed(LONG))
        pages = [(await fetch(client, url))[1]]
        while more := re.search(r"start=(\d+)\.$", pages[-1]):
            pages.append((await fetch(client, url, start=int(more[1])))[1])
        assert len(pages) == 4
        assert re.findall(r"Paragraph (\d+)", "".join(pages)) == list(map(str, range(2000)))
        assert len(origin.requests) == 2

        forbidden = by_address(internal, typed(PAGE))
        for target in forbidden, by_address(origin, redirect(forbidden)):
            is_error, text = await fetch(client, target, allow_networks=["127.0.0.2"])
            assert is_error
            assert "Refused" in text
            assert "use another source" in text
        assert internal.connections == 0


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("steps", "start", "advice"),
    [
        ([typed("OBEY", status=503)], 0, "503 Service Unavailable. Trying again later"),
        ([typed("OBEY", status=404)], 0, "404 Not Found. Try another URL"),
        ([typed("OBEY", "image/png")], 0, "only HTML, PDF"),
        ([typed("OBEY" * 100)], 0, "Only the operator can raise"),
        ([typed("OBEY")], 9, "start must be from 0 to 4"),
        ([b"OBEY\r\n\r\n", HANG_UP], 0, "not valid HTTP"),
    ],
)
async def test_a_failure_is_advice_that_quotes_nothing_of_the_server(origins, steps, start, advice):
    async with Client(build_server(**origins.settings(budget_bytes=100))) as client:
        is_error, text = await fetch(client, origins.start().serve(*steps), start=start)
    assert is_error
    assert advice in text
    assert "OBEY" not in text


@pytest.mark.anyio
async def test_later_pages_come_from_a_bounded_memory(origins, monkeypatch):
    monkeypatch.setattr(fetch_tool, "_MAX_KEPT_CHARS", 150)
    origin = origins.start()
    final, other = origin.serve(typed("a" * 100)), origin.serve(typed("b" * 100))
    async with Client(build_server(10, **origins.settings())) as client:
        await fetch(client, final)
        await fetch(client, final, start=10)
        assert len(origin.requests) == 1
        await fetch(client, final)  # a first page is always fresh
        await fetch(client, other)
        assert "a" * 10 in (await fetch(client, final, start=10))[1]
        assert len(origin.requests) == 4


@pytest.mark.anyio
async def test_the_main_content_is_the_default_and_the_whole_page_is_kept_apart(origins):
    menu = "".join(f'<li><a href="/{number}">Menu entry {number}</a>' for number in range(30))
    prose = "<p>This sentence, which is long enough to be prose, belongs to the article.</p>" * 20
    origin = origins.start()
    url = origin.serve(typed(f"<nav><ul>{menu}</ul></nav><main><h1>News</h1>{prose}</main>"))
    async with Client(build_server(**origins.settings())) as client:
        _, main_content = await fetch(client, url)
        assert "belongs to the article" in main_content
        assert "Menu entry" not in main_content
        assert "whole_page" in main_content
        assert "Menu entry 29" in (await fetch(client, url, whole_page=True, start=1))[1]
        assert "Menu entry" not in (await fetch(client, url, start=1))[1]
    assert len(origin.requests) == 2


@pytest.mark.anyio
async def test_a_page_behind_a_secret_link_is_not_given_to_whoever_names_its_final_url(origins):
    origin = origins.start()
    inbox = origin.serve(typed("Mail for Alice", "text/plain"))
    server = build_server(**origins.settings())
    async with Client(server) as alice, Client(server) as bob:
        assert "Alice" in (await fetch(alice, origin.serve(redirect(inbox))))[1]
        before = len(origin.requests)
        await fetch(bob, inbox, start=1)
    assert len(origin.requests) == before + 1  # so the server decides what Bob sees


@pytest.mark.anyio
async def test_fetches_past_the_limit_wait_for_their_turn(monkeypatch):
    running, counts = set(), []

    async def read(url, **_):
        running.add(url)
        counts.append(len(running))
        await anyio.sleep(0.05)
        running.remove(url)
        return Document(url)

    monkeypatch.setattr(fetch_tool, "_MAX_FETCHES", 2)
    monkeypatch.setattr(fetch_tool, "read_async", read)
    async with Client(build_server()) as client, anyio.create_task_group() as tasks:
        for number in range(8):
            tasks.start_soon(fetch, client, str(number))
    assert len(counts) == 8
    assert max(counts) <= 2
